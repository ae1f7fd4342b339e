//! The cluster's lock for membership changes and restarts: a leased key, so that it needs no API
//! server and dies with its holder.

use std::time::Duration;

use futures::TryFutureExt;
use futures::future::{join_all, select_ok};
use kubetide_core::etcd::{EtcdUrl, LockHolder, LockState};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::{Client, Etcd, EtcdError, RoleWatch, role_lock};
use crate::crypto;

const KEY: &str = "/kubetide/membership-lock";
/// Not leased: it has to outlive a join that is killed.
pub const JOINING_KEY: &str = "/kubetide/joining";
/// How long a killed holder keeps the others waiting.
pub(super) const LIFETIME: Duration = Duration::from_secs(10);
const RENEWAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseId(pub u64);

pub struct MembershipLock {
    claim: Claim,
    members: Vec<Client>,
    renewer: JoinHandle<()>,
}

#[derive(Clone, Copy)]
enum Claim {
    Key(LeaseId),
    /// While etcd takes no writes. The ID is only the holder's own.
    Role(LeaseId),
}

impl MembershipLock {
    /// Takes the lock, or returns its holder. One `watch` serves all the attempts of one wait.
    pub async fn try_take(
        etcd: &Etcd,
        holder: &LockHolder,
        watch: &mut RoleWatch,
    ) -> Result<Result<Self, LockHolder>, EtcdError> {
        let (voter, members) = etcd.confirmed_members(LIFETIME).await?;
        if let Some(other) = other_holder(&voter, None, watch).await? {
            return Ok(Err(other));
        }
        let claim = match voter.grant(LIFETIME).await {
            Ok(lease) => {
                voter.create(KEY, &serde_json::json!(holder).to_string(), lease).await?;
                Claim::Key(lease)
            }
            Err(error) if error.is_no_space() => {
                let id = LeaseId(u64::from_ne_bytes(crypto::random()));
                role_lock::add(&voter, id, 0, holder).await?;
                Claim::Role(id)
            }
            Err(error) => return Err(error),
        };
        // An alarm may come or go between two contenders, so each checks for both kinds of lock.
        if let Some(other) = other_holder(&voter, Some(claim), watch).await? {
            claim.release(&voter).await?;
            // Random back-off, so that two contenders do not collide again.
            sleep(Duration::from_millis(crypto::random::<1>()[0].into())).await;
            return Ok(Err(other));
        }
        // Through every member, since the holder is about to add, remove or restart one of them.
        let urls =
            members.iter().filter(|member| !member.learner).flat_map(|member| &member.client_urls);
        let members = urls.map(|url| etcd.client(url)).collect::<Result<Vec<_>, _>>()?;
        let renewer = tokio::spawn(keep_alive(members.clone(), claim, holder.clone()));
        Ok(Ok(Self { claim, members, renewer }))
    }

    pub fn lease(&self) -> LeaseId {
        self.claim.id()
    }

    /// If no member gets the release, the lock expires by itself.
    pub async fn release(self) {
        self.renewer.abort();
        let releases = self.members.iter().map(|member| Box::pin(self.claim.release(member)));
        let _ = timeout(RENEWAL, select_ok(releases)).await;
    }
}

impl Claim {
    fn id(self) -> LeaseId {
        let (Self::Key(id) | Self::Role(id)) = self;
        id
    }

    async fn release(self, member: &Client) -> Result<(), EtcdError> {
        match self {
            Self::Key(lease) => member.revoke(lease).await,
            Self::Role(id) => role_lock::delete(member, id).await,
        }
    }
}

impl Drop for MembershipLock {
    fn drop(&mut self) {
        self.renewer.abort();
    }
}

/// A failed renewal needs no handling: the holder reads the key again before it acts.
async fn keep_alive(members: Vec<Client>, claim: Claim, holder: LockHolder) {
    for count in 1.. {
        let renewal = async {
            match claim {
                Claim::Key(lease) => drop(join_all(members.iter().map(|it| it.renew(lease))).await),
                Claim::Role(id) => {
                    let answering =
                        members.iter().map(|it| Box::pin(it.roles().map_ok(move |_| it)));
                    if let Ok((member, _)) = select_ok(answering).await {
                        let _ = role_lock::renew(member, id, count, &holder).await;
                    }
                }
            }
        };
        let _ = tokio::join!(timeout(RENEWAL, renewal), sleep(RENEWAL));
    }
}

async fn other_holder(
    member: &Client,
    ours: Option<Claim>,
    watch: &mut RoleWatch,
) -> Result<Option<LockHolder>, EtcdError> {
    let id = ours.map(Claim::id);
    match state(member, id).await? {
        LockState::Taken(other) => Ok(Some(other)),
        LockState::Free if ours.is_some() => {
            Err(EtcdError::Changing("the lock was lost as soon as it was taken"))
        }
        // With etcd auth on, only root may list roles, and only root could have added one.
        _ => watch.other(member, id).await.or_else(|error| match ours {
            Some(Claim::Role(_)) => Err(error),
            _ => Ok(None),
        }),
    }
}

pub(super) async fn joining(member: &Client) -> Result<Option<EtcdUrl>, EtcdError> {
    let entry = member.get(JOINING_KEY).await?;
    Ok(entry.map(|entry| EtcdUrl(String::from_utf8_lossy(&entry.value).into_owned())))
}

pub(super) async fn state(member: &Client, ours: Option<LeaseId>) -> Result<LockState, EtcdError> {
    Ok(match (member.get(KEY).await?, ours) {
        (Some(entry), _) if Some(entry.lease) == ours => LockState::Ours,
        (Some(entry), _) => LockState::Taken(read_holder(&entry.value)),
        (None, Some(id)) if role_lock::own(member, id).await.is_ok_and(|it| !it.is_empty()) => {
            LockState::Ours
        }
        (None, _) => LockState::Free,
    })
}

pub(super) fn read_holder(json: &[u8]) -> LockHolder {
    serde_json::from_slice(json).unwrap_or_else(|_| LockHolder {
        host: "an unknown host".into(),
        doing: "a membership change".into(),
    })
}
