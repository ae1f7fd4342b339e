//! Interfaces and network namespaces.

use std::collections::{BTreeMap, BTreeSet};

use super::Verdicts;
use super::owners::{Claim, Owners, Ownership, holds};
use crate::network::cni::DEFAULT_BRIDGE;
use crate::network::inventory::items;
use crate::network::removal::some;
use crate::network::{Action, Link, known};

/// The cluster's interfaces, by index.
#[derive(Default)]
pub struct InterfaceVerdicts {
    /// Their routes go with them.
    pub deleted: BTreeSet<u32>,
    /// These remain, so their routes need deleting.
    pub stripped: BTreeMap<u32, Claim>,
}

/// The kernel makes it when the IPIP module loads, and it cannot be deleted.
const IPIP_LINK: &str = "tunl0";

pub fn judge(owners: &Owners, verdicts: &mut Verdicts) -> InterfaceVerdicts {
    let mut interfaces = InterfaceVerdicts::default();
    let mut deleted = Vec::new();
    let mut spared: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    let mut foreign_bridges = Vec::new();
    for link in items(&owners.inventory.links) {
        match ownership(owners, link) {
            Some(Ownership::Clusters(claim)) if link.is("openvswitch") || link.name == IPIP_LINK => {
                if link.name != IPIP_LINK {
                    let name = &link.name;
                    verdicts.needs_reboot.push(format!("Open vSwitch interface {name} stays until a reboot"));
                }
                let mut link = link.clone();
                link.addresses.retain(|address| address.global);
                interfaces.stripped.insert(link.index, claim.clone());
                if !link.addresses.is_empty() {
                    verdicts.remove(&claim, Action::DeleteAddresses(link));
                }
            }
            Some(Ownership::Clusters(claim)) => {
                interfaces.deleted.insert(link.index);
                deleted.push((claim, link.clone()));
            }
            Some(Ownership::Retained(why)) => spared.entry(why).or_default().push(&link.name),
            None if link.name == DEFAULT_BRIDGE => verdicts.doubt(
                format!("interface {DEFAULT_BRIDGE}"),
                "none of the cluster's CNI networks names it; its address may clash with the next pod network",
            ),
            None if link.is("bridge") => foreign_bridges.push(&link.name),
            None => {}
        }
    }
    verdicts.remove_grouped(deleted, Action::DeleteLinks);
    for (why, links) in spared {
        verdicts.doubt(some("interface", links), why);
    }
    for bridge in foreign_bridges {
        verdicts.keep_foreign("bridge", vec![bridge]);
    }
    namespaces(owners, verdicts);
    interfaces
}

fn ownership(owners: &Owners, link: &Link) -> Option<Ownership> {
    let ownership = tie(owners, link)?;
    if ownership.claim().is_none() {
        return Some(ownership);
    }
    if owners.inventory.is_uplink(link) {
        return Some(Ownership::Retained("the host's default route leads through it".to_owned()));
    }
    let foreign_port = (items(&owners.inventory.links).iter())
        .filter(|port| port.controller == Some(link.index))
        .find(|port| tie(owners, port).is_none_or(|ownership| ownership.claim().is_none()));
    let Some(port) = foreign_port else { return Some(ownership) };
    let why = format!("{}, which is not the cluster's, is attached to it", port.name);
    Some(Ownership::Retained(why))
}

