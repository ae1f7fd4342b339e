//! Whether the disks have room for a recovery, which stops the node long before it has used it all.

use std::path::Path;

use crate::Problem;
use crate::health::checks::{SMALL_FILES_BYTES, disk_space};
use crate::kube::paths;
use crate::state::SET_ASIDE_DIR;

/// etcd allocates each file of its WAL in full, and keeps one more ready.
const NEW_WAL_BYTES: u64 = 2 * 64_000_000;

/// Free space is unset where the file system does not tell.
#[derive(Clone, Debug, Default)]
pub struct Room {
    /// With what clearing the staging directory will free.
    pub free_for_data: Option<u64>,
    pub free_for_set_aside: Option<u64>,
    pub free_for_files: Option<u64>,
    /// Setting the old data aside then copies it.
    pub is_set_aside_elsewhere: bool,
    pub old_data_bytes: u64,
    pub old_database_bytes: u64,
}

impl Room {
    /// `snapshot` is the size of the archive's. Without one, it comes from a copy of the old data.
    pub(super) fn check(&self, data_dir: &Path, snapshot: Option<u64>) -> Result<(), Vec<Problem>> {
        let database = snapshot.unwrap_or(self.old_database_bytes);
        let beside_snapshot =
            if snapshot.is_some() { database } else { database.max(self.old_data_bytes) };
        let moved = if self.is_set_aside_elsewhere { self.old_data_bytes } else { 0 };
        let problems = [
            disk_space(data_dir, self.free_for_data, database + beside_snapshot + NEW_WAL_BYTES),
            disk_space(SET_ASIDE_DIR.as_ref(), self.free_for_set_aside, moved + SMALL_FILES_BYTES),
            disk_space(paths::KUBERNETES_DIR.as_ref(), self.free_for_files, SMALL_FILES_BYTES),
        ];
        let problems = Vec::from_iter(problems.into_iter().flatten());
        if problems.is_empty() { Ok(()) } else { Err(problems) }
    }
}
