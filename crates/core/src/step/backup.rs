//! Steps that make and prune backups.

use std::path::PathBuf;

use jiff::Timestamp;

use super::{Summary, changes};
use crate::backup::{Retention, Sources};
use crate::base::words::count;

#[derive(Clone, Debug, PartialEq)]
pub enum BackupStep {
    /// The archive gets its name only once it has been read back and verified.
    Take(Box<Backup>),
    /// Lists the directory again, and deletes nothing unless the newest archive is there.
    Prune(Retention),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Backup {
    pub sources: Sources,
    pub path: PathBuf,
    pub created: Timestamp,
    pub with_snapshot: bool,
}

impl BackupStep {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::Take(backup) => {
                let etcd = if backup.with_snapshot { "etcd and " } else { "" };
                let files = count(backup.sources.gathered.files.len(), "file");
                let text = format!("save {etcd}{files} in {}", backup.path.display());
                changes("take-backup", text)
            }
            // Newer copies replace these, so it needs no consent beyond the number to keep.
            Self::Prune(Retention { series, keep, .. }) => changes(
                "prune-backups",
                format!("keep only the newest {keep} of its kind in {}", series.dir.display()),
            ),
        }
    }
}
