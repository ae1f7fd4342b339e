//! `destroy`: every host of the file is reset, and the cluster's data and keys go with them.

use super::apply::{ApplyFacts, inventory};
use crate::base::words::list;
use crate::config::ClusterFile;
use crate::config::hosts::Role;
use crate::fleet::Stage;
use crate::plan::{After, Plan, Task};
use crate::step::{HostOrder, RemoteStep};
use crate::{Refusal, problem};

/// Workers go first, while their pod network can still reach the API.
pub fn plan(file: &ClusterFile, facts: &ApplyFacts) -> Result<Plan, Refusal> {
    let (hosts, mut plan) = (inventory::listed(file, facts), Plan::default());
    let mut problems = inventory::check_hosts(&hosts, None);
    let unlisted = facts.cluster.known().map(|cluster| inventory::unlisted(file, &hosts, cluster));
    let (planes, others): (Vec<_>, Vec<_>) = (unlisted.into_iter().flatten())
        .partition(|node| node.role == Role::ControlPlane && !node.is_dead);
    if !planes.is_empty() {
        let names = list(planes.iter().map(|node| &node.name));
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
    plan.warnings.extend(others.iter().map(|node| {
        format!("the file does not list {}; afterwards run there: kubetide reset", node.name)
    }));
    [Role::Worker, Role::ControlPlane].into_iter().fold(After::START, |done, role| {
        let due = hosts.iter().filter(|it| it.host.role == role && it.report.stage != Stage::Blank);
        let order = if role == Role::Worker { HostOrder::Reset } else { HostOrder::Destroy };
        let steps = due.map(|seen| RemoteStep::On(seen.host.target.clone(), order.clone()));
        plan.then(&done, steps.map(|step| Task::new("destroy", step)))
    });
    Ok(plan)
}
