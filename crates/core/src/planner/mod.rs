//! One planner for each operation: a pure function from intent and facts to a plan or a refusal.

pub mod agent;
pub mod apply;
pub mod backup;
pub mod destroy;
pub mod endpoint;
pub mod existing;
pub mod fix;
pub mod init;
pub mod install_kubelet;
pub mod join;
pub mod phase;
mod pki;
pub mod reconfigure;
pub mod recovery;
pub mod remove;
pub mod renew;
pub mod requests;
pub mod reset;
pub mod setup;
mod static_pods;
pub mod token;
pub mod upgrade;

use crate::plan::is_within;
pub use crate::problem::Refusal;
use crate::{Problem, problem};

/// Refuses a name in `--skip-phases` that is not one of `phases` or a parent of one.
pub fn check_phases(skipped: &[String], phases: &[&str]) -> Result<(), Problem> {
    match skipped.iter().find(|name| !phases.iter().any(|phase| is_within(phase, name))) {
        Some(name) => Err(problem!(Usage, "cannot skip {name:?}: there is no such phase")
            .detail(format!("the phases are {}", phases.join(", ")))),
        None => Ok(()),
    }
}
