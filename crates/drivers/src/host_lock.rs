//! One changing command at a time on a host. The kernel drops the lock when its holder dies.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::files::{self, FileError, failed};

pub const PATH: &str = "/run/kubetide.lock";

#[derive(Debug, thiserror::Error)]
pub enum LockError {
    #[error("another command is changing this host: {holder}")]
    Held { holder: String },
    #[error(transparent)]
    File(#[from] FileError),
}

#[derive(Debug)]
pub struct HostLock {
    _file: File,
}

/// `command` is shown to whoever finds the lock taken, so it must hold no secret.
pub fn take(path: &Path, command: &str) -> Result<HostLock, LockError> {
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
    Ok(HostLock { _file: file })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_taker_is_told_who_holds_it() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("lock");
        let _held = take(&path, "init").unwrap();
        let error = take(&path, "reset").unwrap_err().to_string();
        assert!(
            error.ends_with(&format!("kubetide init, process {}", std::process::id())),
            "{error}"
        );
    }
}
