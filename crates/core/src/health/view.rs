//! What `status` and `doctor` see. Each part may be missing without the others.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::vitals::Vitals;
use crate::agent::lease::Lease;
use crate::config::ClusterConfig;
use crate::config::maintenance::Duty;
use crate::etcd::Alarm;
use crate::etcd::AlarmKind;
use crate::etcd::split_brain::SplitBrain;
use crate::etcd::{EtcdAccess, Member, MemberId, MemberStatus, Port};
use crate::facts::{
    Certificate, Damage, Files, KubeletSettings, Machine, Node, Runs, Runtime, Sandbox, Unit,
};
use crate::health::drift::ControlPlanes;
use crate::kube::{ApiAccess, HostPort, KubernetesVersion, NodeName};
use crate::network::Inventory;
use crate::plan::Plan;
use crate::problem;
use crate::state::Stored;
use crate::state::maintenance::DutyFailure;
use crate::state::unfinished::Unfinished;
use crate::{Fact, Problem};

#[derive(Clone, Debug, Default)]
pub struct ClusterView {
    pub now: Timestamp,
    /// The server that the kubeconfig names, and why it is not ready if it is not.
    pub endpoint: Option<(HostPort, Option<String>)>,
    pub api: Fact<ApiView>,
    /// The endpoint answers, and rejects the kubeconfig's credential.
    pub is_unauthorized: bool,
    /// Absent when etcd is external.
    pub etcd: Fact<EtcdView>,
    /// Each API server, asked at its own address. Empty from outside the nodes' network.
    pub servers: BTreeMap<SocketAddr, ServerView>,
    /// For `doctor`: what the control planes run with, and what the cluster stores.
    pub arguments: Option<(ControlPlanes, ClusterConfig)>,
    /// Looked for only on a control plane.
    pub split_brain: Option<SplitBrain>,
}

#[derive(Clone, Debug)]
pub struct ApiView {
    pub access: ApiAccess,
    pub version: Option<KubernetesVersion>,
    pub nodes: Vec<Node>,
    /// The names in an old cluster's ClusterStatus.
    pub status_entries: Vec<NodeName>,
    pub agents: Option<Lease>,
}

#[derive(Clone, Debug)]
pub struct EtcdView {
    pub access: EtcdAccess,
    pub status: MemberStatus,
    /// The client ports of the members that timed out. Empty where etcd is asked through a pod.
    pub ports: BTreeMap<MemberId, Port>,
    pub stats: BTreeMap<MemberId, MemberStats>,
    pub quota_bytes: u64,
    /// How long this run has seen each member as a learner, or down.
    pub watched: BTreeMap<MemberId, Duration>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemberStats {
    pub database_bytes: u64,
    /// What a defragmentation would leave of them.
    pub used_bytes: u64,
    /// Asked for only under an alarm.
    pub quota_bytes: Option<u64>,
    pub alarms: Vec<String>,
    pub version: Option<KubernetesVersion>,
}

#[derive(Clone, Debug, Default)]
pub struct ServerView {
    /// Why it is not ready.
    pub trouble: Option<String>,
    pub certificate: Option<Certificate>,
    /// For `doctor`: why it cannot read Secrets, and the IDs of the keys that sign its tokens.
    pub secrets_error: Option<String>,
    pub signing_keys: Option<String>,
}

impl ClusterView {
    /// Empty while the API does not answer.
    pub fn nodes(&self) -> &[Node] {
        self.api.known().map_or(&[], |api| &api.nodes)
    }

    pub fn stacked_etcd(&self) -> Result<&EtcdView, Problem> {
        match &self.etcd {
            Fact::Known(etcd) => Ok(etcd),
            Fact::Absent => {
                Err(problem!(Unsupported, "etcd is external").next("use its own tools"))
            }
            Fact::Unknown(why) => {
                Err(problem!(EtcdUnreachable, "cannot ask etcd: {why}").next("kubetide doctor"))
            }
        }
    }

    /// The addresses of the API servers that were found ready there.
    pub fn ready_apis(&self) -> BTreeSet<IpAddr> {
        let ready = self.servers.iter().filter(|(_, server)| server.trouble.is_none());
        ready.map(|(address, _)| address.ip()).collect()
    }

    /// Whether any part of it is known not to work.
    pub fn is_down(&self, node: &Node) -> bool {
        let mut members = self.etcd.known().into_iter().flat_map(|etcd| etcd.status.voters());
        let mut own =
            self.servers.iter().filter(|(address, _)| node.addresses.contains(&address.ip()));
        node.runs == Runs::None
            || own.any(|(_, server)| server.trouble.is_some())
            || members.any(|it| it.member.name == node.name.as_str() && !it.is_healthy_voter())
    }

