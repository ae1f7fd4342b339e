//! Steps that take a Node out of the cluster.

use std::time::Duration;

use super::{Summary, changes, waits};
use crate::base::words::{count, some_of};
use crate::facts::Pod;
use crate::kube::NodeName;

#[derive(Clone, Debug, PartialEq)]
pub enum NodeStep {
    /// Asks its agent to hand the floating address over, and to tell the balancers that it is leaving.
    ReleaseVip,
    /// Lets its agent hold the floating address again.
    AllowVip,
    AwaitHandOver,
    DeleteAgentEntry,
    Cordon,
    Uncordon,
    NoteMember(crate::etcd::MemberId),
    /// Waits until the pods are gone and at most `volumes_staying` volumes are attached.
    Drain {
        pods: Vec<Pod>,
        ignore_budgets: bool,
        volumes_staying: usize,
        limit: Duration,
    },
    /// Takes the node out of the `ClusterStatus` that kubeadm kept until 1.22.
    DeleteStatusEntry,
    Delete,
    /// Deletes the node's Lease, and the pod objects that no kubelet will ever confirm.
    DeleteLeftovers,
}

impl NodeStep {
    pub(super) fn summary(&self, node: &NodeName) -> Summary {
        let destroys = |kind, text: String| super::destroys(kind, format!("the Node {node}"), text);
        match self {
            Self::ReleaseVip => {
                changes("ask-agent-aside", format!("ask the agents to move API clients off {node}"))
            }
            Self::AllowVip => changes("recall-agent", format!("let API clients use {node} again")),
            Self::AwaitHandOver => {
                waits("await-hand-over", format!("wait for API clients to move off {node}"))
            }
            Self::DeleteAgentEntry => {
                changes("delete-agent-entry", format!("take {node} off the list of agents"))
            }
            Self::Cordon => changes("cordon", format!("cordon {node}")),
            Self::Uncordon => changes("uncordon", format!("uncordon {node}")),
            Self::NoteMember(_) => {
                changes("note-member", format!("note on {node} which etcd member it had"))
            }
            Self::Drain { pods, .. } => destroys(
                "drain",
                format!("evict {} from {node}: {}", count(pods.len(), "pod"), some_of(pods)),
            ),
            Self::DeleteStatusEntry => destroys(
                "delete-status-entry",
                format!("take {node} out of kubeadm-config's ClusterStatus"),
            ),
            Self::Delete => destroys("delete-node", format!("delete the Node {node}")),
            Self::DeleteLeftovers => destroys(
                "delete-node-remains",
                format!("delete the Lease and the remaining pods of {node}"),
            ),
        }
    }
}
