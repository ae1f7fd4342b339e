//! Steps that patch and reboot this host.

use super::{Summary, changes};
use crate::fleet::Script;

#[derive(Clone, Debug, PartialEq)]
pub enum RebootStep {
    RunScript(Script),
    /// In a moment, so that the command can still answer. The cluster's lock is left to lapse.
    Reboot,
}

impl RebootStep {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::RunScript(_) => changes("run-script", "run the script"),
            Self::Reboot => changes("reboot", "reboot"),
        }
    }
}
