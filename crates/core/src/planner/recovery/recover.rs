//! `recover`: after quorum is lost, a survivor becomes the cluster's only control plane.

use std::net::SocketAddr;
use std::path::PathBuf;

use jiff::SignedDuration;

use super::manifest::Manifest;
use super::others::may_vote;
use super::{Course, Sighting, Site, Stage, bump, others, stranded_endpoint, word_for};
use crate::agent::Status;
use crate::etcd::Member;
use crate::names::{CriSocket, HostPort, NodeName};
use crate::plan::Plan;
use crate::planner::Refusal;
use crate::render::manifests::Component;
use crate::state::recovery::Recovery;
use crate::step::{AgentStep, FileStep, KubeletStep, RecoveryStep, RolloutStep, Workshop};
use crate::{Code, Problem, Secret, paths};

const FROM_ARCHIVE: &str = "run this on another survivor; if there is none: kubetide restore FILE";

#[derive(Clone, Debug)]
pub struct RecoverFacts {
    pub site: Site,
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
    let site = &facts.site;
    let mut manifest = Manifest::parse(Component::Etcd, facts.manifest.expose())?;
    let etcd = manifest.etcd_settings()?;
    let (mut plan, stage) = (Plan::default(), site.stage());
    let mut course = course(facts)?;
    let is_live = stage == Stage::Placed && !facts.is_parked;
    if !is_live {
        let lost = check(facts)
            .map_err(|problem| vec![problem])
            .and_then(|()| others::give_up(&site.others, powered_off))
            .map_err(|problems| with_rollback_hint(problems, facts))?;
        if stage == Stage::Unmade {
            course.progress.lost = lost;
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
    let (progress, workshop) = (&course.progress, &course.workshop);
    plan.warnings.extend(facts.endpoint.as_ref().and_then(|it| stranded_endpoint(progress, it)));

    if stage == Stage::Unmade {
        course.next(&mut plan, RecoveryStep::Begin(Box::new(progress.clone())));
    }
    if !is_live {
        course.stop_kubelet(&mut plan);
        if !facts.is_parked {
            let (dir, to) = (paths::MANIFESTS_DIR.into(), progress.aside().join("manifests"));
            let entries = vec!["etcd.yaml".into()];
            course
                .next(&mut plan, FileStep::SetAside { what: "etcd's manifest", dir, entries, to });
        }
        course.stop_control_plane(&mut plan);
    }
    if stage != Stage::Waiting {
        course.clear_workshop(&mut plan);
    }
    if stage == Stage::Unmade {
        let (founder, bump) = (etcd.founder.clone(), bump(SignedDuration::ZERO));
        let (name, progress) = (founder.name.clone(), Box::new(progress.clone()));
        for step in [
            RecoveryStep::Copy(workshop.clone()),
            RecoveryStep::Force { workshop: workshop.clone(), name, quota: etcd.quota },
            RecoveryStep::Rebuild { workshop: workshop.clone(), founder, bump, progress },
        ] {
            course.next(&mut plan, step);
        }
        // That may have taken minutes, in which the others may have come back.
        plan.look_again();
    }
    if stage != Stage::Placed {
        course.swap(&mut plan);
    }
    if !is_live {
        manifest.make_sole_member(&etcd.founder);
        course.next(
            &mut plan,
            RolloutStep::write_manifest(Component::Etcd, manifest.file().contents),
        );
    }
    if !is_live || !site.is_kubelet_active {
        course.next(&mut plan, KubeletStep::Restart);
    }
    course.await_api(&mut plan);
    course.settle(&mut plan);
    if let Some(agent) = facts.agent.as_ref().filter(|agent| agent.unsettled().is_some()) {
        course.next(&mut plan, AgentStep::Await(Box::new(agent.settings.clone())));
    }
    course.note_old_data(&mut plan);
    course.finish_if_done(&mut plan);
    Ok(plan)
}

/// After a failure that came before the swap, the old member runs again, to be there if the others
/// come back.
pub fn retreat(facts: &RecoverFacts) -> Plan {
    let mut plan = Plan::default();
    let Some(course) = course(facts).ok().filter(|_| has_old_data(&facts.site)) else {
        return plan;
    };
    if facts.is_parked {
        course.next(
            &mut plan,
            RolloutStep::write_manifest(Component::Etcd, facts.manifest.expose().into()),
        );
    }
    course.next(&mut plan, RecoveryStep::Finish);
    // A runtime that fails must not keep the kubelet from starting.
    let after = plan.end();
    course.clear_workshop(&mut plan);
    plan.then(&after, [course.task(KubeletStep::Restart)]);
    plan
}

fn has_old_data(site: &Site) -> bool {
    site.stage() != Stage::Placed && site.disk.identity().is_some() && !site.disk.has_set_aside
}

fn course(facts: &RecoverFacts) -> Result<Course<'_>, Problem> {
    let site = &facts.site;
    let etcd = Manifest::parse(Component::Etcd, facts.manifest.expose())?.etcd_settings()?;
    let mut progress = site.progress.clone().unwrap_or_else(|| Recovery {
        started: site.now,
        archive: None,
        kubelet_keys_created: site.kubelet_keys_created,
        node: facts.node.clone(),
        api: facts.api,
        cri_socket: facts.socket.clone(),
        data_dir: etcd.data_dir.clone(),
        lost: Vec::new(),
        rebuilt: None,
    });
    progress.rebuilt.take_if(|_| site.stage() == Stage::Unmade);
    let workshop =
        Workshop { data_dir: etcd.data_dir, socket: facts.socket.clone(), image: etcd.image };
    Ok(Course { site, progress, workshop, etcd: etcd.access })
}

/// Whether there is anything to recover from, and this is the host to do it on.
fn check(facts: &RecoverFacts) -> Result<(), Problem> {
    let (site, node) = (&facts.site, &facts.node);
    if facts.has_quorum {
        return Err(Problem::new(Code::Usage, "etcd has its quorum, so there is nothing to recover from")
            .next("see what is wrong: kubetide doctor; to remove a dead member: kubetide remove"));
    }
    if site.stage() != Stage::Unmade {
        return Ok(());
    }
    if let Some(progress) = site.progress.as_ref().filter(|_| site.disk.has_set_aside) {
        let old = progress.aside().join("etcd/member");
        return Err(Problem::new(Code::NotFound, "the new data that an earlier run made is gone").next(format!(
            "move {} back into {}, then run this again",
            old.display(),
            progress.data_dir.display()
        )));
    }
    if site.disk.identity().is_none() {
        return Err(Problem::new(Code::NotFound, format!("{node} has no etcd data to read")).next(FROM_ARCHIVE));
    }
    if facts.own.as_ref().is_some_and(|own| !may_vote(own)) {
        let summary = format!("{node} is only a learner, which may have little of the data");
        return Err(Problem::new(Code::DataAtRisk, summary).next(FROM_ARCHIVE));
    }
    if !site.others.iter().any(|other| may_vote(&other.member)) {
        return Err(Problem::new(Code::Unsupported, format!("{node} knows of no other voter to go on without"))
            .next("see why its etcd is down: kubetide doctor; or: kubetide restore FILE"));
    }
    let voters = site.others.iter().filter(|other| may_vote(&other.member));
    let told = voters.filter_map(|other| match other.seen {
        Sighting::Running(Some(index)) => Some((index, word_for(&other.member))),
        _ => None,
    });
    match (told.max(), facts.committed) {
        (Some((theirs, name)), Some(ours)) if theirs > ours => {
            Err(Problem::new(Code::DataAtRisk, format!("{name} has newer data than {node}"))
                .detail(format!("its log is committed up to {theirs}, and this host's to {ours}"))
                .next(format!("run kubetide recover on {name}")))
        }
        (Some((_, name)), None) => {
            Err(Problem::new(Code::DataAtRisk, format!("{name} is running, and may have newer data than {node}"))
                .detail("this host's etcd does not answer, so the two cannot be compared")
                .next(format!("run kubetide recover on {name}")))
        }
        _ => Ok(()),
    }
}

fn with_rollback_hint(mut problems: Vec<Problem>, facts: &RecoverFacts) -> Vec<Problem> {
    let stopped = facts.site.progress.as_ref().filter(|_| has_old_data(&facts.site));
    if let Some((progress, problem)) = stopped.zip(problems.last_mut()) {
        problem.details.push(format!(
            "if this host's old member is to run again: cp {} {}; systemctl restart kubelet",
            parked(progress).display(),
            paths::MANIFESTS_DIR
        ));
    }
    problems
}
