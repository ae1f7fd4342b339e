//! `/healthz`, `/metrics` and `/status`, on loopback.

use std::time::Duration;

use kubetide_core::agent::{STATUS_ADDRESS, Status};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Messenger, News, Topic};

/// These keep a local user from using up the descriptors and the memory that the election needs.
const MOST_CLIENTS: usize = 16;
const LONGEST_REQUEST: u64 = 8192;
const PATIENCE: Duration = Duration::from_secs(2);

/// The address does not depend on it, so a port that is taken only warns.
pub(super) async fn serve(messenger: Messenger) {
    let listener = loop {
        let bound = TcpListener::bind(STATUS_ADDRESS).await;
        let outcome = bound
            .as_ref()
            .map(drop)
            .map_err(|error| format!("cannot listen on {STATUS_ADDRESS}: {error}"));
        let _ = messenger.send(News::Outcome(Topic::StatusPort, outcome));
        match bound {
            Ok(listener) => break listener,
            Err(_) => sleep(PATIENCE).await,
        }
    };
    let mut clients = JoinSet::new();
    loop {
        while clients.len() >= MOST_CLIENTS {
            clients.join_next().await;
        }
        match listener.accept().await {
            Ok((stream, _)) => {
                drop(clients.spawn(timeout(PATIENCE, answer(stream, messenger.clone()))))
            }
            Err(_) => sleep(PATIENCE).await,
        }
    }
}

async fn answer(mut stream: TcpStream, messenger: Messenger) -> Option<()> {
    let mut lines = BufReader::new((&mut stream).take(LONGEST_REQUEST)).lines();
    let request = lines.next_line().await.ok()??;
    while !lines.next_line().await.ok()??.is_empty() {}
    let (question, status) = oneshot::channel();
    messenger.send(News::Question(question)).ok()?;
    let (code, kind, body) = page(&request, &status.await.ok()?);
    let head = format!(
        "HTTP/1.1 {code}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.write_all((head + &body).as_bytes()).await.ok()
}

fn page(request: &str, status: &Status) -> (&'static str, &'static str, String) {
    const TEXT: &str = "text/plain; charset=utf-8";
    let path = request.strip_prefix("GET ").and_then(|rest| rest.split([' ', '?']).next());
    match (path, status.unhealthy()) {
        (Some("/healthz"), None) => ("200 OK", TEXT, "ok\n".into()),
        (Some("/healthz"), Some(reason)) => ("503 Service Unavailable", TEXT, reason + "\n"),
        (Some("/metrics"), _) => ("200 OK", "text/plain; version=0.0.4", status.metrics()),
        (Some("/status"), _) => {
            ("200 OK", "application/json", format!("{:#}\n", serde_json::json!(status)))
        }
        _ => ("404 Not Found", TEXT, "GET /healthz, /metrics or /status\n".into()),
    }
}
