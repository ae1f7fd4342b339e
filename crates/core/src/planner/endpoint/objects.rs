//! The cluster's objects that name the endpoint. They are edited as plain documents, so that
//! whatever any kubeadm or operator has put into them stays.

use serde_json::{Value, json};

use crate::codec::yaml;
use crate::kube::{HostPort, KUBE_PUBLIC, Kind, ObjectRef};
use crate::render::kubeconfig::Kubeconfig;
use crate::render::objects::{CLUSTER_INFO, GENERATED_HASH, KUBEADM_CONFIG, generated_hash};
use crate::{Problem, problem};

const PROXY: &str = "kube-proxy";
const PROXY_KUBECONFIG: &str = "kubeconfig.conf";
/// In kube-proxy's pod template, where a change makes the DaemonSet replace its pods.
const ROLLOUT_ANNOTATION: &str = "kubetide.dev/endpoint";

/// Each is null if it does not exist, or was not read.
#[derive(Clone, Debug, Default)]
pub struct Objects {
    pub kubeadm_config: Value,
    pub cluster_info: Value,
    pub proxy_config: Value,
    pub proxy: Value,
}

/// What it does, in words; the object; and the merge patch.
type Patch = (String, ObjectRef, Value);

impl Objects {
    /// In the order of the fields.
    pub fn references() -> [ObjectRef; 4] {
        [
            ObjectRef::system(Kind::ConfigMap, KUBEADM_CONFIG),
            ObjectRef::namespaced(Kind::ConfigMap, KUBE_PUBLIC, CLUSTER_INFO),
            ObjectRef::system(Kind::ConfigMap, PROXY),
            ObjectRef::system(Kind::DaemonSet, PROXY),
        ]
    }

    pub fn endpoint(&self, default_port: u16) -> Option<HostPort> {
        stored_endpoint(&self.configuration().ok()?, default_port)
    }

    /// kubeadm-config comes last: until it has changed, a second run knows that the rest is due.
    pub(super) fn patches(&self, endpoint: &HostPort, is_new: bool) -> Result<Vec<Patch>, Problem> {
        let [config, info, proxy_config, _] = Self::references();
        let point = |object: ObjectRef, patch| {
            (format!("point {} at {endpoint}", object.name), object, patch)
        };
        let mut patches = Vec::new();
        if let Some(text) = redirected(&self.cluster_info["data"]["kubeconfig"], endpoint, true) {
            patches.push(point(info, json!({"data": {"kubeconfig": text}})));
        }
        let proxy_kubeconfig = &self.proxy_config["data"][PROXY_KUBECONFIG];
        let proxy_patch =
            redirected(proxy_kubeconfig, endpoint, false).map(|text| self.proxy_patch(text));
        let follows = proxy_patch.is_some()
            || is_new && server_of(proxy_kubeconfig).as_ref() == Some(endpoint);
        patches.extend(proxy_patch.map(|patch| point(proxy_config, patch)));
        let rolled_to =
            &self.proxy["spec"]["template"]["metadata"]["annotations"][ROLLOUT_ANNOTATION];
        if follows && self.proxy.is_object() && *rolled_to != json!(endpoint) {
            patches.push(restart_proxy(endpoint));
        }
        if is_new {
            let text = self.configuration_with(endpoint)?;
            patches.push(point(config, json!({"data": {"ClusterConfiguration": text}})));
        }
        Ok(patches)
    }

    pub fn proxy_uses_local_endpoint(&self) -> Option<bool> {
        server_of(&self.proxy_config["data"][PROXY_KUBECONFIG]).map(|it| it.is_local_endpoint())
    }

