//! The election among simulated agents, with arbitrary delays, losses, pauses and crashes. The store
//! and the kernels share no code with it. A failure prints its seed.
#![cfg(test)]

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use kubetide_core::agent::election::{
    Action, AddressMode, Election, Event, Moment, Participation, RENEW_INTERVAL,
};
use kubetide_core::agent::lease::{Holder, Identity, Lease, Term};
use kubetide_core::config::{DEFAULT_LEASE, SHORTEST_LEASE};

const AGENTS: usize = 3;
const STORM: Duration = Duration::from_secs(60);
/// Longer than any delay or pause, and than a Lease after it.
const CALM: Duration = Duration::from_secs(45);
const KERNEL_IS_LATE_BY: u64 = 850;

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

enum Happening {
    Wake(usize),
    /// A request reaches the store. The number is the run of the agent that sent it.
    Request(usize, u32, Action, Moment),
    Reply(usize, u32, Event),
    Mishap,
}

struct Host {
    election: Election,
    duration: Duration,
    run: u32,
    next_wake: Moment,
    paused_until: Moment,
    cut_until: Moment,
    unready_until: Moment,
    /// When the kernel takes the address away.
    address_until: Moment,
}

struct World {
    random: Rng,
    now: Moment,
    agenda: BTreeMap<(Moment, u64), Happening>,
    scheduled: u64,
    hosts: Vec<Host>,
    lease: Option<Lease>,
    version: u64,
    is_stormy: bool,
    stalled_until: Moment,
    kernel_lateness: u64,
    arrivals: usize,
    overlaps: usize,
}

fn identity(host: usize) -> Identity {
    Identity(format!("cp{host}_10.0.0.{host}"))
}

impl World {
    fn new(seed: u64, kernel_lateness: u64, durations: &[Duration]) -> Self {
        let mut random = Rng::with_seed(seed);
        let host = |index| {
            let (duration, zero) = (durations[random.usize(..durations.len())], Moment::ZERO);
            let election = Election::new(
                identity(index),
                AddressMode::Announce,
                duration,
                random.u64(..),
                zero,
            );
            Host {
                election,
                duration,
                run: 0,
                next_wake: zero,
                paused_until: zero,
                cut_until: zero,
                unready_until: zero,
                address_until: zero,
            }
        };
        let hosts = (0..AGENTS).map(host).collect();
        let mut world = Self {
            random,
            now: Moment::ZERO,
            agenda: BTreeMap::new(),
            scheduled: 0,
            hosts,
            lease: None,
            version: 0,
            is_stormy: false,
            stalled_until: Moment::ZERO,
            kernel_lateness,
            arrivals: 0,
            overlaps: 0,
        };
        world.store(Some(None));
        (0..AGENTS).for_each(|host| world.schedule(Moment::ZERO, Happening::Wake(host)));
        world
    }

    fn schedule(&mut self, at: Moment, happening: Happening) {
        self.scheduled += 1;
        self.agenda.insert((at, self.scheduled), happening);
    }

    fn after_delay(&mut self) -> Moment {
        let longest = match self.random.u8(..100) {
            0..3 if self.is_stormy => 12_000,
            3..25 if self.is_stormy => 1_500,
            _ => 10,
        };
        self.now + ms(self.random.u64(1..=longest))
    }

    fn run_for(&mut self, span: Duration, is_stormy: bool) {
        self.is_stormy = is_stormy;
        self.schedule(self.now, Happening::Mishap);
        let end = self.now + span;
        while let Some(entry) = self.agenda.first_entry().filter(|entry| entry.key().0 < end) {
            let ((at, _), happening) = entry.remove_entry();
            self.now = at;
            match happening {
                Happening::Wake(host) if self.hosts[host].next_wake == at => self.wake(host),
                Happening::Request(host, run, action, sent) => self.serve(host, run, action, sent),
                Happening::Reply(host, run, event) => self.deliver(host, run, event),
                Happening::Mishap if is_stormy => self.mishap(),
                Happening::Wake(_) | Happening::Mishap => {}
            }
        }
        self.now = end;
    }

