//! Derives each host's configuration, and an existing cluster's, from the cluster file.

use serde_json::{Value, json};

use super::document::{ApiVersion, Document};
use super::file::{Kind, OWN_API};
use super::{AgentConfig, ClusterFile, LiveConfig, agent, cluster, migrate, validate};
use crate::fleet::{ClusterReport, HostReport, JoinCredentials, Listed, Role};
use crate::{Problem, Secret, merge, yaml};

/// kubeadm stores a KubeletConfiguration without these where they are zero, which is their default.
const DROPPED_ZEROS: [&str; 3] = ["protectKernelDefaults", "readOnlyPort", "serverTLSBootstrap"];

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
        let others = others.map(|kind| self.file.document(kind).value);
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
        super::compact(json!({
            "apiVersion": init["apiVersion"],
            "kind": Kind::Join.name(),
            "nodeRegistration": init["nodeRegistration"],
            "patches": init["patches"],
            "timeouts": init["timeouts"],
            "controlPlane": {"localAPIEndpoint": api},
        }))
    }

    /// Without `--node-ip`, a kubelet takes the address of the default route's interface.
    fn registration(&self, kind: Kind, host: &Listed, report: &HostReport) -> Value {
        let Document { mut value, api_version, .. } = self.file.document(kind);
        value["apiVersion"] = api_version.to_string().into();
        value["kind"] = kind.name().into();
        value["nodeRegistration"]["name"] = json!(host.target.name);
        let address = host.target.address;
        if report.addresses.contains(&address) && report.default_address != Some(address) {
            let args = &mut value["nodeRegistration"]["kubeletExtraArgs"];
            if api_version == ApiVersion::V1beta3 {
                args["node-ip"] = json!(address);
            } else {
                let given = args.as_array().into_iter().flatten().cloned();
                *args = given.chain([json!({"name": "node-ip", "value": address})]).collect();
            }
        }
        value
    }

    /// The stored configuration, with the file's settings merged over it.
    pub fn lay_over(&self, stored: &LiveConfig, port: u16) -> Result<LiveConfig, Problem> {
        let mut merged = self.file.document(Kind::Cluster);
        let patch = migrate::with_listed_args(&merged)?;
        (merged.value, merged.api_version) = (stored.cluster.clone(), ApiVersion::V1beta4);
        merge::lay_over(&mut merged.value, &patch);
        let root = merged.root();
        let version = root.get("kubernetesVersion").parse()?;
        let version =
            version.map_or_else(|| Ok::<_, Problem>(stored.read()?.kubernetes_version), Ok)?;
        let mut config = cluster::read(&root, version, port)?;
        let floating = self.fresh.agent.address().map(|address| (address, port));
        let floating = floating.map(|pair| std::net::SocketAddr::from(pair).into());
        config.control_plane_endpoint = config.control_plane_endpoint.or(floating);
        // A running cluster's invalid settings are no reason to reject a file that changes nothing.
        if config.to_document() != stored.cluster {
            validate::cluster(&config, &root).into_iter().next().map_or(Ok(()), Err)?;
        }

        let mut kubelet = stored.kubelet.clone();
        if let Value::Object(mut patch) = self.file.document(Kind::Kubelet).value {
            let is_dropped = |key: &str, value: &Value| {
                DROPPED_ZEROS.contains(&key)
                    && kubelet[key].is_null()
                    && (*value == 0 || *value == false)
            };
            patch.retain(|key, value| key != "rotateCertificates" && !is_dropped(key, value));
            merge::lay_over(&mut kubelet, &patch.into());
        }
        Ok(LiveConfig { cluster: config.to_document(), kubelet })
    }

    pub fn lay_over_agent(&self, stored: &AgentConfig) -> Result<AgentConfig, Problem> {
        let mut merged = self.file.document(Kind::Own);
        let patch = std::mem::replace(&mut merged.value, stored.to_document());
        merge::lay_over(&mut merged.value, &patch);
        agent::read(&merged.root())
    }

    /// One line for each field in which the file's KubeProxyConfiguration differs from the stored
    /// one.
    pub fn proxy_differences(&self, stored: &Value) -> Vec<String> {
        let (patch, mut merged) = (self.file.document(Kind::KubeProxy).value, stored.clone());
        if patch.is_null() || stored.is_null() {
            return Vec::new();
        }
        merge::lay_over(&mut merged, &patch);
        let flat = |it: &Value| super::settings::flatten(&json!({Kind::KubeProxy.name(): it}));
        super::differences(&flat(stored), &flat(&merged)).into_values().collect()
    }

    /// A file that matches this cluster.
    pub fn export(cluster: &ClusterReport) -> String {
        let is_systems = |key: &str| {
            let prefix = key.split_once('/').map_or("", |(prefix, _)| prefix);
            let is_role = prefix == "node-role.kubernetes.io" && key != super::CONTROL_PLANE_ROLE;
            (prefix.ends_with("kubernetes.io") || prefix.ends_with("k8s.io")) && !is_role
        };
        let mut nodes = Vec::from_iter(&cluster.nodes);
        nodes.sort_by_key(|node| node.role == Role::Worker);
        let hosts = nodes.into_iter().map(|node| {
            let mut labels = node.labels.clone();
            labels.retain(|key, _| !is_systems(key));
            super::compact(json!({
                "name": node.name,
                "address": node.addresses.first(),
                "role": node.role,
                "labels": Some(labels).filter(|labels| !labels.is_empty()),
            }))
        });
        let mut own = cluster.agent.to_document();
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
