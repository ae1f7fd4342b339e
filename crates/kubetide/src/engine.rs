//! The one loop behind every operation: observe, plan, execute, and look again.

use std::collections::BTreeSet;
use std::io::{BufRead, IsTerminal};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use kubetide_core::Problem;
use kubetide_core::config::Timeouts;
use kubetide_core::plan::{Plan, Task, TaskId};
use kubetide_core::planner::Refusal;
use kubetide_core::rounds::{self, Rounds};
use kubetide_core::step::Effect;
use kubetide_core::words::count;

use crate::execute::Executor;
use crate::failure::{Exit, Failure, refusal};
use crate::fleet::Fleet;
use crate::output::{self, Progress};

/// Ends the line that counts the steps which a failure kept from running.
const BLOCKED: &str = "had to wait for this";

pub trait Operation {
    type Facts;
    /// Whether a failure is worth another look, for [`Self::retreat`].
    const RETREATS: bool = false;
    /// Whether it asks even if it destroys nothing, since the user did not choose its steps.
    const ALWAYS_ASKS: bool = false;

    async fn observe(&self, executor: &Executor<'_>) -> Result<Self::Facts, Failure>;

    fn plan(&self, facts: &Self::Facts) -> Result<Plan, Refusal>;

    /// What to take back once a step has failed.
    fn retreat(&self, _facts: &Self::Facts) -> Plan {
        Plan::default()
    }

    fn timeouts(&self) -> Timeouts {
        Timeouts::default()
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

pub struct Outcome<Facts> {
    /// From the last look.
    pub facts: Facts,
    /// The last plan that had anything in it; in a dry run, the whole forecast.
    pub plan: Plan,
    pub log: Log,
    pub dry_run: bool,
}

/// What has been carried out.
#[derive(Default)]
pub struct Log {
    pub done: Vec<Task>,
    /// A step that changes something was started, whatever came of it.
    pub changed: bool,
}

pub async fn run<O: Operation>(
    operation: &O,
    mode: Mode,
    progress: &Progress,
) -> Result<Outcome<O::Facts>, Failure> {
    let mut executor = Executor::new(progress, &operation.timeouts());
    executor.fleet = operation.fleet();
    executor.marks = (!operation.keeps_journal()).then(Default::default);
    let mut log = Log::default();
    let mut result = converge(operation, mode, &executor, &mut log).await;
    if let Err(failure) = &mut result
        && log.changed
        && O::RETREATS
        && let Err(more) = retreat(operation, &executor, &mut log).await
    {
        failure.problems.extend(more.problems);
    }
    executor.release().await;
    match result {
        Ok((facts, plan)) => Ok(Outcome { facts, plan, log, dry_run: mode == Mode::DryRun }),
        Err(failure) => Err(failure.after_changes(log.changed)),
    }
}

async fn converge<O: Operation>(
    operation: &O,
    mode: Mode,
    executor: &Executor<'_>,
    log: &mut Log,
) -> Result<(O::Facts, Plan), Failure> {
    let mut rounds = Rounds::default();
    loop {
        let facts = operation.observe(executor).await?;
        let plan = operation.plan(&facts).map_err(refusal)?;
        plan.warnings.iter().for_each(|warning| executor.progress.warn(warning));
        if mode == Mode::DryRun {
            plan.unchecked.iter().for_each(|problem| executor.progress.warn(&problem.summary));
            return Ok((facts, plan));
        }
        if plan.is_empty() {
            if !plan.unchecked.is_empty() {
                return Err(Failure::new(Exit::Failed, plan.unchecked));
            }
            return Ok((facts, plan));
        }
        if mode == Mode::Ask && rounds.is_first() && (O::ALWAYS_ASKS || !plan.destroys().is_empty())
        {
            confirm(&plan).await?;
        }
        rounds.admit(&plan)?;
        execute(&plan, executor, log).await?;
        if rounds::is_closing(&plan) {
            return Ok((facts, plan));
        }
    }
}

/// A look that fails here says nothing new: the failure that led here is the one to report.
async fn retreat<O: Operation>(
    operation: &O,
    executor: &Executor<'_>,
    log: &mut Log,
) -> Result<(), Failure> {
    executor.stop_watching();
    match operation.observe(executor).await {
        Ok(facts) => execute(&operation.retreat(&facts), executor, log).await,
        Err(_) => Ok(()),
    }
}

/// Runs each task of the round as soon as those that it needs are done. A failure blocks only the
/// tasks that need it; the others go on, and every failure is reported.
async fn execute(plan: &Plan, executor: &Executor<'_>, log: &mut Log) -> Result<(), Failure> {
    let tasks = plan.round();
    let mut waiting: BTreeSet<TaskId> = (0..tasks.len()).collect();
    let mut done = BTreeSet::new();
    let mut running = FuturesUnordered::new();
    let (mut failed, mut problems) = (Vec::new(), Vec::new());
    loop {
        for id in waiting.extract_if(.., |id| tasks[*id].needs.is_subset(&done)) {
            let step = &tasks[id].step;
            log.changed |= !step.is_trial()
                && matches!(step.summary().effect, Effect::Changes | Effect::Destroys(_));
            running.push(async move { (id, executor.run(&tasks[id]).await) });
        }
        match running.next().await {
            Some((id, Ok(()))) => {
                done.insert(id);
                log.done.push(tasks[id].clone());
            }
            Some((id, Err(problem))) => {
                failed.push(&tasks[id].step);
                // Waits that run together end for one cause.
                if problem.details.is_empty()
                    || !tasks[id].step.waits_on_node()
                    || problems.iter().all(|earlier: &Problem| earlier.details != problem.details)
                {
                    problems.push(problem);
                }
            }
            None if problems.is_empty() => return Ok(()),
            None => break,
        }
    }
    if !log.changed && failed.iter().all(|step| step.is_trial()) {
        return Err(Failure::new(Exit::Refused, problems));
    }
    let blocked = plan.tasks().len() - done.len() - failed.len();
    if let Some(last) = problems.last_mut() {
        // One that comes from another host has its own count.
        last.details.retain(|line| !line.ends_with(BLOCKED));
        last.details
            .extend((blocked > 0).then(|| format!("{} {BLOCKED}", count(blocked, "later step"))));
        last.next.get_or_insert_with(|| "mend the cause, then run the same command again".into());
    }
    Err(Failure::new(Exit::Failed, problems))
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
            Problem::new("the plan was not confirmed").next("answer y, or pass --yes"),
        )),
    }
}
