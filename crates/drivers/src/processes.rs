//! Finding and ending network plugins that hang.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use kubetide_core::facts::SandboxId;
use rustix::process::{Pid, Signal, kill_process};

use crate::files::{self, FileError};

/// A network plugin at work, or one of its children, which inherit the same
/// environment.
struct Call {
    process: Pid,
    sandbox: SandboxId,
    is_deletion: bool,
    /// podman calls plugins too, and names no pod's UID.
    is_for_pod: bool,
}

fn calls() -> Result<Vec<Call>, FileError> {
    // A process may end at any moment, and then there is nothing to read.
    let call = |dir: PathBuf| {
        let process = Pid::from_raw(dir.file_name()?.to_str()?.parse().ok()?)?;
        let environment = fs::read(dir.join("environ")).ok()?;
        let environment = String::from_utf8_lossy(&environment);
        let variable = |name| environment.split('\0').find_map(|entry| entry.strip_prefix(name));
        let mut arguments = variable("CNI_ARGS=").unwrap_or_default().split(';');
        Some(Call {
            process,
            sandbox: SandboxId(variable("CNI_CONTAINERID=")?.to_owned()),
            is_deletion: variable("CNI_COMMAND=")? == "DEL",
            is_for_pod: arguments
                .any(|it| it.strip_prefix("K8S_POD_UID=").is_some_and(|uid| !uid.is_empty())),
        })
    };
    Ok(files::list(Path::new("/proc"))?.into_iter().flatten().filter_map(call).collect())
}

/// The pods' sandboxes on which a plugin is at work.
pub fn sandboxes_with_cni_calls() -> Result<BTreeSet<SandboxId>, FileError> {
    Ok(calls()?.into_iter().filter(|call| call.is_for_pod).map(|call| call.sandbox).collect())
}

/// Kills what the runtime started to release these sandboxes' networks. While one of them holds the
/// plugin's output open, containerd can load no other network.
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
