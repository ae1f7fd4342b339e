//! Installing the timer, and storing its settings.

use std::path::PathBuf;

use super::PHASE;
use crate::Fact;
use crate::config::maintenance::Maintenance;
use crate::facts::{Files, Unit};
use crate::kube::ApiAccess;
use crate::plan::{After, Plan, Task};
use crate::render::{objects, timer};
use crate::step::{FileStep, Step, TimerStep};

#[derive(Clone, Debug, Default)]
pub struct TimerFacts {
    /// The path of this binary.
    pub program: PathBuf,
    pub has_current_copy: bool,
    pub files: Files,
    pub timer: Fact<Unit>,
}

impl TimerFacts {
    pub fn is_running(&self) -> bool {
        self.timer.known().is_some_and(|unit| unit.active && unit.enabled)
    }
}

/// `store` comes first, so that the timer never runs with the defaults in their place.
pub fn plan(facts: &TimerFacts, store: Option<Step>) -> Plan {
    let mut plan = Plan::default();
    let needs_copy =
        timer::program(&facts.program) == timer::BINARY_COPY && !facts.has_current_copy;
    let mut files = timer::files(&facts.program);
    files.retain(|file| facts.files.get(&file.path) != Some(&file.contents));
    let starts = !files.is_empty() || !facts.is_running();
    let writes = files.into_iter().map(|file| Step::from(FileStep::from(file)));
    let steps =
        store.into_iter().chain(needs_copy.then(|| TimerStep::CopyProgram.into())).chain(writes);
    let written = plan.then(&After::START, steps.map(|step| Task::new(PHASE, step)));
    // Where the timer runs, the operator may have closed the port.
    let is_new = facts.timer.is_absent()
        && timer::files(&facts.program).iter().all(|file| !facts.files.has(&file.path));
    let start = if is_new {
        TimerStep::StartNew
    } else {
        TimerStep::Start { with_socket: !facts.is_running() }
    };
    plan.then(&written, starts.then(|| Task::new(PHASE, start)));
    plan
}

pub fn store(admin: &ApiAccess, settings: &Maintenance) -> Option<Step> {
    admin.create(
        "the settings for maintenance and backups",
        objects::maintenance::settings(settings),
        true,
    )
}
