//! The agent's requests to the API. Each runs by itself, so one that hangs delays no other.

use std::sync::Arc;
use std::time::Duration;

use futures::future::select_ok;
use jiff::Timestamp;
use kubetide_core::Problem;
use kubetide_core::agent::balancer::ApiServers;
use kubetide_core::agent::election::{Event, Moment, RENEW_INTERVAL};
use kubetide_core::agent::lease::{self, Entry, Identity, Lease, Term};
use kubetide_core::agent::{CREDENTIAL, Settings};
use kubetide_core::config::FloatingMode;
use kubetide_core::kube::{ApiAccess, LEAVING_ANNOTATION, ObjectRef};
use kubetide_drivers::api::{Api, ApiError};
use serde_json::Value;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use super::{Message, MessageSender, Topic, credential};
use crate::execute::tolerate;

/// Renewing the Lease already tests etcd, and these checks would fail during every etcd election.
pub(super) const READYZ_WITHOUT_ETCD: &str = "/readyz?exclude=etcd&exclude=etcd-readiness";

#[derive(Clone)]
pub(super) struct Cluster {
    settings: Arc<Settings>,
    /// This host's API server, with the newest credential.
    local: watch::Receiver<Api>,
    limit: Duration,
    restart_watch: Arc<Notify>,
    sender: MessageSender,
}

impl Cluster {
    pub async fn start(
        settings: &Settings,
        limit: Duration,
        sender: MessageSender,
    ) -> Result<Self, Problem> {
        let (renewed, local) = watch::channel(Api::connect(&ApiAccess::file(CREDENTIAL)).await?);
        tokio::spawn(credential::keep_fresh(renewed, sender.clone()));
        let cluster = Self {
            settings: Arc::new(settings.clone()),
            local,
            limit,
            restart_watch: Arc::default(),
            sender,
        };
        tokio::spawn(cluster.clone().follow_lease());
        tokio::spawn(cluster.clone().follow_node());
        Ok(cluster)
    }

    pub fn probe(&self, sent: Moment) {
        let floating = self.settings.cluster.floating.as_ref();
        let is_routed = floating.is_some_and(|floating| floating.mode == FloatingMode::Routed);
        let path = if is_routed { "/readyz" } else { READYZ_WITHOUT_ETCD };
        let this = self.clone();
        tokio::spawn(async move {
            let answer = this.local_api().text(path).await;
            match &answer {
                Ok(_) => this.tell(Event::Probed { sent, ready: true }),
                Err(error) if error.is(500) || error.is_refused() => {
                    this.tell(Event::Probed { sent, ready: false })
                }
                // A busy server has until the VIP's lifetime ends.
                Err(_) => {}
            }
            this.report(Topic::Readiness, answer);
        });
    }

    pub fn claim(&self, version: &str, term: Term) {
        let duration = self.settings.cluster.lease_duration();
        let patch = lease::claim(version, &self.identity(), term, duration, Timestamp::now());
        let this = self.clone();
        tokio::spawn(async move {
            let answer = this.local_api().patch(&Lease::reference(), &patch).await;
            this.tell(Event::Claimed { term, won: answer.is_ok() });
            if answer.is_err() {
                // With a stalled watch, it would claim with a stale version for ever.
                this.restart_watch.notify_one();
            }
            this.report(Topic::Claim, tolerate(&[409], answer));
        });
    }

    pub fn renew(&self, term: Term, sent: Moment) {
        let (patch, this) =
            (lease::renewal(&self.identity(), term, Timestamp::now()), self.clone());
        tokio::spawn(async move {
            match this.local_api().patch(&Lease::reference(), &patch).await {
                Err(error) if is_over(&error) => this.tell(Event::Ended(term)),
                answer => {
                    if answer.is_ok() {
                        this.tell(Event::Renewed { term, sent });
                    }
                    this.report(Topic::Renewal, answer);
                }
            }
        });
    }

    /// If a release fails, the others only have to wait for the Lease to expire.
    pub fn release(&self, term: Term, lease: Option<&Lease>) {
        let (patch, this, lease) =
            (lease::release(&self.identity(), term), self.clone(), lease.cloned());
        tokio::spawn(async move {
            if this.patch_anywhere(&patch, lease.as_ref()).await {
                this.tell(Event::Ended(term));
            }
        });
    }

