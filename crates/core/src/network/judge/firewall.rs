//! iptables chains and rules.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::Verdicts;
use super::owners::{Claim, Owners, Ownership};
use crate::network::baseline::chain_key;
use crate::network::inventory::items;
use crate::network::iptables::{Edit, Flavor, Rule, Table};
use crate::network::removal::some;
use crate::network::{Action, known};

/// Chains that a reference plugin keeps for all of its users together.
struct Shared {
    plugin: &'static str,
    /// These hold one rule for each container, or the operator's own.
    lists: &'static [&'static str],
    /// These hold the same rules for everyone.
    fixed: &'static [&'static str],
}

const SHARED: [Shared; 2] = [
    Shared {
        plugin: "portmap",
        lists: &["CNI-HOSTPORT-DNAT", "CNI-HOSTPORT-SNAT"],
        fixed: &["CNI-HOSTPORT-MASQ", "CNI-HOSTPORT-SETMARK"],
    },
    Shared { plugin: "firewall", lists: &["CNI-FORWARD", "CNI-ADMIN"], fixed: &[] },
];

const PER_CONTAINER: &[&str] = &["CNI-#", "CNI-DN-#", "CNI-SN-#"];

/// Shared and per-container chains have one claim so that they go in one transaction. Only a
/// comment in the shared chain says whose a `CNI-DN-` chain is.
const BY_PLUGINS: &str = "the CNI plugins made them for the kubelet's sandboxes alone";

/// Returns the ipsets that the remaining rules refer to.
pub fn judge(owners: &Owners, verdicts: &mut Verdicts) -> BTreeSet<String> {
    let mut sets_in_use = BTreeSet::new();
    for ruleset in owners.inventory.rulesets() {
        let flavor = ruleset.flavor;
        let mut edits = Vec::new();
        let mut staying: BTreeMap<Option<String>, BTreeSet<&str>> = BTreeMap::new();
        for table in &ruleset.tables {
            let mut case = Case::new(table);
            case.claim_products(owners);
            case.claim_containers(owners);
            case.claim_shared(owners, flavor);
            let pinned = case.pinned();
            edits.extend(case.edits(&pinned));
            for (rule, _) in case.staying_rules() {
                sets_in_use.extend(rule.values(&["--match-set", "--add-set", "--del-set"]));
            }
            for chain in &table.chains {
                let why = match owners.by_name(|row| row.chains, chain) {
                    _ if pinned.contains(chain.as_str()) => Some(
                        "it is the cluster's, but is only flushed because a foreign rule jumps to it"
                            .to_owned(),
                    ),
                    _ if case.chains.contains_key(chain.as_str()) => continue,
                    Some(Ownership::Retained(why)) => Some(why.clone()),
                    _ => None,
                };
                staying.entry(why).or_default().insert(chain);
            }
        }
        verdicts.remove_grouped(edits, |edits| Action::EditIptables { flavor, edits });
        for (why, chains) in staying {
            let what = format!("{} ({flavor})", some("iptables chain", chains));
            match why {
                Some(why) => verdicts.doubt(what, why),
                None => verdicts.keep(what, "not known to be the cluster's alone"),
            }
        }
    }
    sets_in_use
}

/// One table, and what has been claimed in it so far.
struct Case<'a> {
    table: &'a Table,
    /// Each rule's target, in the table's order.
    targets: Vec<Option<String>>,
    chains: BTreeMap<&'a str, Claim>,
    /// By position.
    rules: BTreeMap<usize, Claim>,
}

impl<'a> Case<'a> {
    fn new(table: &'a Table) -> Self {
        let targets = table.rules.iter().map(Rule::target).collect();
        Self { table, targets, chains: BTreeMap::new(), rules: BTreeMap::new() }
    }

    fn is_built_in(&self, chain: &str) -> bool {
        !self.table.chains.contains(chain)
    }

    fn claim_products(&mut self, owners: &Owners) {
        for chain in &self.table.chains {
            if let Some(Ownership::Clusters(claim)) = owners.by_name(|row| row.chains, chain) {
                self.chains.insert(chain, claim.clone());
            }
        }
        for (at, rule) in self.table.rules.iter().enumerate() {
            if self.is_built_in(&rule.chain)
                && let Some(Ownership::Clusters(claim)) =
                    owners.by_name(|row| row.rules, &rule.spec)
            {
                self.rules.insert(at, claim.clone());
            }
        }
    }

