//! The keys of a rotation, and how far a host has come with them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::config::KeyAlgorithm;
use crate::config::encryption::{EncryptionConfig, EncryptionKey};
use crate::kube::CaPin;
use crate::render::certs::Authority;
use crate::{Secret, keywords};

keywords!(Rotated { Ca = "ca", ServiceAccountKey = "service-account-key", EncryptionKey = "encryption-key" });

keywords!(
    /// Every host finishes one before any begins the next. Each is a whole state of the host's files.
    RotationStage {
        /// The new key is accepted beside the old.
        Trust = "trust",
        /// It signs or encrypts. Only the API server's own certificate waits, for old pods' sake.
        Issue = "issue",
        /// Nothing needs the old key any more.
        Serve = "serve",
        Drop = "drop",
    }
);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rotation {
    /// Tells one rotation from another.
    pub started: Timestamp,
    pub keys: Keys,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Keys {
    Authorities(Authorities),
    ServiceAccount(Succession),
    /// `is_first` where `apply` turns encryption on.
    Encryption {
        path: PathBuf,
        old: EncryptionConfig,
        key: EncryptionKey,
        is_first: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Authorities {
    pub all: BTreeMap<Authority, Succession>,
    /// Of the cluster's CA.
    pub old_pin: CaPin,
    pub new_pin: CaPin,
    /// From then on the old CAs keep no cluster running.
    pub expiry: Timestamp,
    /// For what the new ones sign.
    pub algorithm: KeyAlgorithm,
    pub validity: Duration,
}

/// Certificates or public keys, in PEM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Succession {
    pub old: String,
    pub new: String,
    /// A worker never gets it.
    pub new_key: Option<Secret>,
}

/// On each host, from its first change until every host is done.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RotationRecord {
    /// Tells a host that was reset and joined again apart, as in the record.
    pub kubelet_keys_created: Option<Timestamp>,
    pub rotation: Rotation,
    pub reached: Option<RotationStage>,
    /// When it reached that.
    pub at: Option<Timestamp>,
}

/// One stage, for one host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RotationOrder {
    pub rotation: Rotation,
    pub stage: RotationStage,
    /// The old CA has expired, so this one stage does all, and nothing is left to keep running.
    pub is_at_once: bool,
    /// A worker's new certificate and key, which are made when the order is sent.
    pub credential: Option<(String, Secret)>,
}

impl RotationStage {
    pub fn before(self) -> Option<Self> {
        Self::ALL.into_iter().rfind(|stage| *stage < self)
    }
}

impl RotationOrder {
    /// Whether it has the work of this stage to do.
    pub fn includes(&self, stage: RotationStage) -> bool {
        self.stage == stage || self.is_at_once
    }
}

impl Succession {
    /// The one whose key is in use comes first, where every reader looks for it.
    pub fn trusted(&self, stage: RotationStage) -> String {
        let (old, new) = (self.old.trim_end(), self.new.trim_end());
        match stage {
            RotationStage::Trust => format!("{old}\n{new}\n"),
            RotationStage::Issue | RotationStage::Serve => format!("{new}\n{old}\n"),
            RotationStage::Drop => format!("{new}\n"),
        }
    }
}

impl Rotation {
    pub fn rotated(&self) -> Rotated {
        match self.keys {
            Keys::Authorities(_) => Rotated::Ca,
            Keys::ServiceAccount(_) => Rotated::ServiceAccountKey,
            Keys::Encryption { .. } => Rotated::EncryptionKey,
        }
    }

    pub fn authorities(&self) -> Option<&Authorities> {
        if let Keys::Authorities(authorities) = &self.keys { Some(authorities) } else { None }
    }

    pub fn is_first_encryption(&self) -> bool {
        matches!(self.keys, Keys::Encryption { is_first: true, .. })
    }

    /// Leaves what a worker may have.
    pub fn remove_secrets(&mut self) {
        if let Keys::Authorities(Authorities { all, .. }) = &mut self.keys {
            all.retain(|authority, _| *authority == Authority::Cluster);
            all.values_mut().for_each(|it| it.new_key = None);
        }
    }

    /// What to run to finish it.
    pub fn command(&self) -> &'static str {
        match self.keys {
            Keys::Authorities(_) => "kubetide rotate ca -f FILE",
            Keys::ServiceAccount(_) => "kubetide rotate service-account-key -f FILE",
            Keys::Encryption { is_first: false, .. } => "kubetide rotate encryption-key -f FILE",
            Keys::Encryption { is_first: true, .. } => "kubetide apply -f FILE",
        }
    }
}
