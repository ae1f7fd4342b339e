//! The membership lock: a leased key, so that it needs no API server and dies with its holder.

use std::time::Duration;

use futures::future::join_all;
use kubetide_core::etcd::{EtcdUrl, LockHolder, LockState};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::{Client, Etcd, EtcdError};

const KEY: &str = "/kubetide/membership-lock";
/// Not leased: it has to outlive a join that is killed.
pub const JOINING_KEY: &str = "/kubetide/joining";
/// How long a killed holder keeps the others waiting.
const LIFETIME: Duration = Duration::from_secs(10);
const RENEWAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseId(pub u64);

pub struct MembershipLock {
    lease: LeaseId,
    members: Vec<Client>,
    renewer: JoinHandle<()>,
}

impl MembershipLock {
    /// Takes the lock, or says who has it.
    pub async fn try_take(
        etcd: &Etcd,
        holder: &LockHolder,
    ) -> Result<Result<Self, LockHolder>, EtcdError> {
        let (witness, members) = etcd.confirmed_members(LIFETIME).await?;
        if let LockState::Taken(other) = state(&witness, None).await? {
            return Ok(Err(other));
        }
        let lease = witness.grant(LIFETIME).await?;
        witness.create(KEY, &serde_json::json!(holder).to_string(), lease).await?;
        match state(&witness, Some(lease)).await? {
            LockState::Ours => {}
            LockState::Taken(other) => return Ok(Err(other)),
            LockState::Free => return Err(EtcdError::NoAnswer("the lock was lost at once".into())),
        }
        // Through every member, since the holder is about to add or remove one of them.
        let urls =
            members.iter().filter(|member| !member.learner).flat_map(|member| &member.client_urls);
        let members = urls.map(|url| etcd.client(url)).collect::<Result<Vec<_>, _>>()?;
        let renewer = tokio::spawn(keep_alive(members.clone(), lease));
        Ok(Ok(Self { lease, members, renewer }))
    }

    pub fn lease(&self) -> LeaseId {
        self.lease
    }

    /// If no member hears of it, the lock lapses by itself.
    pub async fn release(self) {
        self.renewer.abort();
        let revocations = self.members.iter().map(|member| Box::pin(member.revoke(self.lease)));
        let _ = timeout(RENEWAL, futures::future::select_ok(revocations)).await;
    }
}

impl Drop for MembershipLock {
    fn drop(&mut self) {
        self.renewer.abort();
    }
}

/// A failed renewal needs no handling: the holder reads the key again before it acts.
async fn keep_alive(members: Vec<Client>, lease: LeaseId) {
    loop {
        let renewals = join_all(members.iter().map(|member| timeout(RENEWAL, member.renew(lease))));
        tokio::join!(renewals, sleep(RENEWAL));
    }
}

pub(super) async fn joining(member: &Client) -> Result<Option<EtcdUrl>, EtcdError> {
    Ok(member
        .get(JOINING_KEY)
        .await?
        .map(|entry| EtcdUrl(String::from_utf8_lossy(&entry.value).into_owned())))
}

pub(super) async fn state(member: &Client, ours: Option<LeaseId>) -> Result<LockState, EtcdError> {
    Ok(match member.get(KEY).await? {
        None => LockState::Free,
        Some(entry) if Some(entry.lease) == ours => LockState::Ours,
        Some(entry) => {
            LockState::Taken(serde_json::from_slice(&entry.value).unwrap_or_else(|_| LockHolder {
                host: "an unknown host".into(),
                doing: "a membership change".into(),
            }))
        }
    })
}
