//! What a host runs with while the cluster's stored configuration is still the one before.

use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Secret;
use crate::config::Arg;
use crate::config::LiveConfig;
use crate::facts::StaticPod;
use crate::kube::Checksum;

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
    /// Until then, too: those that were not there.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub created: BTreeSet<PathBuf>,
    #[serde(default, skip_serializing_if = "Placed::is_empty")]
    pub placed: Placed,
}

/// What the cluster file has given this host alone. Unlike the configuration, it never goes out of date.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Placed {
    /// Each with its [`SavedFile::stamp`].
    pub files: BTreeMap<PathBuf, Checksum>,
    pub kubelet_args: Vec<Arg>,
}

impl Placed {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedFile {
    pub mode: u32,
    pub contents: Secret,
}

impl SavedFile {
    /// Of its mode and its contents.
    pub fn stamp(&self) -> Checksum {
        Checksum::of(format!("{:o}\n{}", self.mode, self.contents.expose()))
    }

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
        !self.before.is_empty() || !self.created.is_empty()
    }

    /// The configuration that a host's files follow.
    pub fn in_force<'a>(own: Option<&'a Self>, stored: &'a LiveConfig) -> &'a LiveConfig {
        own.filter(|own| own.based_on == stored.digest()).map_or(stored, |own| &own.applied)
    }
}