    fn mishap(&mut self) {
        let (index, until) = (self.random.usize(..AGENTS), self.now + ms(self.random.u64(..8_000)));
        let index = self.holders().first().copied().filter(|_| self.random.bool()).unwrap_or(index);
        let host = &mut self.hosts[index];
        match self.random.u8(..7) {
            0 => host.paused_until = until,
            1 => host.cut_until = until,
            2 => host.unready_until = until,
            3 => self.stalled_until = until,
            4 | 5 => {
                let run = host.run;
                self.schedule(
                    self.now,
                    Happening::Reply(index, run, Event::Participation(Participation::Aside)),
                );
                self.schedule(
                    if self.scheduled.is_multiple_of(2) { until } else { self.now + ms(5) },
                    Happening::Reply(index, run, Event::Participation(Participation::Active)),
                );
            }
            // Killed, and started again. The kernel keeps the address.
            _ => {
                let restart = self.now + ms(self.random.u64(..3_000));
                (host.run, host.paused_until) = (host.run + 1, restart);
                host.election = Election::new(
                    identity(index),
                    AddressMode::Announce,
                    host.duration,
                    self.random.u64(..),
                    restart,
                );
            }
        }
        let next = self.now + ms(self.random.u64(..4_000));
        self.schedule(next, Happening::Mishap);
    }

    fn holders(&self) -> Vec<usize> {
        (0..AGENTS).filter(|host| self.hosts[*host].address_until > self.now).collect()
    }

    fn deliver(&mut self, index: usize, run: u32, event: Event) {
        let host = &mut self.hosts[index];
        if host.run != run {
            return;
        }
        if host.paused_until > self.now {
            let resumed = host.paused_until;
            return self.schedule(resumed, Happening::Reply(index, run, event));
        }
        host.election.handle(event, self.now);
        self.wake(index);
    }

    fn wake(&mut self, index: usize) {
        let now = self.now;
        while self.hosts[index].paused_until <= now
            && let Some(action) = self.hosts[index].election.next(now)
        {
            self.act(index, action);
        }
        let host = &mut self.hosts[index];
        let next = host.election.wake_at(now).max(host.paused_until);
        assert!(next > now, "the agent would spin");
        if std::mem::replace(&mut host.next_wake, next) != next {
            self.schedule(next, Happening::Wake(index));
        }
    }

    fn act(&mut self, index: usize, action: Action) {
        let (now, holders) = (self.now, self.holders());
        let (host, was_missing) = (&mut self.hosts[index], !holders.contains(&index));
        match action {
            Action::Bind { seconds, .. } => {
                let until = now + Duration::from_secs(seconds);
                host.address_until = until + ms(self.random.u64(..=self.kernel_lateness));
                host.election.handle(Event::Bound { until, was_missing }, now);
                self.arrivals += usize::from(was_missing);
                self.overlaps += holders.iter().filter(|other| **other != index).count();
            }
            Action::Unbind => {
                host.address_until = now;
                host.election.handle(Event::Unbound, now);
            }
            Action::Announce => assert!(!was_missing, "it announces an address that it lacks"),
            request => {
                let (run, is_cut, limit) =
                    (host.run, host.cut_until > now, host.election.request_limit());
                if let Action::Claim { term, .. } = request {
                    self.schedule(
                        now + limit,
                        Happening::Reply(index, run, Event::Claimed { term, won: false }),
                    );
                }
                let arrival = self.after_delay();
                if !is_cut {
                    self.schedule(arrival, Happening::Request(index, run, request, now));
                }
            }
        }
    }

    fn serve(&mut self, index: usize, run: u32, request: Action, sent: Moment) {
        if request != Action::Probe && self.stalled_until > self.now {
            // etcd loses what was sent to a dead leader.
            return;
        }
        let holder = self.lease.as_ref().and_then(|lease| lease.holder.clone());
        let is_in = |term| {
            holder.as_ref().is_some_and(|it| it.identity == identity(index) && it.term == term)
        };
        let held = |term: Term| Holder {
            identity: identity(index),
            term,
            renew_time: format!("{sent:?}"),
            duration: self.hosts[index].duration,
        };
        let reply = match request {
            Action::Probe => {
                // Stands in for a watch that is started again.
                self.reply(index, run, Event::Seen(self.lease.clone()));
                Event::Probed { sent, ready: self.hosts[index].unready_until <= self.now }
            }
            Action::Claim { version, term } => {
                let won = self.lease.as_ref().is_some_and(|lease| lease.version == version);
                self.store(won.then(|| Some(held(term))));
                Event::Claimed { term, won }
            }
            Action::Renew(term) if is_in(term) => {
                self.store(Some(Some(held(term))));
                Event::Renewed { term, sent }
            }
            Action::Release(term) | Action::Renew(term) => {
                self.store(is_in(term).then_some(None));
                Event::Ended(term)
            }
            other => panic!("the store does not know {other:?}"),
        };
        self.reply(index, run, reply);
    }

