//! Running a command to its end, under a deadline.

use std::fmt;
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::process::Process;

/// Twice kubeadm's longest wait, so that a command's own failure is seen first.
pub(crate) const DEADLINE: Duration = Duration::from_secs(600);
/// For commands that download.
pub(crate) const DOWNLOAD_DEADLINE: Duration = Duration::from_secs(3600);
/// How long to go on reading a pipe that a command's background child keeps open.
pub(crate) const LINGER: Duration = Duration::from_secs(3);

/// What a command did. One that a signal ended has the code 128 plus that signal.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// The standard output if the command succeeded, or else an error with all that it printed.
    pub fn ok(self) -> Result<String> {
        ensure!(self.code == 0, "{self}");
        Ok(self.stdout)
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exit code {}", self.code)?;
        for (name, text) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            if !text.is_empty() {
                write!(f, "\n--- {name}\n{}", text.trim_end())?;
            }
        }
        Ok(())
    }
}

pub(crate) fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}

pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Runs a command that must succeed, and gives its standard output.
pub(crate) fn checked(command: &mut Command) -> Result<String> {
    checked_with(command, b"", DEADLINE)
}

pub(crate) fn checked_with(command: &mut Command, input: &[u8], limit: Duration) -> Result<String> {
    let output = capture(command, input, limit).map(|(output, _)| output);
    output.and_then(Output::ok).with_context(|| format!("{command:?}"))
}

/// Runs a command with any exit code. Also gives its standard output as bytes.
pub(crate) fn capture(
    command: &mut Command,
    input: &[u8],
    deadline: Duration,
) -> Result<(Output, Vec<u8>)> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().context("cannot start the command")?;
    let mut stdin = child.stdin.take().context("no pipe to stdin")?;
    let input = input.to_vec();
    // A command may exit without reading; its exit code tells whether that matters.
    thread::spawn(move || stdin.write_all(&input));
    let stdout = Drain::start(child.stdout.take().context("no pipe from stdout")?);
    let stderr = Drain::start(child.stderr.take().context("no pipe from stderr")?);
    let in_time = exits_within(&mut child, deadline)?;
    if !in_time {
        kill_with_children(&mut child)?;
    }
    let code = exit_code(child.wait()?);
    let bytes = stdout.finish();
    let output = Output { code, stdout: text(&bytes), stderr: text(&stderr.finish()) };
    if !in_time {
        bail!("killed after {deadline:?}: {output}");
    }
    Ok((output, bytes))
}

/// Polls, because a process that has entered a host's PID namespace cannot start threads.
pub(crate) fn exits_within(child: &mut Child, deadline: Duration) -> Result<bool> {
    let start = Instant::now();
    while child.try_wait()?.is_none() {
        if start.elapsed() >= deadline {
            return Ok(false);
        }
        let pause = start.elapsed() / 16;
        thread::sleep(pause.clamp(Duration::from_micros(500), Duration::from_millis(20)));
    }
    Ok(true)
}

pub(crate) fn kill_with_children(child: &mut Child) -> Result<()> {
    if child.try_wait()?.is_none() {
        Process::children_of(child.id()).iter().try_for_each(Process::kill)?;
        // Given a moment, it collects its children, and leaves no zombie in a host.
        if !exits_within(child, Duration::from_secs(1))? {
            child.kill()?;
        }
    }
    Ok(())
}

/// Reads a pipe in the background, so that its writer never blocks.
pub(crate) struct Drain(Receiver<Vec<u8>>);

impl Drain {
    pub fn start(mut pipe: impl Read + Send + 'static) -> Self {
        let (sender, receiver) = channel();
        thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(count @ 1..) = pipe.read(&mut buffer) {
                if sender.send(buffer[..count].to_vec()).is_err() {
                    break;
                }
            }
        });
        Self(receiver)
    }

    pub fn next(&self, until: Instant) -> Result<Vec<u8>, RecvTimeoutError> {
        self.0.recv_timeout(until.saturating_duration_since(Instant::now()))
    }

    /// The rest of the output, once the command has exited.
    pub fn finish(&self) -> Vec<u8> {
        let until = Instant::now() + LINGER;
        let mut all = Vec::new();
        while let Ok(chunk) = self.next(until) {
            all.extend_from_slice(&chunk);
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_past_its_deadline_is_killed() {
        let error = capture(Command::new("sleep").arg("1000"), b"", Duration::ZERO).unwrap_err();
        assert_eq!(error.to_string(), "killed after 0ns: exit code 137");
    }
}
