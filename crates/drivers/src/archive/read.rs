//! Checking an archive, and taking entries out of it.

use std::collections::BTreeMap;
use std::os::unix::fs::fchown;
use std::path::Path;

use aws_lc_rs::digest::{Context, SHA256, SHA256_OUTPUT_LEN};
use kubetide_core::backup::{Entry, Index, MAX_FILE_BYTES, MAX_INDEX_BYTES, Role};
use kubetide_core::{Problem, problem};

use super::tar_reader::{TarReader, corrupt};
use super::{INDEX, INDEX_CHECKSUM, checksum_line};
use crate::accounts;
use crate::files::Draft;
use crate::files::failed;

/// Reads the whole archive, and returns its index if every entry matches it. Changes nothing.
pub fn inspect(archive: &Path) -> Result<Index, Problem> {
    with_reader(archive, |tar_reader| {
        let index = leading_index(tar_reader)?;
        let mut due: BTreeMap<_, _> = index.entries.iter().map(|it| (&it.name, it)).collect();
        while let Some((name, size)) = tar_reader.next_entry()? {
            let Some(entry) = due.remove(&name) else {
                let is_listed = index.entries.iter().any(|entry| entry.name == name);
                let fault = if is_listed { "appears twice" } else { "is not in its index" };
                return Err(problem!(InvalidArchive, "the entry {name} {fault}"));
            };
            stream_entry(tar_reader, entry, size, |_| Ok(()))?;
        }
        match due.keys().next() {
            Some(name) => Err(problem!(InvalidArchive, "it is incomplete: {name} is missing")),
            None => Ok(index.clone()),
        }
    })
}

/// Verifies and returns the index only. The entries are not checked.
pub fn read_index(archive: &Path) -> Result<Index, Problem> {
    with_reader(archive, leading_index)
}

/// Any entry but the snapshot. Its hash is checked again.
pub fn read(archive: &Path, entry: &Entry) -> Result<Vec<u8>, Problem> {
    with_reader(archive, |tar_reader| {
        if entry.size > MAX_FILE_BYTES {
            return Err(problem!(InvalidArchive, "{} is too large to hold in memory", entry.name));
        }
        let (size, mut bytes) = (find(tar_reader, entry)?, Vec::new());
        stream_entry(tar_reader, entry, size, |part| {
            bytes.extend_from_slice(part);
            Ok(())
        })?;
        Ok(bytes)
    })
}

pub fn read_text(archive: &Path, entry: &Entry) -> Result<String, Problem> {
    String::from_utf8(read(archive, entry)?)
        .map_err(|_| problem!(InvalidArchive, "{} is not text", entry.name).of(archive.display()))
}

/// Replaces `to` atomically and durably, with the entry's mode and owner, once its hash is checked again.
/// Missing directories are made with mode 0755.
pub fn extract(archive: &Path, entry: &Entry, to: &Path) -> Result<(), Problem> {
    with_reader(archive, |tar_reader| {
        let size = find(tar_reader, entry)?;
        let mut draft = Draft::new(to)?;
        stream_entry(tar_reader, entry, size, |part| Ok(draft.append(part)?))?;
        if let Some(owner) = &entry.owner {
            let (user, group) = owner.ids(&accounts::observe()?);
            fchown(draft.file(), Some(user), Some(group))
                .map_err(failed("keep the owner of", to))?;
        }
        Ok(draft.commit(entry.mode)?)
    })
}

fn with_reader<T>(
    archive: &Path,
    work: impl FnOnce(&mut TarReader) -> Result<T, Problem>,
) -> Result<T, Problem> {
    let result = TarReader::open(archive).and_then(|mut tar_reader| work(&mut tar_reader));
    result.map_err(|problem| problem.of(archive.display()))
}

fn leading_index(tar_reader: &mut TarReader) -> Result<Index, Problem> {
    let mut whole = |wanted: &str| match tar_reader.next_entry()? {
        Some((name, size)) if name == wanted && size <= MAX_INDEX_BYTES => {
            let mut bytes = vec![0; size as usize];
            tar_reader.fill(&mut bytes)?;
            tar_reader.end_entry(size).map(|()| bytes)
        }
        Some((name, size)) if name == wanted => {
            Err(problem!(InvalidArchive, "{name} is too large: {size} bytes"))
        }
        _ => Err(problem!(
            InvalidArchive,
            "it is not a kubetide backup: {wanted} is not at its start"
        )),
    };
    let (index, checksum) = (whole(INDEX)?, whole(INDEX_CHECKSUM)?);
    if checksum != checksum_line(&index).as_bytes() {
        return Err(corrupt("its index does not match its SHA-256"));
    }
    Index::decode(&index)
}

/// Seeks to the entry's first byte, and returns the size in its header.
fn find(tar_reader: &mut TarReader, entry: &Entry) -> Result<u64, Problem> {
    while let Some((name, size)) = tar_reader.next_entry()? {
        if name == entry.name {
            return Ok(size);
        }
        tar_reader.skip(size)?;
    }
    Err(problem!(InvalidArchive, "it has no entry {}", entry.name))
}

/// Streams the entry to `sink`, and then checks it against the index.
fn stream_entry(
    tar_reader: &mut TarReader,
    entry: &Entry,
    size: u64,
    mut sink: impl FnMut(&[u8]) -> Result<(), Problem>,
) -> Result<(), Problem> {
    let name = &entry.name;
    if size != entry.size {
        return Err(corrupt(format!("{name} has {size} bytes, and not {}", entry.size)));
    }
    // etcd appends the hash of the preceding bytes to a snapshot.
    let mut tail = vec![0; size.min(SHA256_OUTPUT_LEN as u64) as usize];
    let mut hash = Context::new(&SHA256);
    tar_reader.stream(size - tail.len() as u64, |part| {
        hash.update(part);
        sink(part)
    })?;
    tar_reader.fill(&mut tail)?;
    let has_etcd_hash = hash.clone().finish().as_ref() == tail;
    hash.update(&tail);
    if hex::encode(hash.finish()) != entry.sha256 {
        return Err(corrupt(format!("{name} does not match its SHA-256")));
    }
    if entry.role == Role::Snapshot && !has_etcd_hash {
        return Err(corrupt(format!("{name} does not match the checksum that etcd gave it")));
    }
    tar_reader.end_entry(size)?;
    sink(&tail)
}
