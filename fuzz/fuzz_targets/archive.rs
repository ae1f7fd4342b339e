//! An archive that passes gives up each of its files, and no index has a path that escapes.
//!
//! Chance makes no valid checksum, so put `crates/drivers/tests/stored/backup-1.tar` and its
//! `index.json` into `fuzz/corpus/archive` first.
#![no_main]

use std::path::Component;

use kubetide_core::backup::Index;
use kubetide_drivers::archive;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(index) = Index::decode(bytes) {
        for (path, _) in index.files() {
            assert!(path.is_absolute() && path.components().all(|it| it != Component::ParentDir));
        }
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), bytes).unwrap();
    if let Ok(index) = archive::inspect(file.path()) {
        for (_, entry) in index.files() {
            assert_eq!(archive::read(file.path(), entry).unwrap().len() as u64, entry.size);
        }
    }
});
