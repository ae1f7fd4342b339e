//! Lays the cluster file over what an existing cluster stores.

use serde_json::Value;

use super::applied::Applied;
use super::document::ApiVersion;
use super::file::Kind;
use super::{AgentConfig, ClusterFile, LiveConfig, agent, cluster, migrate, validate};
use super::{ClusterConfig, component};
use crate::Problem;
use crate::codec::merge;
use crate::config::maintenance::Maintenance;
use crate::kube::LOCAL_ENDPOINT;

/// kubeadm stores a KubeletConfiguration without these where they are zero, which is their default.
const DROPPED_ZEROS: [&str; 3] = ["protectKernelDefaults", "readOnlyPort", "serverTLSBootstrap"];

impl ClusterFile {
    /// The stored configuration, with the file's settings merged over it.
    pub fn lay_over(
        &self,
        stored: &LiveConfig,
        port: u16,
        applied: &Applied,
    ) -> Result<LiveConfig, Problem> {
        let now = &Applied::of(self);
        let mut merged = self.file.document(Kind::Cluster);
        let patch = migrate::with_listed_args(&merged)?;
        merged.value =
            applied.revert("cluster", now, &stored.cluster, &self.fresh.cluster.to_document());
        merged.api_version = ApiVersion::V1beta4;
        merge::lay_over(&mut merged.value, &patch);
        let root = merged.root();
        let version = root.get("kubernetesVersion").parse()?;
        let version =
            version.map_or_else(|| Ok::<_, Problem>(stored.read()?.kubernetes_version), Ok)?;
        let mut config = cluster::read(&root, version, port)?;
        let floating = self.fresh.agent.address().map(|address| (address, port));
        let floating = floating.map(|pair| std::net::SocketAddr::from(pair).into());
        // The local endpoint is the cluster's only for want of one that outside clients can use.
        let kept = config
            .control_plane_endpoint
            .take()
            .filter(|it| floating.is_none() || !it.is_local_endpoint());
        let local = self.fresh.agent.local_endpoint.then(|| LOCAL_ENDPOINT.into());
        config.control_plane_endpoint = kept.or(floating).or(local);
        self.lay_over_encryption(&mut config, stored)?;
        // A running cluster's invalid settings are no reason to reject a file that changes nothing.
        if config.to_document() != stored.cluster {
            validate::cluster(&config, &root).into_iter().next().map_or(Ok(()), Err)?;
        }

        let mut kubelet =
            applied.revert("kubelet", now, &stored.kubelet, &self.fresh.kubelet.document);
        if let Value::Object(mut patch) = self.file.document(Kind::Kubelet).value {
            let is_dropped = |key: &str, value: &Value| {
                DROPPED_ZEROS.contains(&key)
                    && kubelet[key].is_null()
                    && (*value == 0 || *value == false)
            };
            patch.retain(|key, value| key != "rotateCertificates" && !is_dropped(key, value));
            merge::lay_over(&mut kubelet, &patch.into());
        }
        Ok(LiveConfig { cluster: config.to_document(), kubelet })
    }

    /// Without the key, no Secret could be read, so leaving the field out does not turn it off.
    fn lay_over_encryption(
        &self,
        config: &mut ClusterConfig,
        stored: &LiveConfig,
    ) -> Result<(), Problem> {
        let own = self.file.document(Kind::Own);
        let (field, is_on) =
            (own.root().get("encryptSecrets"), stored.read()?.own_encryption().is_some());
        field.ensure(
            !is_on || field.value != false,
            "cannot be turned off, since the Secrets are encrypted",
        )?;
        if is_on || field.is_true() {
            config.encrypt_secrets().map_err(|it| field.locate(it))
        } else {
            Ok(())
        }
    }

    pub fn lay_over_maintenance(
        &self,
        stored: &Maintenance,
        applied: &Applied,
    ) -> Result<Maintenance, Problem> {
        stored.with_file_but(&self.file, |field| applied.has_own(field))
    }

    pub fn lay_over_agent(
        &self,
        stored: &AgentConfig,
        applied: &Applied,
    ) -> Result<AgentConfig, Problem> {
        let mut merged = self.file.document(Kind::Own);
        let base = applied.revert("own", &Applied::of(self), &stored.to_document(), &Value::Null);
        let patch = std::mem::replace(&mut merged.value, base);
        merge::lay_over(&mut merged.value, &patch);
        agent::read(&merged.root())
    }

    /// `stored` is null where the cluster has never had kube-proxy.
    pub fn lay_over_proxy(
        &self,
        stored: &Value,
        cluster: &ClusterConfig,
        applied: &Applied,
    ) -> Result<Value, Problem> {
        let own = self.file.document(Kind::KubeProxy);
        if stored.is_null() {
            return Ok(component::proxy(
                &own.root(),
                cluster,
                self.fresh.api.ip(),
                &mut Vec::new(),
            )?
            .document);
        }
        let mut merged =
            applied.revert("proxy", &Applied::of(self), stored, &self.fresh.proxy.document);
        if !own.value.is_null() {
            merge::lay_over(&mut merged, &own.value);
        }
        Ok(merged)
    }
}
