//! What an upgrade is planned from.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde_json::Value;

use crate::Fact;
use crate::agent::lease::Lease;
use crate::backup::Sources;
use crate::config::{ClusterConfig, ComponentConfig};
use crate::etcd::{MemberId, Survey};
use crate::facts::{Accounts, Node, Unit};
use crate::names::{CriSocket, ImageRef, NodeName};
use crate::planner::renew::Inventory;
use crate::render::HostProfile;
use crate::render::manifests::Component;
use crate::render::objects::ObjectRef;
use crate::state::SavedFile;
use crate::state::upgrade::Attempt;
use crate::step::{ApiAccess, EtcdAccess};
use crate::version::KubernetesVersion;

#[derive(Clone, Debug)]
pub struct UpgradeFacts {
    pub now: Timestamp,
    pub name: NodeName,
    pub socket: CriSocket,
    /// Where its API server listens, if it is a control plane.
    pub api: Option<SocketAddr>,
    /// Its own API server, on a control plane.
    pub access: ApiAccess,
    pub kubelet_keys_created: Option<Timestamp>,
    pub attempt: Option<Attempt>,
    /// This run has been past its checks.
    pub has_begun: bool,
    /// A change that `apply` made has yet to prove itself.
    pub is_reconfiguring: bool,
    /// The manifests, and the kubelet's files.
    pub files: BTreeMap<PathBuf, SavedFile>,
    pub kubelet: Fact<Unit>,
    pub profile: HostProfile,
    pub accounts: Accounts,
    pub has_agent: bool,
    pub has_ca_key: bool,
    pub has_cgroup_v1: bool,
    /// The UID of each component's pod, if its container runs and is no stand-in.
    pub pods: BTreeMap<Component, String>,
    /// Of the images that are needed, those that the runtime has.
    pub images: BTreeSet<ImageRef>,
    /// Those that this run has pulled, or was allowed to fail to.
    pub pulled: BTreeSet<ImageRef>,
    /// The objects that this run has patched.
    pub patched: BTreeSet<ObjectRef>,
    pub certificates: Inventory,
    pub backup: Fact<Sources>,
    /// If this host has a member.
    pub etcd: Option<EtcdFacts>,
    pub cluster: Fact<ClusterFacts>,
}

impl UpgradeFacts {
    pub fn text(&self, path: impl AsRef<Path>) -> Option<&str> {
        self.files.get(path.as_ref()).map(|file| file.contents.expose())
    }
}

#[derive(Clone, Debug)]
pub struct EtcdFacts {
    pub access: EtcdAccess,
    pub own: Option<MemberId>,
    pub survey: Fact<Survey>,
    /// Of the members that told.
    pub versions: BTreeMap<MemberId, KubernetesVersion>,
    /// The version that the members have agreed on, and that their data is in.
    pub cluster_version: Option<KubernetesVersion>,
}

#[derive(Clone, Debug)]
pub struct ClusterFacts {
    pub api: ApiAccess,
    pub config: ClusterConfig,
    pub kubelet: ComponentConfig,
    /// A worker sees only its own.
    pub nodes: Vec<Node>,
    /// What each API server says its version is. A worker asks none.
    pub servers: BTreeMap<SocketAddr, Fact<KubernetesVersion>>,
    /// Those of [`super::objects_of_interest`] that exist.
    pub objects: BTreeMap<ObjectRef, Value>,
    pub agents: Option<Lease>,
}
