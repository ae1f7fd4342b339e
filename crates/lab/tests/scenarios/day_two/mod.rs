//! Changing what kubeadm cannot: keys, addresses, files and reboots.

mod file;
mod keys;
mod moves;
mod reboot;

use anyhow::{Result, ensure};
use kubetide_lab::Host;

use crate::operator::{assert_has, run};

/// A command that must end with exit code 1, and these phrases.
fn fails(host: &Host, line: &str, phrases: &[&str]) -> Result<()> {
    let output = run(host, line)?;
    ensure!(output.code == 1, "{output}");
    assert_has(&output.stderr, phrases);
    Ok(())
}
