//! Steps on the balancer behind this host's local endpoint.

use super::{Summary, changes, destroys, waits};
use crate::agent::balancer::{BINARY_COPY, SERVICE};
use crate::kube::ApiAccess;
use crate::kube::LOCAL_ENDPOINT;
use crate::kube::NodeName;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BalancerStep {
    CopyProgram,
    Start,
    /// Until an API server answers through it.
    Await,
    /// Ahead of its turn in the rollout, which may come long after the balancer has gone.
    DeleteProxyPod(ApiAccess, NodeName),
    Remove,
}

impl BalancerStep {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::CopyProgram => {
                changes("copy-program", format!("copy this binary to {BINARY_COPY}"))
            }
            Self::Start => changes("start-balancer", format!("enable and start {SERVICE}")),
            Self::Await => {
                waits("await-balancer", format!("wait for the API to answer at {LOCAL_ENDPOINT}"))
            }
            Self::DeleteProxyPod(..) => changes("restart-proxy", "restart this node's kube-proxy"),
            Self::Remove => destroys(
                "remove-balancer",
                "the balancer",
                format!("stop {SERVICE}, and delete its files"),
            ),
        }
    }
}
