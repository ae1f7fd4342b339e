//! Deleting and moving trees without ever crossing a mount or following a symlink.
//!
//! Two guards do it, and neither needs `openat2`, so every kernel takes the same path. `rmdir`
//! is tried before a directory is entered: on a mount point it fails with `EBUSY` without touching
//! the mounted file system, which may be hung. And once a directory is open, its mount ID is compared
//! with the top's, which catches a mount made in between. Device numbers would not do: a bind
//! mount of the same file system has the same one.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, Mode, OFlags, fstat, open, openat, unlinkat};
use rustix::io::Errno;

use crate::files::{self, FileError, failed, optional, parent, sync_dir};

const DIR: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// Deletes a file, symlink or tree. Symlinks in its parent path are followed, and a missing path is
/// no error. It deletes all that it can, and reports the first failure.
pub fn remove(path: &Path) -> Result<(), FileError> {
    let name = path.file_name().ok_or_else(|| failed("delete", path)(Errno::INVAL))?;
    let top = match open(parent(path), DIR, Mode::empty()) {
        Err(Errno::NOENT) => return Ok(()),
        result => result.map_err(failed("open", parent(path)))?,
    };
    Walk::new(top, parent(path), name)?.run()?;
    sync_dir(parent(path))
}

/// Deletes a directory if it is empty and not a mount point, and says whether it is gone.
pub fn remove_if_empty(dir: &Path) -> Result<bool, FileError> {
    match rustix::fs::rmdir(dir) {
        Ok(()) | Err(Errno::NOENT) => Ok(true),
        Err(Errno::NOTEMPTY | Errno::EXIST | Errno::BUSY | Errno::NOTDIR) => Ok(false),
        Err(errno) => Err(failed("delete", dir)(errno)),
    }
}

/// Moves a file or tree to a place that nothing else writes to, across file systems if need be.
/// `to` appears only once it is complete, so if it exists, a killed run had only `from` left to delete.
pub fn move_aside(from: &Path, to: &Path) -> Result<(), FileError> {
    if !files::exists(from)? {
        return Ok(());
    }
    files::create_dir(parent(to), 0o700)?;
    if !files::exists(to)? {
        match fs::rename(from, to) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
                let draft = files::draft_of(to);
                remove(&draft)?;
                copy_tree(from, &draft)?;
                fs::rename(&draft, to).map_err(failed("move", &draft))?;
            }
            result => result.map_err(failed("move", from))?,
        }
        sync_dir(parent(to))?;
    }
    remove(from)
}

/// Copies a file or tree to a name that is free.
pub fn copy_tree(from: &Path, to: &Path) -> Result<(), FileError> {
    let top = File::open(parent(from)).map_err(failed("open", parent(from)))?;
    let mount = mount_id(&top).map_err(failed("stat", from))?;
    // Half a copy may be what fills the disk, and the next run starts afresh anyway.
    copy(from, to, mount).inspect_err(|_| drop(remove(to)))
}

fn copy(from: &Path, to: &Path, mount: u64) -> Result<(), FileError> {
    let handle = open(from, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
        .map_err(failed("open", from))?;
    if mount_id(&handle).map_err(failed("stat", from))? != mount {
        return Err(failed("move", from)(is_mounted()));
    }
    let metadata = fs::symlink_metadata(from).map_err(failed("stat", from))?;
    if metadata.is_symlink() {
        let target = fs::read_link(from).map_err(failed("read", from))?;
        return std::os::unix::fs::symlink(target, to).map_err(failed("create", to));
    }
    if metadata.is_dir() {
        files::create_dir(to, 0o700)?;
        for child in files::list(from)?.unwrap_or_default() {
            copy(&child, &to.join(child.file_name().unwrap_or_default()), mount)?;
        }
    } else {
        fs::copy(from, to).map_err(failed("copy", from))?;
    }
    File::open(to).and_then(|file| file.sync_all()).map_err(failed("sync", to))
}

/// A depth-first walk that holds one descriptor and no call stack, since a pod decides how deep
/// its own directories go.
struct Walk {
    dir: OwnedFd,
    path: PathBuf,
    mount: u64,
    remaining: Vec<OsString>,
    above: Vec<Level>,
    first_failure: Option<FileError>,
}

/// A directory that the walk will come back to.
struct Level {
    inode: u64,
    entered: OsString,
    remaining: Vec<OsString>,
}

impl Walk {
    fn new(dir: OwnedFd, path: &Path, name: &OsStr) -> Result<Self, FileError> {
        Ok(Self {
            mount: mount_id(&dir).map_err(failed("stat", path))?,
            dir,
            path: path.to_owned(),
            remaining: vec![name.to_owned()],
            above: Vec::new(),
            first_failure: None,
        })
    }

    fn run(mut self) -> Result<(), FileError> {
        loop {
            if let Some(name) = self.remaining.pop() {
                let result = self.delete_or_enter(&name);
                self.note(&name, result);
            } else if let Some(level) = self.above.pop() {
                self.climb(&level).map_err(failed("leave", &self.path))?;
                let result = unlinkat(&self.dir, &level.entered, AtFlags::REMOVEDIR);
                self.note(&level.entered, result.map_err(io::Error::from));
                self.remaining = level.remaining;
            } else {
                return self.first_failure.map_or(Ok(()), Err);
            }
        }
    }

    fn delete_or_enter(&mut self, name: &OsStr) -> io::Result<()> {
        let result = match unlinkat(&self.dir, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => unlinkat(&self.dir, name, AtFlags::REMOVEDIR),
            other => other,
        };
        match result {
            Err(Errno::NOTEMPTY | Errno::EXIST) => self.enter(name),
            Err(Errno::BUSY) => Err(is_mounted()),
            other => Ok(other?),
        }
    }

    fn enter(&mut self, name: &OsStr) -> io::Result<()> {
        let child = openat(&self.dir, name, DIR | OFlags::NOFOLLOW, Mode::empty())?;
        if mount_id(&child)? != self.mount {
            return Err(is_mounted());
        }
        let mut names = Vec::new();
        for entry in Dir::read_from(&child)? {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            if name != b"." && name != b".." {
                names.push(OsStr::from_bytes(name).to_owned());
            }
        }
        self.above.push(Level {
            inode: fstat(&self.dir)?.st_ino,
            entered: name.to_owned(),
            remaining: std::mem::replace(&mut self.remaining, names),
        });
        self.dir = child;
        self.path.push(name);
        Ok(())
    }

    fn climb(&mut self, level: &Level) -> io::Result<()> {
        let up = openat(&self.dir, "..", DIR, Mode::empty())?;
        if mount_id(&up)? != self.mount || fstat(&up)?.st_ino != level.inode {
            return Err(io::Error::other("it was moved while it was being deleted"));
        }
        self.dir = up;
        self.path.pop();
        Ok(())
    }

    fn note(&mut self, name: &OsStr, result: io::Result<()>) {
        if let (Err(cause), None) = (optional(result), &self.first_failure) {
            self.first_failure = Some(failed("delete", &self.path.join(name))(cause));
        }
    }
}

fn is_mounted() -> io::Error {
    io::Error::new(io::ErrorKind::ResourceBusy, "something is mounted there, and was left alone")
}

fn mount_id(file: &impl AsRawFd) -> io::Result<u64> {
    fs::read_to_string(format!("/proc/thread-self/fdinfo/{}", file.as_raw_fd()))?
        .lines()
        .find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok())
        .ok_or_else(|| io::Error::other("the kernel does not report its mount ID"))
}
