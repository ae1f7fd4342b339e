//! Steps that make and prune backups.

use jiff::Timestamp;

use super::{Summary, changes};
use crate::backup::{Retention, Sources};
use crate::base::words::count;
use crate::codec::duration;
use crate::config::location::Location;
use crate::config::maintenance::Recipient;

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
    pub to: Location,
    pub created: Timestamp,
    pub with_snapshot: bool,
    pub recipients: Vec<Recipient>,
    /// In a directory that is mounted from another machine, or in a bucket.
    pub may_leave_unencrypted: bool,
}

impl BackupStep {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::Take(backup) => {
                let etcd = if backup.with_snapshot { "etcd and " } else { "" };
                let files = count(backup.sources.gathered.files.len(), "file");
                let text = format!("save {etcd}{files} in {}", backup.to);
                changes("take-backup", text)
            }
            // Newer copies replace these, so it needs no consent beyond the number to keep.
            Self::Prune(Retention { series, keep, keep_for, .. }) => {
                let young = if keep_for.is_zero() {
                    String::new()
                } else {
                    format!(", and those of the last {},", duration::format(*keep_for))
                };
                changes(
                    "prune-backups",
                    format!("keep only the newest {keep} of its kind{young} in {}", series.dir),
                )
            }
        }
    }
}
