//! `upgrade plan`: what each component runs, and what it would run.

use serde::Serialize;
use serde_json::Value;

use super::Goal;
use crate::facts::StaticPod;
use crate::kube::Addon;
use crate::kube::{Component, ImageRef, KubernetesVersion, NodeName};
use crate::render::images;

/// Serialises as in kubeadm's UpgradePlan.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub name: &'static str,
    pub current_version: String,
    pub new_version: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_name: Option<NodeName>,
}

pub const KUBELET: &str = "kubelet";

/// `pods` are the mirror pods of each component.
pub fn rows(goal: &Goal, pods: &[(Component, Vec<Value>)]) -> Vec<Row> {
    let to = goal.cluster.kubernetes_version.to_string();
    let tag = |image: &ImageRef| image.tag().unwrap_or_default().to_owned();
    let mut rows = Vec::from_iter(goal.live.nodes.iter().map(|node| Row {
        name: KUBELET,
        current_version: node.version.as_ref().map(ToString::to_string).unwrap_or_default(),
        new_version: to.clone(),
        node_name: Some(node.name.clone()),
    }));
    let static_row = |component: Component, pod: &Value| {
        let current = tag(&StaticPod::from_mirror(pod.clone()).image_ref()?);
        let version = |tag: &str| tag.parse::<KubernetesVersion>().ok();
        let new_version = match goal.cluster.etcd.local() {
            _ if component != Component::Etcd => to.clone(),
            Some(local) if goal.upgrade.config.upgrades_etcd => {
                let wanted = tag(&images::etcd(&goal.cluster, local));
                if version(&wanted).is_some_and(|it| Some(it) < version(&current)) {
                    current.clone()
                } else {
                    wanted
                }
            }
            _ => return None,
        };
        let node_name = pod["spec"]["nodeName"].as_str()?.parse().ok();
        Some(Row { name: component.name(), current_version: current, new_version, node_name })
    };
    let statics = pods
        .iter()
        .flat_map(|(component, pods)| pods.iter().filter_map(|pod| static_row(*component, pod)));
    let (etcd, servers): (Vec<_>, Vec<_>) =
        statics.partition(|row| row.name == Component::Etcd.name());
    let addons = Addon::ALL.into_iter().filter_map(|addon| {
        let (current, wanted) = addon.images(goal)?;
        let name = if addon == Addon::CoreDns { "CoreDNS" } else { "kube-proxy" };
        Some(Row {
            name,
            current_version: tag(&current),
            new_version: tag(&wanted),
            node_name: None,
        })
    });
    rows.extend(servers.into_iter().chain(addons).chain(etcd));
    rows
}
