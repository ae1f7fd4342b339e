//! `recover`: after quorum is lost, a survivor becomes the cluster's only control plane.

use std::net::SocketAddr;
use std::path::PathBuf;

use jiff::SignedDuration;

use super::manifest::Manifest;
use super::others::{self, may_vote};
use super::{LocalState, PlanBuilder, Reachability, Stage, bump, stranded_endpoint};
use crate::agent::Status;
use crate::etcd::Member;
use crate::kube::{Component, CriSocket, HostPort, NodeName, paths};
use crate::plan::Plan;
use crate::state::recovery::Recovery;
use crate::step::{AgentStep, FileStep, KubeletStep, RecoveryStep, RolloutStep};
use crate::{Code, Problem, Refusal, Secret, problem};

const FROM_ARCHIVE: &str = "run this on another survivor; if there is none: kubetide restore FILE";

#[derive(Clone, Debug)]
pub struct RecoverFacts {
    pub local: LocalState,
    pub node: NodeName,
    pub api: SocketAddr,
    pub socket: CriSocket,
    /// The server that `admin.conf` names.
    pub endpoint: Option<HostPort>,
    /// etcd's. While the data is being replaced it is [`parked`], so that not even a reboot starts
    /// etcd on the old data, or on none.
    pub manifest: Secret,
    pub is_parked: bool,
    /// This host's, as the member list has it.
    pub own: Option<Member>,
    /// Its commit index, if it runs.
    pub committed: Option<u64>,
    pub has_quorum: bool,
    pub agent: Option<Status>,
}

pub fn parked(progress: &Recovery) -> PathBuf {
    progress.aside().join("manifests/etcd.yaml")
}

pub fn plan(powered_off: &[String], facts: &RecoverFacts) -> Result<Plan, Refusal> {
    let local = &facts.local;
    let mut manifest = Manifest::parse(Component::Etcd, facts.manifest.expose())?;
    let etcd = manifest.etcd_settings()?;
    let (mut plan, stage) = (Plan::default(), local.stage());
    let mut builder = builder(facts)?;
    let is_live = stage == Stage::Placed && !facts.is_parked;
    if !is_live {
        let lost = check(facts)
            .map_err(|problem| vec![problem])
            .and_then(|()| others::give_up(&local.others, powered_off))
            .map_err(|problems| with_rollback_hint(problems, facts))?;
        if stage == Stage::Unmade {
            local.room.check(&etcd.data_dir, None)?;
            builder.progress.lost = lost;
            plan.warnings.extend(facts.own.as_ref().filter(|own| own.learner).map(|_| {
                format!(
                    "the data of {} does not say whether its join finished; if it did not, use \
                     another survivor or an archive",
                    facts.node
                )
            }));
        }
        plan.warnings.push(format!(
            "{} may lack the cluster's last writes: those that only the other members had, or knew \
             to be committed, are lost",
            facts.node
        ));
    }
    let (progress, staging) = (&builder.progress, &builder.staging);
    plan.warnings.extend(facts.endpoint.as_ref().and_then(|it| stranded_endpoint(progress, it)));

    if stage == Stage::Unmade {
        builder.next(&mut plan, RecoveryStep::Begin(Box::new(progress.clone())));
    }
    if !is_live {
        builder.stop_kubelet(&mut plan);
        if !facts.is_parked {
            let (dir, to) = (paths::MANIFESTS_DIR.into(), progress.aside().join("manifests"));
            let entries = vec!["etcd.yaml".into()];
            builder
                .next(&mut plan, FileStep::SetAside { what: "etcd's manifest", dir, entries, to });
        }
        builder.stop_control_plane(&mut plan);
        builder.hold_peer_port(&mut plan);
    }
    if stage != Stage::Waiting {
        builder.clear_staging(&mut plan);
    }
    if stage == Stage::Unmade {
        let (initial_member, bump) = (etcd.initial_member.clone(), bump(SignedDuration::ZERO));
        let (name, progress) = (initial_member.name.clone(), Box::new(progress.clone()));
        for step in [
            RecoveryStep::Copy(staging.clone()),
            RecoveryStep::Force { staging: staging.clone(), name, quota: etcd.quota },
            RecoveryStep::Rebuild { staging: staging.clone(), initial_member, bump, progress },
        ] {
            builder.next(&mut plan, step);
        }
        // That may have taken minutes, in which the others may have come back.
        plan.replan();
    }
    if stage != Stage::Placed {
        builder.swap(&mut plan);
    }
    if !is_live {
        manifest.make_sole_member(&etcd.initial_member);
        builder.next(
            &mut plan,
            RolloutStep::write_manifest(Component::Etcd, manifest.file().contents),
        );
    }
    if !is_live || !local.is_kubelet_active {
        builder.next(&mut plan, KubeletStep::Restart);
    }
    builder.await_api(&mut plan);
    builder.settle(&mut plan);
    if let Some(agent) = facts.agent.as_ref().filter(|agent| agent.unsettled().is_some()) {
        builder.next(&mut plan, AgentStep::Await(Box::new(agent.settings.clone())));
    }
    builder.note_old_data(&mut plan);
    builder.finish_if_done(&mut plan);
    Ok(plan)
}

