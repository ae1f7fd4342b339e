//! Keeping etcd's database small, and making it take writes again once it is full.

use serde_json::json;

use super::apply::reconfigure::{self, ReconfigureFacts};
use crate::base::words::{bytes, list};
use crate::config::LiveConfig;
use crate::etcd::{Alarm, AlarmKind, Health, LockState, Member, Probed, quorum};
use crate::facts::Node;
use crate::health::{ClusterView, EtcdView, MemberStats};
use crate::kube::LEAVING_ANNOTATION;
use crate::kube::OUT_OF_SERVICE;
use crate::node::vip;
use crate::plan::{Plan, Task};
use crate::step::{Change, EtcdStep, NodeStep, Step};
use crate::{Kept, Problem, problem};

const PHASE: &str = "etcd";
const QUOTA_FLAG: &str = "quota-backend-bytes";
/// etcd advises against more.
const LARGEST_QUOTA: u64 = 8 << 30;
/// Less is not worth pausing a member for, unless the quota is near.
const WORTHWHILE: u64 = 100 << 20;

/// For raising the quota of this host's member.
#[derive(Clone, Debug)]
pub struct QuotaFacts {
    pub change: Change,
    pub host: ReconfigureFacts,
    /// Stores the change in the cluster.
    pub store: Step,
}

/// Whether a defragmentation would free enough. A database needs no more than it has used at once,
/// so this is rare.
pub fn pays(stats: &MemberStats, quota: u64) -> bool {
    let (size, free) =
        (stats.database_bytes, stats.database_bytes.saturating_sub(stats.used_bytes));
    stats.used_bytes > 0
        && (free >= WORTHWHILE && free >= size / 2 || size >= quota / 5 * 4 && free >= size / 5)
}

/// With any less room, the alarm would soon be back.
fn fits(size: u64, quota: u64) -> bool {
    size < quota / 10 * 9
}

pub fn has_room(etcd: &EtcdView) -> bool {
    etcd.stats.values().all(|stats| fits(stats.database_bytes, etcd.quota_of(stats)))
}

/// The configuration with the quota that the members have, or else need. It starts from the
/// smallest, so that each host in turn arrives at the same one.
pub fn with_enough_quota(stored: &LiveConfig, etcd: &EtcdView) -> Option<LiveConfig> {
    let least = etcd.stats.values().map(|stats| etcd.quota_of(stats)).min()?;
    let size = etcd.stats.values().map(|stats| stats.database_bytes).max()?;
    let doubled = std::iter::successors(Some(least), |it| {
        (*it < LARGEST_QUOTA).then(|| (it * 2).min(LARGEST_QUOTA))
    });
    let quota = doubled.into_iter().find(|quota| fits(size, *quota))?;
    let mut wanted = stored.clone();
    let args = &mut wanted.cluster["etcd"]["local"]["extraArgs"];
    let others =
        args.as_array().into_iter().flatten().filter(|arg| arg["name"] != QUOTA_FLAG).cloned();
    *args = others.chain([json!({"name": QUOTA_FLAG, "value": quota.to_string()})]).collect();
    Some(wanted)
}

pub struct Storage<'a> {
    pub view: &'a ClusterView,
    /// What this run has carried out.
    pub done: &'a [Step],
    pub hostname: &'a str,
}

