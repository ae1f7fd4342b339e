//! What would stop an upgrade half way, found before it begins.

use super::backlog::{Backlog, NodeBacklog, is_behind};
use crate::base::words::some_of;
use crate::config::hosts::Role;
use crate::fleet::ClusterReport;
use crate::health::checks::version_skew;
use crate::kube::NodeName;
use crate::plan::Task;
use crate::planner::apply::inventory::UnlistedNode;
use crate::planner::apply::rolling::check_members_can_restart;
use crate::planner::apply::{ApplyFacts, names};
use crate::step::Effect;
use crate::{Problem, problem};

/// An upgrade is not mixed with other changes, since either order can be wrong: a flag may exist
/// in only one of the releases, and a new host's kubelet suits only one.
pub fn is_alone(backlog: &Backlog, others: &[&Task]) -> Result<(), Problem> {
    let Backlog { from, to, .. } = backlog;
    if from == to || others.is_empty() {
        return Ok(());
    }
    let changes = others.iter().map(|task| task.step.summary());
    let changes = changes.filter(|summary| summary.effect != Effect::Waits);
    Err(problem!(Unsupported, "the file changes more than the version, from {from} to {to}")
        .detail(some_of(changes.map(|summary| summary.text)))
        .next(format!("apply it in two steps: those changes with {from}, and then {to} alone")))
}

pub fn kubelets(backlog: &Backlog, cluster: &ClusterReport) -> Vec<Problem> {
    let (Backlog { from, to, nodes }, mut problems) = (backlog, Vec::new());
    let is_stuck = |progress: &&NodeBacklog| {
        is_behind(progress.node.version.as_ref(), to)
            && !progress.replaces_kubelet
            && (from != to || progress.node.upgrading_to.is_some())
    };
    let stuck = some_of(nodes.iter().filter(is_stuck).map(|progress| &progress.node.name));
    if !stuck.is_empty() {
        problems.push(
            problem!(InvalidConfig, "the file has no installKubelet to bring {stuck} to {to}")
                .next("name a script there that installs the kubelet of $KUBERNETES_VERSION"),
        );
    }
    let is_too_old = |has: &_| from != to && has < to && version_skew(has, to).is_some();
    let too_old = cluster.nodes.iter().filter(|node| node.version.as_ref().is_some_and(is_too_old));
    let too_old = some_of(too_old.map(|node| &node.name));
    if !too_old.is_empty() {
        problems.push(
            problem!(VersionSkew, "{to} is too far ahead of the kubelets of {too_old}").next(
                format!("first apply a file that lists them, with {from} and an installKubelet"),
            ),
        );
    }
    problems
}

/// A node that an earlier run left half done is no obstacle: finishing its upgrade repairs it.
pub fn health(
    backlog: &Backlog,
    cluster: &ClusterReport,
    unlisted: &[UnlistedNode],
) -> Vec<Problem> {
    let mut problems = Vec::new();
    let is_plane = |it: &&UnlistedNode| it.role == Role::ControlPlane && it.word.is_some();
    let missed = names(unlisted.iter().filter(is_plane));
    if !missed.is_empty() {
        problems.push(
            problem!(
                InvalidConfig,
                "the upgrade would miss control planes that the file does not list: {missed}"
            )
            .next("list them, as kubetide apply --export does; or first remove them with --prune"),
        );
    }
    for progress in backlog.nodes.iter().filter(|progress| progress.node.upgrading_to.is_none()) {
        let NodeBacklog { listed, .. } = progress;
        let health_problem = listed.health_problem(cluster).or_else(|| {
            let problem = problem!(NodeNotReady, "its Node is not Ready").of(&listed.host.target);
            (progress.replaces_kubelet && !progress.is_sound())
                .then(|| problem.next("run there: kubetide doctor"))
        });
        let matters = progress.is_due() || listed.host.role == Role::ControlPlane;
        problems.extend(
            health_problem.filter(|_| matters).map(|it| it.detail("an upgrade needs it healthy")),
        );
    }
    if backlog.of_role(Role::ControlPlane).any(NodeBacklog::is_due) {
        problems.extend(check_members_can_restart(cluster.members.len()).err());
    }
    problems
}

/// What the hosts' own commands refuse.
pub fn dry_runs(facts: &ApplyFacts) -> Vec<Problem> {
    let refusals = facts.dry_runs.iter();
    refusals.flat_map(|(name, all)| all.iter().map(move |it| it.clone().of(name))).collect()
}

/// No kubelet may get ahead of an API server.
pub fn limit(backlog: &Backlog, facts: &ApplyFacts) -> Option<Problem> {
    let is_old = |name: &&NodeName| {
        facts.hosts.get(*name).is_some_and(|it| is_behind(it.api_version.as_ref(), &backlog.to))
    };
    let missed = some_of(facts.left_out.keys().filter(is_old));
    (!missed.is_empty()).then(|| {
        problem!(Usage, "the control planes are upgraded first, and --limit leaves out {missed}")
            .next("add control-plane to --limit")
    })
}
