//! A floating address that is never left on a dead API server.

mod adoption;
mod announce;
mod routed;

use anyhow::Result;
use kubetide_lab::cluster::PATIENCE;
use kubetide_lab::{Host, wait_for};

/// Waits until a script succeeds.
fn eventually(host: &Host, script: &str) -> Result<String> {
    wait_for(&format!("`{script}` on {}", host.name()), PATIENCE, || host.sh(script).map(Some))
}
