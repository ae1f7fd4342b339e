//! The last check before each change of membership, on the members' status at that moment. A plan
//! may be minutes old by the time that one of its steps runs.

use super::{EtcdUrl, Health, LockState, MemberId, MemberStatus, quorum};
use crate::{Code, Problem, problem};

/// What must still be true of a member at the moment of its removal, beside the quorum's safety.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Always,
    StillDown,
    StillLearner,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The member list already is as the step would leave it.
    Done,
    Go {
        through: MemberId,
    },
    Wait(String),
    Refuse(Problem),
}

pub fn remove(status: &MemberStatus, id: MemberId, only_if: Condition) -> Verdict {
    let Some(probed) = status.member(id) else { return done(status) };
    let name = probed.member.label();
    match (only_if, quorum::check_removal(status, id)) {
        (Condition::StillDown, _) if probed.health == Health::Healthy => {
            refuse(Code::Changed, format!("{name} is healthy again, so it was not removed"))
        }
        (Condition::StillLearner, _) if !probed.member.learner => {
            refuse(Code::Changed, format!("{name} has become a voter, so it was not removed"))
        }
        (_, Err(problem)) => Verdict::Refuse(problem),
        (_, Ok(())) => go(status, Some(id)),
    }
}

pub fn add_learner(status: &MemberStatus, peer_url: &EtcdUrl) -> Verdict {
    match (
        status.with_peer_url(peer_url),
        status.members.iter().find(|probed| !probed.is_healthy_voter()),
    ) {
        (Some(own), _) if own.member.learner => done(status),
        (Some(_), _) => {
            refuse(Code::Conflict, format!("a voter already has the address {peer_url}"))
        }
        (None, Some(other)) => {
            let problem = problem!(Unhealthy, "{} is not a healthy voter", other.member.label());
            Verdict::Refuse(problem.details(quorum::roster(status)))
        }
        (None, None) => go(status, None),
    }
}

/// One more voter raises the majority by at most one, so a healthy learner never costs quorum.
pub fn promote(status: &MemberStatus, peer_url: &EtcdUrl) -> Verdict {
    match status.with_peer_url(peer_url) {
        None => refuse(Code::Changed, "someone has removed this host's learner".into()),
        Some(own) if !own.member.learner => done(status),
        Some(own) if own.health != Health::Healthy => {
            Verdict::Wait(format!("the new member is {}", own.health))
        }
        Some(_) => go(status, None),
    }
}

fn done(status: &MemberStatus) -> Verdict {
    quorum::check_quorum(status).map_or_else(Verdict::Refuse, |()| Verdict::Done)
}

fn go(status: &MemberStatus, leaving: Option<MemberId>) -> Verdict {
    if status.lock != LockState::Ours {
        return refuse(
            Code::Changed,
            "the membership lock has expired, so another change may be under way".into(),
        );
    }
    let through = status.healthy_voter_other_than(leaving);
    through.map_or_else(
        || Verdict::Wait("no other voter is healthy".into()),
        |through| Verdict::Go { through },
    )
}

fn refuse(code: Code, summary: String) -> Verdict {
    Verdict::Refuse(Problem::new(code, summary))
}
