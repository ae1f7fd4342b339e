//! `remove`: takes a node, live or dead, out of the cluster and out of etcd.

mod address;
pub mod automatic;
mod checks;
mod target;

use std::collections::BTreeSet;
use std::net::IpAddr;

pub use checks::check_pods;
pub use target::{Target, is_same_machine, resolve};

use super::reset::{self, Reset, ResetFacts};
use crate::agent::lease::Lease;
use crate::etcd::guard::Condition;
use crate::etcd::{EtcdAccess, Health, LockState, MemberStatus, Probed, quorum};
use crate::facts::{Budget, Node, Pod};
use crate::kube::{
    ApiAccess, CORDONED_ANNOTATION, HostPort, LEAVING_ANNOTATION, MEMBER_ANNOTATION, NodeName,
};
use crate::node::drain;
use crate::plan::{After, Plan, Task};
use crate::state::reset::Evidence;
use crate::step::api_endpoints::EndpointRemoval;
use crate::step::{EtcdStep, NodeStep, Overrides};
use crate::{Fact, Kept, Refusal, problem};

const PHASE: &str = "remove";

#[derive(Clone, Debug, Default)]
pub struct Remove {
    pub overrides: Overrides,
    pub keep_node: bool,
}

#[derive(Clone, Debug, Default)]
pub struct RemoveFacts {
    pub hostname: String,
    pub target: Target,
    /// Absent when etcd is external.
    pub etcd: Fact<(EtcdAccess, MemberStatus)>,
    pub cluster: Fact<NodeInCluster>,
    /// This run has drained the node. Pods that tolerate a cordon come back, so it cannot be seen.
    pub drained: bool,
}

/// What the API says.
#[derive(Clone, Debug)]
pub struct NodeInCluster {
    /// Through another node than the target, where one can be reached.
    pub api: ApiAccess,
    pub node: Option<Node>,
    /// Its kubelet is in touch with the cluster, and so can finish evictions.
    pub is_live: bool,
    pub traces: Traces,
    pub budgets: Vec<Budget>,
    /// The addresses of the ready API servers.
    pub ready_apis: BTreeSet<IpAddr>,
    /// The cluster's endpoint, and the addresses that it resolves to.
    pub endpoint: Option<(HostPort, BTreeSet<IpAddr>)>,
    pub agents: Option<Lease>,
}

/// What the cluster holds under a node's name, beside its Node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Traces {
    pub pods: Vec<Pod>,
    pub has_lease: bool,
    pub has_status_entry: bool,
    pub has_agent_entry: bool,
}

impl RemoveFacts {
    fn member(&self) -> Option<(&EtcdAccess, &MemberStatus, &Probed)> {
        let (access, status) = self.etcd.known()?;
        Some((access, status, status.member(self.target.member?)?))
    }

    fn node(&self) -> Option<(&NodeInCluster, &Node)> {
        let cluster = self.cluster.known()?;
        Some((cluster, cluster.node.as_ref()?))
    }

    fn is_control_plane(&self) -> bool {
        self.member().is_some() || self.node().is_some_and(|(_, node)| node.is_control_plane())
    }

    fn is_live(&self) -> bool {
        self.node().is_some_and(|(cluster, _)| cluster.is_live)
    }

    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        let of_node = self.node().into_iter().flat_map(|(_, node)| node.addresses.clone());
        of_node.chain(self.member().and_then(|(.., probed)| probed.member.address())).collect()
    }

    pub fn label(&self) -> String {
        let member = self.target.member.map(|id| id.to_string());
        self.target.node.as_ref().map(ToString::to_string).or(member).unwrap_or_default()
    }
}

/// From another machine.
pub fn plan(remove: &Remove, facts: &RemoveFacts) -> Result<Plan, Refusal> {
    let mut plan = Plan::default();
    plan.warnings = checks::check(remove, facts)?;
    let drained = drain(&mut plan, remove, facts)?;
    let left = remove_member(&mut plan, &drained, remove, facts);
    let left = plan.then(&left, remove_endpoint(remove, facts));
    if remove.keep_node {
        plan.kept.extend(facts.node().map(|(_, node)| {
            Kept::new(format!("the Node {}", node.name), "--keep-node was given")
        }));
    } else {
        delete_node(&mut plan, &left, facts);
    }
    Ok(plan)
}

/// On the departing host, where the reset takes the place of removing the member.
pub fn plan_here(
    remove: &Remove,
    facts: &RemoveFacts,
    reset: &Reset,
    host: &ResetFacts,
) -> Result<Plan, Refusal> {
    let mut plan = Plan::default();
    let mut drained = After::START;
    if Evidence::saved(&host.stored).is_none() {
        plan.warnings = checks::check(remove, facts)?;
        drained = drain(&mut plan, remove, facts)?;
    }
    if let Some(reason) = facts.cluster.why_unknown() {
        // Going on would delete the credentials needed to delete the Node.
        let problem = problem!(ApiDown, "cannot reach the Kubernetes API: {reason}");
        return Err(problem.next("run this again; or clean only the host: kubetide reset").into());
    }
    reset::extend(&mut plan, &drained, reset, host, &|plan, cleaned| {
        delete_node(plan, cleaned, facts)
    })?;
    Ok(plan)
}

/// After a failure: a node that stays in the cluster returns to service.
pub fn rollback(facts: &RemoveFacts) -> Plan {
    let mut plan = Plan::default();
    let has_left_etcd =
        facts.target.member.is_some() && facts.etcd.is_known() && facts.member().is_none();
    if let Some((cluster, node)) = facts.node().filter(|_| !has_left_etcd) {
        let marks =
            [(CORDONED_ANNOTATION, NodeStep::Uncordon), (LEAVING_ANNOTATION, NodeStep::AllowVip)];
        let set = marks.into_iter().filter(|(mark, _)| node.annotations.contains_key(*mark));
        plan.then(
            &After::START,
            set.map(|(_, step)| Task::new(PHASE, cluster.api.on_node(&node.name, step))),
        );
    }
    plan
}

