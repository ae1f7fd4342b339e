//! What kubetide keeps on a host. docs/formats.md describes these files; later releases must
//! still read them, so fields are only ever added, with a default.

mod journal;
pub mod layout;
pub mod maintenance;
pub mod moving;
pub mod prepared;
mod record;
pub mod recovery;
pub mod reset;
mod rollout;
pub mod unfinished;
pub mod upgrade;

use std::path::PathBuf;

pub use journal::{InitSecrets, Intent, Journal, Once};
pub use record::{Before, Finished, Membership, Origin, Record};
pub use rollout::{Placed, Rollout, SavedFile};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Problem, problem};

pub const STATE_DIR: &str = "/var/lib/kubetide";
pub const RECORD: &str = "/var/lib/kubetide/record.json";
pub const JOURNAL: &str = "/var/lib/kubetide/journal.json";
pub const ROLLOUT: &str = "/var/lib/kubetide/rollout.json";
pub const ROTATION: &str = "/var/lib/kubetide/rotation.json";
pub const MOVE: &str = "/var/lib/kubetide/move.json";
pub const RECOVERY: &str = "/var/lib/kubetide/recovery.json";
pub const UPGRADE: &str = "/var/lib/kubetide/upgrade.json";
/// etcd as it was before the latest removal of a dead voter.
pub const SNAPSHOT: &str = "/var/lib/kubetide/etcd-snapshot.db";
pub const SET_ASIDE_DIR: &str = "/var/lib/kubetide/set-aside";

const FORMAT_VERSION: u64 = 1;

/// A directory under [`SET_ASIDE_DIR`]. The names of one kind sort by age.
pub fn set_aside_dir(kind: &str, time: jiff::Timestamp) -> PathBuf {
    PathBuf::from(SET_ASIDE_DIR).join(format!("{kind}-{}", time.strftime("%Y%m%dT%H%M%S%.3fZ")))
}

/// Where the copy of a file stays that the cluster file's `files` has replaced.
pub fn set_aside_file(path: &std::path::Path) -> PathBuf {
    format!("{SET_ASIDE_DIR}/files{}", path.display()).into()
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stored {
    pub record: Option<Record>,
    pub journal: Option<Journal>,
}

impl Stored {
    /// Drops what no longer describes the host, because kubeadm has reset or rejoined it since.
    #[must_use]
    pub fn still_true_of(self, host: &Membership) -> Self {
        match &self.journal {
            Some(Journal { intent: Intent::Reset(evidence), .. }) => {
                // Reset deletes the files by which a record is recognised.
                if host.is_what_remains_of(&evidence.membership) {
                    Self { record: self.record.filter(|_| evidence.record_applies), ..self }
                } else {
                    Self::default()
                }
            }
            _ if self.record.as_ref().is_some_and(|record| record.describes(host)) => self,
            _ => Self::default(),
        }
    }

    pub fn is_finished(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.finished.is_some())
    }

    pub fn has_done(&self, step: Once) -> bool {
        self.journal.as_ref().is_some_and(|journal| journal.done.contains(&step))
    }
}

pub fn encode(value: &impl Serialize) -> Result<String, Problem> {
    let mut document = serde_json::to_value(value)
        .map_err(|error| problem!(Internal, "cannot encode kubetide's state: {error}"))?;
    document["formatVersion"] = FORMAT_VERSION.into();
    Ok(format!("{document:#}\n"))
}

pub fn decode<T: DeserializeOwned>(path: &str, text: &str) -> Result<T, Problem> {
    // serde's own message may quote a secret.
    let damaged = |error: serde_json::Error| {
        let next = match path {
            crate::agent::SETTINGS => "write it again: kubetide agent install".into(),
            _ => format!(
                "move it away, which a healthy node does not notice: mv {path} {path}.damaged"
            ),
        };
        problem!(StateDamaged, "{path} is damaged at line {}", error.line()).next(next)
    };
    let document: serde_json::Value = serde_json::from_str(text).map_err(damaged)?;
    match document["formatVersion"].as_u64() {
        Some(version) if version > FORMAT_VERSION => Err(problem!(
            Unsupported,
            "{path} has format {version}, and this kubetide reads up to {FORMAT_VERSION}"
        )
        .next("use the newer kubetide that wrote it")),
        _ => serde_json::from_str(text).map_err(damaged),
    }
}
