//! nftables, ipsets, IPVS, and what cannot be checked because a tool is missing.

use std::collections::BTreeSet;

use super::Verdicts;
use super::owners::{Claim, Owners, Ownership};
use crate::network::inventory::items;
use crate::network::known::{self, Product};
use crate::network::removal::{first_few, some};
use crate::network::{Action, Evidence, NftRule, NftTable, Tool};

/// The tables behind iptables-nft, whose chains are judged one by one.
const IPTABLES_TABLES: &[&str] = &["filter", "nat", "mangle", "raw", "security"];

/// A comment is cut at 128 bytes, which may cut the ID. This much of it is still unique.
const SHORTEST_ID: usize = 12;

pub fn judge(owners: &Owners, sets_in_use: &BTreeSet<String>, verdicts: &mut Verdicts) {
    let iptables_hidden = hidden(owners, verdicts);
    nftables(owners, verdicts);
    ipsets(owners, sets_in_use, iptables_hidden, verdicts);
    ipvs(owners, verdicts);
}

fn nftables(owners: &Owners, verdicts: &mut Verdicts) {
    let (mut deleted, mut foreign) = (Vec::new(), Vec::new());
    for table in items(&owners.inventory.nft_tables) {
        match owners.by_name(|row| row.nft_tables, &table.name) {
            Some(Ownership::Clusters(claim)) => deleted.push((claim.clone(), table.clone())),
            Some(Ownership::Retained(why)) => {
                verdicts.doubt(format!("nftables table {table}"), why)
            }
            None if table.family.starts_with("ip")
                && IPTABLES_TABLES.contains(&table.name.as_str()) => {}
            None => foreign.push(table),
        }
        let rules: Vec<_> =
            table.rules.iter().filter(|rule| is_pods(owners, rule)).cloned().collect();
        if !rules.is_empty() {
            let claim = Claim::pods("their comments name the kubelet's sandboxes");
            verdicts.remove(&claim, Action::DeleteNftRules(NftTable { rules, ..table.clone() }));
        }
    }
    verdicts.remove_grouped(deleted, Action::DeleteNftTables);
    verdicts.keep_foreign("nftables table", foreign);
}

/// portmap's comment is the container's ID, and that of the masquerade rules ends with it.
fn is_pods(owners: &Owners, rule: &NftRule) -> bool {
    let id = rule.comment.rsplit(' ').next().unwrap_or_default();
    id.len() >= SHORTEST_ID && owners.pods.iter().any(|pod| pod.starts_with(id))
}

fn ipsets(
    owners: &Owners,
    in_use: &BTreeSet<String>,
    iptables_hidden: bool,
    verdicts: &mut Verdicts,
) {
    let blind =
        iptables_hidden || owners.inventory.iptables.iter().any(|r| r.why_unknown().is_some());
    let (mut deleted, mut held, mut others) = (Vec::new(), Vec::new(), Vec::new());
    for set in items(&owners.inventory.ipsets) {
        match owners.by_name(|row| row.ipsets, &set.name) {
            Some(Ownership::Clusters(claim)) if !blind && !in_use.contains(&set.name) => {
                deleted.push((claim.clone(), set.name.clone()));
            }
            Some(_) => held.push(&set.name),
            None => others.push(&set.name),
        }
    }
    verdicts.remove_grouped(deleted, Action::DestroyIpsets);
    verdicts.keep_foreign("ipset", others);
    if !held.is_empty() {
        verdicts.doubt(some("ipset", held), "rules that stay refer to it, or may");
    }
}

fn ipvs(owners: &Owners, verdicts: &mut Verdicts) {
    let (ours, others): (Vec<_>, Vec<_>) =
        items(&owners.inventory.ipvs).iter().partition(|service| {
            owners.evidence.ipvs_services.contains(service)
                && owners.had(|baseline| &baseline.ipvs_services, &service.to_string())
                    != Some(true)
        });
    verdicts.keep_foreign("IPVS service", others);
    if ours.is_empty() {
        return;
    }
    if owners.inventory.lacks(Tool::Ipvsadm) {
        let services = some("IPVS service", ours);
        verdicts
            .needs_reboot
            .push(format!("ipvsadm is not installed, so only a reboot clears {services}"));
    } else {
        let evidence = "they are on the service proxy's interface or in its ipsets".to_owned();
        let claim = Claim { owner: known::KUBE_PROXY.owner(), evidence };
        verdicts.remove(&claim, Action::DeleteIpvsServices(ours));
    }
}

/// Returns whether iptables rules of the cluster's may be out of sight.
fn hidden(owners: &Owners, verdicts: &mut Verdicts) -> bool {
    let mut iptables_hidden = false;
    for hidden in &owners.inventory.hidden {
        let (tool, things, column): (_, _, fn(&Product) -> &[&str]) = match hidden.tool {
            Tool::IptablesLegacy => ("iptables-legacy", "legacy iptables chains", |row| row.chains),
            Tool::IptablesNft => ("iptables-nft", "iptables chains", |row| row.chains),

            Tool::Ipset => ("ipset", "ipsets", |row| row.ipsets),
            Tool::Ipvsadm => continue,
        };
        let is_ours =
            |name: &&String| owners.by_name(column, name).is_some_and(|s| s.claim().is_some());
        let found = match &hidden.names {
            Some(names) if !names.iter().any(|name| is_ours(&name)) => continue,
            Some(names) => {
                format!("remain ({})", first_few(BTreeSet::from_iter(names.iter().filter(is_ours))))
            }
            None => "may remain".to_owned(),
        };
        iptables_hidden |= matches!(hidden.tool, Tool::IptablesLegacy | Tool::IptablesNft);
        // Where no cluster has left a trace, rules that cannot be read are no reason to reboot.
        let is_likely = hidden.names.is_some() || *owners.evidence != Evidence::default();
        let list = if is_likely { &mut verdicts.needs_reboot } else { &mut verdicts.unchecked };
        list.push(format!(
            "{things} of the cluster's {found}: install {tool} and run reset again, or reboot"
        ));
    }
    iptables_hidden
}
