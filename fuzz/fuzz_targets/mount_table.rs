//! Whatever mounts are read, written as the kernel would write them, read back the same.
#![no_main]

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use kubetide_core::facts::mount_table::{Mount, parse};

fn escaped(path: &Path) -> Vec<u8> {
    let escape = |byte: &u8| match byte {
        b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
        _ => vec![*byte],
    };
    path.as_os_str().as_bytes().iter().flat_map(escape).collect()
}

fn line(mount: &Mount) -> Vec<u8> {
    let tag = mount.peer_group.map(|group| format!("shared:{group} ")).unwrap_or_default();
    let head = format!("{} {} 0:1", mount.id, mount.parent);
    let tail = format!("rw {tag}- {} none rw\n", mount.file_system);
    [head.into(), escaped(&mount.root), escaped(&mount.point), tail.into()].join(&b' ')
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mounts = parse(bytes);
    assert_eq!(parse(&mounts.iter().flat_map(line).collect::<Vec<_>>()), mounts);
});
