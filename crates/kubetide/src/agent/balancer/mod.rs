//! `agent balance`: forwards this node's connections at the local endpoint to one API server.
//!
//! It is a process of its own, so that it needs none of the agent's privileges, outlasts the kubelet
//! at shutdown, and cannot hold up an election. TLS passes through it unopened.

mod checks;
mod route;

use std::os::fd::AsFd;
use std::time::Duration;

use kubetide_core::agent::balancer::{API_SERVERS, ApiServers, SOCKET};
use kubetide_core::state::encode;
use kubetide_core::{Problem, problem};
use kubetide_drivers::systemd::Notifier;
use kubetide_drivers::{files, state};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::sleep;

use self::route::Route;
use super::log;
use crate::execute::in_background;
use crate::observe::local_endpoint;

const PAUSE: Duration = Duration::from_secs(1);

pub async fn run() -> Result<(), Problem> {
    let listener = listener_from_systemd().map_err(|error| {
        problem!(Usage, "standard input is not a listening socket: {error}")
            .next(format!("systemctl start {SOCKET}"))
    })?;
    // A control plane still has its own server.
    let saved = state::read(API_SERVERS).unwrap_or_else(|problem| {
        log(format!("warning: {}", problem.summary));
        None
    });
    let servers = watch::Sender::new(saved.unwrap_or_default());
    let route = Route::default();
    let checks = checks::Checks::new(route.clone(), servers.subscribe());
    tokio::join!(
        accept(&listener, &route),
        checks.run(),
        follow(&servers),
        save(servers.subscribe()),
        feed_watchdog()
    );
    Ok(())
}

fn listener_from_systemd() -> std::io::Result<TcpListener> {
    let listener = std::net::TcpListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    listener.local_addr()?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

async fn feed_watchdog() {
    let notifier = Notifier::from_environment();
    loop {
        notifier.send("READY=1\nWATCHDOG=1");
        sleep(PAUSE).await;
    }
}

async fn accept(listener: &TcpListener, route: &Route) {
    loop {
        match listener.accept().await {
            Ok((client, _)) => drop(tokio::spawn(route.clone().forward(client))),
            // As when it is out of descriptors.
            Err(_) => sleep(PAUSE / 10).await,
        }
    }
}

/// Through the local endpoint itself, so that the watch leaves a failed server with everyone else.
async fn follow(servers: &watch::Sender<ApiServers>) {
    let take = |object: Option<&serde_json::Value>| {
        if let Some(new) = object.map(ApiServers::from_object).filter(|it| !it.is_empty()) {
            servers.send_if_modified(|old| std::mem::replace(old, new.clone()) != new);
        }
    };
    let mut trouble = None;
    loop {
        let followed =
            async { local_endpoint::client().await?.follow(&ApiServers::reference(), take).await };
        let error = followed.await.err().map(|error| error.to_string());
        if let Some(new) = error.as_ref().filter(|_| error != trouble) {
            log(format!("warning: watching the list of API servers: {new}"));
        }
        sleep(if error.is_some() && trouble.is_some() { PAUSE } else { PAUSE / 20 }).await;
        trouble = error;
    }
}

/// A full disk must not cost the next boot its list, so a failed write is repeated.
async fn save(mut servers: watch::Receiver<ApiServers>) {
    while servers.changed().await.is_ok() {
        let list = servers.borrow_and_update().clone();
        if let Err(problem) =
            in_background(move || Ok(files::write(API_SERVERS.as_ref(), encode(&list)?, 0o600)?))
                .await
        {
            log(format!("warning: {}", problem.summary));
            sleep(30 * PAUSE).await;
            servers.mark_changed();
        }
    }
}
