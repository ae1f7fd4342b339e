//! What is left of an upgrade, as the hosts and their Nodes show it.

use std::cmp::Reverse;

use crate::config::hosts::Role;
use crate::fleet::{ClusterReport, NodeReport, Stage};
use crate::kube::KubernetesVersion;
use crate::planner::apply::Apply;
use crate::planner::apply::inventory::ListedHost;
use crate::planner::upgrade::skew;
use crate::render::images;
use crate::step::{NodeUpgrade, UpgradeScope};
use crate::{Problem, problem};

pub struct Backlog<'a> {
    /// What the cluster has stored.
    pub from: KubernetesVersion,
    pub to: KubernetesVersion,
    /// Each listed node, those that an earlier run has begun with first.
    pub nodes: Vec<NodeBacklog<'a>>,
}

pub struct NodeBacklog<'a> {
    pub listed: ListedHost<'a>,
    pub node: &'a NodeReport,
    /// Set if `upgrade apply` or `upgrade node` has yet to run there.
    pub upgrade: Option<NodeUpgrade>,
    pub replaces_kubelet: bool,
    /// Where no node is Ready, the cluster has no pod network, and none will be afterwards.
    pub must_be_ready: bool,
}

/// Whatever follows the three numbers is a vendor's, and differs between a cluster's components.
pub fn is_behind(version: Option<&KubernetesVersion>, to: &KubernetesVersion) -> bool {
    version.is_some_and(|version| version.release() < to.release())
}

impl<'a> Backlog<'a> {
    pub fn of(
        apply: &Apply,
        hosts: &[ListedHost<'a>],
        cluster: &'a ClusterReport,
    ) -> Result<Self, Problem> {
        let stored = cluster.stored.read()?;
        let from = stored.kubernetes_version.clone();
        let to = apply.file.version.clone().unwrap_or_else(|| from.clone());
        if to < from {
            return Err(problem!(
                Unsupported,
                "the cluster is at {from}, and apply does not downgrade it to {to}"
            )
            .next(format!("give the file the kubernetesVersion {from}")));
        }
        let members = hosts.iter().filter(|listed| listed.report.stage == Stage::Member);
        let mut members = Vec::from_iter(
            members.filter_map(|listed| Some((*listed, cluster.node(listed.name())?))),
        );
        let servers = members.iter().filter_map(|(listed, _)| listed.report.api_version.as_ref());
        let old_servers = servers.filter(|version| is_behind(Some(version), &to));
        for old in old_servers.chain((from != to).then_some(&from)) {
            skew::check(old, &to)?;
        }
        for (ListedHost { host, report }, _) in &members {
            if let Some(other) = report.unfinished_upgrade().filter(|other| **other != to) {
                return Err(problem!(Unfinished, "its upgrade to {other} did not finish")
                    .of(&host.target)
                    .next(format!(
                        "give the file {other}; or run there: kubetide upgrade apply {from}"
                    )));
            }
        }
        members.sort_by_key(|(listed, node)| {
            let is_ahead = listed.report.api_version.as_ref().is_some_and(|it| *it > from);
            Reverse((
                listed.report.unfinished_upgrade().is_some(),
                node.upgrading_to.is_some(),
                is_ahead,
            ))
        });

        let has_network = cluster.nodes.iter().any(|node| node.ready);
        let is_begun = |node: &NodeReport| node.upgrading_to.as_ref() == Some(&to);
        // No kubelet is upgraded before the last control plane is done.
        let planes_are_done = members.iter().any(|(_, node)| is_begun(node));
        // etcd reaches its next minor release first on the last control plane, once all are ready
        // for it. The others then need a second upgrade.
        let etcd_of = |listed: &ListedHost| {
            listed.report.etcd_version.as_ref().map(KubernetesVersion::series)
        };
        let wanted = stored.etcd.local().and_then(|it| images::etcd(&stored, it).version());
        let reached = members.iter().filter_map(|(listed, _)| etcd_of(listed)).max();
        let due_etcd = reached
            .min(wanted.as_ref().map(KubernetesVersion::series))
            .filter(|_| apply.file.upgrades_etcd());
        let mut has_to_store = from != to;
        let mut nodes = Vec::new();
        for (listed, node) in members {
            let mut progress = NodeBacklog {
                listed,
                node,
                upgrade: None,
                replaces_kubelet: false,
                must_be_ready: has_network,
            };
            let is_old = is_behind(node.version.as_ref(), &to);
            progress.replaces_kubelet = (apply.install_kubelet.is_some()
                || listed.report.owns_kubelet())
                && (is_old || node.upgrading_to.is_some() && !progress.is_sound());
            // Nothing shows whether a node's command ran to its end, so it is repeated if in doubt.
            let reach = match listed.host.role {
                Role::Worker => {
                    (progress.replaces_kubelet && !is_begun(node)).then_some(UpgradeScope::Worker)
                }
                Role::ControlPlane if std::mem::take(&mut has_to_store) => {
                    Some(UpgradeScope::Cluster)
                }
                Role::ControlPlane => (from != to
                    || progress.is_interrupted()
                    || is_behind(listed.report.api_version.as_ref(), &to)
                    || etcd_of(&listed).is_some_and(|own| Some(own) < due_etcd)
                    || progress.replaces_kubelet && !planes_are_done)
                    .then_some(UpgradeScope::ControlPlane),
            };
            progress.upgrade = reach.map(|reach| NodeUpgrade {
                to: to.clone(),
                reach,
                file: apply.file.for_upgrade(listed.host.role),
                manifest_edits: apply.manifest_edits,
            });
            nodes.push(progress);
        }
        Ok(Self { from, to, nodes })
    }

    pub fn is_empty(&self) -> bool {
        self.from == self.to && !self.nodes.iter().any(NodeBacklog::is_due)
    }

    pub fn of_role(&self, role: Role) -> impl Iterator<Item = &NodeBacklog<'a>> {
        self.nodes.iter().filter(move |progress| progress.listed.host.role == role)
    }
}

impl NodeBacklog<'_> {
    pub fn is_due(&self) -> bool {
        self.upgrade.is_some() || self.is_out_of_service()
    }

    /// Whether its own command was killed on the host, with some manifests replaced.
    pub fn is_interrupted(&self) -> bool {
        self.listed.report.unfinished_upgrade().is_some()
    }

    /// Whether it is to be drained, or an earlier run has drained it.
    pub fn is_out_of_service(&self) -> bool {
        self.replaces_kubelet || self.node.upgrading_to.is_some()
    }

    pub fn is_sound(&self) -> bool {
        !self.node.is_silent && (self.node.ready || !self.must_be_ready)
    }
}
