//! `destroy`: every host of the file is reset, and the cluster's data and keys go with them.

use super::Refusal;
use super::apply::{ApplyFacts, inventory};
use crate::config::ClusterFile;
use crate::fleet::{Role, Stage};
use crate::plan::{After, Plan, Task};
use crate::problem;
use crate::step::{HostOrder, RemoteStep};
use crate::words::list;

/// Workers go first, while their pod network can still reach the API.
pub fn plan(file: &ClusterFile, facts: &ApplyFacts) -> Result<Plan, Refusal> {
    let (hosts, mut plan) = (inventory::seen(file, facts), Plan::default());
    let mut problems = inventory::check_hosts(&hosts, None);
    let unlisted = facts.cluster.known().map(|cluster| inventory::unlisted(file, &hosts, cluster));
    let (planes, others): (Vec<_>, Vec<_>) =
        (unlisted.into_iter().flatten()).partition(|unlisted_node| {
            unlisted_node.role == Role::ControlPlane && !unlisted_node.is_dead
        });
    if !planes.is_empty() {
        let names = list(planes.iter().map(|unlisted_node| &unlisted_node.name));
        problems.push(
            problem!(
                InvalidConfig,
                "the cluster has control planes that the file does not list: {names}"
            )
            .next("list them too; to remove only some hosts, use apply --prune"),
        );
    }
    problems.extend(facts.unlisted.keys().map(|address| {
        problem!(InvalidConfig, "the endpoint leads to {address}, which the file does not list")
            .next("list the cluster's control planes, as kubetide apply --export does")
    }));
    if !problems.is_empty() {
        return Err(Refusal(problems));
    }
    plan.warnings.extend(others.iter().map(|unlisted_node| {
        format!(
            "the file does not list {}; afterwards run there: kubetide reset",
            unlisted_node.name
        )
    }));
    [Role::Worker, Role::ControlPlane].into_iter().fold(After::START, |done, role| {
        let due = hosts.iter().filter(|it| it.host.role == role && it.report.stage != Stage::Blank);
        let order = if role == Role::Worker { HostOrder::Reset } else { HostOrder::Destroy };
        let steps = due.map(|seen| RemoteStep::On(seen.host.target.clone(), order.clone()));
        plan.then(&done, steps.map(|step| Task::new("destroy", step)))
    });
    Ok(plan)
}
