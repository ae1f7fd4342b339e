//! `/healthz`, `/metrics` and `/status`, on loopback.

use std::error::Error;
use std::time::Duration;

use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use kubetide_core::agent::STATUS_ADDRESS;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Message, MessageSender, Topic};

/// These keep a local user from using up the descriptors and the memory that the election needs.
const MOST_CLIENTS: usize = 16;
const LONGEST_REQUEST: usize = 8192;
const TIMEOUT: Duration = Duration::from_secs(2);

/// The VIP does not depend on it, so a port that is in use only warns.
pub(super) async fn serve(sender: MessageSender) {
    let listener = loop {
        let bound = TcpListener::bind(STATUS_ADDRESS).await;
        let outcome = bound
            .as_ref()
            .map(drop)
            .map_err(|error| format!("cannot listen on {STATUS_ADDRESS}: {error}"));
        let _ = sender.send(Message::Outcome(Topic::StatusPort, outcome));
        match bound {
            Ok(listener) => break listener,
            Err(_) => sleep(TIMEOUT).await,
        }
    };
    let mut clients = JoinSet::new();
    loop {
        while clients.len() >= MOST_CLIENTS {
            clients.join_next().await;
        }
        match listener.accept().await {
            Ok((stream, _)) => {
                drop(clients.spawn(timeout(TIMEOUT, answer(stream, sender.clone()))))
            }
            Err(_) => sleep(TIMEOUT).await,
        }
    }
}

async fn answer(stream: TcpStream, sender: MessageSender) -> hyper::Result<()> {
    let mut server = http1::Builder::new();
    server.keep_alive(false).half_close(true).max_buf_size(LONGEST_REQUEST);
    let pages = service_fn(move |request| page(request, sender.clone()));
    server.serve_connection(TokioIo::new(stream), pages).await
}

async fn page<B>(
    request: Request<B>,
    sender: MessageSender,
) -> Result<Response<String>, Box<dyn Error + Send + Sync>> {
    const TEXT: &str = "text/plain; charset=utf-8";
    let (question, status) = oneshot::channel();
    // If the agent is ending, the question is dropped, and that fails the wait for its answer.
    let _ = sender.send(Message::Question(question));
    let status = status.await?;
    let path = (request.method() == Method::GET).then(|| request.uri().path());
    let (code, kind, body) = match (path, status.unhealthy()) {
        (Some("/healthz"), None) => (200, TEXT, "ok\n".into()),
        (Some("/healthz"), Some(reason)) => (503, TEXT, reason + "\n"),
        (Some("/metrics"), _) => (200, "text/plain; version=0.0.4", status.metrics()),
        (Some("/status"), _) => (200, "application/json", format!("{:#}\n", json!(status))),
        _ => (404, TEXT, "GET /healthz, /metrics or /status\n".into()),
    };
    Ok(Response::builder().status(code).header(CONTENT_TYPE, kind).body(body)?)
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::sync::mpsc;

    use super::*;

    /// The client shuts its side at once, as `nc` does.
    async fn reply_to(request: &str) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (sender, mut message) = mpsc::unbounded_channel();
        tokio::spawn(answer(listener.accept().await.unwrap().0, sender));
        client.write_all(request.as_bytes()).await.unwrap();
        client.shutdown().await.unwrap();
        if let Some(Message::Question(question)) = message.recv().await {
            let settings = include_str!("../../../core/tests/stored/agent-1.json");
            let status = format!(
                r#"{{"version": "1", "settings": {settings}, "state": "active", "apiReady": false,
                    "seesLease": true, "listed": true, "bound": false, "counters": {{}}}}"#
            );
            question.send(serde_json::from_str(&status).unwrap()).unwrap();
        }
        let mut reply = String::new();
        client.read_to_string(&mut reply).await.unwrap();
        reply
    }

    #[tokio::test]
    async fn each_request_gets_its_page() {
        for (line, code, text) in [
            ("GET /healthz?verbose HTTP/1.1", "503", "is not ready"),
            ("GET /metrics HTTP/1.0", "200", "kubetide_agent_healthy 0"),
            ("GET /status HTTP/1.1", "200", "\"apiReady\": false"),
            ("POST /status HTTP/1.1", "404", "GET /healthz"),
            ("hello", "400", ""),
        ] {
            let reply = reply_to(&format!("{line}\r\n\r\n")).await;
            assert!(reply.split(' ').nth(1) == Some(code) && reply.contains(text), "{reply}");
        }
    }
}
