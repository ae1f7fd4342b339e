//! Whether an API server serves the kubelet and the controllers, asked with their own credentials.

use std::net::SocketAddr;

use kubetide_core::kube::{ApiAccess, Kind, NodeName, ObjectRef, paths};
use kubetide_core::step::ApiClient;
use kubetide_drivers::api::ApiError;
use serde_json::json;

use super::{gather, nodes, probing_api};

/// A dry run of creating its Lease, which passes authentication, authorization and admission.
pub async fn check(client: ApiClient, api: SocketAddr, node: &NodeName) -> Result<(), ApiError> {
    let of_leader = || ObjectRef::system(Kind::Lease, client.to_string());
    let (kubeconfig, lease) = match client {
        ApiClient::Kubelet => (paths::KUBELET_CONF, nodes::lease(node)),
        ApiClient::ControllerManager => (paths::CONTROLLER_MANAGER_CONF, of_leader()),
        ApiClient::Scheduler => (paths::SCHEDULER_CONF, of_leader()),
    };
    let api = probing_api(&ApiAccess::file(kubeconfig).at(api)).await?;
    let path = format!("{}?dryRun=All", lease.collection_path());
    match api.post(&path, &json!({"metadata": {"name": lease.name}})).await {
        Err(error) if !error.is(409) => Err(error),
        _ => Ok(()),
    }
}

pub async fn working(api: Option<SocketAddr>, node: &NodeName) -> Vec<ApiClient> {
    let all = [ApiClient::Kubelet, ApiClient::ControllerManager, ApiClient::Scheduler];
    gather(
        all.into_iter().map(async |client| check(client, api?, node).await.ok().map(|()| client)),
    )
    .await
}