    /// Writes a new holder, or none, if there is a change.
    fn store(&mut self, change: Option<Option<Holder>>) {
        let Some(holder) = change else { return };
        self.version += 1;
        self.lease = Some(Lease { version: self.version.to_string(), holder, roster: Vec::new() });
        for index in 0..AGENTS {
            self.reply(index, self.hosts[index].run, Event::Seen(self.lease.clone()));
        }
    }

    fn reply(&mut self, index: usize, run: u32, event: Event) {
        let (at, is_lost) = (self.after_delay(), self.is_stormy && self.random.u8(..20) == 0);
        if !is_lost && self.hosts[index].cut_until <= self.now {
            self.schedule(at, Happening::Reply(index, run, event));
        }
    }

    /// Runs until some host has the address, and says how long that took.
    fn time_to_next_holder(&mut self, other_than: usize) -> Duration {
        let start = self.now;
        while self.holders().iter().all(|holder| *holder == other_than) {
            assert!(self.now < start + CALM, "nobody takes over");
            self.run_for(ms(10), false);
        }
        self.now - start
    }

    fn settled(seed: u64) -> (Self, usize) {
        let mut world = Self::new(seed, KERNEL_IS_LATE_BY, &[DEFAULT_LEASE]);
        world.run_for(ms(5_000 + seed * 37 % 250), false);
        let holder = world.holders()[0];
        (world, holder)
    }
}

fn weather(seed: u64, kernel_lateness: u64) -> World {
    let mut world = World::new(
        seed,
        kernel_lateness,
        &[SHORTEST_LEASE, DEFAULT_LEASE, DEFAULT_LEASE, ms(7_000)],
    );
    world.run_for(STORM, true);
    world
}

#[test]
fn there_are_never_two_holders_and_in_the_end_there_is_one() {
    let mut arrivals = 0;
    for seed in 0..300 {
        let mut world = weather(seed, KERNEL_IS_LATE_BY);
        world.run_for(CALM, false);
        let settled = (world.holders(), world.arrivals);
        world.run_for(Duration::from_secs(10), false);
        assert_eq!((world.overlaps, settled.0.len()), (0, 1), "seed {seed}");
        assert_eq!((world.holders(), world.arrivals), settled, "seed {seed}: it keeps moving");
        arrivals += world.arrivals;
    }
    assert!(arrivals > 2_000, "the storms moved the address only {arrivals} times");
}

#[test]
fn the_simulation_notices_a_kernel_that_is_later_than_allowed_for() {
    assert!((0..300).any(|seed| weather(seed, 2_000).overlaps > 0));
}

#[test]
fn the_address_outlasts_an_etcd_election() {
    for seed in 0..50 {
        let (mut world, holder) = World::settled(seed);
        world.stalled_until = world.now + ms(1_750);
        world.run_for(ms(10_000), false);
        assert_eq!((world.holders(), world.arrivals), (vec![holder], 1), "seed {seed}");
    }
}

#[test]
fn a_planned_move_waits_for_no_expiry_and_a_death_for_one() {
    for seed in 0..50 {
        let (mut world, holder) = World::settled(seed);
        world.deliver(holder, 0, Event::Participation(Participation::Stopping));
        assert!(world.time_to_next_holder(holder) < 2 * RENEW_INTERVAL, "seed {seed}");

        let (mut world, holder) = World::settled(seed);
        world.hosts[holder].cut_until = Moment::MAX;
        assert!(
            world.time_to_next_holder(holder) < DEFAULT_LEASE + 2 * RENEW_INTERVAL,
            "seed {seed}"
        );
    }
}

/// The one case that no Lease can exclude: the bind was decided in time, and is carried out late.
#[test]
fn an_agent_that_was_stopped_just_before_binding_unbinds_before_it_announces() {
    let (world, holder) = World::settled(1);
    let mut election = world.hosts[holder].election.clone();
    let (until, resumed) = (world.now + ms(2_000), world.now + ms(60_000));
    election.handle(Event::Bound { until, was_missing: true }, resumed);
    assert_eq!(election.next(resumed), Some(Action::Unbind));
}
