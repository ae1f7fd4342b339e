//! Killing kubetide exactly between two steps, however quick they are.
//!
//! Its progress goes to a pipe that holds one event. An event is looked at before it is taken out,
//! so kubetide cannot announce, and hence cannot start, another step until that is allowed.

use std::fs::File;
use std::io::Read;
use std::process::Stdio;

use anyhow::{Result, ensure};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, tee};
use serde_json::Value;

use crate::Host;
use crate::command::{exit_code, kill_with_children, text};

const PACKET: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub kind: String,
    pub text: String,
}

/// Runs a kubetide command, and kills it after the first finished step that `is_next` accepts.
/// With no such step, the command must succeed.
pub fn kill_after(
    host: &Host,
    argv: &[&str],
    is_next: impl Fn(&Step) -> bool,
) -> Result<Option<Step>> {
    let (events, stderr) = pipe_with(PipeFlags::DIRECT | PipeFlags::CLOEXEC)?;
    fcntl_setpipe_size(&events, PACKET)?;
    let (copies, to_copies) = pipe_with(PipeFlags::CLOEXEC)?;
    let (mut events, mut copies) = (File::from(events), File::from(copies));
    let mut wrapper = (host.command(argv.iter().chain(&["--progress=json"])))
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(stderr)
        .spawn()?;
    let mut log = String::new();
    while let length @ 1.. = tee(&events, &to_copies, PACKET, SpliceFlags::empty())? {
        let mut event = vec![0; length];
        copies.read_exact(&mut event)?;
        if let Some(step) = finished(&event).filter(&is_next) {
            kill_with_children(&mut wrapper)?;
            wrapper.wait()?;
            return Ok(Some(step));
        }
        events.read_exact(&mut event)?;
        log += &text(&event);
    }
    let code = exit_code(wrapper.wait()?);
    ensure!(code == 0, "exit code {code} on {}:\n{log}", host.name());
    Ok(None)
}

pub(crate) fn finished(event: &[u8]) -> Option<Step> {
    let event: Value = serde_json::from_slice(event).ok()?;
    let field = |name: &str| event[name].as_str().map(String::from);
    (event["event"] == "finished").then_some(Step { kind: field("kind")?, text: field("text")? })
}
