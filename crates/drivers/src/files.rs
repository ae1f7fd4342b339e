//! Reading files, and writing them so that a crash leaves the old content or the new.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use kubetide_core::codec::yaml::Limits;

/// For copying large files.
pub const BUFFER: usize = 256 << 10;

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {cause}", path.display())]
pub struct FileError {
    pub action: &'static str,
    pub path: PathBuf,
    pub cause: io::Error,
}

/// For `map_err`: names the operation and the file.
pub(crate) fn failed<E: Into<io::Error>>(
    action: &'static str,
    path: &Path,
) -> impl FnOnce(E) -> FileError {
    move |cause| FileError { action, path: path.to_owned(), cause: cause.into() }
}

pub(crate) fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn read(path: &Path) -> Result<String, FileError> {
    fs::read_to_string(path).map_err(failed("read", path))
}

pub fn read_optional(path: &Path) -> Result<Option<String>, FileError> {
    optional(fs::read_to_string(path)).map_err(failed("read", path))
}

/// A user's file, up to just over the parser's limit. The parser then refuses it, and no endless
/// file is read.
pub fn read_bounded(path: &Path) -> Result<Vec<u8>, FileError> {
    read_within(Limits::USUAL, path)
}

pub fn read_within(limits: Limits, path: &Path) -> Result<Vec<u8>, FileError> {
    let (limit, mut bytes) = (limits.bytes as u64 + 1, Vec::new());
    File::open(path)
        .and_then(|file| file.take(limit).read_to_end(&mut bytes))
        .map_err(failed("read", path))?;
    Ok(bytes)
}

/// The files in a directory and in those below it. No symlink to a directory is followed.
pub fn list_deep(dir: &Path) -> Result<Vec<PathBuf>, FileError> {
    let mut found = Vec::new();
    for path in list(dir)?.ok_or_else(|| failed("list", dir)(rustix::io::Errno::NOENT))? {
        match (path.is_dir(), path.is_symlink()) {
            (true, true) => {}
            (true, false) => found.extend(list_deep(&path)?),
            (false, _) => found.push(path),
        }
    }
    Ok(found)
}

/// The end of a log.
pub fn tail(path: &Path) -> Result<String, FileError> {
    const LENGTH: u64 = 128 << 10;
    let read = || {
        let (mut file, mut bytes) = (File::open(path)?, Vec::new());
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LENGTH)))?;
        file.take(LENGTH).read_to_end(&mut bytes)?;
        Ok::<_, io::Error>(String::from_utf8_lossy(&bytes).into_owned())
    };
    read().map_err(failed("read", path))
}

/// `None` unless exactly that part can be read.
pub(crate) fn part(file: &File, offset: u64, length: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; length];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}

/// Whether the path exists, even as a dangling symlink.
pub fn exists(path: &Path) -> Result<bool, FileError> {
    Ok(optional(fs::symlink_metadata(path)).map_err(failed("stat", path))?.is_some())
}

/// The path with every symlink resolved.
pub fn resolve(path: &Path) -> Result<Option<PathBuf>, FileError> {
    optional(fs::canonicalize(path)).map_err(failed("resolve", path))
}

pub fn modified(path: &Path) -> Result<Option<jiff::Timestamp>, FileError> {
    let time = fs::metadata(path).and_then(|metadata| metadata.modified());
    optional(time.and_then(|time| time.try_into().map_err(io::Error::other)))
        .map_err(failed("stat", path))
}

/// A directory's entries, sorted. It stats none of them, so a hung mount among them is harmless.
pub fn list(dir: &Path) -> Result<Option<Vec<PathBuf>>, FileError> {
    let Some(entries) = optional(fs::read_dir(dir)).map_err(failed("list", dir))? else {
        return Ok(None);
    };
    let paths: io::Result<Vec<_>> = entries.map(|entry| Ok(entry?.path())).collect();
    let mut paths = paths.map_err(failed("list", dir))?;
    paths.sort();
    Ok(Some(paths))
}

/// Makes a directory with `mode`, and missing parents with 0755. An existing one keeps its mode.
pub fn create_dir(path: &Path, mode: u32) -> Result<(), FileError> {
    if path.as_os_str().is_empty() || path.is_dir() {
        return Ok(());
    }
    create_dir(parent(path), 0o755)?;
    match DirBuilder::new().mode(mode).create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && path.is_dir() => return Ok(()),
        result => result.map_err(failed("create", path))?,
    }
    // The umask must not affect what the cluster's components can read.
    fs::set_permissions(path, Permissions::from_mode(mode)).map_err(failed("create", path))?;
    sync_dir(parent(path))
}

/// Replaces `path` atomically and durably.
pub fn write(path: &Path, contents: impl AsRef<[u8]>, mode: u32) -> Result<(), FileError> {
    let mut draft = Draft::new(path)?;
    draft.append(contents.as_ref())?;
    draft.commit(mode)
}

/// The next content of a file. Unless it is committed, it leaves nothing behind.
pub struct Draft {
    file: File,
    path: PathBuf,
}

impl Draft {
    /// Missing directories are made with mode 0755.
    pub fn new(path: &Path) -> Result<Self, FileError> {
        create_dir(parent(path), 0o755)?;
        let draft = draft_of(path);
        let file = optional(fs::remove_file(&draft))
            .and_then(|_| OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft));
        Ok(Self { file: file.map_err(failed("write", path))?, path: path.to_owned() })
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<(), FileError> {
        self.file.write_all(bytes).map_err(failed("write", &self.path))
    }

    pub(crate) fn file(&self) -> &File {
        &self.file
    }

    pub fn commit(self, mode: u32) -> Result<(), FileError> {
        self.file
            .set_permissions(Permissions::from_mode(mode))
            .and_then(|()| self.file.sync_all())
            .and_then(|()| fs::rename(draft_of(&self.path), &self.path))
            .map_err(failed("write", &self.path))?;
        sync_dir(parent(&self.path))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // After a commit there is none; after a failure, that failure is the one worth reporting.
        let _ = fs::remove_file(draft_of(&self.path));
    }
}

/// Where the next content of `path` is written. The leading dot hides it from the kubelet,
/// and the fixed name lets the next run reclaim what a killed one left.
pub fn draft_of(path: &Path) -> PathBuf {
    let mut name = OsString::from(".");
    name.push(path.file_name().unwrap_or_default());
    name.push(".kubetide-draft");
    path.with_file_name(name)
}

pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub(crate) fn sync_dir(dir: &Path) -> Result<(), FileError> {
    File::open(dir).and_then(|dir| dir.sync_all()).map_err(failed("sync", dir))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_sets_the_mode_and_reclaims_a_stale_draft() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a/b/key");
        write(&path, "one", 0o644).unwrap();
        fs::write(draft_of(&path), "half").unwrap();
        write(&path, "two", 0o600).unwrap();
        assert_eq!(read(&path).unwrap(), "two");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(list(parent(&path)).unwrap(), Some(vec![path]));
    }

    #[test]
    fn unreadable_is_not_absent() {
        let dir = tempfile::tempdir().unwrap();
        assert_eq!(read_optional(&dir.path().join("none")).unwrap(), None);
        let error = read_optional(dir.path()).unwrap_err().to_string();
        assert!(error.starts_with(&format!("cannot read {}", dir.path().display())), "{error}");
    }
}
