//! What a reset keeps in the journal, since it destroys its own evidence.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::layout::Layout;
use super::{Intent, Membership, Stored};
use crate::facts::{Runtime, SandboxId};
use crate::kube::paths::DEFAULT_CNI_CONFIG_DIR;
use crate::network;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Evidence {
    /// The host as the reset found it.
    pub membership: Membership,
    pub record_applies: bool,
    pub layout: Layout,
    pub runtime_cni_dir: Option<PathBuf>,
    pub cni_plugin_dirs: Vec<PathBuf>,
    pub network: network::Evidence,
    pub etcd: Option<MemberOutcome>,
    /// Pods that were removed without their network plugin.
    pub abandoned_pods: BTreeSet<String>,
    /// Noted just before a runtime that may call the plugin only once is asked to stop them. One
    /// that a killed run has left may have failed, and no later call would tell.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub asked_sandboxes: BTreeSet<SandboxId>,
    /// Of the kubelet's pods. They name the cgroups whose processes are the cluster's.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub pod_uids: BTreeSet<String>,
}

/// What the reset does with this host's member.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum MemberOutcome {
    /// A quorum of survivors has confirmed that it is no longer a member.
    Left,
    /// No other voter exists, so its data is the cluster's last copy.
    Last,
    /// It stays in the member list, under this name.
    Abandoned(String),
}

impl Evidence {
    /// What an unfinished reset has saved.
    pub fn saved(stored: &Stored) -> Option<&Self> {
        match &stored.journal.as_ref()?.intent {
            Intent::Reset(evidence) => Some(evidence),
            Intent::Init(_) | Intent::Join => None,
        }
    }

    /// Where to look for CNI configs: the runtime's directory, and the one where installers write anyway.
    pub fn cni_config_dirs(stored: &Stored, runtime: Option<&Runtime>) -> BTreeSet<PathBuf> {
        let saved = Self::saved(stored).and_then(|saved| saved.runtime_cni_dir.clone());
        let told = runtime.and_then(|runtime| runtime.cni_config_dir.clone());
        told.into_iter().chain(saved).chain([DEFAULT_CNI_CONFIG_DIR.into()]).collect()
    }
}
