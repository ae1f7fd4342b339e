//! Writing and reading a bundle, a part at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Take, Write};
use std::path::{Path, PathBuf};

use kubetide_core::bundle::{Content, INDEX, Index, Located, Part};
use kubetide_core::kube::KubernetesVersion;
use kubetide_core::kube::programs::Architecture;
use kubetide_core::state::{self, prepared::Stamp};
use kubetide_core::{Problem, problem};

use crate::crypto::{self, Measured};
use crate::files::{BUFFER, Draft, FileError, failed};

const INDEX_LIMIT: u64 = 4 << 20;
const MAKE_AGAIN: &str = "copy it again, or make another with kubetide bundle create";

/// Unless it is finished, it leaves nothing behind.
pub struct Writer {
    archive: tar::Builder<BufWriter<File>>,
    draft: Draft,
    path: PathBuf,
    parts: Vec<Part>,
}

pub(crate) fn header(size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header
}

impl Writer {
    pub fn new(path: &Path) -> Result<Self, FileError> {
        let draft = Draft::new(path)?;
        let file = draft.file().try_clone().map_err(failed("write", path))?;
        Ok(Self {
            archive: tar::Builder::new(BufWriter::with_capacity(BUFFER, file)),
            draft,
            path: path.into(),
            parts: Vec::new(),
        })
    }

    pub fn add(
        &mut self,
        content: Content,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(), FileError> {
        let write = || {
            let mut header = header(0);
            let mut entry = self.archive.append_writer(&mut header, content.entry_name())?;
            let mut measured = Measured::new(&mut entry);
            fill(&mut measured)?;
            let stamp = measured.finish();
            entry.finish().map(|()| stamp)
        };
        let Stamp { size, sha256 } = write().map_err(failed("write", &self.path))?;
        self.parts.push(Part { content, size, sha256 });
        Ok(())
    }

    /// Only its owner may read it, since a chart's objects may be Secrets.
    pub fn finish(
        self,
        kubernetes_version: KubernetesVersion,
        architecture: Architecture,
    ) -> Result<Index, Problem> {
        let Self { mut archive, draft, path, parts } = self;
        let index = Index { kubernetes_version, architecture, parts };
        let text = state::encode(&index)?;
        let written = archive.append_data(&mut header(text.len() as u64), INDEX, text.as_bytes());
        written.and_then(|()| archive.into_inner()?.flush()).map_err(failed("write", &path))?;
        draft.commit(0o600)?;
        Ok(index)
    }
}

/// Reads its headers and its index alone.
pub fn open(path: &Path) -> Result<(Index, Vec<Located>), Problem> {
    let invalid = |why: &str| problem!(InvalidArchive, "{} {why}", path.display()).next(MAKE_AGAIN);
    let mut archive = tar::Archive::new(File::open(path).map_err(failed("read", path))?);
    let (mut places, mut text) = (BTreeMap::new(), String::new());
    let mut scan = || {
        for entry in archive.entries_with_seek()?.raw(true) {
            let entry = entry?;
            let name = entry.path()?.to_string_lossy().into_owned();
            places.insert(name.clone(), (entry.raw_file_position(), entry.size()));
            if name == INDEX {
                let size = entry.size();
                return entry
                    .take(INDEX_LIMIT)
                    .read_to_string(&mut text)
                    .map(|read| read as u64 == size);
            }
        }
        Ok(false)
    };
    if !scan().unwrap_or(false) {
        return Err(invalid(if has_begun(path) {
            "is cut short: the index at its end is missing"
        } else {
            "is not a bundle"
        }));
    }
    let index: Index = state::decode(&path.display().to_string(), &text).map_err(|problem| {
        match problem.code {
            kubetide_core::Code::StateDamaged => invalid("has a damaged index"),
            _ => problem,
        }
    })?;
    let locate = |part: &Part| match places.get(&part.content.entry_name()) {
        Some(&(offset, size)) if size == part.size => {
            Ok(Located { part: part.clone(), path: path.into(), offset })
        }
        _ => Err(invalid(&format!("lacks {}", part.content))),
    };
    let parts = index.parts.iter().map(locate).collect::<Result<_, _>>()?;
    Ok((index, parts))
}

/// Whether the file starts as a bundle does, whole or not. A tar archive starts with a name.
pub fn has_begun(path: &Path) -> bool {
    const FIRST: &[u8] = b"programs/";
    File::open(path).is_ok_and(|file| {
        crate::files::part(&file, 0, FIRST.len()).is_some_and(|start| start == FIRST)
    })
}

pub fn read(Located { part, path, offset }: &Located) -> Result<Take<File>, FileError> {
    let mut file = File::open(path).map_err(failed("read", path))?;
    file.seek(SeekFrom::Start(*offset)).map_err(failed("read", path))?;
    Ok(file.take(part.size))
}

pub fn stream(located: &Located) -> Result<tokio::io::Take<tokio::fs::File>, FileError> {
    Ok(tokio::io::AsyncReadExt::take(read(located)?.into_inner().into(), located.part.size))
}

pub fn check(located: &Located) -> Result<(), Problem> {
    let Located { part, path, .. } = located;
    if crypto::copy_measured(read(located)?, io::sink()).map_err(failed("read", path))?.sha256
        == part.sha256
    {
        return Ok(());
    }
    Err(problem!(
        ChecksumMismatch,
        "{} is damaged: {} does not have its checksum",
        path.display(),
        part.content
    )
    .next(MAKE_AGAIN))
}
