//! Whether this host's etcd member may leave, and what that means for its data.

use super::{CLEAN, LEAVE, Reset, ResetFacts};
use crate::base::words::list;
use crate::etcd::guard::Condition;
use crate::etcd::{
    EtcdAccess, Identity, LocalMember, LockHolder, LockState, Member, MemberStatus, Permit,
    TwoVoters, quorum,
};
use crate::facts::Tier;
use crate::kube::{Component, Host, HostPort};
use crate::plan::{After, Plan, Task};
use crate::state::Once;
use crate::state::layout::{EtcdOnDisk, LocalEtcd, StackedEtcd};
use crate::state::reset::{Evidence, MemberOutcome};
use crate::step::{EtcdStep, RolloutStep};
use crate::{Fact, Problem, problem};

#[derive(Clone, Debug, Default)]
pub struct DepartureFacts {
    /// Unset when the data directory has no member in it.
    pub on_disk: Option<EtcdOnDisk>,
    pub status: Fact<MemberStatus>,
    /// This host's API server is ready, and no other is.
    pub has_only_ready_api: bool,
    /// The server that `admin.conf` names.
    pub endpoint: Option<HostPort>,
}

impl DepartureFacts {
    pub fn access(&self, stacked: &StackedEtcd) -> EtcdAccess {
        stacked.access(self.on_disk.as_ref(), self.status.known())
    }

    pub(super) fn has_quorum(&self) -> bool {
        self.status.known().is_some_and(|status| status.confirmed)
    }

    fn identity(&self) -> Option<Identity> {
        self.on_disk.as_ref()?.identity
    }
}

pub(super) enum Departure {
    /// There is no stacked member.
    NotNeeded,
    /// That phase is skipped, so the member stops and stays on the list. It has a permit if the
    /// other voters have to be able to do without it.
    Skipped(Option<Permit>),
    Leave {
        access: EtcdAccess,
        member: Member,
    },
    Settled {
        access: EtcdAccess,
        fate: MemberOutcome,
    },
    Destroy,
}

/// Whether the outcome for the member is final, so that etcd need not be asked again. While the
/// member runs or may be started, the cluster can still change around it.
pub fn is_settled(facts: &ResetFacts) -> Option<MemberOutcome> {
    if facts.stored.has_done(Once::LeftEtcd) {
        return Some(MemberOutcome::Left);
    }
    let is_stopped =
        facts.sandboxes.is_known() && facts.pods(Tier::Etcd).is_empty() && !facts.kubelet_may_run();
    Evidence::saved(&facts.stored)?
        .etcd
        .clone()
        .filter(|fate| *fate == MemberOutcome::Left || is_stopped)
}

/// Whether this member status allows the reset. If not, ask again with a longer timeout.
pub fn may_leave(stacked: &StackedEtcd, facts: &DepartureFacts) -> bool {
    judge(stacked, facts).is_ok()
}

pub(super) fn decide(reset: &Reset, facts: &ResetFacts) -> Result<Departure, Problem> {
    let skipped = reset.config.skip_phases.iter().any(|phase| phase == LEAVE);
    let stacked = match &facts.layout.etcd {
        LocalEtcd::Stacked(stacked) if skipped => return skip(reset, stacked, facts),
        LocalEtcd::Stacked(stacked) => stacked,
        LocalEtcd::Standalone if !(skipped || reset.abandon_etcd || reset.destroy_cluster) => {
            return Err(problem!(
                QuorumAtRisk,
                "this host runs an etcd member that no API server here uses"
            )
            .detail("a reset would stop it, and whatever cluster it serves could lose quorum")
            .next("to stop it anyway, leaving its data and keys: kubetide reset --abandon-etcd"));
        }
        _ => return Ok(Departure::NotNeeded),
    };
    if reset.destroy_cluster {
        return Ok(Departure::Destroy);
    }
    let access = facts.etcd.access(stacked);
    if let Some(fate) = is_settled(facts) {
        return Ok(Departure::Settled { access, fate });
    }
    let problem = match judge(stacked, &facts.etcd) {
        Ok(Verdict::Leave(member)) if reset.config.only_cleans => {
            problem!(Conflict, "{} is still a member of etcd", member.label())
                .next("first run: kubetide reset phase remove-etcd-member")
        }
        Ok(Verdict::Leave(member)) => return Ok(Departure::Leave { access, member }),
        Ok(Verdict::Settled(fate)) => return Ok(Departure::Settled { access, fate }),
        Err(problem) => problem,
    };
    if !reset.abandon_etcd {
        return Err(with_overrides(problem));
    }
    Ok(Departure::Settled { access, fate: MemberOutcome::Abandoned(own_name(stacked, facts)) })
}

