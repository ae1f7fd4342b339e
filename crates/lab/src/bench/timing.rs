//! What one command costs, and how much of that is other programs' work.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::Host;
use crate::cluster::Tool;

const PEAK_FILE: &str = "/run/peak-memory";
/// Beside the waits, the steps that only ask systemd, the runtime or etcd for something.
const REQUESTS: [&str; 5] =
    ["start-kubelet", "stop-kubelet", "promote-learner", "remove-pods", "remove-host-pods"];

pub(super) struct Timing {
    pub took: Duration,
    /// What kubetide would take if its own work took no time. Unset for kubeadm.
    pub floor: Option<Duration>,
    /// In kB.
    pub peak: u64,
}

impl Timing {
    /// Until the command has ended and `done` has returned.
    pub fn of(
        tool: Tool,
        host: &Host,
        argv: &[String],
        done: &dyn Fn() -> Result<()>,
    ) -> Result<Self> {
        let meter = ["busybox", "time", "-f", "%M", "-o", PEAK_FILE];
        let events = (tool == Tool::Kubetide).then_some("--progress=json");
        let argv = meter.into_iter().chain(argv.iter().map(String::as_str)).chain(events);
        let started = Instant::now();
        let mut running = host.spawn(argv)?;
        let (mut waited, mut under_way, mut since) = (Duration::ZERO, 0, started);
        while let Some(line) = running.next_line()? {
            if under_way > 0 {
                waited += since.elapsed();
            }
            (under_way, since) = (under_way + change_in_waits(&line), Instant::now());
        }
        running.wait()?.ok()?;
        let ended = Instant::now();
        done()?;
        let (took, floor) = (started.elapsed(), events.map(|_| waited + ended.elapsed()));
        let peak = host.read(PEAK_FILE)?.trim().parse().context("`time` gave no peak memory")?;
        Ok(Self { took, floor, peak })
    }
}

fn change_in_waits(line: &str) -> i32 {
    let event: Value = serde_json::from_str(line).unwrap_or_default();
    let kind = event["kind"].as_str().unwrap_or_default();
    match event["event"].as_str().filter(|_| kind.starts_with("await-") || REQUESTS.contains(&kind))
    {
        Some("started") => 1,
        Some("finished" | "failed") => -1,
        _ => 0,
    }
}
