//! Lays the cluster file over what an existing cluster stores.

use serde_json::{Value, json};

use super::document::ApiVersion;
use super::file::Kind;
use super::{AgentConfig, ClusterFile, LiveConfig, agent, cluster, migrate, validate};
use crate::Problem;
use crate::codec::merge;
use crate::config::maintenance::Maintenance;

/// kubeadm stores a KubeletConfiguration without these where they are zero, which is their default.
const DROPPED_ZEROS: [&str; 3] = ["protectKernelDefaults", "readOnlyPort", "serverTLSBootstrap"];

impl ClusterFile {
    /// The stored configuration, with the file's settings merged over it.
    pub fn lay_over(&self, stored: &LiveConfig, port: u16) -> Result<LiveConfig, Problem> {
        let mut merged = self.file.document(Kind::Cluster);
        let patch = migrate::with_listed_args(&merged)?;
        (merged.value, merged.api_version) = (stored.cluster.clone(), ApiVersion::V1beta4);
        merge::lay_over(&mut merged.value, &patch);
        let root = merged.root();
        let version = root.get("kubernetesVersion").parse()?;
        let version =
            version.map_or_else(|| Ok::<_, Problem>(stored.read()?.kubernetes_version), Ok)?;
        let mut config = cluster::read(&root, version, port)?;
        let floating = self.fresh.agent.address().map(|address| (address, port));
        let floating = floating.map(|pair| std::net::SocketAddr::from(pair).into());
        config.control_plane_endpoint = config.control_plane_endpoint.or(floating);
        // A running cluster's invalid settings are no reason to reject a file that changes nothing.
        if config.to_document() != stored.cluster {
            validate::cluster(&config, &root).into_iter().next().map_or(Ok(()), Err)?;
        }

        let mut kubelet = stored.kubelet.clone();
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

    pub fn lay_over_maintenance(&self, stored: &Maintenance) -> Result<Maintenance, Problem> {
        stored.with_file(&self.file)
    }

    pub fn lay_over_agent(&self, stored: &AgentConfig) -> Result<AgentConfig, Problem> {
        let mut merged = self.file.document(Kind::Own);
        let patch = std::mem::replace(&mut merged.value, stored.to_document());
        merge::lay_over(&mut merged.value, &patch);
        agent::read(&merged.root())
    }

    /// One line for each field in which the file's KubeProxyConfiguration differs from the stored
    /// one.
    pub fn proxy_differences(&self, stored: &Value) -> Vec<String> {
        let (patch, mut merged) = (self.file.document(Kind::KubeProxy).value, stored.clone());
        if patch.is_null() || stored.is_null() {
            return Vec::new();
        }
        merge::lay_over(&mut merged, &patch);
        let flat = |it: &Value| super::settings::flatten(&json!({Kind::KubeProxy.name(): it}));
        super::differences(&flat(stored), &flat(&merged)).into_values().collect()
    }
}
