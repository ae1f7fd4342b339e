//! The cluster as `status` and `doctor` see it. All parts are observed concurrently with short
//! timeouts, so that a broken one delays the answer by only seconds.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use futures::future::{join_all, select_ok};
use jiff::Timestamp;
use kubetide_core::config::DEFAULT_BIND_PORT;
use kubetide_core::etcd::{EtcdAccess, EtcdCredential, EtcdUrl, MemberId, MemberStatus, Port};
use kubetide_core::facts::StaticPod;
use kubetide_core::health::{self, ApiView, ClusterView, EtcdView, ServerView};
use kubetide_core::kube::{ApiAccess, Component};
use kubetide_core::{Fact, Problem, problem};
use kubetide_drivers::api::{Api, ApiError};
use kubetide_drivers::etcd::{Etcd, EtcdError, LeaseId, probe_port_within};
use kubetide_drivers::pki;
use serde_json::Value;

use super::etcd::{by_own_keys, etcd_pod};
use super::nodes::{self, Roster};
use super::{admin, agent, fact, gather, split_brain, static_pods};

const ETCD_TIMEOUT: Duration = Duration::from_secs(2);
/// For a second try at members that accept connections, and so may only be slow.
const SLOW_ETCD_TIMEOUT: Duration = Duration::from_secs(10);
/// The kernel accepts a connection at once, however slow the process behind the port is.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);
/// Longer than the API server's own etcd timeout, so that it can report which check fails.
const API_TIMEOUT: Duration = Duration::from_millis(2500);

pub struct ClusterObserver {
    kubeconfig: PathBuf,
    doubtful_since: RefCell<BTreeMap<MemberId, Instant>>,
}

/// What the API reports, and where to find the API servers and etcd.
struct Reading {
    view: ApiView,
    servers: BTreeSet<SocketAddr>,
    etcd_pods: Vec<Value>,
    has_external_etcd: bool,
}

impl ClusterObserver {
    pub fn new(kubeconfig: PathBuf) -> Self {
        Self { kubeconfig, doubtful_since: RefCell::default() }
    }

    pub async fn view(&self, lease: Option<LeaseId>) -> ClusterView {
        let named = ApiAccess::file(&self.kubeconfig);
        let local = admin::local_api();
        let first = async {
            let if_ready = async |access: ApiAccess| check_ready(&access).await.map(|()| access);
            let candidates = admin::candidates(&self.kubeconfig).into_iter();
            read(select_ok(candidates.map(|access| Box::pin(if_ready(access)))).await?.0).await
        };
        let split_brain = async {
            by_own_keys(&self.kubeconfig).await?;
            split_brain::through(super::server_of(&self.kubeconfig)).await
        };
        let (mut reading, endpoint_trouble, mut etcd, split_brain) =
            tokio::join!(first, check_ready(&named), self.etcd_by_own_keys(lease), split_brain);

        let known = reading.as_ref().ok();
        let port = known
            .and_then(|it| it.servers.first().copied())
            .or(local)
            .map_or(DEFAULT_BIND_PORT, |server| server.port());
        let addresses = server_addresses(known, etcd.known(), local, port);
        let ask = async |address| (address, self.server(address).await);
        let mut servers = BTreeMap::from_iter(join_all(addresses.into_iter().map(ask)).await);
        if let Some((address, _)) =
            servers.iter().find(|(_, server)| server.trouble.is_none() && reading.is_err())
        {
            reading = read(named.at(*address)).await;
        }
        if let Ok(reading) = &reading {
            if servers.values().all(|server| server.certificate.is_none()) {
                servers.clear();
            }
            if reading.has_external_etcd {
                etcd = Fact::Absent;
            } else if etcd.is_absent() {
                etcd = fact(self.etcd_through_pod(reading, lease).await);
            }
        } else if etcd.is_absent() {
            etcd =
                Fact::Unknown("this machine has no etcd keys, and no API server is ready".into());
        }
        ClusterView {
            now: Timestamp::now(),
            is_unauthorized: endpoint_trouble.as_ref().is_err_and(|error| error.is(401)),
            endpoint: super::server_of(&self.kubeconfig)
                .map(|server| (server, endpoint_trouble.err().map(|error| error.to_string()))),
            api: fact(reading.map(|reading| reading.view)),
            etcd,
            servers,
            split_brain,
            arguments: None,
        }
        .allowing_for_timeouts()
    }

    async fn server(&self, address: SocketAddr) -> ServerView {
        let access = ApiAccess::file(&self.kubeconfig).at(address);
        let (ready, certificate) =
            tokio::join!(check_ready(&access), pki::served_certificate(address, API_TIMEOUT));
        ServerView {
            trouble: ready.err().map(|error| error.to_string()),
            certificate,
            ..ServerView::default()
        }
    }

    /// Absent if this machine has none.
    async fn etcd_by_own_keys(&self, lease: Option<LeaseId>) -> Fact<EtcdView> {
        let Some(access) = by_own_keys(&self.kubeconfig).await else {
            return Fact::Absent;
        };
        let pod = static_pods::manifest(Component::Etcd);
        fact(self.etcd(access, pod.as_ref(), lease).await)
    }

    async fn etcd_through_pod(
        &self,
        reading: &Reading,
        lease: Option<LeaseId>,
    ) -> Result<EtcdView, Problem> {
        let ApiView { nodes, access, .. } = &reading.view;
        let is_alive = |pod: &&Value| {
            nodes
                .iter()
                .any(|node| pod["spec"]["nodeName"] == node.name.as_str() && !node.is_silent)
        };
        let attempts = reading.etcd_pods.iter().filter(is_alive).filter_map(|object| {
            let (_, access, url) = etcd_pod(object, access)?;
            Some(Box::pin(async move {
                Etcd::new(&access).await?.client(&url)?.status().await?;
                Ok::<_, Problem>((access, StaticPod::from_mirror(object.clone())))
            }))
        });
        let attempts = Vec::from_iter(attempts);
        if attempts.is_empty() {
            return Err(problem!(
                EtcdUnreachable,
                "this machine has no etcd keys, and the cluster has no etcd pod"
            ));
        }
        let ((access, pod), _) = select_ok(attempts).await?;
        self.etcd(access, Some(&pod), lease).await
    }

