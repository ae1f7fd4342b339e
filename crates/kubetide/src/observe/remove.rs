//! The facts that `remove` plans from.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use futures::future::select_ok;
use kubetide_core::config::DEFAULT_BIND_PORT;
use kubetide_core::engine::Failure;
use kubetide_core::etcd::{EtcdAccess, EtcdUrl, Health, MemberStatus};
use kubetide_core::facts::{Budget, Node};
use kubetide_core::kube::{ApiAccess, HostPort, KUBE_PUBLIC, KUBE_SYSTEM, Kind, ObjectRef};
use kubetide_core::planner::endpoint::stored_endpoint;
use kubetide_core::planner::remove::{self, NodeInCluster, RemoveFacts, Target};
use kubetide_core::render::objects::CLUSTER_INFO;
use kubetide_core::{Fact, Problem, problem};
use kubetide_drivers::api::{Api, ApiError};
use kubetide_drivers::etcd::{Etcd, LeaseId};
use kubetide_drivers::machine;
use serde_json::Value;

use super::etcd::{by_own_keys, etcd_pod, status_until};
use super::nodes::{self, Roster};
use super::{PROBE_TIMEOUT, admin, fact, gather, ready_api, with_retries};
use crate::output::{Activity, Progress};
use crate::wait::{self, because};

/// A live kubelet renews its Lease every ten seconds.
const RENEWAL_WAIT: Duration = Duration::from_secs(13);

/// Observes one node, and remembers what the first observation resolved.
#[derive(Default)]
pub struct RemovalObserver {
    word: String,
    kubeconfig: PathBuf,
    /// As parts of it are removed, the operator's argument may no longer resolve to the rest.
    target: RefCell<Option<Target>>,
    is_live: Cell<Option<bool>>,
    survivor: RefCell<Option<ApiAccess>>,
    /// The name of the pod in which etcdctl runs.
    etcd_pod: RefCell<Option<String>>,
}

/// The API's view, before the target is known.
struct Overview {
    access: ApiAccess,
    api: Api,
    roster: Roster,
    /// The stored ClusterConfiguration.
    config: Value,
}

impl RemovalObserver {
    pub fn new(word: String, kubeconfig: PathBuf) -> Self {
        Self { word, kubeconfig, ..Self::default() }
    }

    pub async fn observe(
        &self,
        lease: Option<LeaseId>,
        progress: &Progress,
    ) -> Result<RemoveFacts, Failure> {
        let overview = self.overview().await;
        let (etcd, ready) = tokio::join!(self.etcd(overview.as_ref().ok(), lease), async {
            if let Ok(overview) = &overview { self.ready_apis(overview).await } else { Vec::new() }
        });
        let status = etcd.known().map(|(_, status)| status);
        let nodes = overview.as_ref().map_or(&[][..], |overview| &overview.roster.nodes);
        let target = self.resolve(nodes, status).map_err(Failure::refused)?;
        self.target.replace(Some(target.clone()));

        let is_member_down = target
            .member
            .and_then(|id| status?.member(id))
            .is_some_and(|probed| probed.health != Health::Healthy);
        let cluster = match &overview {
            Ok(overview) => Fact::from_result(
                self.cluster(overview, &target, &ready, is_member_down, progress).await,
            ),
            Err(problem) => Fact::Unknown(problem.summary.clone()),
        };
        Ok(RemoveFacts { hostname: machine::hostname(), target, etcd, cluster, drained: false })
    }

    pub fn nothing_left(&self) -> RemoveFacts {
        RemoveFacts {
            target: self.target.borrow().clone().unwrap_or_default(),
            ..RemoveFacts::default()
        }
    }

    fn resolve(&self, nodes: &[Node], status: Option<&MemberStatus>) -> Result<Target, Problem> {
        if let Some(known) = self.target.borrow().clone() {
            return Ok(known);
        }
        let probed = status.iter().flat_map(|status| &status.members);
        let members = Vec::from_iter(probed.map(|probed| probed.member.clone()));
        remove::resolve(&self.word, nodes, &members)
    }

