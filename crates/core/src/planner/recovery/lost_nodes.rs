//! What becomes of the Nodes of the lost members.

use std::collections::BTreeMap;

use crate::Kept;
use crate::base::words::some_of;
use crate::facts::Node;
use crate::kube::{ApiAccess, NodeName};
use crate::node::drain::pinned_work;
use crate::planner::remove::{Traces, steps_to_forget};
use crate::state::recovery::{HostState, Recovery};
use crate::step::RecoveryStep;

/// What the API says once it is back.
#[derive(Clone, Debug, Default)]
pub struct RecoveredCluster {
    pub nodes: Vec<Node>,
    /// For each of [`names_of_lost`].
    pub traces: BTreeMap<NodeName, Traces>,
}

/// A control plane's Node is known by its member's address. A name alone is trusted only where no
/// Node has it, since a killed run may have deleted the Node and not yet its traces.
pub fn names_of_lost(progress: &Recovery, nodes: &[Node]) -> BTreeMap<NodeName, HostState> {
    let mut names = BTreeMap::new();
    for lost in &progress.lost {
        let is_it = |node: &&Node| match lost.member.address() {
            Some(address) => node.addresses.contains(&address),
            None => node.name.as_str() == lost.member.name,
        };
        let found = nodes.iter().filter(|node| node.is_control_plane()).filter(is_it);
        let unclaimed =
            lost.member.name.parse().ok().filter(|name| nodes.iter().all(|it| it.name != *name));
        names.extend(found.map(|it| it.name.clone()).chain(unclaimed).map(|it| (it, lost.host)));
    }
    names.remove(&progress.node);
    names
}

pub(super) fn delete(
    progress: &Recovery,
    recovered_cluster: Option<&RecoveredCluster>,
    api: ApiAccess,
    kept: &mut Vec<Kept>,
) -> Option<RecoveryStep> {
    let mut members = Vec::from_iter(progress.lost.iter().map(|lost| lost.member.display_name()));
    members.retain(|name| name != progress.node.as_str());
    let Some(recovered_cluster) = recovered_cluster else {
        let is_any = !members.is_empty();
        return is_any.then_some(RecoveryStep::DeleteNodes { api, members, nodes: Vec::new() });
    };
    let mut nodes = Vec::new();
    for (name, host) in names_of_lost(progress, &recovered_cluster.nodes) {
        let node = recovered_cluster.nodes.iter().find(|node| node.name == name);
        let traces = recovered_cluster.traces.get(&name).cloned().unwrap_or_default();
        let pinned = node.map(|node| pinned_work(node, &traces.pods)).unwrap_or_default();
        let why = match host {
            HostState::KubeletRunning if node.is_some() => "its kubelet runs".into(),
            HostState::KubeletStopped if !pinned.is_empty() => {
                format!("its host is on, and may still be running {}", some_of(pinned))
            }
            _ => {
                let steps = steps_to_forget(node.is_some(), &traces);
                nodes.extend((!steps.is_empty()).then_some((name, steps)));
                continue;
            }
        };
        let why = format!("{why}\nonce it is off or reset: kubetide remove {name} --powered-off");
        kept.push(Kept::new(format!("the Node {name}"), why));
    }
    (!nodes.is_empty()).then_some(RecoveryStep::DeleteNodes { api, members, nodes })
}
