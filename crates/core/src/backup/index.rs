//! An archive's index. Later releases must still read it, so fields are only ever
//! added, with a default. It holds no secret.

use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::etcd::{ClusterId, EtcdUrl, Member};
use crate::facts::Accounts;
use crate::kube::{CaPin, ImageRef, KubernetesVersion, NodeName};
use crate::{Problem, problem};

pub const FORMAT_VERSION: u64 = 1;
pub const MAX_INDEX_BYTES: u64 = 4 << 20;
/// Of every entry but the snapshot, since those are read into memory.
pub const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_BYTES_OF_ALL_FILES: u64 = 256 << 20;
/// etcd advises against a database over 8 GB.
const MAX_SNAPSHOT_BYTES: u64 = 256 << 30;
/// What a tar header holds without an extension.
const MAX_NAME_BYTES: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Index {
    pub created: Timestamp,
    pub kubetide_version: String,
    /// The control plane on which it was taken.
    pub node: NodeName,
    /// That node's API server: its advertise address and port.
    pub api: SocketAddr,
    /// Of that API server.
    pub kubernetes_version: KubernetesVersion,
    /// Tells one cluster's archives from another's.
    pub ca: CaPin,
    /// `certificatesDir`.
    pub pki_dir: PathBuf,
    pub etcd: Etcd,
    /// Only an archive of a cluster with external etcd may have none.
    pub snapshot: Option<Snapshot>,
    pub config_origin: ConfigOrigin,
    /// What the cluster needs and the archive lacks, in words for the operator.
    pub omitted: Vec<String>,
    /// In the archive's order.
    pub entries: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Etcd {
    Stacked { image: ImageRef, data_dir: PathBuf },
    External { endpoints: Vec<EtcdUrl> },
}

/// etcd as the snapshot has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    pub cluster: ClusterId,
    pub revision: u64,
    pub members: Vec<Member>,
    /// Without quorum it is one member's local state, which may lack the latest writes.
    pub had_quorum: bool,
}

/// Where the three configuration documents come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ConfigOrigin {
    /// The cluster's ConfigMaps.
    Api,
    /// The API did not answer, so they were put together from the host's files.
    Host,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    /// Inside the archive.
    pub name: String,
    pub role: Role,
    /// Where it was on the host. The snapshot and the three documents have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<PathBuf>,
    pub size: u64,
    pub mode: u32,
    /// Unset for root's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<FileOwner>,
    /// In lower-case hexadecimal.
    pub sha256: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileOwner {
    pub uid: u32,
    pub gid: u32,
    pub user: Option<String>,
    pub group: Option<String>,
}

impl FileOwner {
    pub fn of(uid: u32, gid: u32, accounts: &Accounts) -> Option<Self> {
        let name = |all: &BTreeMap<String, u32>, id| {
            all.iter().find(|(_, it)| **it == id).map(|(name, _)| name.clone())
        };
        ((uid, gid) != (0, 0)).then(|| Self {
            uid,
            gid,
            user: name(&accounts.users, uid),
            group: name(&accounts.groups, gid),
        })
    }

    /// As with tar, a name that this host knows counts for more than the number.
    pub fn ids(&self, accounts: &Accounts) -> (u32, u32) {
        let id =
            |all: &BTreeMap<String, u32>, name: &Option<String>| all.get(name.as_ref()?).copied();
        (
            id(&accounts.users, &self.user).unwrap_or(self.uid),
            id(&accounts.groups, &self.group).unwrap_or(self.gid),
        )
    }
}

/// A file that fits several roles gets the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Role {
    /// etcd's database and then its SHA-256, as `etcdutl snapshot restore` takes it.
    Snapshot,
    /// Text for `ClusterConfig::from_stored`. Every archive has it.
    ClusterConfiguration,
    /// Text for `ComponentConfig::from_stored`.
    KubeletConfiguration,
    /// Text for `AgentConfig::from_stored`, if the cluster has settings of kubetide's.
    Settings,
    /// Any file in or below `certificatesDir`.
    Pki,
    /// `admin.conf` and its siblings.
    Kubeconfig,
    /// Every static pod's, not only the control plane's.
    Manifest,
    /// `config.yaml`, `instance-config.yaml` and `kubeadm-flags.env`.
    KubeletFile,
    /// What `kubelet.conf` names. On the host it is a symlink, which the kubelet moves to rotate
    /// it.
    KubeletCredential,
    /// `/etc/kubetide/agent.json`, which names the node and its address.
    AgentSettings,
    /// Named by a manifest's flag, by the agent's settings, or by another such file.
    Named,
}

impl Role {
    /// The name of an entry that is not a file from the host.
    fn fixed_name(self) -> Option<&'static str> {
        match self {
            Self::Snapshot => Some("etcd/snapshot.db"),
            Self::ClusterConfiguration => Some("config/ClusterConfiguration.yaml"),
            Self::KubeletConfiguration => Some("config/KubeletConfiguration.yaml"),
            Self::Settings => Some("config/Cluster.yaml"),
            _ => None,
        }
    }
}

impl Entry {
    /// `path` is a clean absolute one, for a role that has any.
    pub fn new(role: Role, path: Option<PathBuf>, size: u64, mode: u32, sha256: String) -> Self {
        let by_path = format!("files{}", path.as_deref().unwrap_or(Path::new("")).display());
        let name = match role.fixed_name() {
            Some(name) => name.to_owned(),
            None if by_path.len() <= MAX_NAME_BYTES => by_path,
            None => format!("long-names/{}", hex::encode(Sha256::digest(by_path))),
        };
        Self { name, role, path, size, mode, owner: None, sha256 }
    }

