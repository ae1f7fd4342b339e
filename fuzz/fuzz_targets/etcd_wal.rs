//! Whoever the start of a write-ahead log names, the whole log names too: only its start is read.
#![no_main]

use kubetide_core::etcd::storage::identity;

libfuzzer_sys::fuzz_target!(|wal: &[u8]| {
    let whole = identity(wal);
    for found in (0..wal.len()).filter_map(|length| identity(&wal[..length])) {
        assert_eq!(whole, Some(found));
    }
});
