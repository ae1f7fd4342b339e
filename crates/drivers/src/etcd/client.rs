//! Calls to one member, by either route. Each is made once, under a deadline.

use std::path::Path;
use std::time::Duration;

use kubetide_core::etcd::split_brain::RecoveryRecord;
use kubetide_core::etcd::{ClusterId, EtcdUrl, Identity, Member, MemberId};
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
    /// Through a pod, it is saved in that pod's data directory instead.
    fn snapshot(path: &Path) -> ();
}