    pub fn recreate_lease(&self) {
        let (object, this) =
            (lease::held_by_unknown(self.settings.cluster.lease_duration()), self.clone());
        tokio::spawn(async move {
            // It has no resourceVersion, so it is rejected if another agent was first.
            let answer = this.local_api().replace(&Lease::reference(), object.value()).await;
            this.report(Topic::Claim, tolerate(&[409, 422], answer));
        });
    }

    /// The caller repeats it until the Lease lists this entry.
    pub fn enrol(&self, entry: Option<Entry>) {
        let (patch, api) =
            (lease::entry_patch(&self.settings.node, entry.as_ref()), self.local_api());
        tokio::spawn(async move { api.patch(&Lease::reference(), &patch).await });
    }

    pub fn publish(&self, servers: &ApiServers) {
        let (patch, this) = (servers.to_object(), self.clone());
        tokio::spawn(async move {
            let answer = this.local_api().patch(&ApiServers::reference(), &patch).await;
            this.report(Topic::ApiServers, answer);
        });
    }

    pub async fn sign_off(&self, entry: Option<Entry>, lease: Option<&Lease>) {
        self.patch_anywhere(&lease::entry_patch(&self.settings.node, entry.as_ref()), lease).await;
    }

    /// Through every API server at once, since this host's may be the reason for the release.
    async fn patch_anywhere(&self, patch: &Value, lease: Option<&Lease>) -> bool {
        let peers = lease
            .into_iter()
            .flat_map(|lease| lease.others(&self.settings.node))
            .map(|entry| Some(entry.api));
        let attempts = [None].into_iter().chain(peers).map(|peer| {
            Box::pin(async move {
                let api = match peer {
                    Some(peer) => Api::connect(&ApiAccess::file(CREDENTIAL).at(peer))
                        .await?
                        .within(self.limit),
                    None => self.local_api(),
                };
                match api.patch(&Lease::reference(), patch).await {
                    Err(error) if !is_over(&error) => Err(error),
                    _ => Ok(()),
                }
            })
        });
        select_ok(Vec::from_iter(attempts)).await.is_ok()
    }

    async fn follow_lease(self) {
        let reference = Lease::reference();
        loop {
            let api = self.local.borrow().clone();
            let follow = api.follow(&reference, |object| {
                self.tell(Event::Seen(object.map(Lease::from_object)));
                self.report(Topic::Watch, Ok(()));
            });
            tokio::select! {
                ended = follow => {
                    let pause = if ended.is_ok() { RENEW_INTERVAL / 10 } else { RENEW_INTERVAL };
                    self.report(Topic::Watch, ended);
                    sleep(pause).await;
                }
                () = self.restart_watch.notified() => {}
            }
        }
    }

    /// Its failures have the same causes as those of the Lease's watch, which are reported.
    async fn follow_node(self) {
        let reference = ObjectRef::node(&self.settings.node);
        loop {
            let api = self.local.borrow().clone();
            let is_leaving =
                |node: &Value| node["metadata"]["annotations"][LEAVING_ANNOTATION].is_string();
            let _ =
                api.follow(&reference, |node| self.send(Message::Node(node.map(is_leaving)))).await;
            sleep(RENEW_INTERVAL).await;
        }
    }

    fn local_api(&self) -> Api {
        self.local.borrow().clone().within(self.limit)
    }

    fn identity(&self) -> Identity {
        Identity::of(&self.settings)
    }

    fn tell(&self, event: Event) {
        self.send(Message::Election(event));
    }

    fn report<T>(&self, topic: Topic, outcome: Result<T, ApiError>) {
        let explain = |error: ApiError| match error.is(401) {
            true => {
                format!("{CREDENTIAL} is not accepted; for a new one, run: kubetide agent install")
            }
            false => error.to_string(),
        };
        self.send(Message::Outcome(topic, outcome.map(drop).map_err(explain)));
    }

    /// The loop outlives every task.
    fn send(&self, message: Message) {
        let _ = self.sender.send(message);
    }
}

/// The Lease is gone, or the patch's test of its term failed.
fn is_over(error: &ApiError) -> bool {
    error.is(404) || error.is(422)
}