impl Storage<'_> {
    /// One member at a time, and the leader last. With `all`, also those for which it does not pay.
    pub fn defragment(&self, all: bool) -> Result<Plan, Problem> {
        let (etcd, mut plan) = (self.etcd()?, Plan::default());
        let mut due = self.not_defragmented(etcd);
        due.retain(|member| {
            let Some(stats) = etcd.stats.get(&member.id) else { return false };
            let is_due = all || pays(stats, etcd.quota_of(stats));
            let why = format!(
                "{} of its {} are in use",
                bytes(stats.used_bytes),
                bytes(stats.database_bytes)
            );
            plan.kept.extend(
                (!is_due).then(|| Kept::new(format!("the etcd member {}", member.label()), why)),
            );
            is_due
        });
        if !due.is_empty() {
            if let Some(Probed { member, health }) =
                etcd.status.voters().find(|it| it.health != Health::Healthy)
            {
                return Err(problem!(
                    QuorumAtRisk,
                    "a member serves nothing while it is defragmented, and {} is {health}",
                    member.label()
                )
                .next("see what is wrong: kubetide doctor"));
            }
            self.lock(&mut plan, etcd);
        }
        for member in due {
            let node = self
                .view
                .api
                .known()
                .and_then(|api| api.node_of(member))
                .filter(|node| self.can_hand_over(node, etcd));
            let on_node = |step| Some(self.view.api.known()?.access.on_node(&node?.name, step));
            let steps =
                vip::RELEASE.map(on_node).into_iter().flatten().chain([defragment(etcd, member)]);
            plan.in_sequence(&plan.end(), PHASE, steps.chain(on_node(NodeStep::AllowVip)));
        }
        if plan.is_empty() && !matches!(etcd.status.lock, LockState::Taken(_)) {
            self.end_hand_overs(&mut plan, etcd);
        }
        self.unlock(&mut plan, etcd);
        Ok(plan)
    }

    /// Those of a run that was killed. Its member may no longer be due.
    fn end_hand_overs(&self, plan: &mut Plan, etcd: &EtcdView) {
        let Some(api) = self.view.api.known() else { return };
        let is_left = |node: &&Node| {
            node.annotations.contains_key(LEAVING_ANNOTATION) && self.can_hand_over(node, etcd)
        };
        let steps = api
            .nodes
            .iter()
            .filter(is_left)
            .map(|node| api.access.on_node(&node.name, NodeStep::AllowVip));
        plan.in_sequence(&plan.end(), PHASE, steps);
    }

    /// Ends NOSPACE. What stands in the way of that is left in the plan as unchecked.
    pub fn make_room(&self, quota: Option<&QuotaFacts>) -> Plan {
        let mut plan = Plan::default();
        if let Err(problem) = self.add_room(&mut plan, quota) {
            plan.unchecked.push(problem);
        }
        plan
    }

    fn add_room(&self, plan: &mut Plan, quota: Option<&QuotaFacts>) -> Result<(), Problem> {
        let etcd = self.etcd()?;
        if !etcd.has_alarm(AlarmKind::NoSpace) {
            return Ok(());
        }
        let is_compacted =
            self.done.iter().any(|step| matches!(step, Step::Etcd(_, EtcdStep::Compact)));
        let is_forecast = !is_compacted && !has_room(etcd);
        if is_forecast {
            self.lock(plan, etcd);
            let members =
                self.not_defragmented(etcd).into_iter().map(|member| defragment(etcd, member));
            plan.in_sequence(
                &plan.end(),
                PHASE,
                [etcd.access.step(EtcdStep::Compact)].into_iter().chain(members),
            );
            plan.replan();
        }
        if is_forecast || has_room(etcd) {
            let mut disarm =
                Task::new(PHASE, etcd.access.step(EtcdStep::Disarm(AlarmKind::NoSpace)));
            if is_forecast && quota.is_some() {
                disarm = disarm.because("if that has not freed enough, this host's member first restarts with a larger quota");
            }
            plan.then(&plan.end(), [disarm]);
            let is_raised = |it: &&QuotaFacts| {
                it.host.rollout.as_ref().is_some_and(|own| own.applied == it.change.wanted)
            };
            plan.in_sequence(
                &plan.end(),
                PHASE,
                quota.filter(is_raised).map(|it| it.store.clone()),
            );
            self.unlock(plan, etcd);
            return Ok(());
        }
        if let Some(QuotaFacts { change, host, .. }) = quota {
            *plan =
                reconfigure::plan(change, host).map_err(|mut refusal| refusal.0.swap_remove(0))?;
        }
        if plan.is_empty() {
            self.unlock(plan, etcd);
            return Err(still_full(etcd));
        }
        plan.warnings.push(format!(
            "etcd's {QUOTA_FLAG} is being raised; if a cluster file sets it, raise it there too"
        ));
        Ok(())
    }

    /// An alarm whose cause is still there would come back, or let a damaged member serve.
    pub fn disarm(&self) -> Result<Plan, Problem> {
        let (etcd, mut plan) = (self.etcd()?, Plan::default());
        if etcd.has_alarm(AlarmKind::NoSpace) && !has_room(etcd) {
            return Err(problem!(EtcdAlarm, "etcd is still full").next("kubetide doctor --fix"));
        }
        let alarms = etcd.alarms().iter().filter_map(|line| Alarm::parse(line));
        if let Some(probed) = alarms
            .filter(|it| it.kind == AlarmKind::Corrupt)
            .find_map(|it| etcd.status.member(it.member))
        {
            let name = probed.member.name_or_id();
            return Err(problem!(DataAtRisk, "the corrupt member {name} is still in the cluster")
                .next(format!("kubetide remove {name}")));
        }
        let raised = AlarmKind::ALL.into_iter().filter(|kind| etcd.has_alarm(*kind));
        plan.in_sequence(
            &plan.end(),
            PHASE,
            raised.map(|kind| etcd.access.step(EtcdStep::Disarm(kind))),
        );
        Ok(plan)
    }

    fn etcd(&self) -> Result<&EtcdView, Problem> {
        let etcd = self.view.stacked_etcd()?;
        quorum::check_quorum(&etcd.status).map(|()| etcd)
    }

    fn not_defragmented<'e>(&self, etcd: &'e EtcdView) -> Vec<&'e Member> {
        let healthy = etcd.status.voters().filter(|it| it.is_healthy_voter()).map(|it| &it.member);
        let is_done = |member: &Member| {
            self.done.iter().any(|it| matches!(it, Step::Etcd(_, EtcdStep::Defragment { id, .. }) if *id == member.id))
        };
        let mut members = Vec::from_iter(healthy.filter(|member| !is_done(member)));
        members.sort_by_key(|member| etcd.status.leader == Some(member.id));
        members
    }

    /// An API server stalls with its member. A Node that another command has marked is left to that.
    fn can_hand_over(&self, node: &Node, etcd: &EtcdView) -> bool {
        let agents = self.view.api.known().and_then(|api| api.agents.as_ref());
        let is_marked = OUT_OF_SERVICE.iter().any(|key| node.annotations.contains_key(*key));
        let is_candidate =
            agents.and_then(|it| it.entry(&node.name)).is_some_and(|own| own.state.is_candidate());
        (is_candidate || node.annotations.contains_key(LEAVING_ANNOTATION))
            && !is_marked
            && etcd.alarms().is_empty()
            && agents
                .is_some_and(|lease| vip::has_successor(lease, &node.name, &self.view.ready_apis()))
    }

    /// Whoever had the lock may have done the same work.
    fn lock(&self, plan: &mut Plan, etcd: &EtcdView) {
        let lock = Task::new(PHASE, etcd.access.lock(self.hostname, "a defragmentation".into()));
        plan.then_replan(&plan.end(), (etcd.status.lock != LockState::Ours).then_some(lock));
    }

    fn unlock(&self, plan: &mut Plan, etcd: &EtcdView) {
        let takes_lock =
            plan.tasks().iter().any(|it| matches!(it.step, Step::Etcd(_, EtcdStep::Lock { .. })));
        let is_due = takes_lock || etcd.status.lock == LockState::Ours;
        plan.in_sequence(&plan.end(), PHASE, is_due.then(|| etcd.access.step(EtcdStep::Unlock)));
    }
}

fn defragment(etcd: &EtcdView, member: &Member) -> Step {
    etcd.access.step(EtcdStep::Defragment { id: member.id, name: member.label() })
}

fn still_full(etcd: &EtcdView) -> Problem {
    let stats = etcd
        .status
        .members
        .iter()
        .filter_map(|it| Some((it.member.label(), etcd.stats.get(&it.member.id)?)));
    let full = Vec::from_iter(
        stats.filter(|(_, stats)| !fits(stats.database_bytes, etcd.quota_of(stats))),
    );
    let lines = full.iter().map(|(name, it)| {
        format!("{name}: {} of {}", bytes(it.database_bytes), bytes(etcd.quota_of(it)))
    });
    let next = match full.iter().all(|(_, stats)| fits(stats.database_bytes, LARGEST_QUOTA)) {
        true => format!(
            "raise it by running on {}: kubetide doctor --fix; or for all at once: kubetide doctor --fix -f FILE",
            list(full.iter().map(|it| &it.0))
        ),
        false => {
            "it is as large as etcd advises, so delete objects, then: kubetide doctor --fix".into()
        }
    };
    problem!(EtcdAlarm, "etcd's data needs a larger quota").details(lines).next(next)
}
