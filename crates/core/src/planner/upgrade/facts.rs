//! What an upgrade is planned from.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use jiff::Timestamp;
use serde_json::Value;

use crate::Fact;
use crate::backup::Sources;
use crate::config::{ClusterConfig, ComponentConfig};
use crate::facts::{Accounts, Node};
use crate::kube::{ApiAccess, ImageRef, KubernetesVersion, ObjectRef};
use crate::node::NodeFacts;
use crate::planner::certs::renew::Inventory;
use crate::render::HostProfile;
use crate::state::upgrade::Attempt;

#[derive(Clone, Debug)]
pub struct UpgradeFacts {
    pub now: Timestamp,
    pub node: NodeFacts,
    pub attempt: Option<Attempt>,
    /// This run has been past its checks.
    pub has_begun: bool,
    pub profile: HostProfile,
    pub accounts: Accounts,
    pub has_ca_key: bool,
    pub has_cgroup_v1: bool,
    /// The command line that the kubelet's unit gives it.
    pub kubelet_args: Vec<String>,
    /// Of the images that are needed, those that the runtime has.
    pub images: BTreeSet<ImageRef>,
    /// Those that this run has pulled, or was allowed to fail to.
    pub pulled: BTreeSet<ImageRef>,
    /// The objects that this run has patched.
    pub patched: BTreeSet<ObjectRef>,
    pub certificates: Inventory,
    pub backup: Fact<Sources>,
    pub cluster: Fact<UpgradeCluster>,
}

#[derive(Clone, Debug)]
pub struct UpgradeCluster {
    pub api: ApiAccess,
    pub config: ClusterConfig,
    pub kubelet: ComponentConfig,
    /// A worker sees only its own.
    pub nodes: Vec<Node>,
    /// What each API server says its version is. A worker asks none.
    pub servers: BTreeMap<SocketAddr, Fact<KubernetesVersion>>,
    /// Those of [`super::objects_of_interest`] that exist.
    pub objects: BTreeMap<ObjectRef, Value>,
}
