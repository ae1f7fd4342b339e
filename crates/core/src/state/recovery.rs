//! How far a `recover` or a `restore` has come.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::etcd::split_brain::{RecoveryRecord, SplitBrain};
use crate::etcd::{ClusterId, Identity, Member};
use crate::kube::{CriSocket, NodeName};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Recovery {
    pub started: Timestamp,
    /// When the archive was taken, which tells it from any other. Unset for `recover`.
    pub archive: Option<Timestamp>,
    /// Tells a host that was reset and joined again apart, as in the record.
    pub kubelet_keys_created: Option<Timestamp>,
    pub node: NodeName,
    pub api: SocketAddr,
    pub cri_socket: CriSocket,
    pub data_dir: PathBuf,
    /// The members that the cluster goes on without. The new data no longer lists them.
    pub lost: Vec<Lost>,
    /// The etcd clusters that the new one takes the place of.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub replaces: BTreeSet<ClusterId>,
    /// Set once the new data is complete. The location of these IDs shows what is left to do.
    pub rebuilt: Option<Identity>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lost {
    pub member: Member,
    pub host: HostState,
}

/// What may still run on the host of a lost member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum HostState {
    Off,
    /// Pods outlive their kubelet.
    KubeletStopped,
    KubeletRunning,
}

/// What an agent has learned of the recovery that replaced its cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Superseded {
    /// A host that founds a cluster again at the same address gets the same etcd cluster ID.
    pub kubelet_keys_created: Option<Timestamp>,
    #[serde(flatten)]
    pub split: SplitBrain,
}

impl Recovery {
    pub const RECOVER: &str = "recover";
    pub const RESTORE: &str = "restore";

    pub fn command(&self) -> &'static str {
        if self.archive.is_some() { Self::RESTORE } else { Self::RECOVER }
    }

    /// For the new etcd, once its data is complete.
    pub fn record(&self) -> Option<RecoveryRecord> {
        let lost = self.lost.iter().filter_map(|lost| lost.member.address());
        Some(RecoveryRecord {
            format_version: 1,
            cluster: self.rebuilt?.cluster,
            at: self.started,
            replaces: self.replaces.clone(),
            lost: lost.collect(),
            archive: self.archive,
        })
    }

    /// Where this run keeps whatever it replaces.
    pub fn aside(&self) -> PathBuf {
        super::set_aside_dir(self.command(), self.started)
    }
}
