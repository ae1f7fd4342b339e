//! One scenario under way: its world, its clock, and the scheduler that polls its runs.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use futures::future::LocalBoxFuture;
use kubetide_core::kube::Component;

use crate::backend::Fault;
use crate::invariants;
use crate::quorum::{self, Check, Loss};
use crate::scenario::{self, Kind, Operation};
use crate::world::World;

/// Every wait has a limit, so a run that takes this long is going in circles.
const MAX_TICKS: u32 = 5000;

/// The cases that a test has to reach, if its passing is to mean anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Case {
    /// The two were under way at once.
    Overlap(Kind, Kind),
    /// It stopped its member, or changed the member list.
    ChangedEtcd(Kind),
    WaitedForLock(Kind),
    Refused(Kind),
    WaitedForLapse,
    RefusedByPermit,
    RolledBack,
    RerunAfterKill,
    UpgradeBegan,
    LostQuorum(Loss),
}

pub struct Simulation {
    pub operations: Vec<Operation>,
    pub world: RefCell<World>,
    pub random: RefCell<Rng>,
    pub cases: RefCell<BTreeSet<Case>>,
    /// Each kind of step that was reached, and the faults that it met.
    pub faults: RefCell<BTreeMap<&'static str, BTreeSet<Fault>>>,
    /// These two are by host.
    pub last_checks: [Cell<Option<Check>>; 2],
    pub is_running: [Cell<bool>; 2],
    /// Since the last run began, something has happened that was none of its steps.
    pub is_disturbed: Cell<bool>,
    seed: u64,
    start: World,
    tick: Cell<u32>,
    history: RefCell<Vec<(u32, usize, String)>>,
}

impl Simulation {
    pub fn single(seed: u64) -> Self {
        Self::new(seed, scenario::single)
    }

    pub fn pair(seed: u64) -> Self {
        Self::new(seed, |random| scenario::pair(random, seed))
    }

    fn new(seed: u64, invent: impl FnOnce(&mut Rng) -> (World, Vec<Operation>)) -> Self {
        let mut random = Rng::with_seed(seed);
        let (world, operations) = invent(&mut random);
        Self {
            operations,
            start: world.clone(),
            world: world.into(),
            random: random.into(),
            cases: RefCell::default(),
            faults: RefCell::default(),
            last_checks: Default::default(),
            is_running: Default::default(),
            is_disturbed: Cell::new(false),
            seed,
            tick: Cell::new(0),
            history: RefCell::default(),
        }
    }

    /// Polls each future once a tick, in random order, until all have ended. A tick is a second.
    pub fn schedule(&self, mut futures: Vec<LocalBoxFuture<'_, ()>>) {
        let mut context = Context::from_waker(Waker::noop());
        while !futures.is_empty() {
            self.advance();
            self.random.borrow_mut().shuffle(&mut futures);
            futures.retain_mut(|future| future.as_mut().poll(&mut context).is_pending());
        }
    }

    pub async fn sleep(&self, ticks: u32) {
        let end = self.tick.get() + ticks;
        poll_fn(|context| {
            if self.tick.get() >= end {
                return Poll::Ready(());
            }
            // The engine's FuturesUnordered polls only what has been woken.
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }

    pub async fn sleep_up_to(&self, ticks: u32) {
        let ticks = self.random.borrow_mut().u32(..=ticks);
        self.sleep(ticks).await;
    }

    pub fn happens(&self, per_thousand: u32) -> bool {
        per_thousand > 0 && self.random.borrow_mut().u32(..1000) < per_thousand
    }

    /// Makes a change for which the operation on this host answers, and checks the invariants.
    pub fn change<T>(&self, host: usize, make: impl FnOnce(&mut World) -> T) -> T {
        let (operation, world) = (&self.operations[host], &mut *self.world.borrow_mut());
        let before = world.clone();
        let result = make(world);
        world.settle();
        let member = |world: &World| world.etcd.at(operation.machine).map(|peer| peer.running);
        if matches!(
            (member(&before), member(world)),
            (Some(true), Some(false)) | (Some(_), None) | (None, Some(_))
        ) {
            self.reach(Case::ChangedEtcd(operation.kind));
        }
        if let Some(loss) =
            quorum::loss(operation, &self.operations, self.last_checks[host].get(), &before, world)
        {
            self.note(host, format!("etcd loses its quorum: {loss:?}"));
            self.reach(Case::LostQuorum(loss));
            let is_expected = loss != Loss::Forbidden || world.etcd.lock.is_broken;
            assert!(is_expected, "the step cost etcd its quorum");
        }
        // A broken lock takes more than the quorum with it.
        if !world.etcd.lock.is_broken {
            let is_calm = self.operations.len() == 1 && !self.is_disturbed.get();
            invariants::check_step(operation, &before, world, is_calm);
        }
        result
    }

    pub fn reach(&self, case: Case) {
        self.cases.borrow_mut().insert(case);
    }

    pub fn note(&self, host: usize, line: impl Into<String>) {
        self.history.borrow_mut().push((self.tick.get(), host, line.into()));
    }

    fn advance(&self) {
        self.tick.update(|tick| tick + 1);
        assert!(self.tick.get() < MAX_TICKS, "the scenario does not end");
        let mut due = Vec::new();
        {
            let (world, random) = (&mut *self.world.borrow_mut(), &mut *self.random.borrow_mut());
            world.now += Duration::from_secs(1);
            // Only a leader lets leases expire.
            if world.etcd.leader.is_some() {
                world.etcd.lock.tick();
            }
            for (index, host) in world.hosts.iter_mut().enumerate() {
                for component in Component::ALL {
                    if host.kubelet.pod(component).manifest.is_some()
                        && host.kubelet.tick(component, random)
                    {
                        due.push((index, component));
                    }
                }
            }
        }
        for (host, component) in due {
            self.change(host, |world| {
                let verb = world.hosts[host].kubelet.sync(component);
                self.note(host, format!("(the kubelet {verb} {component})"));
            });
        }
    }
}

impl Drop for Simulation {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        let World { etcd, off_since, .. } = &self.start;
        eprintln!("seed {}: {:?}, off since {off_since:?}", self.seed, etcd.lock.holders);
        self.operations.iter().for_each(|operation| eprintln!("  {operation:?}"));
        etcd.peers.iter().for_each(|peer| eprintln!("  {peer:?}"));
        for (tick, host, line) in self.history.get_mut() {
            eprintln!("{tick:4} host {host}: {line}");
        }
    }
}
