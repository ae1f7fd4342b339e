//! Finding and ending network plugins that hang.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use kubetide_core::facts::SandboxId;
use rustix::process::{Pid, Signal, kill_process};

use crate::files::{self, FileError};

/// Kills the processes that the runtime started to release these sandboxes' networks, and their
/// children, which inherit the same environment. While one of them holds the plugin's output open,
/// containerd can load no other network. Returns how many there were.
pub fn kill_cni_deletions(sandboxes: &BTreeSet<&SandboxId>) -> Result<usize, FileError> {
    let mut killed = 0;
    for dir in files::list(Path::new("/proc"))?.unwrap_or_default() {
        let pid =
            dir.file_name().and_then(|name| name.to_str()?.parse().ok()).and_then(Pid::from_raw);
        // A process may end at any moment, and then there is nothing to read or to kill.
        let (Some(pid), Ok(environment)) = (pid, fs::read(dir.join("environ"))) else { continue };
        let environment = String::from_utf8_lossy(&environment);
        let variable = |name| environment.split('\0').find_map(|entry| entry.strip_prefix(name));
        if variable("CNI_COMMAND=") == Some("DEL")
            && variable("CNI_CONTAINERID=")
                .is_some_and(|id| sandboxes.contains(&SandboxId(id.to_owned())))
            && kill_process(pid, Signal::KILL).is_ok()
        {
            killed += 1;
        }
    }
    Ok(killed)
}
