//! Steps on the balancer behind this host's local endpoint.

use super::{Summary, changes, destroys, waits};
use crate::agent::balancer::{BINARY_COPY, SERVICE};
use crate::kube::LOCAL_ENDPOINT;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BalancerStep {
    CopyProgram,
    Start,
    /// Until an API server answers through it.
    Await,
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
            Self::Remove => destroys(
                "remove-balancer",
                "the balancer",
                format!("stop {SERVICE}, and delete its files"),
            ),
        }
    }
}
