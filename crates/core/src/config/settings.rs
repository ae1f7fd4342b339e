//! A configuration flattened to field paths, for showing how two runs differ.

use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::net::SocketAddr;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{InitConfig, JoinConfig, NodeRegistration};

impl InitConfig {
    /// What shapes the host or the cluster. Equal for configurations that mean the same.
    pub fn settings(&self) -> BTreeMap<String, String> {
        flatten(&json!({
            "ClusterConfiguration": self.cluster.to_document(),
            "Cluster": self.agent.to_document(),
            "InitConfiguration": {
                "localAPIEndpoint": endpoint(self.api),
                "nodeRegistration": node(&self.node),
                "patches": self.patches.contents.digest(),
            },
            "KubeletConfiguration": self.kubelet.document,
            "KubeProxyConfiguration": self.proxy.document,
        }))
    }
}

impl JoinConfig {
    /// What shapes the host. Equal for configurations that mean the same.
    pub fn settings(&self) -> BTreeMap<String, String> {
        let api = self.control_plane.as_ref().map(|control_plane| endpoint(control_plane.api));
        flatten(&json!({"JoinConfiguration": {
            "caCertPath": self.ca_cert_path.to_string_lossy(),
            "controlPlane": {"localAPIEndpoint": api},
            "nodeRegistration": node(&self.node),
            "patches": self.patches.contents.digest(),
        }}))
    }
}

fn endpoint(api: SocketAddr) -> Value {
    json!({"advertiseAddress": api.ip(), "bindPort": api.port()})
}

fn node(node: &NodeRegistration) -> Value {
    let mut taints: Vec<_> = node.taints.iter().map(ToString::to_string).collect();
    taints.sort();
    json!({
        "name": node.name,
        "criSocket": node.cri_socket.as_str().replace("///run/", "///var/run/"),
        "taints": taints,
        "kubeletExtraArgs": node.kubelet_extra_args,
    })
}

type Settings = BTreeMap<String, String>;

/// A line for each field that differs.
pub(crate) fn differences(was: &Settings, now: &Settings) -> Settings {
    let show = |value: Option<&String>| value.map_or("unset".into(), |value| format!("{value:?}"));
    let line = |field: &String| match may_be_secret(field) {
        true => format!("{field}: differs"),
        false => format!("{field}: was {}, now {}", show(was.get(field)), show(now.get(field))),
    };
    changed(was, now).map(|field| (field.clone(), line(field))).collect()
}

/// The same as the lines of a diff, for documents by their kinds.
pub fn diff(was: &Value, now: &Value) -> Vec<String> {
    let (was, now) = (flatten(was), flatten(now));
    let line = |sign, field: &String, value: &String| {
        format!("{sign} {field}: {}", if may_be_secret(field) { "<hidden>" } else { value })
    };
    let lines = |field| {
        [('-', &was), ('+', &now)].map(|(sign, side)| Some(line(sign, field, side.get(field)?)))
    };
    changed(&was, &now).flat_map(lines).flatten().collect()
}

fn changed<'a>(was: &'a Settings, now: &'a Settings) -> impl Iterator<Item = &'a String> {
    BTreeSet::from_iter(was.keys().chain(now.keys()))
        .into_iter()
        .filter(|field| was.get(*field) != now.get(*field))
}

fn may_be_secret(field: &str) -> bool {
    ["env", "key", "password", "secret", "token"]
        .iter()
        .any(|word| field.to_lowercase().contains(word))
}

pub(super) fn flatten(kinds: &Value) -> BTreeMap<String, String> {
    let mut settings = BTreeMap::new();
    for (kind, fields) in kinds.as_object().into_iter().flatten() {
        let fields = fields.as_object().into_iter().flatten();
        for (name, value) in fields.filter(|(name, _)| *name != "apiVersion" && *name != "kind") {
            add(&mut settings, format!("{kind}.{name}"), value);
        }
    }
    settings
}

fn add(settings: &mut BTreeMap<String, String>, path: String, value: &Value) {
    let text = match value {
        Value::Null => return,
        Value::Object(members) => {
            return members.iter().for_each(|(k, v)| add(settings, format!("{path}.{k}"), v));
        }
        // Keyed by name, so that the order of a list does not tell it from v1beta3's map.
        Value::Array(items) => {
            for item in items {
                match (item["name"].as_str(), item.get("value")) {
                    (Some(name), Some(value)) => add(settings, format!("{path}.{name}"), value),
                    (Some(name), None) => add(settings, format!("{path}.{name}"), item),
                    (None, _) => add(settings, path.clone(), item),
                }
            }
            return;
        }
        Value::String(text) if may_hold_secret(&path, text) => {
            format!("<hidden {}>", hex::encode(&Sha256::digest(text)[..4]))
        }
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    settings.entry(path).and_modify(|earlier| *earlier += &format!(", {text}")).or_insert(text);
}

/// Settings are shown to the user, and these places are where people put credentials.
fn may_hold_secret(path: &str, text: &str) -> bool {
    let url_with_user = text.contains("://") && text.contains('@');
    let path = path.to_ascii_lowercase();
    url_with_user
        || [".extraenvs.", "urlheader", "url-header"].iter().any(|part| path.contains(part))
        || ["secret", "password", "token"].iter().any(|word| path.ends_with(word))
}
