//! Finding and killing CNI plugins that hang.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::path::Path;

use kubetide_core::facts::SandboxId;
use procfs::process::{Process, all_processes};
use rustix::process::{Pid, Signal, kill_process};

use crate::files::{FileError, failed};

/// A running CNI plugin, or one of its children, which inherit its environment.
struct Call {
    process: Pid,
    sandbox: SandboxId,
    is_deletion: bool,
    /// podman calls plugins too, and names no pod's UID.
    is_for_pod: bool,
}

fn calls() -> Result<Vec<Call>, FileError> {
    // A process may end at any moment, and then there is nothing to read.
    let call = |process: Process| {
        let environment = process.environ().ok()?;
        let variable = |name: &str| Some(environment.get(OsStr::new(name))?.to_string_lossy());
        let arguments = variable("CNI_ARGS").unwrap_or_default();
        Some(Call {
            process: Pid::from_raw(process.pid)?,
            sandbox: SandboxId(variable("CNI_CONTAINERID")?.into()),
            is_deletion: variable("CNI_COMMAND")? == "DEL",
            is_for_pod: arguments
                .split(';')
                .any(|it| it.strip_prefix("K8S_POD_UID=").is_some_and(|uid| !uid.is_empty())),
        })
    };
    let processes = all_processes().map_err(io::Error::other);
    Ok(processes.map_err(failed("list", Path::new("/proc")))?.flatten().filter_map(call).collect())
}

/// The pod sandboxes for which a CNI plugin is running.
pub fn sandboxes_with_cni_calls() -> Result<BTreeSet<SandboxId>, FileError> {
    Ok(calls()?.into_iter().filter(|call| call.is_for_pod).map(|call| call.sandbox).collect())
}

/// Kills the CNI DEL calls for these sandboxes. While one of them holds the plugin's output open,
/// containerd can load no other network.
pub fn kill_cni_deletions(sandboxes: &BTreeSet<&SandboxId>) -> Result<(), FileError> {
    kill(|call| call.is_deletion && sandboxes.contains(&call.sandbox))
}

pub fn kill_cni_calls(sandboxes: &BTreeSet<SandboxId>) -> Result<(), FileError> {
    kill(|call| sandboxes.contains(&call.sandbox))
}

fn kill(is_meant: impl Fn(&Call) -> bool) -> Result<(), FileError> {
    for call in calls()?.into_iter().filter(is_meant) {
        // It may have ended meanwhile.
        let _ = kill_process(call.process, Signal::KILL);
    }
    Ok(())
}
