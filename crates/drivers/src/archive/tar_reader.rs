//! Reading tar's blocks. The `tar` crate's own reader forgives a missing end, follows extension
//! headers and skips padding, and in a backup each of those is damage.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

use kubetide_core::backup::is_clean_relative;
use kubetide_core::{Problem, problem};
use tar::{EntryType, Header};

use super::ZSTD_MAGIC;
use super::{BLOCK, INDEX, padding};

const PART: usize = 256 << 10;

pub(super) struct TarReader {
    input: Box<dyn BufRead>,
    position: u64,
}

impl TarReader {
    pub fn open(path: &Path) -> Result<Self, Problem> {
        // Checked before opening, which would block for ever on a pipe.
        if !path.metadata().map_err(unreadable)?.is_file() {
            return Err(problem!(
                InvalidArchive,
                "it is not a kubetide backup: it is not a regular file"
            ));
        }
        let mut input: Box<dyn BufRead> =
            Box::new(BufReader::new(File::open(path).map_err(unreadable)?));
        if input.fill_buf().map_err(unreadable)?.starts_with(&ZSTD_MAGIC) {
            input =
                Box::new(BufReader::new(zstd::Decoder::with_buffer(input).map_err(unreadable)?));
        }
        // Otherwise any short file would pass for a truncated backup.
        let start = input.fill_buf().map_err(unreadable)?;
        if !start.iter().zip(INDEX.as_bytes()).all(|(found, expected)| found == expected) {
            return Err(problem!(
                InvalidArchive,
                "it is not a kubetide backup, or its start is corrupt"
            )
            .next("if it is packed with another tool than zstd or age, unpack it first"));
        }
        Ok(Self { input, position: 0 })
    }

    /// The next entry's name and size, or nothing once the archive has properly ended.
    pub fn next_entry(&mut self) -> Result<Option<(String, u64)>, Problem> {
        let (at, mut block) = (self.position, [0; BLOCK]);
        self.fill(&mut block)?;
        if is_blank(&block) {
            self.expect_blank(BLOCK as u64)?;
            while let rest @ 1.. = self.input.fill_buf().map_err(unreadable)?.len() {
                self.expect_blank(rest as u64)?;
            }
            return Ok(None);
        }
        let header = Header::from_byte_slice(&block);
        let mut expected = header.clone();
        expected.set_cksum();
        let is_intact = header.cksum().ok() == expected.cksum().ok();
        let Some(size) = header.entry_size().ok().filter(|_| is_intact) else {
            return Err(corrupt(format!("the header at byte {at} is damaged")));
        };
        let name = String::from_utf8_lossy(&header.path_bytes()).into_owned();
        let kind = match header.entry_type() {
            EntryType::Regular if is_clean_relative(&name) => return Ok(Some((name, size))),
            EntryType::Regular => "leads out of the archive",
            EntryType::Symlink => "is a symbolic link",
            EntryType::Link => "is a hard link",
            EntryType::Char | EntryType::Block => "is a device",
            _ => "is not a regular file",
        };
        Err(problem!(InvalidArchive, "the entry {name:?} {kind}"))
    }

    pub fn fill(&mut self, bytes: &mut [u8]) -> Result<(), Problem> {
        self.position += bytes.len() as u64;
        self.input.read_exact(bytes).map_err(unreadable)
    }

    pub fn stream(
        &mut self,
        mut size: u64,
        mut sink: impl FnMut(&[u8]) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let mut buffer = vec![0; size.min(PART as u64) as usize];
        while size > 0 {
            let part = &mut buffer[..size.min(PART as u64) as usize];
            self.fill(part)?;
            sink(part)?;
            size -= part.len() as u64;
        }
        Ok(())
    }

    /// Consumes the padding after an entry's last byte.
    pub fn end_entry(&mut self, size: u64) -> Result<(), Problem> {
        self.expect_blank(padding(size) as u64)
    }

    /// Passes over a whole entry without checking it.
    pub fn skip(&mut self, size: u64) -> Result<(), Problem> {
        self.stream(size, |_| Ok(()))?;
        self.end_entry(size)
    }

    fn expect_blank(&mut self, size: u64) -> Result<(), Problem> {
        let at = self.position;
        self.stream(size, |part| {
            let stray = || corrupt(format!("it has stray data after byte {at}"));
            is_blank(part).then_some(()).ok_or_else(stray)
        })
    }
}

const ANOTHER_COPY: &str = "copy it again from where it is kept, or use another backup";

pub(super) fn corrupt(cause: impl Display) -> Problem {
    problem!(InvalidArchive, "it is corrupt: {cause}").next(ANOTHER_COPY)
}

/// An error that is not the system's comes from zstd or age.
pub(super) fn unreadable(error: io::Error) -> Problem {
    match error.raw_os_error() {
        Some(_) => {
            Problem::new(crate::problem::io_code(&error), format!("it cannot be read: {error}"))
        }
        None if error.kind() == ErrorKind::UnexpectedEof => truncated(),
        None => corrupt(error),
    }
}

pub(super) fn truncated() -> Problem {
    problem!(InvalidArchive, "it is truncated").next(ANOTHER_COPY)
}

fn is_blank(bytes: &[u8]) -> bool {
    bytes.iter().all(|byte| *byte == 0)
}
