//! Rebuilds a ClusterConfiguration from a host's manifests, for when the stored one cannot be read
//! from the API.

use std::collections::BTreeSet;

use serde_json::json;

use super::{Etcd, Sources};
use crate::Problem;
use crate::codec::yaml;
use crate::config::{self, ClusterConfig, ComponentExtras, EnvVar, NodeRegistration, Timeouts};
use crate::facts::container_spec::ContainerSpec;
use crate::facts::{Certificate, Files, StaticPod};
use crate::kube::{Component, CriSocket, HostPort, ImageRef};
use crate::render::{CA_DIR_CANDIDATES, ControlPlaneNode, HostProfile, manifests};

/// These flags bootstrapped this one member, and would be wrong for any other.
const BOOTSTRAP_FLAGS: [&str; 3] =
    ["force-new-cluster", "initial-cluster", "initial-cluster-state"];

/// `server` is what `admin.conf` names, and `served` the API server's certificate.
pub fn cluster_configuration(
    sources: &Sources,
    texts: &Files,
    server: Option<HostPort>,
    served: Option<&Certificate>,
) -> Result<String, Problem> {
    let mut cluster = basics(sources, texts, server)?;
    let own = [sources.node.to_string(), sources.api.ip().to_string()];
    let names = served.iter().flat_map(|served| {
        served.dns_names.iter().cloned().chain(served.ips.iter().map(ToString::to_string))
    });
    cluster.api_server_cert_sans = names.filter(|name| !own.contains(name)).collect();
    if let Some(served) = served {
        cluster.encryption_algorithm = served.algorithm.unwrap_or(cluster.encryption_algorithm);
        cluster.certificate_validity = served.validity();
    }

    let registration = NodeRegistration::plain(sources.node.clone(), CriSocket::containerd());
    let node = ControlPlaneNode {
        cluster: &cluster,
        node: &registration,
        api: sources.api,
        timeouts: &Timeouts::default(),
        host: &HostProfile {
            ca_dirs: CA_DIR_CANDIDATES.map(Into::into).into(),
            ..Default::default()
        },
    };
    let [mut etcd, api_server, controller_manager, scheduler] = Component::ALL.map(|component| {
        let plain = manifests::control_plane(&node, component, false).contents;
        extras(component, texts.get(component.manifest_path()).unwrap_or_default(), &plain)
    });
    if let config::Etcd::Local(local) = &mut cluster.etcd {
        etcd.extra_args.retain(|arg| !BOOTSTRAP_FLAGS.contains(&arg.name.as_str()));
        (local.extra_args, local.extra_envs) = (etcd.extra_args, etcd.extra_envs);
    }
    let cluster = ClusterConfig { api_server, controller_manager, scheduler, ..cluster };
    Ok(yaml::to_string(&cluster.to_document()))
}

/// The fields from which the default flags follow.
fn basics(
    sources: &Sources,
    texts: &Files,
    server: Option<HostPort>,
) -> Result<ClusterConfig, Problem> {
    let pod = |component: Component| StaticPod::parse(texts.get(component.manifest_path())?).ok();
    let (api, manager) = (pod(Component::ApiServer), pod(Component::ControllerManager));
    let of_api = |flag| api.as_ref()?.flag(flag);
    let of_manager = |flag| manager.as_ref()?.flag(flag);
    let api_image = api.as_ref().and_then(StaticPod::image_ref);
    let etcd = match &sources.etcd {
        Etcd::Stacked { image, data_dir } => json!({"local": {
            "dataDir": data_dir.to_string_lossy(),
            "imageRepository": repository(image),
            "imageTag": image.tag(),
        }}),
        Etcd::External { .. } => json!({"external": {
            "endpoints": Vec::from_iter(of_api("etcd-servers").unwrap_or_default().split(',')),
            "caFile": of_api("etcd-cafile"),
            "certFile": of_api("etcd-certfile"),
            "keyFile": of_api("etcd-keyfile"),
        }}),
    };
    let issuer = of_api("service-account-issuer");
    let document = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "ClusterConfiguration",
        "kubernetesVersion": sources.kubernetes_version,
        "clusterName": of_manager("cluster-name"),
        "controlPlaneEndpoint": server.filter(|server| *server != sources.api.into()),
        "certificatesDir": sources.pki_dir.to_string_lossy(),
        "imageRepository": api_image.as_ref().and_then(repository),
        "networking": {
            "dnsDomain": issuer.and_then(|it| it.strip_prefix("https://kubernetes.default.svc.")),
            "podSubnet": of_manager("cluster-cidr"),
            "serviceSubnet": of_api("service-cluster-ip-range"),
        },
        "etcd": etcd,
    });
    Ok(ClusterConfig::from_stored(&document.to_string(), sources.api.port())?.0)
}

fn repository(image: &ImageRef) -> Option<&str> {
    Some(image.as_str().rsplit_once('/')?.0)
}

/// What a manifest has beyond the `plain` one.
fn extras(component: Component, manifest: &str, plain: &str) -> ComponentExtras {
    let main = |text| {
        let mut containers = ContainerSpec::all(text).into_iter();
        containers.find(|container| container.name == component.name()).unwrap_or_default()
    };
    let (ContainerSpec { mut flags, mut mounts, .. }, plain) = (main(manifest), main(plain));
    // An extra argument replaces every default of its name, so all of that name go together.
    let added = flags.iter().filter(|flag| !plain.flags.contains(flag));
    let changed: BTreeSet<_> = added.map(|flag| flag.name.clone()).collect();
    flags.retain(|flag| changed.contains(&flag.name));
    mounts.retain(|mount| !plain.mounts.contains(mount));
    let variables = StaticPod::parse(manifest).map(|pod| pod.environment()).unwrap_or_default();
    let variable = |(name, value)| EnvVar { name, value, value_from: None };
    ComponentExtras {
        extra_args: flags,
        extra_envs: variables.into_iter().map(variable).collect(),
        extra_volumes: mounts,
    }
}