    /// To the local endpoint, or back from it.
    pub fn switch_proxy(&self, to: &HostPort) -> Vec<Patch> {
        let [.., map, _] = Self::references();
        let text = self.proxy_config["data"][PROXY_KUBECONFIG].as_str();
        let Some(kubeconfig) = text.and_then(|it| Kubeconfig::parse(it).ok()) else {
            return Vec::new();
        };
        let is_due = kubeconfig.uses_local_endpoint() != to.is_local_endpoint();
        let switched = if to.is_local_endpoint() {
            kubeconfig.with_local_endpoint()
        } else {
            kubeconfig.with_server(&to.url())
        };
        let mut patches = Vec::from_iter(is_due.then(|| {
            (
                format!("point {PROXY} at {to}"),
                map,
                self.proxy_patch(switched.to_yaml().expose().into()),
            )
        }));
        // Pods that have never been restarted for an endpoint have the cluster's.
        let rolled_to =
            self.proxy["spec"]["template"]["metadata"]["annotations"][ROLLOUT_ANNOTATION].as_str();
        let in_use = rolled_to
            .and_then(|it| HostPort::with_default_port(it, to.port).ok())
            .or(self.endpoint(to.port));
        let is_behind = in_use.is_some_and(|it| it.is_local_endpoint()) != to.is_local_endpoint();
        patches
            .extend((self.proxy.is_object() && (is_due || is_behind)).then(|| restart_proxy(to)));
        patches
    }

    fn configuration(&self) -> Result<Value, Problem> {
        let text = self.kubeadm_config["data"]["ClusterConfiguration"].as_str().unwrap_or_default();
        let is_whole = |document: &Value| {
            document.is_object()
                && (document["apiServer"].is_object() || document["apiServer"].is_null())
        };
        yaml::parse(text).ok().filter(is_whole).ok_or_else(|| {
            problem!(InvalidConfig, "the ConfigMap kube-system/kubeadm-config has no ClusterConfiguration that can be read")
        })
    }

    fn configuration_with(&self, endpoint: &HostPort) -> Result<String, Problem> {
        let mut document = self.configuration()?;
        redirect(&mut document, endpoint);
        Ok(yaml::to_string(&document))
    }

    /// A hash that matched the old data must match the new, or kubeadm stops upgrading it.
    fn proxy_patch(&self, kubeconfig: String) -> Value {
        let hash = |data: &Value| {
            let values = data.as_object().into_iter().flat_map(|data| data.values());
            generated_hash(values.filter_map(|value| value.as_str().map(String::from)))
        };
        let mut data = self.proxy_config["data"].clone();
        let was_generated =
            self.proxy_config["metadata"]["annotations"][GENERATED_HASH] == hash(&data);
        let mut patch = json!({"data": {PROXY_KUBECONFIG: kubeconfig}});
        data[PROXY_KUBECONFIG] = kubeconfig.into();
        if was_generated {
            patch["metadata"] = json!({"annotations": {GENERATED_HASH: hash(&data)}});
        }
        patch
    }
}

/// The endpoint in a ClusterConfiguration of any version.
pub fn stored_endpoint(document: &Value, default_port: u16) -> Option<HostPort> {
    HostPort::with_default_port(document["controlPlaneEndpoint"].as_str()?, default_port).ok()
}

/// Gives a ClusterConfiguration this endpoint. The old one is added to `certSANs`, so that
/// later control planes answer to it too.
pub fn redirect(document: &mut Value, endpoint: &HostPort) {
    let old = stored_endpoint(document, endpoint.port);
    if let Some(old) = old.filter(|old| old.host != endpoint.host) {
        let mut names = document["apiServer"]["certSANs"].as_array().cloned().unwrap_or_default();
        names.extend(Some(json!(old.host)).filter(|name| !names.contains(name)));
        document["apiServer"]["certSANs"] = names.into();
    }
    document["controlPlaneEndpoint"] = json!(endpoint);
}

fn restart_proxy(endpoint: &HostPort) -> Patch {
    let [.., proxy] = Objects::references();
    let template = json!({"metadata": {"annotations": {ROLLOUT_ANNOTATION: endpoint}}});
    ("restart kube-proxy, a node at a time".into(), proxy, json!({"spec": {"template": template}}))
}

fn server_of(kubeconfig: &Value) -> Option<HostPort> {
    HostPort::from_url(Kubeconfig::parse(kubeconfig.as_str()?).ok()?.server()).ok()
}

/// `None` if it needs no change, or goes through a proxy on each host.
fn redirected(kubeconfig: &Value, endpoint: &HostPort, leaves_local: bool) -> Option<String> {
    let follows = |server: &HostPort| {
        !server.host.is_loopback() || leaves_local && server.is_local_endpoint()
    };
    server_of(kubeconfig).filter(|server| server != endpoint && follows(server))?;
    let changed = Kubeconfig::parse(kubeconfig.as_str()?).ok()?.with_server(&endpoint.url());
    Some(changed.to_yaml().expose().to_owned())
}
