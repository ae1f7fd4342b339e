//! Steps on etcd's membership. Every attempt starts from a fresh member list, which also reveals
//! the outcome of an earlier attempt that timed out. Transient errors, such as "unhealthy cluster"
//! for five seconds after a promotion, are retried like any other failure.

use std::path::Path;
use std::time::Duration;

use kubetide_core::Problem;
use kubetide_core::etcd::guard::{self, Verdict};
use kubetide_core::etcd::{EtcdUrl, LockHolder, MemberId, Probed, Survey};
use kubetide_core::render::manifests::Component;
use kubetide_core::state::SNAPSHOT;
use kubetide_core::step::{Condition, EtcdAccess, EtcdStep};
use kubetide_drivers::etcd::{Client, Etcd, JOINING_KEY, MembershipLock, RoleWatch};

use super::Executor;
use super::host::read_pod_log;
use crate::observe::etcd::survey_until;
use crate::output::Activity;
use crate::wait::{self, NotYet, because};

/// Each control plane ahead in the queue may spend a minute on its pods.
const LOCK_WAIT: Duration = Duration::from_mins(10);
/// Moving leadership only spares clients an election, so it is not worth a long wait.
const HANDOVER_LIMIT: Duration = Duration::from_secs(10);

pub async fn perform(
    executor: &Executor<'_>,
    access: &EtcdAccess,
    step: &EtcdStep,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    let cluster = Cluster { etcd: Etcd::new(access).await?, executor };
    let patience = executor.etcd_patience;
    match step {
        EtcdStep::Lock { holder } => lock(executor, access, holder, activity).await,
        EtcdStep::Unlock => {
            executor.release().await;
            Ok(())
        }
        EtcdStep::MoveLeadership { from } => {
            let hand_over =
                async || cluster.hand_over(&cluster.survey(|_| true).await?, *from).await;
            if let Err(problem) = wait::until(activity, HANDOVER_LIMIT, hand_over).await {
                activity
                    .progress
                    .warn(&format!("etcd will elect its next leader itself: {}", problem.summary));
            }
            Ok(())
        }
        EtcdStep::SaveSnapshot => {
            let (voter, _) = wait::until(activity, patience, async || {
                Ok(cluster.etcd.confirmed_members(HANDOVER_LIMIT).await?)
            })
            .await?;
            Ok(voter.snapshot(Path::new(SNAPSHOT)).await?)
        }
        EtcdStep::RemoveMember { id, only_if, .. } => {
            wait::until(activity, patience, async || cluster.remove(*id, *only_if).await).await
        }
        EtcdStep::Watch { id, limit, .. } => {
            let is_resolved = async || match cluster.survey(|_| true).await?.member(*id) {
                Some(probed) if !probed.is_healthy_voter() => because(probed.health.to_string()),
                _ => Ok(()),
            };
            // A timeout is a result too, which the next observation shows.
            wait::until(activity, *limit, is_resolved).await.or(Ok(()))
        }
        EtcdStep::AddLearner { peer_url } => {
            wait::until(activity, patience, async || cluster.add_learner(peer_url).await).await
        }
        EtcdStep::Promote { peer_url } => {
            let promoted =
                wait::until(activity, patience, async || cluster.promote(peer_url).await).await;
            promoted.map_err(|problem| {
                problem.next(format!(
                    "check that the other members can reach {peer_url}, and {}",
                    read_pod_log(Component::Etcd.name())
                ))
            })
        }
    }
}

pub async fn lock(
    executor: &Executor<'_>,
    access: &EtcdAccess,
    holder: &LockHolder,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    // In case this run still has one that has expired.
    executor.release().await;
    let (etcd, mut watch) = (Etcd::new(access).await?, RoleWatch::default());
    let lock = wait::until(activity, LOCK_WAIT, async || {
        let taken = MembershipLock::try_take(&etcd, holder, &mut watch).await?;
        taken.or_else(|other| because(format!("it is held by {other}")))
    });
    executor.lock.replace(Some(lock.await?));
    Ok(())
}

struct Cluster<'a> {
    etcd: Etcd,
    executor: &'a Executor<'a>,
}

impl Cluster<'_> {
    async fn remove(&self, id: MemberId, only_if: Condition) -> Result<(), NotYet> {
        let judge = |survey: &Survey| guard::remove(survey, id, only_if);
        let Some((survey, through)) = self.recheck(judge).await? else { return Ok(()) };
        // Leadership may have come back. A failure here costs an election, and nothing more.
        let _ = self.hand_over(&survey, id).await;
        through.remove(id).await?;
        let (_, members) = through.members(true).await?;
        if members.iter().any(|member| member.id == id) {
            return because("it is still listed");
        }
        if survey
            .joining
            .as_ref()
            .and_then(|url| survey.with_peer_url(url))
            .is_some_and(|probed| probed.member.id == id)
        {
            forget_joining(&through).await;
        }
        Ok(())
    }

    async fn add_learner(&self, peer_url: &EtcdUrl) -> Result<(), NotYet> {
        let Some((_, through)) =
            self.recheck(|survey| guard::add_learner(survey, peer_url)).await?
        else {
            return Ok(());
        };
        through.put(JOINING_KEY, &peer_url.0).await?;
        Ok(through.add_learner(peer_url).await?)
    }

    async fn promote(&self, peer_url: &EtcdUrl) -> Result<(), NotYet> {
        let Some((survey, through)) =
            self.recheck(|survey| guard::promote(survey, peer_url)).await?
        else {
            return Ok(());
        };
        if let Some(learner) = survey.with_peer_url(peer_url) {
            through.promote(learner.member.id).await?;
        }
        forget_joining(&through).await;
        Ok(())
    }

    /// Checks again just before a change. `None` if it is already made; else the members' status,
    /// and the voter to send the change to.
    async fn recheck(
        &self,
        judge: impl Fn(&Survey) -> Verdict,
    ) -> Result<Option<(Survey, Client)>, NotYet> {
        let survey = self.survey(|survey| !matches!(judge(survey), Verdict::Refuse(_))).await?;
        match judge(&survey) {
            Verdict::Done => Ok(None),
            Verdict::Wait(reason) => because(reason),
            Verdict::Refuse(problem) => Err(problem.into()),
            Verdict::Go { through } => {
                let client = self.client(survey.member(through))?;
                Ok(Some((survey, client)))
            }
        }
    }

    async fn hand_over(&self, survey: &Survey, from: MemberId) -> Result<(), NotYet> {
        if survey.leader != Some(from) {
            return Ok(());
        }
        let Some(successor) = survey.healthy_voter_other_than(Some(from)) else {
            return because("no other voter is healthy");
        };
        Ok(self.client(survey.member(from))?.move_leader(successor).await?)
    }

    /// The members' status, confirmed by a quorum.
    async fn survey(&self, is_enough: impl Fn(&Survey) -> bool) -> Result<Survey, NotYet> {
        let survey = survey_until(&self.etcd, self.executor.lease(), is_enough).await?;
        if survey.confirmed { Ok(survey) } else { because("etcd has no quorum") }
    }

    fn client(&self, probed: Option<&Probed>) -> Result<Client, NotYet> {
        match probed.and_then(|probed| probed.member.client_urls.first()) {
            Some(url) => Ok(self.etcd.client(url)?),
            None => because("the member to ask has no client URL"),
        }
    }
}

/// The key only matters while it names a learner, so a leftover one is harmless.
async fn forget_joining(member: &Client) {
    let _ = member.delete(JOINING_KEY).await;
}
