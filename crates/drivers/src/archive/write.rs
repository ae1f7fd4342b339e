//! Building an archive in a private directory, and moving it into place.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use kubetide_core::backup::FileOwner;
use kubetide_core::backup::{Entry, Found, Index, MAX_FILE_BYTES, Role, mode_behind};
use kubetide_core::etcd::storage;
use kubetide_core::{Problem, Secret, problem};
use tar::{EntryType, Header};

use super::{END, INDEX, INDEX_CHECKSUM, checksum_line, padding};
use crate::accounts;
use crate::files::{self, BUFFER, FileError, failed, optional};
use crate::{crypto, delete};

pub(super) const PRIVATE: u32 = 0o600;

/// A small entry, read once so that its hash and its bytes agree whatever happens to the file.
pub struct Item {
    pub(super) entry: Entry,
    pub(super) bytes: Vec<u8>,
}

impl Item {
    pub fn document(role: Role, text: String) -> Self {
        Self::new(role, None, PRIVATE, text.into_bytes())
    }

    /// Follows symlinks.
    pub fn file(role: Role, path: &Path) -> Result<Self, FileError> {
        let accounts = accounts::observe()?;
        let read = || {
            let (file, mut bytes) = (File::open(path)?, Vec::new());
            let found = file.metadata()?;
            let mut mode = found.permissions().mode() & 0o777;
            if role == Role::Named {
                let real = fs::canonicalize(path)?;
                let directories = real.ancestors().skip(1).map(fs::metadata);
                let directories = directories.collect::<io::Result<Vec<_>>>()?;
                mode = mode_behind(mode, directories.iter().map(|it| it.permissions().mode()));
            }
            // One byte more than an index allows, so that no file is silently truncated.
            file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
            let mut item = Self::new(role, Some(path.to_owned()), mode, bytes);
            item.entry.owner = FileOwner::of(found.uid(), found.gid(), &accounts);
            Ok::<_, io::Error>(item)
        };
        read().map_err(failed("read", path))
    }

    pub(super) fn new(role: Role, path: Option<PathBuf>, mode: u32, bytes: Vec<u8>) -> Self {
        let entry = Entry::new(role, path, bytes.len() as u64, mode, crypto::sha256(&bytes));
        Self { entry, bytes }
    }
}

/// Whether there is a file that an archive could hold.
pub fn classify(path: &Path) -> Result<Found, FileError> {
    let metadata = match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => None,
        other => optional(other).map_err(failed("stat", path))?,
    };
    Ok(match metadata {
        None => Found::Nothing,
        Some(metadata) if !metadata.is_file() => Found::Other,
        Some(metadata) if metadata.len() > MAX_FILE_BYTES => Found::TooLarge,
        Some(_) => {
            let bytes = Item::file(Role::Named, path)?.bytes;
            Found::File(Secret::new(String::from_utf8(bytes).unwrap_or_default()))
        }
    })
}

