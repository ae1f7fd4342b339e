//! Runs an operation through the loop in `kubetide_core::engine`, on this host.

use std::cell::Cell;
use std::io::{BufRead, IsTerminal};

use kubetide_core::config::Timeouts;
pub use kubetide_core::engine::Outcome;
use kubetide_core::engine::{Backend, Exit, Failure};
use kubetide_core::health::Restarts;
use kubetide_core::health::checks::is_ignored;
use kubetide_core::plan::{Plan, Task};
use kubetide_core::{Problem, Refusal, Severity, problem};

use crate::execute::Executor;
use crate::fleet::Fleet;
use crate::observe::host_view;
use crate::output::{self, Progress};

pub trait Operation {
    type Facts;
    /// Whether to observe again after a failure, for [`Self::rollback`].
    const ROLLS_BACK: bool = false;
    /// Whether it prompts even if it destroys nothing, since the user did not choose its steps.
    const ALWAYS_ASKS: bool = false;
    /// Whether its own preflight checks that the kubelet can start.
    const HAS_PREFLIGHT: bool = false;

    async fn observe(&self, executor: &Executor<'_>) -> Result<Self::Facts, Failure>;

    fn plan(&self, facts: &Self::Facts) -> Result<Plan, Refusal>;

    /// What to roll back once a step has failed.
    fn rollback(&self, _facts: &Self::Facts) -> Plan {
        Plan::default()
    }

    fn timeouts(&self) -> Timeouts {
        Timeouts::default()
    }

    fn ignored_checks(&self) -> &[String] {
        &[]
    }

    fn fleet(&self) -> Option<&Fleet> {
        None
    }

    fn keeps_journal(&self) -> bool {
        true
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    DryRun,
    /// Shows the plan and asks, if it destroys anything.
    Ask,
    Go,
}

impl Mode {
    pub fn new(dry_run: bool, is_confirmed: bool) -> Self {
        match (dry_run, is_confirmed) {
            (true, _) => Self::DryRun,
            (false, true) => Self::Go,
            (false, false) => Self::Ask,
        }
    }
}

pub async fn run<O: Operation>(
    operation: &O,
    mode: Mode,
    progress: &Progress,
) -> Result<Outcome<O::Facts>, Failure> {
    let mut executor = Executor::new(progress, &operation.timeouts());
    executor.fleet = operation.fleet();
    executor.marks = (!operation.keeps_journal()).then(Default::default);
    let run = Run { operation, executor, mode, is_checked: Cell::new(false) };
    kubetide_core::engine::run(&run, mode == Mode::DryRun).await
}

/// For an operation that only observes and plans, and keeps every default of [`Operation`].
pub async fn run_with<Facts>(
    observe: impl AsyncFn() -> Result<Facts, Failure>,
    plan: impl Fn(&Facts) -> Result<Plan, Refusal>,
    mode: Mode,
    progress: &Progress,
) -> Result<Outcome<Facts>, Failure> {
    run(&Plain { observe, plan }, mode, progress).await
}

struct Plain<Observer, Planner> {
    observe: Observer,
    plan: Planner,
}

impl<Facts, Observer, Planner> Operation for Plain<Observer, Planner>
where
    Observer: AsyncFn() -> Result<Facts, Failure>,
    Planner: Fn(&Facts) -> Result<Plan, Refusal>,
{
    type Facts = Facts;

    async fn observe(&self, _: &Executor<'_>) -> Result<Facts, Failure> {
        (self.observe)().await
    }

    fn plan(&self, facts: &Facts) -> Result<Plan, Refusal> {
        (self.plan)(facts)
    }
}

pub async fn run_once(plan: Plan, progress: &Progress) -> Result<(), Failure> {
    run(&Once(plan), Mode::Go, progress).await.map(drop)
}

/// For steps that leave nothing to observe.
pub struct Once(pub Plan);

impl Operation for Once {
    type Facts = bool;

    async fn observe(&self, executor: &Executor<'_>) -> Result<bool, Failure> {
        Ok(executor.has_done(|_| true))
    }

    fn plan(&self, is_done: &bool) -> Result<Plan, Refusal> {
        Ok(if *is_done { Plan::default() } else { self.0.clone() })
    }
}

struct Run<'a, O> {
    operation: &'a O,
    executor: Executor<'a>,
    mode: Mode,
    is_checked: Cell<bool>,
}

impl<O: Operation> Backend for Run<'_, O> {
    type Facts = O::Facts;
    const ROLLS_BACK: bool = O::ROLLS_BACK;

    async fn observe(&self) -> Result<O::Facts, Failure> {
        self.operation.observe(&self.executor).await
    }

    fn plan(&self, facts: &O::Facts) -> Result<Plan, Refusal> {
        self.operation.plan(facts)
    }

    async fn review(&self, plan: &Plan, is_first: bool) -> Result<(), Failure> {
        let progress = self.executor.progress;
        let restarts = Restarts::of(plan);
        if (restarts.static_pods || restarts.kubelet && !O::HAS_PREFLIGHT)
            && !self.is_checked.replace(true)
        {
            check_host(plan, self.operation.ignored_checks(), progress).await?;
        }
        plan.warnings.iter().for_each(|warning| progress.warn(warning));
        plan.advice.iter().for_each(|advice| progress.advise(advice));
        let asks = is_first && !plan.is_empty() && (O::ALWAYS_ASKS || !plan.destroys().is_empty());
        match self.mode {
            Mode::DryRun => plan.unchecked.iter().for_each(|it| progress.warn(&it.summary)),
            Mode::Ask if asks => confirm(plan).await?,
            Mode::Ask | Mode::Go => {}
        }
        Ok(())
    }

    async fn perform(&self, task: &Task) -> Result<(), Problem> {
        self.executor.run(task).await
    }

    /// An observation that fails here says nothing new: the failure that led here is the one to report.
    async fn rollback(&self) -> Plan {
        self.executor.stop_watching();
        self.observe().await.map(|facts| self.operation.rollback(&facts)).unwrap_or_default()
    }

    async fn release(&self) {
        self.executor.release().await;
    }
}

/// Runs those of doctor's checks that matter to what the plan restarts.
pub async fn check_host(
    plan: &Plan,
    ignored: &[String],
    progress: &Progress,
) -> Result<(), Failure> {
    let restarts = Restarts::of(plan);
    if restarts == Restarts::default() {
        return Ok(());
    }
    let mut problems = Vec::new();
    for finding in restarts.obstacles(plan, host_view::local().await?) {
        let (check, problem) = (finding.id.name(), finding.problem);
        let summary = format!("{} [{check}]", problem.summary);
        match finding.severity == Severity::Error && !is_ignored(ignored, check) {
            true => problems.push(Problem { summary, ..problem }),
            false => progress.warn(&summary),
        }
    }
    if problems.is_empty() { Ok(()) } else { Err(Failure::new(Exit::Refused, problems)) }
}

pub async fn confirm(plan: &Plan) -> Result<(), Failure> {
    output::to_stderr(&format!("{}\nGo ahead? [y/N]: ", output::report::forecast(plan)));
    let answer = tokio::task::spawn_blocking(|| std::io::stdin().lock().lines().next()).await;
    if !std::io::stdin().is_terminal() {
        output::to_stderr("\n");
    }
    match answer {
        Ok(Some(Ok(line))) if ["y", "yes"].contains(&line.trim().to_lowercase().as_str()) => Ok(()),
        _ => Err(Failure::refused(
            problem!(NotConfirmed, "the plan was not confirmed").next("answer y, or pass --yes"),
        )),
    }
}
