//! Calls to one member, by either route. Each is made once, under a deadline.

use std::path::Path;
use std::time::Duration;

use kubetide_core::etcd::Alarm;
use kubetide_core::etcd::AlarmKind;
use kubetide_core::etcd::split_brain::RecoveryRecord;
use kubetide_core::etcd::{ClusterId, EtcdUrl, Identity, Member, MemberId};
use kubetide_core::health::MemberStats;
use kubetide_core::kube::KubernetesVersion;

use super::direct::Direct;
use super::etcdctl::Etcdctl;
use super::{EtcdError, LeaseId};

#[derive(Clone)]
pub enum Client {
    Direct(Direct),
    Etcdctl(Etcdctl),
}

impl Client {
    /// For a member that listens only on this Unix socket.
    pub fn on_socket(path: &Path) -> Result<Self, EtcdError> {
        Direct::on_socket(path).map(Self::Direct)
    }

    /// Drops all history. What is left is what the cluster has now.
    pub async fn compact_all(&self) -> Result<(), EtcdError> {
        match self.compact(self.status().await?.revision).await {
            Err(error) if error.reason().contains("has been compacted") => Ok(()),
            other => other,
        }
    }

    pub async fn disarm_all(&self, kind: AlarmKind) -> Result<(), EtcdError> {
        let raised = self.status().await?.errors;
        for alarm in
            raised.iter().filter_map(|line| Alarm::parse(line)).filter(|it| it.kind == kind)
        {
            self.disarm(alarm).await?;
        }
        Ok(())
    }

    /// A linearizable read. A value that is not a record counts as none.
    pub async fn recovery_record(&self) -> Result<Option<RecoveryRecord>, EtcdError> {
        let entry = self.get(RecoveryRecord::KEY).await?;
        Ok(entry.and_then(|entry| serde_json::from_slice(&entry.value).ok()))
    }
}

pub struct EndpointStatus {
    pub identity: Identity,
    pub leader: Option<MemberId>,
    pub version: Option<KubernetesVersion>,
    pub database_bytes: u64,
    pub used_bytes: u64,
    pub revision: i64,
    /// How far its log is known to be committed.
    pub committed_index: u64,
    /// Its alarms, and an error if it has no leader.
    pub errors: Vec<String>,
}

pub struct Entry {
    pub value: Vec<u8>,
    pub lease: LeaseId,
}

macro_rules! by_either_route {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)+) => {
        impl Client {$(
            $(#[$doc])*
            pub async fn $name(&self, $($argument: $type),*) -> Result<$result, EtcdError> {
                match self {
                    Self::Direct(client) => client.$name($($argument),*).await,
                    Self::Etcdctl(client) => client.$name($($argument),*).await,
                }
            }
        )+}
    };
}

by_either_route! {
    fn status() -> EndpointStatus;
    /// With `linearizable`, it answers only if a quorum does.
    fn members(linearizable: bool) -> (ClusterId, Vec<Member>);
    fn add_learner(peer_url: &EtcdUrl) -> ();
    fn update(id: MemberId, peer_url: &EtcdUrl) -> ();
    fn promote(id: MemberId) -> ();
    fn remove(id: MemberId) -> ();
    /// Only the leader accepts this.
    fn move_leader(to: MemberId) -> ();
    /// A linearizable read.
    fn get(key: &str) -> Option<Entry>;
    /// Writes a leased key unless it exists.
    fn create(key: &str, value: &str, lease: LeaseId) -> ();
    fn put(key: &str, value: &str) -> ();
    fn delete(key: &str) -> ();
    fn grant(lifetime: Duration) -> LeaseId;
    fn renew(lease: LeaseId) -> ();
    fn revoke(lease: LeaseId) -> ();
    /// A linearizable read.
    fn roles() -> Vec<String>;
    fn add_role(name: &str) -> ();
    fn delete_role(name: &str) -> ();
    /// Returns once the old revisions are gone from the database.
    fn compact(revision: i64) -> ();
    fn defragment() -> ();
    /// Through a pod, it disarms every alarm.
    fn disarm(alarm: Alarm) -> ();
    /// Through a pod, it is saved in that pod's data directory instead.
    fn snapshot(path: &Path) -> ();
}

impl From<EndpointStatus> for MemberStats {
    fn from(
        EndpointStatus { database_bytes, used_bytes, version, mut errors, .. }: EndpointStatus,
    ) -> Self {
        errors.retain(|error| error.contains("alarm:"));
        Self { database_bytes, used_bytes, quota_bytes: None, alarms: errors, version }
    }
}
