use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use kubetide_core::backup::{Index, Role};
use serde_json::{Value, json};
use tar::{EntryType, Header};
use tempfile::TempDir;

use super::write::{append, header};
use super::*;
use crate::{crypto, files};

/// What the first release wrote. Never edit it: add another.
const FORMAT_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/backup-1.tar");
const KEY_PATH: &str = "/etc/kubernetes/pki/ca.key";
const KEY_NAME: &str = "files/etc/kubernetes/pki/ca.key";
const KEY: &[u8] = b"not really a key";

fn sealed(database: &[u8]) -> Vec<u8> {
    [database, digest(&SHA256, database).as_ref()].concat()
}

fn blank_index() -> Index {
    let member = json!({
        "id": "a1", "name": "cp1", "learner": false,
        "peerUrls": ["https://198.18.0.11:2380"], "clientUrls": ["https://198.18.0.11:2379"],
    });
    let index = json!({
        "created": "2026-01-02T03:04:05.678Z",
        "kubetideVersion": "0.1.0",
        "node": "cp1",
        "api": "198.18.0.11:6443",
        "kubernetesVersion": "v1.34.3",
        "ca": format!("sha256:{}", "0".repeat(64)),
        "pkiDir": "/etc/kubernetes/pki",
        "etcd": {"stacked": {"image": "registry.k8s.io/etcd:3.5.16-0", "dataDir": "/var/lib/etcd"}},
        "snapshot": {"cluster": "c1", "revision": 700, "members": [member], "hadQuorum": true},
        "configOrigin": "api",
        "omitted": ["/etc/audit.yaml does not exist"],
        "entries": [],
    });
    serde_json::from_value(index).unwrap()
}

fn long_path() -> PathBuf {
    format!("/etc/{}/policy.yaml", "long".repeat(40)).into()
}

fn pack(dir: &Path, snapshot: &[u8]) -> Result<PathBuf, kubetide_core::Problem> {
    let file = |role, path: &str| Item::new(role, Some(path.into()), 0o600, Vec::new());
    let items = [
        Item::document(Role::ClusterConfiguration, "kind: ClusterConfiguration\n".into()),
        Item::new(Role::Pki, Some(KEY_PATH.into()), 0o640, KEY.into()),
        Item::new(Role::Named, Some(long_path()), 0o644, vec![b'#'; BLOCK]),
        Item::document(Role::KubeletConfiguration, String::new()),
        Item::document(Role::Settings, String::new()),
        file(Role::Kubeconfig, "/etc/kubernetes/admin.conf"),
        file(Role::Manifest, "/etc/kubernetes/manifests/etcd.yaml"),
        file(Role::KubeletFile, "/var/lib/kubelet/config.yaml"),
        file(Role::KubeletCredential, "/var/lib/kubelet/pki/kubelet-client-current.pem"),
        file(Role::AgentSettings, "/etc/kubetide/agent.json"),
    ];
    let (scratch, archive) = (Scratch::new(dir.join(".draft"))?, dir.join("backup.tar"));
    fs::write(scratch.snapshot(), snapshot).unwrap();
    scratch.pack(blank_index(), &items, false)?;
    inspect(&scratch.archive())?;
    fs::rename(scratch.archive(), &archive).unwrap();
    Ok(archive)
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o7777
}

/// The stored archive, taken apart.
struct Parts {
    index: Value,
    entries: Vec<(Header, Vec<u8>)>,
}

impl Parts {
    fn new() -> Self {
        let archive = Path::new(FORMAT_1);
        let index = inspect(archive).unwrap();
        let entries = index.entries.iter().map(|it| plain(&it.name, read(archive, it).unwrap()));
        let entries = entries.collect();
        Self { index: serde_json::from_str(&index.encode().unwrap()).unwrap(), entries }
    }

    fn bytes(&self) -> Vec<u8> {
        let (index, mut bytes) = (self.index.to_string().into_bytes(), Vec::new());
        let checksum = checksum_line(&index).into_bytes();
        let head = [plain(INDEX, index), plain(INDEX_CHECKSUM, checksum)];
        for (header, data) in head.iter().chain(&self.entries) {
            append(&mut bytes, header, &data[..]).unwrap();
        }
        [bytes, END.into()].concat()
    }

    fn change_keys_header(&mut self, change: impl FnOnce(&mut Header)) {
        change(&mut self.entries[1].0);
        self.entries[1].0.set_cksum();
    }
}

fn plain(name: &str, data: Vec<u8>) -> (Header, Vec<u8>) {
    (header(name, data.len() as u64, 0o600, 0).unwrap(), data)
}

/// Also checks that inspecting created no file.
fn inspect_bytes(bytes: &[u8]) -> Result<Index, String> {
    let dir = TempDir::new().unwrap();
    let archive = dir.path().join("backup.tar");
    fs::write(&archive, bytes).unwrap();
    let result = inspect(&archive).map_err(|problem| problem.summary);
    assert_eq!(files::list(dir.path()).unwrap(), Some(vec![archive]));
    result
}

