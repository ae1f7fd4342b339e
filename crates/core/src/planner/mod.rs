//! One planner for each operation: a pure function from intent and facts to a plan or a refusal.

pub mod agent;
pub mod apply;
pub mod backup;
pub mod certs;
pub mod destroy;
pub mod doctor;
pub mod endpoint;
pub mod init;
pub mod join;
pub mod recovery;
pub mod remove;
pub mod reset;
pub mod setup;
pub mod token;
pub mod upgrade;

use crate::plan::is_within;
use crate::{Problem, problem};

/// Refuses a name in `--skip-phases` that is not one of `phases` or a parent of one.
pub fn check_phases(skipped: &[String], phases: &[&str]) -> Result<(), Problem> {
    match skipped.iter().find(|name| !phases.iter().any(|phase| is_within(phase, name))) {
        Some(name) => Err(problem!(Usage, "cannot skip {name:?}: there is no such phase")
            .detail(format!("the phases are {}", phases.join(", ")))),
        None => Ok(()),
    }
}