    fn check(&self) -> Result<(), String> {
        let Self { name, role, path, size, mode, sha256, .. } = self;
        if !is_clean_relative(name) {
            return Err(format!("the entry {name:?} leads out of the archive"));
        }
        match (path, role.fixed_name()) {
            (Some(path), None) => check_path(path)?,
            (None, Some(fixed)) if fixed == name => {}
            _ => return Err(format!("the name or path of the entry {name} does not fit its role")),
        }
        let limit = if *role == Role::Snapshot { MAX_SNAPSHOT_BYTES } else { MAX_FILE_BYTES };
        if *size > limit {
            return Err(format!("the entry {name} is too large: {size} bytes"));
        }
        if *mode > 0o777 {
            return Err(format!(
                "the entry {name} has the mode {mode:o}, beyond plain permissions"
            ));
        }
        if sha256.len() != 64 || !sha256.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f')) {
            return Err(format!("the entry {name} has no valid SHA-256"));
        }
        Ok(())
    }
}

impl Index {
    /// The first entry with this role, which for the snapshot and the documents is the only one.
    pub fn entry(&self, role: Role) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.role == role)
    }

    pub fn file(&self, path: impl AsRef<Path>) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.path.as_deref() == Some(path.as_ref()))
    }

    /// The host's files, each with the place where it was.
    pub fn files(&self) -> impl Iterator<Item = (&Path, &Entry)> {
        self.entries.iter().filter_map(|entry| Some((entry.path.as_deref()?, entry)))
    }

    pub fn encode(&self) -> Result<String, Problem> {
        let mut document = serde_json::to_value(self)
            .map_err(|error| problem!(Internal, "cannot encode the index: {error}"))?;
        document["formatVersion"] = FORMAT_VERSION.into();
        Ok(format!("{document:#}\n"))
    }

    /// Returns only an index that is safe to act on.
    pub fn decode(bytes: &[u8]) -> Result<Self, Problem> {
        let damaged = |error| problem!(InvalidArchive, "its index cannot be read: {error}");
        let document: serde_json::Value = serde_json::from_slice(bytes).map_err(damaged)?;
        match document["formatVersion"].as_u64() {
            Some(1..=FORMAT_VERSION) => {}
            None | Some(0) => {
                return Err(problem!(InvalidArchive, "its index has no formatVersion"));
            }
            Some(version) => {
                return Err(problem!(
                    Unsupported,
                    "it has format {version}, and this kubetide reads up to {FORMAT_VERSION}"
                )
                .next("use the newer kubetide that wrote it"));
            }
        }
        let index: Self = serde_json::from_value(document).map_err(damaged)?;
        index.check().map_err(|cause| problem!(InvalidArchive, "its index is invalid: {cause}"))?;
        Ok(index)
    }

    fn check(&self) -> Result<(), String> {
        check_path(&self.pki_dir)?;
        if let Etcd::Stacked { data_dir, .. } = &self.etcd {
            check_path(data_dir)?;
        }
        let (mut names, mut paths) = (BTreeSet::new(), BTreeSet::new());
        for entry in &self.entries {
            entry.check()?;
            if !names.insert(&entry.name) || entry.path.as_deref().is_some_and(|p| !paths.insert(p))
            {
                return Err(format!("the entry {} is listed twice", entry.name));
            }
        }
        let mut directories = paths.iter().flat_map(|path| path.ancestors().skip(1));
        if let Some(path) = directories.find(|directory| paths.contains(directory)) {
            return Err(format!("{} is both a file and a directory", path.display()));
        }
        let small = self.entries.iter().filter(|entry| entry.role != Role::Snapshot);
        let total: u64 = small.map(|entry| entry.size).sum();
        if total > MAX_BYTES_OF_ALL_FILES {
            return Err(format!("its files are too large: {total} bytes in total"));
        }
        let has_snapshot = self.entry(Role::Snapshot).is_some();
        let needs_snapshot = self.snapshot.is_some() || matches!(self.etcd, Etcd::Stacked { .. });
        if has_snapshot != needs_snapshot || has_snapshot != self.snapshot.is_some() {
            return Err("the etcd snapshot or its metadata is missing".into());
        }
        match self.entry(Role::ClusterConfiguration) {
            Some(_) => Ok(()),
            None => Err("the ClusterConfiguration is missing".into()),
        }
    }
}

/// A restore creates missing directories world-readable. So a file that was private only through a
/// parent directory, as is usual for encryption keys, is saved with a private mode of its own.
pub fn mode_behind(mode: u32, directories: impl IntoIterator<Item = u32>) -> u32 {
    let is_open = directories.into_iter().all(|directory| directory & 0o001 != 0);
    if is_open { mode } else { mode & 0o700 }
}

fn check_path(path: &Path) -> Result<(), String> {
    if is_clean_absolute(path) {
        Ok(())
    } else {
        Err(format!("{path:?} is not a clean absolute path"))
    }
}

/// Whether it is a normalised absolute path other than `/`.
pub fn is_clean_absolute(path: &Path) -> bool {
    path.to_str().and_then(|text| text.strip_prefix('/')).is_some_and(is_clean_relative)
}

pub fn is_clean_relative(text: &str) -> bool {
    !text.contains(char::is_control) && text.split('/').all(|part| !["", ".", ".."].contains(&part))
}
