//! Steps on etcd's membership. Every attempt starts from a fresh member list, which is also how an
//! earlier attempt with an unclear outcome is found out.

use std::time::Duration;

use kubetide_core::Problem;
use kubetide_core::etcd::{LockState, MemberId, Probed, Survey, quorum};
use kubetide_core::step::{EtcdAccess, EtcdStep};
use kubetide_drivers::etcd::{Client, Etcd, MembershipLock};

use super::Executor;
use crate::observe::etcd::survey_until;
use crate::output::Activity;
use crate::wait::{self, NotYet, because};

/// Moving leadership only spares clients an election, so it is not worth a long wait.
const HANDOVER_LIMIT: Duration = Duration::from_secs(10);

pub async fn perform(
    executor: &Executor<'_>,
    access: &EtcdAccess,
    step: &EtcdStep,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    let cluster = Cluster { etcd: Etcd::new(access)?, executor };
    match step {
        EtcdStep::Lock { holder, limit } => {
            let lock = wait::until(activity, *limit, async || {
                MembershipLock::try_take(&cluster.etcd, holder)
                    .await?
                    .or_else(|other| because(format!("{other} has it")))
            });
            executor.lock.replace(Some(lock.await?));
            Ok(())
        }
        EtcdStep::Unlock => {
            executor.release().await;
            Ok(())
        }
        EtcdStep::MoveLeadership { from } => {
            let moved = wait::until(activity, HANDOVER_LIMIT, async || {
                cluster.move_leadership(*from).await
            });
            if let Err(problem) = moved.await {
                activity
                    .progress
                    .warn(&format!("etcd will elect its next leader itself: {}", problem.summary));
            }
            Ok(())
        }
        EtcdStep::RemoveMember { id, .. } => {
            wait::until(activity, executor.etcd_patience, async || cluster.remove(*id).await).await
        }
    }
}

struct Cluster<'a> {
    etcd: Etcd,
    executor: &'a Executor<'a>,
}

impl Cluster<'_> {
    async fn remove(&self, id: MemberId) -> Result<(), NotYet> {
        let survey = self.survey(|survey| quorum::check_removal(survey, id).is_ok()).await?;
        if survey.member(id).is_none() {
            return Ok(());
        }
        check_lock(&survey)?;
        quorum::check_removal(&survey, id)?;
        if survey.leader == Some(id) {
            // Leadership may have come back. A failure here costs an election, and nothing more.
            let _ = self.hand_over(&survey, id).await;
        }
        let through = self.voter_other_than(&survey, id)?;
        through.remove(id).await?;
        let (_, members) = through.members(true).await?;
        if members.iter().any(|member| member.id == id) {
            because("it is still listed")
        } else {
            Ok(())
        }
    }

    async fn move_leadership(&self, from: MemberId) -> Result<(), NotYet> {
        let survey = self.survey(|_| true).await?;
        if survey.leader == Some(from) { self.hand_over(&survey, from).await } else { Ok(()) }
    }

    async fn hand_over(&self, survey: &Survey, from: MemberId) -> Result<(), NotYet> {
        let Some((leader, successor)) = survey.member(from).zip(other_healthy_voter(survey, from))
        else {
            return because("no other voter is healthy");
        };
        Ok(self.client(leader)?.move_leader(successor.member.id).await?)
    }

    /// A survey that a quorum stands behind.
    async fn survey(&self, is_enough: impl Fn(&Survey) -> bool) -> Result<Survey, NotYet> {
        let survey = survey_until(&self.etcd, self.executor.lease(), is_enough).await?;
        if survey.confirmed { Ok(survey) } else { because("etcd has no quorum") }
    }

    fn voter_other_than(&self, survey: &Survey, id: MemberId) -> Result<Client, NotYet> {
        other_healthy_voter(survey, id)
            .map_or_else(|| because("no other voter is healthy"), |voter| self.client(voter))
    }

    fn client(&self, probed: &Probed) -> Result<Client, NotYet> {
        match probed.member.client_urls.first() {
            Some(url) => Ok(self.etcd.client(url)?),
            None => because(format!("{} has no client URL", probed.member.label())),
        }
    }
}

fn other_healthy_voter(survey: &Survey, id: MemberId) -> Option<&Probed> {
    survey.members.iter().find(|probed| probed.is_healthy_voter() && probed.member.id != id)
}

fn check_lock(survey: &Survey) -> Result<(), Problem> {
    match survey.lock {
        LockState::Ours => Ok(()),
        _ => {
            Err(Problem::new("the membership lock has lapsed, so another change may be under way"))
        }
    }
}
