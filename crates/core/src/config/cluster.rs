//! Reads a ClusterConfiguration, and writes it as the cluster stores it.

use std::collections::BTreeMap;
use std::time::Duration;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::document::{ApiVersion, Field};
use super::file::{ConfigFile, Kind};
use super::node::read_args;
use super::{
    ClusterConfig, ComponentExtras, DEFAULT_IMAGE_REPOSITORY, Dns, EnvVar, Etcd, ExternalEtcd,
    HostMount, ImageOverride, KeyAlgorithm, LocalEtcd, Networking, validate,
};
use crate::codec::duration;
use crate::kube::{HostPort, KubernetesVersion, paths};
use crate::{Problem, problem};

const CERTIFICATE_VALIDITY: Duration = Duration::from_hours(365 * 24);
const CA_VALIDITY: Duration = Duration::from_hours(3650 * 24);

impl ClusterConfig {
    /// Reads the `kubeadm-config` ConfigMap's text. The cluster already exists, so this fails only
    /// on what it cannot parse, and returns the rest as warnings.
    pub fn from_stored(text: &str, bind_port: u16) -> Result<(Self, Vec<String>), Problem> {
        let file = ConfigFile::parse_leniently("ConfigMap kubeadm-config", text.as_bytes())?;
        file.require(&[Kind::Cluster])?;
        let document = file.document(Kind::Cluster);
        let root = document.root();
        let cluster = read(&root, root.get("kubernetesVersion").required()?, bind_port)?;
        let mut warnings = file.unknown_fields().to_vec();
        warnings.extend(validate::cluster(&cluster, &root).into_iter().map(|p| p.summary));
        Ok((cluster, warnings))
    }

    /// As v1beta4, with every default filled in.
    pub fn to_document(&self) -> Value {
        let mut api_server = compact(json!(self.api_server));
        if !self.api_server_cert_sans.is_empty() {
            api_server["certSANs"] = json!(self.api_server_cert_sans);
        }
        let etcd = match &self.etcd {
            Etcd::Local(etcd) => json!({"local": compact(json!({
                "dataDir": etcd.data_dir.to_string_lossy(),
                "imageRepository": etcd.image.repository,
                "imageTag": etcd.image.tag,
                "extraArgs": etcd.extra_args,
                "extraEnvs": etcd.extra_envs,
                "serverCertSANs": etcd.server_cert_sans,
                "peerCertSANs": etcd.peer_cert_sans,
            }))}),
            Etcd::External(etcd) => {
                let [ca, cert, key] = etcd.files();
                let mut external = json!({
                    "endpoints": etcd.endpoints, "caFile": ca, "certFile": cert, "keyFile": key,
                });
                if !etcd.http_endpoints.is_empty() {
                    external["httpEndpoints"] = json!(etcd.http_endpoints);
                }
                json!({"external": external})
            }
        };
        compact(json!({
            "apiVersion": ApiVersion::V1beta4.to_string(),
            "kind": Kind::Cluster.name(),
            "kubernetesVersion": self.kubernetes_version,
            "clusterName": self.cluster_name,
            "controlPlaneEndpoint": self.control_plane_endpoint,
            "certificatesDir": self.certificates_dir.to_string_lossy(),
            "imageRepository": self.image_repository,
            "encryptionAlgorithm": self.encryption_algorithm,
            "certificateValidityPeriod": duration::format(self.certificate_validity),
            "caCertificateValidityPeriod": duration::format(self.ca_certificate_validity),
            "featureGates": Some(&self.feature_gates).filter(|gates| !gates.is_empty()),
            "networking": compact(json!({
                "dnsDomain": self.networking.dns_domain,
                "podSubnet": subnet_list(&self.networking.pod_subnets),
                "serviceSubnet": subnet_list(&self.networking.service_subnets),
            })),
            "etcd": etcd,
            "apiServer": api_server,
            "controllerManager": compact(json!(self.controller_manager)),
            "scheduler": compact(json!(self.scheduler)),
            "dns": compact(json!({
                "disabled": self.dns.disabled,
                "imageRepository": self.dns.image.repository,
                "imageTag": self.dns.image.tag,
            })),
            "proxy": compact(json!({"disabled": self.proxy_disabled})),
        }))
    }
}

impl ExternalEtcd {
    /// The CA, certificate and key files, each empty if not set.
    pub(crate) fn files(&self) -> [String; 3] {
        [&self.ca_file, &self.cert_file, &self.key_file]
            .map(|file| file.as_ref().map(|path| path.display().to_string()).unwrap_or_default())
    }
}

/// Drops the members that are null, false, empty text or an empty list.
pub(crate) fn compact(mut object: Value) -> Value {
    if let Some(members) = object.as_object_mut() {
        let empty = [Value::Null, json!(false), json!(""), json!([])];
        members.retain(|_, value| !empty.contains(value));
    }
    object
}

pub(crate) fn subnet_list(subnets: &[IpNet]) -> String {
    subnets.iter().map(IpNet::to_string).collect::<Vec<_>>().join(",")
}

