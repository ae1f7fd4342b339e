//! Facts about what runs with a host's certificates.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use super::Renewable;
use crate::agent::lease::Lease;
use crate::etcd::{EtcdUrl, Survey};
use crate::facts::Node;
use crate::names::{CaPin, CriSocket, NodeName};
use crate::render::manifests::{Component, StaticPod};
use crate::state::SavedFile;
use crate::step::EtcdAccess;

#[derive(Clone, Debug)]
pub struct Running {
    pub name: NodeName,
    pub socket: CriSocket,
    pub kubelet: KubeletFacts,
    /// Those that have a manifest.
    pub pods: BTreeMap<Component, PodFacts>,
    /// Where a certificate is served, and for which key if the server answers.
    pub served: BTreeMap<Renewable, (SocketAddr, Option<CaPin>)>,
    /// Of a stacked member that answers.
    pub etcd: Option<(EtcdAccess, Survey)>,
    pub etcd_peer_urls: Vec<EtcdUrl>,
    /// By its data folder, which tells even when etcd does not.
    pub is_only_member: bool,
    pub api: Option<SocketAddr>,
    pub node: Option<Node>,
    pub agent: AgentFacts,
}

#[derive(Clone, Debug, Default)]
pub struct KubeletFacts {
    pub is_down: bool,
    pub health_url: Option<String>,
    /// By this command.
    pub was_restarted: bool,
    /// After a restart by this command.
    pub has_reported: bool,
}

#[derive(Clone, Debug)]
pub struct PodFacts {
    pub file: SavedFile,
    pub manifest: StaticPod,
    pub container: ContainerState,
    /// Unset if there is no way to ask.
    pub is_healthy: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContainerState {
    /// It started before the renewal.
    Outdated,
    Fresh,
    Down,
}

#[derive(Clone, Debug, Default)]
pub struct AgentFacts {
    pub lease: Option<Lease>,
    /// Of the agents in the Lease.
    pub ready_apis: BTreeSet<SocketAddr>,
    /// Its token runs out if the cluster is off for a year, as the certificates do.
    pub is_turned_down: bool,
}
