//! `doctor`: its findings, and for `--fix` their remedies as a plan.

mod cluster;

use std::path::Path;
use std::time::Duration;

use super::agent::install::{self, InstallFacts};
use crate::config::maintenance::Duty;
use crate::etcd::guard::Condition;
use crate::etcd::{LockState, Member};
use crate::health::duties::FailedDuty;
use crate::health::{self, ClusterView, EtcdView, Finding, HostView, Remedy, unchecked};
use crate::plan::{After, Plan, Task};
use crate::planner::etcd_storage::QuotaFacts;
use crate::planner::etcd_storage::Storage;
use crate::state::maintenance::DutyFailure;
use crate::step::Step;
use crate::step::api_endpoints::EndpointRemoval;
use crate::step::{EtcdStep, FileStep, NodeStep};
use crate::{Fact, state};

const PHASE: &str = "fix";
/// Only waiting tells a dead voter from one that reboots, or an abandoned learner from that of a
/// kubeadm join, which takes no lock.
const DEAD_FOR: Duration = Duration::from_secs(60);

/// A kubeadm join takes no lock, and promotes its learner within seconds.
pub const LEARNER_GRACE: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, Default)]
pub struct DoctorFacts {
    pub hostname: String,
    pub cluster: Fact<ClusterView>,
    pub host: Fact<HostView>,
    /// Observed only for the remedy that needs it.
    pub install: Option<InstallFacts>,
    pub quota: Option<QuotaFacts>,
    /// What this run has carried out.
    pub done: Vec<Step>,
}

/// Every finding, the most severe first. A view is absent where there is nothing of its kind.
pub fn examine(cluster: &Fact<ClusterView>, host: &Fact<HostView>) -> Vec<Finding> {
    let split_brain = cluster.known().and_then(|view| view.split_brain.as_ref());
    let mut findings = Vec::from_iter(split_brain.map(|it| Finding::from(it.problem())));
    // The rest would mix up two clusters, and advise removing the one that is to stay.
    if split_brain.is_some_and(|it| !it.is_current()) {
        return findings;
    }
    findings.extend(cluster.why_unknown().map(|why| unchecked("the cluster", why).into()));
    findings.extend(host.why_unknown().map(|why| unchecked("this host", why).into()));
    let own = host.known().filter(|host| host.name.is_some());
    findings.extend(cluster.known().into_iter().flat_map(|view| cluster::examine(view, own)));
    findings.extend(host.known().into_iter().flat_map(health::host::examine));
    if let Some((host, node)) = own.and_then(|host| Some((host, host.name.as_ref()?))) {
        let failed = |(duty, it): (&Duty, &DutyFailure)| FailedDuty {
            node: node.clone(),
            duty: *duty,
            cause: it.problem.summary.clone(),
        };
        findings.extend(host.failed_duties.iter().map(|it| Finding::from(failed(it).problem())));
    }
    findings.sort_by_key(|finding| (finding.severity, finding.id));
    findings
}

impl DoctorFacts {
    pub fn findings(&self) -> Vec<Finding> {
        examine(&self.cluster, &self.host)
    }
}

/// Whether etcd has a learner that is too new to call abandoned, and that no kubetide join added.
pub fn may_be_promoting(view: &ClusterView) -> bool {
    let Some(EtcdView { status, watched, .. }) = view.etcd.known() else { return false };
    let joining = status.joining.as_ref().and_then(|url| status.with_peer_url(url));
    let is_new = watched.iter().any(|(id, watched)| {
        *watched < LEARNER_GRACE
            && status.member(*id).is_some_and(|it| it.member.learner)
            && joining.is_none_or(|it| it.member.id != *id)
    });
    is_new && view.api.is_known() && status.lock == LockState::Free
}

