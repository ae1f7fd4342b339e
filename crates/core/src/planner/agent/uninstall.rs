//! `agent uninstall`: hands the VIP over, and removes the agent.

use super::{PHASE, Shared};
use crate::Problem;
use crate::base::words::list;
use crate::kube::{ApiAccess, NodeName};
use crate::plan::{After, Plan, Task};
use crate::step::{AgentStep, ClusterStep, NodeStep};
use crate::{Fact, Kept, problem};

#[derive(Clone, Debug, Default)]
pub struct UninstallFacts {
    pub is_installed: bool,
    pub has_balancer: bool,
    /// Absent on a host that is no control plane.
    pub cluster: Fact<(ApiAccess, NodeName, Shared)>,
}

pub fn check(facts: &UninstallFacts) -> Result<(), Problem> {
    if !facts.has_balancer {
        return Ok(());
    }
    Err(problem!(OutageRisk, "this node reaches the API through the local endpoint")
.next("first run on each control plane, then on each worker: kubetide agent install --local-endpoint=false"))
}

pub fn plan(facts: &UninstallFacts) -> Plan {
    let mut plan = Plan::default();
    let removed =
        plan.then(&After::START, facts.is_installed.then(|| Task::new(PHASE, AgentStep::Remove)));
    if let Some(reason) = facts.cluster.why_unknown() {
        let problem = problem!(ApiDown, "cannot read the agents' objects in the cluster: {reason}");
        plan.unchecked.push(problem.next("run this again once this host's API server is ready"));
    }
    let Some((api, node, shared)) = facts.cluster.known() else { return plan };
    let lease = shared.lease.clone().unwrap_or_default();
    let own = lease.entry(node);
    let on_node = |step| Task::new(PHASE, api.on_node(node, step));
    let unlisted = plan.then(&removed, own.map(|_| on_node(NodeStep::DeleteAgentEntry)));

    let others: Vec<_> = lease.others(node).collect();
    let has_successor = lease.has_successor(node);
    let held = own.filter(|own| own.state.is_candidate()).and_then(|own| own.address);
    if let Some(address) = held.filter(|_| !has_successor) {
        plan.warnings.push(format!("no other agent is active, so nothing will answer at {address} until another VIP manager holds it"));
    }
    let must_wait = has_successor && lease.holding_node().as_ref() == Some(node);
    let handed_over = plan.then(&unlisted, must_wait.then(|| on_node(NodeStep::AwaitHandOver)));

    let what = "the agents' ServiceAccount, RBAC rules, Lease and settings";
    if !others.is_empty() {
        let nodes = list(others.iter().map(|entry| &entry.node));
        plan.kept.push(Kept::new(what, format!("the agents on {nodes} use them")));
    } else if !shared.objects.is_empty() {
        let objects = shared.objects.iter().cloned().collect();
        let delete = Task::new(PHASE, api.step(ClusterStep::Delete { what, objects }));
        plan.then(&handed_over, [delete.because("no other agent is listed")]);
    }
    plan
}