    /// Why the control planes are not all healthy, ignoring `except`.
    pub fn health_problem(&self, except: Option<&NodeName>) -> Option<String> {
        if let Some(reason) = self.api.why_unknown().or(self.etcd.why_unknown()) {
            return Some(reason.to_owned());
        }
        let voters = self.etcd.known().into_iter().flat_map(|etcd| etcd.status.voters());
        let mut others =
            voters.filter(|probed| except.is_none_or(|it| probed.member.name != it.as_str()));
        if let Some(probed) = others.find(|probed| !probed.is_healthy_voter()) {
            return Some(format!("the etcd member {} is {}", probed.member.label(), probed.health));
        }
        // A Node stops reporting while its own API server is down, and takes seconds to recover.
        let nodes = self.nodes().iter();
        let mut others = nodes.filter(|node| node.is_control_plane() && Some(&node.name) != except);
        if let Some(node) = others.find(|node| node.runs == Runs::None) {
            return Some(format!("the Node {} is not Ready", node.name));
        }
        let own = self.nodes().iter().find(|it| Some(&it.name) == except);
        let is_own = |address| own.is_some_and(|node| node.addresses.contains(&address));
        let mut others = self.servers.iter().filter(|(address, _)| !is_own(address.ip()));
        others.find_map(|(_, server)| server.trouble.clone())
    }
}

impl ApiView {
    /// A Node that shares either its name or its address may be a member's.
    pub fn node_of(&self, member: &Member) -> Option<&Node> {
        let has_address = |node: &&Node| {
            member.address().is_some_and(|address| node.addresses.contains(&address))
        };
        let by_name = self.nodes.iter().find(|node| node.name.as_str() == member.name);
        by_name.or_else(|| self.nodes.iter().find(has_address))
    }
}

#[derive(Clone, Debug, Default)]
pub struct HostView {
    pub now: Timestamp,
    /// Set if it is in a cluster.
    pub name: Option<NodeName>,
    pub stored: Stored,
    pub unfinished: Option<Unfinished>,
    /// The command that would finish a rotation.
    pub rotation: Option<&'static str>,
    /// kubetide's own files that cannot be read.
    pub damaged_state: Vec<Problem>,
    pub machine: Machine,
    pub runtime: Fact<Runtime>,
    pub has_sandbox_image: Option<bool>,
    pub sandboxes: Vec<Sandbox>,
    pub kubelet: Fact<Unit>,
    pub kubelet_settings: KubeletSettings,
    pub vitals: Vitals,
    pub network: Inventory,
    /// The binaries in the runtime's CNI directories, and in the usual ones.
    pub cni_plugins: BTreeSet<PathBuf>,
    /// Every file that the kubelet reads as a static pod.
    pub manifests: Files,
    pub certificates: BTreeMap<PathBuf, Fact<Certificate>>,
    pub damaged_keys: Damage,
    /// On the disks that a restart writes to.
    pub free_bytes: BTreeMap<PathBuf, u64>,
    /// Its API server's address, and whether that is ready.
    pub api: Option<(SocketAddr, bool)>,
    pub endpoint: Option<(HostPort, Fact<BTreeSet<IpAddr>>)>,
    pub cluster: Fact<ClusterConfig>,
    /// Why its agent, if it has one, could not take the address over.
    pub agent_trouble: Option<String>,
    pub balancer_trouble: Option<String>,
    pub failed_duties: BTreeMap<Duty, DutyFailure>,
    pub clock_ahead: Option<SignedDuration>,
    pub kubelet_access: Option<KubeletAccess>,
    /// What a reset would do to a host that is in no cluster.
    pub reset: Fact<Plan>,
}

impl EtcdView {
    pub fn has_alarm(&self, kind: AlarmKind) -> bool {
        self.alarms().iter().filter_map(|line| Alarm::parse(line)).any(|alarm| alarm.kind == kind)
    }

    pub fn quota_of(&self, stats: &MemberStats) -> u64 {
        stats.quota_bytes.unwrap_or(self.quota_bytes)
    }

    /// Every member reports every alarm.
    pub fn alarms(&self) -> &[String] {
        self.stats
            .values()
            .map(|stats| &stats.alarms[..])
            .find(|it| !it.is_empty())
            .unwrap_or_default()
    }
}

/// What goes wrong when the kubelet's credential asks for its own Node.
#[derive(Clone, Debug)]
pub enum KubeletAccess {
    Rejected(String),
    NoNode,
    Unreachable(String),
}
