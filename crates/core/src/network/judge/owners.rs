//! Which containers, CNI networks and known products are the cluster's. Every other verdict
//! follows from these.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

use crate::Fact;
use crate::network::baseline::Names;
use crate::network::cni::{Attachment, Caller, Network, is_sandbox_id};
use crate::network::evidence::Config;
use crate::network::inventory::items;
use crate::network::known::{self, Product};
use crate::network::{Baseline, Evidence, Inventory, Link};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub owner: String,
    pub evidence: String,
}

impl Claim {
    pub fn pods(evidence: &str) -> Self {
        Self { owner: "pods".to_owned(), evidence: evidence.to_owned() }
    }
}

/// Who owns something that has any tie to the cluster.
#[derive(Clone, Debug)]
pub enum Ownership {
    Clusters(Claim),
    /// Holds why it is kept anyway.
    Retained(String),
}

impl Ownership {
    pub fn claim(&self) -> Option<&Claim> {
        match self {
            Self::Clusters(claim) => Some(claim),
            Self::Retained(_) => None,
        }
    }
}

pub struct Owners<'a> {
    pub inventory: &'a Inventory,
    pub evidence: &'a Evidence,
    baseline: Option<&'a Baseline>,
    pub pods: BTreeSet<&'a str>,
    /// Those remembered and those in the cache now.
    attachments: BTreeSet<&'a Attachment>,
    /// The configs that are the cluster's unless a package owns them or their network is spared.
    claimed_configs: BTreeMap<&'a Config, Claim>,
    networks: BTreeMap<&'a str, Ownership>,
    /// Every description, from a file or the cache, of a network in `networks`.
    descriptions: BTreeSet<&'a Network>,
    products: BTreeMap<&'static str, Ownership>,
}

impl<'a> Owners<'a> {
    pub fn new(
        inventory: &'a Inventory,
        evidence: &'a Evidence,
        baseline: Option<&'a Baseline>,
    ) -> Self {
        let cached = items(&inventory.cache).iter().map(|entry| &entry.attachment);
        let mut owners = Self {
            inventory,
            evidence,
            baseline,
            pods: evidence.pods(),
            attachments: evidence.attachments.iter().chain(cached).collect(),
            claimed_configs: BTreeMap::new(),
            networks: BTreeMap::new(),
            descriptions: BTreeSet::new(),
            products: BTreeMap::new(),
        };
        owners.find_networks();
        owners.products = known::all().map(|row| (row.name, owners.weigh_product(row))).collect();
        owners
    }

    fn find_networks(&mut self) {
        let used: BTreeSet<&Network> = self.pod_attachments().map(|a| &a.network).collect();
        let leased = self.evidence.leases.iter().filter(|(_, holder)| self.is_pod(holder));
        let used_names: BTreeSet<&str> =
            used.iter().map(|n| n.name.as_str()).chain(leased.map(|(n, _)| n.as_str())).collect();

        let mut claims = BTreeMap::new();
        for config in &self.evidence.configs {
            let network = &config.network;
            // Names are not unique, so among namesakes the cached content decides.
            let namesakes = (self.evidence.configs.iter())
                .any(|other| other.network.name == network.name && other.path != config.path);
            let signer = known::POD_NETWORKS.iter().find(|row| row.matches_config(network));
            let product = config.installer().or(signer);
            let evidence = if used.contains(network)
                || (!namesakes && used_names.contains(network.name.as_str()))
            {
                USED.to_owned()
            } else if config.packaged {
                continue;
            } else if let Some(row) = config.installer().or(signer.filter(|row| !row.standalone)) {
                format!("it is {}'s config", row.name)
            } else if used_names.is_empty() && self.would_serve_pods(config) {
                "the runtime gives pods this config, and its range lies inside the pod subnet"
                    .to_owned()
            } else {
                continue;
            };
            let name = product.map_or(network.name.as_str(), |row| row.name);
            let claim = Claim { owner: format!("pod network {name}"), evidence };
            claims.entry(network.name.as_str()).or_insert(claim.clone());
            self.claimed_configs.insert(config, claim);
            self.descriptions.insert(network);
        }
        self.descriptions.extend(used);
        for name in used_names {
            let claim = Claim { owner: format!("pod network {name}"), evidence: USED.to_owned() };
            claims.entry(name).or_insert(claim);
        }
        for (name, claim) in claims {
            let ownership =
                self.other_user(name).map_or(Ownership::Clusters(claim), Ownership::Retained);
            self.networks.insert(name, ownership);
        }
    }

    /// For a drained host, where no pod shows which network it used. The range alone would not do:
    /// a pod subnet as wide as 10.0.0.0/8 holds podman's.
    fn would_serve_pods(&self, config: &Config) -> bool {
        let is_ahead = |other: &Config| {
            other.path.parent() == config.path.parent() && other.path < config.path
        };
        let subnets = &config.network.subnets;
        !subnets.is_empty()
            && subnets.iter().all(|subnet| self.in_pod_subnets(subnet))
            && !self.evidence.configs.iter().any(is_ahead)
    }

