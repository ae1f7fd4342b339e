//! Steps that give this host the data of a new, one-member etcd.
//!
//! That data is made in a staging directory. Until it takes the old data's place, any of
//! the work can be thrown away and done again, so a kill never forces or bumps anything twice.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{NodeStep, Summary, changes, coordinates, destroys, waits};
use crate::backup::Entry;
use crate::base::words::{count, list};
use crate::etcd::split_brain::RecoveryRecord;
use crate::etcd::{EtcdAccess, EtcdUrl};
use crate::kube::{
    ApiAccess, Component, CriSocket, HostPort, ImageRef, KubernetesVersion, NodeName,
};
use crate::state::recovery::Recovery;

/// A directory inside etcd's data directory, and so on its file system, with the tools to work there.
#[derive(Clone, Debug, PartialEq)]
pub struct Staging {
    pub data_dir: PathBuf,
    pub socket: CriSocket,
    pub image: ImageRef,
}

impl Staging {
    /// For an image that lacks etcdutl, as registry.k8s.io's do up to 3.6.4. `None` before 3.6,
    /// whose etcdctl can still restore a snapshot.
    pub fn image_with_etcdutl(&self) -> Option<ImageRef> {
        const FIRST: KubernetesVersion = KubernetesVersion::new(3, 6, 5);
        let own = self.image.version()?.release();
        (own.series() == FIRST.series() && own < FIRST).then(|| self.image.with_version(&FIRST))
    }

    /// Its entries: a copy of the old data directory, a snapshot, and the new data directory.
    pub const COPY: &str = "copy";
    pub const SNAPSHOT: &str = "snapshot.db";
    pub const NEW: &str = "new";

    pub fn dir_in(data_dir: &Path) -> PathBuf {
        data_dir.join(".kubetide-workshop")
    }

    pub fn directory(&self) -> PathBuf {
        Self::dir_in(&self.data_dir)
    }
}

/// The one member of the new etcd.
#[derive(Clone, Debug, PartialEq)]
pub struct InitialMember {
    pub name: String,
    pub peer_urls: Vec<EtcdUrl>,
}

impl InitialMember {
    /// The value of etcd's `--initial-cluster`.
    pub fn initial_cluster(&self) -> String {
        Vec::from_iter(self.peer_urls.iter().map(|url| format!("{}={url}", self.name))).join(",")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum RecoveryStep {
    Begin(Box<Recovery>),
    /// Ends the containers of the control plane's pods, etcd's last. The kubelet must be stopped.
    StopControlPlane(CriSocket),
    /// Ends the containers of the API server and the controllers. etcd stays, so that the cluster
    /// which has replaced this one can see it.
    StopServing(CriSocket),
    /// Listens there until the kubelet starts, so that a recovery on another host takes this
    /// member for a running one, and is refused.
    HoldPeerPort(HostPort),
    /// Deletes the staging directory, and ends any tool that still runs in it.
    Clear(Staging),
    Copy(Staging),
    /// Runs the copy as a cluster of one, which nothing else can reach, so that it applies what
    /// was only in its log. Then takes a snapshot of it.
    Force {
        staging: Staging,
        name: String,
        quota: Option<String>,
    },
    /// Extracts an archive's snapshot into the staging directory.
    Unpack {
        staging: Staging,
        archive: PathBuf,
    },
    /// Makes the new data from the snapshot, and saves `progress` with that data's IDs.
    Rebuild {
        staging: Staging,
        initial_member: InitialMember,
        bump: u64,
        progress: Box<Recovery>,
    },
    Place(Staging),
    /// Returns what is in `aside` to its place, over whatever is there now.
    PutBack {
        aside: PathBuf,
        data_dir: PathBuf,
    },
    /// Writes these files of an archive back to where they were.
    Extract {
        archive: PathBuf,
        entries: Vec<Entry>,
    },
    AwaitComponents {
        socket: CriSocket,
        components: Vec<Component>,
        limit: Duration,
    },
    /// Tells the old members, should they come back, that they are superseded. A forecast has no
    /// record yet.
    Record(EtcdAccess, Option<RecoveryRecord>),
    /// In a forecast `nodes` is empty: only the API knows which Nodes `members` had.
    DeleteNodes {
        api: ApiAccess,
        members: Vec<String>,
        nodes: Vec<(NodeName, Vec<NodeStep>)>,
    },
    Finish,
}

impl RecoveryStep {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::Begin(_) => changes("begin-recovery", "record which members are lost"),
            Self::StopControlPlane(_) => {
                changes("stop-control-plane", "stop this host's control plane")
            }
            Self::StopServing(_) => {
                changes("stop-serving", "stop the API server and the controllers")
            }
            Self::HoldPeerPort(port) => coordinates(
                "hold-peer-port",
                format!("listen on {port}, to keep other hosts from recovering too"),
            ),
            Self::Record(..) => {
                changes("record-recovery", "record in etcd which cluster this one replaces")
            }
            Self::Clear(it) => {
                changes("clear-workshop", format!("clear {}", it.directory().display()))
            }
            Self::Copy(it) => {
                changes("copy-data", format!("copy etcd's data to {}", it.directory().display()))
            }
            Self::Force { .. } => changes(
                "force-member",
                "run the copy as a cluster of one, and take a snapshot of it",
            ),
            Self::Unpack { archive, .. } => {
                changes("unpack-snapshot", format!("unpack the snapshot of {}", archive.display()))
            }
            Self::Rebuild { initial_member, bump, .. } => changes(
                "rebuild-data",
                format!(
                    "make new data with {} as the only member, {bump} revisions ahead",
                    initial_member.name
                ),
            ),
            Self::Place(it) => {
                changes("place-data", format!("put the new data into {}", it.data_dir.display()))
            }
            Self::PutBack { aside, .. } => changes(
                "put-back",
                format!("put back the old data and files, from {}", aside.display()),
            ),
            Self::Extract { entries, .. } => changes(
                "extract-files",
                format!("restore {} from the archive", count(entries.len(), "file")),
            ),
            Self::AwaitComponents { components, .. } => {
                waits("await-components", format!("wait for {}", list(components)))
            }
            Self::DeleteNodes { members, nodes, .. } => destroys(
                "delete-lost-nodes",
                "the lost members' Nodes",
                match nodes.is_empty() {
                    true => format!("delete the Nodes of {}, with their pods", list(members)),
                    false => format!(
                        "delete the Nodes {}, with their pods",
                        list(nodes.iter().map(|(name, _)| name))
                    ),
                },
            ),
            Self::Finish => changes("finish-recovery", "record that no recovery is under way"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn etcdutl_is_borrowed_only_where_etcdctl_cannot_restore() {
        let other = |tag: &str| {
            let image = format!("mirror.test:5000/etcd:{tag}").parse().unwrap();
            let staging =
                Staging { data_dir: "/data".into(), socket: CriSocket::containerd(), image };
            staging.image_with_etcdutl().map(|image| image.to_string())
        };
        assert_eq!(other("3.6.4-0").unwrap(), "mirror.test:5000/etcd:3.6.5-0");
        assert_eq!([other("3.5.21-0"), other("3.6.5-0")], [None, None]);
    }
}
