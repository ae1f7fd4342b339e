//! What reset does to the host's network, as data.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::PathBuf;

use super::inventory::{CniFile, Lease, Link, Namespace, NftTable, PolicyRule, Route};
use super::iptables::{Edit, Flavor};
use super::ipvs;
use crate::base::words::{count, list};

#[derive(Clone, Debug, PartialEq)]
pub struct Removal {
    /// Such as "kube-proxy" or "pod network labnet". The same in every round.
    pub owner: String,
    pub evidence: String,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    EditIptables {
        flavor: Flavor,
        edits: Vec<Edit>,
    },
    /// Only the rules listed in the table.
    DeleteNftRules(NftTable),
    DeleteNftTables(Vec<NftTable>),
    DeleteIpvsServices(Vec<ipvs::Service>),
    DestroyIpsets(Vec<String>),
    DeletePolicyRules(Vec<PolicyRule>),
    DeleteRoutes(Vec<Route>),
    /// The addresses listed in an interface that cannot itself be deleted.
    DeleteAddresses(Link),
    DeleteLinks(Vec<Link>),
    DeleteNamespaces(Vec<Namespace>),
    /// The directory goes too if `whole`, unless it has gained a lease.
    DeleteLeases {
        directory: PathBuf,
        leases: Vec<Lease>,
        whole: bool,
    },
    DeleteCacheEntries(Vec<PathBuf>),
    DeleteDirs(Vec<PathBuf>),
    DeleteCredentials(Vec<PathBuf>),
    MoveConfigAside(CniFile),
    RestoreName(CniFile),
}

impl Action {
    /// References are removed before their targets, and the configs last: they say where leases
    /// are kept, and may hold a name that a renamed file wants back.
    pub(super) fn rank(&self) -> u8 {
        match self {
            Self::EditIptables { .. } | Self::DeleteNftRules(_) | Self::DeleteNftTables(_) => 0,
            Self::DeleteIpvsServices(_) => 1,
            Self::DestroyIpsets(_) => 2,
            Self::DeletePolicyRules(_) | Self::DeleteRoutes(_) => 3,
            Self::DeleteLinks(links) if !links.iter().any(|link| link.is("bridge")) => 4,
            Self::DeleteLinks(_) | Self::DeleteAddresses(_) | Self::DeleteNamespaces(_) => 5,
            Self::DeleteLeases { .. } | Self::DeleteCacheEntries(_) => 6,
            Self::DeleteDirs(_) | Self::DeleteCredentials(_) => 7,
            Self::MoveConfigAside(_) => 8,
            Self::RestoreName(_) => 9,
        }
    }
}

impl Removal {
    /// The trees that it deletes. Whatever is mounted below them must be unmounted first.
    pub fn directories(&self) -> Vec<PathBuf> {
        match &self.action {
            Action::DeleteDirs(directories) => directories.clone(),
            _ => Vec::new(),
        }
    }

    pub fn describe(&self) -> String {
        let deleted = match &self.action {
            Action::EditIptables { flavor, edits } => return describe_iptables(*flavor, edits),
            Action::MoveConfigAside(CniFile { path, link_target: Some(target), .. }) => {
                let (path, target) = (path.display(), target.display());
                return format!("move the symlink {path} aside; {target} stays");
            }
            Action::MoveConfigAside(file) => return format!("move {} aside", file.path.display()),
            Action::RestoreName(file) => {
                let original = file.original_path();
                return format!("rename {} back to {}", file.path.display(), original.display());
            }
            Action::DeleteNftRules(table) => {
                format!("{} from nftables table {table}", count(table.rules.len(), "rule"))
            }
            Action::DeleteNftTables(tables) => some("nftables table", tables),
            Action::DeleteIpvsServices(services) => some("IPVS service", services),
            Action::DestroyIpsets(sets) => some("ipset", sets),
            Action::DeletePolicyRules(rules) => some("policy rule", rules),
            Action::DeleteRoutes(routes) => some("route", routes),
            Action::DeleteAddresses(link) => {
                format!("{} from interface {}", first_few(link.global_addresses()), link.name)
            }
            Action::DeleteLinks(links) => some("interface", links.iter().map(|l| &l.name)),
            Action::DeleteNamespaces(namespaces) => {
                some("network namespace", namespaces.iter().map(|n| &n.name))
            }
            Action::DeleteLeases { directory, leases, .. } if leases.is_empty() => {
                format!("the unused lease directory {}", directory.display())
            }
            Action::DeleteLeases { directory, leases, whole: true } => {
                format!("{} ({})", directory.display(), count(leases.len(), "address lease"))
            }
            Action::DeleteLeases { directory, leases, whole: false } => {
                format!("{} in {}", count(leases.len(), "address lease"), directory.display())
            }
            Action::DeleteCacheEntries(entries) => count(entries.len(), "cached CNI result"),
            Action::DeleteDirs(paths) => some("directory", paths.iter().map(|p| p.display())),
            Action::DeleteCredentials(paths) => {
                some("credential", paths.iter().map(|path| path.display()))
            }
        };
        format!("delete {deleted}")
    }
}

fn describe_iptables(flavor: Flavor, edits: &[Edit]) -> String {
    // Several tables may each have a chain of one name, which an operator knows as one.
    let chains: BTreeSet<_> = edits.iter().flat_map(|edit| &edit.chains).collect();
    let emptied: BTreeSet<_> = edits.iter().flat_map(|edit| &edit.emptied).collect();
    let rules: usize = edits.iter().map(|edit| edit.rules.len()).sum();
    let mut parts = Vec::new();
    if !chains.is_empty() {
        let number = count(chains.len(), "iptables chain");
        parts.push(format!("delete {number} ({flavor}): {}", first_few(chains)));
    } else if rules > 0 {
        parts.push(format!("delete {} ({flavor})", count(rules, "iptables rule")));
    }
    if !emptied.is_empty() {
        parts.push(format!("empty {} ({flavor})", some("iptables chain", emptied)));
    }
    parts.join("; ")
}

/// "interface cni0", or "5 interfaces: a, b, c and 2 more".
pub(super) fn some(noun: &str, things: impl IntoIterator<Item: Display>) -> String {
    let things: Vec<_> = things.into_iter().collect();
    match things.as_slice() {
        [only] => format!("{noun} {only}"),
        _ => format!("{}: {}", count(things.len(), noun), first_few(things)),
    }
}

pub(super) fn first_few(things: impl IntoIterator<Item: Display>) -> String {
    const SHOWN: usize = 3;
    let things: Vec<_> = things.into_iter().collect();
    match things.len().saturating_sub(SHOWN) {
        0 => list(things),
        more => format!("{} and {more} more", list(&things[..SHOWN])),
    }
}
