//! The one loop behind every operation: observe, plan, execute, and again until the plan is empty.
//!
//! Commands, `host serve` and the simulator all run this code. Its I/O is behind [`Backend`].

mod failure;
mod rounds;

use std::collections::BTreeSet;

pub use failure::{Exit, Failure, refusal};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
pub use rounds::Rounds;

use crate::plan::{Plan, Task, TaskId};
use crate::step::Effect;
use crate::{Code, Problem, Refusal};

/// One operation, and the I/O that it needs.
#[expect(async_fn_in_trait, reason = "the loop runs on one thread, so no future has to be Send")]
pub trait Backend {
    type Facts;

    async fn observe(&self) -> Result<Self::Facts, Failure>;

    fn plan(&self, facts: &Self::Facts) -> Result<Plan, Refusal>;

    /// Sees each plan before it is shown or run, and may stop the run.
    async fn review(&self, plan: &Plan, is_first: bool) -> Result<(), Failure>;

    async fn perform(&self, task: &Task) -> Result<(), Problem>;

    /// What to undo after a failure. It is planned once, from a fresh observation.
    async fn rollback(&self) -> Plan;

    /// Releases the locks that the run still holds.
    async fn release(&self);
}

pub struct Outcome<Facts> {
    /// From the last observation.
    pub facts: Facts,
    /// The last plan that was not empty; in a dry run, the whole forecast.
    pub plan: Plan,
    pub log: Log,
    pub dry_run: bool,
}

impl<Facts> Outcome<Facts> {
    /// For a command that is several operations, one after the other.
    pub fn absorb<Other>(&mut self, Outcome { plan, log, .. }: Outcome<Other>) {
        self.plan.append(plan);
        self.log.done.extend(log.done);
        self.log.changed |= log.changed;
    }
}

/// What has been carried out.
#[derive(Default)]
pub struct Log {
    pub done: Vec<Task>,
    /// A step that changes something was started, even if it failed.
    pub changed: bool,
}

pub async fn run<B: Backend>(backend: &B, dry_run: bool) -> Result<Outcome<B::Facts>, Failure> {
    let mut log = Log::default();
    let mut result = converge(backend, dry_run, &mut log).await;
    if let Err(failure) = &mut result
        && log.changed
    {
        let plan = backend.rollback().await;
        let failed = execute(backend, &plan, &mut log).await.err();
        failure.problems.extend(failed.into_iter().flat_map(|more| more.problems));
        let undone = plan.unchecked.into_iter();
        failure.problems.extend(undone.map(|it| Problem { code: Code::RollbackFailed, ..it }));
    }
    backend.release().await;
    match result {
        Ok((facts, plan)) => Ok(Outcome { facts, plan, log, dry_run }),
        Err(failure) => Err(failure.after_changes(log.changed)),
    }
}

async fn converge<B: Backend>(
    backend: &B,
    dry_run: bool,
    log: &mut Log,
) -> Result<(B::Facts, Plan), Failure> {
    let mut rounds = Rounds::default();
    loop {
        let facts = backend.observe().await?;
        let plan = backend.plan(&facts).map_err(refusal)?;
        backend.review(&plan, rounds.is_first()).await?;
        if plan.is_empty() && !plan.unchecked.is_empty() {
            return Err(Failure::new(Exit::Failed, plan.unchecked));
        }
        if dry_run || plan.is_empty() {
            return Ok((facts, plan));
        }
        rounds.admit(&plan)?;
        execute(backend, &plan, log).await?;
        if rounds::is_closing(&plan) {
            return Ok((facts, plan));
        }
    }
}

/// Runs each task of the round as soon as those that it needs are done. A failure blocks only the
/// tasks that need it; the others go on, and every failure is reported.
async fn execute(backend: &impl Backend, plan: &Plan, log: &mut Log) -> Result<(), Failure> {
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
            running.push(async move { (id, backend.perform(&tasks[id]).await) });
        }
        match running.next().await {
            Some((id, Ok(()))) => {
                done.insert(id);
                log.done.push(tasks[id].clone());
            }
            Some((id, Err(problem))) => {
                failed.push(&tasks[id].step);
                // Concurrent waits often fail for the same cause, which is reported once.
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
        last.blocked_steps = blocked;
        last.next.get_or_insert_with(|| "fix the cause, then run the same command again".into());
    }
    Err(Failure::new(Exit::Failed, problems))
}
