//! Derives each host's configuration from the cluster file, and a file from a cluster.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{ClusterReport, HostReport, JoinCredentials};
use crate::Secret;
use crate::codec::merge;
use crate::codec::yaml;
use crate::config::Arg;
use crate::config::Taint;
use crate::config::document::{ApiVersion, Document};
use crate::config::file::{Kind, OWN_API};
use crate::config::hosts::{Listed, Role};
use crate::config::maintenance;
use crate::config::{CONTROL_PLANE_ROLE, ClusterFile, LiveConfig, compact};

impl ClusterFile {
    /// The file for `init` on this host.
    pub fn for_init(&self, host: &Listed, report: &HostReport) -> Secret {
        let mut init = self.registration(Kind::Init, host, report);
        init["localAPIEndpoint"]["advertiseAddress"] = json!(host.target.address);
        if init["bootstrapTokens"].is_null() {
            // Nobody is told this token.
            init["bootstrapTokens"] = json!([{"ttl": "15m"}]);
        }
        let others = [Kind::Cluster, Kind::Kubelet, Kind::KubeProxy, Kind::Own];
        let mut others = others.map(|kind| self.file.document(kind).value);
        // These name files on the workstation, which stores them itself.
        let [.., own] = &mut others;
        own.as_object_mut()
            .into_iter()
            .for_each(|it| it.retain(|key, _| !maintenance::FIELDS.contains(&key.as_str())));
        let documents = [&init].into_iter().chain(&others).filter(|it| !it.is_null());
        Secret::new(yaml::to_stream(documents))
    }

    /// The configuration that the cluster will store if this host creates it.
    pub fn created_by(&self, report: &HostReport) -> LiveConfig {
        let mut cluster = self.fresh.cluster.to_document();
        let is_given =
            self.file.document(Kind::Cluster).root().get("kubernetesVersion").text().is_some();
        if let Some(version) = report.kubelet_version.as_ref().filter(|_| !is_given) {
            cluster["kubernetesVersion"] = json!(version);
        }
        LiveConfig { cluster, kubelet: self.fresh.kubelet.document.clone() }
    }

    /// The JoinConfiguration for this host, which [`JoinCredentials::complete`] takes. `port` is the API servers'.
    pub fn for_join(&self, host: &Listed, report: &HostReport, port: u16) -> Value {
        if host.role == Role::Worker {
            return self.registration(Kind::Join, host, report);
        }
        let init = self.registration(Kind::Init, host, report);
        let port = init["localAPIEndpoint"]["bindPort"].as_u64().unwrap_or(port.into());
        let api = json!({"advertiseAddress": host.target.address, "bindPort": port});
        compact(json!({
            "apiVersion": init["apiVersion"],
            "kind": Kind::Join.name(),
            "nodeRegistration": init["nodeRegistration"],
            "patches": init["patches"],
            "timeouts": init["timeouts"],
        "skipPhases": self.skips(host.role, "maintenance").then_some(["maintenance"]),
            "controlPlane": {"localAPIEndpoint": api},
        }))
    }

    /// Without `--node-ip`, a kubelet takes the address of the default route's interface.
    fn registration(&self, kind: Kind, host: &Listed, report: &HostReport) -> Value {
        let Document { mut value, api_version, .. } = self.file.document(kind);
        value["apiVersion"] = api_version.to_string().into();
        value["kind"] = kind.name().into();
        value["nodeRegistration"]["name"] = json!(host.target.name);
        let (address, registration) = (host.target.address, &mut value["nodeRegistration"]);
        let is_other =
            report.addresses.contains(&address) && report.default_address != Some(address);
        let own = Vec::from_iter(
            host.kubelet_args.iter().cloned().chain(is_other.then(|| Arg::new("node-ip", address))),
        );
        if api_version == ApiVersion::V1beta3 {
            own.iter()
                .for_each(|arg| registration["kubeletExtraArgs"][&arg.name] = json!(arg.value));
        } else if !own.is_empty() {
            let mut all = self.inherited_kubelet_args(host.role);
            all.retain(|arg| Arg::last(&own, &arg.name).is_none());
            registration["kubeletExtraArgs"] = json!([all, own].concat());
        }
        // A control plane has a taint from the start, which keeps pods off until it has the rest.
        if host.role == Role::Worker && !host.taints.is_empty() {
            let mut all = Vec::<Taint>::deserialize(&registration["taints"]).unwrap_or_default();
            all.retain(|taint| host.taints.iter().all(|own| own.slot() != taint.slot()));
            registration["taints"] = json!([all, host.taints.clone()].concat());
        }
        value
    }

    /// A file that matches this cluster.
    pub fn export(cluster: &ClusterReport) -> String {
        let is_systems = |key: &str| {
            let prefix = key.split_once('/').map_or("", |(prefix, _)| prefix);
            let is_role = prefix == "node-role.kubernetes.io" && key != CONTROL_PLANE_ROLE;
            (prefix.ends_with("kubernetes.io") || prefix.ends_with("k8s.io")) && !is_role
        };
        let mut nodes = Vec::from_iter(&cluster.nodes);
        nodes.sort_by_key(|node| node.role == Role::Worker);
        let hosts = nodes.into_iter().map(|node| {
            let mut labels = node.labels.clone();
            labels.retain(|key, _| !is_systems(key));
            let taints = Vec::from_iter(node.taints.iter().filter(|it| !is_systems(&it.key)));
            let args = cluster.applied.kubelet_args(&node.name);
            compact(json!({
                "name": node.name,
                "address": node.addresses.first(),
                "role": node.role,
                "labels": Some(labels).filter(|labels| !labels.is_empty()),
            "taints": Some(taints).filter(|it| !it.is_empty()),
            "kubeletExtraArgs": Some(args).filter(|it| !it.is_empty()),
            }))
        });
        let mut own = cluster.agent.to_document();
        merge::lay_over(&mut own, &cluster.maintenance.to_document());
        (own["apiVersion"], own["hosts"]) = (OWN_API.into(), hosts.collect());
        let documents = [&own, &cluster.stored.cluster, &cluster.stored.kubelet, &cluster.proxy];
        yaml::to_stream(documents.into_iter().filter(|it| !it.is_null()))
    }
}

impl JoinCredentials {
    /// The file for `join`, from a configuration that lacks only its discovery.
    pub fn complete(&self, mut join: Value) -> Secret {
        join["discovery"] = json!({"bootstrapToken": {
            "apiServerEndpoint": self.endpoint, "token": self.token, "caCertHashes": self.pins,
        }});
        if join["controlPlane"].is_object() {
            join["controlPlane"]["certificateKey"] = json!(self.certificate_key);
        }
        Secret::new(yaml::to_string(&join))
    }
}
