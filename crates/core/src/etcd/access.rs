//! A credential for etcd, and the members to ask first.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::EtcdUrl;
use crate::Secret;
use crate::facts::PairPaths;
use crate::kube::ApiAccess;

/// How to reach etcd.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdAccess {
    pub credential: EtcdCredential,
    /// Where to start asking. The member list, once read, is what counts.
    pub hints: BTreeSet<EtcdUrl>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EtcdCredential {
    Files {
        ca: PathBuf,
        client: PairPaths,
    },
    Text {
        ca: String,
        certificate: String,
        key: Secret,
    },
    /// With no keys at hand: `etcdctl` in a member's pod, using the keys that the pod has.
    Pod(Box<EtcdPod>),
}

impl EtcdCredential {
    /// The one that every stacked member has for tools on its host.
    pub fn of_member(pki_dir: &Path) -> Self {
        Self::Files {
            ca: pki_dir.join("etcd/ca.crt"),
            client: PairPaths::new(pki_dir, "etcd/healthcheck-client"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdPod {
    pub api: ApiAccess,
    /// In `kube-system`.
    pub name: String,
    pub ca: PathBuf,
    pub client: PairPaths,
    /// The one directory of the pod's that outlives it.
    pub data_dir: PathBuf,
}

impl EtcdPod {
    pub const SNAPSHOT: &str = "kubetide-snapshot.db";
}