    async fn overview(&self) -> Result<Overview, Problem> {
        let survivor = self.survivor.borrow().clone();
        let access = match survivor {
            Some(access) if ready_api(&access).await.is_ok() => access,
            _ => admin::access(&self.kubeconfig).await?,
        };
        let api = Api::connect(&access).await?;
        let (roster, map) = with_retries(async || {
            tokio::try_join!(Roster::of_all(&api), nodes::kubeadm_config(&api))
        })
        .await?;
        Ok(Overview { access, api, roster, config: nodes::document(&map, "ClusterConfiguration") })
    }

    /// The ready API servers, with access to each that can be reached at its own address. From
    /// outside the nodes' network none can, and then their Nodes' state has to do.
    async fn ready_apis(&self, overview: &Overview) -> Vec<(IpAddr, Option<ApiAccess>)> {
        let listed = admin::api_servers(&overview.api).await.unwrap_or_default();
        let probe = async |address: &SocketAddr| {
            let access = ApiAccess::file(&self.kubeconfig).at(*address);
            let answer = tokio::time::timeout(super::etcd::SHORT_TIMEOUT, ready_api(&access)).await;
            matches!(answer, Ok(Ok(_))).then(|| (address.ip(), Some(access)))
        };
        let reached: Vec<_> = gather(listed.iter().map(probe)).await;
        if !reached.is_empty() {
            return reached;
        }
        let is_ready = |address: &IpAddr| {
            overview.roster.nodes.iter().any(|node| node.ready && node.addresses.contains(address))
        };
        listed.iter().map(SocketAddr::ip).filter(is_ready).map(|address| (address, None)).collect()
    }

    async fn cluster(
        &self,
        overview: &Overview,
        target: &Target,
        ready: &[(IpAddr, Option<ApiAccess>)],
        is_member_down: bool,
        progress: &Progress,
    ) -> Result<NodeInCluster, Problem> {
        let Overview { api, roster, .. } = overview;
        let node = roster.nodes.iter().find(|node| Some(&node.name) == target.node.as_ref());
        let is_own = |address: &IpAddr| node.is_some_and(|node| node.addresses.contains(address));
        let survivor = ready
            .iter()
            .filter(|(address, _)| !is_own(address))
            .find_map(|(_, access)| access.clone());
        let access =
            self.survivor.borrow_mut().insert(survivor.unwrap_or(overview.access.clone())).clone();

        let is_live = match (self.is_live.get(), node) {
            (Some(known), _) => known,
            (None, None) => false,
            (None, Some(node)) => {
                let has_api =
                    !node.is_control_plane() || ready.iter().any(|(address, _)| is_own(address));
                let check = async |activity: &Activity<'_>| {
                    is_live(api, node, has_api, is_member_down, activity).await
                };
                let text = format!("check whether {} is alive", node.name);
                progress.step("check-node", "remove", text, check).await?
            }
        };
        self.is_live.set(Some(is_live));
        let (traces, budgets, endpoint, agents) = with_retries(async || {
            let traces = async {
                if let Some(name) = &target.node {
                    nodes::traces(api, name).await
                } else {
                    Ok(Default::default())
                }
            };
            tokio::try_join!(
                traces,
                api.list_as(Budget::ALL, Budget::from_object),
                endpoint(overview),
                super::agent::lease(api)
            )
        })
        .await?;
        let ready_apis = ready.iter().map(|(address, _)| *address).collect();
        Ok(NodeInCluster {
            api: access,
            node: node.cloned(),
            is_live,
            traces,
            budgets,
            ready_apis,
            endpoint,
            agents,
        })
    }

    async fn etcd(
        &self,
        overview: Option<&Overview>,
        lease: Option<LeaseId>,
    ) -> Fact<(EtcdAccess, MemberStatus)> {
        if overview.is_some_and(|overview| overview.config["etcd"]["external"].is_object()) {
            return Fact::Absent;
        }
        let observation = async {
            let mut access = match (by_own_keys(&self.kubeconfig).await, overview) {
                (Some(access), _) => access,
                (None, Some(overview)) => self.through_pod(overview).await?,
                (None, None) => {
                    return Err(problem!(
                        EtcdUnreachable,
                        "this machine has no etcd keys, and the API does not answer"
                    ));
                }
            };
            access.hints.extend(overview.iter().flat_map(|overview| overview.roster.etcd_hints()));
            let nodes = overview.map_or(&[][..], |overview| &overview.roster.nodes);
            let is_enough = |status: &MemberStatus| {
                self.resolve(nodes, Some(status))
                    .ok()
                    .is_none_or(|it| remove::may_remove(&it, status))
            };
            let status = status_until(&Etcd::new(&access).await?, lease, is_enough).await?;
            access.hints.extend(status.client_urls());
            Ok((access, status))
        };
        fact(observation.await)
    }

    /// The pod of a member that answers and is not being removed.
    async fn through_pod(&self, overview: &Overview) -> Result<EtcdAccess, Problem> {
        let known = self.etcd_pod.borrow().clone();
        let pods = overview.roster.etcd_pods.iter();
        let mut candidates = Vec::from_iter(pods.filter_map(|pod| etcd_pod(pod, &overview.access)));
        candidates.retain(|(pod, ..)| known.as_ref().is_none_or(|known| known == pod));
        let member_in = async |(pod, access, url): (String, EtcdAccess, EtcdUrl)| {
            let client = Etcd::new(&access).await?.client(&url)?;
            let (status, (_, members)) = tokio::try_join!(client.status(), client.members(true))?;
            let target =
                remove::resolve(&self.word, &overview.roster.nodes, &members).unwrap_or_default();
            if target.member == Some(status.identity.member) && members.len() > 1 {
                return Err(problem!(
                    EtcdUnreachable,
                    "only {pod} answers, and it is the member to remove"
                ));
            }
            Ok((access, pod))
        };
        if candidates.is_empty() {
            return Err(problem!(
                EtcdUnreachable,
                "this machine has no etcd keys, and {KUBE_SYSTEM} has no etcd pod"
            ));
        }
        let attempts = candidates.into_iter().map(|candidate| Box::pin(member_in(candidate)));
        let ((access, pod), _) = select_ok(attempts).await?;
        self.etcd_pod.replace(Some(pod));
        Ok(access)
    }
}

