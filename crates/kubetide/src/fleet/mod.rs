//! The hosts of a cluster file, each over an SSH connection.

mod checks;
pub mod observe;
pub mod protocol;
mod reboot;
mod remote_steps;
mod session;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::rc::Rc;

use futures::future::join_all;
use kubetide_core::config::hosts::Target;
use kubetide_core::fleet::JoinCredentials;
use kubetide_core::kube::NodeName;
use kubetide_core::plan::Plan;
use kubetide_core::{Kept, Problem, problem};
use kubetide_drivers::ssh::Access;
use protocol::{Leftovers, Request};
pub use remote_steps::JOIN_CREDENTIALS_REUSE;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::Instant;

use self::session::Session;
pub use self::session::protocol_error;
use crate::output::Activity;
use crate::supply::Supply;

/// Each connection is a process with three pipes. Those that hold a lock stay open in any case.
const KEPT_OPEN: usize = 100;

pub struct Fleet {
    access: Access,
    pub supply: Supply,
    slots: RefCell<BTreeMap<IpAddr, Rc<Mutex<Slot>>>>,
    /// The working control planes, the preferred one first.
    delegates: RefCell<Vec<Target>>,
    /// For workers and for control planes, each with the time at which it was made.
    credentials: Mutex<[Option<(Instant, JoinCredentials)>; 2]>,
    remains: RefCell<Vec<(NodeName, Leftovers)>>,
    /// The workers that this run has given up on, and why.
    failed: RefCell<BTreeMap<NodeName, Problem>>,
    /// How many hosts are worked on at a time.
    pub parallel: Semaphore,
}

#[derive(Default)]
struct Slot {
    session: Option<Session>,
    /// Set while this run has the host's lock.
    holder: Option<String>,
}

/// Why a host did not do what it was asked.
pub enum HostError {
    Unreachable(Problem),
    Answered(Vec<Problem>),
}

impl From<HostError> for Problem {
    fn from(trouble: HostError) -> Self {
        let mut problems = match trouble {
            HostError::Unreachable(problem) => return problem,
            HostError::Answered(problems) => problems.into_iter(),
        };
        let first = problems.next().unwrap_or_else(protocol_error);
        let more =
            problems.flat_map(|it| [format!("also: {}", it.summary)].into_iter().chain(it.next));
        first.details(more)
    }
}

impl Fleet {
    pub fn new(access: Access, supply: Supply, parallel: usize) -> Self {
        Self {
            access,
            supply,
            slots: RefCell::default(),
            delegates: RefCell::default(),
            credentials: Mutex::default(),
            remains: RefCell::default(),
            failed: RefCell::default(),
            parallel: Semaphore::new(parallel),
        }
    }

    fn slot(&self, target: &Target) -> Rc<Mutex<Slot>> {
        self.slots.borrow_mut().entry(target.address).or_default().clone()
    }

    /// Connects if need be, and says whether the host has this kubetide installed.
    async fn connect(&self, target: &Target) -> Result<bool, HostError> {
        let slot = self.slot(target);
        Ok(self.session(&mut *slot.lock().await, target).await?.is_installed)
    }

    async fn session<'a>(
        &self,
        slot: &'a mut Slot,
        target: &Target,
    ) -> Result<&'a mut Session, HostError> {
        let session = match slot.session.take() {
            Some(session) => session,
            None => Session::open(target, &self.access).await.map_err(HostError::Unreachable)?,
        };
        Ok(slot.session.insert(session))
    }

    /// A connection that is lost is not made again, since its lock went with it.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        target: &Target,
        request: &Request,
        activity: &Activity<'_>,
    ) -> Result<T, HostError> {
        let slot = self.slot(target);
        let mut slot = slot.lock().await;
        let session = self.session(&mut slot, target).await?;
        let reply = session.ask(request, |doing| activity.waiting(doing)).await;
        let reply = reply.map_err(HostError::Unreachable)?;
        for warning in &reply.warnings {
            activity.progress.warn_of(&target.name, warning);
        }
        let value = reply.result.map_err(HostError::Answered)?;
        session.is_installed |= matches!(request, Request::Install);
        if let Request::Lock { holder } = request {
            slot.holder = Some(holder.clone());
        }
        if slot.holder.is_none() && self.slots.borrow().len() > KEPT_OPEN {
            slot.session = None;
        }
        serde_json::from_value(value).map_err(|_| HostError::Answered(vec![protocol_error()]))
    }

    pub async fn ask_cluster<T: DeserializeOwned>(
        &self,
        request: &Request,
        activity: &Activity<'_>,
    ) -> Result<T, Problem> {
        Ok(self.ask(&self.delegate()?, request, activity).await?)
    }

    /// Asks several hosts at once, as far as `--parallel` allows.
    pub async fn each<Host: Copy, T>(
        &self,
        hosts: impl Iterator<Item = Host>,
        work: impl AsyncFn(Host) -> T,
    ) -> Vec<(Host, T)> {
        let in_turn = async |host| {
            let _turn = self.parallel.acquire().await;
            (host, work(host).await)
        };
        join_all(hosts.map(in_turn)).await
    }

    fn delegate(&self) -> Result<Target, Problem> {
        let delegate = self.delegates.borrow().first().cloned();
        delegate.ok_or_else(|| {
            problem!(ApiDown, "no working control plane is left to send the request to")
        })
    }

    /// Adds what the resets left in doubt, or for a reboot to clear, to the plan that is reported.
    pub fn add_leftovers(&self, plan: &mut Plan) {
        for (name, Leftovers { kept, reboot_reasons }) in self.remains.take() {
            let in_doubt = kept.into_iter().filter(|kept| kept.in_doubt);
            plan.kept
                .extend(in_doubt.map(|it| Kept { what: format!("{name}: {}", it.what), ..it }));
            plan.needs_reboot.extend(reboot_reasons.iter().map(|what| format!("{name}: {what}")));
        }
    }

    pub fn has_cluster(&self) -> bool {
        !self.delegates.borrow().is_empty()
    }
}
