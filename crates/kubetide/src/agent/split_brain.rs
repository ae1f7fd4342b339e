//! Keeps this host from serving beside another cluster: one that has the VIP, or one that a
//! recovery has put in this one's place.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use kubetide_core::agent::{CREDENTIAL, SUPERSEDED, Settings};
use kubetide_core::base::words::list;
use kubetide_core::engine::Failure;
use kubetide_core::etcd::split_brain::SplitBrain;
use kubetide_core::kube::ApiAccess;
use kubetide_core::planner::recovery::superseded;
use kubetide_core::state::recovery::Superseded;
use kubetide_core::{Problem, state};
use kubetide_drivers::api::Api;
use kubetide_drivers::{files, host_lock, network, systemd};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::{Message, MessageSender, Topic, in_own_thread, log};
use crate::engine::{self, Mode};
use crate::observe::{split_brain, this_host, this_node};
use crate::output::{Progress, Style};

const INTERVAL: Duration = Duration::from_secs(5);
/// Until this host's etcd answers: its API server is then only seconds from serving.
const SHORT_INTERVAL: Duration = Duration::from_secs(1);
/// Longer than the other cluster's own failover, during which the VIP only seems free.
const HOLD_OFF: Duration = Duration::from_secs(30);

/// Notifying the result asks for [`Message::Cleared`], which comes only if the VIP may be taken.
pub(super) fn start(settings: &Settings, sender: MessageSender) -> Result<Arc<Notify>, Problem> {
    let requests = Arc::new(Notify::new());
    let vip = settings.cluster.address().map(|address| (address, settings.api.port()).into());
    let mut watcher = Watcher { vip, peers: BTreeSet::new(), taken: None, has_member: false };
    let incoming = requests.clone();
    in_own_thread(async move || {
        let mut is_asked = false;
        loop {
            let obstacle = watcher.check(is_asked, &sender).await;
            if is_asked && obstacle.is_none() {
                let _ = sender.send(Message::Cleared);
            }
            let is_blocked = obstacle.is_some();
            let _ =
                sender.send(Message::Outcome(Topic::OtherCluster, obstacle.map_or(Ok(()), Err)));
            if is_blocked {
                sleep(SHORT_INTERVAL).await;
            }
            let pause = if watcher.has_member && !is_blocked { INTERVAL } else { SHORT_INTERVAL };
            is_asked = timeout(pause, incoming.notified()).await.is_ok();
        }
    })?;
    Ok(requests)
}

struct Watcher {
    vip: Option<SocketAddr>,
    /// Hosts that have been seen at the VIP. After a restore, no member list names the new one.
    peers: BTreeSet<IpAddr>,
    /// When another cluster was last seen at the VIP.
    taken: Option<(Instant, String)>,
    /// This host's etcd answered the last check.
    has_member: bool,
}

impl Watcher {
    /// Why this host must stay off the VIP.
    async fn check(&mut self, is_asked: bool, sender: &MessageSender) -> Option<String> {
        // In routed mode the VIP leads elsewhere only until this host's API server is ready.
        let is_starting =
            !self.has_member && kubetide_core::kube::Component::Etcd.manifest_path().exists();
        let holders = if is_asked || is_starting { self.holders().await } else { Vec::new() };
        self.peers.extend(&holders);
        let found = split_brain::observe(&self.peers).await;
        self.has_member = found.is_some();
        let split = found.flatten();
        let superseded = split.as_ref().filter(|it| it.is_superseded());
        let _ = sender.send(Message::Superseded(superseded.is_some()));
        if let Some(split) = superseded {
            if let Err(failure) = stop_serving(split).await {
                log(format!("warning: cannot stop serving: {}", list(failure.problems)));
            }
            return Some(split.problem().to_string());
        }
        match split.filter(|it| holders.iter().any(|holder| it.addresses.contains(holder))) {
            // It is about to stop, and clients must not wait out the hold-off then.
            Some(split) if split.is_current() => {
                return Some(split.problem().summary);
            }
            Some(split) => self.taken = Some((Instant::now(), split.problem().summary)),
            None => {}
        }
        let recent = self.taken.as_ref().filter(|(seen, _)| seen.elapsed() < HOLD_OFF);
        recent.map(|(_, why)| why.clone())
    }

    /// The other hosts that answer at the VIP with this cluster's CA.
    async fn holders(&mut self) -> Vec<IpAddr> {
        let own = network::addresses().await.unwrap_or_default();
        let Some(vip) = self.vip.filter(|vip| !own.contains(&vip.ip())) else { return Vec::new() };
        let holders = split_brain::servers_at(&vip.into()).await;
        let ask = async {
            Api::connect(&ApiAccess::file(CREDENTIAL).at(vip)).await?.text("/livez").await
        };
        if !holders.is_empty() && ask.await.is_err_and(|error| error.is_untrusted()) {
            let why = format!("{}, which has another CA, holds {}", list(&holders), vip.ip());
            self.taken = Some((Instant::now(), why));
            return Vec::new();
        }
        holders
    }
}

/// A command that is changing this host, such as a reset or a recovery, is left to do so.
async fn stop_serving(split: &SplitBrain) -> Result<(), Failure> {
    if host_lock::holder(host_lock::PATH.as_ref()).is_some() {
        return Ok(());
    }
    let socket = this_host::usual_layout().await?.0.socket();
    let observe = async || {
        let kubelet = systemd::unit(systemd::KUBELET).await?;
        let running = this_node::pods(&socket).await?.into_keys().collect();
        Ok(superseded::plan(&socket, kubelet.is_some_and(|unit| unit.active), &running))
    };
    let progress = &Progress::new(Style::Plain, false);
    let stopped = engine::run_with(observe, |plan| Ok(plan.clone()), Mode::Go, progress).await;
    if split_brain::remembered().as_ref() != Some(split) {
        let stored = Superseded {
            kubelet_keys_created: crate::observe::kubelet_keys_created(),
            split: split.clone(),
        };
        files::write(Path::new(SUPERSEDED), state::encode(&stored)?, 0o600)?;
    }
    stopped.map(drop)
}
