//! The last check before each change of membership, on a survey taken just then. A plan may be
//! minutes old by the time that one of its steps runs.

use super::{EtcdUrl, Health, LockState, MemberId, Survey, quorum};
use crate::{Code, Problem};
use crate::step::Condition;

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

pub fn remove(survey: &Survey, id: MemberId, only_if: Condition) -> Verdict {
    let Some(probed) = survey.member(id) else { return done(survey) };
    let name = probed.member.label();
    match (only_if, quorum::check_removal(survey, id)) {
        (Condition::StillDown, _) if probed.health == Health::Healthy => {
            refuse(Code::Changed, format!("{name} is healthy again, so it was not removed"))
        }
        (Condition::StillLearner, _) if !probed.member.learner => {
            refuse(Code::Changed, format!("{name} has become a voter, so it was not removed"))
        }
        (_, Err(problem)) => Verdict::Refuse(problem),
        (_, Ok(())) => go(survey, Some(id)),
    }
}

pub fn add_learner(survey: &Survey, peer_url: &EtcdUrl) -> Verdict {
    match (
        survey.with_peer_url(peer_url),
        survey.members.iter().find(|probed| !probed.is_healthy_voter()),
    ) {
        (Some(own), _) if own.member.learner => done(survey),
        (Some(_), _) => refuse(Code::Conflict, format!("a voter already has the address {peer_url}")),
        (None, Some(other)) => {
            let problem = Problem::new(Code::Unhealthy, format!("{} is not a healthy voter", other.member.label()));
            Verdict::Refuse(problem.details(quorum::roster(survey)))
        }
        (None, None) => go(survey, None),
    }
}

/// One more voter raises the majority by at most one, so a healthy learner never costs quorum.
pub fn promote(survey: &Survey, peer_url: &EtcdUrl) -> Verdict {
    match survey.with_peer_url(peer_url) {
        None => refuse(Code::Changed, "someone has removed this host's learner".into()),
        Some(own) if !own.member.learner => done(survey),
        Some(own) if own.health != Health::Healthy => {
            Verdict::Wait(format!("the new member is {}", own.health))
        }
        Some(_) => go(survey, None),
    }
}

fn done(survey: &Survey) -> Verdict {
    quorum::check_quorum(survey).map_or_else(Verdict::Refuse, |()| Verdict::Done)
}

fn go(survey: &Survey, leaving: Option<MemberId>) -> Verdict {
    if survey.lock != LockState::Ours {
        return refuse(Code::Changed, "the membership lock has expired, so another change may be under way".into());
    }
    let through = survey.healthy_voter_other_than(leaving);
    through.map_or_else(
        || Verdict::Wait("no other voter is healthy".into()),
        |through| Verdict::Go { through },
    )
}

fn refuse(code: Code, summary: String) -> Verdict {
    Verdict::Refuse(Problem::new(code, summary))
}
