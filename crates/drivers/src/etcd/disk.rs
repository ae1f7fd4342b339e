//! A member's data directory.

use std::fs::File;
use std::path::Path;

use kubetide_core::etcd::storage;
use kubetide_core::kube::KubernetesVersion;
use kubetide_core::state::layout::EtcdOnDisk;

use crate::files::{self, FileError, failed, part, sync_dir};

/// Far more than a log's first two records take.
const WAL_HEAD: usize = 512;
const DATABASE: &str = "member/snap/db";

/// `None` if no member has written there.
pub fn read_data_dir(dir: &Path) -> Result<Option<EtcdOnDisk>, FileError> {
    if !files::exists(&dir.join("member"))? {
        return Ok(None);
    }
    let logs = files::list(&dir.join("member/wal"))?.unwrap_or_default();
    let mut logs =
        logs.iter().filter(|path| path.extension().is_some_and(|ending| ending == "wal"));
    let database = File::open(dir.join(DATABASE)).ok();
    Ok(Some(EtcdOnDisk {
        identity: logs
            .find_map(|path| storage::identity(&part(&File::open(path).ok()?, 0, WAL_HEAD)?)),
        members: database
            .and_then(|file| storage::members(|offset, length| part(&file, offset, length))),
    }))
}

/// The etcd cluster version in a member's data, whether or not the member runs.
pub fn read_cluster_version(dir: &Path) -> Option<KubernetesVersion> {
    let database = File::open(dir.join(DATABASE)).ok()?;
    storage::cluster_version(|offset, length| part(&database, offset, length))
}

/// Moves a member from one data directory to another on the same file system, in one durable step.
/// It fails if a member is there.
pub fn place_member(from: &Path, to: &Path) -> Result<(), FileError> {
    let member = from.join("member");
    std::fs::rename(&member, to.join("member")).map_err(failed("move", &member))?;
    sync_dir(to)
}

/// Syncs a directory and everything below it to disk.
pub fn sync_tree(path: &Path) -> Result<(), FileError> {
    if path.is_dir() {
        files::list(path)?.unwrap_or_default().iter().try_for_each(|entry| sync_tree(entry))?;
    } else if !path.is_file() {
        return Ok(());
    }
    File::open(path).and_then(|file| file.sync_all()).map_err(failed("sync", path))
}
