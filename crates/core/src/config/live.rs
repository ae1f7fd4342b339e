//! The configuration that a running cluster's nodes follow, and which of it can change in place.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::file::Kind;
use super::{ClusterConfig, DEFAULT_BIND_PORT, differences, settings};
use crate::kube::HostPort;
use crate::{Problem, problem};

/// Prefixes of the fields that a rollout can change.
const CHANGEABLE: [&str; 14] = [
    "ClusterConfiguration.apiServer.",
    "ClusterConfiguration.certificateValidityPeriod",
    "ClusterConfiguration.controllerManager.",
    "ClusterConfiguration.dns.",
    "ClusterConfiguration.etcd.external.",
    "ClusterConfiguration.etcd.local.extraArgs.",
    "ClusterConfiguration.etcd.local.extraEnvs.",
    "ClusterConfiguration.etcd.local.imageRepository",
    "ClusterConfiguration.etcd.local.peerCertSANs",
    "ClusterConfiguration.etcd.local.serverCertSANs",
    "ClusterConfiguration.imageRepository",
    "ClusterConfiguration.proxy.",
    "ClusterConfiguration.scheduler.",
    "KubeletConfiguration.",
];
/// Suffixes of the exceptions: a change would pass the health checks and still break the cluster,
/// or could not be rolled back.
const FIXED: [&str; 12] = [
    ".extraArgs.cluster-cidr",
    ".extraArgs.cluster-signing-cert-file",
    ".extraArgs.data-dir",
    ".extraArgs.etcd-prefix",
    ".extraArgs.force-new-cluster",
    ".extraArgs.initial-advertise-peer-urls",
    ".extraArgs.name",
    ".extraArgs.service-cluster-ip-range",
    ".extraArgs.wal-dir",
    "KubeletConfiguration.cgroupDriver",
    "KubeletConfiguration.clusterDomain",
    "KubeletConfiguration.staticPodPath",
];

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LiveConfig {
    /// As v1beta4, with every default filled in.
    pub cluster: Value,
    pub kubelet: Value,
}

/// People put credentials into arguments and variables.
impl fmt::Debug for LiveConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LiveConfig({})", self.digest())
    }
}

impl LiveConfig {
    pub fn read(&self) -> Result<ClusterConfig, Problem> {
        Ok(ClusterConfig::from_stored(&self.cluster.to_string(), DEFAULT_BIND_PORT)?.0)
    }

    pub fn digest(&self) -> String {
        hex::encode(&Sha256::digest(format!("{}{}", self.cluster, self.kubelet))[..16])
    }

    pub fn endpoint(&self) -> Option<HostPort> {
        self.cluster["controlPlaneEndpoint"].as_str()?.parse().ok()
    }

    /// From each field that differs to a line that says how.
    pub fn changes_to(&self, wanted: &Self) -> BTreeMap<String, String> {
        let flat = |config: &Self| {
            let [cluster, kubelet] = [Kind::Cluster, Kind::Kubelet].map(Kind::name);
            settings::flatten(&json!({cluster: config.cluster, kubelet: config.kubelet}))
        };
        differences(&flat(self), &flat(wanted))
    }

    /// As the lines of a diff, and only what such a node follows.
    pub fn diff_to(&self, wanted: &Self, is_control_plane: bool) -> Vec<String> {
        let [was, now] = [self, wanted].map(|it| json!({Kind::Cluster.name(): is_control_plane.then_some(&it.cluster), Kind::Kubelet.name(): it.kubelet}));
        settings::diff(&was, &now)
    }

    /// The processes that restart for the change.
    pub fn restarts_for(&self, wanted: &Self, is_control_plane: bool) -> Vec<&'static str> {
        const READERS: [(&str, &[&str]); 5] = [
            ("etcd", &["etcd.local.extra", "etcd.local.image", "imageRepository"]),
            (
                "kube-apiserver",
                &[
                    "etcd.local.extra",
                    "etcd.local.image",
                    "etcd.external.",
                    "apiServer.extra",
                    "imageRepository",
                ],
            ),
            ("kube-controller-manager", &["controllerManager.", "imageRepository"]),
            ("kube-scheduler", &["scheduler.", "imageRepository"]),
            ("kubelet", &["KubeletConfiguration."]),
        ];
        let changes = self.changes_to(wanted);
        let fields =
            changes.keys().map(|it| it.strip_prefix("ClusterConfiguration.").unwrap_or(it));
        let is_changed = |start: &&str| fields.clone().any(|field| field.starts_with(start));
        let readers = READERS.into_iter().filter(|(_, starts)| starts.iter().any(is_changed));
        readers
            .map(|(name, _)| name)
            .filter(|name| is_control_plane || *name == "kubelet")
            .collect()
    }

    pub fn check_changes_to(&self, wanted: &Self) -> Result<(), Problem> {
        let mut fixed = self.changes_to(wanted);
        fixed.retain(|field, _| {
            !CHANGEABLE.iter().any(|start| field.starts_with(start))
                || FIXED.iter().any(|end| field.ends_with(end))
        });
        if fixed.is_empty() {
            return Ok(());
        }
        Err(problem!(Unsupported, "the file changes what apply cannot change in a running cluster")
            .details(fixed.into_values())
            .next("leave those fields out, or give them the cluster's values"))
    }
}
