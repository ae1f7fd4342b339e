//! `status`: a row for each node, and how many more failures the cluster tolerates.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::Serialize;

use super::ClusterView;
use crate::etcd::split_brain::SplitBrain;
use crate::etcd::{Health, MemberId, Probed, quorum};
use crate::facts::{Node, Runs};
use crate::health::duties::FailedDuty;
use crate::kube::{Host, HostPort, KubernetesVersion, NodeName};
use crate::{Fact, Problem};

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub endpoint: Option<HostPort>,
    pub api: Part,
    pub etcd: Part,
    /// How many more control planes may fail. Unset if that cannot be seen.
    pub survives: Option<usize>,
    /// What limits it, beside etcd and the API servers.
    pub weak_spot: Option<String>,
    /// What says that there are two clusters, and what to do about it.
    pub split_brain: Option<Problem>,
    pub alarms: Vec<String>,
    pub failed_duties: Vec<FailedDuty>,
    pub nodes: Vec<Row>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Part {
    pub state: PartState,
    pub healthy: usize,
    pub total: usize,
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum PartState {
    Up,
    Down,
    NoQuorum,
    External,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub name: String,
    pub control_plane: bool,
    /// Unset, like `pods`, for a member whose Node is gone or cannot be read.
    pub version: Option<KubernetesVersion>,
    pub api_ready: Option<bool>,
    pub etcd: Option<MemberRow>,
    pub holds_address: bool,
    /// Of the certificate that its API server serves.
    pub certificate_expires: Option<Timestamp>,
    pub pods: Option<Runs>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberRow {
    pub id: MemberId,
    pub leader: bool,
    pub learner: bool,
    pub healthy: bool,
    pub reachable: bool,
    pub database_bytes: Option<u64>,
}

impl Status {
    pub fn of(view: &ClusterView) -> Self {
        let (api, etcd) = (api(view), etcd(view));
        let weak_spot = weak_spot(view);
        let of_etcd = match etcd.state {
            PartState::Up => Some(etcd.healthy.saturating_sub(quorum::majority(etcd.total))),
            PartState::NoQuorum | PartState::Down => Some(0),
            PartState::External => Some(usize::MAX),
            PartState::Unknown => None,
        };
        let survives = of_etcd.map(|spare| spare.min(api.healthy.saturating_sub(1)));
        let weak_spot =
            weak_spot.filter(|(spare, _)| survives.is_some_and(|others| *spare < others));
        Self {
            endpoint: view.endpoint.as_ref().map(|(endpoint, _)| endpoint.clone()),
            survives: weak_spot.as_ref().map(|(spare, _)| *spare).or(survives),
            weak_spot: weak_spot.map(|(_, text)| text),
            split_brain: view.split_brain.as_ref().map(SplitBrain::problem),
            alarms: view.etcd.known().map(|etcd| etcd.alarms().to_vec()).unwrap_or_default(),
            failed_duties: view.nodes().iter().flat_map(FailedDuty::of_node).collect(),
            nodes: rows(view),
            api,
            etcd,
        }
    }
}

fn api(view: &ClusterView) -> Part {
    let reason = view.api.why_unknown().map(String::from);
    let state = match (view.api.is_known(), view.is_unauthorized) {
        (true, _) => PartState::Up,
        (false, true) => PartState::Unknown,
        (false, false) => PartState::Down,
    };
    let planes = || view.nodes().iter().filter(|node| node.is_control_plane());
    let (healthy, total) = if view.servers.is_empty() {
        // From outside their network, their Nodes' state has to do.
        (planes().filter(|node| node.runs != Runs::None).count(), planes().count())
    } else {
        let ready = view.servers.values().filter(|server| server.trouble.is_none());
        (ready.count(), view.servers.len())
    };
    Part { state, healthy, total, reason }
}

fn etcd(view: &ClusterView) -> Part {
    let status = view.etcd.known().map(|etcd| &etcd.status);
    let voters = || status.into_iter().flat_map(|status| status.voters());
    let state = match &view.etcd {
        Fact::Known(etcd) if etcd.status.confirmed => PartState::Up,
        Fact::Known(_) => PartState::NoQuorum,
        Fact::Absent => PartState::External,
        Fact::Unknown(_) => PartState::Unknown,
    };
    let is_up = |probed: &&Probed| {
        probed.is_healthy_voter() || state == PartState::NoQuorum && is_reachable(view, probed)
    };
    Part {
        state,
        healthy: voters().filter(is_up).count(),
        total: voters().count(),
        reason: view.etcd.why_unknown().map(String::from),
    }
}

fn is_reachable(view: &ClusterView, probed: &Probed) -> bool {
    !matches!(probed.health, Health::Unreachable(_)) || view.is_slow(probed)
}

/// How many failures the endpoint survives, and why.
fn weak_spot(view: &ClusterView) -> Option<(usize, String)> {
    let (api, (endpoint, _)) = view.api.known().zip(view.endpoint.as_ref())?;
    let is_endpoint = |address: &IpAddr| endpoint.host == Host::Ip(*address);
    if let Some(node) = api.nodes.iter().find(|node| node.addresses.iter().any(is_endpoint)) {
        return Some((0, format!("the endpoint is the address of {}", node.name)));
    }
    let agents = api
        .agents
        .as_ref()?
        .roster
        .iter()
        .filter(|entry| entry.state.is_candidate() && entry.address.is_some());
    let fit = agents
        .filter(|entry| view.servers.get(&entry.api).is_none_or(|server| server.trouble.is_none()))
        .count();
    Some((fit.checked_sub(1)?, format!("only {fit} of the control planes can hold the address")))
}

fn rows(view: &ClusterView) -> Vec<Row> {
    let api = view.api.known();
    let members = view.etcd.known().map_or(&[][..], |etcd| &etcd.status.members);
    let owned = members.iter().filter_map(|probed| Some((api?.node_of(&probed.member)?, probed)));
    let owned = Vec::from_iter(owned);
    let member_of = |name: &NodeName| {
        owned.iter().find(|(owner, _)| owner.name == *name).map(|(_, probed)| *probed)
    };
    let nodes = view.nodes().iter();
    let mut rows: Vec<_> = nodes.map(|node| row(view, Some(node), member_of(&node.name))).collect();
    let is_shown = |probed: &&Probed| {
        rows.iter().any(|row| row.etcd.as_ref().is_some_and(|member| member.id == probed.member.id))
    };
    let loose = Vec::from_iter(members.iter().filter(|probed| !is_shown(probed)));
    rows.extend(loose.into_iter().map(|probed| row(view, None, Some(probed))));
    rows.sort_by(|one, other| {
        (!one.control_plane, &one.name).cmp(&(!other.control_plane, &other.name))
    });
    rows
}

fn row(view: &ClusterView, node: Option<&Node>, probed: Option<&Probed>) -> Row {
    let of_member = probed.and_then(|probed| probed.member.address());
    let is_here = |address: IpAddr| {
        of_member == Some(address) || node.is_some_and(|node| node.addresses.contains(&address))
    };
    let server =
        view.servers.iter().find(|(address, _)| is_here(address.ip())).map(|(_, server)| server);
    let agents = view.api.known().and_then(|api| api.agents.as_ref());
    let holder = agents
        .and_then(|lease| lease.entry(lease.serving_node()?))
        .filter(|entry| entry.address.is_some());
    let etcd = probed.zip(view.etcd.known()).map(|(Probed { member, health }, etcd)| MemberRow {
        id: member.id,
        leader: etcd.status.leader == Some(member.id),
        learner: member.learner,
        healthy: *health == Health::Healthy,
        reachable: probed.is_some_and(|it| is_reachable(view, it)),
        database_bytes: etcd.stats.get(&member.id).map(|stats| stats.database_bytes),
    });
    let unnamed = || probed.map(|probed| probed.member.display_name());
    Row {
        name: node.map(|node| node.name.to_string()).or_else(unnamed).unwrap_or_default(),
        control_plane: probed.is_some() || node.is_some_and(Node::is_control_plane),
        version: node.and_then(|node| node.version.clone()),
        api_ready: server.filter(|_| !view.is_unauthorized).map(|server| server.trouble.is_none()),
        etcd,
        holds_address: holder.zip(node).is_some_and(|(entry, node)| entry.node == node.name),
        certificate_expires: server.and_then(|server| Some(server.certificate.as_ref()?.not_after)),
        pods: node.map(|node| node.runs),
    }
}
