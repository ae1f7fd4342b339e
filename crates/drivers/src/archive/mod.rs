//! Backups on disk: a tar file of plain entries, of which the first two are the index and its
//! checksum. Nothing is ever unpacked by the name that it has in the archive.

mod read;
mod tar_reader;
#[cfg(test)]
mod tests;
mod write;

pub use read::{extract, inspect, read, read_index, read_text};
pub use write::{Item, Scratch, classify, free_bytes};

const INDEX: &str = "index.json";
const INDEX_CHECKSUM: &str = "index.sha256";
const BLOCK: usize = 512;
/// Two blocks of zeros end a tar file.
const END: [u8; 2 * BLOCK] = [0; 2 * BLOCK];

/// As `sha256sum --check` reads it.
fn checksum_line(index: &[u8]) -> String {
    format!("{}  {INDEX}\n", crate::crypto::sha256(index))
}

/// The zeros that fill an entry's last block.
fn padding(size: u64) -> usize {
    (size.wrapping_neg() % BLOCK as u64) as usize
}
