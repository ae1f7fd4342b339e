//! What reset must remember because its own steps destroy it.
//!
//! It holds observations, not conclusions, so merging is a union and every verdict can be worked
//! out again in each round.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::cni::{Attachment, Caller, Network};
use super::inventory::{CniFile, Inventory, items};
use super::{TEARDOWN_CONFIG_NAME, ipvs, known};

/// The runtime's sandboxes, by ID.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sandboxes {
    pub kubelet: BTreeSet<String>,
    /// These stay.
    pub foreign: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Evidence {
    kubelet_sandboxes: BTreeSet<String>,
    pub(super) foreign_sandboxes: BTreeSet<String>,
    pub(super) pod_subnets: BTreeSet<IpNet>,
    pub(super) attachments: BTreeSet<Attachment>,
    /// Network and container.
    pub(super) leases: BTreeSet<(String, String)>,
    pub(super) configs: BTreeSet<Config>,
    /// The known pod networks whose credentials for the API server were there.
    pub(super) with_credentials: BTreeSet<String>,
    /// The addresses on known pod networks' interfaces, by pod network.
    pub(super) link_addresses: BTreeSet<(String, IpAddr)>,
    pub(super) ipvs_services: BTreeSet<ipvs::Service>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Config {
    /// From before any renaming.
    pub path: PathBuf,
    pub network: Network,
    /// A package owns it, or may.
    pub packaged: bool,
}

impl Config {
    pub fn of(file: &CniFile) -> Option<Self> {
        let network = file.network.clone().filter(|_| file.name() != TEARDOWN_CONFIG_NAME)?;
        Some(Self { path: file.original_path(), network, packaged: !file.package.is_absent() })
    }

    pub fn installer(&self) -> Option<&'static known::Product> {
        known::installer(self.path.file_name()?.to_str()?, &self.network)
    }
}

/// kube-proxy masquerades what reaches a Service from outside the pod subnet, and so names it.
fn unmasqueraded_sources(inventory: &Inventory) -> Vec<IpNet> {
    let tables = inventory.rulesets().flat_map(|ruleset| &ruleset.tables);
    (tables.flat_map(|table| &table.rules))
        .filter(|rule| known::any_matches(&["KUBE-SVC-*", "KUBE-SERVICES"], &rule.chain))
        .filter(|rule| rule.target().is_some_and(|target| target == "KUBE-MARK-MASQ"))
        .filter_map(|rule| rule.spec.strip_prefix("! -s ")?.split(' ').next()?.parse().ok())
        .collect()
}

impl Evidence {
    pub fn gather(inventory: &Inventory, sandboxes: &Sandboxes) -> Self {
        let files = items(&inventory.cni_files);
        let mut evidence = Self {
            kubelet_sandboxes: sandboxes.kubelet.clone(),
            foreign_sandboxes: sandboxes.foreign.clone(),
            attachments: items(&inventory.cache).iter().map(|e| e.attachment.clone()).collect(),
            ipvs_services: ipvs::of_the_cluster(inventory).collect(),
            ..Self::default()
        };
        evidence.note_pod_subnets(&unmasqueraded_sources(inventory));
        let networks = || files.iter().filter_map(|file| file.network.as_ref());
        for file in files {
            // An operator's backup copy says nothing about what runs here.
            let counts = known::renamer(file.name()).is_none_or(|(renamer, _)| {
                renamer.rename_suffix == Some(known::CILIUM_SUFFIX)
                    || networks().any(|network| renamer.matches_config(network))
            });
            evidence.configs.extend(Config::of(file).filter(|_| counts));
        }
        for directory in items(&inventory.leases) {
            let holders = directory.leases.iter().map(|lease| lease.container.clone());
            evidence.leases.extend(holders.map(|holder| (directory.network.clone(), holder)));
        }
        for row in known::POD_NETWORKS {
            let kubeconfig = row.credentials.first();
            if files.iter().any(|file| Some(&file.name()) == kubeconfig) {
                evidence.with_credentials.insert(row.name.to_owned());
            }
            let addresses = (items(&inventory.links).iter())
                .filter(|link| row.standalone && known::any_matches(row.links, &link.name))
                .flat_map(|link| link.global_addresses());
            evidence.link_addresses.extend(addresses.map(|net| (row.name.to_owned(), net.addr())));
        }
        evidence
    }

    pub fn merge(&mut self, other: Self) {
        self.kubelet_sandboxes.extend(other.kubelet_sandboxes);
        self.foreign_sandboxes.extend(other.foreign_sandboxes);
        self.pod_subnets.extend(other.pod_subnets);
        self.attachments.extend(other.attachments);
        self.leases.extend(other.leases);
        self.configs.extend(other.configs);
        self.with_credentials.extend(other.with_credentials);
        self.link_addresses.extend(other.link_addresses);
        self.ipvs_services.extend(other.ipvs_services);
    }

    /// Takes the cluster's pod subnets, the Node's, or both. One that covers every address is
    /// evidence of nothing, and is ignored.
    pub fn note_pod_subnets(&mut self, subnets: &[IpNet]) {
        self.pod_subnets
            .extend(subnets.iter().filter(|net| net.prefix_len() > 0).map(IpNet::trunc));
    }

    /// The kubelet's sandboxes, present and past.
    pub(super) fn pods(&self) -> BTreeSet<&str> {
        let past = (self.attachments.iter())
            .filter(|attachment| attachment.caller == Caller::Cri)
            .map(|attachment| &attachment.container);
        (self.kubelet_sandboxes.iter().chain(past))
            .filter(|id| !self.foreign_sandboxes.contains(*id))
            .map(String::as_str)
            .collect()
    }
}
