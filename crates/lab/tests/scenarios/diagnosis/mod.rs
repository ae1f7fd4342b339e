//! Faults are planted, and kubetide names them.

mod doctor;
mod preflight;

use anyhow::{Context, Result, ensure};
use kubetide_lab::cluster::TIMEOUT;
use kubetide_lab::{Host, Runtime, wait_for};
use serde_json::Value;

use crate::operator::run;

const VERIFY: &str = "kubetide verify --image lab.local/busybox:1";
/// A lab host's /proc/swaps is this file.
const SWAP_ON: &str = "echo '/swap file 1 0 -2' >>/run/swaps";
const SWAP_OFF: &str = "echo Filename >/run/swaps";

/// Then the kubelet ignores its own setting, and the two cannot disagree.
fn tells_its_cgroup_driver(host: &Host) -> bool {
    host.runtime() != Runtime::Containerd1
}

/// The IDs of doctor's errors and warnings, each once.
pub fn findings(host: &Host) -> Result<Vec<String>> {
    let output = host.run(["kubetide", "doctor", "-ojson"])?;
    let result: Value = serde_json::from_str(&output.stdout).with_context(|| output.to_string())?;
    let grave =
        result["findings"].as_array().into_iter().flatten().filter(|it| it["severity"] != "note");
    let mut ids: Vec<_> = grave.filter_map(|it| it["id"].as_str().map(String::from)).collect();
    ids.dedup();
    ensure!(output.code == if ids.is_empty() { 0 } else { 4 }, "{output}");
    Ok(ids)
}

pub fn await_health(host: &Host) -> Result<()> {
    wait_for(&format!("doctor to find nothing on {}", host.name()), TIMEOUT, || {
        let ids = findings(host)?;
        ensure!(ids.is_empty(), "it finds {ids:?}");
        Ok(Some(()))
    })
}

/// Waits until doctor has all these findings, and returns what it prints.
pub fn finds(host: &Host, ids: &str) -> Result<String> {
    wait_for(&format!("doctor to find {ids} on {}", host.name()), TIMEOUT, || {
        let found = findings(host)?;
        ensure!(ids.split(' ').all(|id| found.iter().any(|it| it == id)), "it finds {found:?}");
        Ok(Some(()))
    })?;
    let printed = run(host, "kubetide doctor")?.stdout;
    assert_fits(&printed);
    Ok(printed)
}

/// Only a single word may be too long for 80 columns.
fn assert_fits(text: &str) {
    for line in text.lines().filter(|line| line.split_whitespace().count() > 2) {
        assert!(line.chars().count() <= 80 && !line.contains('\x1b'), "{line}");
    }
}
