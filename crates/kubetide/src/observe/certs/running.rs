//! What runs with this host's certificates.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;

use jiff::Timestamp;
use kubetide_core::agent::CREDENTIAL;
use kubetide_core::etcd::EtcdUrl;
use kubetide_core::facts::ContainerId;
use kubetide_core::kube::CriSocket;
use kubetide_core::kube::{ApiAccess, CaPin, Component};
use kubetide_core::node::NodeFacts;
use kubetide_core::planner::certs::renew::{CertificateUsers, Renewable};
use kubetide_core::step::{RolloutStep, Step};
use kubetide_core::{Code, Problem};
use kubetide_drivers::cri::Cri;
use kubetide_drivers::{pki, systemd};

use crate::execute::Executor;
use crate::observe::{PROBE_TIMEOUT, agent, gather, probing_api, static_pods, this_node};

pub async fn is_kubelet_down() -> Result<bool, Problem> {
    Ok(systemd::kubelet_vitals(Timestamp::now(), false).await?.is_down)
}

/// `outdated` remembers the containers that were running when the files were written. Until then,
/// all are outdated.
pub async fn observe(
    outdated: &OnceCell<Vec<ContainerId>>,
    executor: &Executor<'_>,
) -> Result<CertificateUsers, Problem> {
    let node = this_node::observe(None, executor.lease()).await?;
    let pods = node.pods.known().ok_or_else(|| {
        Problem::new(Code::RuntimeDown, node.pods.why_unknown().unwrap_or_default())
    })?;
    let running = Vec::from_iter(pods.values().map(|pod| pod.container.clone()));
    let has_restarted = |to_report: bool| {
        executor.has_done(|step| {
            matches!(step, Step::Rollout(RolloutStep::RestartKubelet { node, .. }) if node.is_some() || !to_report)
        })
    };
    let (served, is_agent_rejected, is_down) =
        tokio::join!(served(node.api), is_agent_rejected(&node), is_kubelet_down());
    Ok(CertificateUsers {
        outdated: if executor.has_done(|_| true) {
            outdated.get_or_init(|| running).clone()
        } else {
            running
        },
        is_kubelet_down: is_down?,
        was_kubelet_restarted: has_restarted(false),
        has_kubelet_reported: has_restarted(true),
        served,
        is_agent_rejected,
        node,
    })
}

async fn served(api: Option<SocketAddr>) -> BTreeMap<Renewable, (SocketAddr, Option<CaPin>)> {
    let etcd = static_pods::manifest(Component::Etcd);
    let listener = |flag| {
        let mut urls = EtcdUrl::list(etcd.as_ref()?.flag(flag)?);
        urls.find_map(|url| url.0.strip_prefix("https://")?.parse().ok())
    };
    let servers = [
        (Renewable::API_SERVER, api),
        (Renewable::ETCD_SERVER, listener("listen-client-urls")),
        (Renewable::ETCD_PEER, listener("listen-peer-urls")),
    ];
    let ask = async |(which, server): (Renewable, Option<SocketAddr>)| {
        let key = pki::served_certificate(server?, PROBE_TIMEOUT).await.map(|it| it.pin);
        Some((which, (server?, key)))
    };
    gather(servers.into_iter().map(ask)).await
}

/// False unless the API accepts the admin's credential.
async fn is_agent_rejected(node: &NodeFacts) -> bool {
    node.api.is_some() && node.object.why_unknown().is_none() && is_token_rejected().await
}

/// False where there is no agent.
pub async fn is_token_rejected() -> bool {
    let read = async { agent::lease(&probing_api(&ApiAccess::file(CREDENTIAL)).await?).await };
    read.await.is_err_and(|error| error.is(401))
}

/// The control plane's containers that are older than `time`.
pub async fn started_before(
    time: Timestamp,
    socket: &CriSocket,
) -> Result<Vec<ContainerId>, Problem> {
    let running =
        static_pods::running(&Cri::new(socket)?).await?.into_iter().map(|it| it.container);
    Ok(running.filter(|it| it.created < time).map(|it| it.id).collect())
}