    async fn etcd(
        &self,
        mut access: EtcdAccess,
        pod: Option<&StaticPod>,
        lease: Option<LeaseId>,
    ) -> Result<EtcdView, Problem> {
        let etcd = Etcd::new(&access).await?;
        let (status, ports) = member_statuses(&etcd, &access, lease).await?;
        access.hints.extend(status.client_urls());
        let doubtful = status.members.iter().filter(|probed| !probed.is_healthy_voter());
        let earlier = self.doubtful_since.take();
        let since = |id| (id, earlier.get(&id).copied().unwrap_or_else(Instant::now));
        self.doubtful_since.replace(doubtful.map(|probed| since(probed.member.id)).collect());
        let watched =
            self.doubtful_since.borrow().iter().map(|(id, since)| (*id, since.elapsed())).collect();
        let mut stats = etcd.stats(&status, ETCD_TIMEOUT).await;
        for (id, stats) in stats.iter_mut().filter(|(_, stats)| !stats.alarms.is_empty()) {
            if let Some(url) = status.member(*id).and_then(|it| it.member.client_urls.first()) {
                stats.quota_bytes = super::etcd::quota_at(&access, url).await;
            }
        }
        Ok(EtcdView {
            stats,
            quota_bytes: super::etcd::quota_in(pod),
            access,
            status,
            ports,
            watched,
        })
    }
}

/// Asks once more, and for longer, where that could show a member to be only slow.
async fn member_statuses(
    etcd: &Etcd,
    access: &EtcdAccess,
    lease: Option<LeaseId>,
) -> Result<(MemberStatus, BTreeMap<MemberId, Port>), EtcdError> {
    let is_direct = !matches!(access.credential, EtcdCredential::Pod(_));
    let port = async |url: &EtcdUrl| {
        Some(probe_port_within(&url.server().filter(|_| is_direct)?, CONNECT_TIMEOUT).await)
    };
    let attempt = async |etcd: &Etcd, timeout| {
        let status = etcd.status(timeout, lease).await?;
        let silent = status.members.iter().filter(|probed| probed.health.has_timed_out());
        let ports = gather(silent.map(async |probed| {
            Some((probed.member.id, port(probed.member.likely_client_urls().first()?).await?))
        }));
        let ports: BTreeMap<_, _> = ports.await;
        Ok::<_, EtcdError>((status, ports))
    };
    let first = attempt(etcd, ETCD_TIMEOUT).await;
    let may_be_slow = match &first {
        Ok((status, ports)) => health::deserves_longer_timeout(status, ports),
        Err(_) => join_all(access.hints.iter().map(port)).await.contains(&Some(Port::Open)),
    };
    match first {
        _ if may_be_slow && is_direct => {
            attempt(&etcd.clone().within(2 * SLOW_ETCD_TIMEOUT), SLOW_ETCD_TIMEOUT).await
        }
        // It was only an election.
        Ok((status, _)) if !status.confirmed && status.voters().any(|it| it.is_healthy_voter()) => {
            attempt(etcd, ETCD_TIMEOUT).await
        }
        first => first,
    }
}

async fn check_ready(access: &ApiAccess) -> Result<(), ApiError> {
    Api::connect(access).await?.within(API_TIMEOUT).text("/readyz").await.map(drop)
}

async fn read(access: ApiAccess) -> Result<Reading, Problem> {
    let api = Api::connect(&access).await?;
    let (roster, map, agents, servers, version) = tokio::try_join!(
        Roster::of_all(&api),
        nodes::kubeadm_config(&api),
        agent::lease(&api),
        admin::api_servers(&api),
        api.text("/version")
    )?;
    let version = serde_json::from_str::<Value>(&version).unwrap_or_default()["gitVersion"]
        .as_str()
        .and_then(|text| text.parse().ok());
    let status = nodes::document(&map, "ClusterStatus");
    let entries = status["apiEndpoints"].as_object().into_iter().flat_map(|entries| entries.keys());
    Ok(Reading {
        view: ApiView {
            access,
            version,
            nodes: roster.nodes,
            status_entries: entries.filter_map(|name| name.parse().ok()).collect(),
            agents,
        },
        servers,
        etcd_pods: roster.etcd_pods,
        has_external_etcd: nodes::document(&map, "ClusterConfiguration")["etcd"]["external"]
            .is_object(),
    })
}

/// A server that has stopped may be listed nowhere, so each control plane is asked in any case.
fn server_addresses(
    reading: Option<&Reading>,
    etcd: Option<&EtcdView>,
    local: Option<SocketAddr>,
    port: u16,
) -> BTreeSet<SocketAddr> {
    let Some(Reading { view, servers, .. }) = reading else {
        let voters = etcd
            .into_iter()
            .flat_map(|etcd| etcd.status.voters())
            .filter_map(|probed| probed.member.address());
        return voters.map(|address| SocketAddr::new(address, port)).chain(local).collect();
    };
    let is_listed = |address: &_| servers.iter().any(|server| server.ip() == *address);
    let unlisted = view
        .nodes
        .iter()
        .filter(|node| node.is_control_plane() && !node.addresses.iter().any(is_listed));
    unlisted
        .filter_map(|node| Some(SocketAddr::new(*node.addresses.first()?, port)))
        .chain(servers.clone())
        .collect()
}