/// A member that is stopped for good still counts against the quorum.
fn skip(reset: &Reset, stacked: &StackedEtcd, facts: &ResetFacts) -> Result<Departure, Problem> {
    let is_stopped = facts.sandboxes.why_unknown().is_none()
        && facts.pods(Tier::Etcd).is_empty()
        && !facts.kubelet_may_run();
    if reset.abandon_etcd || reset.destroy_cluster || !reset.keeps_journal() || is_stopped {
        return Ok(Departure::Skipped(None));
    }
    let permit = judge(stacked, &facts.etcd).and_then(|verdict| {
        let Verdict::Leave(own) = verdict else { return Ok(None) };
        let member =
            LocalMember::new(facts.etcd.access(stacked), Some(own.id), facts.etcd.status.clone());
        let holder = LockHolder { host: facts.hostname.clone(), doing: "reset".into() };
        Permit::request(Component::Etcd, Some(&member), holder, TwoVoters::Refuse).map(Some)
    });
    permit.map(Departure::Skipped).map_err(with_overrides)
}

fn with_overrides(problem: Problem) -> Problem {
    let overrides = "to reset without leaving etcd: kubetide reset --abandon-etcd; \
        if the whole cluster is going: kubetide reset --destroy-cluster";
    let next =
        problem.next.as_ref().map_or(overrides.into(), |next| format!("{next}; {overrides}"));
    problem.next(next)
}

enum Verdict {
    Leave(Member),
    Settled(MemberOutcome),
}

fn judge(stacked: &StackedEtcd, facts: &DepartureFacts) -> Result<Verdict, Problem> {
    let identity = facts.identity();
    let is_own = |member: &Member| match identity {
        Some(identity) => member.id == identity.member,
        None => member.peer_urls.iter().any(|url| stacked.peer_urls.contains(url)),
    };
    let status = match &facts.status {
        Fact::Known(status) if identity.is_none_or(|own| own.cluster == status.cluster) => status,
        Fact::Known(status) => {
            return Err(problem!(
                Conflict,
                "the etcd that answers is cluster {}, but this host's data belongs to another cluster",
                status.cluster
            ));
        }
        unanswered => return judge_alone(stacked, facts, &is_own, unanswered.why_unknown()),
    };
    let own = status.members.iter().map(|probed| &probed.member).find(|member| is_own(member));
    let has_peers = status.voters().any(|probed| !is_own(&probed.member));
    match own {
        // Whoever holds the lock is changing the member list, so a refusal would be premature.
        Some(own) if status.confirmed && matches!(status.lock, LockState::Taken(_)) => {
            Ok(Verdict::Leave(own.clone()))
        }
        Some(_) if !has_peers => Ok(Verdict::Settled(MemberOutcome::Last)),
        Some(own) => {
            quorum::check_removal(status, own.id)?;
            if facts.has_only_ready_api {
                return Err(problem!(
                    OutageRisk,
                    "{} has the cluster's only ready API server",
                    own.label()
                )
                .next("fix another control plane first"));
            }
            Ok(Verdict::Leave(own.clone()))
        }
        None => quorum::check_quorum(status).map(|()| Verdict::Settled(MemberOutcome::Left)),
    }
}

