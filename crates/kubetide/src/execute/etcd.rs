//! Steps on etcd's membership. Every attempt starts from a fresh member list, which also reveals
//! the outcome of an earlier attempt that timed out. Transient errors, such as "unhealthy cluster"
//! for five seconds after a promotion, are retried like any other failure.

use std::path::Path;
use std::time::Duration;

use kubetide_core::Problem;
use kubetide_core::etcd::guard::{self, Condition, Verdict};
use kubetide_core::etcd::{EtcdAccess, EtcdUrl, LockHolder, MemberId, MemberStatus, Probed};
use kubetide_core::kube::Component;
use kubetide_core::state::SNAPSHOT;
use kubetide_core::step::EtcdStep;
use kubetide_drivers::etcd::{Client, Etcd, JOINING_KEY, MembershipLock, RoleWatch};

use super::Executor;
use super::host::read_pod_log;
use crate::observe::etcd::status_until;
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
    let call_timeout = executor.etcd_timeout;
    let find_voter = async || Ok(cluster.etcd.confirmed_members(HANDOVER_LIMIT).await?.0);
    let voter = async || wait::until(activity, call_timeout, find_voter).await;
    match step {
        EtcdStep::Lock { holder } => lock(executor, access, holder, activity).await,
        EtcdStep::Unlock => {
            executor.release().await;
            Ok(())
        }
        EtcdStep::MoveLeadership { from } => {
            let hand_over =
                async || cluster.hand_over(&cluster.status(|_| true).await?, *from).await;
            if let Err(problem) = wait::until(activity, HANDOVER_LIMIT, hand_over).await {
                activity
                    .progress
                    .warn(&format!("etcd will elect its next leader itself: {}", problem.summary));
            }
            Ok(())
        }
        EtcdStep::SaveSnapshot => Ok(voter().await?.snapshot(Path::new(SNAPSHOT)).await?),
        EtcdStep::RemoveMember { id, only_if, .. } => {
            wait::until(activity, call_timeout, async || cluster.remove(*id, *only_if).await).await
        }
        EtcdStep::Watch { id, limit, .. } => {
            let is_resolved = async || match cluster.status(|_| true).await?.member(*id) {
                Some(probed) if !probed.is_healthy_voter() => because(probed.health.to_string()),
                _ => Ok(()),
            };
            // A timeout is a result too, which the next observation shows.
            wait::until(activity, *limit, is_resolved).await.or(Ok(()))
        }
        EtcdStep::SetPeerUrl { id, url, forwarded } => {
            super::peer_url::set(&cluster.etcd, *id, url, forwarded, activity).await
        }
        EtcdStep::Compact => Ok(voter().await?.compact_all().await?),
        EtcdStep::Defragment { id, .. } => cluster.defragment(*id, activity).await,
        EtcdStep::Disarm(kind) => Ok(voter().await?.disarm_all(*kind).await?),
        EtcdStep::AddLearner { peer_url } => {
            wait::until(activity, call_timeout, async || cluster.add_learner(peer_url).await).await
        }
        EtcdStep::Promote { peer_url } => {
            let promoted =
                wait::until(activity, call_timeout, async || cluster.promote(peer_url).await).await;
            let log = read_pod_log(Component::Etcd.name());
            let next = format!("check that the other members can reach {peer_url}, and {log}");
            promoted.map_err(|problem| problem.next(next))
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
        let judge = |status: &MemberStatus| guard::remove(status, id, only_if);
        let Some((status, through)) = self.recheck(judge).await? else { return Ok(()) };
        // Leadership may have come back. A failure here costs an election, and nothing more.
        let _ = self.hand_over(&status, id).await;
        through.remove(id).await?;
        let (_, members) = through.members(true).await?;
        if members.iter().any(|member| member.id == id) {
            return because("it is still listed");
        }
        let joining = status.joining.as_ref().and_then(|url| status.with_peer_url(url));
        if joining.is_some_and(|probed| probed.member.id == id) {
            forget_joining(&through).await;
        }
        Ok(())
    }

    async fn defragment(&self, id: MemberId, activity: &Activity<'_>) -> Result<(), Problem> {
        let is_healthy =
            |status: &MemberStatus| status.member(id).is_some_and(Probed::is_healthy_voter);
        let healthy = async || match self.status(is_healthy).await? {
            status if is_healthy(&status) => Ok((self.client(status.member(id))?, status)),
            _ => because("it is not healthy"),
        };
        let (member, status) = wait::until(activity, self.executor.etcd_timeout, healthy).await?;
        // A failure here costs an election, and nothing more.
        let _ = self.hand_over(&status, id).await;
        member.defragment().await?;
        wait::until(activity, self.executor.etcd_timeout, healthy).await.map(drop)
    }

    async fn add_learner(&self, peer_url: &EtcdUrl) -> Result<(), NotYet> {
        let judge = |status: &MemberStatus| guard::add_learner(status, peer_url);
        let Some((_, through)) = self.recheck(judge).await? else { return Ok(()) };
        through.put(JOINING_KEY, &peer_url.0).await?;
        Ok(through.add_learner(peer_url).await?)
    }

    async fn promote(&self, peer_url: &EtcdUrl) -> Result<(), NotYet> {
        let judge = |status: &MemberStatus| guard::promote(status, peer_url);
        let Some((status, through)) = self.recheck(judge).await? else { return Ok(()) };
        if let Some(learner) = status.with_peer_url(peer_url) {
            through.promote(learner.member.id).await?;
        }
        forget_joining(&through).await;
        Ok(())
    }

    /// Checks again just before a change. `None` if it is already made; else the members' status,
    /// and the voter to send the change to.
    async fn recheck(
        &self,
        judge: impl Fn(&MemberStatus) -> Verdict,
    ) -> Result<Option<(MemberStatus, Client)>, NotYet> {
        let status = self.status(|status| !matches!(judge(status), Verdict::Refuse(_))).await?;
        match judge(&status) {
            Verdict::Done => Ok(None),
            Verdict::Wait(reason) => because(reason),
            Verdict::Refuse(problem) => Err(problem.into()),
            Verdict::Go { through } => {
                let client = self.client(status.member(through))?;
                Ok(Some((status, client)))
            }
        }
    }

    async fn hand_over(&self, status: &MemberStatus, from: MemberId) -> Result<(), NotYet> {
        if status.leader != Some(from) {
            return Ok(());
        }
        let Some(successor) = status.healthy_voter_other_than(Some(from)) else {
            return because("no other voter is healthy");
        };
        Ok(self.client(status.member(from))?.move_leader(successor).await?)
    }

    /// The members' status, confirmed by a quorum.
    async fn status(
        &self,
        is_enough: impl Fn(&MemberStatus) -> bool,
    ) -> Result<MemberStatus, NotYet> {
        let status = status_until(&self.etcd, self.executor.lease(), is_enough).await?;
        if status.confirmed { Ok(status) } else { because("etcd has no quorum") }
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