/// The free space on the file system that has, or would have, this path.
pub fn free_bytes(path: &Path) -> Option<u64> {
    let disk = path.ancestors().find_map(|place| rustix::fs::statvfs(place).ok())?;
    // Some network file systems report no size at all.
    (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// A private directory to work on an archive in. It is deleted on drop.
pub struct Scratch {
    dir: PathBuf,
}

impl Scratch {
    /// Reclaims what a killed run left at `dir`.
    pub fn new(dir: PathBuf) -> Result<Self, FileError> {
        files::create_dir(files::parent(&dir), 0o700)?;
        delete::remove(&dir)?;
        DirBuilder::new().mode(0o700).create(&dir).map_err(failed("create", &dir))?;
        Ok(Self { dir })
    }

    /// Where etcd's snapshot is to be saved.
    pub fn snapshot(&self) -> PathBuf {
        self.dir.join("snapshot.db")
    }

    /// The saved snapshot's etcd revision.
    pub fn revision(&self) -> Result<u64, Problem> {
        let path = self.snapshot();
        let file = File::open(&path).map_err(failed("read", &path))?;
        storage::revision(|offset, length| files::part(&file, offset, length)).ok_or_else(|| {
            problem!(
                Unsupported,
                "etcd's snapshot is not in a database format that this kubetide can read"
            )
        })
    }

    /// Writes the archive durably, with `items` and any snapshot as the index's entries. The snapshot
    /// is then deleted, to make room.
    pub fn pack(&self, mut index: Index, items: &[Item], compresses: bool) -> Result<(), Problem> {
        let (archive, snapshot) = (self.archive(), self.snapshot());
        index.entries = items.iter().map(|item| item.entry.clone()).collect();
        if index.snapshot.is_some() {
            let measured = crypto::measure(&snapshot)?;
            index.entries.push(Entry::new(
                Role::Snapshot,
                None,
                measured.size,
                PRIVATE,
                measured.sha256.to_string(),
            ));
        }
        let text = index.encode()?;
        let write_tar = |out: &mut dyn Write| {
            let mut out = BufWriter::with_capacity(BUFFER, out);
            let time = index.created.as_second().try_into().unwrap_or(0);
            let checksum = checksum_line(text.as_bytes());
            for (name, text) in [(INDEX, &text), (INDEX_CHECKSUM, &checksum)] {
                let header = header(name, text.len() as u64, PRIVATE, time)?;
                append(&mut out, &header, text.as_bytes())?;
            }
            for (place, entry) in index.entries.iter().enumerate() {
                let mut header = header(&entry.name, entry.size, entry.mode, time)?;
                entry.owner.iter().for_each(|owner| set_owner(&mut header, owner));
                match items.get(place) {
                    Some(item) => append(&mut out, &header, &item.bytes[..])?,
                    None => append(&mut out, &header, File::open(&snapshot)?)?,
                }
            }
            out.write_all(&END)?;
            out.flush()
        };
        let write = || {
            let mut file = create_private(&archive)?;
            if compresses {
                let mut encoder = zstd::Encoder::new(&file, zstd::DEFAULT_COMPRESSION_LEVEL)?;
                write_tar(&mut encoder)?;
                encoder.finish()?;
            } else {
                write_tar(&mut file)?;
            }
            file.sync_all()
        };
        write().map_err(failed("write", &archive))?;
        Ok(delete::remove(&snapshot)?)
    }

    /// Where an encrypted copy of the archive goes.
    pub fn encrypted(&self) -> PathBuf {
        self.dir.join("archive.age")
    }

    /// Where [`Self::pack`] writes.
    pub fn archive(&self) -> PathBuf {
        self.dir.join("archive")
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // The next backup reclaims it, and says so if it cannot.
        let _ = delete::remove(&self.dir);
    }
}

pub(super) fn header(name: &str, size: u64, mode: u32, time: u64) -> io::Result<Header> {
    let mut header = Header::new_ustar();
    header.set_path(name)?;
    header.set_entry_type(EntryType::Regular);
    header.set_size(size);
    header.set_mode(mode);
    header.set_mtime(time);
    header.set_uid(0);
    header.set_gid(0);
    header.set_cksum();
    Ok(header)
}

/// A name that is too long for the header is still in the index.
fn set_owner(header: &mut Header, FileOwner { uid, gid, user, group }: &FileOwner) {
    header.set_uid((*uid).into());
    header.set_gid((*gid).into());
    let _ = header.set_username(user.as_deref().unwrap_or_default());
    let _ = header.set_groupname(group.as_deref().unwrap_or_default());
    header.set_cksum();
}

pub(super) fn create_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(PRIVATE).open(path)
}

pub(super) fn append(out: &mut impl Write, header: &Header, mut data: impl Read) -> io::Result<()> {
    out.write_all(header.as_bytes())?;
    let size = io::copy(&mut data, out)?;
    out.write_all(&END[..padding(size)])
}
