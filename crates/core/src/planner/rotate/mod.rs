//! `rotate`: every host gets new CAs or keys, in stages that keep the cluster running.

pub mod host;
mod stages;
pub mod users;

use jiff::Timestamp;
pub use stages::Stages;

use super::apply::inventory::{self, ListedHost};
use super::apply::{ApplyFacts, drift, rolling};
use crate::base::words::{count, some_of};
use crate::config::ClusterFile;
use crate::config::hosts::Role;
use crate::fleet::Stage;
use crate::fleet::rotation::{Keys, Rotated, RotationStage};
use crate::plan::Plan;
use crate::{Problem, Refusal, problem};

/// So many are named, and the rest counted.
const SHOWN: usize = 30;

pub struct Rotate {
    pub file: ClusterFile,
    pub rotated: Rotated,
    pub ignores_old_pods: bool,
}

#[derive(Default)]
pub struct RotateFacts {
    pub fleet: ApplyFacts,
    pub now: Timestamp,
    /// The pods and Secrets that may still need the old key. Observed only before the last stages.
    pub old_users: Vec<String>,
    /// This run has ended a rotation, and is not to begin another.
    pub has_finished: bool,
}

pub fn plan(rotate: &Rotate, facts: &RotateFacts) -> Result<Plan, Refusal> {
    let (mut plan, fleet) = (Plan::default(), &facts.fleet);
    let (hosts, cluster) = (inventory::listed(&rotate.file, fleet), fleet.cluster.known());
    let Some(mut stages) =
        Stages::of(&hosts, cluster, fleet.fresh_keys.as_ref()).filter(|_| !facts.has_finished)
    else {
        return Ok(plan);
    };
    stages.is_at_once = stages.rotation.authorities().is_some_and(|it| it.expiry < facts.now);
    check(rotate, fleet, &hosts, &stages)?;
    let missing = missing(rotate, fleet, &hosts);
    if stages.is_at_once {
        if stages.is_due(RotationStage::Drop) {
            plan.warnings.push("the old CA has expired, so every node changes at once; afterwards, restart the pods that use the API".into());
        }
        stages.add(&mut plan, RotationStage::Drop);
    } else {
        stages.add(&mut plan, RotationStage::Trust);
        stages.add(&mut plan, RotationStage::Issue);
        let users =
            old_users(rotate, &facts.old_users).filter(|_| !stages.has_begun(RotationStage::Serve));
        if stages.is_due(RotationStage::Drop) && (users.is_some() || !missing.is_empty()) {
            plan.unchecked.extend(missing.into_iter().chain(users));
            return Ok(plan);
        }
        stages.add(&mut plan, RotationStage::Serve);
        stages.add(&mut plan, RotationStage::Drop);
    }
    // The records are all by which a node that comes back could be told from a stranger.
    if missing.is_empty() {
        stages.finish(&mut plan)
    } else {
        plan.unchecked = missing
    }
    Ok(plan)
}

fn check(
    rotate: &Rotate,
    fleet: &ApplyFacts,
    hosts: &[ListedHost],
    stages: &Stages,
) -> Result<(), Refusal> {
    let (rotation, cluster) = (stages.rotation, fleet.cluster.known());
    let pins = rotation.authorities().map(|it| vec![it.old_pin.clone(), it.new_pin.clone()]);
    let mut problems =
        inventory::check_hosts(hosts, pins.as_deref().or(cluster.map(|it| &it.ca[..])));
    if rotation.rotated() != rotate.rotated || rotation.is_first_encryption() {
        problems
            .push(problem!(Unfinished, "another rotation is unfinished").next(rotation.command()));
    }
    if let Keys::Encryption { path, .. } = &rotation.keys
        && rotate.file.files.iter().any(|it| it.path == *path)
    {
        let problem = problem!(
            Conflict,
            "{} is one of the file's files, so the next apply would bring the old key back",
            path.display()
        );
        problems.push(
            problem.next("change the key in that file's source; or take it out of files first"),
        );
    }
    let is_fresh = hosts.iter().all(|it| it.report.rotation.is_none());
    if is_fresh {
        problems.extend(drift::differing_files(hosts));
    }
    // Without the API, no old pod or unlisted node would be found.
    let is_at_gate =
        !stages.is_due(RotationStage::Issue) && !stages.has_begun(RotationStage::Serve);
    if (is_fresh || is_at_gate) && !stages.is_at_once && cluster.is_none() {
        problems.push(fleet.no_api());
    }
    for listed in hosts.iter().filter(|it| it.report.stage == Stage::Member) {
        problems.extend(
            listed
                .report
                .unfinished
                .as_ref()
                .filter(|_| is_fresh)
                .map(|it| it.problem().of(&listed.host.target)),
        );
    }
    if let Some(cluster) = cluster.filter(|_| !stages.is_at_once) {
        let unlisted = inventory::unlisted(&rotate.file, hosts, cluster);
        let planes = some_of(
            unlisted
                .iter()
                .filter(|it| it.role == Role::ControlPlane && it.word.is_some())
                .map(|it| &it.name),
        );
        let problem = problem!(
            InvalidConfig,
            "the rotation would miss control planes that the file does not list: {planes}"
        );
        problems.extend(
            (!planes.is_empty())
                .then(|| problem.next("list them, as kubetide apply --export does")),
        );
        if rotate.rotated == Rotated::Ca {
            problems.extend(rolling::check_members_can_restart(cluster.members.len()).err());
        }
    }
    if problems.is_empty() { Ok(()) } else { Err(Refusal(problems)) }
}

/// The nodes that would be cut off without the old CA.
fn missing(rotate: &Rotate, fleet: &ApplyFacts, hosts: &[ListedHost]) -> Vec<Problem> {
    if rotate.rotated != Rotated::Ca {
        return Vec::new();
    }
    let again = |name| {
        format!(
            "bring it back, or take it out of the file and the cluster: kubetide remove {name}; then run this again"
        )
    };
    let failed = fleet.left_out.iter().map(|(name, why)| {
        let problem = problem!(Unfinished, "the rotation cannot end before {name} has the new CA");
        problem.details(why.iter().map(|it| it.summary.clone())).next(again(name))
    });
    let unlisted = fleet
        .cluster
        .known()
        .map(|cluster| inventory::unlisted(&rotate.file, hosts, cluster))
        .unwrap_or_default();
    let unlisted = some_of(unlisted.iter().filter(|it| it.word.is_some()).map(|it| &it.name));
    let problem = problem!(
        Unfinished,
        "the rotation cannot end before nodes that the file does not list have the new CA: {unlisted}"
    );
    failed
        .chain(
            (!unlisted.is_empty())
                .then(|| problem.next("list them, as kubetide apply --export does")),
        )
        .collect()
}

fn old_users(rotate: &Rotate, users: &[String]) -> Option<Problem> {
    if users.is_empty() || rotate.ignores_old_pods {
        return None;
    }
    let (problem, cure) = match rotate.rotated {
        Rotated::Ca => (
            problem!(
                Unfinished,
                "both CAs are trusted, since {} started before the new one",
                count(users.len(), "pod")
            ),
            "restart them, as with kubectl rollout restart",
        ),
        _ => (
            problem!(
                Unfinished,
                "both keys are accepted, since these may have tokens from the old one"
            ),
            "restart the pods or wait an hour, and make any Secret again",
        ),
    };
    let more =
        users.len().checked_sub(SHOWN).filter(|it| *it > 0).map(|it| format!("and {it} more"));
    Some(
        problem
            .details(users.iter().take(SHOWN).cloned().chain(more))
            .next(format!("{cure}; then run this again, or now with --ignore-old-pods")),
    )
}
