//! Named network namespaces: files under `/run/netns` with a namespace mounted on each.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use kubetide_core::Problem;
use kubetide_core::network::Namespace;
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};

use super::changed;
use crate::files::{self, FileError, failed, optional};

const DIR: &str = "/run/netns";

pub fn list() -> Result<Vec<Namespace>, FileError> {
    let mut namespaces = Vec::new();
    for path in files::list(Path::new(DIR))?.unwrap_or_default() {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        namespaces.extend(inode(&path)?.map(|inode| Namespace { name, inode }));
    }
    Ok(namespaces)
}

pub fn delete(namespace: &Namespace) -> Result<(), Problem> {
    let path = Path::new(DIR).join(&namespace.name);
    match inode(&path)? {
        None => return Ok(()),
        Some(inode) if inode == namespace.inode => {}
        Some(_) => return Err(changed(path.display())),
    }
    match unmount(&path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
        Ok(()) | Err(Errno::INVAL | Errno::NOENT) => {}
        Err(errno) => return Err(failed("unmount", &path)(errno).into()),
    }
    optional(fs::remove_file(&path)).map_err(failed("delete", &path))?;
    Ok(())
}

fn inode(path: &Path) -> Result<Option<u64>, FileError> {
    let metadata = optional(fs::symlink_metadata(path)).map_err(failed("stat", path))?;
    Ok(metadata.map(|metadata| metadata.ino()))
}
