//! Steps on the timer that runs `maintain`.

use super::{Summary, changes, destroys};
use crate::render::timer::{BINARY_COPY, TIMER};

#[derive(Clone, Debug, PartialEq)]
pub enum TimerStep {
    CopyProgram,
    /// The socket for the metrics only warns if it cannot listen.
    Start {
        with_socket: bool,
    },
    /// The same for units that systemd has never loaded, which saves its reloading all others.
    StartNew,
    /// Ends any run, and deletes the units and what they have recorded.
    Remove,
}

impl TimerStep {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::CopyProgram => {
                changes("copy-program", format!("copy this binary to {BINARY_COPY}"))
            }
            Self::Start { .. } | Self::StartNew => {
                changes("start-timer", format!("enable and start {TIMER}"))
            }
            Self::Remove => {
                destroys("remove-timer", "the timer", format!("stop {TIMER}, and delete its files"))
            }
        }
    }
}
