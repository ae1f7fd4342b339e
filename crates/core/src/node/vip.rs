//! The floating address (VIP) leaves a node before its API server does, and may come back after.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::NodeFacts;
use crate::Fact;
use crate::agent::lease::Lease;
use crate::kube::OUT_OF_SERVICE;
use crate::kube::{LEAVING_ANNOTATION, NodeName};
use crate::step::NodeStep;

pub const RELEASE: [NodeStep; 2] = [NodeStep::ReleaseVip, NodeStep::AwaitHandOver];

/// Whether another node's agent could hold the VIP. An agent whose API server is down cannot say so
/// in the Lease, so only those with a ready one count.
pub fn has_successor(lease: &Lease, name: &NodeName, ready_apis: &BTreeSet<IpAddr>) -> bool {
    lease.others(name).any(|it| it.state.is_candidate() && ready_apis.contains(&it.api.ip()))
}

/// The request is a write, through the node's own API server.
pub(super) fn can_release(node: &NodeFacts) -> bool {
    let is_ready = node.api.is_some_and(|api| node.ready_apis.contains(&api.ip()));
    let lease = node.agents.as_ref().filter(|_| is_ready && takes_writes(node));
    lease.is_some_and(|lease| {
        lease.entry(&node.name).is_some_and(|own| own.state.is_candidate())
            && has_successor(lease, &node.name, &node.ready_apis)
    })
}

/// Whether a restart, rather than `remove` or a drain, has released the VIP. While the API is down,
/// a node that `is_restarting` is assumed to have released it.
pub(super) fn was_released(node: &NodeFacts, is_restarting: bool) -> bool {
    let is_marked = match &node.object {
        Fact::Known(object) => {
            let has = |key| object.annotations.contains_key(key);
            has(LEAVING_ANNOTATION) && !OUT_OF_SERVICE.into_iter().any(has)
        }
        _ => node.has_agent && is_restarting,
    };
    is_marked && node.api.is_some() && takes_writes(node)
}

fn takes_writes(node: &NodeFacts) -> bool {
    node.etcd.as_ref().is_none_or(|member| !member.has_alarm)
}
