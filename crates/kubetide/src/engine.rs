//! Runs an operation through the loop in `kubetide_core::engine`, on this host.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::{BufRead, IsTerminal};

use kubetide_core::config::Timeouts;
pub use kubetide_core::engine::Outcome;
use kubetide_core::engine::{Backend, Exit, Failure};
use kubetide_core::health::Restarts;
use kubetide_core::health::checks::is_ignored;
use kubetide_core::plan::{Plan, Task};
use kubetide_core::step::RemoteStep;
use kubetide_core::step::Step;
use kubetide_core::{Problem, Refusal, Severity, problem};

use crate::execute::Executor;
use crate::fleet::Fleet;
use crate::observe::host_view;
use crate::observe::setup::is_missing;
use crate::output::{self, Progress};
use crate::supply::Supply;

/// How an operation runs, beside what it observes and plans.
pub struct Operation<'a, Facts> {
    pub mode: Mode,
    pub progress: &'a Progress,
    /// What to roll back once a step has failed. It is given a fresh observation.
    pub rollback: Option<&'a dyn Fn(&Facts) -> Plan>,
    /// Whether it prompts even if it destroys nothing, since the user did not choose its steps.
    pub always_asks: bool,
    /// Whether its own preflight checks that the kubelet can start.
    pub has_preflight: bool,
    pub timeouts: Timeouts,
    pub ignored_checks: &'a [String],
    pub fleet: Option<&'a Fleet>,
    pub supply: Option<&'a Supply>,
    pub keeps_journal: bool,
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

impl<'a, Facts> Operation<'a, Facts> {
    pub fn new(mode: Mode, progress: &'a Progress) -> Self {
        Self {
            mode,
            progress,
            rollback: None,
            always_asks: false,
            has_preflight: false,
            timeouts: Timeouts::default(),
            ignored_checks: &[],
            fleet: None,
            supply: None,
            keeps_journal: true,
        }
    }

    pub async fn run(
        self,
        observe: impl AsyncFn(&Executor<'_>) -> Result<Facts, Failure>,
        plan: impl Fn(&Facts) -> Result<Plan, Refusal>,
    ) -> Result<Outcome<Facts>, Failure> {
        let mut executor = Executor::new(self.progress, &self.timeouts);
        executor.fleet = self.fleet;
        executor.supply = self.supply;
        executor.marks = (!self.keeps_journal).then(Default::default);
        let run = Run { operation: self, observe, plan, executor, is_checked: Cell::new(false) };
        kubetide_core::engine::run(&run, run.operation.mode == Mode::DryRun).await
    }
}

/// For an operation that keeps every default of [`Operation`], and observes nothing of its own run.
pub async fn run_with<Facts>(
    observe: impl AsyncFn() -> Result<Facts, Failure>,
    plan: impl Fn(&Facts) -> Result<Plan, Refusal>,
    mode: Mode,
    progress: &Progress,
) -> Result<Outcome<Facts>, Failure> {
    Operation::new(mode, progress).run(async |_| observe().await, plan).await
}

/// For steps that leave nothing to observe.
pub async fn run_once(
    plan: Plan,
    mode: Mode,
    progress: &Progress,
) -> Result<Outcome<bool>, Failure> {
    let has_run = async |executor: &Executor<'_>| Ok(executor.has_done(|_| true));
    let rest = |has_run: &bool| Ok(if *has_run { Plan::default() } else { plan.clone() });
    Operation::new(mode, progress).run(has_run, rest).await
}

struct Run<'a, Facts, Observer, Planner> {
    operation: Operation<'a, Facts>,
    observe: Observer,
    plan: Planner,
    executor: Executor<'a>,
    is_checked: Cell<bool>,
}

impl<Facts, Observer, Planner> Backend for Run<'_, Facts, Observer, Planner>
where
    Observer: AsyncFn(&Executor<'_>) -> Result<Facts, Failure>,
    Planner: Fn(&Facts) -> Result<Plan, Refusal>,
{
    type Facts = Facts;

    async fn observe(&self) -> Result<Facts, Failure> {
        self.operation.progress.stop_counting();
        self.operation.progress.observation((self.observe)(&self.executor)).await
    }

    fn plan(&self, facts: &Facts) -> Result<Plan, Refusal> {
        (self.plan)(facts)
    }

    async fn review(&self, plan: &Plan, is_first: bool) -> Result<(), Failure> {
        let Operation { mode, progress, always_asks, has_preflight, .. } = self.operation;
        let restarts = Restarts::of(plan);
        if (restarts.static_pods || restarts.kubelet && !has_preflight)
            && !self.is_checked.replace(true)
        {
            check_host(plan, self.operation.ignored_checks, progress).await?;
        }
        plan.warnings.iter().for_each(|warning| progress.warn(warning));
        plan.advice.iter().for_each(|advice| progress.advise(advice));
        let asks = is_first && !plan.is_empty() && (always_asks || !plan.destroys().is_empty());
        match mode {
            Mode::DryRun if !plan.is_empty() => {
                plan.unchecked.iter().for_each(|it| progress.warn(&it.summary))
            }
            Mode::Ask if asks => confirm(plan).await?,
            _ => {}
        }
        if mode != Mode::DryRun && has_many_hosts(plan) {
            progress.count_steps(plan.round().len());
        }
        Ok(())
    }

    async fn perform(&self, task: &Task) -> Result<(), Problem> {
        self.executor.run(task).await
    }

    /// An observation that fails here says nothing new: the failure that led here is the one to report.
    async fn rollback(&self) -> Plan {
        let Some(rollback) = self.operation.rollback else { return Plan::default() };
        self.executor.stop_watching();
        self.observe().await.map(|facts| rollback(&facts)).unwrap_or_default()
    }

    async fn release(&self) {
        self.executor.release().await;
    }
}

fn has_many_hosts(plan: &Plan) -> bool {
    const READABLE: usize = 30;
    let hosts = plan.round().iter().filter_map(|task| match &task.step {
        Step::Remote(RemoteStep::On(target, _) | RemoteStep::Try(target, _)) => Some(&target.name),
        _ => None,
    });
    let in_cluster = plan
        .round()
        .iter()
        .filter(|task| matches!(task.step, Step::Remote(RemoteStep::InCluster(_))));
    BTreeSet::from_iter(hosts).len() > READABLE || in_cluster.count() > 10 * READABLE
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
    let view = host_view::local().await?;
    let missing = Restarts::new_input_files(plan, &view).into_iter().filter(is_missing);
    let missing = Vec::from_iter(missing.map(|file| file.as_missing().into()));
    for finding in restarts.obstacles(plan, view).into_iter().chain(missing) {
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
    ask(&output::report::forecast(plan)).await
}

pub async fn ask(plan: &str) -> Result<(), Failure> {
    output::to_stderr(&format!("{plan}\nGo ahead? [y/N]: "));
    let answer = tokio::task::spawn_blocking(|| std::io::stdin().lock().lines().next()).await;
    if !std::io::stdin().is_terminal() {
        output::to_stderr("\n");
    }
    match answer {
        Ok(Some(Ok(line))) if ["y", "yes"].contains(&line.trim().to_lowercase().as_str()) => Ok(()),
        _ => Err(Failure::refused(
            problem!(NotConfirmed, "the plan was not confirmed")
                .next("run it again, and answer y; --help shows how a script skips the question"),
        )),
    }
}
