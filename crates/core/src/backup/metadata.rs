//! What `backup list` and pruning know of an archive.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Completeness, Etcd, Index};
use crate::etcd::ClusterId;
use crate::kube::{CaPin, KubernetesVersion, NodeName};
use crate::state::prepared::Stamp;

/// It is stored beside an archive whose index a host cannot read, or could only by a download.
/// It is written once that archive has been read back, and holds no secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    pub created: Timestamp,
    pub node: NodeName,
    pub ca: CaPin,
    pub kubernetes_version: KubernetesVersion,
    /// Unset without a snapshot, like the revision.
    pub etcd_cluster: Option<ClusterId>,
    pub revision: Option<u64>,
    pub has_external_etcd: bool,
    pub files: usize,
    pub completeness: Completeness,
    /// Of the archive as it is stored. Unset if this was derived from its index.
    pub stored: Option<Stamp>,
}

impl Metadata {
    pub const ENDING: &str = ".json";

    pub fn of(index: &Index) -> Self {
        Self {
            created: index.created,
            node: index.node.clone(),
            ca: index.ca.clone(),
            kubernetes_version: index.kubernetes_version.clone(),
            etcd_cluster: index.snapshot.as_ref().map(|it| it.cluster),
            revision: index.snapshot.as_ref().map(|it| it.revision),
            has_external_etcd: matches!(index.etcd, Etcd::External { .. }),
            files: index.files().count(),
            completeness: Completeness::of(index),
            stored: None,
        }
    }
}
