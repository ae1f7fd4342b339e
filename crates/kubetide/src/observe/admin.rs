//! Finding an admin's way to the API.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use kubetide_core::render::manifests::{API_ENDPOINT_ANNOTATION, Component, StaticPod};
use kubetide_core::step::ApiAccess;
use kubetide_core::{Problem, paths};
use kubetide_drivers::api::{Api, ApiError};
use kubetide_drivers::files;

use super::ready_api;

/// The flag's kubeconfig, else the one that kubectl would use, else this control plane's.
pub fn kubeconfig(flag: Option<&Path>) -> Result<PathBuf, Problem> {
    if let Some(path) = flag {
        return Ok(path.to_owned());
    }
    let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let home = std::env::home_dir().map(|home| home.join(".kube/config"));
    let mut candidates =
        std::env::split_paths(&listed).chain(home).chain([paths::ADMIN_CONF.into()]);
    candidates.find(|path| path.is_file()).ok_or_else(|| {
        Problem::new(format!(
            "there is no kubeconfig in $KUBECONFIG, ~/.kube/config or {}",
            paths::ADMIN_CONF
        ))
        .next("run this on a control plane, or pass --kubeconfig")
    })
}

/// The kubeconfig's server, or this host's own API server when the endpoint is what broke. The
/// kubeconfig's CA decides whether that one is the same cluster's.
pub async fn access(kubeconfig: &Path) -> Result<ApiAccess, Problem> {
    let named = ApiAccess::file(kubeconfig);
    let Err(problem) = ready_api(&named).await else { return Ok(named) };
    if let Some(local) = local_api().map(|address| named.clone().at(address))
        && ready_api(&local).await.is_ok()
    {
        return Ok(local);
    }
    Err(problem.next("see that an API server is up, or pass another --kubeconfig"))
}

pub fn local_api() -> Option<SocketAddr> {
    let manifest = files::read(&Component::ApiServer.manifest_path()).ok()?;
    StaticPod::parse(&manifest).ok()?.annotation(API_ENDPOINT_ANNOTATION)?.parse().ok()
}

/// Every API server's own address: those that the `kubernetes` Service sends clients to, and those
/// of the mirror pods, since the Service has one port for all and is seconds behind.
pub async fn api_servers(api: &Api) -> Result<BTreeSet<SocketAddr>, ApiError> {
    const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io/service-name%3Dkubernetes";
    const PODS: &str =
        "/api/v1/namespaces/kube-system/pods?labelSelector=component%3Dkube-apiserver";
    let (slices, pods) = tokio::try_join!(api.list(SLICES), api.list(PODS))?;
    let in_service = slices.iter().flat_map(|slice| {
        let port = slice["ports"][0]["port"].as_u64().and_then(|port| u16::try_from(port).ok());
        let endpoints = slice["endpoints"].as_array().into_iter().flatten();
        endpoints.filter_map(move |endpoint| {
            Some(SocketAddr::new(endpoint["addresses"][0].as_str()?.parse().ok()?, port?))
        })
    });
    let annotated = pods.iter().filter_map(|pod| {
        pod["metadata"]["annotations"][API_ENDPOINT_ANNOTATION].as_str()?.parse().ok()
    });
    Ok(in_service.chain(annotated).collect())
}
