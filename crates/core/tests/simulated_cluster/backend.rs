//! One run of a command through the real engine, with faults at any of its steps.

use std::cell::{Cell, RefCell};
use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::Poll;

use kubetide_core::engine::{self, Backend, Failure};
use kubetide_core::plan::{Plan, Task};
use kubetide_core::step::{StateStep, Step};
use kubetide_core::{Problem, Refusal};

use crate::executor::Executor;
use crate::observer::Observer;
use crate::scenario::{Command, Operation, Restart};
use crate::simulation::{Case, Simulation};
use crate::{invariants, kubelet, restart_observer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    FailsBefore,
    FailsAfter,
    KilledBefore,
    KilledAfter,
}

impl Fault {
    pub const ALL: [Self; 4] =
        [Self::FailsBefore, Self::FailsAfter, Self::KilledBefore, Self::KilledAfter];
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Done,
    /// By its planner, in whichever round.
    Refused,
    Failed,
    Killed,
}

/// Out of 1000.
#[derive(Clone, Copy)]
pub struct Odds {
    /// At each step.
    pub fault: u32,
    /// These two are at each tick, and so also in the middle of a step.
    pub kill: u32,
    pub disturbance: u32,
}

impl Odds {
    pub const NONE: Self = Self { fault: 0, kill: 0, disturbance: 0 };
}

struct Run<'a> {
    simulation: &'a Simulation,
    operation: &'a Operation,
    odds: Odds,
    executor: Executor<'a>,
    observer: RefCell<Observer>,
    is_refused: Cell<bool>,
    is_killed: Cell<bool>,
}

pub fn run_alone(simulation: &Simulation, host: usize, odds: Odds) -> Ending {
    let ending = Cell::new(Ending::Killed);
    simulation.schedule(vec![Box::pin(async { ending.set(run(simulation, host, odds).await) })]);
    ending.get()
}

pub async fn run(simulation: &Simulation, host: usize, odds: Odds) -> Ending {
    let operation = &simulation.operations[host];
    let (observer, is_refused, is_killed) = Default::default();
    let executor = Executor::new(simulation, operation);
    let run = Run { simulation, operation, odds, executor, observer, is_refused, is_killed };
    run.begin();
    let ending = run.drive().await;
    simulation.note(host, format!("{ending:?}"));
    simulation.is_running[host].set(false);
    let world = &mut *simulation.world.borrow_mut();
    match ending {
        Ending::Done if !world.etcd.lock.is_broken => invariants::check_success(operation, world),
        Ending::Refused => simulation.reach(Case::Refused(operation.kind)),
        Ending::Killed => world.etcd.lock.stop_renewing(host),
        Ending::Done | Ending::Failed => {}
    }
    ending
}

impl Run<'_> {
    fn begin(&self) {
        let Self { simulation, operation, .. } = *self;
        self.note("run");
        simulation.is_disturbed.set(false);
        simulation.is_running[operation.host].set(true);
        if let [one, other] = &simulation.operations[..]
            && simulation.is_running.iter().all(Cell::get)
        {
            simulation.reach(Case::Overlap(one.kind.min(other.kind), one.kind.max(other.kind)));
        }
        let host = &mut simulation.world.borrow_mut().hosts[operation.host];
        if let Command::Restart(Restart::Upgrade { is_resumed: true, .. }) = operation.command
            && host.attempt.is_none()
        {
            host.attempt = Some(restart_observer::saved_attempt(host).into());
        }
    }

    /// A kill drops the engine's future, with whatever steps are under way.
    async fn drive(&self) -> Ending {
        let simulation = self.simulation;
        let mut engine = Box::pin(engine::run(self, false));
        poll_fn(|context| {
            if simulation.happens(self.odds.disturbance) {
                let event =
                    simulation.world.borrow_mut().disturb(&mut simulation.random.borrow_mut());
                event.into_iter().for_each(|event| self.note(format!("({event})")));
                simulation.is_disturbed.set(true);
            }
            match engine.as_mut().poll(context) {
                Poll::Ready(Ok(_)) => Poll::Ready(Ending::Done),
                Poll::Ready(Err(failure)) => {
                    self.note(&failure.problems[0].summary);
                    Poll::Ready(if self.is_refused.get() {
                        Ending::Refused
                    } else {
                        Ending::Failed
                    })
                }
                Poll::Pending if self.is_killed.get() || simulation.happens(self.odds.kill) => {
                    Poll::Ready(Ending::Killed)
                }
                Poll::Pending => Poll::Pending,
            }
        })
        .await
    }

    fn choose_fault(&self, kind: &str) -> Option<Fault> {
        // Few scenarios reach these steps, so those that do must not pass them by.
        let is_rare =
            ["delete-status-entry", "discard-file", "remove-learner", "set-aside"].contains(&kind);
        let happens = self.simulation.happens(if is_rare { 5 } else { 1 } * self.odds.fault);
        happens.then(|| self.simulation.random.borrow_mut().choice(Fault::ALL))?
    }

    fn note(&self, line: impl Into<String>) {
        self.simulation.note(self.operation.host, line);
    }
}

