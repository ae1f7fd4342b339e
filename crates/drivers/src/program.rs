//! Running a command on the host, with a timeout.

use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, BufReader};
use tokio::process::Command;

use crate::files;

/// Boot scripts and cron often run with a `PATH` that lacks these.
const SYSTEM_DIRS: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin";

#[derive(Debug, thiserror::Error)]
pub enum ProgramError {
    #[error("{program} is not installed")]
    Missing { program: String },
    #[error("cannot run `{command}`: {cause}")]
    Io { command: String, cause: io::Error },
    #[error("`{command}` did not finish within {} s", limit.as_secs())]
    TimedOut { command: String, limit: Duration },
    #[error("`{command}` failed: {message}")]
    Failed { command: String, stdout: String, message: String },
}

/// Runs `argv` with no shell, and returns what it printed.
pub async fn run(argv: &[&str], input: &str, limit: Duration) -> Result<String, ProgramError> {
    run_on(argv, input.as_bytes(), limit).await
}

/// The same, for an input that is too large to hold.
pub async fn run_on(
    argv: &[&str],
    input: impl AsyncRead + Unpin,
    limit: Duration,
) -> Result<String, ProgramError> {
    execute(argv, input, limit, false).await
}

/// For a script: at the deadline, or when the future is dropped, what it has started is killed too.
pub async fn run_script(argv: &[&str], limit: Duration) -> Result<String, ProgramError> {
    execute(argv, tokio::io::empty(), limit, true).await
}

struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        // It fails only if they have all ended.
        let _ = self.0.map(|leader| kill_process_group(leader, Signal::KILL));
    }
}

async fn execute(
    argv: &[&str],
    input: impl AsyncRead + Unpin,
    limit: Duration,
    in_own_group: bool,
) -> Result<String, ProgramError> {
    let command = argv.join(" ");
    let (program, arguments) = argv.split_first().unwrap_or((&"", &[]));
    let mut launch = Command::new(program);
    if in_own_group {
        launch.process_group(0);
    }
    let spawned = launch
        .args(arguments)
        .env("PATH", search_path())
        .env("LC_ALL", "C")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn();
    let mut child = match spawned {
        Ok(child) => child,
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            return Err(ProgramError::Missing { program: (*program).to_owned() });
        }
        Err(cause) => return Err(ProgramError::Io { command, cause }),
    };
    let mut group = Group(
        child.id().filter(|_| in_own_group).and_then(|id| Pid::from_raw(id.try_into().ok()?)),
    );
    let stdin = child.stdin.take();
    let feed = async {
        if let Some(mut stdin) = stdin {
            // A process that stops reading says why through its exit status.
            let _ = tokio::io::copy_buf(
                &mut BufReader::with_capacity(files::BUFFER, input),
                &mut stdin,
            )
            .await;
        }
    };
    let finished = async { tokio::join!(feed, child.wait_with_output()).1 };
    let output = match tokio::time::timeout(limit, finished).await {
        Ok(Ok(output)) => output,
        Ok(Err(cause)) => return Err(ProgramError::Io { command, cause }),
        Err(_) => return Err(ProgramError::TimedOut { command, limit }),
    };
    // Its ID may now be reused by another process.
    group.0 = None;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    if output.status.success() {
        return Ok(stdout);
    }
    let message = match String::from_utf8_lossy(&output.stderr).trim() {
        "" => output.status.to_string(),
        stderr => stderr.to_owned(),
    };
    Err(ProgramError::Failed { command, stdout, message })
}

pub fn is_installed(program: &str) -> bool {
    find(program).is_some()
}

pub fn find(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&search_path()).map(|dir| dir.join(program)).find(|path| path.is_file())
}

fn search_path() -> String {
    match std::env::var("PATH") {
        Ok(path) if !path.is_empty() => format!("{path}:{SYSTEM_DIRS}"),
        _ => SYSTEM_DIRS.to_owned(),
    }
}
