//! Steps that change the configuration of a node while it runs.

use std::net::SocketAddr;
use std::time::Duration;

use super::{Summary, changes, waits};
use crate::base::words::list;
use crate::codec::text::keywords;
use crate::etcd::Permit;
use crate::kube::{ApiAccess, Component, CriSocket, NodeName};
use crate::state::{Rollout, SavedFile};

#[derive(Clone, Debug, PartialEq)]
pub enum RolloutStep {
    Save(Box<Rollout>),
    /// Ends a pod early, by giving the kubelet a stand-in for it that has `PARKED_LABEL`.
    ///
    /// The kubelet looks at a static pod only every 10 to 15 s while one of the same name is still
    /// ending. The stand-in takes that wait, and the manifest that follows it starts at once. If
    /// none follows, the stand-in runs, so the host is never left without the component.
    ParkPod {
        socket: CriSocket,
        permit: Permit,
        stand_in: SavedFile,
        grace: Duration,
    },
    /// Gives the kubelet a few seconds to be done with this pod, and never fails for it.
    AwaitPodGone {
        component: Component,
        uid: String,
    },
    /// Writes its manifest, ends the container that runs, and waits for the next.
    ReplacePod {
        socket: CriSocket,
        permit: Permit,
        manifest: SavedFile,
        grace: Duration,
        /// Only a pod of the new manifest will do, not the old one started again.
        must_differ: bool,
        limit: Duration,
    },
    /// For a component that is not expected to run. If it does, the executor first gets a permit.
    WriteManifest {
        component: Component,
        manifest: SavedFile,
    },
    /// Comes just before a step that stops etcd in another way than these.
    CheckQuorum(Permit),
    /// Until a new kubelet has replaced whichever static pods it is going to.
    AwaitStaticPods {
        socket: CriSocket,
        limit: Duration,
    },
    /// Until this host's API server lets these clients renew their Leases. A probe or an admin
    /// would not notice that it rejects them.
    AwaitClients {
        api: SocketAddr,
        node: NodeName,
        clients: Vec<ApiClient>,
    },
    /// Also waits until it has stayed healthy for some seconds.
    RestartKubelet {
        health_url: Option<String>,
        node: Option<NodeGate>,
        limit: Duration,
    },
}

keywords!(
    /// What on a control plane cannot work without the API.
    ApiClient { Kubelet = "the kubelet", ControllerManager = "kube-controller-manager", Scheduler = "kube-scheduler" }
);

/// The kubelet must be in touch with the cluster again.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeGate {
    pub api: ApiAccess,
    pub name: NodeName,
    pub must_be_ready: bool,
}

impl RolloutStep {
    pub fn write_manifest(component: Component, contents: String) -> Self {
        let manifest = SavedFile { mode: 0o600, contents: crate::Secret::new(contents) };
        Self::WriteManifest { component, manifest }
    }

    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::Save(rollout) if rollout.is_unverified() => {
                changes("save-files", "save the files that are about to change")
            }
            Self::Save(_) => changes("note-config", "record this host's configuration"),
            Self::ParkPod { permit, .. } => {
                changes("park-pod", format!("stop {}", permit.component()))
            }
            Self::AwaitPodGone { component, .. } => {
                waits("await-pod-gone", format!("wait for the old pod of {component} to end"))
            }
            Self::ReplacePod { permit, .. } => {
                changes("replace-pod", format!("restart {}", permit.component()))
            }
            Self::WriteManifest { component, .. } => {
                changes("write-file", format!("write {}", component.manifest_path().display()))
            }
            Self::CheckQuorum(_) => {
                waits("check-quorum", "check that etcd keeps its quorum without this member")
            }
            Self::AwaitStaticPods { .. } => {
                waits("await-static-pods", "wait until the static pods run")
            }
            Self::AwaitClients { clients, .. } => waits(
                "await-clients",
                format!("check that the API server accepts {}", list(clients)),
            ),
            Self::RestartKubelet { .. } => changes("restart-kubelet", "restart the kubelet"),
        }
    }
}
