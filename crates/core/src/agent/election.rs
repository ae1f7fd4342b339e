//! Leader election for the floating address (VIP): a state machine from events and time to actions.
//!
//! Two rules keep two hosts from having the address in mode `announce`:
//!
//! 1. The holder gives it a kernel lifetime that ends [`KERNEL_SLACK`] before its Lease would, counted
//!    from when it *sent* its last confirmed renewal. It releases the Lease only after unbinding.
//! 2. Another agent claims the Lease only after *seeing* no renewal for the whole duration, and the
//!    claim fails if there was one.
//!
//! A renewal is sent before it is seen, so no clocks are compared and no delay can break the rules.

use std::time::Duration;

use super::lease::{Holder, Identity, Lease, State, Term};

/// The time since some fixed point, on a clock that is never set.
pub type Moment = Duration;

/// Between probes of the API server, and between renewals.
pub const RENEW_INTERVAL: Duration = Duration::from_millis(250);
/// The kernel batches expiry, and has been seen to be 0.85 s late.
pub const KERNEL_SLACK: Duration = Duration::from_secs(1);
/// The agent unbinds this long before the kernel could, since only the agent ends the connections.
const HEAD_START: Duration = Duration::from_millis(60);
/// The address's lifetime is not refreshed for a smaller gain than this.
const MIN_EXTENSION: Duration = Duration::from_millis(50);
const SWEEP: Duration = Duration::from_secs(5);
const MAX_ANNOUNCE_PAUSE: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressMode {
    Announce,
    Routed {
        has_hook: bool,
    },
    /// There is no address, and the holder only removes dead control planes.
    LeaseOnly,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Participation {
    Active,
    /// Gives up the Lease. A routed address stays, since the provider may still send clients here.
    Aside,
    Stopping,
    /// Touches neither the Lease nor the address, which may be another process's.
    Standby,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Probe,
    Claim {
        version: String,
        term: Term,
    },
    Renew(Term),
    Release(Term),
    RecreateLease,
    RunHook(Term),
    /// The outcomes of these two must be reported before the next action is asked for.
    Bind {
        seconds: u64,
        is_first: bool,
    },
    Unbind,
    Announce,
}

/// A request that gets no answer needs no event, except for a claim.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Probed {
        sent: Moment,
        ready: bool,
    },
    /// `None` if there is no Lease.
    Seen(Option<Lease>),
    Claimed {
        term: Term,
        won: bool,
    },
    Renewed {
        term: Term,
        sent: Moment,
    },
    /// The Lease no longer names this term.
    Ended(Term),
    HookEnded {
        term: Term,
        ok: bool,
    },
    Bound {
        until: Moment,
        was_missing: bool,
    },
    BindFailed,
    Unbound,
    Participation(Participation),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Leadership {
    Out,
    Claiming { term: Term, sent: Moment },
    Held { term: Term, confirmed: Moment, hook: Hook },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Hook {
    Due,
    Running,
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Address {
    /// An earlier run of the agent may have left it.
    Unknown,
    Absent,
    Until(Moment),
}

#[derive(Clone, Debug)]
pub struct Election {
    me: Identity,
    duty: AddressMode,
    duration: Duration,
    participation: Participation,
    last_term: Term,
    /// When the latest probe that has an answer was sent, and whether it found the server ready.
    probed: Option<(Moment, bool)>,
    /// The Lease if it exists, and when its holder's last renewal was first seen.
    seen: Option<(Option<Lease>, Moment)>,
    leadership: Leadership,
    /// A term to release, and until when that is worth trying.
    pending_release: Option<(Term, Moment)>,
    abstain_until: Moment,
    address: Address,
    binds_fail_since: Option<Moment>,
    announce_pause: Duration,
    due: Due,
}

/// When each kind of action may next be taken.
#[derive(Clone, Debug, Default)]
struct Due {
    probe: Moment,
    renewal: Moment,
    write: Moment,
    netlink: Moment,
    announcement: Moment,
    sweep: Moment,
}

impl Election {
    /// `seed` must be random, so that no run of the agent repeats another's terms.
    pub fn new(
        me: Identity,
        duty: AddressMode,
        duration: Duration,
        seed: u64,
        now: Moment,
    ) -> Self {
        Self {
            me,
            duty,
            duration,
            participation: Participation::Active,
            last_term: Term(seed),
            probed: None,
            seen: None,
            leadership: Leadership::Out,
            pending_release: None,
            abstain_until: now,
            address: if duty == AddressMode::LeaseOnly {
                Address::Absent
            } else {
                Address::Unknown
            },
            binds_fail_since: None,
            announce_pause: RENEW_INTERVAL,
            // An agent that restarts gets the chance to carry on with the address that it had.
            due: Due { sweep: now + duration, ..Due::default() },
        }
    }

    pub fn handle(&mut self, event: Event, now: Moment) {
        match (event, &mut self.leadership) {
            (Event::Probed { sent, ready }, _) => {
                self.probed = self.probed.max(Some((sent, ready)))
            }
            (Event::Seen(lease), _) => self.see(lease, now),
            (Event::Participation(participation), _) => self.participation = participation,
            (Event::Claimed { term, won }, &mut Leadership::Claiming { term: own, sent })
                if term == own =>
            {
                let has_hook = self.duty == AddressMode::Routed { has_hook: true };
                let hook = if has_hook { Hook::Due } else { Hook::Done };
                self.leadership = if won {
                    Leadership::Held { term, confirmed: sent, hook }
                } else {
                    Leadership::Out
                };
                self.due.renewal = self.due.probe;
            }
            (Event::Renewed { term, sent }, Leadership::Held { term: own, confirmed, .. })
                if term == *own =>
            {
                *confirmed = sent.max(*confirmed);
            }
            (Event::HookEnded { term, ok }, Leadership::Held { term: own, hook, .. })
                if term == *own =>
            {
                *hook = Hook::Done;
                if !ok {
                    // Long enough for every other agent to notice, and try to take over.
                    self.resign(now, 2 * self.duration);
                }
            }
            (Event::Ended(term), _) => {
                if self.term() == Some(term) {
                    self.leadership = Leadership::Out;
                }
                if let Some((_, until)) =
                    self.pending_release.as_mut().filter(|(unreleased, _)| *unreleased == term)
                {
                    *until = now;
                }
            }
            (Event::Bound { until, was_missing }, _) => {
                if self.binds_fail_since.take().is_some() || was_missing || !self.is_bound() {
                    (self.due.announcement, self.announce_pause) = (now, RENEW_INTERVAL);
                }
                (self.address, self.due.netlink) = (Address::Until(until), now);
            }
            (Event::BindFailed, _) => drop(self.binds_fail_since.get_or_insert(now)),
            (Event::Unbound, _) => (self.address, self.due.netlink) = (Address::Absent, now),
            (Event::Claimed { .. } | Event::Renewed { .. } | Event::HookEnded { .. }, _) => {}
        }
    }

    /// Call it until it returns `None`, with a fresh time for each call.
    pub fn next(&mut self, now: Moment) -> Option<Action> {
        if self.participation != Participation::Standby {
            self.resign_if_unfit(now);
            if let Some(action) = self.reconcile_address(now).or_else(|| self.reconcile_lease(now))
            {
                return Some(action);
            }
        }
        fire_if_due(&mut self.due.probe, now, RENEW_INTERVAL).then_some(Action::Probe)
    }

    /// When to call [`Self::next`] again if no event comes first.
    pub fn wake_at(&self, now: Moment) -> Moment {
        let last_whole_second = Duration::from_secs(1) + MIN_EXTENSION;
        let times = [
            self.deadline().map(|deadline| deadline.saturating_sub(last_whole_second)),
            self.bound_until().map(|until| until.saturating_sub(HEAD_START)),
            self.holder().map(|(holder, since)| since + holder.duration),
            Some(self.due.renewal),
            Some(self.due.announcement),
        ];
        times.into_iter().flatten().filter(|time| *time > now).fold(self.due.probe, Moment::min)
    }

    pub fn state(&self) -> State {
        match (self.participation, self.leadership) {
            (Participation::Standby, _) => State::Standby,
            (Participation::Stopping, _) => State::Stopped,
            (Participation::Aside, _) => State::Aside,
            (_, Leadership::Held { hook: Hook::Done, .. })
                if self.is_bound() || self.duty == AddressMode::LeaseOnly =>
            {
                State::Holding
            }
            _ => State::Active,
        }
    }

    pub fn term(&self) -> Option<Term> {
        match self.leadership {
            Leadership::Held { term, .. } => Some(term),
            Leadership::Out | Leadership::Claiming { .. } => None,
        }
    }

    pub fn lease(&self) -> Option<&Lease> {
        self.seen.as_ref()?.0.as_ref()
    }

    pub fn is_bound(&self) -> bool {
        self.bound_until().is_some()
    }

    pub fn is_ready(&self, now: Moment) -> bool {
        self.ready_at().is_some_and(|sent| now < sent + self.duration - KERNEL_SLACK)
    }

    /// Whether it has released the address and the Lease, so that the process may exit.
    pub fn can_exit(&self, now: Moment) -> bool {
        self.participation == Participation::Standby
            || self.leadership == Leadership::Out
                && self.address == Address::Absent
                && self.unreleased(now).is_none()
    }

    /// How long a request may take and still extend the address's lifetime.
    pub fn request_limit(&self) -> Duration {
        (self.duration - KERNEL_SLACK - Duration::from_secs(1)).min(Duration::from_secs(10))
    }

    fn see(&mut self, lease: Option<Lease>, now: Moment) {
        let holder = lease.as_ref().and_then(|lease| lease.holder.as_ref());
        let since = self
            .holder()
            .filter(|(known, _)| Some(*known) == holder)
            .map_or(now, |(_, since)| since);
        if self.lease().map(|known| &known.version) != lease.as_ref().map(|lease| &lease.version) {
            // A claim that lost to a mere change of the agent list is retried at once.
            self.due.write = now;
        }
        self.seen = Some((lease, since));
    }

    fn holder(&self) -> Option<(&Holder, Moment)> {
        let (lease, since) = self.seen.as_ref()?;
        Some((lease.as_ref()?.holder.as_ref()?, *since))
    }

    fn ready_at(&self) -> Option<Moment> {
        self.probed.and_then(|(sent, ready)| ready.then_some(sent))
    }

    fn bound_until(&self) -> Option<Moment> {
        match self.address {
            Address::Until(until) => Some(until),
            Address::Unknown | Address::Absent => None,
        }
    }

    fn unreleased(&self, now: Moment) -> Option<Term> {
        self.pending_release.and_then(|(term, until)| (now < until).then_some(term))
    }

    /// Until when this host may have the address, by what is known now.
    fn deadline(&self) -> Option<Moment> {
        let proof = match (self.duty, self.leadership) {
            (AddressMode::Announce, Leadership::Held { confirmed, .. }) => {
                confirmed.min(self.ready_at()?)
            }
            (AddressMode::Routed { .. }, _) if self.participation != Participation::Stopping => {
                self.ready_at()?
            }
            _ => return None,
        };
        Some(proof + self.duration - KERNEL_SLACK)
    }

    fn resign_if_unfit(&mut self, now: Moment) {
        let Leadership::Held { confirmed, .. } = self.leadership else { return };
        let is_long_ago = |time: Moment| now >= time + self.duration;
        if self.participation != Participation::Active || self.ready_at().is_none_or(is_long_ago) {
            self.resign(now, Duration::ZERO);
        } else if is_long_ago(confirmed) || self.binds_fail_since.is_some_and(is_long_ago) {
            // Its renewals may still be arriving, and would keep a healthier host out.
            self.resign(now, self.duration);
        }
    }

    fn resign(&mut self, now: Moment, pause: Duration) {
        self.pending_release = self.term().map(|term| (term, now + self.duration));
        (self.leadership, self.binds_fail_since) = (Leadership::Out, None);
        (self.abstain_until, self.due.write) = (now + pause, now);
    }

    fn reconcile_address(&mut self, now: Moment) -> Option<Action> {
        if self.duty == AddressMode::LeaseOnly {
            return None;
        }
        let deadline = self.deadline();
        let seconds = deadline.map_or(0, |deadline| deadline.saturating_sub(now).as_secs());
        let end = now + Duration::from_secs(seconds);
        let gains =
            seconds > 0 && self.bound_until().is_none_or(|until| end >= until + MIN_EXTENSION);
        if gains && fire_if_due(&mut self.due.netlink, now, RENEW_INTERVAL) {
            return Some(Action::Bind { seconds, is_first: !self.is_bound() });
        }
        let must_go = match self.address {
            Address::Until(until) => deadline.is_none() || now + HEAD_START >= until,
            Address::Unknown if self.participation == Participation::Stopping => true,
            Address::Unknown
                if self.duty == AddressMode::Announce && self.unreleased(now).is_some() =>
            {
                true
            }
            // Whatever put it here, it would outlive this API server.
            Address::Unknown | Address::Absent => now >= self.due.sweep,
        };
        if must_go && fire_if_due(&mut self.due.netlink, now, RENEW_INTERVAL) {
            self.due.sweep = now + SWEEP;
            return Some(Action::Unbind);
        }
        let announces = self.duty == AddressMode::Announce && self.is_bound() && !must_go;
        (announces && fire_if_due(&mut self.due.announcement, now, self.announce_pause)).then(
            || {
                self.announce_pause = MAX_ANNOUNCE_PAUSE.min(2 * self.announce_pause);
                Action::Announce
            },
        )
    }

    fn reconcile_lease(&mut self, now: Moment) -> Option<Action> {
        match self.leadership {
            Leadership::Held { term, confirmed, hook: Hook::Due } => {
                self.leadership = Leadership::Held { term, confirmed, hook: Hook::Running };
                Some(Action::RunHook(term))
            }
            Leadership::Held { term, .. } => {
                fire_if_due(&mut self.due.renewal, now, RENEW_INTERVAL)
                    .then_some(Action::Renew(term))
            }
            Leadership::Claiming { .. } => None,
            Leadership::Out
                if self.participation == Participation::Active
                    && self.is_ready(now)
                    && now >= self.abstain_until =>
            {
                self.campaign(now)
            }
            Leadership::Out => self.release_lease(now),
        }
    }

    fn campaign(&mut self, now: Moment) -> Option<Action> {
        let is_open = |(holder, since): (&Holder, Moment)| {
            holder.identity == self.me || now >= since + holder.duration
        };
        if self.seen.is_none()
            || !self.holder().is_none_or(is_open)
            || !fire_if_due(&mut self.due.write, now, RENEW_INTERVAL)
        {
            return None;
        }
        let Some(version) = self.lease().map(|lease| lease.version.clone()) else {
            return Some(Action::RecreateLease);
        };
        self.last_term = Term(self.last_term.0.wrapping_add(1));
        self.leadership = Leadership::Claiming { term: self.last_term, sent: now };
        Some(Action::Claim { version, term: self.last_term })
    }

    fn release_lease(&mut self, now: Moment) -> Option<Action> {
        // The Lease may name a term of an earlier run, or of a claim whose answer was lost.
        let named = self
            .holder()
            .filter(|(holder, _)| holder.identity == self.me)
            .map(|(holder, _)| holder.term);
        let is_undecided = self.probed.is_none() && self.participation == Participation::Active;
        if let Some(term) = named.filter(|_| !is_undecided)
            && self.pending_release.is_none_or(|(last, until)| last != term && now >= until)
        {
            self.pending_release = Some((term, now + self.duration));
        }
        let is_unbound = self.duty != AddressMode::Announce || self.address == Address::Absent;
        let term = self.unreleased(now).filter(|_| is_unbound)?;
        fire_if_due(&mut self.due.write, now, RENEW_INTERVAL).then_some(Action::Release(term))
    }
}

/// Whether something is due. If so, it is next due after `pause`.
fn fire_if_due(due: &mut Moment, now: Moment, pause: Duration) -> bool {
    let is_due = now >= *due;
    if is_due {
        *due = now + pause;
    }
    is_due
}
