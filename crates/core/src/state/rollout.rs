//! What a host runs with while the cluster's stored configuration is still the one before.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Secret;
use crate::config::LiveConfig;
use crate::facts::StaticPod;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    /// Tells a host that was reset and joined again apart, as in the record.
    pub kubelet_keys_created: Option<Timestamp>,
    /// The digest of the stored configuration. Once that has changed, `applied` is out of date.
    pub based_on: String,
    pub applied: LiveConfig,
    /// Until a change is verified: the files as they were before it.
    pub before: BTreeMap<PathBuf, SavedFile>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedFile {
    pub mode: u32,
    pub contents: Secret,
}

impl SavedFile {
    /// `None` unless it is a pod's manifest.
    pub fn pod(&self) -> Option<StaticPod> {
        StaticPod::parse(self.contents.expose()).ok()
    }

    #[must_use]
    pub fn with_text(&self, text: String) -> Self {
        Self { mode: self.mode, contents: Secret::new(text) }
    }
}

impl Rollout {
    pub fn is_unverified(&self) -> bool {
        !self.before.is_empty()
    }

    /// The configuration that a host's files follow.
    pub fn in_force<'a>(own: Option<&'a Self>, stored: &'a LiveConfig) -> &'a LiveConfig {
        own.filter(|own| own.based_on == stored.digest()).map_or(stored, |own| &own.applied)
    }
}
