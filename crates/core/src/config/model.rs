//! A command's configuration, after flags, file and defaults have been merged and checked.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ClusterConfig;
use crate::codec::patch::Patches;
use crate::codec::text::keywords;
use crate::kube::token::{BootstrapToken, CertificateKey, TokenSpec};
use crate::kube::{CaPin, CriSocket, HostPort, NodeName};

pub const DEFAULT_BIND_PORT: u16 = 6443;
pub const DEFAULT_IMAGE_REPOSITORY: &str = "registry.k8s.io";
pub const CONTROL_PLANE_ROLE: &str = "node-role.kubernetes.io/control-plane";

keywords!(PullPolicy { Always = "Always", IfNotPresent = "IfNotPresent", Never = "Never" });
keywords!(KeyAlgorithm {
    Rsa2048 = "RSA-2048",
    Rsa3072 = "RSA-3072",
    Rsa4096 = "RSA-4096",
    EcdsaP256 = "ECDSA-P256",
    EcdsaP384 = "ECDSA-P384",
});
keywords!(UnmountFlag {
    Force = "MNT_FORCE",
    Detach = "MNT_DETACH",
    Expire = "MNT_EXPIRE",
    NoFollow = "UMOUNT_NOFOLLOW",
});
keywords!(TaintEffect {
    NoSchedule = "NoSchedule",
    PreferNoSchedule = "PreferNoSchedule",
    NoExecute = "NoExecute",
});
keywords!(PathType {
    DirectoryOrCreate = "DirectoryOrCreate",
    Directory = "Directory",
    FileOrCreate = "FileOrCreate",
    File = "File",
    Socket = "Socket",
    CharDevice = "CharDevice",
    BlockDevice = "BlockDevice",
});

