//! Calls to one member over gRPC.

use std::path::Path;
use std::time::Duration;

use aws_lc_rs::digest;
use kubetide_core::etcd::Alarm;
use kubetide_core::etcd::AlarmKind;
use kubetide_core::etcd::{ClusterId, EtcdUrl, Identity, Member, MemberId};
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use tonic::{Response, Status};

use self::proto::auth_client::AuthClient;
use self::proto::cluster_client::ClusterClient;
use self::proto::kv_client::KvClient;
use self::proto::lease_client::LeaseClient;
use self::proto::maintenance_client::MaintenanceClient;
use self::proto::transaction::{Compare, Operation, Put};
use super::client::{EndpointStatus, Entry};
use super::{EtcdError, LeaseId};
use crate::{files, grpc, root_cause};

mod proto {
    tonic::include_proto!("etcdserverpb");
}

/// Longer than an election, which stalls every request for a second or two.
pub(super) const CALL: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Direct {
    url: EtcdUrl,
    channel: Channel,
    limit: Duration,
}

impl Direct {
    pub(super) fn new(
        url: &EtcdUrl,
        tls: &ClientTlsConfig,
        limit: Duration,
    ) -> Result<Self, EtcdError> {
        // The TLS stack wants an IPv6 address without the brackets that its URL has.
        let tls = url
            .address()
            .map_or(tls.clone(), |address| tls.clone().domain_name(address.to_string()));
        Self::at(url, Endpoint::from_shared(url.0.clone()).and_then(|it| it.tls_config(tls)), limit)
    }

    /// Without TLS: the permissions of the socket's directory control access.
    pub(super) fn on_socket(path: &Path) -> Result<Self, EtcdError> {
        let url = EtcdUrl(format!("unix://{}", path.display()));
        Self::at(&url, Endpoint::from_shared(url.0.clone()), CALL)
    }

    fn at(
        url: &EtcdUrl,
        endpoint: Result<Endpoint, tonic::transport::Error>,
        limit: Duration,
    ) -> Result<Self, EtcdError> {
        let endpoint =
            endpoint.map_err(|error| EtcdError::call(url, "be addressed", root_cause(&error)))?;
        let channel = endpoint.connect_timeout(limit).connect_lazy();
        Ok(Self { url: url.clone(), channel, limit })
    }

    pub async fn status(&self) -> Result<EndpointStatus, EtcdError> {
        let reply = self.call("be reached", self.maintenance().status(proto::Empty {})).await?;
        let header = reply.header.unwrap_or_default();
        Ok(EndpointStatus {
            identity: Identity {
                member: MemberId(header.member_id),
                cluster: ClusterId(header.cluster_id),
            },
            leader: Some(MemberId(reply.leader)).filter(|leader| leader.0 != 0),
            version: reply.version.parse().ok(),
            database_bytes: reply.database_bytes,
            used_bytes: reply.used_bytes,
            revision: header.revision,
            committed_index: reply.committed_index,
            errors: reply.errors,
        })
    }

    pub async fn members(&self, linearizable: bool) -> Result<(ClusterId, Vec<Member>), EtcdError> {
        let request = proto::ListRequest { linearizable };
        let reply = self.call("list its members", self.cluster().member_list(request)).await?;
        let urls = |urls: Vec<String>| urls.into_iter().map(EtcdUrl).collect();
        let members = reply.members.into_iter().map(|member| Member {
            id: MemberId(member.id),
            name: member.name,
            peer_urls: urls(member.peer_urls),
            client_urls: urls(member.client_urls),
            learner: member.learner,
        });
        Ok((ClusterId(reply.header.unwrap_or_default().cluster_id), members.collect()))
    }

    pub async fn add_learner(&self, peer_url: &EtcdUrl) -> Result<(), EtcdError> {
        let request = proto::AddRequest { peer_urls: vec![peer_url.0.clone()], learner: true };
        self.call("add a learner", self.cluster().member_add(request)).await.map(drop)
    }

    pub async fn update(&self, id: MemberId, peer_url: &EtcdUrl) -> Result<(), EtcdError> {
        let request = proto::UpdateRequest { id: id.0, peer_urls: vec![peer_url.0.clone()] };
        self.call("update the member", self.cluster().member_update(request)).await.map(drop)
    }

    pub async fn promote(&self, id: MemberId) -> Result<(), EtcdError> {
        let request = proto::ById { id: id.0 };
        self.call("promote the learner", self.cluster().member_promote(request)).await.map(drop)
    }

    pub async fn remove(&self, id: MemberId) -> Result<(), EtcdError> {
        let request = proto::ById { id: id.0 };
        self.call("remove the member", self.cluster().member_remove(request)).await.map(drop)
    }

    pub async fn move_leader(&self, to: MemberId) -> Result<(), EtcdError> {
        let request = proto::ById { id: to.0 };
        self.call("hand over leadership", self.maintenance().move_leader(request)).await.map(drop)
    }

    pub async fn get(&self, key: &str) -> Result<Option<Entry>, EtcdError> {
        let mut kv = KvClient::new(self.channel.clone());
        let reply = self.call("read a key", kv.range(proto::Key { key: key.into() })).await?;
        let first = reply.entries.into_iter().next();
        Ok(first.map(|entry| Entry { value: entry.value, lease: LeaseId(entry.lease) }))
    }

