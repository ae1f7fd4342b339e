//! The names that kubetide gives to archives, and which of those it may delete.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::{Completeness, Index};
use crate::kube::{CaPin, NodeName};
use crate::{Fact, Kept};

pub const DEFAULT_DIR: &str = "/var/backups/kubetide";
/// Names sort by age.
const TIME: &str = "%Y%m%dT%H%M%S%.3fZ";
const TIME_SHAPE: &str = "00000000T000000.000Z";
/// A node's whole name may be too long for a file's.
const NODE_CHARACTERS: usize = 128;

/// Archives of one kind never displace those of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Whole,
    BeforeUpgrade,
    WithoutEtcd,
}

/// One node's archives of one kind, in a directory that several nodes may share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Series {
    pub dir: PathBuf,
    pub kind: Kind,
    pub node: NodeName,
}

impl Series {
    pub fn path_at(&self, time: Timestamp) -> PathBuf {
        self.dir.join(format!("{}{}.tar", self.prefix(), time.strftime(TIME)))
    }

    /// Whether [`Self::path_at`] could have given this name.
    pub fn names(&self, path: &Path) -> bool {
        let shape = || {
            let time = path.file_name()?.to_str()?.strip_prefix(&self.prefix())?;
            Some(time.strip_suffix(".tar")?.replace(|it: char| it.is_ascii_digit(), "0"))
        };
        shape().as_deref() == Some(TIME_SHAPE)
    }

    fn prefix(&self) -> String {
        let kind = match self.kind {
            Kind::Whole => "backup",
            Kind::BeforeUpgrade => "upgrade",
            Kind::WithoutEtcd => "files",
        };
        format!("kubetide-{kind}-{:.NODE_CHARACTERS$}-", self.node)
    }
}

/// Where `archive` is staged. The fixed name lets the next run reclaim what a killed one left.
pub fn scratch_dir(archive: &Path, node: &NodeName) -> PathBuf {
    archive.with_file_name(format!(".kubetide-backup-{node:.NODE_CHARACTERS$}.draft"))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Retention {
    pub series: Series,
    pub ca: CaPin,
    /// It counts as one of those that are kept, even if the clock has gone back.
    pub newest: PathBuf,
    pub keep: NonZeroUsize,
}

impl Retention {
    /// Sorts a directory's files, each with its index, into those to delete and those that only look
    /// as if they could be. A name alone is no evidence: the host may once have been in another
    /// cluster, of which that archive is the last copy.
    pub fn judge(
        &self,
        found: &BTreeMap<PathBuf, Fact<Index>>,
        newest: &Completeness,
    ) -> (Vec<PathBuf>, Vec<Kept>) {
        let (mut ours, mut others) = (Vec::new(), Vec::new());
        let older = found.iter().filter(|(path, _)| **path != self.newest);
        for (path, index) in older.filter(|(path, _)| self.series.names(path)) {
            let why = match index {
                Fact::Known(index) if index.ca != self.ca => "it is another cluster's",
                Fact::Known(index) if index.node != self.series.node => "it is another node's",
                Fact::Known(index) => {
                    let older = Completeness::of(index);
                    match newest.shortfall(&older) {
                        Some(why) => others.push(Kept::new(path.display(), why)),
                        None => ours.push((older.shortfall(newest).is_none(), path.clone())),
                    }
                    continue;
                }
                Fact::Unknown(reason) => reason,
                Fact::Absent => continue,
            };
            others.push(Kept::new(path.display(), why));
        }
        // Those that hold less than the newest go first, whatever their age.
        ours.sort();
        ours.truncate(ours.len().saturating_sub(self.keep.get() - 1));
        (ours.into_iter().map(|(_, path)| path).collect(), others)
    }
}
