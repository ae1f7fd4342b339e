//! Carries out steps. What to do was decided by a planner; only how is decided here.

mod accounts;
mod agent;
mod api_endpoints;
mod backup;
mod balancer;
mod cluster;
mod crash_watcher;
mod etcd;
mod host;
mod node;
mod peer_url;
mod permit;
mod pki;
mod pods;
mod prepare;
mod recovery;
mod renewal;
mod rollout;
mod script;
mod service_files;
mod timer;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::OptionFuture;
use kubetide_core::config::Timeouts;
use kubetide_core::kube::Component;
use kubetide_core::plan::Task;
use kubetide_core::planner::setup::phase::Phase;
use kubetide_core::state::{Once, Stored};
use kubetide_core::step::RebootStep;
use kubetide_core::step::{KubeletStep, Step};
use kubetide_core::{Code, Problem, problem};
use kubetide_drivers::etcd::{LeaseId, MembershipLock};
use kubetide_drivers::systemd;
use kubetide_drivers::{network, state};

pub use self::host::read_pod_log;
pub use self::node::{delete_proxy_pods, tolerate};
pub use self::pki::issue_credential;
pub use self::service_files::copy_program;

use self::crash_watcher::CrashWatcher;
use crate::fleet::Fleet;
use crate::output::{Activity, Progress};
use crate::supply::Supply;

pub struct Executor<'a> {
    pub progress: &'a Progress,
    /// How long a failing call is retried.
    api_timeout: Duration,
    etcd_timeout: Duration,
    lock: RefCell<Option<MembershipLock>>,
    /// etcd's, while a recovery holds it.
    peer_port: RefCell<Option<std::net::TcpListener>>,
    done: RefCell<Vec<Step>>,
    /// When this run last stopped each component.
    stopped: RefCell<BTreeMap<Component, tokio::time::Instant>>,
    /// Without a journal on disk, one-shot steps are noted here.
    pub marks: Option<RefCell<BTreeSet<Once>>>,
    crash_watcher: CrashWatcher,
    is_watching: Cell<bool>,
    /// Where an operation has other hosts to work on.
    pub fleet: Option<&'a Fleet>,
    /// Where it has programs or images to install.
    pub supply: Option<&'a Supply>,
}

impl<'a> Executor<'a> {
    pub fn new(progress: &'a Progress, timeouts: &Timeouts) -> Self {
        Self {
            progress,
            api_timeout: timeouts.kubernetes_api_call,
            etcd_timeout: timeouts.etcd_api_call,
            lock: RefCell::new(None),
            peer_port: RefCell::default(),
            done: RefCell::default(),
            stopped: RefCell::default(),
            marks: None,
            crash_watcher: CrashWatcher::new(),
            is_watching: Cell::new(true),
            fleet: None,
            supply: None,
        }
    }

    pub async fn run(&self, task: &Task) -> Result<(), Problem> {
        let summary = task.step.summary();
        let _permit = OptionFuture::from(self.fleet.map(|fleet| fleet.parallel.acquire())).await;
        let is_watched = self.is_watching.get() && task.step.waits_on_node();
        let work = async |activity: &Activity<'_>| {
            tokio::select! {
                outcome = self.perform(&task.step, activity) => outcome?,
                cause = self.crash_watcher.cause(), if is_watched => return Err(cause),
            }
            self.done.borrow_mut().push(task.step.clone());
            match (task.once, &self.marks) {
                (None, _) => {}
                (mark, Some(marks)) => marks.borrow_mut().extend(mark),
                (mark, None) => state::update_journal(|journal| journal.done.extend(mark))?,
            }
            Ok(())
        };
        let result = self.progress.step(summary.kind, task.phase, summary.text.clone(), work).await;
        result.map_err(|problem| problem.of(&summary.text))
    }

    /// For steps that leave nothing to observe, and where there is no journal to ask.
    pub fn has_done(&self, is_it: impl Fn(&Step) -> bool) -> bool {
        self.done.borrow().iter().any(is_it)
    }

    pub fn done(&self) -> Vec<Step> {
        self.done.borrow().clone()
    }

    /// What a phase that runs by itself has in place of the host's record and journal.
    pub fn stored_for(&self, phase: Phase) -> Stored {
        let marks = self.marks.as_ref().map(|marks| marks.borrow().clone());
        phase.stored(marks.unwrap_or_default(), self.has_done(|_| true))
    }

    /// The lease of etcd's membership lock, while this run holds it.
    pub fn lease(&self) -> Option<LeaseId> {
        self.lock.borrow().as_ref().map(MembershipLock::lease)
    }

    /// From now on, waits run to their deadline: what crashes may be the very thing being undone.
    pub fn stop_watching(&self) {
        self.is_watching.set(false);
    }

    pub async fn release(&self) {
        if let Some(lock) = self.lock.take() {
            lock.release().await;
        }
    }

    async fn perform(&self, step: &Step, activity: &Activity<'_>) -> Result<(), Problem> {
        match step {
            Step::State(step) => host::keep_state(step),
            Step::File(step) => host::change_files(step, activity).await,
            Step::Accounts(step) => accounts::perform(step).await,
            Step::Kubelet(step) => {
                if *step == KubeletStep::Restart {
                    self.peer_port.take();
                }
                host::drive_kubelet(step, activity).await
            }
            Step::Health(wait) => host::await_health(wait, activity).await,
            Step::Agent(step) => agent::perform(step, self.api_timeout, activity).await,
            Step::Balancer(step) => balancer::perform(step, self.api_timeout, activity).await,
            Step::Rollout(step) => rollout::perform(self, step, activity).await,
            Step::Backup(step) => backup::perform(step, activity).await,
            Step::Recovery(step) => recovery::perform(self, step, activity).await,
            Step::Renewal(step) => renewal::perform(step, activity).await,
            Step::Remote(step) => match self.fleet {
                Some(fleet) => fleet.perform(step, activity).await,
                None => Err(problem!(Internal, "this command reaches no other host")),
            },
            Step::Timer(step) => timer::perform(step, activity).await,
            Step::Reboot(RebootStep::RunScript(script)) => script::before_reboot(script).await,
            Step::Reboot(RebootStep::Reboot) => {
                systemd::reboot_soon().await?;
                // So that no other member stops in the moment before this one does.
                std::mem::forget(self.lock.take());
                Ok(())
            }
            Step::Prepare(step) => prepare::perform(self.supply, step, activity).await,
            Step::Pki(step) => {
                let step = step.clone();
                in_background(move || pki::make(&step)).await
            }
            Step::Pods(step) => pods::perform(step, activity).await,
            Step::Cluster(access, step) => {
                cluster::perform(access, step, self.api_timeout, activity).await
            }
            Step::Node(access, name, step) => {
                node::perform(access, name, step, self.api_timeout, activity).await
            }
            Step::Etcd(access, step) => etcd::perform(self, access, step, activity).await,
            Step::Network { removal, aside } => network::remove(removal, aside).await,
        }
    }
}

/// For work that would hold up the other steps: making keys, and deleting large trees.
pub async fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Problem> + Send + 'static,
) -> Result<T, Problem> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Problem::new(Code::Internal, error.to_string()))?
}
