//! Draining a node, and returning it to service.

use serde_json::json;

use super::vip;
use crate::base::words::{count, list, some_of};
use crate::codec::duration;
use crate::facts::{Budget, Node, Pod};
use crate::kube::{
    ApiAccess, CORDONED_ANNOTATION, KubernetesVersion, LEAVING_ANNOTATION, NodeName, ObjectRef,
    UPGRADING_ANNOTATION,
};
use crate::plan::{After, Plan, Task};
use crate::step::{NodeStep, Overrides, Step};
use crate::{Code, Problem, Refusal, problem};

const PHASE: &str = "apply";

/// Nodes that an upgrade or a reboot takes out of service.
#[derive(Clone, Debug)]
pub struct DrainFacts {
    pub api: ApiAccess,
    pub nodes: Vec<(Node, Vec<Pod>)>,
    pub budgets: Vec<Budget>,
    /// This run has evicted the pods.
    pub has_evicted: bool,
}

/// All are cordoned before the first eviction, so that no pod moves from one to another.
pub fn plan(
    to: Option<&KubernetesVersion>,
    overrides: &Overrides,
    facts: &DrainFacts,
) -> Result<Plan, Refusal> {
    let (mut plan, api) = (Plan::default(), &facts.api);
    for (node, _) in &facts.nodes {
        let is_marked =
            to.is_none_or(|to| node.annotations.get(UPGRADING_ANNOTATION) == Some(&to.to_string()));
        let mark = (!is_marked).then(|| mark(api, &node.name, to));
        let cordon = (!node.unschedulable).then(|| api.on_node(&node.name, NodeStep::Cordon));
        plan.in_sequence(&After::START, PHASE, mark.into_iter().chain(cordon));
    }
    plan.replan();
    let cordoned = plan.end();
    // No kubelet would confirm a silent node's evictions. It is here only if an earlier run drained it.
    for (node, pods) in facts.nodes.iter().filter(|(it, _)| !it.is_silent && !facts.has_evicted) {
        plan.warnings.extend(predict(overrides, pods, &facts.budgets)?);
        // Until it is cordoned, an empty node may still get a pod.
        let (ignore_budgets, limit) = (overrides.ignore_disruption_budgets, overrides.timeout);
        let forecast =
            NodeStep::Drain { pods: Vec::new(), volumes_staying: 0, ignore_budgets, limit };
        let evict = eviction(overrides, node, pods).or((!node.unschedulable).then_some(forecast));
        let evict = evict.map(|step| api.on_node(&node.name, step));
        plan.then(&cordoned, evict.map(|step| Task::new(PHASE, step)));
    }
    Ok(plan)
}

/// Keeps the VIP away from a node until it is back in service.
pub fn release_vip(api: &ApiAccess, name: &NodeName, has_successor: bool) -> Plan {
    let mut plan = Plan::default();
    if has_successor {
        plan.in_sequence(&After::START, PHASE, vip::RELEASE.map(|step| api.on_node(name, step)));
    } else {
        plan.warnings.push(format!("no agent can take the floating address from {name}"));
    }
    plan
}

/// Someone else's cordon stays. The annotation is removed last, so that a second run finds the Node
/// if this one is interrupted.
pub fn return_to_service<'a>(api: &ApiAccess, nodes: impl IntoIterator<Item = &'a Node>) -> Plan {
    let mut plan = Plan::default();
    for Node { name, annotations, .. } in nodes {
        let steps = [
            (LEAVING_ANNOTATION, api.on_node(name, NodeStep::AllowVip)),
            (CORDONED_ANNOTATION, api.on_node(name, NodeStep::Uncordon)),
            (UPGRADING_ANNOTATION, mark(api, name, None)),
        ];
        let due = steps.into_iter().filter(|(key, _)| annotations.contains_key(*key));
        plan.in_sequence(&After::START, PHASE, due.map(|(_, step)| step));
    }
    plan
}