/// On the departing host, there is no rollback once the reset has begun.
pub fn rollback_here(facts: &RemoveFacts, host: &ResetFacts) -> Plan {
    if Evidence::saved(&host.stored).is_some() { Plan::default() } else { rollback(facts) }
}

/// Whether no check refuses it, before any drain.
pub fn is_allowed(remove: &Remove, facts: &RemoveFacts) -> bool {
    checks::check(remove, facts).is_ok()
}

/// Whether this member status allows the removal. If not, ask again with a longer timeout.
pub fn may_remove(target: &Target, status: &MemberStatus) -> bool {
    target.member.is_none_or(|id| quorum::check_removal(status, id).is_ok())
}

fn drain(plan: &mut Plan, remove: &Remove, facts: &RemoveFacts) -> Result<After, Refusal> {
    let moved = if remove.keep_node { After::START } else { address::hand_over(plan, facts) };
    let Some((cluster, node)) =
        facts.node().filter(|_| facts.is_live() && !facts.drained && !remove.keep_node)
    else {
        return Ok(moved);
    };
    let pods = &cluster.traces.pods;
    plan.warnings.extend(drain::predict(&remove.overrides, pods, &cluster.budgets)?);
    let on_node = |step| Task::new(PHASE, cluster.api.on_node(&node.name, step));
    let handed_over = plan.then(&moved, hand_over(facts));
    // The list of pods is final only after the cordon.
    let cordoned =
        plan.then_replan(&handed_over, (!node.unschedulable).then(|| on_node(NodeStep::Cordon)));
    let drained = plan.then(&cordoned, drain::eviction(&remove.overrides, node, pods).map(on_node));
    plan.replan();
    Ok(drained)
}

fn hand_over(facts: &RemoveFacts) -> Option<Task> {
    let (access, status, probed) = facts.member()?;
    let from = probed.member.id;
    (status.leader == Some(from))
        .then(|| Task::new(PHASE, access.step(EtcdStep::MoveLeadership { from })))
}

/// The lock is taken only after the drain, which may be long, and the checks are made again under it.
fn remove_member(plan: &mut Plan, after: &After, remove: &Remove, facts: &RemoveFacts) -> After {
    let Some((access, status, probed)) = facts.member() else { return after.clone() };
    let Probed { member, health } = probed;
    let lock = Task::new(PHASE, access.lock(&facts.hostname, format!("remove {}", member.label())));
    let locked = plan.then_replan(after, (status.lock != LockState::Ours).then_some(lock));
    let is_down = *health != Health::Healthy;
    let mut steps = Vec::new();
    if is_down && !member.learner {
        steps.push(access.step(EtcdStep::SaveSnapshot));
    }
    if let Some((cluster, node)) = facts.node()
        && !remove.keep_node
        && !node.annotations.contains_key(MEMBER_ANNOTATION)
    {
        steps.push(cluster.api.on_node(&node.name, NodeStep::NoteMember(member.id)));
    }
    // A node that was taken for dead was not drained.
    let only_if =
        if is_down && !facts.is_live() { Condition::StillDown } else { Condition::Always };
    steps.extend([access.remove(member, only_if), access.step(EtcdStep::Unlock)]);
    plan.in_sequence(&locked, PHASE, steps)
}

/// Without its member, an API server can no longer renew its lease. One that uses an external etcd
/// serves, and stays listed, until its host is reset.
fn remove_endpoint(remove: &Remove, facts: &RemoveFacts) -> Option<Task> {
    let cluster = facts.cluster.known()?;
    let has_voter = facts.member().is_some_and(|(.., probed)| !probed.member.learner);
    let loses_node =
        !remove.keep_node && facts.node().is_some_and(|(_, node)| node.is_control_plane());
    let etcd = facts.etcd.known().map(|(access, status)| (access, status));
    let mut removal = EndpointRemoval::of_machine(facts.addresses(), facts.target.member, etcd);
    removal.ready = cluster.ready_apis.clone();
    if !has_voter {
        removal.addresses.retain(|address| !cluster.ready_apis.contains(address));
    }
    removal.step(&cluster.api).filter(|_| has_voter || loses_node).map(|it| Task::new(PHASE, it))
}

fn delete_node(plan: &mut Plan, after: &After, facts: &RemoveFacts) -> After {
    match (facts.cluster.known(), &facts.target.node) {
        (Some(cluster), Some(name)) => {
            forget_node(plan, after, &cluster.api, name, cluster.node.is_some(), &cluster.traces)
        }
        _ => after.clone(),
    }
}

pub(super) fn forget_node(
    plan: &mut Plan,
    after: &After,
    api: &ApiAccess,
    name: &NodeName,
    exists: bool,
    traces: &Traces,
) -> After {
    let steps = steps_to_forget(exists, traces).into_iter().map(|step| api.on_node(name, step));
    plan.in_sequence(after, PHASE, steps)
}

/// The Node goes before its pods and Lease, which a DaemonSet or a kubelet would otherwise recreate.
pub(super) fn steps_to_forget(exists: bool, traces: &Traces) -> Vec<NodeStep> {
    let steps = [
        (traces.has_status_entry, NodeStep::DeleteStatusEntry),
        (exists, NodeStep::Delete),
        (traces.has_agent_entry, NodeStep::DeleteAgentEntry),
        (exists || traces.has_lease || !traces.pods.is_empty(), NodeStep::DeleteLeftovers),
    ];
    steps.into_iter().filter_map(|(is_needed, step)| is_needed.then_some(step)).collect()
}
