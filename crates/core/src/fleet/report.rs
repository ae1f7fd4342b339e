//! What a host reports to the workstation. Both ends are the same version, so none of this is a
//! stored format.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::rotation::RotationRecord;
use crate::Problem;
use crate::agent::Settings;
use crate::config::ClusterFile;
use crate::config::applied::Applied;
use crate::config::hosts::Role;
use crate::config::maintenance::Maintenance;
use crate::config::{AgentConfig, LiveConfig, Taint};
use crate::etcd::Member;
use crate::facts::Manifests;
use crate::kube::programs::{Architecture, Program};
use crate::kube::token::{BootstrapToken, CertificateKey};
use crate::kube::{CaPin, CriSocket, HostPort, KubernetesVersion, NodeName};
use crate::state::unfinished::Unfinished;
use crate::state::{Intent, Membership, Origin, Rollout, Stored};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HostReport {
    /// The kubetide that is installed there is the workstation's.
    pub has_binary: bool,
    /// The programs that `prepare` has installed.
    pub programs: BTreeMap<Program, Option<KubernetesVersion>>,
    pub architecture: Option<Architecture>,
    pub addresses: BTreeSet<IpAddr>,
    pub default_address: Option<IpAddr>,
    pub stage: Stage,
    /// Of a host that has not joined a cluster yet.
    pub kubelet_version: Option<KubernetesVersion>,
    /// By the image in its API server's manifest.
    pub api_version: Option<KubernetesVersion>,
    /// By the image in its etcd's manifest.
    pub etcd_version: Option<KubernetesVersion>,
    pub name: Option<NodeName>,
    pub ca: Vec<CaPin>,
    pub is_control_plane: bool,
    pub has_admin_conf: bool,
    /// The server that its kubelet talks to.
    pub server: Option<HostPort>,
    /// What its agent runs with, if one of this version runs.
    pub agent: Option<Settings>,
    pub lacks_timer: bool,
    /// Whether its balancer answers, if it has one.
    pub balancer: Option<bool>,
    pub rollout: Option<Rollout>,
    pub rotation: Option<RotationRecord>,
    /// `address set` has not finished.
    pub is_moving: bool,
    pub boot_id: Option<String>,
    pub unfinished: Option<Unfinished>,
    pub manifests: Manifests,
    /// A digest of each file that must be the same on every control plane.
    pub shared_files: BTreeMap<String, String>,
    pub kubelet_args: Vec<String>,
    pub cri_socket: Option<CriSocket>,
    /// What `init` or `join` recorded of its `nodeRegistration`, by field. Unset if kubeadm set it up.
    pub registered_with: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Blank,
    Initializing,
    Joining,
    Member,
    Resetting,
}

impl Stage {
    pub fn has_joined(self) -> bool {
        matches!(self, Self::Initializing | Self::Joining | Self::Member)
    }

    pub fn of(stored: &Stored, marks: &Membership) -> Self {
        match (stored.journal.as_ref().map(|journal| &journal.intent), &stored.record) {
            (Some(Intent::Reset(_)), _) => Self::Resetting,
            (_, Some(record)) if record.finished.is_none() && record.origin == Origin::Init => {
                Self::Initializing
            }
            (_, Some(record)) if record.finished.is_none() => Self::Joining,
            _ if marks.has_kubelet_conf || marks.has_manifests => Self::Member,
            _ => Self::Blank,
        }
    }
}

impl HostReport {
    /// Whether it is in a cluster, or is joining or creating one.
    pub fn has_joined(&self) -> bool {
        self.stage.has_joined()
    }

    pub fn unfinished_upgrade(&self) -> Option<&KubernetesVersion> {
        match &self.unfinished {
            Some(Unfinished::Upgrade(to)) => Some(to),
            _ => None,
        }
    }

    pub fn owns_kubelet(&self) -> bool {
        self.programs.contains_key(&Program::Kubelet)
    }

    pub fn role(&self) -> Role {
        if self.is_control_plane { Role::ControlPlane } else { Role::Worker }
    }

    pub fn is_of(&self, ca: &[CaPin]) -> bool {
        self.ca.iter().any(|pin| ca.contains(pin))
    }

    /// Whether the cluster can be asked through it.
    pub fn can_serve_api(&self) -> bool {
        self.stage == Stage::Member && self.is_control_plane && self.has_admin_conf
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ClusterReport {
    pub ca: Vec<CaPin>,
    /// Of the API servers.
    pub port: u16,
    pub stored: LiveConfig,
    /// The KubeProxyConfiguration, or null.
    pub proxy: Value,
    /// Unset without kube-proxy.
    pub proxy_uses_local_endpoint: Option<bool>,
    pub agent: AgentConfig,
    pub maintenance: Maintenance,
    pub applied: Applied,
    /// etcd has raised NOSPACE.
    pub is_full: bool,
    /// When the archive was taken from which its etcd was last restored.
    pub restored_from: Option<Timestamp>,
    pub nodes: Vec<NodeReport>,
    /// Empty when etcd is external.
    pub members: Vec<MemberReport>,
    /// Hosts that an earlier run began to remove, and has not seen reset.
    pub departures: BTreeMap<NodeName, IpAddr>,
    /// The indices of the manifests' objects that are missing or differ.
    pub due_objects: BTreeSet<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeReport {
    pub name: NodeName,
    pub addresses: Vec<IpAddr>,
    pub role: Role,
    pub labels: BTreeMap<String, String>,
    pub ready: bool,
    pub is_silent: bool,
    /// Its kubelet runs no pod, or its API server or etcd member is not healthy.
    pub is_down: bool,
    pub taints: Vec<Taint>,
    /// It has yet to switch to the cluster's endpoint.
    pub is_switching: bool,
    pub uses_local_endpoint: bool,
    /// Of its kubelet.
    pub version: Option<KubernetesVersion>,
    /// Set while an upgrade has it out of service.
    pub upgrading_to: Option<KubernetesVersion>,
    /// As its annotation has it.
    pub reboot: Option<String>,
    pub has_old_proxy_rules: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberReport {
    pub member: Member,
    pub is_healthy: bool,
}

impl ClusterReport {
    /// The configuration that the file asks of this cluster.
    pub fn wanted(&self, file: &ClusterFile) -> Result<LiveConfig, Problem> {
        file.lay_over(&self.stored, self.port, &self.applied)
    }

    pub fn node(&self, name: &NodeName) -> Option<&NodeReport> {
        self.nodes.iter().find(|node| node.name == *name)
    }
}

/// What lets a host join.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JoinCredentials {
    pub endpoint: HostPort,
    pub token: BootstrapToken,
    pub pins: Vec<CaPin>,
    pub certificate_key: Option<CertificateKey>,
}