    /// Why something besides the cluster's pods may be on a network.
    fn other_user(&self, name: &str) -> Option<String> {
        if self.is_partly_blind() {
            return Some(BLIND.to_owned());
        }
        let links = items(&self.inventory.links);
        let is_stray = |link: &Link| {
            link.is("veth")
                && !self.attachments.iter().any(|attachment| holds(attachment, link))
                && !known::all().any(|row| known::any_matches(row.links, &link.name))
        };
        let leases = (items(&self.inventory.leases).iter())
            .filter(|directory| directory.network == name)
            .flat_map(|directory| &directory.leases)
            .filter(|lease| !self.is_pod(&lease.container) && !lease.container.is_empty());
        // host-local leaks leases, so a lease alone does not prove that a container is running.
        let mut live = leases.filter(|lease| {
            self.is_foreign(&lease.container)
                || items(&self.inventory.routes).iter().any(|route| {
                    route.destination == IpNet::from(lease.address)
                        && links.iter().any(|link| Some(link.index) == route.link && is_stray(link))
                })
        });
        let attached =
            self.foreign_attachments().find(|attachment| attachment.network.name == name);
        if let Some(id) = attached.map(|a| &a.container).or(live.next().map(|l| &l.container)) {
            let id: String = id.chars().take(12).collect();
            return Some(format!(
                "container {id}, which is not the cluster's, also uses network {name}"
            ));
        }
        let bridges = self.descriptions.iter().filter(|n| n.name == name).flat_map(|n| &n.bridge);
        bridges.filter_map(|name| links.iter().find(|link| link.name == *name)).find_map(|bridge| {
            let port = links.iter().find(|l| l.controller == Some(bridge.index) && is_stray(l))?;
            Some(format!("{}, which belongs to no pod, is attached to {}", port.name, bridge.name))
        })
    }

    fn is_partly_blind(&self) -> bool {
        let Inventory { cni_files, cache, leases, links, routes, .. } = self.inventory;
        (cni_files.why_unknown().or(cache.why_unknown()).or(leases.why_unknown()))
            .or(links.why_unknown().or(routes.why_unknown()))
            .is_some()
    }

    fn weigh_product(&self, row: &'static Product) -> Ownership {
        let name = row.name;
        let claim = |evidence| Ownership::Clusters(Claim { owner: row.owner(), evidence });
        if row.configs.is_empty() {
            return claim(format!("only {name} uses these names"));
        }
        if self.is_partly_blind() {
            return Ownership::Retained(BLIND.to_owned());
        }
        let includes =
            |config: &Config| config.installer().is_some_and(|by| by.includes.contains(&name));
        let networks: Vec<&Network> =
            (self.descriptions.iter().copied().filter(|n| row.matches_config(n)))
                .chain(self.claimed_configs.keys().filter(|c| includes(c)).map(|c| &c.network))
                .collect();
        let standings = networks.iter().filter_map(|network| self.network(&network.name));
        if let Some(spared) = standings.into_iter().find(|ownership| ownership.claim().is_none()) {
            return spared.clone();
        }
        if self.foreign_attachments().any(|attachment| row.matches_config(&attachment.network)) {
            return Ownership::Retained(format!(
                "a container that is not the cluster's uses {name}"
            ));
        }
        if row.standalone && self.ran_before(row, networks.is_empty()) {
            return Ownership::Retained(format!("{name} was here before the host joined"));
        }
        if !networks.is_empty() {
            return claim(format!("{name} is the cluster's pod network"));
        }
        if self.evidence.configs.iter().any(|config| row.matches_config(&config.network)) {
            return Ownership::Retained(format!("{name} has a config that is not the cluster's"));
        }
        let mut addresses = self.evidence.link_addresses.iter().filter(|(of, _)| of == name);
        if !row.standalone {
            claim(format!("only {name} uses these names, and it runs only under Kubernetes"))
        } else if self.evidence.with_credentials.contains(name) {
            claim(format!("{name} held credentials for the cluster"))
        } else if addresses.any(|(_, address)| self.in_pod_subnets(&(*address).into())) {
            claim(format!("{name}'s interface has an address in the cluster's pod subnet"))
        } else {
            Ownership::Retained(format!(
                "it is {name}'s, which also runs without Kubernetes, and nothing ties it to the cluster"
            ))
        }
    }

    /// Whether the host ran it for a purpose of its own before joining. What an earlier cluster left
    /// does not count, and a mere directory counts only if the cluster did not use the product.
    fn ran_before(&self, row: &Product, unused: bool) -> bool {
        let Some(baseline) = self.baseline else { return false };
        let has = |names: &Names, patterns| {
            let mut names = names.iter().flatten().filter_map(|key| key.rsplit(' ').next());
            names.any(|name| known::any_matches(patterns, name))
        };
        !has(&baseline.chains, known::KUBELET.chains)
            && !self.evidence.with_credentials.contains(row.name)
            && (has(&baseline.links, row.links)
                || has(&baseline.nft_tables, row.nft_tables)
                || (unused && has(&baseline.state_dirs, row.directories)))
    }

