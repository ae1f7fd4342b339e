//! Backups on disk: a tar file, perhaps compressed, whose first two entries are the index and its
//! checksum. Nothing is ever unpacked by the name that it has in the archive.

pub mod encryption;
mod read;
pub mod store;
mod tar_reader;
#[cfg(test)]
mod tests;
mod write;

pub use read::{extract, inspect, read, read_index, read_text};
pub use write::{Item, Scratch, classify, free_bytes};

const INDEX: &str = "index.json";
const INDEX_CHECKSUM: &str = "index.sha256";
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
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
