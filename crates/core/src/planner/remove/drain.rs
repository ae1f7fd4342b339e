//! What stands in the way of emptying a node, found out before it is cordoned.

use crate::Problem;
use crate::facts::{Budget, Node, Pod};
use crate::step::{NodeStep, Overrides};
use crate::words::{count, list, some_of};

/// The warnings, or everything that would block the drain for good.
pub(super) fn predict(
    overrides: &Overrides,
    pods: &[Pod],
    budgets: &[Budget],
) -> Result<Vec<String>, Vec<Problem>> {
    let running: Vec<_> = pods.iter().filter(|pod| pod.is_evictable() && !pod.ending).collect();
    let (mut warnings, mut blockers) = (Vec::new(), Vec::new());

    let unmanaged: Vec<_> = running.iter().filter(|pod| pod.controller.is_none()).collect();
    if !unmanaged.is_empty() && !overrides.delete_unmanaged_pods {
        let summary = format!(
            "no controller would start {} again: {}",
            count(unmanaged.len(), "pod"),
            some_of(unmanaged)
        );
        blockers.push(Problem::new(summary).next("move them, or pass --delete-unmanaged-pods"));
    }
    let budgets = if overrides.ignore_disruption_budgets { &[] } else { budgets };
    let next = "change the budget or add replicas, or pass --ignore-disruption-budgets";
    for budget in budgets.iter().filter(|budget| budget.disruptions_allowed == 0) {
        let held: Vec<_> = running.iter().filter(|pod| pod.ready && budget.covers(pod)).collect();
        let summary =
            format!("the disruption budget {budget} allows no eviction of {}", some_of(&held));
        match (held.is_empty(), budget.healthy >= budget.expected) {
            (true, _) => {}
            (false, true) => blockers.push(
                Problem::new(summary)
                    .detail("all its pods are healthy, so waiting would not help")
                    .next(next),
            ),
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
            blockers.push(Problem::new(summary).next(next));
        }
    }
    if blockers.is_empty() { Ok(warnings) } else { Err(blockers) }
}

/// The step that empties a cordoned node, unless it is empty.
pub fn eviction(overrides: &Overrides, node: &Node, pods: &[Pod]) -> Option<NodeStep> {
    let (pods, staying): (Vec<_>, Vec<_>) = pods.iter().cloned().partition(Pod::is_evictable);
    let volumes_staying = staying.iter().map(|pod| pod.volume_claims).sum();
    let is_empty = pods.is_empty() && node.attached_volumes.len() <= volumes_staying;
    let (ignore_budgets, limit) = (overrides.ignore_disruption_budgets, overrides.timeout);
    (!is_empty).then_some(NodeStep::Drain { pods, volumes_staying, ignore_budgets, limit })
}

/// What deleting the Node would free to start elsewhere, although it may still be running here.
pub fn pinned_work(node: &Node, pods: &[Pod]) -> Vec<String> {
    let stateful = pods.iter().filter(|pod| pod.is_controlled_by("StatefulSet"));
    let volumes = node.attached_volumes.iter().map(|volume| format!("the volume {volume}"));
    stateful.map(|pod| format!("the pod {pod}")).chain(volumes).collect()
}
