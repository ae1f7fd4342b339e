//! The kernel's list of mounts, as `/proc/PID/mountinfo` gives it.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub id: u64,
    pub parent: u64,
    pub point: PathBuf,
    /// The directory of its file system that it shows.
    pub root: PathBuf,
    /// Mounts and unmounts propagate within a peer group.
    pub peer_group: Option<u64>,
    pub file_system: String,
}

impl Mount {
    /// Whether looking up a name in it means asking a server, which may be gone.
    pub fn is_remote(&self) -> bool {
        const REMOTE: [&str; 8] = ["fuse", "nfs", "cifs", "smb", "ceph", "9p", "lustre", "gluster"];
        REMOTE.iter().any(|kind| self.file_system.starts_with(kind))
    }
}

pub fn parse(mountinfo: &[u8]) -> Vec<Mount> {
    let mount = |line: &[u8]| {
        let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
        let number = |index: usize| str::from_utf8(fields.get(index)?).ok()?.parse().ok();
        let separator = fields.iter().skip(6).position(|field| field == b"-")? + 6;
        Some(Mount {
            id: number(0)?,
            parent: number(1)?,
            root: unescape(fields.get(3)?),
            point: unescape(fields.get(4)?),
            peer_group: fields[6..separator]
                .iter()
                .find_map(|tag| str::from_utf8(tag).ok()?.strip_prefix("shared:")?.parse().ok()),
            file_system: String::from_utf8_lossy(fields.get(separator + 1)?).into_owned(),
        })
    };
    mountinfo.split(|byte| *byte == b'\n').filter_map(mount).collect()
}

/// The kernel writes a space, tab, newline or backslash as three octal digits after a backslash.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let Some((&byte, rest)) = field.split_first() {
        let octal = rest
            .get(..3)
            .and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        let (byte, skipped) = octal.filter(|_| byte == b'\\').map_or((byte, 0), |byte| (byte, 3));
        path.push(byte);
        field = &rest[skipped..];
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_path_that_the_kernel_writes_reads_back() {
        let pieces: [&[u8]; 10] =
            [b" ", b"\t", b"\n", b"\r", b"\\", b"040", b"-", b"/", b"shared:7", b"\xff"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut path = b"/".to_vec();
            path.extend((0..random.usize(..6)).flat_map(|_| pieces[random.usize(..pieces.len())]));
            let escape = |byte: &u8| match byte {
                b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
                _ => vec![*byte],
            };
            let written: Vec<_> = path.iter().flat_map(escape).collect();
            let peer_group = random.bool().then(|| random.u64(..));
            let tag = peer_group.map(|group| format!("shared:{group} master:1 "));
            let tail = format!("rw {}- nfs4 - rw\n", tag.unwrap_or_default());
            let line = [b"2 1 0:1", &written[..], &written, tail.as_bytes()].join(&b' ');
            let point = PathBuf::from(OsString::from_vec(path));
            let (root, file_system) = (point.clone(), "nfs4".into());
            assert_eq!(
                parse(&line),
                [Mount { id: 2, parent: 1, point, root, peer_group, file_system }]
            );
            assert!(parse(&line[..random.usize(..line.len())]).len() <= 1);
        }
    }
}
