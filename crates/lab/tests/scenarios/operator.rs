//! Running commands as an operator would, and judging what they print.

use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kubetide_lab::cluster::TIMEOUT;
use kubetide_lab::{Host, Output, wait_for};

/// Runs a command line, split at spaces, and prints what an operator would see.
pub fn run(host: &Host, line: &str) -> Result<Output> {
    let started = Instant::now();
    let output = host.run(line.split_whitespace())?;
    println!("{}# {line}\ntook {:.1?}, {output}\n", host.name(), started.elapsed());
    Ok(output)
}

/// A command that must succeed. Returns its standard output.
pub fn succeed(host: &Host, line: &str) -> Result<String> {
    run(host, line)?.ok().with_context(|| format!("on {}", host.name()))
}

/// A command that must be refused, with each of these phrases.
pub fn refused(host: &Host, line: &str, phrases: &[&str]) -> Result<()> {
    let output = run(host, line)?;
    ensure!(output.code == 3, "`{line}` on {} was not refused: {output}", host.name());
    assert_has(&output.stderr, phrases);
    Ok(())
}

/// Waits until a script succeeds.
pub fn eventually(host: &Host, script: &str) -> Result<String> {
    wait_for(&format!("`{script}` on {}", host.name()), TIMEOUT, || host.sh(script).map(Some))
}

/// Does the same on each host at the same moment, and waits for all of them.
pub fn together(hosts: &[&Host], work: impl Fn(&Host) -> Result<()> + Sync) -> Result<()> {
    thread::scope(|threads| {
        let runs: Vec<_> = hosts.iter().map(|host| threads.spawn(|| work(host))).collect();
        runs.into_iter().try_for_each(|run| run.join().ok().context("an assertion failed")?)
    })
}

/// A phrase may be wrapped over two lines.
#[track_caller]
pub fn assert_has(text: &str, phrases: &[&str]) {
    let unwrapped = Vec::from_iter(text.split_whitespace()).join(" ");
    for phrase in phrases {
        let is_there = text.contains(phrase) || unwrapped.contains(phrase);
        assert!(is_there, "{phrase:?} is not in:\n{text}");
    }
}

pub fn signal(host: &Host, unit: &str, signal: &str) -> Result<()> {
    host.run(["systemctl", "kill", "--kill-whom=main", "--signal", signal, unit])?.ok().map(drop)
}