pub fn plan(facts: &DoctorFacts) -> Plan {
    let (cluster, host) = (facts.cluster.known(), facts.host.known());
    let etcd = cluster.and_then(|cluster| cluster.etcd.known());
    let findings = facts.findings();
    // Every other remedy has to write.
    if let Some(cluster) =
        cluster.filter(|_| findings.iter().any(|it| it.remedy == Some(Remedy::MakeRoom)))
    {
        return Storage { view: cluster, done: &facts.done, hostname: &facts.hostname }
            .make_room(facts.quota.as_ref());
    }
    // A host that is in no cluster has no other remedy of its own.
    let resets = findings.iter().any(|finding| finding.remedy == Some(Remedy::Reset));
    let mut plan =
        host.and_then(|host| host.reset.known()).filter(|_| resets).cloned().unwrap_or_default();
    let mut members = Vec::new();
    for Finding { remedy, problem, .. } in &findings {
        let (Some(remedy), why) = (remedy, &problem.summary) else { continue };
        let step = match remedy {
            Remedy::SetAside(path) => host.map(|host| set_aside(path, host).into()),
            Remedy::DeleteStatusEntry(name) => cluster
                .and_then(|cluster| cluster.api.known())
                .map(|api| api.access.on_node(name, NodeStep::DeleteStatusEntry)),
            Remedy::RemoveMember(id) => {
                members.extend(etcd.and_then(|etcd| Some((&etcd.status.member(*id)?.member, why))));
                None
            }
            Remedy::InstallAgent | Remedy::Reset | Remedy::MakeRoom | Remedy::OnItsHost => None,
        };
        plan.then(&After::START, step.map(|step| Task::new(PHASE, step).because(why)));
    }
    if let Some(Err(problem)) =
        facts.install.as_ref().map(|install| install::extend(&mut plan, install))
    {
        plan.warnings.push(format!("cannot install the agent: {}", problem.summary));
    }
    if let Some((cluster, etcd)) = cluster.zip(etcd) {
        let removed = remove_members(&mut plan, etcd, &members, &facts.hostname);
        let voters = members.iter().filter(|(member, _)| !member.learner);
        plan.then(&removed, voters.filter_map(|(member, _)| remove_endpoint(cluster, member)));
    }
    plan
}

fn remove_endpoint(cluster: &ClusterView, member: &Member) -> Option<Task> {
    let etcd = cluster.etcd.known().map(|etcd| (&etcd.access, &etcd.status));
    let removal = EndpointRemoval {
        ready: cluster.ready_apis(),
        ..EndpointRemoval::of_machine(member.address(), Some(member.id), etcd)
    };
    Some(Task::new(PHASE, removal.step(&cluster.api.known()?.access)?))
}

fn set_aside(path: &Path, host: &HostView) -> FileStep {
    let dir = path.parent().unwrap_or(path);
    FileStep::SetAside {
        what: "a file that shadows another",
        dir: dir.to_owned(),
        entries: path.file_name().map(Into::into).into_iter().collect(),
        to: state::set_aside_dir("doctor", host.now).join(dir.file_name().unwrap_or_default()),
    }
}

/// Each is checked again under the lock, and once more by the guard.
fn remove_members(
    plan: &mut Plan,
    etcd: &EtcdView,
    members: &[(&Member, &String)],
    hostname: &str,
) -> After {
    let task = |step| Task::new(PHASE, etcd.access.step(step));
    let is_locked = etcd.status.lock == LockState::Ours;
    let watch = |(member, _): &(&Member, _)| {
        let is_kubetides =
            etcd.status.joining.as_ref().is_some_and(|url| member.peer_urls.contains(url));
        let watched = etcd.watched.get(&member.id).copied().unwrap_or_default();
        let limit = DEAD_FOR.checked_sub(watched).filter(|_| !(member.learner && is_kubetides))?;
        Some(task(EtcdStep::Watch {
            id: member.id,
            name: member.label(),
            watched,
            limit: limit + Duration::from_secs(1),
        }))
    };
    let watches = Vec::from_iter(members.iter().filter_map(watch));
    let must_look_again = !watches.is_empty() || !is_locked && !members.is_empty();
    let mut done = plan.then(&After::START, watches);
    let lock = Task::new(PHASE, etcd.access.lock(hostname, "doctor --fix".into()));
    done = plan.then(&done, (!is_locked && !members.is_empty()).then_some(lock));
    if must_look_again {
        plan.replan();
    }
    let has_voters = members.iter().any(|(member, _)| !member.learner);
    done = plan.then(&done, has_voters.then(|| task(EtcdStep::SaveSnapshot)));
    for (member, why) in members {
        let only_if = if member.learner { Condition::StillLearner } else { Condition::StillDown };
        done =
            plan.then(&done, [Task::new(PHASE, etcd.access.remove(member, only_if)).because(*why)]);
    }
    plan.then(&done, (is_locked || !members.is_empty()).then(|| task(EtcdStep::Unlock)))
}