/// What ties an interface to the cluster, leaving aside who else depends on it.
fn tie(owners: &Owners, link: &Link) -> Option<Ownership> {
    link.kind.as_ref()?;
    if link.is("veth") {
        if owners.foreign_attachments().any(|attachment| holds(attachment, link)) {
            return None;
        }
        if owners.pod_attachments().any(|attachment| holds(attachment, link)) {
            return Some(Ownership::Clusters(Claim::pods(
                "the CNI cache names them as the pods' interfaces",
            )));
        }
    }
    if link.name == IPIP_LINK {
        // Calico gives it one host address from the pods' pool. Load balancers put theirs there too.
        let (_, claim) = owners.claimed_products().find(|(row, _)| row.name == "Calico")?;
        let subnets = owners.node_subnets();
        let is_calicos = |net: ipnet::IpNet| {
            owners.in_pod_subnets(&net)
                || subnets.iter().any(|pod| super::routes::share_block(pod, &net))
        };
        return Some(if link.global_addresses().all(is_calicos) {
            Ownership::Clusters(claim.clone())
        } else {
            Ownership::Retained("its address is not in a known pod subnet".to_owned())
        });
    }
    let is_hashed = |pattern: &&str| pattern.ends_with('#') && known::matches(pattern, &link.name);
    if let Some(row) = known::POD_NETWORKS.iter().find(|row| row.links.iter().any(is_hashed))
        && !owners.descriptions().any(|(network, _)| row.matches_config(network))
    {
        let why =
            format!("{} uses such names, but the cluster is not known to have used it", row.name);
        return Some(Ownership::Retained(why));
    }
    (owners.by_name(|row| row.links, &link.name).cloned())
        .or_else(|| link.is("bridge").then(|| bridge(owners, link))?)
}

fn bridge(owners: &Owners, link: &Link) -> Option<Ownership> {
    let names_it = |bridge: &Option<String>| bridge.as_ref() == Some(&link.name);
    let ownership = (owners.descriptions())
        .filter(|(network, _)| names_it(&network.bridge))
        .map(|(_, ownership)| ownership)
        .min_by_key(|ownership| ownership.claim().is_some())?;
    let others = (owners.evidence.configs.iter().map(|config| &config.network))
        .chain(owners.foreign_attachments().map(|attachment| &attachment.network))
        .filter(|network| {
            names_it(&network.bridge) && owners.network_claim(&network.name).is_none()
        });
    let subnets = owners.node_subnets();
    let is_pods = |net| owners.in_pod_subnets(&net) || subnets.iter().any(|s| s.contains(&net));
    for other in others {
        let in_range = |net| other.subnets.iter().any(|subnet| subnet.contains(&net));
        if ownership.claim().is_some()
            && (link.global_addresses().any(|net| in_range(net) && !is_pods(net))
                || owners.foreign_attachments().any(|a| a.network.name == other.name))
        {
            return Some(Ownership::Retained(format!("network {} uses it too", other.name)));
        }
    }
    // The plugin makes `cni0` itself. Any other name may be a bridge that the operator set up.
    if ownership.claim().is_some() && link.name != DEFAULT_BRIDGE {
        if let Some(why) = owners.predates(|baseline| &baseline.links, &link.name) {
            return Some(Ownership::Retained(why.to_owned()));
        }
        if let Some(address) = link.global_addresses().find(|net| !is_pods(*net)) {
            return Some(Ownership::Retained(format!(
                "its address {address} is not in a pod subnet"
            )));
        }
    }
    Some(ownership.clone())
}

fn namespaces(owners: &Owners, verdicts: &mut Verdicts) {
    let pods: BTreeSet<_> = owners.pod_attachments().flat_map(|a| &a.namespace).collect();
    let foreign: BTreeSet<_> = owners.foreign_attachments().flat_map(|a| &a.namespace).collect();
    let (mut deleted, mut unclaimed, mut others) = (Vec::new(), Vec::new(), Vec::new());
    for namespace in items(&owners.inventory.namespaces) {
        let name = &namespace.name;
        if foreign.contains(name) {
            others.push(name);
        } else if pods.contains(name) {
            deleted.push((Claim::pods("the CNI cache names them as the pods'"), namespace.clone()));
        } else if name.starts_with("cni-") {
            unclaimed.push(name);
        } else {
            others.push(name);
        }
    }
    verdicts.remove_grouped(deleted, Action::DeleteNamespaces);
    verdicts.keep_foreign("network namespace", others);
    if !unclaimed.is_empty() {
        let why = "containerd and podman both use such names, and no pod is known to have had it";
        verdicts.doubt(some("network namespace", unclaimed), why);
    }
}
