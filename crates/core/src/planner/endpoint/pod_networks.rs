//! Where pod networks keep the API server's address. They belong to their installers, which would
//! undo an edit, so they are only listed.

use serde_json::Value;

use crate::codec::json::items;
use crate::kube::Host;

const VARIABLE: &str = "KUBERNETES_SERVICE_HOST";

/// A ConfigMap's name, in any namespace, and the setting in it.
pub const CONFIG_MAPS: [(&str, &str); 5] = [
    ("kubernetes-services-endpoint", VARIABLE),
    ("cilium-config", "k8s-api-server"),
    ("kube-router-cfg", "server"),
    ("antrea-config", "kubeAPIServerOverride"),
    ("ovn-config", "k8s_apiserver"),
];

/// The setting of a DaemonSet or a Deployment that names another server than `host`.
pub fn in_workload(kind: &str, workload: &Value, host: &Host) -> Option<String> {
    let pod = &workload["spec"]["template"]["spec"];
    let containers = ["initContainers", "containers"].into_iter().flat_map(|key| items(&pod[key]));
    let variables = containers.flat_map(|container| items(&container["env"]));
    let mut values =
        variables.filter(|it| it["name"] == VARIABLE).filter_map(|it| it["value"].as_str());
    let value = values.find(|value| is_stale(value, host))?;
    Some(format!("{kind} {}: {VARIABLE}={value}", name(workload)))
}

pub fn in_config_map(map: &Value, setting: &str, host: &Host) -> Option<String> {
    let data = map["data"].as_object()?;
    let mut values = data.iter().flat_map(|(key, text)| {
        let lines = text.as_str().unwrap_or_default().lines();
        lines.filter_map(move |line| match key.starts_with(setting) {
            true => Some(line),
            false => line.trim().strip_prefix(setting)?.strip_prefix(':'),
        })
    });
    let value = values.find(|value| is_stale(value, host))?;
    Some(format!("ConfigMap {}: {setting}={}", name(map), value.trim()))
}

fn is_stale(value: &str, endpoint: &Host) -> bool {
    let address = value.trim().trim_matches(['"', '\'']).trim_start_matches("https://");
    let parsed = crate::kube::split_host_port(address.trim_end_matches('/'));
    !address.is_empty() && !parsed.is_ok_and(|(host, _)| host == *endpoint || host.is_loopback())
}

fn name(object: &Value) -> String {
    let part = |key| object["metadata"][key].as_str().unwrap_or_default();
    format!("{}/{}", part("namespace"), part("name"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_settings_that_name_another_server_are_listed() {
        let host = "10.0.0.10".parse().unwrap();
        let found = |data, setting| {
            in_config_map(
                &json!({"metadata": {"namespace": "n", "name": "m"}, "data": data}),
                setting,
                &host,
            )
        };
        assert_eq!(
            found(json!({VARIABLE: "10.0.0.1"}), VARIABLE).unwrap(),
            "ConfigMap n/m: KUBERNETES_SERVICE_HOST=10.0.0.1"
        );
        assert!(
            found(json!({"kubeconfig": "clusters:\n  server: https://10.0.0.100:6443"}), "server")
                .is_some()
        );
        for fine in ["https://10.0.0.10:6443", "localhost:7445", "\"\""] {
            assert_eq!(
                found(json!({"agent.conf": format!("server: {fine}\n#server: old")}), "server"),
                None
            );
        }
    }
}
