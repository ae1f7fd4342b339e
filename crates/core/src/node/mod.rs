//! A node that is in a cluster, and the disruptive operations on it.
//!
//! Every operation that restarts a component, drains the node or replaces its files plans that
//! here, so that none has rules of its own for the lock, the quorum or the VIP.

pub mod drain;
pub mod edits;
pub mod restart;
pub mod vip;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use crate::Fact;
use crate::agent::lease::Lease;
use crate::etcd::LocalMember;
use crate::facts::{ContainerId, Node, Unit};
use crate::kube::{ApiAccess, Component, CriSocket, NodeName, paths};
use crate::state::SavedFile;
use crate::step::{ApiClient, NodeStep, Step};

/// This host as a node. Any part of it may be down.
#[derive(Clone, Debug)]
pub struct NodeFacts {
    pub name: NodeName,
    pub socket: CriSocket,
    /// Where its API server listens, if it is a control plane.
    pub api: Option<SocketAddr>,
    /// Its own API server as an admin, or on a worker the kubelet's.
    pub access: ApiAccess,
    pub kubelet: Fact<Unit>,
    pub kubelet_config: PathBuf,
    pub kubelet_keys_created: Option<Timestamp>,
    /// The control plane's manifests, and the kubelet's files.
    pub files: BTreeMap<PathBuf, SavedFile>,
    /// The components that have a running container.
    pub pods: Fact<BTreeMap<Component, RunningPod>>,
    /// Whether each component passes its probe, where there is a way to ask.
    pub healthy: BTreeMap<Component, bool>,
    /// Those that its API server accepts now, and so must accept after a change.
    pub working_clients: Vec<ApiClient>,
    /// Unset on a worker, and where etcd is external.
    pub etcd: Option<LocalMember>,
    /// Its Node.
    pub object: Fact<Node>,
    pub has_agent: bool,
    pub agents: Option<Lease>,
    /// Of the agents' API servers, those that are ready.
    pub ready_apis: BTreeSet<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunningPod {
    pub container: ContainerId,
    /// The kubelet derives it from the manifest.
    pub uid: String,
    pub is_stand_in: bool,
}

impl NodeFacts {
    /// A node of which nothing else is known yet.
    pub fn new(name: NodeName, socket: CriSocket, api: Option<SocketAddr>) -> Self {
        let access = api.map(|api| ApiAccess::file(paths::ADMIN_CONF).at(api));
        Self {
            name,
            socket,
            api,
            access: access.unwrap_or_else(|| ApiAccess::file(paths::KUBELET_CONF)),
            kubelet: Fact::Absent,
            kubelet_config: paths::KUBELET_CONFIG.into(),
            kubelet_keys_created: None,
            files: BTreeMap::new(),
            pods: Fact::Absent,
            healthy: BTreeMap::new(),
            working_clients: Vec::new(),
            etcd: None,
            object: Fact::Absent,
            has_agent: false,
            agents: None,
            ready_apis: BTreeSet::new(),
        }
    }

    pub fn text(&self, path: impl AsRef<Path>) -> Option<&str> {
        self.files.get(path.as_ref()).map(|file| file.contents.expose())
    }

    pub fn manifest(&self, component: Component) -> Option<&SavedFile> {
        self.files.get(&component.manifest_path())
    }

    pub fn pod(&self, component: Component) -> Option<&RunningPod> {
        self.pods.known()?.get(&component)
    }

    /// Of a running pod that is no stand-in.
    pub fn pod_uid(&self, component: Component) -> Option<&String> {
        self.pod(component).filter(|pod| !pod.is_stand_in).map(|pod| &pod.uid)
    }

    /// A step on its Node.
    pub fn step(&self, step: NodeStep) -> Step {
        self.access.on_node(&self.name, step)
    }
}
