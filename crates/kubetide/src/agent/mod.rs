//! `agent run`: carries out the election's actions, and feeds the results back to it.

pub mod balancer;
mod cluster;
pub mod credential;
mod remove_dead;
mod roster;
mod split_brain;
mod status_server;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use kubetide_core::agent::election::{Action, AddressMode, Election, Event, Moment, Participation};
use kubetide_core::agent::lease::{Identity, Lease, State, Term};
use kubetide_core::agent::{Counters, SETTINGS, Settings, Status};
use kubetide_core::config::{FloatingAddress, FloatingMode};
use kubetide_core::{Problem, keywords, problem, state};
use kubetide_drivers::network::{Floating, Place, Unbound};
use kubetide_drivers::systemd::Notifier;
use kubetide_drivers::{crypto, files, program};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};

use self::cluster::Cluster;
use crate::output::to_stderr;

const HOOK_LIMIT: Duration = Duration::from_secs(30);
/// These three together stay below the unit's `TimeoutStopSec`.
const LINGER: Duration = Duration::from_secs(10);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);
const SIGN_OFF_TIMEOUT: Duration = Duration::from_secs(1);
/// Between watchdog pings to systemd.
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);

/// A message from a task to the agent's main loop.
enum Message {
    Election(Event),
    /// Whether this host's Node is leaving, or `None` if there is no such Node.
    Node(Option<bool>),
    Outcome(Topic, Result<(), String>),
    Question(oneshot::Sender<Status>),
    /// No other cluster has the VIP, or has replaced this one.
    Cleared,
    Superseded(bool),
    Signal,
}

keywords!(
    /// Causes come before their effects.
    Topic {
        OtherCluster = "another cluster",
        Readiness = "the API server",
        Watch = "watching the Lease",
        Claim = "claiming the Lease",
        Renewal = "renewing the Lease",
        Address = "the VIP",
        Announcement = "announcing the VIP",
        Hook = "the hook",
        ApiServers = "listing the API servers for the nodes",
        Credential = "renewing the credential",
        StatusPort = "the status port",
    }
);

type MessageSender = mpsc::UnboundedSender<Message>;

struct Agent {
    settings: Settings,
    election: Election,
    epoch: Instant,
    floating: Option<Floating>,
    cluster: Cluster,
    sender: MessageSender,
    inbox: mpsc::UnboundedReceiver<Message>,
    notifier: Notifier,
    /// The term that the hook was last started for. Dropping the set kills it.
    hook: Option<(Term, JoinSet<()>)>,
    is_holder: Arc<AtomicBool>,
    has_node: bool,
    is_stopping: bool,
    is_superseded: bool,
    /// When the VIP was last known to be this cluster's, or free.
    last_cleared: Option<Instant>,
    request_clearance: Arc<Notify>,
    errors: BTreeMap<Topic, String>,
    counters: Counters,
    logged_state: Option<State>,
    next_housekeeping: Instant,
    reports: roster::Reports,
}

pub async fn run() -> Result<(), Problem> {
    let text = files::read(Path::new(SETTINGS)).map_err(|error| {
        Problem::from(error).next("set the agent up with: kubetide agent install")
    })?;
    let mut agent = Agent::start(state::decode(SETTINGS, &text)?).await?;
    agent.work_until(|agent| agent.is_stopping).await;
    agent.stop().await;
    Ok(())
}

fn log(text: impl std::fmt::Display) {
    to_stderr(&format!("{text}\n"));
}

/// For work that reads the disk or runs programs, and so must not share the election's thread.
fn in_own_thread(work: impl AsyncFnOnce() + Send + 'static) -> Result<(), Problem> {
    let cannot = |error: std::io::Error| problem!(Io, "cannot start a thread: {error}");
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(cannot)?;
    std::thread::Builder::new().spawn(move || runtime.block_on(work())).map(drop).map_err(cannot)
}

