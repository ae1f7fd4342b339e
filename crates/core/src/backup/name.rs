//! The names that kubetide gives to archives, and what a name says of one.

use std::path::{Path, PathBuf};

use jiff::Timestamp;

use crate::config::location::Location;
use crate::kube::{NodeName, paths};

/// Names sort by age.
const TIME: &str = "%Y%m%dT%H%M%S%.3fZ";
const TIME_SHAPE: &str = "-00000000T000000.000Z.tar";
/// A node's whole name may be too long for a file's.
const NODE_CHARACTERS: usize = 128;

/// Archives of one kind never displace those of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Whole,
    BeforeUpgrade,
    WithoutEtcd,
    /// The timer's. The control planes take turns, so they have one series between them.
    Scheduled,
}

/// What is done to the tar file. It follows from the archive's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing {
    pub is_compressed: bool,
    pub is_encrypted: bool,
}

impl Packing {
    pub fn of(name: &str) -> Self {
        Self::split(name).1
    }

    fn split(name: &str) -> (&str, Self) {
        let plain = name.strip_suffix(".age").unwrap_or(name);
        let tar = plain.strip_suffix(".zst").unwrap_or(plain);
        (tar, Self { is_compressed: tar != plain, is_encrypted: plain != name })
    }

    /// Whether the name is an archive's rather than a directory's.
    pub fn fits(name: &str) -> bool {
        [".tar", ".zst", ".age"].iter().any(|ending| name.ends_with(ending))
    }
}

/// The archives of one kind, in a directory that several nodes may share.
#[derive(Clone, Debug, PartialEq)]
pub struct Series {
    pub dir: Location,
    pub kind: Kind,
    pub node: NodeName,
}

impl Series {
    pub fn at(&self, time: Timestamp, is_encrypted: bool) -> Location {
        let (node, time, age) =
            (&self.node, time.strftime(TIME), if is_encrypted { ".age" } else { "" });
        self.dir.join(&format!("{}{node:.NODE_CHARACTERS$}-{time}.tar.zst{age}", self.prefix()))
    }

    /// Whether kubetide could have given this name to one of them.
    pub fn names(&self, name: &str) -> bool {
        let node = || {
            let rest = Packing::split(name).0.strip_prefix(self.prefix())?;
            let (node, time) = rest.split_at_checked(rest.len().checked_sub(TIME_SHAPE.len())?)?;
            (time.replace(|it: char| it.is_ascii_digit(), "0") == TIME_SHAPE).then_some(node)
        };
        node().is_some_and(|node| {
            self.kind == Kind::Scheduled || node == format!("{:.NODE_CHARACTERS$}", self.node)
        })
    }

    fn prefix(&self) -> &'static str {
        match self.kind {
            Kind::Whole => "kubetide-backup-",
            Kind::BeforeUpgrade => "kubetide-upgrade-",
            Kind::WithoutEtcd => "kubetide-files-",
            Kind::Scheduled => "kubetide-scheduled-",
        }
    }
}

/// Where `archive` is staged. The fixed name lets the next run reclaim what a killed one left.
pub fn scratch_dir(archive: &Location, node: &NodeName, is_remote: bool) -> PathBuf {
    // What is staged is not encrypted yet.
    let stays_here = is_remote && Packing::of(&archive.name()).is_encrypted;
    let beside = archive.as_local().and_then(Path::parent).filter(|_| !stays_here);
    let dir = beside.unwrap_or(Path::new(paths::BACKUP_DIR));
    dir.join(format!(".kubetide-backup-{node:.NODE_CHARACTERS$}.draft"))
}