/// After a failure that came before the new etcd could serve, the old member runs again, to be
/// there if the others come back.
pub fn rollback(facts: &RecoverFacts) -> Plan {
    let mut plan = Plan::default();
    let can_return =
        has_old_data(&facts.local) || facts.local.disk.has_set_aside && facts.is_parked;
    let Some(builder) = builder(facts).ok().filter(|_| can_return) else { return plan };
    builder.put_back(&mut plan);
    if facts.is_parked {
        builder.next(
            &mut plan,
            RolloutStep::write_manifest(Component::Etcd, facts.manifest.expose().into()),
        );
    }
    builder.next(&mut plan, RecoveryStep::Finish);
    // A runtime that fails must not keep the kubelet from starting.
    let after = plan.end();
    builder.clear_staging(&mut plan);
    plan.then(&after, [builder.task(KubeletStep::Restart)]);
    plan
}

fn has_old_data(local: &LocalState) -> bool {
    local.disk.has_old_data(local.progress.as_ref())
}

fn builder(facts: &RecoverFacts) -> Result<PlanBuilder<'_>, Problem> {
    let local = &facts.local;
    let etcd = Manifest::parse(Component::Etcd, facts.manifest.expose())?.etcd_settings()?;
    let mut builder = PlanBuilder::new(local, &facts.node, facts.api, &facts.socket, etcd, None);
    builder.progress.rebuilt.take_if(|_| local.stage() == Stage::Unmade);
    Ok(builder)
}

/// Whether there is anything to recover from, and this is the host to do it on.
fn check(facts: &RecoverFacts) -> Result<(), Problem> {
    let (local, node) = (&facts.local, &facts.node);
    if facts.has_quorum {
        return Err(problem!(Usage, "etcd has its quorum, so there is nothing to recover from")
            .next(
                "see what is wrong: kubetide doctor; to remove a dead member: kubetide remove NODE",
            ));
    }
    if local.stage() != Stage::Unmade {
        return Ok(());
    }
    if let Some(progress) = local.progress.as_ref().filter(|_| local.disk.has_set_aside) {
        let old = progress.aside().join("etcd/member");
        return Err(problem!(NotFound, "the new data that an earlier run made is gone").next(
            format!(
                "move {} back into {}, then run this again",
                old.display(),
                progress.data_dir.display()
            ),
        ));
    }
    if local.disk.identity().is_none() {
        return Err(problem!(NotFound, "{node} has no etcd data to read").next(FROM_ARCHIVE));
    }
    if facts.own.as_ref().is_some_and(|own| !may_vote(own)) {
        let summary = format!("{node} is only a learner, which may have little of the data");
        return Err(Problem::new(Code::DataAtRisk, summary).next(FROM_ARCHIVE));
    }
    if !local.others.iter().any(|other| may_vote(&other.member)) {
        return Err(problem!(Unsupported, "{node} knows of no other voter to go on without")
            .next("see why its etcd is down: kubetide doctor; or: kubetide restore FILE"));
    }
    let voters = local.others.iter().filter(|other| may_vote(&other.member));
    let told = voters.filter_map(|other| match other.seen {
        Reachability::Running(Some(index)) => Some((index, other.member.display_name())),
        _ => None,
    });
    match (told.max(), facts.committed) {
        (Some((theirs, name)), Some(ours)) if theirs > ours => {
            Err(problem!(DataAtRisk, "{name} has newer data than {node}")
                .detail(format!("its log is committed up to {theirs}, and this host's to {ours}"))
                .next(format!("run kubetide recover on {name}")))
        }
        (Some((_, name)), None) => {
            Err(problem!(DataAtRisk, "{name} is running, and may have newer data than {node}")
                .detail("this host's etcd does not answer, so the two cannot be compared")
                .next(format!("run kubetide recover on {name}")))
        }
        _ => Ok(()),
    }
}

fn with_rollback_hint(mut problems: Vec<Problem>, facts: &RecoverFacts) -> Vec<Problem> {
    let stopped = facts.local.progress.as_ref().filter(|_| has_old_data(&facts.local));
    if let Some((progress, problem)) = stopped.zip(problems.last_mut()) {
        problem.details.push(format!(
            "if this host's old member is to run again: cp {} {}; systemctl restart kubelet",
            parked(progress).display(),
            paths::MANIFESTS_DIR
        ));
    }
    problems
}
