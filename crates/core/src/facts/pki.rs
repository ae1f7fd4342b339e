//! Facts about the keys, certificates and kubeconfigs on disk.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;

use crate::Fact;
use crate::config::KeyAlgorithm;
use crate::kube::{CaPin, Host};

/// Files that cannot be used, each with the reason.
pub type Damage = BTreeMap<PathBuf, String>;

/// A certificate's file and its key's.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PairPaths {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl PairPaths {
    pub fn new(dir: &Path, base_name: &str) -> Self {
        Self {
            certificate: dir.join(format!("{base_name}.crt")),
            key: dir.join(format!("{base_name}.key")),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate {
    pub pin: CaPin,
    pub common_name: String,
    pub organizations: Vec<String>,
    pub is_ca: bool,
    /// Unset for a kind of key that kubeadm never makes.
    pub algorithm: Option<KeyAlgorithm>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    pub dns_names: Vec<String>,
    pub ips: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pair {
    pub certificate: Certificate,
    pub key: KeyState,
    /// It is signed by the expected CA on disk. Always true for a CA.
    pub chains: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeyState {
    Matches,
    Missing,
    /// Holds the reason.
    Unusable(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KubeconfigFile {
    pub ca_pins: Vec<CaPin>,
    pub embeds_certificate: bool,
}

/// A file that is there but cannot be understood is `Unknown`.
#[derive(Clone, Debug, Default)]
pub struct Pki {
    pub pairs: BTreeMap<PairPaths, Fact<Pair>>,
    pub kubeconfigs: BTreeMap<PathBuf, Fact<KubeconfigFile>>,
}

impl Pki {
    pub fn pair(&self, files: &PairPaths) -> &Fact<Pair> {
        self.pairs.get(files).unwrap_or(&Fact::Absent)
    }

    pub fn kubeconfig(&self, path: impl AsRef<Path>) -> &Fact<KubeconfigFile> {
        self.kubeconfigs.get(path.as_ref()).unwrap_or(&Fact::Absent)
    }
}

/// Whether it is a CA's file or the signing key's, which every control plane has and none can make again.
pub fn is_shared_key(path: &Path) -> bool {
    path.file_stem().is_some_and(|stem| ["ca", "front-proxy-ca", "sa"].iter().any(|it| stem == *it))
}

impl Certificate {
    /// Whether a client that asks for this name accepts it. A wildcard stands for one label.
    pub fn covers(&self, name: &Host) -> bool {
        match name {
            Host::Ip(address) => self.ips.contains(address),
            Host::Dns(name) => {
                let wildcard = name.split_once('.').map(|(_, parent)| format!("*.{parent}"));
                let mut spellings = wildcard.iter().chain([name]);
                spellings.any(|it| self.dns_names.iter().any(|san| san.eq_ignore_ascii_case(it)))
            }
        }
    }

    /// To the second, if kubetide or Kubernetes has signed it: both date it five minutes back.
    pub fn issued(&self) -> Timestamp {
        self.not_before.checked_add(jiff::SignedDuration::from_mins(5)).unwrap_or(Timestamp::MAX)
    }

    /// In whole hours. It starts a few minutes in the past, which must not add up over renewals.
    pub fn validity(&self) -> Duration {
        let span = self.not_before.duration_until(self.not_after).unsigned_abs();
        Some(Duration::from_hours(span.as_secs() / 3600)).filter(|it| !it.is_zero()).unwrap_or(span)
    }
}
