//! An upgrade of this host's control plane that is not yet verified. It holds all that is needed
//! to finish or to roll back, since the upgrade may have broken the API.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::SavedFile;
use crate::config::KeyAlgorithm;
use crate::kube::{Component, KubernetesVersion};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    /// Tells a host that was reset and joined again apart, as in the record.
    pub kubelet_keys_created: Option<Timestamp>,
    pub version: KubernetesVersion,
    pub renewal: Option<Renewal>,
    /// By the manifest's path.
    pub swaps: BTreeMap<PathBuf, Swap>,
}

/// How each component's certificates are renewed, just before it restarts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Renewal {
    pub certificates_dir: PathBuf,
    pub algorithm: KeyAlgorithm,
    pub validity_seconds: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Swap {
    pub before: SavedFile,
    pub after: SavedFile,
    /// The UID of the pod that ran before. The kubelet derives it from the manifest.
    pub old_pod: Option<String>,
}

impl Attempt {
    pub fn swap(&self, component: Component) -> Option<&Swap> {
        self.swaps.get(&component.manifest_path())
    }
}