#[track_caller]
fn assert_refused(cause: &str, change: impl FnOnce(&mut Parts)) {
    let mut parts = Parts::new();
    assert!(inspect_bytes(&parts.bytes()).is_ok());
    change(&mut parts);
    let refusal = inspect_bytes(&parts.bytes()).unwrap_err();
    assert!(refusal.contains("/backup.tar: ") && refusal.contains(cause), "{refusal}");
}

#[test]
fn the_first_format_opens_whole() {
    let archive = Path::new(FORMAT_1);
    let index = inspect(archive).unwrap();
    assert_eq!(Index { entries: Vec::new(), ..index.clone() }, blank_index());
    assert_eq!((index.entries.len(), index.files().count()), (11, 7));
    assert_eq!(read(archive, index.file(KEY_PATH).unwrap()).unwrap(), KEY);
    assert_eq!(read(archive, index.entry(Role::Snapshot).unwrap()).unwrap(), sealed(b"a database"));
    let config = read_text(archive, index.entry(Role::ClusterConfiguration).unwrap());
    assert_eq!(config.unwrap(), "kind: ClusterConfiguration\n");
}

#[test]
fn what_is_packed_comes_out_again() {
    let dir = TempDir::new().unwrap();
    fs::create_dir_all(dir.path().join(".draft/left-by-a-killed-run")).unwrap();
    let mut database = vec![0; 600_000];
    fastrand::Rng::with_seed(1).fill(&mut database);
    let archive = pack(dir.path(), &sealed(&database)).unwrap();
    assert_eq!(files::list(dir.path()).unwrap(), Some(vec![archive.clone()]));
    assert_eq!(mode(&archive), 0o600);

    let index = inspect(&archive).unwrap();
    for (entry, contents, expected_mode) in [
        (index.entry(Role::Snapshot), sealed(&database), 0o600),
        (index.file(KEY_PATH), KEY.into(), 0o640),
        (index.file(long_path()), vec![b'#'; BLOCK], 0o644),
    ] {
        let to = dir.path().join("out/file");
        extract(&archive, entry.unwrap(), &to).unwrap();
        assert_eq!((fs::read(&to).unwrap(), mode(&to)), (contents, expected_mode));
    }
    let mut by_another_reader = tar::Archive::new(fs::File::open(&archive).unwrap());
    let entries = by_another_reader.entries().unwrap().map(Result::unwrap);
    assert_eq!(entries.count(), index.entries.len() + 2);
}

#[test]
fn a_snapshot_that_fails_etcds_checksum_leaves_no_archive() {
    let dir = TempDir::new().unwrap();
    for snapshot in [&[7; 100][..], &[]] {
        let refusal = pack(dir.path(), snapshot).unwrap_err().summary;
        assert!(refusal.ends_with("does not match the checksum that etcd gave it"), "{refusal}");
        assert_eq!(files::list(dir.path()).unwrap(), Some(Vec::new()));
    }
}

#[test]
fn an_entry_that_changed_since_it_was_inspected_replaces_nothing() {
    let dir = TempDir::new().unwrap();
    let (archive, to) = (dir.path().join("backup.tar"), dir.path().join("ca.key"));
    let mut parts = Parts::new();
    parts.entries[1].1[0] ^= 1;
    fs::write(&archive, parts.bytes()).unwrap();
    fs::write(&to, "before").unwrap();
    let index = read_index(&archive).unwrap();
    let entry = index.file(KEY_PATH).unwrap();
    for refusal in [extract(&archive, entry, &to).unwrap_err(), read(&archive, entry).unwrap_err()]
    {
        assert!(refusal.summary.ends_with("ca.key does not match its SHA-256"), "{refusal}");
    }
    assert_eq!(fs::read_to_string(&to).unwrap(), "before");
    assert_eq!(files::list(dir.path()).unwrap(), Some(vec![archive, to]));
}

#[test]
fn a_truncated_archive_is_refused_wherever_it_ends() {
    let (whole, mut random) = (fs::read(FORMAT_1).unwrap(), fastrand::Rng::with_seed(2));
    let anywhere = std::iter::repeat_with(|| random.usize(..whole.len())).take(200);
    for length in (0..whole.len()).step_by(BLOCK).chain([whole.len() - 1]).chain(anywhere) {
        let refusal = inspect_bytes(&whole[..length]).unwrap_err();
        assert!(refusal.ends_with("it is truncated"), "{refusal}");
    }
}

