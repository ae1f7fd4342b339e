//! The arithmetic that guards etcd's quorum.
//!
//! etcd has a check of its own, but for about a minute after a voter loses power it still counts
//! that voter as connected, and accepts the removal of a healthy one. So only what each member
//! answered when asked directly counts here.

use super::{MemberId, MemberStatus, Probed, TwoVoters};
use crate::base::words::count;
use crate::{Problem, problem};

pub fn majority(voters: usize) -> usize {
    voters / 2 + 1
}

/// Whether the cluster can remove this member and still work afterwards.
pub fn check_removal(status: &MemberStatus, id: MemberId) -> Result<(), Problem> {
    check_quorum(status)?;
    let Some(leaving) = status.member(id).filter(|probed| !probed.member.learner) else {
        return Ok(());
    };
    let name = leaving.member.label();
    let remaining: Vec<_> = status.voters().filter(|probed| probed.member.id != id).collect();
    if remaining.is_empty() {
        return Err(problem!(QuorumAtRisk, "{name} is etcd's last voter"));
    }
    let healthy = remaining.iter().filter(|probed| probed.is_healthy_voter()).count();
    let needed = majority(remaining.len());
    if healthy >= needed {
        return Ok(());
    }
    let problem = problem!(QuorumAtRisk, "removing {name} would cost etcd its quorum")
        .detail(format!(
            "{} would remain, {healthy} of them healthy, and quorum would need {needed}",
            count(remaining.len(), "voter"),
        ))
        .details(roster(status));
    Err(advise(problem, &remaining))
}

/// Whether the cluster works while this member is stopped. Its own health does not count: one that
/// is slow to answer may still be voting. A member whose ID is not known may be any of the voters.
pub fn check_stop(
    status: &MemberStatus,
    id: Option<MemberId>,
    pair: TwoVoters,
) -> Result<(), Problem> {
    check_quorum(status)?;
    let (voters, id) = (status.voters().count(), id.filter(|id| status.member(*id).is_some()));
    let others = Vec::from_iter(status.voters().filter(|probed| Some(probed.member.id) != id));
    let healthy = others.iter().filter(|probed| probed.is_healthy_voter()).count();
    let (healthy, needed) = (healthy.saturating_sub(id.is_none().into()), majority(voters));
    let may_pause = voters == 1 || voters == 2 && healthy == 1 && pair == TwoVoters::AcceptPause;
    if healthy >= needed || may_pause {
        return Ok(());
    }
    let problem = problem!(QuorumAtRisk, "stopping this member would cost etcd its quorum")
        .detail(format!("quorum needs {needed} healthy voters, and would have {healthy}"))
        .details(roster(status));
    Err(advise(problem.next("join a third control plane first"), &others))
}

fn advise(problem: Problem, others: &[&Probed]) -> Problem {
    match others.iter().find(|probed| !probed.is_healthy_voter()) {
        Some(dead) => problem.next(format!(
            "bring {} back, or remove it first: kubetide remove {}",
            dead.member.label(),
            dead.member.name_or_id()
        )),
        None => problem,
    }
}

pub fn check_quorum(status: &MemberStatus) -> Result<(), Problem> {
    if status.confirmed {
        return Ok(());
    }
    let voters = status.voters().count();
    Err(problem!(QuorumLost, "etcd has no quorum")
        .detail(format!("it needs {} of its {}", majority(voters), count(voters, "voter")))
        .details(roster(status))
        .next("bring enough of the voters back; if they are lost, run on a survivor: kubetide recover"))
}

/// One line for each member.
pub fn roster(status: &MemberStatus) -> impl Iterator<Item = String> {
    status.members.iter().map(|Probed { member, health }| {
        let role = if member.learner { "learner" } else { "voter" };
        format!("{} ({role} {}): {health}", member.label(), member.id)
    })
}
