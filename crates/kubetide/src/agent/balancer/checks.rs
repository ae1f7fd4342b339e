//! Chooses the API server. Connections are closed only for one that has just proved better, or for
//! the host's own, so trouble that all have, such as an etcd election, moves no worker.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::future::OptionFuture;
use futures::stream::FuturesUnordered;
use kubetide_core::agent::balancer::ApiServers;
use kubetide_core::kube::{ApiAccess, Host, paths};
use kubetide_drivers::api::Api;
use kubetide_drivers::crypto;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::route::Route;
use crate::agent::cluster::READYZ_WITHOUT_ETCD;
use crate::agent::log;
use crate::observe::admin;

/// Only the server in use is probed this often, since every node does it. The two together are how
/// long a hung server goes unnoticed.
const INTERVAL: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_millis(600);
/// For the check that includes etcd, and for the others, which may need a handshake first.
const SLOW_INTERVAL: Duration = Duration::from_secs(5);
const SLOW_TIMEOUT: Duration = Duration::from_secs(3);
/// How far each server is ahead of the next in a race.
const HEAD_START: Duration = Duration::from_millis(80);

pub(super) struct Checks {
    route: Route,
    servers: watch::Receiver<ApiServers>,
    turn: usize,
    /// One that fails is dropped, so that the next has a new connection and the newest credential.
    clients: RefCell<BTreeMap<SocketAddr, Api>>,
}

impl Checks {
    pub fn new(route: Route, servers: watch::Receiver<ApiServers>) -> Self {
        Self {
            route,
            servers,
            turn: usize::from_ne_bytes(crypto::random()),
            clients: RefCell::default(),
        }
    }

    pub async fn run(&self) {
        self.switch(None, self.candidates(None).first().copied(), "at the start");
        tokio::join!(self.leave_dead_servers(), self.seek_better_servers());
    }

    async fn leave_dead_servers(&self) {
        loop {
            let current = self.current();
            if !OptionFuture::from(current.map(|it| self.passes(it, READYZ_WITHOUT_ETCD, TIMEOUT)))
                .await
                .unwrap_or(false)
            {
                let next = match admin::local_api() {
                    Some(_) => self.ready_or_own(current).await,
                    None => self.any_alive(current).await,
                };
                self.switch(current, next, "the last one has failed");
            }
            let _ = timeout(INTERVAL, self.route.doubt.notified()).await;
        }
    }

    /// Without a quorum a server lets each request hang for a minute, and the kubelet would start
    /// no static pod meanwhile, not even the etcd member that the quorum lacks.
    async fn ready_or_own(&self, current: Option<SocketAddr>) -> Option<SocketAddr> {
        let is_ready = async |server| self.is_ready(server).await;
        first(&self.candidates(current), is_ready).await.or_else(admin::local_api)
    }

    /// A worker does not wait out an etcd election.
    async fn any_alive(&self, current: Option<SocketAddr>) -> Option<SocketAddr> {
        let is_alive = async |server| self.passes(server, READYZ_WITHOUT_ETCD, SLOW_TIMEOUT).await;
        let is_open =
            async |server| matches!(timeout(TIMEOUT, TcpStream::connect(server)).await, Ok(Ok(_)));
        let candidates = self.candidates(current);
        match first(&candidates, is_alive).await {
            // With an expired CA, say, no probe can pass, and yet a server is of use.
            None => first(&candidates, is_open).await,
            found => found,
        }
    }

    async fn is_ready(&self, server: SocketAddr) -> bool {
        self.passes(server, "/readyz", SLOW_TIMEOUT).await
    }

    async fn seek_better_servers(&self) {
        let mut servers = self.servers.clone();
        loop {
            let round = async {
                self.compare().await;
                sleep(SLOW_INTERVAL).await;
            };
            tokio::select! {
                () = round => {}
                _ = servers.changed() => {}
            }
        }
    }

    async fn compare(&self) {
        let Some(current) = self.current() else { return };
        let is_ready = async |server| self.is_ready(server).await;
        let better = self.servers.borrow().better_than(current, admin::local_api(), self.turn);
        if let Some(next) = first(&better, is_ready).await {
            self.switch(
                Some(current),
                Some(next),
                "the last one is leaving, or this one is the host's own",
            );
        } else if !is_ready(current).await {
            let next = self.ready_or_own(Some(current)).await;
            self.switch(Some(current), next, "the last one is not ready");
        }
    }

    fn current(&self) -> Option<SocketAddr> {
        *self.route.server.borrow()
    }

    /// The one in use is first, since it may only have been slow.
    fn candidates(&self, current: Option<SocketAddr>) -> Vec<SocketAddr> {
        let others = self.servers.borrow().in_order(admin::local_api(), self.turn);
        current.into_iter().chain(others.into_iter().filter(|it| Some(*it) != current)).collect()
    }

    /// Unless the other check has switched since this one began.
    fn switch(&self, from: Option<SocketAddr>, to: Option<SocketAddr>, why: &str) {
        if let Some(next) = to.filter(|_| to != from && self.current() == from) {
            self.route.server.send_replace(to);
            self.clients.borrow_mut().retain(|server, _| *server == next);
            log(format!("using {next}: {why}"));
        }
    }

    /// A server that rejects the kubelet's credential is the one that can replace it.
    async fn passes(&self, server: SocketAddr, path: &str, limit: Duration) -> bool {
        let known = self.clients.borrow().get(&server).cloned();
        let access = ApiAccess::file(paths::KUBELET_CONF).at(server);
        let api = match known {
            Some(api) => Ok(api),
            None => Api::expecting(&access, Some(&Host::any_api_server())).await,
        };
        let Ok(api) = api else { return false };
        let answer = api.clone().within(limit).text(path).await;
        match answer {
            Ok(_) => self.clients.borrow_mut().insert(server, api),
            Err(_) => self.clients.borrow_mut().remove(&server),
        };
        answer.map_or_else(|error| error.is(401) || error.is(403), |_| true)
    }
}

async fn first(
    servers: &[SocketAddr],
    passes: impl AsyncFn(SocketAddr) -> bool,
) -> Option<SocketAddr> {
    let attempt = async |(place, server): (u32, &SocketAddr)| {
        sleep(HEAD_START * place).await;
        passes(*server).await.then_some(*server)
    };
    let mut race = FuturesUnordered::from_iter((0..).zip(servers).map(attempt));
    while let Some(outcome) = race.next().await {
        if outcome.is_some() {
            return outcome;
        }
    }
    None
}
