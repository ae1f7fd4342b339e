//! The facts that `endpoint set` plans from.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use futures::future::join_all;
use kubetide_core::engine::Failure;
use kubetide_core::facts::{Node, PairPaths};
use kubetide_core::kube::{ApiAccess, Component, Host, HostPort, Kind, ObjectRef, paths};
use kubetide_core::planner::endpoint::{self, EndpointFacts, KUBECONFIGS, Objects, pod_networks};
use kubetide_core::problem;
use kubetide_drivers::api::{Api, ApiError};

use super::admin::{self, ControlPlane};
use super::{PROBE_TIMEOUT, certs, nodes, read_files, static_pods, this_host, with_retries};

pub async fn observe(endpoint: &HostPort) -> Result<EndpointFacts, Failure> {
    match ControlPlane::here().await? {
        Some(plane) => control_plane(endpoint, plane).await,
        None => worker(endpoint).await,
    }
}

/// Whether the server that `access` reaches has this name in its certificate.
pub async fn answers_as(access: &ApiAccess, name: &Host) -> Result<(), ApiError> {
    match Api::expecting(access, Some(name)).await?.within(PROBE_TIMEOUT).text("/version").await {
        Err(error) if error.status().is_none() => Err(error),
        _ => Ok(()),
    }
}

/// This needs no new certificate.
pub async fn check_leads_to_cluster(endpoint: &HostPort, kubeconfig: &str) -> Result<(), Failure> {
    let access = ApiAccess::file(kubeconfig).at(endpoint.clone());
    answers_as(&access, &Host::any_api_server()).await.map_err(|error| {
        let address = if let Host::Ip(address) = endpoint.host { address.to_string() } else { "ADDRESS".into() };
        let next = match endpoint.is_local_endpoint() {
            true => "first run on each node: kubetide agent install --local-endpoint".into(),
            false => format!(
                "point it at them first, with a load balancer, or by running on each control plane: \
                 kubetide agent install --vip {address}"
            ),
        };
        let problem = problem!(EndpointDown, "{endpoint} does not reach this cluster's API servers");
        Failure::refused(problem.detail(error.to_string()).next(next))
    })
}

async fn control_plane(endpoint: &HostPort, plane: ControlPlane) -> Result<EndpointFacts, Failure> {
    let api = plane.ready_api().await.map_err(Failure::refused)?;
    check_leads_to_cluster(endpoint, paths::ADMIN_CONF).await?;
    let ([config, info, proxy_config, proxy], all_nodes) =
        (Objects::references(), Kind::Node.collection_path(None));
    let get = async |object: &ObjectRef| Ok(api.get(object).await?.unwrap_or_default());
    let (kubeadm_config, cluster_info, proxy_config, proxy, nodes, mut servers) =
        with_retries(async || {
            tokio::try_join!(
                get(&config),
                get(&info),
                get(&proxy_config),
                get(&proxy),
                api.list_as(&all_nodes, Node::from_object),
                admin::api_servers(&api)
            )
        })
        .await?;
    servers.insert(plane.address);
    let ask = async |server: SocketAddr| {
        Some((server, answers_as(&plane.access.clone().at(server), &endpoint.host).await.err()?))
    };
    let failures = join_all(servers.into_iter().map(ask)).await.into_iter().flatten();
    let (lacking, silent): (Vec<_>, Vec<_>) =
        failures.partition(|(server, error)| error.lacks_name() || *server == plane.address);

    let usual = PairPaths::new(plane.ca_file.parent().unwrap_or(Path::new("/")), "apiserver");
    let pod = static_pods::manifest(Component::ApiServer);
    let flag = |name| pod.as_ref()?.flag(name).map(PathBuf::from);
    let files = PairPaths {
        certificate: flag("tls-cert-file").unwrap_or(usual.certificate),
        key: flag("tls-private-key-file").unwrap_or(usual.key),
    };
    let issuer = PairPaths { key: plane.ca_file.with_extension("key"), certificate: plane.ca_file };
    let control_plane = endpoint::ControlPlane {
        address: plane.address,
        certificate: certs::in_file(&files.certificate)?,
        issuer: issuer.key.exists().then_some(issuer),
        lacking: lacking.into_iter().map(|(server, _)| server).collect(),
        silent: silent.into_iter().map(|(server, _)| server).collect(),
        files,
    };
    Ok(EndpointFacts {
        name: plane.name,
        api: plane.access,
        kubeconfigs: read_files(KUBECONFIGS.map(PathBuf::from))?,
        nodes,
        objects: Objects { kubeadm_config, cluster_info, proxy_config, proxy },
        control_plane: Some(control_plane),
    })
}

/// Through the new endpoint, since the old one may be dead.
async fn worker(endpoint: &HostPort) -> Result<EndpointFacts, Failure> {
    let Some((name, _)) = this_host::identity().await? else {
        return Err(Failure::refused(
            problem!(WrongRole, "this host is not in a cluster")
                .next("run this on a control plane, then on each other node"),
        ));
    };
    check_leads_to_cluster(endpoint, paths::KUBELET_CONF).await?;
    let access = ApiAccess::file(paths::KUBELET_CONF).at(endpoint.clone());
    if answers_as(&access, &endpoint.host).await.is_err_and(|error| error.lacks_name()) {
        let problem = problem!(Untrusted, "the API server's certificate lacks {}", endpoint.host);
        return Err(Failure::refused(problem.next("run this on the control planes first")));
    }
    let api = Api::connect(&access).await?;
    let read = async || tokio::try_join!(nodes::kubeadm_config(&api), nodes::get(&api, &name));
    let (kubeadm_config, node) = with_retries(read).await?;
    Ok(EndpointFacts {
        name,
        api: access,
        kubeconfigs: read_files([paths::KUBELET_CONF.into()])?,
        nodes: Vec::from_iter(node),
        objects: Objects { kubeadm_config, ..Objects::default() },
        control_plane: None,
    })
}

/// The settings of pod networks, and of whatever else, that name another server than `host`.
pub async fn stale_settings(access: &ApiAccess, host: &Host) -> Result<Vec<String>, ApiError> {
    let (api, mut found) = (Api::connect(access).await?, Vec::new());
    for kind in [Kind::DaemonSet, Kind::Deployment] {
        let stale = |workload: &_| pod_networks::in_workload(&kind.to_string(), workload, host);
        found.extend(api.list_as(&kind.collection_path(None), stale).await?);
    }
    let maps = Kind::ConfigMap.collection_path(None);
    for (name, setting) in pod_networks::CONFIG_MAPS {
        let path = format!("{maps}?fieldSelector=metadata.name%3D{name}");
        let stale = |map: &_| pod_networks::in_config_map(map, setting, host);
        found.extend(api.list_as(&path, stale).await?);
    }
    Ok(found)
}
