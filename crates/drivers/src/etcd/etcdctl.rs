//! Calls to one member by way of `etcdctl` in an etcd pod, for a machine that has no etcd keys.

use std::path::Path;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use kubetide_core::etcd::Alarm;
use kubetide_core::etcd::{ClusterId, EtcdPod, EtcdUrl, Identity, Member, MemberId};
use kubetide_core::kube::KUBE_SYSTEM;
use serde_json::Value;

use super::client::{EndpointStatus, Entry};
use super::{EtcdError, LeaseId};
use crate::api::Api;

#[derive(Clone)]
pub struct Etcdctl {
    pub(super) api: Api,
    pub(super) pod: Box<EtcdPod>,
    pub(super) url: EtcdUrl,
}

impl Etcdctl {
    pub async fn status(&self) -> Result<EndpointStatus, EtcdError> {
        self.ask("be reached", &["endpoint", "status"], |reply| {
            let status = &reply[0]["Status"];
            let id = |name| status["header"][name].as_u64();
            Some(EndpointStatus {
                identity: Identity {
                    member: MemberId(id("member_id")?),
                    cluster: ClusterId(id("cluster_id")?),
                },
                leader: status["leader"].as_u64().map(MemberId),
                version: status["version"].as_str().and_then(|text| text.parse().ok()),
                database_bytes: status["dbSize"].as_u64().unwrap_or(0),
                used_bytes: status["dbSizeInUse"].as_u64().unwrap_or(0),
                revision: status["header"]["revision"].as_i64().unwrap_or(0),
                committed_index: status["raftIndex"].as_u64().unwrap_or(0),
                errors: serde_json::from_value(status["errors"].clone()).unwrap_or_default(),
            })
        })
        .await
    }

    /// etcdctl's member list always needs a quorum.
    pub async fn members(
        &self,
        _linearizable: bool,
    ) -> Result<(ClusterId, Vec<Member>), EtcdError> {
        let urls = |urls: &Value| serde_json::from_value(urls.clone()).unwrap_or_default();
        let member = |member: &Value| {
            Some(Member {
                id: MemberId(member["ID"].as_u64()?),
                name: member["name"].as_str().unwrap_or_default().to_owned(),
                peer_urls: urls(&member["peerURLs"]),
                client_urls: urls(&member["clientURLs"]),
                learner: member["isLearner"] == true,
            })
        };
        self.ask("list its members", &["member", "list"], |reply| {
            let members = reply["members"].as_array()?.iter().map(member).collect::<Option<_>>()?;
            Some((ClusterId(reply["header"]["cluster_id"].as_u64()?), members))
        })
        .await
    }

    pub async fn add_learner(&self, peer_url: &EtcdUrl) -> Result<(), EtcdError> {
        let command = ["member", "add", "learner", "--learner", "--peer-urls", &peer_url.0];
        self.tell("add a learner", &command).await
    }

    pub async fn update(&self, id: MemberId, peer_url: &EtcdUrl) -> Result<(), EtcdError> {
        self.tell(
            "update the member",
            &["member", "update", &id.to_string(), &format!("--peer-urls={peer_url}")],
        )
        .await
    }

    pub async fn promote(&self, id: MemberId) -> Result<(), EtcdError> {
        self.tell("promote the learner", &["member", "promote", &id.to_string()]).await
    }

    pub async fn remove(&self, id: MemberId) -> Result<(), EtcdError> {
        self.tell("remove the member", &["member", "remove", &id.to_string()]).await
    }

    pub async fn move_leader(&self, to: MemberId) -> Result<(), EtcdError> {
        self.tell("hand over leadership", &["move-leader", &to.to_string()]).await
    }

    pub async fn get(&self, key: &str) -> Result<Option<Entry>, EtcdError> {
        self.ask("read a key", &["get", key], |reply| {
            let Some(entry) = reply["kvs"].get(0) else { return Some(None) };
            let value = STANDARD.decode(entry["value"].as_str().unwrap_or_default()).ok()?;
            Some(Some(Entry { value, lease: LeaseId(entry["lease"].as_u64().unwrap_or(0)) }))
        })
        .await
    }

    pub async fn create(&self, key: &str, value: &str, lease: LeaseId) -> Result<(), EtcdError> {
        // etcdctl reads Go's quoted strings, of which JSON's are a subset.
        let (key, value) = (Value::from(key), Value::from(value));
        let script =
            format!("create({key}) = \"0\"\n\nput --lease={:x} {key} {value}\n\n\n", lease.0);
        self.run(&self.api, "write a key", &["txn"], &script).await.map(drop)
    }

