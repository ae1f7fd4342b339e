//! What stops `apply` before it changes anything.

use super::inventory::ListedHost;
use super::{Apply, ApplyFacts, drift, preparation};
use crate::config::hosts::Role;
use crate::fleet::Stage;
use crate::health::arguments;
use crate::plan::Plan;
use crate::state::unfinished::Unfinished;
use crate::{Problem, Refusal, health, problem};

/// A cluster whose API is stalled, or whose VIP has lapsed, looks like none at all.
pub(super) fn may_create(apply: &Apply, facts: &ApplyFacts) -> Result<(), Problem> {
    if apply
        .file
        .control_planes()
        .next()
        .is_some_and(|first| facts.left_out.contains_key(&first.target.name))
    {
        return Err(problem!(
            Usage,
            "no cluster was found, and --limit leaves out the host that would create it"
        ));
    }
    if apply.prune {
        return Err(problem!(NotFound, "no cluster was found, and --prune never creates one")
            .detail("no listed host is in a cluster, and no API server answers at the endpoint")
            .next("list a control plane of the cluster, or wait for its API; for a new cluster, leave out --prune"));
    }
    match facts.open_endpoint.as_ref().filter(|_| !apply.create) {
        Some(endpoint) => Err(problem!(Conflict, "something accepts connections at {endpoint}, and may be a cluster whose API is stalled")
            .next("list one of its control planes; if it is only the load balancer for a new cluster, pass --create")),
        None => Ok(()),
    }
}

pub(super) fn hosts(
    plan: &mut Plan,
    apply: &Apply,
    facts: &ApplyFacts,
    hosts: &[ListedHost],
) -> Result<(), Refusal> {
    let cluster = facts.cluster.known();
    let mut problems = facts.blocked.clone();
    if let Some(why) = facts.cluster.why_unknown() {
        let cut_short = hosts.iter().find_map(|listed| {
            let Problem { summary, next, .. } = listed.report.unfinished.as_ref()?.problem();
            Some(format!("{}: {summary}; there: {}", listed.name(), next?))
        });
        problems.push(
            problem!(ApiDown, "the cluster exists, but none of its control planes responds")
            .details(why.lines().map(String::from))
            .next(cut_short.as_deref().unwrap_or( "bring one back, or list one that runs; if etcd's quorum is lost for good, on a survivor: kubetide recover; to delete the cluster: kubetide destroy -f FILE",
            )),
        );
    }
    for listed @ ListedHost { host, report } in hosts {
        let is_unprepared = facts.needs.get(listed.name()).is_some_and(|it| !it.changes.is_empty());
        let unfit = facts.unfit.get(&host.target.name).into_iter().flatten();
        let unfit =
            unfit.filter(|problem| !(is_unprepared && preparation::CURED.contains(&problem.code)));
        let files = apply.settings_for(host).files;
        let unfit = unfit
            .filter(|problem| !files.keys().any(|path| arguments::is_for_lack_of(problem, path)));
        let unfit = unfit.map(|problem| problem.clone().of(&host.target.name));
        match host.role {
            Role::ControlPlane => problems.extend(unfit),
            Role::Worker if report.has_joined() => problems.extend(unfit),
            // One bad worker must not hold up the rest.
            Role::Worker => {
                plan.warnings.extend(unfit.map(|it| format!("{}; its join will fail", it.summary)))
            }
        }
        // apply itself resumes the others.
        if let Some(it @ (Unfinished::Recover | Unfinished::Restore(_))) = &report.unfinished {
            problems.push(it.problem().of(&host.target));
        }
        let lacks_node = cluster.is_some_and(|it| it.node(&host.target.name).is_none());
        if report.stage == Stage::Member && lacks_node {
            let problem = problem!(Conflict, "its Node was deleted, and the host was not reset");
            problems.push(problem.of(&host.target).next("run there: kubetide reset"));
        }
        plan.unchecked.extend(cluster.and_then(|cluster| listed.health_problem(cluster)));
    }
    if let Some(cluster) = cluster {
        problems.extend(drift::uncarried_edits(&apply.file, hosts, cluster));
        let planes = drift::control_planes(hosts);
        let [critical, _] = health::drift::between(&planes);
        // Neither may block the removal of a node, or the change that ends the difference.
        plan.unchecked.extend(critical.into_iter().chain(drift::differing_files(hosts)));
        let wanted = cluster.wanted(&apply.file).and_then(|it| it.read());
        let [stored, wanted] = [cluster.stored.read(), wanted]
            .map(|it| it.map(|it| health::drift::manual_edits(&planes, &it)).unwrap_or_default());
        let left = Vec::from_iter(stored.into_iter().filter(|edit| wanted.contains(edit)));
        plan.warnings.extend(
            health::drift::unstored(&left)
                .map(|it| format!("{}; {}", it.summary, it.next.unwrap_or_default())),
        );
    }
    let planes = apply.file.control_planes().count();
    if planes.is_multiple_of(2) && apply.file.fresh.cluster.etcd.local().is_some() {
        plan.warnings
            .push(format!("{planes} control planes survive no more failures than {}", planes - 1));
    }
    if problems.is_empty() { Ok(()) } else { Err(Refusal(problems)) }
}
