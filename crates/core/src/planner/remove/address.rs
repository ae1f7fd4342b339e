//! The floating address leaves a node before anything else does.

use super::{NodeInCluster, PHASE, RemoveFacts};
use crate::agent::lease::{Entry, Lease};
use crate::kube::LEAVING_ANNOTATION;
use crate::node::vip;
use crate::plan::{After, Plan, Task};
use crate::planner::agent::local_endpoint::is_switched;
use crate::step::NodeStep;
use crate::{Code, Problem};

/// The node's agent, and whether another could take its place.
fn agent(facts: &RemoveFacts) -> Option<(&NodeInCluster, &Lease, &Entry, bool)> {
    let cluster = facts.cluster.known()?;
    let lease = cluster.agents.as_ref()?;
    let own = lease.entry(facts.target.node.as_ref()?)?;
    Some((cluster, lease, own, vip::has_successor(lease, &own.node, &cluster.ready_apis)))
}

/// A warning, or a refusal.
pub(super) fn check(facts: &RemoveFacts, is_up: bool) -> Result<Option<String>, Problem> {
    let Some((cluster, _, own @ Entry { node, .. }, false)) = agent(facts) else { return Ok(None) };
    let Some(duty) = own.duty(cluster.node.as_ref().is_some_and(is_switched)) else {
        return Ok(None);
    };
    let text = format!("no other control plane has an agent that could take {duty} from {node}");
    let next = "on one of them, run: kubetide agent install";
    match (own.state.is_candidate(), is_up) {
        (false, _) => Ok(None),
        (true, true) => Err(Problem::new(Code::OutageRisk, text).next(next)),
        (true, false) => Ok(Some(format!("{text}; {next}"))),
    }
}

pub(super) fn hand_over(plan: &mut Plan, facts: &RemoveFacts) -> After {
    let Some(((cluster, lease, own, true), (_, node))) = agent(facts).zip(facts.node()) else {
        return After::START;
    };
    let on_node = |step| Task::new(PHASE, cluster.api.on_node(&node.name, step));
    let must_ask = !node.annotations.contains_key(LEAVING_ANNOTATION);
    let asked = plan.then(&After::START, must_ask.then(|| on_node(NodeStep::ReleaseVip)));
    // A dead node's agent will never answer, so only its Lease is waited for.
    let may_answer = must_ask && cluster.is_live && own.state.is_candidate();
    let holds = lease.holding_node().as_ref() == Some(&node.name);
    plan.then(&asked, (holds || may_answer).then(|| on_node(NodeStep::AwaitHandOver)))
}
