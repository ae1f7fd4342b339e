//! A cluster that keeps itself.

mod offsite;
mod one_host;
mod unattended;

use anyhow::Result;
use kubetide_lab::Host;

/// Small enough to fill in seconds.
const QUOTA: &str = "  local:\n    extraArgs: [{name: quota-backend-bytes, value: '25165824'}]\n";

fn assert_takes_writes(host: &Host, name: &str) -> Result<()> {
    assert_eq!(host.etcdctl(["alarm", "list"])?, "");
    host.kubectl(["create", "configmap", name]).map(drop)
}
