//! The check just before a component stops: the cluster's lock is ours, and etcd keeps its quorum.

use kubetide_core::Problem;
use kubetide_core::etcd::{Clearance, MemberStatus, Permit};
use kubetide_core::kube::Component;
use kubetide_drivers::etcd::Etcd;

use super::Executor;
use crate::observe::etcd::status_until;
use crate::output::Activity;
use crate::wait::{self, because};

pub async fn clear(
    executor: &Executor<'_>,
    permit: &Permit,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    // For another component the lock is enough, and etcd may just be restarting.
    let is_settled = permit.component() != Component::Etcd && executor.lease().is_some();
    let Some((access, holder)) = permit.etcd().filter(|_| !is_settled) else { return Ok(()) };
    let has_lock = async || {
        let is_enough =
            |status: &MemberStatus| !matches!(permit.judge(Some(status)), Clearance::Refuse(_));
        let status =
            async { status_until(&Etcd::new(access).await?, executor.lease(), is_enough).await };
        match permit.judge(status.await.ok().as_ref()) {
            Clearance::Go => Ok(true),
            Clearance::TakeLock => Ok(false),
            Clearance::Wait(reason) => because(reason),
            Clearance::Refuse(problem) => Err(problem.into()),
        }
    };
    while !wait::until(activity, executor.etcd_timeout, &has_lock).await? {
        super::etcd::lock(executor, access, holder, activity).await?;
    }
    Ok(())
}
