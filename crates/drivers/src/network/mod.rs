//! Observing the host's network, and removing what the cluster added to it.

mod announce;
mod cni;
mod floating;
pub mod forward;
mod ipset;
mod iptables;
mod ipvs;
mod namespaces;
mod netlink;
mod nfnetlink;
mod nft;
mod raw_netlink;
mod sockets;

use std::fmt::Display;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kubetide_core::network::{Action, Inventory, Link, Removal, node_address};
use kubetide_core::{Fact, Problem, problem};

use crate::delete;
pub use floating::{Floating, Place, Unbound};
use netlink::Netlink;

/// For each netfilter command. Tens of thousands of Services take about this long to load.
const LIMIT: Duration = Duration::from_secs(60);

/// Writes nothing and creates no table.
pub async fn observe(cni_config_dirs: &[PathBuf]) -> Inventory {
    let (cni_files, state_dirs) = cni::files_and_dirs(cni_config_dirs).await;
    let mut hidden = Vec::new();
    Inventory {
        cache: Fact::from_result(cni::cache()),
        leases: Fact::from_result(cni::leases(cni_files.known().map_or(&[], Vec::as_slice))),
        cni_files,
        state_dirs,
        bpf_pins: Fact::from_result(cni::bpf_pins()),
        links: Fact::from_result(links().await),
        routes: Fact::from_result(async { Netlink::open()?.routes().await }.await),
        policy_rules: Fact::from_result(async { Netlink::open()?.policy_rules().await }.await),
        namespaces: Fact::from_result(namespaces::list()),
        iptables: iptables::observe(&mut hidden).await,
        nft_tables: Fact::from_lookup(nft::observe()),
        ipsets: Fact::from_lookup(ipset::observe(&mut hidden).await),
        ipvs: Fact::from_lookup(ipvs::observe(&mut hidden)),
        hidden,
    }
}

/// Only the CNI configs, interfaces and routes, which are quick to read in a cluster of any size.
pub async fn outline(cni_config_dirs: &[PathBuf]) -> Inventory {
    Inventory {
        cni_files: cni::files_and_dirs(cni_config_dirs).await.0,
        links: Fact::from_result(links().await),
        routes: Fact::from_result(async { Netlink::open()?.routes().await }.await),
        ..Inventory::default()
    }
}

/// What is already gone is no error. Configs are moved to below `aside`, under their full path.
pub async fn remove(removal: &Removal, aside: &Path) -> Result<(), Problem> {
    match &removal.action {
        Action::EditIptables { flavor, edits } => iptables::edit(*flavor, edits).await,
        Action::DeleteNftRules(table) => nft::delete_rules(table),
        Action::DeleteNftTables(tables) => nft::delete_tables(tables),
        Action::DeleteIpvsServices(services) => ipvs::delete(services).await,
        Action::DestroyIpsets(sets) => ipset::destroy(sets).await,
        Action::DeletePolicyRules(rules) => Netlink::open()?.delete_policy_rules(rules).await,
        Action::DeleteRoutes(routes) => Netlink::open()?.delete_routes(routes).await,
        Action::DeleteAddresses(link) => Netlink::open()?.delete_addresses(link).await,
        Action::DeleteLinks(links) => Netlink::open()?.delete_links(links).await,
        Action::DeleteNamespaces(list) => all(list.iter().map(namespaces::delete)),
        Action::DeleteLeases { directory, leases, whole } => {
            cni::delete_leases(directory, leases, *whole)
        }
        Action::DeleteCacheEntries(paths)
        | Action::DeleteDirs(paths)
        | Action::DeleteCredentials(paths) => {
            all(paths.iter().map(|path| Ok(delete::remove(path)?)))
        }
        Action::MoveConfigAside(file) => cni::move_aside(file, aside),
        Action::RestoreName(file) => cni::restore_name(file),
    }
}

/// The node's address when none is configured. `None` if the host has no default route.
pub async fn default_address() -> Result<Option<IpAddr>, Problem> {
    let netlink = Netlink::open()?;
    Ok(node_address(&netlink.links().await?, &netlink.routes().await?))
}

pub async fn default_ipv6_address() -> Result<Option<IpAddr>, Problem> {
    let netlink = Netlink::open()?;
    let mut routes = netlink.routes().await?;
    routes.retain(|route| route.destination.addr().is_ipv6());
    Ok(node_address(&netlink.links().await?, &routes))
}

pub async fn links() -> Result<Vec<Link>, Problem> {
    Netlink::open()?.links().await
}

/// Every address of every interface, loopback included.
pub async fn addresses() -> Result<Vec<IpAddr>, Problem> {
    let links = links().await?;
    Ok(links.iter().flat_map(|link| &link.addresses).map(|address| address.net.addr()).collect())
}

/// For `map_err`: names what the kernel was asked to do.
fn kernel(action: impl Into<String>) -> impl FnOnce(io::Error) -> Problem {
    move |cause| problem!(Io, "cannot {}: {cause}", action.into())
}

fn changed(what: impl Display) -> Problem {
    problem!(Changed, "{what} changed after the plan was made, and was left alone")
}

/// Makes every attempt, and reports the first that failed.
fn all(attempts: impl IntoIterator<Item = Result<(), Problem>>) -> Result<(), Problem> {
    let failures: Vec<_> = attempts.into_iter().filter_map(Result::err).collect();
    failures.into_iter().next().map_or(Ok(()), Err)
}
