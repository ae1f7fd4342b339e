//! A member's data folder.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use kubetide_core::etcd::storage;
use kubetide_core::planner::reset::EtcdOnDisk;

use crate::files::{self, FileError};

/// Far more than a log's first two records take.
const WAL_HEAD: usize = 512;

/// `None` if no member has written there.
pub fn read_data_dir(dir: &Path) -> Result<Option<EtcdOnDisk>, FileError> {
    if !files::exists(&dir.join("member"))? {
        return Ok(None);
    }
    let part = |file: &File, offset, length| {
        let mut bytes = vec![0; length];
        file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    };
    let logs = files::list(&dir.join("member/wal"))?.unwrap_or_default();
    let mut logs =
        logs.iter().filter(|path| path.extension().is_some_and(|ending| ending == "wal"));
    let database = File::open(dir.join("member/snap/db")).ok();
    Ok(Some(EtcdOnDisk {
        identity: logs
            .find_map(|path| storage::identity(&part(&File::open(path).ok()?, 0, WAL_HEAD)?)),
        members: database
            .and_then(|file| storage::members(|offset, length| part(&file, offset, length))),
    }))
}