#[derive(Clone, Debug, PartialEq)]
pub struct InitConfig {
    pub cluster: ClusterConfig,
    pub node: NodeRegistration,
    pub api: SocketAddr,
    pub tokens: Vec<TokenSpec>,
    pub certificate_key: Option<CertificateKey>,
    pub kubelet: ComponentConfig,
    pub proxy: ComponentConfig,
    pub agent: super::AgentConfig,
    pub patches: PatchDir,
    pub skip_phases: Vec<String>,
    pub timeouts: Timeouts,
    pub dry_run: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct JoinConfig {
    pub node: NodeRegistration,
    pub discovery: Discovery,
    /// With token discovery, always set: it defaults to the discovery token.
    pub tls_bootstrap_token: Option<BootstrapToken>,
    pub ca_cert_path: PathBuf,
    pub control_plane: Option<JoinControlPlane>,
    pub patches: PatchDir,
    pub skip_phases: Vec<String>,
    pub timeouts: Timeouts,
    pub dry_run: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PatchDir {
    pub path: Option<PathBuf>,
    /// Empty until the command has read the directory.
    pub contents: Patches,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Discovery {
    /// `pins` is empty only if the user chose to skip verification.
    Token { endpoint: HostPort, token: BootstrapToken, pins: Vec<CaPin> },
    /// A path, or an `https://` URL.
    File { path: String },
    /// For a control plane that has the cluster's CA and its key, and so needs no token.
    OwnCa { endpoint: HostPort },
}

#[derive(Clone, Debug, PartialEq)]
pub struct JoinControlPlane {
    pub api: SocketAddr,
    pub certificate_key: Option<CertificateKey>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResetConfig {
    /// Only if the user named one.
    pub cri_socket: Option<CriSocket>,
    /// Only if the user named one.
    pub certificates_dir: Option<PathBuf>,
    pub cleanup_tmp_dir: bool,
    pub force: bool,
    pub dry_run: bool,
    pub ignore_preflight_errors: Vec<String>,
    pub skip_phases: Vec<String>,
    /// For the phase `cleanup-node` by itself, which removes no etcd member.
    pub only_cleans: bool,
    pub unmount_flags: Vec<UnmountFlag>,
    pub timeouts: Timeouts,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeRegistration {
    pub name: NodeName,
    pub cri_socket: CriSocket,
    pub taints: Vec<Taint>,
    pub kubelet_extra_args: Vec<Arg>,
    /// In lower case.
    pub ignore_preflight_errors: Vec<String>,
    pub image_pull_policy: PullPolicy,
    pub image_pull_serial: bool,
}

impl NodeRegistration {
    /// For a node whose registration is no longer known, since the cluster does not store it.
    pub fn plain(name: NodeName, cri_socket: CriSocket) -> Self {
        Self {
            name,
            cri_socket,
            taints: Vec::new(),
            kubelet_extra_args: Vec::new(),
            ignore_preflight_errors: Vec::new(),
            image_pull_policy: PullPolicy::IfNotPresent,
            image_pull_serial: true,
        }
    }
}

/// Serialises as in a Node's `spec.taints`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Taint {
    pub key: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub value: String,
    pub effect: TaintEffect,
    #[serde(default, rename = "timeAdded", skip_serializing_if = "Option::is_none")]
    pub time_added: Option<Timestamp>,
}

impl Taint {
    pub fn control_plane() -> Self {
        Self {
            key: CONTROL_PLANE_ROLE.into(),
            value: String::new(),
            effect: TaintEffect::NoSchedule,
            time_added: None,
        }
    }

    /// A Node has only one taint of a key and an effect.
    pub fn slot(&self) -> String {
        format!("{}:{}", self.key, self.effect)
    }

    /// Ignores `timeAdded`.
    pub fn is(&self, other: &Self) -> bool {
        (&self.key, &self.value, self.effect) == (&other.key, &other.value, other.effect)
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{}", self.key, self.value, self.effect)
    }
}

/// A component's `--name=value`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Arg {
    pub name: String,
    pub value: String,
}

impl Arg {
    pub fn new(name: impl Into<String>, value: impl ToString) -> Self {
        Self { name: name.into(), value: value.to_string() }
    }

    /// The value that a component would use: the last one given.
    pub fn last<'a>(args: &'a [Self], name: &str) -> Option<&'a str> {
        args.iter().rfind(|arg| arg.name == name).map(|arg| arg.value.as_str())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timeouts {
    pub control_plane_component_health_check: Duration,
    pub kubelet_health_check: Duration,
    pub kubernetes_api_call: Duration,
    pub etcd_api_call: Duration,
    pub tls_bootstrap: Duration,
    pub discovery: Duration,
    pub upgrade_manifests: Duration,
}

impl Timeouts {
    pub(super) fn by_name(&mut self) -> [(&'static str, &mut Duration); 7] {
        [
            ("controlPlaneComponentHealthCheck", &mut self.control_plane_component_health_check),
            ("kubeletHealthCheck", &mut self.kubelet_health_check),
            ("kubernetesAPICall", &mut self.kubernetes_api_call),
            ("etcdAPICall", &mut self.etcd_api_call),
            ("tlsBootstrap", &mut self.tls_bootstrap),
            ("discovery", &mut self.discovery),
            ("upgradeManifests", &mut self.upgrade_manifests),
        ]
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            control_plane_component_health_check: Duration::from_mins(4),
            kubelet_health_check: Duration::from_mins(4),
            kubernetes_api_call: Duration::from_mins(1),
            etcd_api_call: Duration::from_mins(2),
            tls_bootstrap: Duration::from_mins(5),
            discovery: Duration::from_mins(5),
            upgrade_manifests: Duration::from_mins(5),
        }
    }
}

/// A KubeletConfiguration or KubeProxyConfiguration. It stays untyped so that fields of any
/// release, and explicit zeros, reach the component that reads them.
#[derive(Clone, Debug, PartialEq)]
pub struct ComponentConfig {
    pub document: Value,
    /// kubeadm regenerates a stored configuration only if the user wrote none of it.
    pub user_supplied: bool,
    /// The user wrote `cgroupDriver` for this very host. A cluster's stored value may be a default.
    pub chooses_cgroup_driver: bool,
}
