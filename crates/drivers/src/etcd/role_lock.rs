//! The lock of an etcd whose database is full. etcd then rejects keys and leases until it restarts
//! with a larger quota. Roles still go through its log, so the lock is an empty role.
//!
//! A contender adds its role, and has the lock if it then sees no other. A role has no lease: its
//! holder renames it at each renewal, and a waiter deletes one that is unchanged for `LIFETIME`.

use std::collections::BTreeMap;

use kubetide_core::etcd::LockHolder;
use tokio::time::Instant;

use super::lock::{LIFETIME, read_holder};
use super::{Client, EtcdError, LeaseId};

/// The rest of a role's name is the holder's ID, a count of renewals, and the holder.
const PREFIX: &str = "kubetide-lock/";

/// When a waiter first saw each role.
#[derive(Default)]
pub struct RoleWatch(BTreeMap<String, Instant>);

impl RoleWatch {
    /// A live holder other than `ours`.
    pub(super) async fn other(
        &mut self,
        member: &Client,
        ours: Option<LeaseId>,
    ) -> Result<Option<LockHolder>, EtcdError> {
        let mut roles = member.roles().await?;
        roles.retain(|role| role.starts_with(PREFIX) && ours.is_none_or(|id| !is_of(role, id)));
        for role in roles {
            if self.0.entry(role.clone()).or_insert_with(Instant::now).elapsed() < LIFETIME {
                let holder = role.splitn(4, '/').last().unwrap_or_default();
                return Ok(Some(read_holder(holder.as_bytes())));
            }
            member.delete_role(&role).await?;
        }
        Ok(None)
    }
}

pub(super) async fn add(
    member: &Client,
    id: LeaseId,
    renewals: u64,
    holder: &LockHolder,
) -> Result<(), EtcdError> {
    member.add_role(&format!("{PREFIX}{:x}/{renewals}/{}", id.0, serde_json::json!(holder))).await
}

pub(super) async fn own(member: &Client, id: LeaseId) -> Result<Vec<String>, EtcdError> {
    Ok(member.roles().await?.into_iter().filter(|role| is_of(role, id)).collect())
}

/// A role that a waiter has deleted is not recreated.
pub(super) async fn renew(
    member: &Client,
    id: LeaseId,
    renewals: u64,
    holder: &LockHolder,
) -> Result<(), EtcdError> {
    let old = own(member, id).await?;
    if !old.is_empty() {
        add(member, id, renewals, holder).await?;
    }
    for role in old {
        if member.delete_role(&role).await.is_err() {
            return delete(member, id).await;
        }
    }
    Ok(())
}

pub(super) async fn delete(member: &Client, id: LeaseId) -> Result<(), EtcdError> {
    for role in own(member, id).await? {
        member.delete_role(&role).await?;
    }
    Ok(())
}

fn is_of(role: &str, id: LeaseId) -> bool {
    role.starts_with(&format!("{PREFIX}{:x}/", id.0))
}
