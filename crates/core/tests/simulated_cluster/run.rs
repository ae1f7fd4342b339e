//! The engine's loop, with steps in any order that the plan allows, and bad luck at any of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use kubetide_core::engine::{self as rounds, Rounds};
use kubetide_core::plan::{Plan, Task};
use kubetide_core::step::{Effect, EtcdStep, NodeStep, Step};

use crate::etcd::Lock;
use crate::look::Lookout;
use crate::story::{self, Story};
use crate::world::World;
use crate::{promises, steps};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mishap {
    FailsBefore,
    FailsAfter,
    KilledBefore,
    KilledAfter,
}

impl Mishap {
    pub const ALL: [Self; 4] =
        [Self::FailsBefore, Self::FailsAfter, Self::KilledBefore, Self::KilledAfter];
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Done,
    Refused,
    Failed,
    Killed,
}

/// Out of 100, at each step.
#[derive(Clone, Copy, Default)]
pub struct Odds {
    pub mishap: u8,
    pub surprise: u8,
}

pub struct Simulation {
    pub story: Story,
    pub world: World,
    pub random: Rng,
    /// Each kind of step that was reached, and what befell it.
    pub mishaps: BTreeMap<&'static str, BTreeSet<Mishap>>,
    history: Vec<String>,
}

#[derive(Default)]
struct Run {
    odds: Odds,
    lookout: Lookout,
    has_changed: bool,
    was_surprised: bool,
}

impl Simulation {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (world, story) = story::invent(&mut random);
        let mut history = vec![format!("seed {seed}: {story:?}")];
        history.extend(world.etcd.peers.iter().map(|peer| format!("  {peer:?}")));
        history.push(format!("  lock: {:?}, off since: {:?}", world.etcd.lock, world.off_since));
        Self { story, world, random, mishaps: BTreeMap::new(), history }
    }

    pub fn note(&mut self, line: impl Into<String>) {
        self.history.push(line.into());
    }

    pub fn run(&mut self, odds: Odds) -> Ending {
        self.note("run");
        let mut run = Run { odds, ..Run::default() };
        let mut ending = self.converge(&mut run).err().unwrap_or(Ending::Done);
        if matches!(ending, Ending::Refused | Ending::Failed) && run.has_changed {
            self.note("  retreat");
            let plan = run.lookout.retreat(&self.story, &self.world);
            if self.execute(&mut run, &plan) == Err(Ending::Killed) {
                ending = Ending::Killed;
            }
        }
        if self.world.etcd.lock == Lock::Ours {
            self.world.etcd.lock = if ending == Ending::Killed { Lock::Stale } else { Lock::Free };
        }
        self.note(format!("  {ending:?}"));
        if ending == Ending::Done {
            promises::check_success(&self.story, &self.world);
        }
        ending
    }

    fn converge(&mut self, run: &mut Run) -> Result<(), Ending> {
        let mut rounds = Rounds::default();
        loop {
            self.note("  look");
            let plan = run.lookout.plan(&self.story, &self.world).map_err(|refusal| {
                self.note(format!("  {}", refusal.0[0].summary));
                Ending::Refused
            })?;
            if plan.is_empty() {
                assert_eq!(plan.unchecked, []);
                return Ok(());
            }
            rounds.admit(&plan).map_err(|problem| {
                self.note(format!("  {problem}"));
                Ending::Failed
            })?;
            self.execute(run, &plan)?;
            if rounds::is_closing(&plan) {
                return Ok(());
            }
        }
    }

    fn execute(&mut self, run: &mut Run, plan: &Plan) -> Result<(), Ending> {
        let tasks = plan.round();
        let (mut waiting, mut done) = (BTreeSet::from_iter(0..tasks.len()), BTreeSet::new());
        loop {
            let ready = waiting.iter().copied().filter(|id| tasks[*id].needs.is_subset(&done));
            let Some(id) = self.random.choice(Vec::from_iter(ready)) else { break };
            waiting.remove(&id);
            match self.attempt(run, &tasks[id]) {
                Ok(()) => drop(done.insert(id)),
                Err(Ending::Killed) => return Err(Ending::Killed),
                Err(_) => {}
            }
        }
        if done.len() == tasks.len() { Ok(()) } else { Err(Ending::Failed) }
    }

    fn attempt(&mut self, run: &mut Run, task: &Task) -> Result<(), Ending> {
        if self.random.u8(..100) < run.odds.surprise {
            let what = self.world.surprise(&mut self.random);
            self.note(format!("    ({what})"));
            run.was_surprised = true;
        }
        let summary = task.step.summary();
        let mishap = self.random.choice(Mishap::ALL);
        // Few stories reach these steps, so those that do must not pass them by.
        let rare = ["delete-status-entry", "discard-file", "set-aside"];
        let weight = if rare.contains(&summary.kind) { 5 } else { 1 };
        let mishap = mishap.filter(|_| self.random.u8(..100) < weight * run.odds.mishap);
        let remark = mishap.map(|mishap| format!(" ({mishap:?})")).unwrap_or_default();
        self.note(format!("    {}{remark}", summary.text));
        run.has_changed |= matches!(summary.effect, Effect::Changes | Effect::Destroys(_));
        if matches!(mishap, None | Some(Mishap::FailsAfter | Mishap::KilledAfter)) {
            self.take_effect(run, &task.step)?;
        }
        self.mishaps.entry(summary.kind).or_default().extend(mishap);
        match mishap {
            Some(Mishap::FailsBefore | Mishap::FailsAfter) => Err(Ending::Failed),
            Some(Mishap::KilledBefore | Mishap::KilledAfter) => Err(Ending::Killed),
            None => {
                run.lookout.has_drained |=
                    matches!(task.step, Step::Node(.., NodeStep::Drain { .. }));
                if let Some(journal) = &mut self.world.host.journal {
                    journal.done.extend(task.once);
                }
                Ok(())
            }
        }
    }

    fn take_effect(&mut self, run: &Run, step: &Step) -> Result<(), Ending> {
        self.world.now += Duration::from_secs(1);
        let before = self.world.clone();
        steps::perform(&mut self.world, &self.story, step).map_err(|reason| {
            self.note(format!("      failed: {reason}"));
            Ending::Failed
        })?;
        // What changes during the wait for the lock is its holder's doing.
        if !matches!(step, Step::Etcd(_, EtcdStep::Lock { .. })) {
            promises::check_step(&self.story, &before, &self.world, !run.was_surprised);
        }
        Ok(())
    }
}

impl Drop for Simulation {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.history.join("\n"));
        }
    }
}
