//! Reading Nodes, and what the cluster holds under their names.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use jiff::Timestamp;
use kubetide_core::Problem;
use kubetide_core::codec::yaml;
use kubetide_core::config::{CONTROL_PLANE_ROLE, ClusterConfig, DEFAULT_BIND_PORT};
use kubetide_core::etcd::EtcdUrl;
use kubetide_core::facts::{Node, Pod};
use kubetide_core::kube::{
    ApiAccess, Component, KUBE_SYSTEM, Kind, NodeName, ObjectRef, percent_encode,
};
use kubetide_core::planner::remove::Traces;
use kubetide_core::render::manifests::{API_ENDPOINT_ANNOTATION, ETCD_URL_ANNOTATION};
use kubetide_core::render::objects::{self, KUBEADM_CONFIG};
use kubetide_drivers::api::{Api, ApiError};
use serde_json::Value;

const LEASE_NAMESPACE: &str = "kube-node-lease";

/// Nodes, with the mirror pods of the control planes' API servers and etcd members.
pub struct Roster {
    pub nodes: Vec<Node>,
    pub etcd_pods: Vec<Value>,
}

impl Roster {
    pub async fn of_all(api: &Api) -> Result<Self, ApiError> {
        Self::read(api, &Kind::Node.collection_path(None)).await
    }

    pub async fn of_control_planes(api: &Api) -> Result<Self, ApiError> {
        let nodes = Kind::Node.collection_path(None);
        Self::read(api, &format!("{nodes}?labelSelector={}", percent_encode(CONTROL_PLANE_ROLE)))
            .await
    }

    /// On a host with several interfaces, the address that it advertises may not be its Node's.
    async fn read(api: &Api, nodes: &str) -> Result<Self, ApiError> {
        let (nodes, api_pods, etcd_pods) = tokio::try_join!(
            api.list_as(nodes, Node::from_object),
            mirror_pods(api, Component::ApiServer),
            mirror_pods(api, Component::Etcd)
        )?;
        let mut roster = Self { nodes, etcd_pods };
        for node in &mut roster.nodes {
            let is_own = |pod: &&Value| pod["spec"]["nodeName"] == node.name.as_str();
            let advertised =
                api_pods.iter().filter(is_own).filter_map(api_address).map(|api| api.ip());
            let of_etcd =
                roster.etcd_pods.iter().filter(is_own).filter_map(|pod| etcd_url(pod)?.address());
            let more: BTreeSet<_> = advertised
                .chain(of_etcd)
                .filter(|address| !node.addresses.contains(address))
                .collect();
            node.addresses.extend(more);
        }
        Ok(roster)
    }

    /// Addresses where etcd may be. They only serve to fetch the member list, never to replace it.
    pub fn etcd_hints(&self) -> BTreeSet<EtcdUrl> {
        let planes = self.nodes.iter().filter(|node| node.is_control_plane());
        let guessed =
            planes.filter_map(|node| node.addresses.first().copied()).map(EtcdUrl::client);
        self.etcd_pods.iter().filter_map(etcd_url).chain(guessed).collect()
    }
}

pub async fn get(api: &Api, name: &NodeName) -> Result<Option<Node>, ApiError> {
    Ok(api.get(&ObjectRef::node(name)).await?.as_ref().and_then(Node::from_object))
}

pub async fn mirror_pods(api: &Api, component: Component) -> Result<Vec<Value>, ApiError> {
    let selector = percent_encode(&format!("tier=control-plane,component={component}"));
    api.list(&format!("{}?labelSelector={selector}", Kind::Pod.collection_path(Some(KUBE_SYSTEM))))
        .await
}

pub fn api_address(pod: &Value) -> Option<SocketAddr> {
    pod["metadata"]["annotations"][API_ENDPOINT_ANNOTATION].as_str()?.parse().ok()
}

fn etcd_url(pod: &Value) -> Option<EtcdUrl> {
    EtcdUrl::list(pod["metadata"]["annotations"][ETCD_URL_ANNOTATION].as_str()?).next()
}

pub fn lease(node: &NodeName) -> ObjectRef {
    ObjectRef::namespaced(Kind::Lease, LEASE_NAMESPACE, node.as_str())
}

