//! One observation of the host's network.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;

use super::cni::{Attachment, Network};
use super::iptables::Ruleset;
use super::{ipvs, known};
use crate::Fact;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    pub cni_files: Fact<Vec<CniFile>>,
    pub cache: Fact<Vec<CacheEntry>>,
    pub leases: Fact<Vec<LeaseDir>>,
    pub state_dirs: Fact<Vec<StateDir>>,
    /// Relative to the BPF file system's root.
    pub bpf_pins: Fact<Vec<String>>,
    pub links: Fact<Vec<Link>>,
    pub routes: Fact<Vec<Route>>,
    pub policy_rules: Fact<Vec<PolicyRule>>,
    pub namespaces: Fact<Vec<Namespace>>,
    /// One for each backend and address family that has tables.
    pub iptables: Vec<Fact<Ruleset>>,
    pub nft_tables: Fact<Vec<NftTable>>,
    pub ipsets: Fact<Vec<Ipset>>,
    pub ipvs: Fact<Vec<ipvs::Service>>,
    /// What the kernel holds and the host has no tool to read.
    pub hidden: Vec<Hidden>,
}

/// A part's contents; nothing when it is absent or unknown.
pub(super) fn items<T>(part: &Fact<Vec<T>>) -> &[T] {
    part.known().map_or(&[], Vec::as_slice)
}

impl Inventory {
    pub(super) fn rulesets(&self) -> impl Iterator<Item = &Ruleset> {
        self.iptables.iter().filter_map(Fact::known)
    }

    pub(super) fn lacks(&self, tool: Tool) -> bool {
        self.hidden.iter().any(|hidden| hidden.tool == tool)
    }

    pub(super) fn sees_all_iptables(&self) -> bool {
        !self.lacks(Tool::IptablesLegacy)
            && !self.lacks(Tool::IptablesNft)
            && self.iptables.iter().all(|ruleset| ruleset.why_unknown().is_none())
    }

    /// Whether a default route of the main table leads through it.
    pub(super) fn is_uplink(&self, link: &Link) -> bool {
        items(&self.routes).iter().any(|route| {
            route.is_default() && route.table == Route::MAIN_TABLE && route.link == Some(link.index)
        })
    }

    /// Each part that could not be read, with the reason.
    pub(super) fn unknown(&self) -> Vec<String> {
        let parts = [
            ("CNI configs", self.cni_files.why_unknown()),
            ("the CNI cache", self.cache.why_unknown()),
            ("address leases", self.leases.why_unknown()),
            ("state directories", self.state_dirs.why_unknown()),
            ("pinned BPF objects", self.bpf_pins.why_unknown()),
            ("interfaces", self.links.why_unknown()),
            ("routes", self.routes.why_unknown()),
            ("policy rules", self.policy_rules.why_unknown()),
            ("network namespaces", self.namespaces.why_unknown()),
            ("nftables", self.nft_tables.why_unknown()),
            ("ipsets", self.ipsets.why_unknown()),
            ("IPVS", self.ipvs.why_unknown()),
        ];
        let iptables = self.iptables.iter().map(|ruleset| ("iptables", ruleset.why_unknown()));
        let packages = (items(&self.cni_files).iter().map(|file| &file.package))
            .chain(items(&self.state_dirs).iter().map(|directory| &directory.package))
            .find_map(Fact::why_unknown);
        (parts.into_iter().chain(iptables).chain([("the package database", packages)]))
            .filter_map(|(part, why)| Some(format!("{part}: {}", why?)))
            .collect()
    }
}

/// An entry of a CNI config directory: a config, a credential or anything else.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CniFile {
    pub path: PathBuf,
    /// The package that owns it, under this name or the one it had before it was renamed.
    pub package: Fact<String>,
    /// Where it points, if it is a symbolic link.
    pub link_target: Option<PathBuf>,
    /// Of a config's content, to notice a change between the verdict and the removal.
    pub digest: Option<String>,
    pub network: Option<Network>,
}

