//! What `prepare` has put on this host. A path is recorded before it is written, so that a killed
//! run leaves nothing that would pass for someone else's.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::kube::programs::Program;
use crate::kube::{Checksum, ImageRef, KubernetesVersion};

/// Apart from the cluster's records, since a reset leaves it.
pub const DIR: &str = "/var/lib/kubetide/prepare";
pub const RECORD: &str = "/var/lib/kubetide/prepare/record.json";
/// Downloads, and what a workstation has sent, until it is installed.
pub const INCOMING: &str = "/var/lib/kubetide/prepare/incoming";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Prepared {
    /// A version is unset until all its files are in place.
    pub programs: BTreeMap<Program, Option<KubernetesVersion>>,
    /// The last two contents of each, since a run may be killed before it replaces the older.
    pub files: BTreeMap<PathBuf, Vec<Stamp>>,
    /// Those that the host lacked.
    pub directories: BTreeSet<PathBuf>,
    pub sandbox_image: Option<ImageRef>,
    /// Those that it has pinned.
    pub images: BTreeSet<ImageRef>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    pub sha256: Checksum,
}

impl Prepared {
    pub fn claim(&mut self, path: &Path, stamp: Stamp) {
        let stamps = self.files.entry(path.to_owned()).or_default();
        stamps.retain(|other| *other != stamp);
        stamps.insert(0, stamp);
        stamps.truncate(2);
    }

    /// Whether the file is as `prepare` wrote it. Without a checksum, its size decides.
    pub fn owns(&self, path: &Path, size: u64, sha256: Option<&Checksum>) -> bool {
        let fits = |it: &Stamp| it.size == size && sha256.is_none_or(|own| *own == it.sha256);
        self.files.get(path).is_some_and(|stamps| stamps.iter().any(fits))
    }
}