pub async fn pod_objects(api: &Api, node: &NodeName) -> Result<Vec<(Value, Pod)>, ApiError> {
    let path =
        format!("/api/v1/pods?fieldSelector={}", percent_encode(&format!("spec.nodeName={node}")));
    api.list_as(&path, |object| Some((object.clone(), Pod::from_object(object)?))).await
}

pub async fn proxy_pods(api: &Api, node: &NodeName) -> Result<Vec<Value>, ApiError> {
    let pods = Kind::Pod.collection_path(Some(KUBE_SYSTEM));
    api.list(&format!(
        "{pods}?labelSelector=k8s-app%3Dkube-proxy&fieldSelector=spec.nodeName%3D{node}"
    ))
    .await
}

pub async fn kubeadm_config(api: &Api) -> Result<Value, ApiError> {
    Ok(api.get(&ObjectRef::system(Kind::ConfigMap, KUBEADM_CONFIG)).await?.unwrap_or_default())
}

/// The configuration in kubeadm-config. `port` is for an endpoint that names none.
pub fn cluster_config(map: &Value, port: u16) -> Result<ClusterConfig, Problem> {
    let stored = map["data"]["ClusterConfiguration"].as_str().unwrap_or_default();
    Ok(ClusterConfig::from_stored(stored, port)?.0)
}

/// The configuration in kubeadm-config, from an API server that may well be down.
pub(super) async fn probe_config(access: &ApiAccess) -> Result<ClusterConfig, Problem> {
    cluster_config(&kubeadm_config(&super::probing_api(access).await?).await?, DEFAULT_BIND_PORT)
}

/// One entry of a ConfigMap in kube-system.
pub async fn config_text(api: &Api, name: &str, key: &str) -> Result<Option<String>, ApiError> {
    let map = api.get(&ObjectRef::system(Kind::ConfigMap, name)).await?.unwrap_or_default();
    Ok(map["data"][key].as_str().map(String::from))
}

/// One YAML document of a ConfigMap, untyped, so that any kubeadm's version of it will do.
pub fn document(map: &Value, key: &str) -> Value {
    map["data"][key].as_str().and_then(|text| yaml::parse(text).ok()).unwrap_or_default()
}

pub async fn traces(api: &Api, node: &NodeName) -> Result<Traces, ApiError> {
    let lease = lease(node);
    let (mut pods, lease, config, agents) = tokio::try_join!(
        pod_objects(api, node),
        api.get(&lease),
        kubeadm_config(api),
        super::agent::lease(api)
    )?;
    // Only its finalizers' owners can end a pod that has been deleted with no grace period.
    pods.retain(|(object, _)| object["metadata"]["deletionGracePeriodSeconds"] != 0);
    Ok(Traces {
        pods: pods.into_iter().map(|(_, pod)| pod).collect(),
        has_lease: lease.is_some(),
        has_agent_entry: agents.is_some_and(|agents| agents.entry(node).is_some()),
        has_status_entry: !document(&config, "ClusterStatus")["apiEndpoints"][node.as_str()]
            .is_null(),
    })
}

/// When a kubelet last renewed its Lease, by its own clock or the API server's, whichever is later.
pub async fn last_renewal(api: &Api, node: &NodeName) -> Result<Option<Timestamp>, ApiError> {
    let lease = api.get(&lease(node)).await?.unwrap_or_default();
    let written = lease["metadata"]["managedFields"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|entry| &entry["time"]);
    Ok(written
        .chain([&lease["spec"]["renewTime"]])
        .filter_map(|time| time.as_str()?.parse().ok())
        .max())
}

/// How long a kubelet has been silent. A fast clock on this host must not make it seem longer, so
/// the present is no later than the latest renewal by any of `peers`.
pub async fn silence(
    api: &Api,
    node: &NodeName,
    peers: &[Node],
) -> Result<Option<Duration>, ApiError> {
    let Some(last) = last_renewal(api, node).await? else { return Ok(None) };
    let mut latest = last;
    for peer in peers {
        latest = latest.max(last_renewal(api, &peer.name).await?.unwrap_or(last));
    }
    Ok(Some(latest.min(Timestamp::now()).duration_since(last).try_into().unwrap_or_default()))
}

/// If in doubt it has none, since a certificate in the admins' group works either way.
pub async fn has_kubelet_client_binding(api: &Api) -> bool {
    api.get(&objects::kubelet_client_binding().reference()).await.is_ok_and(|found| found.is_some())
}