/// No member answers, so all that is known is what this one last knew.
fn judge_alone(
    stacked: &StackedEtcd,
    facts: &DepartureFacts,
    is_own: &dyn Fn(&Member) -> bool,
    why: Option<&str>,
) -> Result<Verdict, Problem> {
    let stored = facts.on_disk.as_ref().and_then(|disk| disk.members.as_ref());
    let peers: Vec<_> = match stored.filter(|members| !members.is_empty()) {
        // Until 3.5.20, etcd's database goes on calling a promoted member a learner.
        Some(members) => members.iter().filter(|m| !is_own(m)).map(Member::label).collect(),
        None => {
            let others = stacked.hints.iter().filter(|url| url.address() != stacked.address());
            others.map(ToString::to_string).collect()
        }
    };
    let never_started = facts.identity().is_none();
    if peers.is_empty() && (stored.is_some() || never_started) {
        return Ok(Verdict::Settled(MemberOutcome::Last));
    }
    let known = match peers.as_slice() {
        [] => "this member's own list of its peers cannot be read".to_owned(),
        peers => format!("the other members were last known as {}", list(peers)),
    };
    Err(problem!(EtcdUnreachable, "cannot leave etcd: no member answers")
        .detail(known)
        .details(why.map(str::to_owned))
        .next("bring a quorum of them back"))
}

fn own_name(stacked: &StackedEtcd, facts: &ResetFacts) -> String {
    let id = facts.etcd.identity().map(|own| own.member.to_string());
    let address = stacked.address().map(|address| address.to_string());
    id.or(address).unwrap_or_else(|| facts.hostname.clone())
}

impl Departure {
    pub fn fate(&self) -> Option<MemberOutcome> {
        match self {
            Self::Settled { fate, .. } => Some(fate.clone()),
            Self::NotNeeded | Self::Skipped(_) | Self::Leave { .. } | Self::Destroy => None,
        }
    }

    /// Takes the lock if the member is to leave, and releases it if not.
    pub fn lock(&self, facts: &ResetFacts) -> Option<Task> {
        let is_ours =
            facts.etcd.status.known().is_some_and(|status| status.lock == LockState::Ours);
        let lock =
            |access: &EtcdAccess| Task::new(LEAVE, access.lock(&facts.hostname, "reset".into()));
        match self {
            Self::Skipped(Some(permit)) if !is_ours => {
                let (access, holder) = permit.etcd()?;
                Some(Task::new(CLEAN, access.lock(&holder.host, holder.doing.clone())))
            }
            Self::Leave { access, .. } if !is_ours => Some(lock(access)),
            // Until the run ends, so that no host joins a member that is about to stop.
            Self::Settled { access, fate: MemberOutcome::Last } if facts.etcd.has_quorum() => {
                (!is_ours).then(|| lock(access))
            }
            Self::Settled { access, .. } if is_ours => {
                Some(Task::new(LEAVE, access.step(EtcdStep::Unlock)))
            }
            _ => None,
        }
    }

    pub fn hand_over(&self, facts: &ResetFacts) -> Option<Task> {
        let Self::Leave { access, member } = self else { return None };
        (facts.etcd.status.known()?.leader == Some(member.id))
            .then(|| Task::new(LEAVE, access.step(EtcdStep::MoveLeadership { from: member.id })))
    }

    /// The member is still running here: going from two voters to one takes both.
    pub fn leave(&self, plan: &mut Plan, after: &After) -> After {
        if let Self::Skipped(Some(permit)) = self {
            return plan.then(after, [Task::new(CLEAN, RolloutStep::CheckQuorum(permit.clone()))]);
        }
        let Self::Leave { access, member } = self else { return after.clone() };
        let remove = access.remove(member, Condition::Always);
        let task = Task::new(LEAVE, remove).because("it is this host's").once(Once::LeftEtcd);
        let removed = plan.then(after, [task]);
        plan.then(&removed, [Task::new(LEAVE, access.step(EtcdStep::Unlock))])
    }

    pub fn warning(&self, facts: &ResetFacts) -> Option<String> {
        match self {
            Self::Settled { fate: MemberOutcome::Abandoned(name), .. } => Some(format!(
                "this host stays in etcd's member list, where it counts against quorum. \
                 On a surviving control plane, run: kubetide remove {name}"
            )),
            Self::Leave { .. } if facts.sole_duty.is_some() => facts.sole_duty.map(|duty| {
                format!("no other agent could take {duty}, so nodes will lose the API until you run on another control plane: kubetide agent install")
            }),
            Self::Leave { member, .. } => {
                let endpoint = facts.etcd.endpoint.as_ref()?;
                (endpoint.host == Host::Ip(member.address()?)).then(|| {
                    format!("the cluster's endpoint, {endpoint}, is this host's own address: the other nodes will lose the API")
                })
            }
            _ => None,
        }
    }
}
