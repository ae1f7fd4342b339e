//! Finding an admin kubeconfig, and an API server to use it with.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use kubetide_core::kube::HostPort;
use kubetide_core::kube::{ApiAccess, Component, NodeName, paths};
use kubetide_core::render::kubeconfig::Kubeconfig;
use kubetide_core::render::manifests::API_ENDPOINT_ANNOTATION;
use kubetide_core::{Problem, problem};
use kubetide_drivers::api::{Api, ApiError};
use kubetide_drivers::{api, files, pki};

use super::{nodes, ready_api, static_pods, this_host};

/// The flag's kubeconfig, else the one that kubectl would use, else this control plane's.
pub fn kubeconfig(flag: Option<&Path>) -> Result<PathBuf, Problem> {
    if let Some(path) = flag {
        return Ok(path.to_owned());
    }
    let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let home = std::env::home_dir().map(|home| home.join(".kube/config"));
    let listed = Vec::from_iter(std::env::split_paths(&listed).filter(|path| path.is_file()));
    if listed.len() > 1 {
        return Ok(api::merge_kubeconfigs(&listed)?);
    }
    let mut candidates = listed.into_iter().chain(home).chain([paths::ADMIN_CONF.into()]);
    candidates.find(|path| path.is_file()).ok_or_else(|| {
        problem!(
            NotFound,
            "there is no kubeconfig in $KUBECONFIG, ~/.kube/config or {}",
            paths::ADMIN_CONF
        )
        .next("run this on a control plane, or pass --kubeconfig")
    })
}

/// This host's own API server, or else the kubeconfig's, so that it works when the endpoint is what
/// broke. The kubeconfig's CA decides whether this host's is the same cluster's.
pub async fn access(kubeconfig: &Path) -> Result<ApiAccess, Problem> {
    let mut failure = problem!(ApiDown, "no API server is ready");
    let candidates = candidates(kubeconfig);
    // Twice over, since an etcd election makes every API server unready for a moment.
    for access in candidates.iter().chain(&candidates) {
        match ready_api(access).await {
            Ok(_) => return Ok(access.clone()),
            Err(problem) => failure = problem,
        }
    }
    Err(failure.next(format!(
        "check that an API server is up, and that {} is this cluster's",
        kubeconfig.display()
    )))
}

/// The kubeconfig at this host's API server, if it has one, and then as it is.
pub(super) fn candidates(kubeconfig: &Path) -> Vec<ApiAccess> {
    let named = ApiAccess::file(kubeconfig);
    let local = local_api().map(|address| named.clone().at(address));
    local.into_iter().chain([named]).collect()
}

/// Whether the CA in this file is that of the kubeconfig's cluster.
pub fn trusts(kubeconfig: &Path, ca_file: &Path) -> bool {
    let compare = || {
        let parsed = super::read_kubeconfig(kubeconfig).ok()?;
        let theirs = pki::pins(&super::setup::ca_of(&parsed, kubeconfig).ok()??).ok()?;
        Some(pki::pins(&files::read(ca_file).ok()?).ok()?.iter().any(|pin| theirs.contains(pin)))
    };
    compare() == Some(true)
}

pub fn local_api() -> Option<SocketAddr> {
    static_pods::manifest(Component::ApiServer)?.annotation(API_ENDPOINT_ANNOTATION)?.parse().ok()
}

/// For a client on no node, this control plane's own server stands in for the local endpoint.
pub fn for_outside(kubeconfig: Kubeconfig) -> Kubeconfig {
    match local_api().filter(|_| kubeconfig.uses_local_endpoint()) {
        Some(own) => kubeconfig.with_server(&HostPort::from(own).url()),
        None => kubeconfig,
    }
}

/// This host as a control plane, whichever tool made it one.
pub struct ControlPlane {
    pub name: NodeName,
    pub address: SocketAddr,
    pub ca_file: PathBuf,
    /// `admin.conf`, at this host's own API server.
    pub access: ApiAccess,
}

impl ControlPlane {
    pub async fn here() -> Result<Option<Self>, Problem> {
        let found = local_api().zip(this_host::identity().await?);
        Ok(found.map(|(address, (name, ca_file))| Self {
            name,
            address,
            ca_file,
            access: ApiAccess::file(paths::ADMIN_CONF).at(address),
        }))
    }

    /// Gives an etcd election time to pass.
    pub async fn ready_api(&self) -> Result<Api, Problem> {
        let api = Api::connect(&self.access).await?;
        let probe = api.clone().within(super::PROBE_TIMEOUT);
        let ready = super::with_retries(async || probe.text("/readyz").await).await;
        ready.map(|_| api).map_err(|error| {
            super::not_ready(error)
                .of("this host's API server is not ready")
                .next(crate::execute::read_pod_log(Component::ApiServer.name()))
        })
    }
}

/// Every API server's own address: those that the `kubernetes` Service sends clients to, and those
/// of the mirror pods, since the Service has one port for all and is seconds behind.
pub async fn api_servers(api: &Api) -> Result<BTreeSet<SocketAddr>, ApiError> {
    const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io/service-name%3Dkubernetes";
    let (slices, pods) =
        tokio::try_join!(api.list(SLICES), nodes::mirror_pods(api, Component::ApiServer))?;
    let in_service = slices.iter().flat_map(|slice| {
        let port = slice["ports"][0]["port"].as_u64().and_then(|port| u16::try_from(port).ok());
        let endpoints = slice["endpoints"].as_array().into_iter().flatten();
        endpoints.filter_map(move |endpoint| {
            Some(SocketAddr::new(endpoint["addresses"][0].as_str()?.parse().ok()?, port?))
        })
    });
    Ok(in_service.chain(pods.iter().filter_map(nodes::api_address)).collect())
}