/// A Node stays Ready for most of a minute after its host dies, so the kubelet itself is asked.
/// Where the signs disagree, a renewal of its Lease decides; no clocks are compared.
async fn is_live(
    api: &Api,
    node: &Node,
    has_api: bool,
    is_member_down: bool,
    activity: &Activity<'_>,
) -> Result<bool, Problem> {
    let health = format!("{}/proxy/healthz", ObjectRef::node(&node.name).url_path());
    let limit = if is_member_down { super::etcd::SHORT_TIMEOUT } else { PROBE_TIMEOUT };
    let answers = api.clone().within(limit).text(&health).await.is_ok();
    if answers && node.ready && has_api {
        return Ok(true);
    }
    if !answers && (is_member_down && !has_api || node.is_silent) {
        return Ok(false);
    }
    let read = async || with_retries(async || nodes::last_renewal(api, &node.name).await).await;
    let first = read().await?;
    let renewed = async || match nodes::last_renewal(api, &node.name).await? {
        latest if latest != first => Ok(()),
        _ => because("its kubelet has not renewed its Lease"),
    };
    // The wait also fails if the API cannot be asked, which says nothing about the node.
    Ok(wait::until(activity, RENEWAL_WAIT, renewed).await.is_ok() || read().await? != first)
}

/// With no `controlPlaneEndpoint`, the server that joining nodes are sent to is the endpoint.
async fn endpoint(overview: &Overview) -> Result<Option<(HostPort, BTreeSet<IpAddr>)>, ApiError> {
    let mut endpoint = stored_endpoint(&overview.config, DEFAULT_BIND_PORT);
    if endpoint.is_none() {
        let reference = ObjectRef::namespaced(Kind::ConfigMap, KUBE_PUBLIC, CLUSTER_INFO);
        let map = overview.api.get(&reference).await?.unwrap_or_default();
        let server = &nodes::document(&map, "kubeconfig")["clusters"][0]["cluster"]["server"];
        endpoint = server.as_str().and_then(|url| HostPort::from_url(url).ok());
    }
    let Some(endpoint) = endpoint else { return Ok(None) };
    let addresses = super::resolve(&endpoint).await.known().cloned().unwrap_or_default();
    Ok(Some((endpoint, addresses)))
}
