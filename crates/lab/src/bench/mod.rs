//! What `cargo xtask bench` measures. Tests assert no speed; the figures in the manual come from here.

mod apply;
mod comparison;
mod failover;
mod fleet;
mod large_cluster;
mod maintain;
mod nodes;
mod prepare;
mod routed_networks;
mod timing;
mod upgrade;

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, Result};

use self::comparison::Comparison;
use crate::Lab;

pub struct Benchmark {
    pub name: &'static str,
    pub run: fn(&Lab) -> Result<()>,
}

pub const ALL: &[Benchmark] = &[
    Benchmark { name: "kubeadm-nodes", run: nodes::beside_kubeadm },
    Benchmark { name: "kubeadm-join-after-init", run: nodes::join_after_init },
    Benchmark { name: "kubeadm-cluster", run: apply::beside_kubeadm },
    Benchmark { name: "kubeadm-upgrade", run: upgrade::beside_kubeadm },
    Benchmark { name: "reset-by-pods", run: nodes::reset_by_pods },
    Benchmark { name: "failover-agent", run: failover::agent },
    Benchmark { name: "failover-keepalived", run: failover::keepalived },
    Benchmark { name: "failover-busy", run: failover::busy },
    Benchmark { name: "failover-local-endpoint", run: routed_networks::local_endpoint },
    Benchmark { name: "failover-bgp", run: routed_networks::bgp },
    Benchmark { name: "agent-idle", run: failover::idle },
    Benchmark { name: "apply", run: apply::create_and_replace },
    Benchmark { name: "bare-hosts", run: prepare::bare_beside_prepared },
    Benchmark { name: "bundle-memory", run: prepare::memory },
    Benchmark { name: "renewals", run: maintain::renewals },
    Benchmark { name: "large-backup", run: maintain::large_backup },
    Benchmark { name: "rollout", run: apply::roll_etcd },
    Benchmark { name: "reboot", run: apply::reboot },
    Benchmark { name: "many-hosts", run: fleet::apply },
    Benchmark { name: "large-cluster", run: large_cluster::status_and_doctor },
];

fn runs() -> Result<usize> {
    const VARIABLE: &str = "KUBETIDE_BENCH_RUNS";
    let text = std::env::var(VARIABLE).unwrap_or("5".into());
    let runs = text.parse::<NonZeroUsize>();
    Ok(runs.with_context(|| format!("{VARIABLE} must be a number from 1"))?.get())
}

fn report(what: &str, mut measure: impl FnMut() -> Result<Duration>) -> Result<()> {
    summarise(what, (0..runs()?).map(|_| measure()).collect::<Result<_>>()?);
    Ok(())
}

/// Prints the median of several runs and their spread, and gives the median.
fn summarise(what: &str, mut times: Vec<Duration>) -> Duration {
    times.sort();
    let last = times.len() - 1;
    let median = (times[last / 2] + times[last.div_ceil(2)]) / 2;
    let [middle, least, most] = [median, times[0], times[last]].map(|time| time.as_secs_f64());
    println!("{what:50} {middle:6.2} s  ({least:.2} to {most:.2})");
    median
}
