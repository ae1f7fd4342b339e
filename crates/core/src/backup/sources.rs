//! Where a control plane's backup comes from.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use super::{Etcd, Gathered};
use crate::etcd::{EtcdAccess, EtcdCredential, EtcdUrl};
use crate::facts::container_spec::{ContainerSpec, clean};
use crate::facts::{Damage, Files, PairPaths, StaticPod, is_shared_key};
use crate::kube::{CONTROLLERS, CaPin, Component, KubernetesVersion, NodeName};
use crate::state::layout::StackedEtcd;
use crate::{Problem, problem};

/// What is observed on a control plane, without the cluster's API.
#[derive(Clone, Debug)]
pub struct HostFacts {
    pub node: NodeName,
    pub api: SocketAddr,
    pub ca: CaPin,
    pub pki_dir: PathBuf,
    /// In and below `pki_dir`.
    pub pki_files: Vec<PathBuf>,
    pub damaged_keys: Damage,
    /// Whatever is in the manifests' directory.
    pub manifests: Vec<PathBuf>,
    /// Has the control plane's manifests.
    pub texts: Files,
    pub stacked: Option<StackedEtcd>,
    pub kubelet_config: PathBuf,
    /// For an API server whose image has no version in its tag.
    pub kubelet_version: Option<KubernetesVersion>,
}

/// Only paths and no contents, so it does not change while the cluster runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Sources {
    pub node: NodeName,
    pub api: SocketAddr,
    pub kubernetes_version: KubernetesVersion,
    pub ca: CaPin,
    pub pki_dir: PathBuf,
    pub kubelet_config: PathBuf,
    pub etcd: Etcd,
    pub etcd_access: EtcdAccess,
    pub gathered: Gathered,
}

impl Sources {
    pub fn new(host: HostFacts, mut gathered: Gathered) -> Result<Self, Problem> {
        for component in CONTROLLERS.into_iter().filter(|it| host.texts.manifest(*it).is_none()) {
            let path = component.manifest_path();
            gathered.omitted.insert(format!("{} is missing or damaged", path.display()));
        }
        let api = manifest(&host, Component::ApiServer)?;
        check_keys(&host, &mut gathered)?;
        let tagged = api.image_ref().and_then(|image| image.version());
        let kubernetes_version = tagged.or(host.kubelet_version.clone()).ok_or_else(|| {
            problem!(
                NotFound,
                "cannot read the Kubernetes version from the API server's image or the kubelet"
            )
            .next("check that `kubelet --version` works")
        })?;
        let (etcd, etcd_access) = match &host.stacked {
            Some(stacked) => {
                let image = manifest(&host, Component::Etcd)?.image_ref();
                let (image, data_dir) =
                    image.zip(stacked.data_dir.as_deref()).ok_or_else(|| {
                        unusable(Component::Etcd, "lacks an image, or the volume etcd-data")
                    })?;
                let etcd = Etcd::Stacked { image, data_dir: clean(data_dir) };
                (etcd, stacked.access(None, None))
            }
            None => external_etcd(&host, &api),
        };
        Ok(Self {
            node: host.node,
            api: host.api,
            kubernetes_version,
            ca: host.ca,
            pki_dir: clean(&host.pki_dir),
            kubelet_config: host.kubelet_config,
            etcd,
            etcd_access,
            gathered,
        })
    }

    pub fn has_external_etcd(&self) -> bool {
        matches!(self.etcd, Etcd::External { .. })
    }
}

/// A restore makes every other key and certificate anew, unless it lacks their CA's key.
fn check_keys(host: &HostFacts, gathered: &mut Gathered) -> Result<(), Problem> {
    let has = |name: &str| gathered.files.contains_key(&clean(&host.pki_dir.join(name)));
    let signs_all = has("ca.key")
        && has("front-proxy-ca.key")
        && (has("etcd/ca.key") || host.stacked.is_none());
    let missing = ["sa.key", "sa.pub"].into_iter().find(|name| !has(name));
    let missing = missing.map(|name| (host.pki_dir.join(name), "it is missing".into()));
    for (path, why) in host.damaged_keys.clone().into_iter().chain(missing) {
        if is_shared_key(&path) || !signs_all {
            return Err(problem!(CertificateDamaged, "a backup could not be restored, since {} cannot be used: {why}", path.display())
                .next("copy it from another control plane or an earlier backup; or take the backup on another control plane"));
        }
        gathered.omitted.insert(format!("{} cannot be used: {why}", path.display()));
    }
    Ok(())
}

/// It is reached as the API server reaches it.
fn external_etcd(host: &HostFacts, api: &StaticPod) -> (Etcd, EtcdAccess) {
    let text = host.texts.get(Component::ApiServer.manifest_path()).unwrap_or_default();
    let containers = ContainerSpec::all(text);
    let file = |flag| {
        let inside = Path::new(api.flag(flag)?);
        containers.iter().find_map(|container| container.on_host(inside))
    };
    // If the API server has no client certificate, etcd requires none, so any will do.
    let client = match file("etcd-certfile").zip(file("etcd-keyfile")) {
        Some((certificate, key)) => PairPaths { certificate, key },
        None => PairPaths::new(&host.pki_dir, "apiserver-kubelet-client"),
    };
    let ca = file("etcd-cafile").unwrap_or_else(|| host.pki_dir.join("ca.crt"));
    let hints: BTreeSet<_> = EtcdUrl::list(api.flag("etcd-servers").unwrap_or_default()).collect();
    let etcd = Etcd::External { endpoints: hints.iter().cloned().collect() };
    (etcd, EtcdAccess { credential: EtcdCredential::Files { ca, client }, hints })
}

fn manifest(host: &HostFacts, component: Component) -> Result<StaticPod, Problem> {
    let text = host.texts.get(component.manifest_path());
    StaticPod::parse(text.ok_or_else(|| unusable(component, "is missing"))?)
        .map_err(|_| unusable(component, "is damaged"))
}

fn unusable(component: Component, fault: &str) -> Problem {
    let path = component.manifest_path();
    problem!(InvalidConfig, "{} {fault}, so a backup could not be restored", path.display())
        .next("fix it, or take the backup on another control plane")
}