    pub fn is_pod(&self, container: &str) -> bool {
        self.pods.contains(container)
    }

    fn is_foreign(&self, container: &str) -> bool {
        let is_told = |a: &&Attachment| a.container == container && a.caller != Caller::Untold;
        !self.is_pod(container)
            && (!is_sandbox_id(container)
                || self.evidence.foreign_sandboxes.contains(container)
                || self.attachments.iter().any(is_told))
    }

    /// Whether it is a pod, or an unidentified leftover on a network that is the cluster's alone.
    pub fn was_pod(&self, network: &str, container: &str) -> bool {
        self.is_pod(container)
            || (self.network_claim(network).is_some() && !self.is_foreign(container))
    }

    pub fn pod_attachments(&self) -> impl Iterator<Item = &'a Attachment> {
        self.attachments.iter().copied().filter(|attachment| self.is_pod(&attachment.container))
    }

    pub fn foreign_attachments(&self) -> impl Iterator<Item = &'a Attachment> {
        self.attachments.iter().copied().filter(|attachment| self.is_foreign(&attachment.container))
    }

    pub fn network(&self, name: &str) -> Option<&Ownership> {
        self.networks.get(name)
    }

    pub fn network_claim(&self, name: &str) -> Option<&Claim> {
        self.network(name)?.claim()
    }

    /// The networks that the cluster used, shared or not.
    pub fn descriptions(&self) -> impl Iterator<Item = (&'a Network, &Ownership)> {
        self.descriptions
            .iter()
            .filter_map(|network| Some((*network, self.network(&network.name)?)))
    }

    pub fn config(&self, config: &Config) -> Option<Ownership> {
        let claim = self.claimed_configs.get(config)?;
        Some(match self.network(&config.network.name)? {
            Ownership::Clusters(_) => Ownership::Clusters(claim.clone()),
            spared => spared.clone(),
        })
    }

    pub fn products(&self) -> impl Iterator<Item = (&'static Product, &Ownership)> {
        known::all().filter_map(|row| Some((row, self.products.get(row.name)?)))
    }

    pub fn claimed_products(&self) -> impl Iterator<Item = (&'static Product, &Claim)> {
        self.products().filter_map(|(row, ownership)| Some((row, ownership.claim()?)))
    }

    /// The standing of the product that has `name` among the patterns that `column` picks.
    pub fn by_name(&self, column: fn(&Product) -> &[&str], name: &str) -> Option<&Ownership> {
        let (_, ownership) =
            self.products().find(|(row, _)| known::any_matches(column(row), name))?;
        Some(ownership)
    }

    pub fn in_pod_subnets(&self, net: &IpNet) -> bool {
        self.evidence.pod_subnets.iter().any(|subnet| subnet.contains(net))
    }

    /// The subnets that this node's pods had their addresses in.
    pub fn node_subnets(&self) -> BTreeSet<IpNet> {
        let ours = |name: &str| self.network_claim(name).is_some();
        let configured =
            self.descriptions.iter().filter(|n| ours(&n.name)).flat_map(|n| &n.subnets);
        let given =
            self.pod_attachments().filter(|a| ours(&a.network.name)).flat_map(|a| &a.addresses);
        configured.chain(given).map(IpNet::trunc).collect()
    }

    /// Whether the baseline has it; `None` if there is no baseline or that part is not known.
    pub fn had(&self, part: fn(&Baseline) -> &Names, name: &str) -> Option<bool> {
        Some(part(self.baseline?).as_ref()?.contains(name))
    }

    /// Why the baseline protects it, if it does.
    pub fn predates(&self, part: fn(&Baseline) -> &Names, name: &str) -> Option<&'static str> {
        self.baseline?;
        match self.had(part, name) {
            Some(true) => Some("it was here before the host joined"),
            Some(false) => None,
            None => Some("the record does not say whether it was here before the host joined"),
        }
    }
}

/// Why a package protects a file, if one does.
pub fn packaged(package: &Fact<String>) -> Option<String> {
    match package {
        Fact::Known(name) => Some(format!("package {name} owns it")),
        Fact::Unknown(_) => Some("a package may own it".to_owned()),
        Fact::Absent => None,
    }
}

/// Whether `link` is the host's end of the attachment.
pub fn holds(attachment: &Attachment, link: &Link) -> bool {
    // udev may give a new veth another MAC address after the plugin has read it. A name with a
    // random or hashed part is proof enough alone.
    let is_unique = link.name.len() >= 12;
    attachment
        .host_links
        .iter()
        .any(|end| end.name == link.name && (is_unique || end.mac.is_none() || end.mac == link.mac))
}

const USED: &str = "only the cluster's pods used this network";
const BLIND: &str = "part of the host could not be read, so others may be using it";
