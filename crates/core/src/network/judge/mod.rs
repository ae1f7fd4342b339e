//! Decides from an inventory and the evidence what reset removes and what it keeps.

mod files;
mod firewall;
mod links;
mod netfilter;
mod owners;
mod routes;

use owners::{Claim, Owners};

use super::{Action, Baseline, Evidence, Inventory, Removal};
use crate::Kept;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Verdicts {
    /// In the order in which they must run.
    pub removals: Vec<Removal>,
    pub kept: Vec<Kept>,
    pub needs_reboot: Vec<String>,
    /// Parts that could not be read.
    pub unknown: Vec<String>,
    /// Parts that cannot be checked because a tool is missing.
    pub unchecked: Vec<String>,
}

/// Judges the host as it will be once the kubelet's sandboxes are gone. A container that
/// `evidence` has not seen counts as someone else's.
pub fn judge(inventory: &Inventory, evidence: &Evidence, baseline: Option<&Baseline>) -> Verdicts {
    let owners = Owners::new(inventory, evidence, baseline);
    let mut verdicts = Verdicts { unknown: inventory.unknown(), ..Verdicts::default() };
    files::judge(&owners, &mut verdicts);
    let links = links::judge(&owners, &mut verdicts);
    routes::judge(&owners, &links, &mut verdicts);
    let sets_in_use = firewall::judge(&owners, &mut verdicts);
    netfilter::judge(&owners, &sets_in_use, &mut verdicts);
    verdicts.removals.sort_by_key(|removal| removal.action.rank());
    verdicts
}

impl Verdicts {
    fn remove(&mut self, claim: &Claim, action: Action) {
        let Claim { owner, evidence } = claim.clone();
        self.removals.push(Removal { owner, evidence, action });
    }

    /// One removal for each claim.
    fn remove_grouped<T>(&mut self, things: Vec<(Claim, T)>, action: impl Fn(Vec<T>) -> Action) {
        let mut groups: Vec<(Claim, Vec<T>)> = Vec::new();
        for (claim, thing) in things {
            match groups.iter_mut().find(|(other, _)| *other == claim) {
                Some((_, group)) => group.push(thing),
                None => groups.push((claim, vec![thing])),
            }
        }
        for (claim, group) in groups {
            self.remove(&claim, action(group));
        }
    }

    fn keep(&mut self, what: impl ToString, why: impl Into<String>) {
        self.kept.push(Kept::new(what, why));
    }

    fn doubt(&mut self, what: impl ToString, why: impl Into<String>) {
        self.kept.push(Kept::in_doubt(what, why));
    }

    /// Names things that no evidence ties to the cluster, in one line.
    fn keep_foreign(&mut self, noun: &str, things: Vec<impl std::fmt::Display>) {
        if !things.is_empty() {
            self.keep(super::removal::some(noun, things), NO_EVIDENCE);
        }
    }
}

const NO_EVIDENCE: &str = "nothing shows that the cluster made or used it";
