//! One planner for each operation: a pure function from intent and facts to a plan or a refusal.

pub mod address;
pub mod agent;
pub mod apply;
pub mod backup;
pub mod certs;
pub mod destroy;
pub mod doctor;
pub mod endpoint;
pub mod etcd_storage;
pub mod init;
pub mod join;
pub mod maintain;
pub mod prepare;
pub mod reboot;
pub mod recovery;
pub mod remove;
pub mod reset;
pub mod restart;
pub mod rotate;
pub mod setup;
pub mod token;
pub mod upgrade;

use crate::plan::is_within;
use crate::{Problem, problem};

/// Refuses a name in `--skip-phases` that is not one of `phases` or a parent of one. Returns a
/// warning for each `PARENT/all`, which kubeadm accepts and which skips nothing there either.
pub fn check_phases(skipped: &[String], phases: &[&str]) -> Result<Vec<String>, Problem> {
    let mut warnings = Vec::new();
    for name in skipped {
        let parent = name.strip_suffix("/all");
        if !phases.iter().any(|phase| is_within(phase, parent.unwrap_or(name))) {
            return Err(problem!(Usage, "cannot skip {name:?}: there is no such phase")
                .detail(format!("the phases are {}", phases.join(", "))));
        }
        warnings.extend(parent.map(|parent| {
            format!(
                "skipping {name} has no effect, as in kubeadm; to skip those phases, name {parent}"
            )
        }));
    }
    Ok(warnings)
}
