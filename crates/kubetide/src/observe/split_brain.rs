//! Looking for a second etcd cluster among the hosts that this control plane knows of.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use kubetide_core::agent::SUPERSEDED;
use kubetide_core::etcd::split_brain::{EtcdCluster, SplitBrain};
use kubetide_core::etcd::{EtcdUrl, Member, Port};
use kubetide_core::kube::{Component, HostPort};
use kubetide_core::planner::recovery::manifest::Manifest;
use kubetide_core::state::recovery::Superseded;
use kubetide_drivers::etcd::{Etcd, probe_port_within};
use kubetide_drivers::{files, state};

use super::{gather, reports};

/// A host that is on accepts a connection at once, however busy it is.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(300);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// The addresses of the API servers that answer at an endpoint.
pub async fn servers_at(endpoint: &HostPort) -> Vec<IpAddr> {
    match probe_port_within(endpoint, CONNECT_TIMEOUT).await {
        Port::Open => reports::trace(endpoint).await.unwrap_or_default(),
        Port::Closed | Port::Silent(_) => Vec::new(),
    }
}

/// Asks the other members, those that a recovery has lost, and the hosts in `also`. `None` unless
/// this host has a member that answers.
pub async fn observe(also: &BTreeSet<IpAddr>) -> Option<Option<SplitBrain>> {
    let text = files::read(&Component::Etcd.manifest_path()).ok()?;
    let access = Manifest::parse(Component::Etcd, &text).ok()?.etcd_settings().ok()?.access?;
    let etcd = Etcd::new(&access).await.ok()?.within(CALL_TIMEOUT);
    let local = etcd.client(access.hints.first()?).ok()?;
    let (id, members) = local.members(false).await.ok()?;
    if let Some(known) = remembered().filter(|it| it.cluster == id) {
        return Some(Some(known));
    }
    let ask = async |url: EtcdUrl| {
        let is_open = probe_port_within(&url.server()?, CONNECT_TIMEOUT).await == Port::Open;
        let client = etcd.client(&url).ok().filter(|_| is_open)?;
        let theirs = Some(client.status().await.ok()?.identity.cluster).filter(|it| *it != id)?;
        let record = client.recovery_record().await.ok().flatten();
        Some((url.address()?, EtcdCluster { id: theirs, record }))
    };
    let listed = members.iter().flat_map(Member::likely_client_urls);
    let mut urls = BTreeSet::from_iter(listed.chain(also.iter().copied().map(EtcdUrl::client)));
    urls.retain(|url| !access.hints.contains(url));
    let mut seen: Vec<_> = gather(urls.iter().cloned().map(ask)).await;

    // Its own record takes a quorum to read, which a stale member may never get.
    let mut own = EtcdCluster { id, record: None };
    if !seen.iter().any(|(_, other)| other.supersedes(&own)) {
        own.record = local.recovery_record().await.ok().flatten();
        let lost = own.own_record().into_iter().flat_map(|record| &record.lost);
        let lost = lost.copied().map(EtcdUrl::client);
        let unasked = lost.filter(|url| !urls.contains(url) && !access.hints.contains(url));
        seen.extend::<Vec<_>>(gather(unasked.map(ask)).await);
    }
    Some(SplitBrain::find(&own, &seen))
}

/// The same, with the hosts behind the cluster's endpoint.
pub async fn through(endpoint: Option<HostPort>) -> Option<SplitBrain> {
    let servers = futures::future::OptionFuture::from(endpoint.as_ref().map(servers_at)).await;
    observe(&servers.into_iter().flatten().collect()).await?
}

/// What this host's agent has recorded.
pub fn remembered() -> Option<SplitBrain> {
    let stored: Superseded = state::read(SUPERSEDED).ok()??;
    (stored.kubelet_keys_created == super::kubelet_keys_created()).then_some(stored.split)
}
