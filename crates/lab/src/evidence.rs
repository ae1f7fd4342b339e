//! Saves what explains a failure, before the hosts are removed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use crate::command::checked;
use crate::disk::Disk;
use crate::{Host, home};

/// Reads the hosts' disks from outside, so it works for hosts that are off or stuck. A guest's
/// disk is an image, so only one that answers gives more than its console.
pub(crate) fn save(lab: &Path) -> Result<PathBuf> {
    let prefix = format!("{}-", home::file_name(lab));
    let out =
        tempfile::Builder::new().prefix(&prefix).tempdir_in(home::directory("failures")?)?.keep();
    for disk in Disk::all_of(lab) {
        let directory = out.join(disk.name());
        fs::create_dir(&directory)?;
        let journal = journal(&disk).unwrap_or_else(|error| format!("no journal: {error:#}"));
        home::write(&directory.join("journal.log"), journal)?;
        for log in ["boot.log", "var/log/pods", "var/log/labnet.log"].map(|name| disk.path(name)) {
            // A running host may delete a log during the copy; the rest is still worth having.
            if log.exists()
                && let Err(error) = checked(Command::new("cp").arg("-r").arg(log).arg(&directory))
            {
                eprintln!("lab: going on after {error:#}");
            }
        }
    }
    Ok(out)
}

/// Uses the hosts' own journalctl: this machine's may be missing or too old for the files.
fn journal(disk: &Disk) -> Result<String> {
    let spec = disk.spec()?;
    if spec.is_guest() {
        let logs = "journalctl --no-pager --output=short-precise
            tail -v -n 200 /var/log/labnet.log /var/log/pods/*/*/*.log 2>&1 || true";
        return Host::new(disk.clone(), spec)?.with_deadline(Duration::from_mins(2)).sh(logs);
    }
    let mut read = Command::new("unshare");
    read.args(["--mount", "--pid", "--kill-child"])
        .arg(home::lab_program()?)
        .args(["inside", "journal"]);
    checked(read.arg(&disk.directory))
}
