//! How apply rolls a change out across the nodes.
//!
//! It sets the pace. What is safe at the moment of each restart is the host's own decision, made
//! under the cluster's lock.

use super::{PlanBuilder, in_cluster};
use crate::config::hosts::Role;
use crate::etcd::quorum;
use crate::fleet::ClusterReport;
use crate::kube::NodeName;
use crate::plan::After;
use crate::plan::Plan;
use crate::step::ClusterOrder;
use crate::{Problem, problem};
use std::num::NonZeroUsize;

#[derive(Clone, Copy)]
pub(super) enum Pace {
    /// One at a time, each once all the others are healthy. One that is down does not wait: the
    /// change may be its fix, and theirs.
    ControlPlanes { has_peers: bool },
    /// So many at a time.
    Batches(usize),
}

/// Before a control plane is disturbed. One that is down does not wait: the change may be its fix.
pub fn gate(plan: &mut Plan, cluster: Option<&ClusterReport>, name: &NodeName) -> After {
    let has_peers = |it: &ClusterReport| {
        it.nodes.iter().any(|node| node.role == Role::ControlPlane && node.name != *name)
    };
    let waits =
        cluster.is_some_and(|it| has_peers(it) && it.node(name).is_none_or(|node| !node.is_down));
    plan.then(
        &plan.end(),
        waits.then(|| in_cluster(ClusterOrder::AwaitOthers { except: name.clone() })),
    )
}

/// How many workers are out of service at a time, unless the user says otherwise.
pub fn batch_size(given: Option<NonZeroUsize>, workers: usize) -> usize {
    given.map_or((workers / 10).max(1), usize::from)
}

impl PlanBuilder<'_> {
    pub(super) fn is_down(&self, name: &NodeName) -> bool {
        self.cluster.node(name).is_some_and(|node| node.is_down)
    }

    /// `change` adds one batch's steps. A batch that fails stops those after it.
    pub(super) fn roll_through<H>(
        &mut self,
        after: &After,
        hosts: &[H],
        name: impl Fn(&H) -> &NodeName,
        pace: Pace,
        mut change: impl FnMut(&mut Self, &After, &[H]) -> After,
    ) -> After {
        let (size, is_gated) = match pace {
            Pace::ControlPlanes { has_peers } => (1, has_peers),
            Pace::Batches(size) => (size, false),
        };
        hosts.chunks(size).fold(after.clone(), |done, batch| {
            let gate = ClusterOrder::AwaitOthers { except: name(&batch[0]).clone() };
            let is_gated = is_gated && !self.is_down(name(&batch[0]));
            let cleared = self.plan.then(&done, is_gated.then(|| in_cluster(gate)));
            change(self, &cleared, batch)
        })
    }
}

/// The first host would refuse too, but only after other steps have run.
pub fn check_members_can_restart(members: usize) -> Result<(), Problem> {
    if members <= 1 || members > quorum::majority(members) {
        return Ok(());
    }
    Err(problem!(QuorumAtRisk, "etcd would lose its quorum while one of its two members restarts")
        .next("first apply a file that changes only the hosts, to one or three control planes"))
}
