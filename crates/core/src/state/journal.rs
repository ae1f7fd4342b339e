//! The journal: what an unfinished operation could not observe again.

use std::collections::BTreeSet;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::reset::Evidence;
use crate::kube::token::{BootstrapToken, CertificateKey};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Journal {
    pub started: Timestamp,
    pub intent: Intent,
    pub done: BTreeSet<Once>,
    /// Files that must not outlive the run. Every changing command deletes them first.
    pub temporary_files: BTreeSet<PathBuf>,
}

impl Journal {
    pub fn new(started: Timestamp, intent: Intent) -> Self {
        Self { started, intent, done: BTreeSet::new(), temporary_files: BTreeSet::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Intent {
    Init(InitSecrets),
    Join,
    Reset(Box<Evidence>),
}

/// Chosen once, so that a second run prints a join command that works.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InitSecrets {
    /// One for each of the configuration's tokens, in order.
    pub tokens: Vec<BootstrapToken>,
    pub certificate_key: CertificateKey,
    /// The token whose expiry takes the uploaded certificates with it.
    pub certificates_owner: BootstrapToken,
}

/// Steps that leave no lasting trace to observe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Once {
    KubeletStarted,
    /// A token may expire, and be cleaned away, before the run is over.
    TokensCreated,
    /// The network plugin has had its chance to release the pods.
    PodNetworkAsked,
    /// A quorum has confirmed that this node is no longer a member.
    LeftEtcd,
    /// Only of a single phase, whose journal is never stored.
    ObjectsWritten,
}
