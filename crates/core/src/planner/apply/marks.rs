//! The labels and taints of a host's Node.

use super::inventory::ListedHost;
use super::{PlanBuilder, in_cluster};
use crate::config::Taint;
use crate::config::hosts::Labels;
use crate::fleet::ClusterReport;
use crate::plan::After;
use crate::step::ClusterOrder;

impl PlanBuilder<'_> {
    /// `cluster` is unset for a host that has only just joined.
    pub(super) fn mark(
        &mut self,
        after: &After,
        listed: ListedHost,
        cluster: Option<&ClusterReport>,
    ) {
        let (name, applied) = (listed.name(), &self.cluster.applied);
        let node = cluster.and_then(|cluster| cluster.node(name));
        let mut labels = applied.labels(name).map(|key| (key.clone(), None)).collect::<Labels>();
        labels.extend(listed.host.labels.clone());
        labels.retain(|key, value| node.and_then(|node| node.labels.get(key)) != value.as_ref());
        let label =
            (!labels.is_empty()).then(|| ClusterOrder::Label { name: name.clone(), labels });

        let (wanted, present) = (&listed.host.taints, node.map_or(&[][..], |node| &node.taints));
        let is_dropped = |taint: &&Taint| {
            applied.has_taint(name, taint) && wanted.iter().all(|it| it.slot() != taint.slot())
        };
        let added = Vec::from_iter(
            wanted.iter().filter(|taint| !present.iter().any(|it| it.is(taint))).cloned(),
        );
        let removed = Vec::from_iter(present.iter().filter(is_dropped).cloned());
        let taint = (added.len() + removed.len() > 0).then(|| ClusterOrder::Taint {
            name: name.clone(),
            added,
            removed,
        });
        self.plan.then(after, label.into_iter().chain(taint).map(in_cluster));
    }
}
