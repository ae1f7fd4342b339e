//! The record: what a host had before it joined, and what kubetide made of it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::codec::text::keywords;
use crate::kube::{CaPin, CriSocket, NodeName};
use crate::network::Baseline;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub origin: Origin,
    /// The cluster's CA. Unset only until `init` has made it.
    pub cluster: Option<CaPin>,
    pub node: NodeName,
    pub cri_socket: CriSocket,
    pub ca_file: PathBuf,
    /// A control plane's advertised address.
    pub address: Option<IpAddr>,
    /// Set if the node has a stacked etcd member.
    pub etcd_data_dir: Option<PathBuf>,
    pub pod_subnets: Vec<IpNet>,
    /// The configuration, to show how a later run's differs.
    pub settings: BTreeMap<String, String>,
    pub before: Before,
    pub finished: Option<Finished>,
}

keywords!(
    /// The command that brought the host into its cluster.
    Origin { Init = "init", Join = "join" }
);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Before {
    pub network: Baseline,
    /// Of the directories that a cluster uses, those that existed.
    pub directories: BTreeSet<PathBuf>,
    /// The keys and certificates that were supplied to `init`.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub files: BTreeSet<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Finished {
    pub at: Timestamp,
    pub kubelet_keys_created: Option<Timestamp>,
}

/// The marks that being in a cluster leaves on a host, whichever tool put it there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Membership {
    /// The keys in `ca.crt`.
    pub ca: Vec<CaPin>,
    pub has_kubelet_conf: bool,
    pub has_manifests: bool,
    /// The birth time of the kubelet's `pki` directory, where the file system keeps one. Every reset
    /// deletes that directory and nothing else does, so it tells a rejoin of the same cluster apart.
    pub kubelet_keys_created: Option<Timestamp>,
}

impl Membership {
    /// Whether deleting some of `earlier`'s marks could have left these.
    pub fn is_what_remains_of(&self, earlier: &Self) -> bool {
        (self.ca.is_empty() || self.ca == earlier.ca)
            && (earlier.has_kubelet_conf || !self.has_kubelet_conf)
            && (earlier.has_manifests || !self.has_manifests)
            && (self.kubelet_keys_created.is_none()
                || self.kubelet_keys_created == earlier.kubelet_keys_created)
    }
}

impl Record {
    pub fn describes(&self, host: &Membership) -> bool {
        let same_cluster = self.cluster.as_ref().is_some_and(|pin| host.ca.contains(pin));
        match &self.finished {
            Some(finished) => {
                same_cluster
                    && host.has_kubelet_conf
                    && host.kubelet_keys_created == finished.kubelet_keys_created
            }
            // The CA is on disk before, or right after, the record names it. If it has gone, another
            // tool has cleaned the host.
            None if self.cluster.is_some() => same_cluster,
            // Both come only after the CA is on disk and in the record.
            None => !host.has_kubelet_conf && !host.has_manifests,
        }
    }
}
