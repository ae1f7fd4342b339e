//! Observing this node's balancer, and who in the cluster uses the local endpoint.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use futures::future::{OptionFuture, select_ok};
use kubetide_core::agent::balancer::{
    API_SERVERS, ApiServers, BINARY_COPY, SERVICE_FILE, SOCKET, SOCKET_FILE,
};
use kubetide_core::facts::Node;
use kubetide_core::kube::{ApiAccess, Host, Kind, LOCAL_ENDPOINT, NodeName, ObjectRef, paths};
use kubetide_core::planner::agent::local_endpoint::{BalancerFacts, LocalEndpointFacts};
use kubetide_core::planner::endpoint::Objects;
use kubetide_core::{Problem, render};
use kubetide_drivers::api::{Api, ApiError};
use kubetide_drivers::{files, state, systemd};

use super::{PROBE_TIMEOUT, admin, agent, nodes, read_files, with_retries};
use crate::execute::tolerate;

/// In the order in which they are deleted.
pub const FILES: [&str; 4] = [API_SERVERS, BINARY_COPY, SOCKET_FILE, SERVICE_FILE];

pub fn is_installed() -> bool {
    FILES.map(Path::new).iter().any(|path| path.exists() || files::draft_of(path).exists())
}

/// A client of the local endpoint, with the kubelet's credential.
pub async fn client() -> Result<Api, ApiError> {
    let access = ApiAccess::file(paths::KUBELET_CONF).at(LOCAL_ENDPOINT);
    Api::expecting(&access, Some(&Host::any_api_server())).await
}

/// A server that rejects the kubelet has answered.
pub async fn probe() -> Result<(), ApiError> {
    tolerate(&[401, 403], client().await?.within(PROBE_TIMEOUT).text("/version").await)
}

/// Whether the cluster has the local endpoint, as far as this node's kubelet can ask.
pub async fn is_offered() -> bool {
    let Ok(api) = super::probing_api(&ApiAccess::file(paths::KUBELET_CONF)).await else {
        return false;
    };
    matches!(api.get(&ApiServers::reference()).await, Ok(Some(_)))
}

pub fn saved_servers() -> ApiServers {
    state::read(API_SERVERS).ok().flatten().unwrap_or_default()
}

/// `None` if the cluster has no local endpoint. Nobody but an admin may then ask for the list.
pub async fn servers(api: &Api) -> Result<Option<ApiServers>, ApiError> {
    match with_retries(async || api.get(&ApiServers::reference()).await).await {
        Err(error) if error.is(403) => Ok(None),
        found => Ok(found?.as_ref().map(ApiServers::from_object)),
    }
}

/// For the dry run of a host that has yet to become a node.
pub async fn forecast(name: &NodeName) -> Result<LocalEndpointFacts, Problem> {
    Ok(LocalEndpointFacts {
        is_wanted: true,
        name: name.clone(),
        api: ApiAccess::file(paths::KUBELET_CONF),
        own_api: None,
        servers: None,
        nodes: Vec::new(),
        objects: Objects::default(),
        balancer: balancer().await?,
    })
}

/// Without `is_wanted`, the cluster decides. `hints` are API servers that the operator has named.
pub async fn observe(
    name: &NodeName,
    is_wanted: Option<bool>,
    hints: &[SocketAddr],
) -> Result<LocalEndpointFacts, Problem> {
    let own_api = admin::local_api();
    let access = match own_api {
        Some(own) => ApiAccess::file(paths::ADMIN_CONF).at(own),
        None => kubelets_access(hints).await?,
    };
    let api = Api::connect(&access).await?;
    let mut servers = servers(&api).await?;
    let (mut objects, mut nodes) = (Objects::default(), Vec::new());
    if servers.is_some() || is_installed() || is_wanted == Some(true) {
        objects.kubeadm_config = with_retries(async || nodes::kubeadm_config(&api).await).await?;
        if own_api.is_some() {
            let ([.., config, workload], all) =
                (Objects::references(), Kind::Node.collection_path(None));
            let get = async |object: &ObjectRef| Ok(api.get(object).await?.unwrap_or_default());
            (objects.proxy_config, objects.proxy, nodes) = with_retries(async || {
                tokio::try_join!(get(&config), get(&workload), api.list_as(&all, Node::from_object))
            })
            .await?;
        } else {
            nodes.extend(with_retries(async || nodes::get(&api, name).await).await?);
        }
    }
    if let Some(none_yet) = servers.as_mut().filter(|it| it.is_empty()) {
        none_yet.serving.extend(own_api.iter().chain(hints));
        if none_yet.is_empty() {
            none_yet.serving = kubelets_servers().await;
        }
    }
    Ok(LocalEndpointFacts {
        is_wanted: is_wanted.unwrap_or(servers.is_some()),
        name: name.clone(),
        api: access,
        own_api,
        servers,
        nodes,
        objects,
        balancer: balancer().await?,
    })
}

/// Where a kubelet that is not yet switched connects. A balancer can learn the rest from there.
async fn kubelets_servers() -> Vec<SocketAddr> {
    let server = super::server_of(Path::new(paths::KUBELET_CONF));
    let Some(server) = server.filter(|it| !it.is_local_endpoint()) else { return Vec::new() };
    let addresses = super::resolve(&server).await.known().cloned().unwrap_or_default();
    addresses.into_iter().map(|address| SocketAddr::new(address, server.port)).collect()
}

/// The balancer may be what is broken, so the servers that it knows are asked directly too.
async fn kubelets_access(hints: &[SocketAddr]) -> Result<ApiAccess, Problem> {
    let named = ApiAccess::file(paths::KUBELET_CONF);
    let saved = saved_servers();
    let direct =
        hints.iter().copied().chain(saved.in_order(None, 0)).map(|it| named.clone().at(it));
    let attempts = direct.chain([named.clone()]).map(|access| {
        Box::pin(async move {
            let api = super::probing_api(&access).await?;
            with_retries(async || api.text("/readyz").await).await?;
            Ok::<_, Problem>(access)
        })
    });
    let problem = match select_ok(attempts).await {
        Ok((access, _)) => return Ok(access),
        Err(problem) => problem,
    };
    let next = match is_installed() && probe().await.is_ok() {
        true => "see why the kubelet is rejected: kubetide doctor",
        false => "name a control plane that is up: kubetide agent install --api-server ADDRESS",
    };
    Err(problem.next(next))
}

pub async fn balancer() -> Result<BalancerFacts, Problem> {
    let (program, is_installed) = (agent::running_program()?, is_installed());
    let is_copied = render::balancer::program(&program) == BINARY_COPY;
    Ok(BalancerFacts {
        has_current_copy: is_copied && agent::is_copy_of_own(BINARY_COPY),
        program,
        files: read_files(
            [SERVICE_FILE, SOCKET_FILE, API_SERVERS, paths::KUBELET_CONF].map(PathBuf::from),
        )?,
        is_installed,
        is_enabled: is_installed
            && systemd::unit(SOCKET).await?.is_some_and(|unit| unit.active && unit.enabled),
        answers: OptionFuture::from(is_installed.then(probe)).await.is_some_and(|it| it.is_ok()),
    })
}
