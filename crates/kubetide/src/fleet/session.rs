//! The workstation's end of the connection to one host.

use std::time::Duration;

use kubetide_core::config::hosts::Target;
use kubetide_core::{Problem, problem};
use kubetide_drivers::ssh::{self, Access, Connection};
use kubetide_drivers::{bundle, files};
use serde_json::Value;
use tokio::fs::File;
use tokio::io::{AsyncWriteExt, BufReader, Take, copy_buf};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::protocol::{HEARTBEAT, HELLO, Reply, Request, SILENCE};

/// For the login, and for uploading the binary over a slow connection.
const OPENING: Duration = Duration::from_mins(5);

/// A request, and the bytes that follow it.
type Outgoing = (String, Option<Take<File>>);

pub struct Session {
    target: Target,
    requests: mpsc::UnboundedSender<Outgoing>,
    replies: ssh::Lines<ChildStdout>,
    events: ssh::Lines<ChildStderr>,
    pub is_installed: bool,
    is_lost: bool,
    ssh: Child,
}

impl Session {
    pub async fn open(target: &Target, access: &Access) -> Result<Self, Problem> {
        let greeted = async {
            let mut link = ssh::open(target, access).await?;
            match link.output.next_line().await {
                Ok(Some(line)) if line == HELLO => Ok(link),
                Ok(Some(line)) => Err(problem!(Usage, "--binary is {line:?}, not {HELLO}")),
                _ => Err(problem!(CommandFailed, "kubetide does not start on that host")
                    .details(ssh::last_log_lines(&mut link.errors).await)
                    .next("pass --binary with a kubetide that is built for that host")),
            }
        };
        let timed_out =
            |_| Err(problem!(HostUnreachable, "the login did not finish in five minutes"));
        let Connection { input, output, errors, is_installed, ssh } =
            timeout(OPENING, greeted).await.unwrap_or_else(timed_out)?;
        let (requests, queue) = mpsc::unbounded_channel();
        tokio::spawn(send(queue, input));
        let target = target.clone();
        Ok(Self {
            target,
            requests,
            replies: output,
            events: errors,
            is_installed,
            is_lost: false,
            ssh,
        })
    }

    /// `show` gets what the host is doing meanwhile. The error is the connection's.
    pub async fn ask(&mut self, request: &Request, show: impl Fn(&str)) -> Result<Reply, Problem> {
        let bytes = match request {
            Request::Receive(part) => Some(bundle::stream(part)?),
            _ => None,
        };
        if self.is_lost {
            return Err(self.lost(None));
        }
        // If it cannot be sent, the reply's pipe is closed too.
        let _ = self.requests.send((format!("{}\n", serde_json::json!(request)), bytes));
        let (mut said, mut is_stderr_open) = (Vec::new(), true);
        loop {
            tokio::select! {
                event = self.events.next_line(), if is_stderr_open => match event {
                    Ok(Some(line)) if line.starts_with('{') => {
                        if let Some(text) = doing(&line) {
                            show(&text);
                        }
                    }
                    Ok(Some(line)) => said.push(line),
                    Ok(None) | Err(_) => is_stderr_open = false,
                },
                reply = timeout(2 * SILENCE, self.replies.next_line()) => match reply {
                    Ok(Ok(Some(line))) if line.is_empty() => {}
                    Ok(Ok(Some(line))) => return serde_json::from_str(&line).map_err(|_| protocol_error()),
                    _ => break,
                },
            }
        }
        // A late reply must not pass for that to the next request.
        let _ = self.ssh.start_kill();
        self.is_lost = true;
        said.extend(ssh::last_log_lines(&mut self.events).await);
        let last = said.iter().rfind(|line| !line.starts_with('{') && !line.trim().is_empty());
        Err(self.lost(last.cloned()))
    }

    fn lost(&self, why: Option<String>) -> Problem {
        problem!(HostUnreachable, "the connection to {} was lost", self.target)
            .details(why)
            .detail("the host finishes by itself any command that it had started")
            .next("run the same command again")
    }
}

/// serde's own message may quote a secret.
pub fn protocol_error() -> Problem {
    problem!(Unsupported, "cannot parse a message between the workstation and the host")
        .next("use the same build of kubetide on both")
}

/// On a task of its own, so that the heartbeat goes on while the user reads the plan.
async fn send(
    mut queue: mpsc::UnboundedReceiver<Outgoing>,
    mut input: ChildStdin,
) -> std::io::Result<()> {
    while let Some((line, bytes)) =
        timeout(HEARTBEAT, queue.recv()).await.unwrap_or(Some(("\n".into(), None)))
    {
        input.write_all(line.as_bytes()).await?;
        if let Some(bytes) = bytes {
            let size = bytes.limit();
            // After a file that has shrunk, the host could not tell where the next request begins.
            if copy_buf(&mut BufReader::with_capacity(files::BUFFER, bytes), &mut input).await?
                < size
            {
                break;
            }
        }
    }
    Ok(())
}

fn doing(event: &str) -> Option<String> {
    let event: Value = serde_json::from_str(event).ok()?;
    let text = event["text"].as_str()?;
    match event["event"].as_str()? {
        "started" => Some(text.to_owned()),
        "waiting" => Some(format!("{text}: {}", event["reason"].as_str()?)),
        _ => None,
    }
}
