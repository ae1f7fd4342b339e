//! Facts from the container runtime.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::kube::{Component, ImageRef};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Runtime {
    pub name: String,
    pub sandbox_image: Option<ImageRef>,
    /// `systemd` or `cgroupfs`, if reported.
    pub cgroup_driver: Option<&'static str>,
    /// It reports the driver to the kubelet, which then ignores its own setting.
    pub leads_cgroup_driver: bool,
    pub cni_config_dir: Option<PathBuf>,
    pub cni_plugin_dirs: Vec<PathBuf>,
    /// The networks that it has loaded, if reported.
    pub cni_networks: Option<Vec<String>>,
    /// Where containerd makes a directory for each sandbox, before it starts or lists it.
    pub sandbox_dir: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SandboxId(pub String);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContainerId(pub String);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sandbox {
    pub id: SandboxId,
    pub namespace: String,
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// Where the kubelet found the pod: `api`, `file` or `http`. Only the kubelet sets it.
    pub source: Option<String>,
    pub host_network: bool,
}

/// Pods are removed tier by tier, in this order, since each tier may need the later ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// Their network plugin may need the API server, kube-proxy's rules or its own agent.
    OwnNetwork,
    HostNetwork,
    ApiServer,
    Etcd,
}

impl Sandbox {
    /// Labels would not prove it: other CRI clients set the kubelet's too.
    pub fn is_kubelets(&self) -> bool {
        self.source.is_some() && self.uid().is_some()
    }

    pub fn tier(&self) -> Tier {
        if !self.host_network {
            Tier::OwnNetwork
        } else if self.is_static(Component::ApiServer) {
            Tier::ApiServer
        } else if self.is_static(Component::Etcd) {
            Tier::Etcd
        } else {
            Tier::HostNetwork
        }
    }

    /// For a static pod, a hash of its manifest.
    pub fn uid(&self) -> Option<&String> {
        self.labels.get("io.kubernetes.pod.uid")
    }

    pub fn is_static(&self, component: Component) -> bool {
        self.source.as_deref() == Some("file")
            && self.labels.get("component").is_some_and(|label| label == component.name())
    }
}

impl fmt::Display for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    pub id: ContainerId,
    pub sandbox: SandboxId,
    pub name: String,
    pub running: bool,
    pub created: jiff::Timestamp,
    /// Its pod's `terminationGracePeriodSeconds`.
    pub grace: Option<Duration>,
}