impl CniFile {
    pub(super) fn name(&self) -> &str {
        self.path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// The path it had before a pod network renamed it, or else its own.
    pub fn original_path(&self) -> PathBuf {
        match known::renamer(self.name()) {
            Some((_, original)) => self.path.with_file_name(original),
            None => self.path.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct CacheEntry {
    pub path: PathBuf,
    pub attachment: Attachment,
}

/// Where the host-local plugin keeps one network's addresses.
#[derive(Clone, Debug, PartialEq)]
pub struct LeaseDir {
    pub path: PathBuf,
    pub network: String,
    pub leases: Vec<Lease>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    pub path: PathBuf,
    pub address: IpAddr,
    /// Empty if the plugin died while writing it.
    pub container: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StateDir {
    pub path: PathBuf,
    pub package: Fact<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// Such as `bridge` or `veth`. Hardware has none.
    pub kind: Option<String>,
    pub mac: Option<String>,
    /// The index of the bridge that it is a port of.
    pub controller: Option<u32>,
    pub addresses: Vec<Address>,
}

impl Link {
    pub(super) fn is(&self, kind: &str) -> bool {
        self.kind.as_deref() == Some(kind)
    }

    pub(super) fn global_addresses(&self) -> impl Iterator<Item = IpNet> {
        self.addresses.iter().filter(|address| address.global).map(|address| address.net)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Address {
    pub net: IpNet,
    pub global: bool,
    /// For IPv6, a temporary address.
    pub secondary: bool,
    pub deprecated: bool,
}

impl Address {
    /// Its subnet has no other address.
    pub fn is_alone(&self) -> bool {
        self.net.prefix_len() == self.net.max_prefix_len()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub table: u32,
    pub destination: IpNet,
    /// Of the first hop, as is `link`.
    pub gateway: Option<IpAddr>,
    pub link: Option<u32>,
    /// Who added it, by the numbers in `/etc/iproute2/rt_protos`.
    pub protocol: u8,
    /// Blackhole, unreachable or prohibit.
    pub discards: bool,
    pub metric: u32,
}

impl Route {
    pub const MAIN_TABLE: u32 = 254;

    pub(super) fn is_default(&self) -> bool {
        self.destination.prefix_len() == 0
    }

    /// Added by the kernel, a router advertisement or DHCP.
    pub(super) fn is_automatic(&self) -> bool {
        matches!(self.protocol, 2 | 9 | 16)
    }
}

/// Baselines hold this text, so it must not change.
impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.destination)?;
        if let Some(gateway) = self.gateway {
            write!(f, " via {gateway}")?;
        }
        if self.table != Self::MAIN_TABLE {
            write!(f, " table {}", self.table)?;
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct PolicyRule {
    pub priority: u32,
    /// With no prefix, it only tells the address family.
    pub source: IpNet,
    pub mark: Option<u32>,
    pub table: u32,
}

/// Baselines hold this text, so it must not change.
impl fmt::Display for PolicyRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "from {}", self.source)?;
        if let Some(mark) = self.mark {
            write!(f, " fwmark {mark:#x}")?;
        }
        write!(f, " lookup {}", self.table)
    }
}

/// A network namespace with a name under `/run/netns`.
#[derive(Clone, Debug, PartialEq)]
pub struct Namespace {
    pub name: String,
    pub inode: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NftTable {
    pub family: String,
    pub name: String,
    /// Read only for [`known::CNI_NFT_TABLES`].
    pub rules: Vec<NftRule>,
}

/// Baselines hold this text, so it must not change.
impl fmt::Display for NftTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.family, self.name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct NftRule {
    pub chain: String,
    pub handle: u64,
    pub comment: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ipset {
    pub name: String,
    /// Read only for the sets that [`ipvs::names_services`] picks.
    pub members: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hidden {
    pub tool: Tool,
    /// The chains or sets, if the kernel lists them.
    pub names: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    IptablesLegacy,
    IptablesNft,
    Ipset,
    Ipvsadm,
}

/// The node's own address: a global one of the default route's interface, IPv4 first. A router with
/// unnumbered interfaces keeps it on `lo`. What looks like a floating address is the last choice,
/// and the agent's, which is deprecated and alone in its subnet, is never chosen.
pub fn node_address(links: &[Link], routes: &[Route]) -> Option<IpAddr> {
    let mut defaults: Vec<_> = (routes.iter())
        .filter(|route| route.is_default() && route.table == Route::MAIN_TABLE && !route.discards)
        .collect();
    defaults.sort_by_key(|route| (route.destination.addr().is_ipv6(), route.metric));
    defaults.into_iter().find_map(|route| {
        let own = links.iter().filter(|link| Some(link.index) == route.link);
        own.chain(links.iter().filter(|link| link.name == "lo")).find_map(|link| {
            (link.addresses.iter())
                .filter(|address| address.global && !(address.deprecated && address.is_alone()))
                .filter(|address| {
                    address.net.addr().is_ipv6() == route.destination.addr().is_ipv6()
                })
                .min_by_key(|address| (address.deprecated, address.secondary, address.is_alone()))
                .map(|address| address.net.addr())
        })
    })
}

/// The interface on which to announce `address`: the one of that name, or else the one whose subnet
/// has it.
pub fn link_for<'a>(links: &'a [Link], address: IpAddr, name: Option<&str>) -> Option<&'a Link> {
    if let Some(name) = name {
        return links.iter().find(|link| link.name == name);
    }
    let fit = |link: &'a Link| {
        let subnets =
            link.global_addresses().filter(|net| net.addr() != address && net.contains(&address));
        Some((subnets.map(|net| net.prefix_len()).max()?, link))
    };
    let wired = links.iter().filter(|link| link.name != "lo");
    wired.rev().filter_map(fit).max_by_key(|(length, _)| *length).map(|(_, link)| link)
}