pub(super) fn read(
    root: &Field,
    kubernetes_version: KubernetesVersion,
    bind_port: u16,
) -> Result<ClusterConfig, Problem> {
    let gates = root.get("featureGates").entries().into_iter();
    let feature_gates: BTreeMap<_, _> =
        gates.map(|(name, gate)| (name.to_owned(), gate.is_true())).collect();
    let encryption_algorithm = match feature_gates.get("PublicKeysECDSA") {
        Some(true) => KeyAlgorithm::EcdsaP256,
        Some(false) => KeyAlgorithm::Rsa2048,
        None => root.get("encryptionAlgorithm").parse()?.unwrap_or(KeyAlgorithm::Rsa2048),
    };
    let validity = |name, default| {
        Ok::<_, Problem>(root.get(name).duration()?.filter(|d| !d.is_zero()).unwrap_or(default))
    };
    let certificates_dir = root.get("certificatesDir").absolute_path()?;
    let dns = root.get("dns");
    Ok(ClusterConfig {
        kubernetes_version,
        cluster_name: root.get("clusterName").text_or("kubernetes"),
        control_plane_endpoint: (root.get("controlPlaneEndpoint"))
            .read(|text| HostPort::with_default_port(text, bind_port))?,
        certificates_dir: certificates_dir.unwrap_or_else(|| paths::DEFAULT_PKI_DIR.into()),
        image_repository: root.get("imageRepository").text_or(DEFAULT_IMAGE_REPOSITORY),
        networking: read_networking(&root.get("networking"))?,
        etcd: read_etcd(&root.get("etcd"))?,
        api_server: read_extras(&root.get("apiServer"))?,
        api_server_cert_sans: root.get("apiServer").get("certSANs").texts(),
        controller_manager: read_extras(&root.get("controllerManager"))?,
        scheduler: read_extras(&root.get("scheduler"))?,
        encryption_algorithm,
        certificate_validity: validity("certificateValidityPeriod", CERTIFICATE_VALIDITY)?,
        ca_certificate_validity: validity("caCertificateValidityPeriod", CA_VALIDITY)?,
        feature_gates,
        dns: Dns { disabled: dns.get("disabled").is_true(), image: read_image(&dns) },
        proxy_disabled: root.get("proxy").get("disabled").is_true(),
        has_kubelet_client_binding: None,
    })
}

fn read_networking(field: &Field) -> Result<Networking, Problem> {
    let subnet = |text: &str| {
        (text.trim().parse::<IpNet>())
            .map_err(|_| problem!(InvalidConfig, "{text:?} is not a subnet such as 10.244.0.0/16"))
    };
    let subnets = |text: &str| text.split(',').map(subnet).collect::<Result<Vec<_>, _>>();
    let services = field.get("serviceSubnet").read(subnets)?;
    Ok(Networking {
        service_subnets: services.map_or_else(|| subnets("10.96.0.0/12"), Ok)?,
        pod_subnets: field.get("podSubnet").read(subnets)?.unwrap_or_default(),
        dns_domain: field.get("dnsDomain").text_or("cluster.local"),
    })
}

fn read_etcd(field: &Field) -> Result<Etcd, Problem> {
    let (local, external) = (field.get("local"), field.get("external"));
    if external.is_set() {
        return Ok(Etcd::External(ExternalEtcd {
            endpoints: external.get("endpoints").texts(),
            http_endpoints: external.get("httpEndpoints").texts(),
            ca_file: external.get("caFile").absolute_path()?,
            cert_file: external.get("certFile").absolute_path()?,
            key_file: external.get("keyFile").absolute_path()?,
        }));
    }
    let data_dir = local.get("dataDir").absolute_path()?;
    Ok(Etcd::Local(LocalEtcd {
        data_dir: data_dir.unwrap_or_else(|| paths::DEFAULT_ETCD_DIR.into()),
        image: read_image(&local),
        extra_args: read_args(&local.get("extraArgs"))?,
        extra_envs: read_envs(&local.get("extraEnvs"))?,
        server_cert_sans: local.get("serverCertSANs").texts(),
        peer_cert_sans: local.get("peerCertSANs").texts(),
    }))
}

fn read_image(field: &Field) -> ImageOverride {
    let text = |name| field.get(name).text().map(str::to_owned);
    ImageOverride { repository: text("imageRepository"), tag: text("imageTag") }
}

fn read_extras(field: &Field) -> Result<ComponentExtras, Problem> {
    let mount = |volume: &Field| {
        Ok::<_, Problem>(HostMount {
            name: volume.get("name").required_text()?,
            host_path: volume.get("hostPath").required_text()?,
            mount_path: volume.get("mountPath").required_text()?,
            read_only: volume.get("readOnly").is_true(),
            path_type: volume.get("pathType").parse()?,
        })
    };
    let volumes = field.get("extraVolumes").items();
    Ok(ComponentExtras {
        extra_args: read_args(&field.get("extraArgs"))?,
        extra_envs: read_envs(&field.get("extraEnvs"))?,
        extra_volumes: volumes.iter().map(mount).collect::<Result<_, _>>()?,
    })
}

fn read_envs(field: &Field) -> Result<Vec<EnvVar>, Problem> {
    let variable = |env: &Field| {
        let mut value_from = Some(env.get("valueFrom").value.clone()).filter(Value::is_object);
        if let Some(Value::Object(source)) = value_from.as_mut().and_then(|v| v.get_mut("fieldRef"))
        {
            source.entry("apiVersion").or_insert(json!("v1"));
        }
        Ok(EnvVar {
            name: env.get("name").required_text()?,
            value: env.get("value").text_or(""),
            value_from,
        })
    };
    field.items().iter().map(variable).collect()
}
