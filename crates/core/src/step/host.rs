//! Steps on this host's files and services.

use std::net::IpAddr;
use std::path::PathBuf;

use super::{KubeletInstall, PODS, Summary, changes, destroys, waits};
use crate::Secret;
use crate::base::words::{count, list, some_of};
use crate::config::UnmountFlag;
use crate::fleet::rotation::RotationRecord;
use crate::kube::CaPin;
use crate::render::RenderedFile;
use crate::state::moving::Move;
use crate::state::upgrade::Attempt;
use crate::state::{Journal, Record, SavedFile};

/// Steps on kubetide's own record and journal, and on the record of an upgrade that is under way.
#[derive(Clone, Debug, PartialEq)]
pub enum StateStep {
    Begin {
        record: Box<Record>,
        journal: Box<Journal>,
    },
    /// Puts the CA at this path into the record, as the name of its cluster.
    NameCluster {
        ca: PathBuf,
    },
    /// Marks the record as finished and deletes the journal.
    Finish,
    WriteJournal(Box<Journal>),
    /// Deletes the record and the journal.
    Forget,
    BeginUpgrade(Box<Attempt>),
    /// The same attempt without etcd, which from now on stays as it is.
    KeepEtcd(Box<Attempt>),
    EndUpgrade,
    /// It gets the time of its writing.
    SaveRotation(Box<RotationRecord>),
    SaveMove(Move),
    /// These change the record, on a host that has one.
    NoteCa(CaPin),
    NoteAddress(IpAddr),
}

impl StateStep {
    pub(super) fn summary(&self) -> Summary {
        let (kind, text) = match self {
            Self::Begin { .. } => ("begin", "record what this host already has"),
            Self::NameCluster { .. } => {
                ("name-cluster", "record which cluster this host belongs to")
            }
            Self::Finish => ("finish", "record that the work is done and checked"),
            Self::WriteJournal(_) => {
                ("write-journal", "save the evidence that a second run would need")
            }
            Self::Forget => ("forget", "delete kubetide's record of this host"),
            Self::BeginUpgrade(_) => ("begin-upgrade", "save the manifests, for a rollback"),
            Self::KeepEtcd(_) => ("keep-etcd", "record that etcd is upgraded"),
            Self::SaveRotation(_) => ("save-rotation", "record how far the rotation has come"),
            Self::SaveMove(_) => ("save-move", "record this host's old address"),
            Self::NoteCa(_) => ("name-cluster", "record the cluster's new CA"),
            Self::NoteAddress(_) => ("note-address", "record this host's new address"),
            Self::EndUpgrade => ("end-upgrade", "record that the control plane is healthy"),
        };
        changes(kind, text)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum FileStep {
    Write {
        path: PathBuf,
        mode: u32,
        contents: Secret,
    },
    CreateDir {
        path: PathBuf,
        mode: u32,
    },
    /// Deletes a file that this same operation made for its own use.
    Discard {
        path: PathBuf,
    },
    /// Deletes these entries of `dir`, with all below them. `what` names them for the user.
    Delete {
        what: &'static str,
        dir: PathBuf,
        entries: Vec<PathBuf>,
    },
    /// Deletes directories, in this order, where they are empty.
    DeleteEmpty {
        dirs: Vec<PathBuf>,
    },
    /// Moves these entries of `dir` into `to`.
    SetAside {
        what: &'static str,
        dir: PathBuf,
        entries: Vec<PathBuf>,
        to: PathBuf,
    },
    /// Unmounts whatever is mounted at or below each of `paths`, which lie in `root`.
    Unmount {
        root: PathBuf,
        paths: Vec<PathBuf>,
        mounts: usize,
        flags: Vec<UnmountFlag>,
    },
}

impl FileStep {
    pub(super) fn summary(&self) -> Summary {
        let names = |entries: &[PathBuf]| list(entries.iter().map(|entry| entry.display()));
        match self {
            Self::Write { path, .. } => changes("write-file", format!("write {}", path.display())),
            Self::CreateDir { path, .. } => {
                changes("create-folder", format!("create {}", path.display()))
            }
            Self::Discard { path } => changes("discard-file", format!("delete {}", path.display())),
            Self::Delete { what, dir, entries } => {
                let text = format!("delete {what} in {}: {}", dir.display(), names(entries));
                destroys("delete-files", what, text)
            }
            Self::DeleteEmpty { dirs } => {
                changes("delete-folders", format!("delete, once empty, {}", names(dirs)))
            }
            Self::SetAside { what, dir, to, .. } => {
                let text = format!("move {what} from {} to {}", dir.display(), to.display());
                destroys("set-aside", what, text)
            }
            Self::Unmount { root, mounts, .. } => {
                let text = format!("unmount {} below {}", count(*mounts, "mount"), root.display());
                changes("unmount", text)
            }
        }
    }

    pub fn write(path: impl Into<PathBuf>, SavedFile { mode, contents }: &SavedFile) -> Self {
        Self::Write { path: path.into(), mode: *mode, contents: contents.clone() }
    }
}

impl From<RenderedFile> for FileStep {
    fn from(file: RenderedFile) -> Self {
        Self::Write { path: file.path, mode: file.mode, contents: Secret::new(file.contents) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum KubeletStep {
    Restart,
    Stop,
    /// Runs the operator's script, if there is one, and checks the kubelet's version.
    Install(KubeletInstall),
    /// Deletes these cgroups, with all below them, in every hierarchy, and stops their slices.
    /// It fails if one holds a process, unless that is in `kill`.
    DeleteCgroups {
        paths: Vec<PathBuf>,
        slices: Vec<String>,
        /// Cgroups of removed pods, whose processes the runtime has lost.
        kill: Vec<PathBuf>,
    },
    /// Waits until the kubelet has a kubeconfig, and the certificate file that it rotates.
    AwaitCredential {
        certificate: PathBuf,
        limit: std::time::Duration,
    },
    /// Points `kubelet.conf` at the certificate file that the kubelet rotates.
    UseRotatedCertificate {
        certificate: PathBuf,
    },
}

impl KubeletStep {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::Restart => changes("start-kubelet", "start the kubelet"),
            Self::Install(KubeletInstall { script: None, to, .. }) => {
                waits("check-kubelet", format!("check that the kubelet is {to}"))
            }
            Self::Install(_) => changes("run-script", "run installKubelet"),
            Self::Stop => destroys("stop-kubelet", PODS, "stop the kubelet"),
            Self::DeleteCgroups { paths, kill, .. } => {
                let names = some_of(paths.iter().map(|path| format!("/{}", path.display())));
                let first =
                    if kill.is_empty() { "" } else { "kill what is left of removed pods, and " };
                let text = format!("{first}delete the pods' cgroups: {names}");
                destroys("delete-cgroups", "the pods' cgroups", text)
            }
            Self::AwaitCredential { .. } => {
                waits("await-kubelet-credential", "wait for the kubelet's certificate")
            }
            Self::UseRotatedCertificate { .. } => changes(
                "finalize-kubelet",
                "switch kubelet.conf to the certificate that the kubelet renews",
            ),
        }
    }
}
