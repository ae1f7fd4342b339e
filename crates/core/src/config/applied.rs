//! What earlier runs of `apply` have set. What of that the file no longer has goes back to its default.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::file::Kind;
use super::hosts::Listed;
use super::{Arg, ClusterFile, Taint, migrate};
use crate::codec::merge;
use crate::kube::NodeName;

/// Without these in the file, the cluster keeps what it has: they follow from fields that cannot
/// change, or have no default that a running cluster could take.
const LASTING: [&str; 19] = [
    "/cluster/caCertificateValidityPeriod",
    "/cluster/certificatesDir",
    "/cluster/clusterName",
    "/cluster/controlPlaneEndpoint",
    "/cluster/encryptionAlgorithm",
    "/cluster/etcd/external",
    "/cluster/etcd/local/dataDir",
    "/cluster/etcd/local/imageTag",
    "/cluster/featureGates",
    "/cluster/kubernetesVersion",
    "/cluster/networking",
    "/kubelet/cgroupDriver",
    "/kubelet/clusterDNS",
    "/kubelet/clusterDomain",
    "/kubelet/staticPodPath",
    "/own/encryptSecrets",
    "/own/floatingAddress/address",
    "/proxy/bindAddress",
    "/proxy/clusterCIDR",
];

/// The file's documents as `cluster`, `kubelet`, `proxy` and `own`, and under `hosts` what it has
/// for each of those.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Applied(Value);

impl Applied {
    pub fn of(file: &ClusterFile) -> Self {
        let document = |kind| file.file.document(kind);
        let host = |Listed { target, labels, taints, kubelet_args, .. }: &Listed| {
            let labels = Value::from_iter(
                labels.iter().filter(|(_, value)| value.is_some()).map(|(key, _)| (key, true)),
            );
            let taints = Value::from_iter(taints.iter().map(|taint| (taint.slot(), true)));
            let args = (!kubelet_args.is_empty()).then_some(kubelet_args);
            (
                target.name.to_string(),
                json!({"labels": labels, "taints": taints, "kubeletExtraArgs": args}),
            )
        };
        let mut all = json!({
            "cluster": migrate::with_listed_args(&document(Kind::Cluster)).unwrap_or_default(),
            "kubelet": document(Kind::Kubelet).value,
            "proxy": document(Kind::KubeProxy).value,
            "own": document(Kind::Own).value,
            "hosts": Value::from_iter(file.hosts.iter().map(host)),
        });
        let headers = ["cluster", "kubelet", "proxy", "own"]
            .into_iter()
            .flat_map(|it| ["apiVersion", "kind"].map(|key| format!("/{it}/{key}")));
        for pointer in headers.chain(LASTING.map(String::from)) {
            all.pointer_mut(&pointer).map(Value::take);
        }
        Self(without_empty(&all))
    }

    /// What is recorded while a run is between the two.
    #[must_use]
    pub fn and(&self, newer: &Self) -> Self {
        let mut both = self.0.clone();
        if !newer.0.is_null() {
            merge::lay_over(&mut both, &newer.0);
        }
        Self(both)
    }

    /// `stored`, with what `now` no longer has of this document as it is in `default`.
    pub(super) fn revert(
        &self,
        document: &str,
        now: &Self,
        stored: &Value,
        default: &Value,
    ) -> Value {
        let last = &self.0[document];
        merge::carry(
            last,
            &without_empty(&reverted(last, &now.0[document], stored, default)),
            stored,
        )
    }

    pub(super) fn has_own(&self, field: &str) -> bool {
        !self.0["own"][field].is_null()
    }

    pub fn labels(&self, host: &NodeName) -> impl Iterator<Item = &String> {
        self.0["hosts"][host.as_str()]["labels"].as_object().into_iter().flat_map(|it| it.keys())
    }

    pub fn has_taint(&self, host: &NodeName, taint: &Taint) -> bool {
        self.0["hosts"][host.as_str()]["taints"][taint.slot()] == true
    }

    pub fn kubelet_args(&self, host: &NodeName) -> Vec<Arg> {
        Vec::deserialize(&self.0["hosts"][host.as_str()]["kubeletExtraArgs"]).unwrap_or_default()
    }
}

/// What the cluster does not have as it was recorded was rolled back, or has been changed by someone else.
fn reverted(last: &Value, now: &Value, stored: &Value, default: &Value) -> Value {
    let is_stored = || {
        let mut laid = stored.clone();
        merge::lay_over(&mut laid, last);
        laid == *stored
    };
    match last {
        Value::Object(members) => members
            .iter()
            .map(|(key, it)| (key, reverted(it, &now[key], &stored[key], &default[key])))
            .collect(),
        Value::Array(items) if now.is_null() => {
            let has = |item: &Value| {
                stored.as_array().is_some_and(|all| all.iter().any(|it| merge::contains(it, item)))
            };
            let left = Vec::from_iter(items.iter().filter(|item| !has(item)).cloned());
            if left.is_empty() { default.clone() } else { left.into() }
        }
        _ if now.is_null() && !last.is_null() && is_stored() => default.clone(),
        _ => last.clone(),
    }
}

fn without_empty(value: &Value) -> Value {
    let Some(members) = value.as_object() else {
        return if value == "" { Value::Null } else { value.clone() };
    };
    let kept = members.iter().map(|(key, it)| (key.clone(), without_empty(it)));
    let kept = serde_json::Map::from_iter(kept.filter(|(_, it)| !it.is_null()));
    if kept.is_empty() { Value::Null } else { kept.into() }
}
