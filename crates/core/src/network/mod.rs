//! What a host's network holds, whose each part is, and what reset removes.
//!
//! An [`Inventory`] is one observation of the host. A [`Baseline`] is what is remembered from
//! before the host joined, and [`Evidence`] what is remembered from before reset's first change.
//! [`judge`] turns the three into [`Verdicts`]. `docs/pod-networks.md` gives the rules in prose.

mod baseline;
pub mod cni;
mod diagnosis;
mod evidence;
mod inventory;
pub mod iptables;
pub mod ipvs;
mod judge;
pub mod known;
mod removal;
#[cfg(test)]
mod tests;

pub use baseline::Baseline;
pub use evidence::{Evidence, Sandboxes};
pub use inventory::{
    Address, CacheEntry, CniFile, Hidden, Inventory, Ipset, Lease, LeaseDir, Link, Namespace,
    NftRule, NftTable, PolicyRule, Route, StateDir, Tool, link_for, node_address,
};
pub use judge::{Verdicts, judge};
pub use removal::{Action, Removal};

/// The loopback-only config that lets the runtime finish when the pod network's plugin cannot run.
/// Runtimes take the first file in byte order, and only a space or a control character sorts
/// before `!`.
pub const TEARDOWN_CONFIG_NAME: &str = "!kubetide-teardown.conflist";

/// What kube-proxy has made on this host, in any of its modes.
pub fn of_kube_proxy(inventory: &Inventory) -> Vec<Removal> {
    let mut removals =
        judge(inventory, &Evidence::gather(inventory, &Sandboxes::default()), None).removals;
    removals.retain(|removal| removal.owner == known::KUBE_PROXY.name);
    removals
}
