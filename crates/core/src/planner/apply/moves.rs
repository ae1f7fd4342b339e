//! Hosts that the file has at another address than the cluster.

use super::inventory::ListedHost;
use super::{PlanBuilder, drift, on};
use crate::config::ClusterFile;
use crate::config::hosts::Role;
use crate::etcd::EtcdUrl;
use crate::fleet::NodeReport;
use crate::fleet::{ClusterReport, Stage};
use crate::kube::Component;
use crate::plan::{After, Plan};
use crate::step::HostOrder;

/// A host with several interfaces may show one in its Node, and serve the API on another.
fn has_moved(file: &ClusterFile, listed: &ListedHost, cluster: Option<&ClusterReport>) -> bool {
    let (ListedHost { host, report }, node) =
        (listed, cluster.and_then(|it| it.node(listed.name())));
    let address = host.target.address;
    if report.stage != Stage::Member || !report.addresses.contains(&address) {
        return false;
    }
    let has_old = |node: &NodeReport| node.addresses.iter().any(|it| report.addresses.contains(it));
    let is_meant =
        |node: &&NodeReport| !(has_old(node) && drift::is_for_new_hosts(file, host.role));
    let is_unknown = node
        .filter(is_meant)
        .is_some_and(|node| !node.addresses.is_empty() && !node.addresses.contains(&address));
    let flag = |component, name| report.manifests.get(&component)?.flag(name);
    let Some(advertised) =
        flag(Component::ApiServer, "advertise-address").and_then(|it| it.parse().ok())
    else {
        return is_unknown;
    };
    // An advertised address may be one that the provider translates, which never is the host's.
    let bound = flag(Component::Etcd, "initial-advertise-peer-urls")
        .and_then(|it| EtcdUrl::list(it).next()?.address())
        .unwrap_or(advertised);
    let is_lost = !report.addresses.contains(&bound) && node.is_none_or(|node| node.is_down);
    report.is_moving || advertised != address && (is_unknown || is_lost)
}

fn order<'a>(listed: &ListedHost, peers: impl Iterator<Item = &'a ListedHost<'a>>) -> HostOrder {
    let address = listed.host.target.address.to_string();
    let peers = peers
        .filter(|it| it.name() != listed.name())
        .map(|it| format!("--peer={}={}", it.name(), it.host.target.address));
    HostOrder::command(
        "set-address",
        format!("move to {address}"),
        ["address".into(), "set".into(), address].into_iter().chain(peers),
    )
}

/// Returns whether there are any, since nothing else can be planned before them.
pub(super) fn control_planes(
    plan: &mut Plan,
    after: &After,
    file: &ClusterFile,
    hosts: &[ListedHost],
    cluster: Option<&ClusterReport>,
) -> bool {
    let moved = Vec::from_iter(
        hosts
            .iter()
            .filter(|it| it.host.role == Role::ControlPlane && has_moved(file, it, cluster)),
    );
    for listed in &moved {
        // Without a quorum, each needs the others to make one.
        let (after, peers) =
            if cluster.is_some() { (plan.end(), &[][..]) } else { (after.clone(), &moved[..]) };
        plan.then(&after, [on(&listed.host.target, order(listed, peers.iter().copied()))]);
    }
    if !moved.is_empty() {
        plan.replan();
        plan.warnings
            .push("the rest can be planned only once the control planes have moved".into());
    }
    !moved.is_empty()
}

impl PlanBuilder<'_> {
    /// After any change of the endpoint, which their kubelets need.
    pub(super) fn move_workers(&mut self, after: &After) {
        let cluster = Some(self.cluster);
        for listed in self
            .hosts
            .iter()
            .filter(|it| it.host.role == Role::Worker && has_moved(&self.apply.file, it, cluster))
        {
            self.order(after, &listed.host.target, order(listed, [].iter()), None);
        }
    }
}
