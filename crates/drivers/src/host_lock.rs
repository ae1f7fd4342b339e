//! Only one command at a time may change a host. The kernel drops the lock when its holder dies.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::SystemTime;

use crate::files::{self, FileError, failed};

pub const PATH: &str = "/run/kubetide.lock";
/// Held on each control plane for as long as an `apply` or `destroy` runs.
pub const APPLY: &str = "/run/kubetide-apply.lock";
/// Held for a whole run of `maintain`, which takes the host's only for a change.
pub const MAINTAIN: &str = "/run/kubetide-maintain.lock";

#[derive(Debug, thiserror::Error)]
pub enum LockError {
    #[error("another command is changing this host: {holder}")]
    Held { holder: String },
    #[error(transparent)]
    File(#[from] FileError),
}

#[derive(Debug)]
pub struct HostLock {
    file: File,
}

impl HostLock {
    /// Shows waiters that the holder is still alive.
    pub fn touch(&self) {
        // If this fails, waiters only take the holder for inactive, and keep waiting.
        let _ = self.file.set_modified(SystemTime::now());
    }
}

/// Finds the holder without taking the lock, even for a moment.
pub fn holder(path: &Path) -> Option<String> {
    let (inode, holder) = (std::fs::metadata(path).ok()?.ino(), files::read(path).ok()?);
    let entry = format!(" {} ", holder.rsplit(' ').next()?);
    let is_it = |line: &str| line.contains(&entry) && line.contains(&format!(":{inode} "));
    files::read(Path::new("/proc/locks")).ok()?.lines().any(is_it).then_some(holder)
}

/// `command` is shown to whoever finds the lock taken, so it must hold no secret.
pub fn take(path: &Path, command: &str) -> Result<HostLock, LockError> {
    files::create_dir(files::parent(path), 0o755)?;
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(false).mode(0o600);
    let mut file = options.open(path).map_err(failed("open", path))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            return Err(LockError::Held { holder: files::read(path)? });
        }
        Err(TryLockError::Error(cause)) => return Err(failed("lock", path)(cause).into()),
    }
    let holder = format!("kubetide {command}, process {}", std::process::id());
    file.set_len(0)
        .and_then(|()| file.write_all(holder.as_bytes()))
        .map_err(failed("write", path))?;
    Ok(HostLock { file })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_taker_is_told_who_holds_it() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("lock");
        let held = take(&path, "init").unwrap();
        let error = take(&path, "reset").unwrap_err().to_string();
        assert!(
            error.ends_with(&format!("kubetide init, process {}", std::process::id())),
            "{error}"
        );
        assert!(holder(&path).is_some_and(|holder| error.ends_with(&holder)));
        drop(held);
        assert_eq!(holder(&path), None);
    }
}