fn mark(api: &ApiAccess, name: &NodeName, to: Option<&KubernetesVersion>) -> Step {
    let patch = json!({"metadata": {"annotations": {UPGRADING_ANNOTATION: to}}});
    let what = format!("record the upgrade's progress on {name}");
    api.patch(what, ObjectRef::node(name), patch)
}

/// The warnings, or everything that would block the drain for good.
pub fn predict(
    overrides: &Overrides,
    pods: &[Pod],
    budgets: &[Budget],
) -> Result<Vec<String>, Vec<Problem>> {
    let running: Vec<_> = pods.iter().filter(|pod| pod.is_evictable() && !pod.ending).collect();
    let (mut warnings, mut blockers) = (Vec::new(), Vec::new());

    let with_data = list(running.iter().filter(|pod| pod.has_empty_dir));
    warnings.extend(
        (!with_data.is_empty())
            .then(|| format!("the drain deletes the emptyDir data of {with_data}")),
    );

    let unmanaged: Vec<_> = running.iter().filter(|pod| pod.controller.is_none()).collect();
    if !unmanaged.is_empty() && !overrides.delete_unmanaged_pods {
        let (number, names) = (count(unmanaged.len(), "pod"), some_of(unmanaged));
        let problem = problem!(DrainBlocked, "no controller would recreate {number}: {names}");
        blockers.push(problem.next("move them, or pass --delete-unmanaged-pods"));
    }
    let budgets = if overrides.ignore_disruption_budgets { &[] } else { budgets };
    let next = "change the budget or add replicas, or pass --ignore-disruption-budgets";
    for budget in budgets.iter().filter(|budget| budget.disruptions_allowed == 0) {
        let held: Vec<_> = running.iter().filter(|pod| pod.ready && budget.covers(pod)).collect();
        let summary =
            format!("the disruption budget {budget} allows no eviction of {}", some_of(&held));
        match (held.is_empty(), budget.healthy >= budget.expected) {
            (true, _) => {}
            // Longhorn's and CloudNativePG's operators lift theirs once the node is cordoned.
            (false, true) => warnings.push(format!(
                "{summary}; unless its operator lifts it once the node is cordoned, the drain fails after {}",
                duration::format(overrides.timeout)
            )),
            (false, false) => warnings.push(format!(
                "{summary} until more than {} of its {} pods are healthy",
                budget.healthy, budget.expected
            )),
        }
    }
    for pod in running {
        let covering: Vec<_> = budgets.iter().filter(|budget| budget.covers(pod)).collect();
        if covering.len() > 1 {
            let summary = format!(
                "{pod} cannot be evicted while several budgets cover it: {}",
                list(covering)
            );
            blockers.push(Problem::new(Code::DrainBlocked, summary).next(next));
        }
    }
    if blockers.is_empty() { Ok(warnings) } else { Err(blockers) }
}

/// The step that drains a cordoned node, unless it is empty.
pub fn eviction(overrides: &Overrides, node: &Node, pods: &[Pod]) -> Option<NodeStep> {
    let (pods, staying): (Vec<_>, Vec<_>) = pods.iter().cloned().partition(Pod::is_evictable);
    let volumes_staying = staying.iter().map(|pod| pod.volume_claims).sum();
    let is_empty = pods.is_empty() && node.attached_volumes.len() <= volumes_staying;
    let (ignore_budgets, limit) = (overrides.ignore_disruption_budgets, overrides.timeout);
    (!is_empty).then_some(NodeStep::Drain { pods, volumes_staying, ignore_budgets, limit })
}

/// What deleting the Node would let start elsewhere, although it may still be running here.
pub fn pinned_work(node: &Node, pods: &[Pod]) -> Vec<String> {
    let stateful = pods.iter().filter(|pod| pod.is_controlled_by("StatefulSet"));
    let volumes = node.attached_volumes.iter().map(|volume| format!("the volume {volume}"));
    stateful.map(|pod| format!("the pod {pod}")).chain(volumes).collect()
}
