//! `maintain`: which duties are due. Each is then carried out by the command that does the same by hand.

pub mod certificates;
pub mod clock;
pub mod install;
pub mod serving;
pub mod turn;

/// Also that of `init` and `join` which installs the timer.
pub const PHASE: &str = "maintenance";