impl Agent {
    async fn start(settings: Settings) -> Result<Self, Problem> {
        let (sender, inbox) = mpsc::unbounded_channel();
        let (duty, floating) = match &settings.cluster.floating {
            None => (AddressMode::LeaseOnly, None),
            Some(FloatingAddress { address, mode: FloatingMode::Announce, interface, .. }) => (
                AddressMode::Announce,
                Some(Floating::new(*address, Place::Link(interface.clone()))?),
            ),
            Some(FloatingAddress { address, mode: FloatingMode::Routed, hook, .. }) => (
                AddressMode::Routed { has_hook: hook.is_some() },
                Some(Floating::new(*address, Place::Loopback)?),
            ),
        };
        let (seed, duration) =
            (u64::from_ne_bytes(crypto::random()), settings.cluster.lease_duration());
        let mut election =
            Election::new(Identity::of(&settings), duty, duration, seed, Moment::ZERO);
        if settings.standby {
            election.handle(Event::Participation(Participation::Standby), Moment::ZERO);
        }
        let cluster = Cluster::start(&settings, election.request_limit(), sender.clone()).await?;
        for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
            let mut signals =
                signal(kind).map_err(|error| problem!(Io, "cannot handle signals: {error}"))?;
            let sender = sender.clone();
            tokio::spawn(
                async move { signals.recv().await.map(|()| sender.send(Message::Signal)) },
            );
        }
        tokio::spawn(status_server::serve(sender.clone()));
        let is_holder = Arc::new(AtomicBool::new(false));
        if let Some(after) = settings.cluster.remove_dead_after {
            remove_dead::start(after, is_holder.clone())?;
        }
        let request_clearance = split_brain::start(&settings, sender.clone())?;
        let notifier = Notifier::from_environment();
        notifier.send("READY=1");
        Ok(Self {
            settings,
            election,
            epoch: Instant::now(),
            floating,
            cluster,
            sender,
            inbox,
            notifier,
            hook: None,
            is_holder,
            has_node: true,
            is_stopping: false,
            is_superseded: false,
            last_cleared: None,
            request_clearance,
            errors: BTreeMap::new(),
            counters: Counters::default(),
            logged_state: None,
            next_housekeeping: Instant::now(),
            reports: roster::Reports::default(),
        })
    }

    fn now(&self) -> Moment {
        self.epoch.elapsed()
    }

    fn tell(&mut self, event: Event) {
        self.election.handle(event, self.epoch.elapsed());
    }

    async fn work_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        loop {
            // After a stall, pending messages are handled before anything is decided.
            while let Ok(message) = self.inbox.try_recv() {
                self.receive(message);
            }
            let asked = loop {
                let now = self.now();
                match self.election.next(now) {
                    Some(action) => self.act(action, now).await,
                    None => break now,
                }
            };
            self.housekeeping();
            if is_done(self) {
                return;
            }
            let wake = self.epoch + self.election.wake_at(asked);
            if let Ok(Some(message)) = timeout_at(wake, self.inbox.recv()).await {
                self.receive(message);
            }
        }
    }

    /// A provider takes time to move a routed VIP, so it stays bound until the next hook has run.
    async fn stop(&mut self) {
        let has_successor = |agent: &Self| {
            agent.election.lease().is_some_and(|lease| lease.has_successor(&agent.settings.node))
        };
        if self.hook.is_some() && has_successor(self) {
            self.tell(Event::Participation(Participation::Aside));
            let limit = Instant::now() + LINGER;
            let has_moved = |agent: &Self| {
                agent.status().holder.is_some_and(|node| node != agent.settings.node)
            };
            self.work_until(|agent| {
                has_moved(agent) || !agent.election.is_bound() || Instant::now() >= limit
            })
            .await;
        }
        if !self.settings.standby {
            self.tell(Event::Participation(Participation::Stopping));
        }
        let limit = Instant::now() + RELEASE_TIMEOUT;
        self.work_until(|agent| agent.election.can_exit(agent.now()) || Instant::now() >= limit)
            .await;
        // Whoever removes the agent for good deletes its settings first.
        let entry = self.entry(State::Stopped).filter(|_| Path::new(SETTINGS).exists());
        let _ =
            timeout(SIGN_OFF_TIMEOUT, self.cluster.sign_off(entry, self.election.lease())).await;
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Election(Event::Probed { sent, .. }) if self.is_superseded => {
                self.tell(Event::Probed { sent, ready: false });
            }
            Message::Election(event) => {
                if self.shows_live_holder(&event) {
                    self.last_cleared = Some(Instant::now());
                }
                self.counters.terms += u64::from(matches!(event, Event::Claimed { won: true, .. }));
                self.counters.renewals += u64::from(matches!(event, Event::Renewed { .. }));
                self.tell(event);
            }
            Message::Node(is_leaving) => {
                self.has_node = is_leaving.is_some();
                // A Node that is gone was either asked to leave, or has yet to register.
                if let Some(is_leaving) =
                    is_leaving.filter(|_| !self.settings.standby && !self.is_stopping)
                {
                    let part =
                        if is_leaving { Participation::Aside } else { Participation::Active };
                    self.tell(Event::Participation(part));
                }
            }
            Message::Outcome(topic, outcome) => self.note(topic, outcome),
            Message::Question(answer) => drop(answer.send(self.status())),
            Message::Cleared => self.last_cleared = Some(Instant::now()),
            Message::Superseded(is_superseded) => self.is_superseded = is_superseded,
            Message::Signal => self.is_stopping = true,
        }
    }

    /// A Lease that is merely there may be from before every host lost power.
    fn shows_live_holder(&self, event: &Event) -> bool {
        let known = self.election.lease().and_then(|lease| lease.holder.as_ref());
        let Event::Seen(Some(Lease { holder: Some(holder), .. })) = event else { return false };
        known.is_some_and(|known| known != holder)
    }

    /// No other cluster takes the VIP from a live holder, so a failover needs no check.
    fn claim(&mut self, version: &str, term: Term) {
        let recently = 2 * self.settings.cluster.lease_duration();
        if self.last_cleared.is_some_and(|time| time.elapsed() < recently) {
            return self.cluster.claim(version, term);
        }
        self.request_clearance.notify_one();
        self.tell(Event::Claimed { term, won: false });
    }

    async fn act(&mut self, action: Action, now: Moment) {
        match action {
            Action::Probe => self.cluster.probe(now),
            Action::Claim { version, term } => self.claim(&version, term),
            Action::Renew(term) => self.cluster.renew(term, now),
            Action::Release(term) => self.cluster.release(term, self.election.lease()),
            Action::RecreateLease => self.cluster.recreate_lease(),
            Action::RunHook(term) => self.run_hook(term),
            Action::Bind { seconds, is_first } => self.bind(seconds, is_first, now).await,
            Action::Unbind => self.unbind().await,
            Action::Announce => {
                let sent = self.floating.as_ref().map_or(Ok(()), Floating::announce);
                self.note(Topic::Announcement, sent.map_err(|error| error.to_string()));
            }
        }
    }

    async fn bind(&mut self, seconds: u64, is_first: bool, now: Moment) {
        let Some(floating) = &mut self.floating else { return };
        let bound = floating.bind(seconds.try_into().unwrap_or(1), is_first).await;
        match bound {
            Ok(was_missing) => {
                if was_missing && is_first {
                    log("bound the VIP");
                } else if was_missing {
                    log("the VIP was missing, and is bound again");
                }
                self.tell(Event::Bound { until: now + Duration::from_secs(seconds), was_missing });
            }
            Err(_) => self.tell(Event::BindFailed),
        }
        self.note(Topic::Address, bound.map(drop).map_err(|error| error.to_string()));
    }

    async fn unbind(&mut self) {
        let Some(floating) = &mut self.floating else { return };
        match floating.unbind().await {
            Err(error) => return self.note(Topic::Address, Err(error.to_string())),
            Ok(Unbound::WasAbsent) => return self.tell(Event::Unbound),
            Ok(Unbound::Removed) => log("released the VIP, and reset its connections"),
            Ok(Unbound::LeftConnections(cause)) => log(format!(
                "released the VIP, but cannot reset its connections, which needs a kernel with CONFIG_INET_DIAG_DESTROY: {cause}"
            )),
        }
        self.counters.unbinds += 1;
        self.tell(Event::Unbound);
    }

    fn run_hook(&mut self, term: Term) {
        let Settings { node, api, cluster, .. } = &self.settings;
        let Some(FloatingAddress { address, hook: Some(hook), .. }) = &cluster.floating else {
            return;
        };
        let argv = [
            hook.display().to_string(),
            address.to_string(),
            node.to_string(),
            api.ip().to_string(),
        ];
        log(format!("running {}", argv.join(" ")));
        let (sender, mut task) = (self.sender.clone(), JoinSet::new());
        task.spawn(async move {
            let outcome =
                program::run_script(&argv.each_ref().map(String::as_str), HOOK_LIMIT).await;
            let _ = sender.send(Message::Election(Event::HookEnded { term, ok: outcome.is_ok() }));
            let outcome = outcome.map(drop).map_err(|error| error.to_string());
            let _ = sender.send(Message::Outcome(Topic::Hook, outcome));
        });
        self.hook = Some((term, task));
    }

    fn housekeeping(&mut self) {
        // A hook that outlived its term could undo the next holder's.
        self.hook.take_if(|(term, _)| self.election.term() != Some(*term));
        self.is_holder.store(self.election.term().is_some(), Ordering::Relaxed);
        let state = self.election.state();
        let is_new = self.logged_state.replace(state) != Some(state);
        if is_new {
            log(format!("state: {state}"));
            self.notifier.send(&format!("STATUS={state}"));
        }
        if is_new || Instant::now() >= self.next_housekeeping {
            self.next_housekeeping = Instant::now() + HOUSEKEEPING_INTERVAL;
            self.notifier.send("WATCHDOG=1");
        }
        self.keep_entry();
        self.publish_api_servers();
    }

    /// Logs each error once, and again when it clears.
    fn note(&mut self, topic: Topic, outcome: Result<(), String>) {
        self.counters.failed_renewals += u64::from(topic == Topic::Renewal && outcome.is_err());
        self.counters.failed_hooks += u64::from(topic == Topic::Hook && outcome.is_err());
        match outcome {
            Err(text) if self.errors.get(&topic) != Some(&text) => {
                log(format!("warning: {topic}: {text}"));
                self.errors.insert(topic, text);
            }
            Ok(()) if self.errors.remove(&topic).is_some() => log(format!("{topic}: recovered")),
            _ => {}
        }
    }

    fn status(&self) -> Status {
        let (lease, state) = (self.election.lease(), self.election.state());
        // The Lease may still name this node from an earlier run of the agent.
        let is_true = |node: &&_| **node != self.settings.node || state == State::Holding;
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            settings: self.settings.clone(),
            state,
            api_ready: self.election.is_ready(self.now()),
            sees_lease: lease.is_some() && !self.errors.contains_key(&Topic::Watch),
            listed: self.is_listed(),
            bound: self.election.is_bound(),
            holder: lease.and_then(Lease::serving_node).filter(is_true).cloned(),
            trouble: self.errors.first_key_value().map(|(topic, text)| format!("{topic}: {text}")),
            counters: self.counters.clone(),
        }
    }
}
