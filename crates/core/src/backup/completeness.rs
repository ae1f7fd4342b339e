//! Whether one archive may take the place of another.

use serde::Deserialize;
use serde::Serialize;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::{ConfigOrigin, Index, Sources};
use crate::facts::is_shared_key;

/// The ways in which an archive can fall short of a whole one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Completeness {
    /// Whether its snapshot had a quorum. Unset if it has none.
    pub snapshot: Option<bool>,
    pub config_origin: ConfigOrigin,
    pub omitted: BTreeSet<String>,
    /// A CA's key that is gone is not omitted: it passes for an external CA.
    pub shared_keys: BTreeSet<PathBuf>,
}

impl Completeness {
    pub fn of(index: &Index) -> Self {
        Self {
            snapshot: index.snapshot.as_ref().map(|snapshot| snapshot.had_quorum),
            config_origin: index.config_origin,
            omitted: index.omitted.iter().cloned().collect(),
            shared_keys: shared_keys(index.files().map(|(path, _)| path), &index.pki_dir),
        }
    }

    /// Of an archive that is about to be taken.
    pub fn expected(
        sources: &Sources,
        snapshot: Option<bool>,
        config_origin: ConfigOrigin,
    ) -> Self {
        let Sources { gathered, pki_dir, .. } = sources;
        let shared_keys = shared_keys(gathered.files.keys().map(PathBuf::as_path), pki_dir);
        Self { snapshot, config_origin, omitted: gathered.omitted.clone(), shared_keys }
    }

    /// What `older` has and this one lacks.
    pub fn shortfall(&self, older: &Self) -> Option<String> {
        if self.snapshot < older.snapshot {
            let with = if self.snapshot.is_some() { " from a quorum" } else { "" };
            return Some(format!("it has a snapshot of etcd{with}, unlike the new one"));
        }
        if (self.config_origin, older.config_origin) == (ConfigOrigin::Host, ConfigOrigin::Api) {
            return Some("it has the cluster's stored configuration, unlike the new one".into());
        }
        let key = older.shared_keys.difference(&self.shared_keys).next();
        let key = key.map(|path| format!("it has {}, unlike the new one", path.display()));
        let omitted = self.omitted.difference(&older.omitted).next();
        key.or(omitted.map(|what| format!("the new one is incomplete: {what}")))
    }
}

fn shared_keys<'a>(files: impl Iterator<Item = &'a Path>, pki_dir: &Path) -> BTreeSet<PathBuf> {
    let is_key = |path: &&Path| path.extension() == Some("key".as_ref()) && is_shared_key(path);
    files.filter(|path| path.starts_with(pki_dir)).filter(is_key).map(Path::to_owned).collect()
}
