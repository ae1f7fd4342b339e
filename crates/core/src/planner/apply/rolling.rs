//! How apply rolls a change out across the nodes.
//!
//! It sets the pace. What is safe at the moment of each restart is the host's own decision, made
//! under the cluster's lock.

use super::{PlanBuilder, in_cluster};
use crate::etcd::quorum;
use crate::kube::NodeName;
use crate::plan::After;
use crate::step::ClusterOrder;
use crate::{Problem, problem};

#[derive(Clone, Copy)]
pub(super) enum Pace {
    /// One at a time, each once all the others are healthy. One that is down does not wait: the
    /// change may be its fix, and theirs.
    ControlPlanes { has_peers: bool },
    /// So many at a time.
    Batches(usize),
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
pub(super) fn check_members_can_restart(members: usize) -> Result<(), Problem> {
    if members <= 1 || members > quorum::majority(members) {
        return Ok(());
    }
    Err(problem!(QuorumAtRisk, "etcd would lose its quorum while one of its two members restarts")
        .next("first apply a file that changes only the hosts, to one or three control planes"))
}
