//! Steps that change the configuration of a node while it runs.

use std::time::Duration;

use super::{ApiAccess, Summary};
use crate::names::{CriSocket, NodeName};
use crate::render::manifests::Component;
use crate::state::{Rollout, SavedFile};

#[derive(Clone, Debug, PartialEq)]
pub enum RolloutStep {
    Save(Box<Rollout>),
    /// Writes its manifest, ends the container that runs, and waits for the next.
    ReplacePod {
        socket: CriSocket,
        component: Component,
        manifest: SavedFile,
        grace: Duration,
        /// Only a pod of the new manifest will do, not the old one started again.
        must_differ: bool,
        limit: Duration,
    },
    /// Also waits until it has stayed healthy for some seconds.
    RestartKubelet {
        health_url: Option<String>,
        node: Option<NodeGate>,
        limit: Duration,
    },
}

/// The kubelet must be in touch with the cluster again.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeGate {
    pub api: ApiAccess,
    pub name: NodeName,
    pub must_be_ready: bool,
}

impl RolloutStep {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::Save(rollout) if rollout.is_on_trial() => {
                Summary::changes("save-files", "save the files that are about to change")
            }
            Self::Save(_) => Summary::changes("note-config", "record what this host runs with"),
            Self::ReplacePod { component, .. } => {
                Summary::changes("replace-pod", format!("restart {component}"))
            }
            Self::RestartKubelet { .. } => {
                Summary::changes("restart-kubelet", "restart the kubelet")
            }
        }
    }
}