    pub async fn create(&self, key: &str, value: &str, lease: LeaseId) -> Result<(), EtcdError> {
        const CREATE_REVISION: i32 = 1;
        let is_absent =
            Compare { target: CREATE_REVISION, key: key.into(), create_revision: Some(0) };
        let put = Some(Put { key: key.into(), value: value.into(), lease: lease.0 });
        self.transact(vec![is_absent], Operation { put, delete: None }).await
    }

    pub async fn put(&self, key: &str, value: &str) -> Result<(), EtcdError> {
        let put = Some(Put { key: key.into(), value: value.into(), lease: 0 });
        self.transact(Vec::new(), Operation { put, delete: None }).await
    }

    pub async fn delete(&self, key: &str) -> Result<(), EtcdError> {
        let delete = Some(proto::Key { key: key.into() });
        self.transact(Vec::new(), Operation { put: None, delete }).await
    }

    pub async fn grant(&self, lifetime: Duration) -> Result<LeaseId, EtcdError> {
        let request =
            proto::GrantRequest { seconds: lifetime.as_secs().try_into().unwrap_or(i64::MAX) };
        Ok(LeaseId(self.call("grant a lease", self.lease().lease_grant(request)).await?.id))
    }

    pub async fn renew(&self, lease: LeaseId) -> Result<(), EtcdError> {
        let renewal = async {
            let request = futures::stream::iter([proto::ById { id: lease.0 }]);
            let mut replies = self.lease().lease_keep_alive(request).await?.into_inner();
            replies.message().await.map(Response::new)
        };
        self.call("renew a lease", renewal).await.map(drop)
    }

    pub async fn revoke(&self, lease: LeaseId) -> Result<(), EtcdError> {
        let request = proto::ById { id: lease.0 };
        self.call("revoke a lease", self.lease().lease_revoke(request)).await.map(drop)
    }

    pub async fn roles(&self) -> Result<Vec<String>, EtcdError> {
        Ok(self.call("list its roles", self.auth().role_list(proto::Empty {})).await?.roles)
    }

    pub async fn add_role(&self, name: &str) -> Result<(), EtcdError> {
        let request = proto::Role { name: name.into() };
        self.call("add a role", self.auth().role_add(request)).await.map(drop)
    }

    pub async fn delete_role(&self, name: &str) -> Result<(), EtcdError> {
        let role = proto::Role { name: name.into() };
        self.call("delete a role", self.auth().role_delete(role)).await.map(drop)
    }

    pub async fn compact(&self, revision: i64) -> Result<(), EtcdError> {
        let (mut kv, request) = (
            KvClient::new(self.channel.clone()),
            proto::CompactRequest { revision, physical: true },
        );
        self.patient().call("compact its history", kv.compact(request)).await.map(drop)
    }

    pub async fn defragment(&self) -> Result<(), EtcdError> {
        self.patient()
            .call("defragment its database", self.maintenance().defragment(proto::Empty {}))
            .await
            .map(drop)
    }

    pub async fn disarm(&self, Alarm { member, kind }: Alarm) -> Result<(), EtcdError> {
        const DEACTIVATE: i32 = 2;
        let kind = match kind {
            AlarmKind::NoSpace => 1,
            AlarmKind::Corrupt => 2,
        };
        let request = proto::AlarmRequest { action: DEACTIVATE, member: member.0, kind };
        self.call("disarm an alarm", self.maintenance().alarm(request)).await.map(drop)
    }

    fn patient(&self) -> Self {
        Self { url: self.url.clone(), channel: self.channel.clone(), limit: super::REWRITE_LIMIT }
    }

    /// Saves the member's database followed by its SHA-256, as `etcdctl snapshot save` does, and
    /// verifies the hash before it replaces an earlier snapshot.
    pub async fn snapshot(&self, path: &Path) -> Result<(), EtcdError> {
        const ACTION: &str = "send a snapshot";
        let mut parts = self.call(ACTION, self.maintenance().snapshot(proto::Empty {})).await?;
        files::create_dir(files::parent(path), 0o700)?;
        let mut draft = files::Draft::new(path)?;
        let (mut hash, mut last) = (digest::Context::new(&digest::SHA256), Vec::new());
        while let Some(part) =
            self.call(ACTION, async { parts.message().await.map(Response::new) }).await?
        {
            draft.append(&part.data)?;
            hash.update(&std::mem::replace(&mut last, part.data));
        }
        if hash.finish().as_ref() != last {
            return Err(EtcdError::call(&self.url, ACTION, "its checksum does not match"));
        }
        Ok(draft.commit(0o600)?)
    }

    async fn transact(&self, compare: Vec<Compare>, operation: Operation) -> Result<(), EtcdError> {
        let mut kv = KvClient::new(self.channel.clone());
        let request = proto::Transaction { compare, success: vec![operation] };
        self.call("write a key", kv.txn(request)).await.map(drop)
    }

    fn auth(&self) -> AuthClient<Channel> {
        AuthClient::new(self.channel.clone())
    }

    fn cluster(&self) -> ClusterClient<Channel> {
        ClusterClient::new(self.channel.clone())
    }

    fn lease(&self) -> LeaseClient<Channel> {
        LeaseClient::new(self.channel.clone())
    }

    fn maintenance(&self) -> MaintenanceClient<Channel> {
        MaintenanceClient::new(self.channel.clone())
    }

    async fn call<T>(
        &self,
        action: &'static str,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, EtcdError> {
        let reply = grpc::within(self.limit, call).await;
        reply.map_err(|status| EtcdError::call(&self.url, action, grpc::reason(&status)))
    }
}
