//! What the host had before it joined. It only ever protects: being absent from it proves nothing.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::inventory::Inventory;
use super::iptables::Flavor;
use super::known;
use crate::Fact;

/// A router may have a million routes. A longer list than this is recorded as not known.
const MOST_NAMES: usize = 2000;

/// `None` means that the part is not known, which is not the same as empty.
pub(super) type Names = Option<BTreeSet<String>>;

/// Names only: rules and file contents may hold secrets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Baseline {
    pub cni_files: Names,
    #[serde(rename = "stateFolders")]
    pub state_dirs: Names,
    pub links: Names,
    pub routes: Names,
    pub policy_rules: Names,
    pub chains: Names,
    pub nft_tables: Names,
    pub ipvs_services: Names,
}

impl Inventory {
    pub fn baseline(&self) -> Baseline {
        let chains = self.rulesets().flat_map(|ruleset| {
            ruleset.tables.iter().flat_map(|table| {
                (table.chains.iter())
                    .filter(|chain| !known::any_matches(known::KUBE_PROXY.chains, chain))
                    .map(|chain| chain_key(ruleset.flavor, &table.name, chain))
            })
        });
        Baseline {
            cni_files: names(&self.cni_files, |file| Some(file.path.display().to_string())),
            state_dirs: names(&self.state_dirs, |dir| Some(dir.path.display().to_string())),
            links: names(&self.links, |link| Some(link.name.clone())),
            routes: names(&self.routes, |route| (!route.is_automatic()).then(|| route.to_string())),
            policy_rules: names(&self.policy_rules, |rule| Some(rule.to_string())),
            chains: bounded(chains).filter(|_| self.sees_all_iptables()),
            nft_tables: names(&self.nft_tables, |table| Some(table.to_string())),
            ipvs_services: names(&self.ipvs, |service| Some(service.to_string())),
        }
    }
}

pub(super) fn chain_key(flavor: Flavor, table: &str, chain: &str) -> String {
    format!("{flavor}, {table}, {chain}")
}

fn names<T>(part: &Fact<Vec<T>>, name: impl Fn(&T) -> Option<String>) -> Names {
    match part {
        Fact::Known(items) => bounded(items.iter().filter_map(name)),
        Fact::Absent => Some(BTreeSet::new()),
        Fact::Unknown(_) => None,
    }
}

fn bounded(names: impl Iterator<Item = String>) -> Names {
    Some(names.collect::<BTreeSet<_>>()).filter(|names| names.len() <= MOST_NAMES)
}
