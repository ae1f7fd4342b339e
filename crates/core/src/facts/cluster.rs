//! Facts from the Kubernetes API.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::codec::json::items;
use crate::config::{CONTROL_PLANE_ROLE, Taint};
use crate::kube::{KubernetesVersion, NodeName};

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: NodeName,
    pub created: Option<Timestamp>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub addresses: Vec<IpAddr>,
    /// Those of its addresses that are names.
    pub host_names: Vec<String>,
    pub pod_subnets: Vec<IpNet>,
    pub attached_volumes: Vec<String>,
    pub unschedulable: bool,
    pub ready: bool,
    /// Its Ready condition is Unknown: the kubelet has stopped reporting.
    pub is_silent: bool,
    /// When its kubelet last reported, by that host's clock.
    pub heartbeat: Option<Timestamp>,
    pub version: Option<KubernetesVersion>,
    pub boot_id: Option<String>,
    pub runs: Runs,
    /// The condition's message on why it cannot run every pod.
    pub trouble: Option<String>,
}

/// Which pods a node can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Runs {
    None,
    HostNetwork,
    All,
}

impl Node {
    pub fn from_object(object: &Value) -> Option<Self> {
        let [metadata, spec, status] = ["metadata", "spec", "status"].map(|part| &object[part]);
        let ready = items(&status["conditions"]).find(|condition| condition["type"] == "Ready");
        let no_network = items(&status["conditions"])
            .find(|it| it["type"] == "NetworkUnavailable" && it["status"] == "True");
        let complaint = ready.filter(|condition| condition["status"] != "True");
        let message =
            |condition: &Value| condition["message"].as_str().unwrap_or_default().to_owned();
        // The kubelet puts multiple errors into brackets.
        let runs = match complaint.map(message) {
            Some(text) if text.starts_with("container runtime network not ready") => {
                Runs::HostNetwork
            }
            None if ready.is_some() && no_network.is_some() => Runs::HostNetwork,
            None if ready.is_some() => Runs::All,
            _ => Runs::None,
        };
        Some(Self {
            version: read(&status["nodeInfo"]["kubeletVersion"]),
            boot_id: read(&status["nodeInfo"]["bootID"]),
            runs,
            trouble: complaint.or(no_network).map(message),
            name: read(&metadata["name"])?,
            labels: read(&metadata["labels"]).unwrap_or_default(),
            annotations: read(&metadata["annotations"]).unwrap_or_default(),
            taints: items(&spec["taints"]).filter_map(read).collect(),
            addresses: items(&status["addresses"])
                .filter_map(|item| read(&item["address"]))
                .collect(),
            host_names: items(&status["addresses"])
                .filter_map(|item| read::<String>(&item["address"]))
                .filter(|it| it.parse::<IpAddr>().is_err())
                .collect(),
            pod_subnets: items(&spec["podCIDRs"]).filter_map(read).collect(),
            attached_volumes: items(&status["volumesAttached"])
                .filter_map(|item| read(&item["name"]))
                .collect(),
            unschedulable: spec["unschedulable"] == true,
            ready: ready.is_some_and(|condition| condition["status"] == "True"),
            is_silent: ready.is_some_and(|condition| condition["status"] == "Unknown"),
            created: read(&metadata["creationTimestamp"]),
            heartbeat: ready.and_then(|condition| read(&condition["lastHeartbeatTime"])),
        })
    }

    pub fn is_control_plane(&self) -> bool {
        self.labels.contains_key(CONTROL_PLANE_ROLE)
    }

    /// Heartbeats are kept to the second.
    pub fn has_reported_since(&self, time: Timestamp) -> bool {
        self.heartbeat.is_some_and(|heartbeat| heartbeat.as_second() >= time.as_second())
    }
}

pub(super) fn read<T: DeserializeOwned>(value: &Value) -> Option<T> {
    T::deserialize(value).ok()
}