    fn claim_containers(&mut self, owners: &Owners) {
        let claim = Claim::pods(BY_PLUGINS);
        let addresses = pod_addresses(owners);
        for (at, rule) in self.table.rules.iter().enumerate() {
            if self.chains.contains_key(rule.chain.as_str()) {
                continue;
            }
            // The firewall plugin writes no comment, only the container's address.
            let admits_pod = rule.chain == "CNI-FORWARD"
                && (rule.values(&["-s", "-d"]).iter().filter_map(|net| net.parse().ok()))
                    .any(|net: IpNet| net == net.addr().into() && addresses.contains(&net.addr()));
            if admits_pod || rule.container().is_some_and(|(net, id)| owners.was_pod(&net, &id)) {
                self.rules.insert(at, claim.clone());
                let chains = self.targets[at].iter().chain([&rule.chain]);
                for chain in chains.filter_map(|chain| self.table.chains.get(chain)) {
                    if known::any_matches(PER_CONTAINER, chain) {
                        self.chains.insert(chain, claim.clone());
                    }
                }
            }
        }
    }

    fn claim_shared(&mut self, owners: &Owners, flavor: Flavor) {
        for Shared { plugin, lists, fixed } in SHARED {
            let is_member = |chain: &str| lists.contains(&chain) || fixed.contains(&chain);
            let members: Vec<_> =
                self.table.chains.iter().filter(|chain| is_member(chain)).collect();
            let ours = owners.descriptions().any(|(network, _)| network.plugins.contains(plugin));
            let theirs = owners.foreign_attachments().any(|a| a.network.plugins.contains(plugin))
                || self.staying_rules().any(|(rule, target)| match target.is_some_and(is_member) {
                    true => !is_member(&rule.chain) && !self.is_built_in(&rule.chain),
                    false => lists.contains(&rule.chain.as_str()),
                });
            let older = members.iter().any(|chain| {
                owners
                    .predates(|b| &b.chains, &chain_key(flavor, &self.table.name, chain))
                    .is_some()
            });
            if ours && !theirs && !older {
                let claim = Claim::pods(BY_PLUGINS);
                self.chains
                    .extend(members.into_iter().map(|chain| (chain.as_str(), claim.clone())));
            }
        }
    }

    /// The claim on a rule outside the claimed chains: its own, or that on the chain it hooks in.
    fn claim_on(&self, at: usize) -> Option<&Claim> {
        let hooked = self.targets[at].as_deref().and_then(|target| self.chains.get(target));
        hooked.filter(|_| self.is_built_in(&self.table.rules[at].chain)).or(self.rules.get(&at))
    }

    fn staying_rules(&self) -> impl Iterator<Item = (&'a Rule, Option<&str>)> {
        (self.table.rules.iter().enumerate())
            .filter(|(at, rule)| {
                !self.chains.contains_key(rule.chain.as_str()) && self.claim_on(*at).is_none()
            })
            .map(|(at, rule)| (rule, self.targets[at].as_deref()))
    }

    /// Claimed chains that cannot be deleted without editing someone else's chain.
    fn pinned(&self) -> BTreeSet<&str> {
        let targets = self.staying_rules().filter_map(|(_, target)| target);
        targets.filter(|target| self.chains.contains_key(target)).collect()
    }

    fn edits(&self, pinned: &BTreeSet<&str>) -> Vec<(Claim, Edit)> {
        let mut edits: BTreeMap<&Claim, Edit> = BTreeMap::new();
        for (chain, claim) in self.chains.iter().filter(|(chain, _)| !pinned.contains(*chain)) {
            edits.entry(claim).or_default().chains.insert((*chain).to_owned());
        }
        for (at, rule) in self.table.rules.iter().enumerate() {
            let target = self.targets[at].as_deref().and_then(|target| self.chains.get(target));
            let Some(holder) = self.chains.get(rule.chain.as_str()) else {
                // The rule must be deleted before the chain that it jumps to.
                if let Some(claim) = self.claim_on(at) {
                    edits.entry(target.unwrap_or(claim)).or_default().rules.push(rule.clone());
                }
                continue;
            };
            if pinned.contains(rule.chain.as_str()) {
                edits.entry(holder).or_default().emptied.insert(rule.chain.clone());
            }
            // A jump from one owner's chain to another's is listed with both, so either may go first.
            if let Some(claim) = target.filter(|claim| *claim != holder) {
                edits.entry(claim).or_default().rules.push(rule.clone());
            }
        }
        let named = |edit| Edit { table: self.table.name.clone(), ..edit };
        edits.into_iter().map(|(claim, edit)| (claim.clone(), named(edit))).collect()
    }
}

/// The addresses that pods had, less any that have since gone to another container.
fn pod_addresses(owners: &Owners) -> BTreeSet<IpAddr> {
    let leases = items(&owners.inventory.leases).iter().flat_map(|directory| &directory.leases);
    let leased = leases.filter(|lease| !owners.is_pod(&lease.container)).map(|lease| lease.address);
    let attached = owners.foreign_attachments().flat_map(|a| &a.addresses).map(IpNet::addr);
    let reused: BTreeSet<_> = attached.chain(leased).collect();
    let had =
        owners.pod_attachments().flat_map(|attachment| &attachment.addresses).map(IpNet::addr);
    had.filter(|address| !reused.contains(address)).collect()
}
