//! What `cargo xtask bench` measures. Tests assert no speed; the figures in the manual come from here.

mod apply;
mod failover;
mod large_cluster;

use std::time::Duration;

use anyhow::Result;

use crate::Lab;

pub struct Benchmark {
    pub name: &'static str,
    pub run: fn(&Lab) -> Result<()>,
}

pub const ALL: &[Benchmark] = &[
    Benchmark { name: "failover-agent", run: failover::agent },
    Benchmark { name: "failover-keepalived", run: failover::keepalived },
    Benchmark { name: "failover-busy", run: failover::busy },
    Benchmark { name: "agent-idle", run: failover::idle },
    Benchmark { name: "apply", run: apply::create_and_replace },
    Benchmark { name: "large-cluster", run: large_cluster::status_and_doctor },
];

const RUNS: usize = 5;

/// Prints the median of several runs, and their spread.
fn report(what: &str, mut measure: impl FnMut() -> Result<Duration>) -> Result<()> {
    let mut times = (0..RUNS).map(|_| Ok(measure()?.as_secs_f64())).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    println!("{what:50} {:6.2} s  ({:.2} to {:.2})", times[RUNS / 2], times[0], times[RUNS - 1]);
    Ok(())
}
