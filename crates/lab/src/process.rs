//! Processes held by pidfd, so that a signal never reaches a later owner of the same number.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::home;

pub(crate) struct Process {
    pub pid: u32,
    fd: OwnedFd,
}

impl Process {
    /// Takes hold of a process and only then asks whether it is the one that was meant.
    pub fn open_if(pid: u32, is_meant: impl FnOnce() -> bool) -> Option<Self> {
        let fd = pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()?;
        is_meant().then_some(Self { pid, fd })
    }

    pub fn all_where(is_meant: impl Fn(u32) -> bool) -> Vec<Self> {
        let entries = home::entries(Path::new("/proc"));
        let pids = entries.iter().filter_map(|path| home::file_name(path).parse().ok());
        pids.filter(|&pid| is_meant(pid))
            .filter_map(|pid| Self::open_if(pid, || is_meant(pid)))
            .collect()
    }

    /// `parent` must be a child of ours that has not been waited for: that pins its number.
    pub fn children_of(parent: u32) -> Vec<Self> {
        Self::all_where(|pid| stat_field(pid, PARENT) == Some(parent.into()))
    }

    /// Writes down this process, under its number in the mounted `/proc`.
    pub fn record_self(file: &Path) -> Result<()> {
        let pid = home::file_name(&fs::read_link("/proc/self")?).parse()?;
        home::write(file, identity(pid).context("cannot read this process in /proc")?)
    }

    /// The process that wrote `file`, if it still exists.
    pub fn recorded(file: &Path) -> Option<Self> {
        let record = fs::read_to_string(file).ok()?;
        let pid = record.split(' ').next()?.parse().ok()?;
        Self::open_if(pid, || identity(pid).as_ref() == Some(&record))
    }

    pub fn kill(&self) -> Result<()> {
        match pidfd_send_signal(&self.fd, Signal::KILL) {
            Ok(()) | Err(Errno::SRCH) => Ok(()),
            Err(error) => Err(error).with_context(|| format!("cannot kill process {}", self.pid)),
        }
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

// Fields of /proc/PID/stat, numbered as in proc(5).
const PARENT: usize = 4;
const START_TIME: usize = 22;

fn stat_field(pid: u32, field: usize) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // The second field is the name, which may hold spaces and brackets.
    stat.rsplit_once(") ")?.1.split(' ').nth(field - 3)?.parse().ok()
}

fn identity(pid: u32) -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{pid} {} {boot}", stat_field(pid, START_TIME)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_does_not_match_another_process_with_its_number() {
        let file = tempfile::NamedTempFile::new().unwrap();
        Process::record_self(file.path()).unwrap();
        assert_eq!(Process::recorded(file.path()).unwrap().pid, std::process::id());
        let earlier = home::read(file.path()).unwrap().replacen(' ', " 1", 1);
        home::write(file.path(), earlier).unwrap();
        assert!(Process::recorded(file.path()).is_none());
    }
}
