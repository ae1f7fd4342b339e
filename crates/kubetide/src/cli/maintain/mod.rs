//! `kubetide maintain`.

mod certificates;
mod duties;
mod install;
pub mod metrics;
mod publish;
mod turn;

use std::path::PathBuf;

use jiff::Timestamp;
use kubetide_core::config::maintenance::Duty;
use kubetide_core::engine::{Exit, Failure, Log};
use kubetide_core::kube::NodeName;
use kubetide_core::plan::Plan;
use kubetide_core::state::maintenance::{DutyFailure, MaintenanceRecord, RECORD};
use kubetide_core::{Code, Problem, problem};
use kubetide_drivers::host_lock::{self, HostLock};
use kubetide_drivers::{machine, state};
use serde_json::json;

pub use self::install::follow_setup;
use super::input::{self, RunArgs};
use crate::engine::{Mode, Outcome};
use crate::observe::admin::ControlPlane;
use crate::observe::{self, maintenance, this_host};
use crate::output::{Progress, report};

pub const COMMAND: &str = "maintain";

#[derive(clap::Args)]
pub struct Args {
    /// Install the timer that runs this command, on a node that lacks it
    #[arg(long)]
    install: bool,
    /// Also store this file's maintenance and backup as the cluster's settings
    #[arg(long, value_name = "FILE", requires = "install")]
    config: Option<PathBuf>,
    /// Prints nothing if nothing was due, and pauses a duty that has just failed
    #[arg(long, hide = true, conflicts_with = "install")]
    from_timer: bool,
    #[command(flatten)]
    run: RunArgs,
}

/// One run through all the duties.
struct Round<'a> {
    mode: Mode,
    progress: &'a Progress,
    is_from_timer: bool,
    node: NodeName,
    plane: Option<ControlPlane>,
    record: MaintenanceRecord,
    /// Of every operation so far.
    outcome: Outcome<()>,
}

/// What a duty has come to, unless it failed.
enum Progressed {
    /// It was done, or last done by another host, at this time. Unset if it has never been.
    Done(Option<Timestamp>),
    /// It is due, and has to wait.
    Later,
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    if args.install {
        return install::run(args.config.as_deref(), &args.run, progress).await;
    }
    let mode = args.run.mode(true);
    input::claim_host(COMMAND, Mode::DryRun, &[])?;
    let _lock = match (mode != Mode::DryRun)
        .then(|| input::take_lock(host_lock::MAINTAIN, COMMAND))
        .transpose()
    {
        Err(_) if args.from_timer => return Ok(()),
        taken => taken?,
    };
    let (node, _) = this_host::identity().await?.ok_or_else(|| Failure::refused(not_a_node()))?;
    let mut record =
        MaintenanceRecord { settings: maintenance::settings().await?, ..maintenance::record()? };
    let boot = machine::boot();
    record.boot =
        record.boot.filter(|first| boot.as_ref().is_some_and(|it| it.id == first.id)).or(boot);
    let outcome = Outcome {
        facts: (),
        plan: Plan::default(),
        log: Log::default(),
        dry_run: mode == Mode::DryRun,
    };
    let mut round = Round {
        mode,
        progress,
        is_from_timer: args.from_timer,
        node,
        plane: ControlPlane::here().await?,
        record,
        outcome,
    };

    let is_here = |duty: &Duty| *duty == Duty::Certificates || round.plane.is_some();
    let duties = Vec::from_iter(
        Duty::ALL.into_iter().filter(is_here).filter(|it| round.record.settings.does(*it)),
    );
    round.record.failures.retain(|duty, _| duties.contains(duty));
    let mut problems = Vec::new();
    for &duty in &duties {
        problems.extend(round.attempt(duty).await);
    }
    if mode != Mode::DryRun {
        round.publish(&duties).await;
        // On a full disk, the duty's own failure says more.
        problems.extend(round.save().err().filter(|_| problems.is_empty()));
    }
    let Round { outcome, node, record, .. } = round;
    if !problems.is_empty() {
        return Err(Failure::new(Exit::Failed, problems).after_changes(outcome.log.changed));
    }
    if args.from_timer && !outcome.log.changed {
        return Ok(());
    }
    let conclusion = if outcome.log.changed {
        "What was due is done."
    } else {
        "Nothing is due. Nothing was changed."
    };
    let fields = json!({"node": node, "lastSuccess": record.last_success});
    report::print(
        &outcome,
        args.run.output,
        progress,
        &(report::account(&outcome) + conclusion),
        fields,
    )
}

fn not_a_node() -> Problem {
    problem!(WrongRole, "this host is not in a cluster").next("run this on a node")
}

impl Round<'_> {
    /// One duty's failure does not keep the others from running.
    async fn attempt(&mut self, duty: Duty) -> Vec<Problem> {
        let result = match duty {
            Duty::Certificates => self.renew_certificates().await,
            Duty::ServingRequests => self.approve_requests().await,
            Duty::Backup => self.back_up().await,
            Duty::Defragment => self.defragment().await,
        };
        let failure = match result {
            Ok(Progressed::Later) => return Vec::new(),
            Ok(Progressed::Done(_)) if self.mode == Mode::DryRun => return Vec::new(),
            Ok(Progressed::Done(at)) => {
                self.record.last_success.extend(at.map(|at| (duty, at)));
                self.record.failures.remove(&duty);
                return Vec::new();
            }
            Err(failure) => failure,
        };
        self.outcome.log.changed |= failure.changed;
        // These pass, or have alerts of their own. If they last, the last success grows old.
        let passes =
            |it: &Problem| !failure.changed && matches!(it.code, Code::Busy | Code::ApiDown);
        match failure.problems.first() {
            Some(problem) if passes(problem) && self.is_from_timer => return Vec::new(),
            Some(problem) if !passes(problem) && self.mode != Mode::DryRun => {
                let failed = DutyFailure { at: Timestamp::now(), problem: problem.clone() };
                let earlier = self.record.failures.insert(duty, failed);
                if earlier.is_none_or(|it| it.problem.code != problem.code || duty == Duty::Backup)
                {
                    self.announce(duty, problem).await;
                }
            }
            _ => {}
        }
        failure.problems.into_iter().map(|problem| problem.of(duty)).collect()
    }

    fn is_pausing(&self, duty: Duty) -> bool {
        self.is_from_timer && self.record.is_pausing(duty, Timestamp::now())
    }

    /// For a duty that changes the host or takes long. It gives way to whatever else is under way.
    async fn claim_host(&self) -> Result<Option<HostLock>, Failure> {
        if let Some(holder) = host_lock::holder(host_lock::APPLY.as_ref()) {
            return Err(Failure::refused(
                problem!(Busy, "the cluster is being changed: {holder}").next("wait for it to end"),
            ));
        }
        let lock = input::claim_host(COMMAND, self.mode, &[])?;
        if let Some(found) = observe::unfinished::records().await?.unfinished() {
            found
                .check(kubetide_core::state::unfinished::Command::Maintain)
                .map_err(Failure::refused)?;
        }
        Ok(lock)
    }

    fn save(&self) -> Result<(), Problem> {
        if self.mode == Mode::DryRun { Ok(()) } else { state::write(RECORD, &self.record) }
    }
}
