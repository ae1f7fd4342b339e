//! A ClusterConfiguration, defaulted and checked: what all of a cluster's nodes share.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use serde::Serialize;
use serde_json::Value;

use super::{Arg, KeyAlgorithm, PathType};
use crate::kube::releases::Release;
use crate::kube::{HostPort, KubernetesVersion};

#[derive(Clone, Debug, PartialEq)]
pub struct ClusterConfig {
    pub kubernetes_version: KubernetesVersion,
    pub cluster_name: String,
    pub control_plane_endpoint: Option<HostPort>,
    pub certificates_dir: PathBuf,
    pub image_repository: String,
    pub networking: Networking,
    pub etcd: Etcd,
    pub api_server: ComponentExtras,
    pub api_server_cert_sans: Vec<String>,
    pub controller_manager: ComponentExtras,
    pub scheduler: ComponentExtras,
    pub encryption_algorithm: KeyAlgorithm,
    pub certificate_validity: Duration,
    pub ca_certificate_validity: Duration,
    pub feature_gates: BTreeMap<String, bool>,
    pub dns: Dns,
    pub proxy_disabled: bool,
    /// Whether the running cluster has the binding for the API server's kubelet client. It is not
    /// stored, and does not follow from the version: the kubeadm that made the cluster may be older.
    pub has_kubelet_client_binding: Option<bool>,
}

impl ClusterConfig {
    /// Where clients reach the cluster, given this node's own API server.
    pub fn endpoint(&self, api: SocketAddr) -> HostPort {
        self.control_plane_endpoint.clone().unwrap_or_else(|| api.into())
    }

    /// The same for a client that is on no node, such as a host that has yet to join.
    pub fn outside_endpoint(&self, api: SocketAddr) -> HostPort {
        Some(self.endpoint(api)).filter(|it| !it.is_local_endpoint()).unwrap_or_else(|| api.into())
    }

    /// The control-plane components run as non-root users.
    pub fn is_rootless(&self) -> bool {
        self.feature_gates.get("RootlessControlPlane") == Some(&true)
    }

    /// Whether setting up waits for the controller manager and the scheduler too.
    pub fn waits_for_controllers(&self) -> bool {
        self.feature_gates.get("WaitForAllControlPlaneComponents") != Some(&false)
    }

    /// The row for this cluster's version, with its feature gates applied.
    pub fn release(&self) -> Release {
        let mut release = Release::of(&self.kubernetes_version);
        if let Some(&enabled) = self.feature_gates.get("NodeLocalCRISocket") {
            release.instance_config = enabled;
        }
        if let Some(&enabled) = self.feature_gates.get("ControlPlaneKubeletLocalMode") {
            release.kubelet_local_mode = enabled;
        }
        release.kubelet_client_binding =
            self.has_kubelet_client_binding.unwrap_or(release.kubelet_client_binding);
        release
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Networking {
    /// One subnet, or one of each family with the primary first.
    pub service_subnets: Vec<IpNet>,
    pub pod_subnets: Vec<IpNet>,
    pub dns_domain: String,
}

impl Networking {
    /// The address of the `kubernetes` Service.
    pub fn api_service_address(&self) -> Option<IpAddr> {
        self.service_address(1)
    }

    pub fn dns_service_address(&self) -> Option<IpAddr> {
        self.service_address(10)
    }

    fn service_address(&self, index: u8) -> Option<IpAddr> {
        let subnet = self.service_subnets.first()?;
        let address = match subnet.network() {
            IpAddr::V4(base) => IpAddr::V4(base.to_bits().checked_add(index.into())?.into()),
            IpAddr::V6(base) => IpAddr::V6(base.to_bits().checked_add(index.into())?.into()),
        };
        subnet.contains(&address).then_some(address)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Etcd {
    Local(LocalEtcd),
    External(ExternalEtcd),
}

impl Etcd {
    pub fn local(&self) -> Option<&LocalEtcd> {
        match self {
            Self::Local(local) => Some(local),
            Self::External(_) => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct LocalEtcd {
    pub data_dir: PathBuf,
    pub image: ImageOverride,
    pub extra_args: Vec<Arg>,
    pub extra_envs: Vec<EnvVar>,
    pub server_cert_sans: Vec<String>,
    pub peer_cert_sans: Vec<String>,
}

impl Default for LocalEtcd {
    fn default() -> Self {
        Self {
            data_dir: crate::kube::paths::DEFAULT_ETCD_DIR.into(),
            image: ImageOverride::default(),
            extra_args: Vec::new(),
            extra_envs: Vec::new(),
            server_cert_sans: Vec::new(),
            peer_cert_sans: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExternalEtcd {
    pub endpoints: Vec<String>,
    /// Where etcd answers plain HTTP requests, if that is somewhere else.
    pub http_endpoints: Vec<String>,
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ImageOverride {
    pub repository: Option<String>,
    pub tag: Option<String>,
}

/// What the user adds to a control-plane pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ComponentExtras {
    pub extra_args: Vec<Arg>,
    pub extra_envs: Vec<EnvVar>,
    pub extra_volumes: Vec<HostMount>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EnvVar {
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub value: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value_from: Option<Value>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HostMount {
    pub name: String,
    pub host_path: String,
    pub mount_path: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path_type: Option<PathType>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dns {
    pub disabled: bool,
    pub image: ImageOverride,
}