#[test]
fn a_flipped_bit_is_refused_wherever_it_is() {
    // In a header's checksum, a space means the same as a leading zero or a final NUL.
    let respells_checksum = |at: usize, byte| (148..156).contains(&(at % BLOCK)) && byte == b' ';
    let (whole, mut random) = (fs::read(FORMAT_1).unwrap(), fastrand::Rng::with_seed(3));
    for _ in 0..1500 {
        let (mut bytes, at) = (whole.clone(), random.usize(..whole.len()));
        bytes[at] ^= 1 << random.u8(..8);
        match inspect_bytes(&bytes) {
            Ok(_) => assert!(respells_checksum(at, bytes[at]), "byte {at} went unnoticed"),
            Err(refusal) => assert!(refusal.contains("corrupt"), "at byte {at}: {refusal}"),
        }
    }
}

#[test]
fn what_is_no_archive_is_refused() {
    let (whole, dir) = (fs::read(FORMAT_1).unwrap(), TempDir::new().unwrap());
    let another_tar = &whole[whole.len() - 4 * BLOCK..];
    for bytes in [&b"a note"[..], &[b'x'; 2000], &[0; 2000], another_tar] {
        assert!(inspect_bytes(bytes).unwrap_err().contains("it is not a kubetide backup"));
    }
    assert!(inspect_bytes(&whole.repeat(2)).unwrap_err().contains("stray data"));
    assert!(inspect(dir.path()).unwrap_err().summary.ends_with("it is not a regular file"));
    assert!(inspect(&dir.path().join("none")).unwrap_err().summary.contains("cannot be read"));
}

#[test]
fn an_entry_that_escapes_is_refused() {
    for name in ["../ca.key", "files/../../ca.key", "/etc/ca.key"] {
        assert_refused("leads out of the archive", |parts| {
            parts.change_keys_header(|header| {
                let field = &mut header.as_old_mut().name;
                field.fill(0);
                field[..name.len()].copy_from_slice(name.as_bytes());
            });
        });
        assert_refused("leads out of the archive", |it| {
            it.index["entries"][1]["name"] = name.into()
        });
    }
    for (kind, cause) in [
        (EntryType::Symlink, "is a symbolic link"),
        (EntryType::Link, "is a hard link"),
        (EntryType::Char, "is a device"),
        (EntryType::Block, "is a device"),
        (EntryType::Fifo, "is not a regular file"),
        (EntryType::Directory, "is not a regular file"),
        (EntryType::GNULongName, "is not a regular file"),
        (EntryType::XHeader, "is not a regular file"),
    ] {
        assert_refused(cause, |it| it.change_keys_header(|header| header.set_entry_type(kind)));
    }
}

#[test]
fn entries_must_be_those_of_the_index() {
    assert_refused("ca.key appears twice", |it| it.entries.push(plain(KEY_NAME, KEY.into())));
    assert_refused("more is not in its index", |it| it.entries.push(plain("more", Vec::new())));
    assert_refused("index.json is not in its index", |it| {
        it.entries.push(plain(INDEX, KEY.into()))
    });
    assert_refused("ca.key is missing", |it| drop(it.entries.remove(1)));
    assert_refused("has 1 bytes, and not 16", |it| it.entries[1] = plain(KEY_NAME, vec![1]));
    assert_refused("bytes, and not 16", |it| it.change_keys_header(|key| key.set_size(u64::MAX)));
}

#[test]
fn an_index_that_is_unsafe_to_act_on_is_refused() {
    for path in ["", "/", "etc/a", "/etc/../a", "/etc/./a", "/etc//a", "/etc/a/", "/etc/a\nb"] {
        for place in ["/entries/1/path", "/pkiDir", "/etcd/stacked/dataDir"] {
            assert_refused("is not a clean absolute path", |parts| {
                *parts.index.pointer_mut(place).unwrap() = path.into();
            });
        }
    }
    for (place, value, cause) in [
        ("/formatVersion", json!(2), "it has format 2, and this kubetide reads up to 1"),
        ("/formatVersion", json!(null), "has no formatVersion"),
        ("/node", json!("../cp1"), "is not a valid node name"),
        ("/snapshot", json!(null), "snapshot or its metadata is missing"),
        ("/entries", json!([]), "is missing"),
        ("/entries/1/size", json!(1 << 30), "too large"),
        ("/entries/10/size", json!(u64::MAX), "too large"),
        ("/entries/1/mode", json!(0o4755), "the mode 4755"),
        ("/entries/1/sha256", json!(crypto::sha256(KEY)[1..]), "no valid SHA-256"),
        ("/entries/1/role", json!("snapshot"), "does not fit its role"),
        ("/entries/1/path", json!(null), "does not fit its role"),
        ("/entries/2/name", json!(KEY_NAME), "is listed twice"),
        ("/entries/2/path", json!(KEY_PATH), "is listed twice"),
        ("/entries/2/path", json!("/etc/kubernetes"), "is both a file and a directory"),
    ] {
        assert_refused(cause, |parts| *parts.index.pointer_mut(place).unwrap() = value);
    }
    let endless = header(INDEX, 1 << 40, 0o600, 0).unwrap();
    assert!(inspect_bytes(endless.as_bytes()).unwrap_err().contains("index.json is too large"));
}
