//! Routes and policy rules.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

use super::Verdicts;
use super::links::InterfaceVerdicts;
use super::owners::{Claim, Owners, Ownership};
use crate::network::inventory::items;
use crate::network::removal::some;
use crate::network::{Action, Route};

/// The protocol of routes from NetworkManager's and systemd-networkd's configuration.
const STATIC: u8 = 4;

pub fn judge(owners: &Owners, links: &InterfaceVerdicts, verdicts: &mut Verdicts) {
    let subnets = owners.node_subnets();
    let mut deleted = Vec::new();
    let mut spared: BTreeMap<String, Vec<&Route>> = BTreeMap::new();
    for route in items(&owners.inventory.routes) {
        if route.link.is_some_and(|link| links.deleted.contains(&link)) {
            continue;
        }
        let before = || owners.predates(|baseline| &baseline.routes, &route.to_string());
        match ownership(owners, links, &subnets, route).map(|ownership| (ownership, before())) {
            Some((_, Some(why))) => spared.entry(why.to_owned()).or_default().push(route),
            Some((Ownership::Retained(why), None)) => spared.entry(why).or_default().push(route),
            Some((Ownership::Clusters(claim), None)) => deleted.push((claim, route.clone())),
            None => {}
        }
    }
    verdicts.remove_grouped(deleted, Action::DeleteRoutes);
    for (why, routes) in spared {
        verdicts.doubt(some("route", routes), why);
    }

    let rules = items(&owners.inventory.policy_rules).iter().filter_map(|rule| {
        let from_pods = owners.in_pod_subnets(&rule.source) || subnets.contains(&rule.source);
        let (_, claim) = owners.claimed_products().find(|(row, _)| {
            row.policy_rules.contains(&(rule.table, rule.mark))
                && (rule.mark.is_some() || from_pods)
        })?;
        let before = owners.predates(|baseline| &baseline.policy_rules, &rule.to_string());
        before.is_none().then(|| (claim.clone(), rule.clone()))
    });
    verdicts.remove_grouped(rules.collect(), Action::DeletePolicyRules);
}

fn ownership(
    owners: &Owners,
    links: &InterfaceVerdicts,
    subnets: &BTreeSet<IpNet>,
    route: &Route,
) -> Option<Ownership> {
    let claimed = |claim: &Claim| Some(Ownership::Clusters(claim.clone()));
    // A number is weaker evidence than a name, so the pod network must have been in use.
    let in_use = || {
        (owners.claimed_products()).filter(|(row, _)| {
            row.standalone || owners.descriptions().any(|(n, _)| row.matches_config(n))
        })
    };
    if let Some((_, claim)) = in_use().find(|(row, _)| row.route_tables.contains(&route.table)) {
        return claimed(claim);
    }
    if route.is_default() || route.is_automatic() {
        return None;
    }
    if let Some((_, claim)) =
        in_use().find(|(row, _)| row.route_protocols.contains(&route.protocol))
    {
        return claimed(claim);
    }
    let speaker = in_use().find(|(row, _)| row.shared_route_protocol == Some(route.protocol));
    let to_pods = owners.in_pod_subnets(&route.destination);
    if let Some(claim) = route.link.and_then(|link| links.stripped.get(&link))
        && (to_pods || speaker.is_some())
    {
        return claimed(claim);
    }
    if let Some((_, claim)) = speaker.filter(|_| route.discards)
        && (to_pods
            || subnets
                .iter()
                .any(|pod| route.destination.contains(pod) && share_block(pod, &route.destination)))
    {
        return claimed(claim);
    }
    if to_pods && let Some(gateway) = route.gateway {
        if route.protocol == STATIC {
            return Some(Ownership::Retained("the host's own network settings made it".to_owned()));
        }
        // Calico's default of 192.168.0.0/16 often holds the very network that the hosts are on.
        if speaker.is_none() && owners.in_pod_subnets(&gateway.into()) {
            let why = "it leads into the pod subnet, but that overlaps the host's own network";
            return Some(Ownership::Retained(why.to_owned()));
        }
        let shared = owners.descriptions().find(|(network, ownership)| {
            ownership.claim().is_none() && network.plugins.iter().any(|plugin| plugin != "loopback")
        });
        return Some(match shared {
            Some((_, spared)) => spared.clone(),
            None => Ownership::Clusters(Claim {
                owner: "pod network".to_owned(),
                evidence: "they lead into the cluster's pod subnet".to_owned(),
            }),
        });
    }
    let is_sibling = route.gateway.is_some()
        && subnets.iter().any(|subnet| {
            subnet.prefix_len() == route.destination.prefix_len()
                && within(subnet, subnet.prefix_len().saturating_sub(8), &route.destination)
        });
    (is_sibling || speaker.is_some()).then(|| {
        let why = "it may lead to another node's pods, but is not in a known pod subnet; a reboot clears it";
        Ownership::Retained(why.to_owned())
    })
}

/// Whether both lie in one of the blocks of 64 addresses that Calico hands to a node.
pub fn share_block(pod: &IpNet, other: &IpNet) -> bool {
    within(pod, pod.max_prefix_len() - 6, other)
}

fn within(around: &IpNet, prefix_len: u8, net: &IpNet) -> bool {
    IpNet::new(around.addr(), prefix_len).is_ok_and(|block| block.contains(net))
}
