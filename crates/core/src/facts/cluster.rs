//! Facts from the Kubernetes API.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config::{CONTROL_PLANE_ROLE, Taint};
use crate::names::NodeName;

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: NodeName,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub addresses: Vec<IpAddr>,
    pub pod_subnets: Vec<IpNet>,
    pub ready: bool,
    /// When its kubelet last reported, by that host's clock.
    pub heartbeat: Option<Timestamp>,
}

impl Node {
    pub fn from_object(object: &Value) -> Option<Self> {
        let items =
            |pointer| object.pointer(pointer).and_then(Value::as_array).into_iter().flatten();
        let ready = items("/status/conditions").find(|condition| condition["type"] == "Ready");
        Some(Self {
            name: read(&object["metadata"]["name"])?,
            labels: read(&object["metadata"]["labels"]).unwrap_or_default(),
            annotations: read(&object["metadata"]["annotations"]).unwrap_or_default(),
            taints: items("/spec/taints").filter_map(read).collect(),
            addresses: items("/status/addresses")
                .filter_map(|item| read(&item["address"]))
                .collect(),
            pod_subnets: items("/spec/podCIDRs").filter_map(read).collect(),
            ready: ready.is_some_and(|condition| condition["status"] == "True"),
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

fn read<T: DeserializeOwned>(value: &Value) -> Option<T> {
    T::deserialize(value).ok()
}