    pub async fn put(&self, key: &str, value: &str) -> Result<(), EtcdError> {
        self.tell("write a key", &["put", "--", key, value]).await
    }

    pub async fn delete(&self, key: &str) -> Result<(), EtcdError> {
        self.tell("delete a key", &["del", key]).await
    }

    pub async fn grant(&self, lifetime: Duration) -> Result<LeaseId, EtcdError> {
        let seconds = lifetime.as_secs().to_string();
        let read = |reply: &Value| reply["ID"].as_u64().map(LeaseId);
        self.ask("grant a lease", &["lease", "grant", &seconds], read).await
    }

    pub async fn renew(&self, lease: LeaseId) -> Result<(), EtcdError> {
        self.tell("renew a lease", &["lease", "keep-alive", "--once", &format!("{:x}", lease.0)])
            .await
    }

    pub async fn revoke(&self, lease: LeaseId) -> Result<(), EtcdError> {
        self.tell("revoke a lease", &["lease", "revoke", &format!("{:x}", lease.0)]).await
    }

    pub async fn roles(&self) -> Result<Vec<String>, EtcdError> {
        let read = |reply: &Value| {
            Some(serde_json::from_value(reply["roles"].clone()).unwrap_or_default())
        };
        self.ask("list its roles", &["role", "list"], read).await
    }

    pub async fn add_role(&self, name: &str) -> Result<(), EtcdError> {
        self.tell("add a role", &["role", "add", name]).await
    }

    pub async fn delete_role(&self, name: &str) -> Result<(), EtcdError> {
        self.tell("delete a role", &["role", "delete", name]).await
    }

    pub async fn snapshot(&self, _on_this_machine: &Path) -> Result<(), EtcdError> {
        let path = self.pod.data_dir.join(EtcdPod::SNAPSHOT);
        self.tell_patiently("save a snapshot", &["snapshot", "save", &path.to_string_lossy()]).await
    }

    pub async fn compact(&self, revision: i64) -> Result<(), EtcdError> {
        self.tell_patiently(
            "compact its history",
            &["compact", "--physical", &revision.to_string()],
        )
        .await
    }

    pub async fn defragment(&self) -> Result<(), EtcdError> {
        self.tell_patiently("defragment its database", &["defrag"]).await
    }

    pub async fn disarm(&self, _alarm: Alarm) -> Result<(), EtcdError> {
        self.tell("disarm an alarm", &["alarm", "disarm"]).await
    }

    async fn tell_patiently(
        &self,
        action: &'static str,
        command: &[&str],
    ) -> Result<(), EtcdError> {
        let limit = format!("--command-timeout={}s", super::REWRITE_LIMIT.as_secs());
        self.run(
            &self.api.clone().within(super::REWRITE_LIMIT),
            action,
            &[command, &[&limit]].concat(),
            "",
        )
        .await
        .map(drop)
    }

    async fn tell(&self, action: &'static str, command: &[&str]) -> Result<(), EtcdError> {
        self.run(&self.api, action, command, "").await.map(drop)
    }

    async fn ask<T>(
        &self,
        action: &'static str,
        command: &[&str],
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<T, EtcdError> {
        let text = self.run(&self.api, action, command, "").await?;
        let value = serde_json::from_str(&text).ok().as_ref().and_then(read);
        value.ok_or_else(|| EtcdError::call(&self.url, action, "etcdctl's answer cannot be read"))
    }

    async fn run(
        &self,
        api: &Api,
        action: &'static str,
        command: &[&str],
        input: &str,
    ) -> Result<String, EtcdError> {
        let EtcdPod { name, ca, client, .. } = self.pod.as_ref();
        let mut argv = vec![
            "etcdctl".to_owned(),
            "--write-out=json".to_owned(),
            format!("--endpoints={}", self.url),
            format!("--cacert={}", ca.display()),
            format!("--cert={}", client.certificate.display()),
            format!("--key={}", client.key.display()),
        ];
        argv.extend(command.iter().map(|word| (*word).to_owned()));
        let output = api.exec(KUBE_SYSTEM, name, &argv, input).await;
        output.map_err(|error| EtcdError::call(&self.url, action, error))
    }
}