impl Backend for Run<'_> {
    /// Each planner has facts of its own type, so they are gathered in [`Self::plan`].
    type Facts = ();

    async fn observe(&self) -> Result<(), Failure> {
        self.simulation.sleep(1).await;
        Ok(())
    }

    fn plan(&self, (): &()) -> Result<Plan, Refusal> {
        self.note("observe");
        let plan = self.observer.borrow_mut().plan(self.operation, &self.simulation.world.borrow());
        self.is_refused.set(plan.is_err());
        plan
    }

    async fn review(&self, plan: &Plan, _is_first: bool) -> Result<(), Failure> {
        // A renewal reports there that etcd has no quorum.
        if plan.is_empty() && !matches!(self.operation.command, Command::Restart(Restart::Renew)) {
            assert_eq!(plan.unchecked, []);
        }
        Ok(())
    }

    async fn perform(&self, task: &Task) -> Result<(), Problem> {
        let simulation = self.simulation;
        // This also shuffles the tasks that are ready together.
        simulation.sleep_up_to(2).await;
        let summary = task.step.summary();
        let fault = self.choose_fault(summary.kind);
        let remark = fault.map(|fault| format!(" ({fault:?})")).unwrap_or_default();
        self.note(format!("  {}{remark}", summary.text));
        if matches!(fault, None | Some(Fault::FailsAfter | Fault::KilledAfter)) {
            self.executor
                .perform(&task.step)
                .await
                .map_err(|why| Problem::new(kubetide_core::Code::Io, why))?;
        }
        simulation.faults.borrow_mut().entry(summary.kind).or_default().extend(fault);
        match fault {
            Some(Fault::FailsBefore | Fault::FailsAfter) => {
                // A real step is tried again until its time is up.
                simulation.sleep(kubelet::MAX_DELAY).await;
                return Err(Problem::new(kubetide_core::Code::Io, "an injected failure"));
            }
            Some(Fault::KilledBefore | Fault::KilledAfter) => {
                self.is_killed.set(true);
                return pending().await;
            }
            None => {}
        }
        if matches!(task.step, Step::State(StateStep::BeginUpgrade(_))) {
            simulation.reach(Case::UpgradeBegan);
        }
        self.observer.borrow_mut().note_done(&task.step);
        let journal = &mut simulation.world.borrow_mut().hosts[self.operation.host].journal;
        if let Some((journal, mark)) = journal.as_mut().zip(task.once) {
            Arc::make_mut(journal).done.insert(mark);
        }
        Ok(())
    }

    async fn rollback(&self) -> Plan {
        self.note("roll back");
        let plan =
            self.observer.borrow_mut().rollback(self.operation, &self.simulation.world.borrow());
        if !plan.is_empty() && matches!(self.operation.command, Command::Restart(_)) {
            self.simulation.reach(Case::RolledBack);
        }
        plan
    }

    async fn release(&self) {
        self.executor.release();
    }
}
