//! A command on a host that can be watched and killed while it runs.

use std::process::{Child, Command, Stdio};
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::command::{Drain, Output, exit_code, exits_within, kill_with_children, text};
use crate::process::Process;
use crate::wait_for;

/// From [`crate::Host::spawn`]. Dropping it kills the command.
pub struct Running {
    wrapper: Child,
    /// The command itself, inside the host. `None` if it ended before it could be found.
    process: Option<Process>,
    stdout: Drain,
    stderr: Drain,
    stderr_so_far: Vec<u8>,
    next_line_start: usize,
    deadline: Instant,
}

impl Running {
    pub(crate) fn start(mut command: Command, deadline: Duration) -> Result<Self> {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut wrapper = command.spawn().context("cannot start the command")?;
        let stdout = Drain::start(wrapper.stdout.take().context("no pipe from stdout")?);
        let stderr = Drain::start(wrapper.stderr.take().context("no pipe from stderr")?);
        // Found now, so that a kill later is a single system call.
        let process = wait_for("the command to start", deadline, || {
            if wrapper.try_wait()?.is_some() {
                return Ok(Some(None));
            }
            Ok(Process::children_of(wrapper.id()).pop().map(Some))
        })?;
        Ok(Self {
            wrapper,
            process,
            stdout,
            stderr,
            stderr_so_far: Vec::new(),
            next_line_start: 0,
            deadline: Instant::now() + deadline,
        })
    }

    /// The next line of standard error without its newline, or `None` at the end.
    pub fn next_line(&mut self) -> Result<Option<String>> {
        loop {
            let unread = &self.stderr_so_far[self.next_line_start..];
            if let Some(length) = unread.iter().position(|&byte| byte == b'\n') {
                self.next_line_start += length + 1;
                return Ok(Some(text(&unread[..length])));
            }
            match self.stderr.next(self.deadline) {
                Ok(chunk) => self.stderr_so_far.extend(chunk),
                Err(RecvTimeoutError::Disconnected) => {
                    self.next_line_start += unread.len();
                    return Ok((!unread.is_empty()).then(|| text(unread)));
                }
                Err(RecvTimeoutError::Timeout) => {
                    bail!("the command passed its deadline:\n{}", text(&self.stderr_so_far))
                }
            }
        }
    }

    /// Sends SIGKILL to the command inside the host. Does nothing if it has ended.
    pub fn kill(&self) -> Result<()> {
        self.process.as_ref().map_or(Ok(()), Process::kill)
    }

    /// Whether it has ended, or does so within `limit`.
    pub fn ends_within(&mut self, limit: Duration) -> Result<bool> {
        exits_within(&mut self.wrapper, limit)
    }

    /// Waits for the end. The output has all of standard error, also the lines already read.
    pub fn wait(mut self) -> Result<Output> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        let in_time = exits_within(&mut self.wrapper, left)?;
        kill_with_children(&mut self.wrapper)?;
        let code = exit_code(self.wrapper.wait()?);
        self.stderr_so_far.extend(self.stderr.finish());
        let output =
            Output { code, stdout: text(&self.stdout.finish()), stderr: text(&self.stderr_so_far) };
        ensure!(in_time, "the command passed its deadline: {output}");
        Ok(output)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if kill_with_children(&mut self.wrapper).is_ok() {
            self.wrapper.wait().ok();
        }
    }
}
