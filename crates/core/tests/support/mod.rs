//! Facts about a small cluster. Each type that has no default is built here, and only here.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use kubetide_core::config::CONTROL_PLANE_ROLE;
use kubetide_core::etcd::{
    ClusterId, EtcdAccess, EtcdCredential, EtcdUrl, LockHolder, LockState, Member, MemberId,
    MemberStatus, Probed,
};
use kubetide_core::facts::{Node, PairPaths, Pod};
use kubetide_core::kube::{ApiAccess, Component, CriSocket, NodeName};
use kubetide_core::node::drain::pinned_work;
use kubetide_core::plan::{After, Plan, Task};
use kubetide_core::planner::join::{Candidate, MembershipFacts, Replacement, SuspectNode};
use kubetide_core::planner::remove::{NodeInCluster, Traces};
use kubetide_core::step::RolloutStep;
use kubetide_core::{Fact, Refusal};
use serde_json::json;

pub const CLUSTER: ClusterId = ClusterId(7);
pub const DEAD_FOR: Duration = Duration::from_secs(60);

/// A machine is known by the last byte of its address.
pub fn address(machine: u8) -> IpAddr {
    IpAddr::from([198, 18, 0, machine])
}

pub fn member(id: MemberId, name: &str, machine: u8, learner: bool) -> Member {
    Member {
        id,
        name: name.into(),
        peer_urls: vec![EtcdUrl::peer(address(machine))],
        client_urls: vec![EtcdUrl::client(address(machine))],
        learner,
    }
}

/// One that a quorum has confirmed.
pub fn status(members: Vec<Probed>) -> MemberStatus {
    let lock = LockState::Free;
    MemberStatus { cluster: CLUSTER, members, confirmed: true, leader: None, lock, joining: None }
}

pub fn taken_lock() -> LockState {
    LockState::Taken(LockHolder { host: "another".into(), doing: "reset".into() })
}

pub fn node(name: &str, machine: u8, is_control_plane: bool) -> Node {
    let labels = BTreeMap::from_iter(is_control_plane.then_some((CONTROL_PLANE_ROLE, "")));
    let object = json!({
        "metadata": {"name": name, "labels": labels},
        "status": {"addresses": [{"address": address(machine)}]},
    });
    Node::from_object(&object).expect("a valid Node")
}

pub fn pod(name: &str, controller: Option<&str>) -> Pod {
    Pod {
        namespace: "shop".into(),
        name: name.into(),
        labels: [("app".into(), name.into())].into(),
        controller: controller.map(Into::into),
        ready: true,
        ..Pod::default()
    }
}

pub fn etcd_access() -> EtcdAccess {
    let client = PairPaths::new(Path::new("/pki"), "client");
    let credential = EtcdCredential::Files { ca: "/pki/ca.crt".into(), client };
    EtcdAccess { credential, hints: BTreeSet::new() }
}

pub fn cluster_facts(
    node: Option<Node>,
    traces: Traces,
    is_live: bool,
    ready_apis: BTreeSet<IpAddr>,
) -> NodeInCluster {
    let api = ApiAccess::file("/admin.conf");
    NodeInCluster {
        api,
        node,
        is_live,
        traces,
        budgets: Vec::new(),
        ready_apis,
        endpoint: None,
        agents: None,
    }
}

/// As a blank host finds them.
pub fn membership_facts(status: Fact<MemberStatus>) -> MembershipFacts {
    MembershipFacts {
        api: ApiAccess::file("/admin.conf"),
        access: etcd_access(),
        status,
        on_disk: None,
        has_manifest: false,
        local_pods: Vec::new(),
        suspects: BTreeMap::new(),
        orphans: Vec::new(),
    }
}

pub fn suspect_node(node: &Node, traces: Traces, silent_for: Duration) -> SuspectNode {
    SuspectNode {
        name: node.name.clone(),
        addresses: node.addresses.clone(),
        silent_for: Some(silent_for),
        pinned_work: pinned_work(node, &traces.pods),
        traces,
    }
}

/// A host on its way to being a control plane.
pub struct Joiner {
    name: NodeName,
    machine: u8,
    replacement: Replacement,
}

impl Joiner {
    pub fn new(name: &str, machine: u8, replace_dead: bool) -> Self {
        let replacement = Replacement { allowed: replace_dead, dead_for: DEAD_FOR };
        Self { name: name.parse().expect("a valid name"), machine, replacement }
    }

    pub fn candidate<'a>(&'a self, facts: &'a MembershipFacts) -> Candidate<'a> {
        static SOCKET: LazyLock<CriSocket> = LazyLock::new(CriSocket::containerd);
        Candidate {
            facts,
            replacement: &self.replacement,
            name: &self.name,
            peer_url: EtcdUrl::peer(address(self.machine)),
            data_dir: Path::new("/var/lib/etcd"),
            socket: &SOCKET,
            is_fresh: true,
        }
    }

    /// etcd's part of a join. `prepare` stands for the keys and the kubelet, which come in between.
    /// The manifest holds only the peer URLs that the member starts with, one a line.
    pub fn plan(&self, facts: &MembershipFacts, prepare: Option<Task>) -> Result<Plan, Refusal> {
        let candidate = self.candidate(facts);
        let obstacles = candidate.obstacles()?;
        let mut plan = Plan::default();
        let watched = candidate.watch(&mut plan, &After::START, &obstacles);
        let prepared = plan.then(&watched, prepare);
        candidate.join_etcd(&mut plan, &prepared, &obstacles, |plan, after, members| {
            let contents = members.iter().map(|(_, url)| format!("{url}\n")).collect();
            let write = RolloutStep::write_manifest(Component::Etcd, contents);
            Ok(plan.then(after, [Task::new("etcd-join", write)]))
        })?;
        Ok(plan)
    }
}
