//! What a tool made, as named traits, without what is random or depends on the time.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use kubetide_lab::fixtures::TOKEN;
use kubetide_lab::{Host, cluster};
use serde_json::{Value, json};

pub type Portrait = BTreeMap<String, String>;

const MODES: &str = r#"
    find /etc/kubernetes /var/lib/kubelet/*.{yaml,env} -printf '%p %y %m %u:%g\n'
    find /var/lib -maxdepth 1 \( -name kubelet -o -name etcd \) -printf '%p %y %m %u:%g\n'"#;
/// Reads a certificate on standard input.
const CERTIFICATE: &str = r#"
    pem=$(cat)
    field() { openssl x509 -noout "$@" <<<"$pem"; }
    seconds() { date -d "$(field "$1" | cut -d= -f2)" +%s; }
    field -text -certopt no_serial,no_validity,no_sigdump | grep -Ev '^ *([0-9a-fA-F]{2}:)*[0-9a-fA-F]{2}:?$'
    echo "Lifetime: $(( ($(seconds -enddate) - $(seconds -startdate)) / 60 )) minutes""#;
/// The API server and the controller manager make these.
const NOT_THE_TOOLS: [&str; 3] = [
    "kube-root-ca.crt",
    "extension-apiserver-authentication",
    "kube-apiserver-legacy-service-account-token-tracking",
];

pub fn of_files(host: &Host) -> Result<Portrait> {
    let mut portrait = Portrait::new();
    for line in host.sh(MODES)?.lines() {
        let (path, mode) = line.split_once(' ').context("find printed no mode")?;
        let name = format!("{}:{path}", host.name());
        portrait.insert(format!("{name} mode"), mode.into());
        if !mode.starts_with('f') {
            continue;
        }
        let text = host.read(path)?;
        let contents = match path.rsplit('.').next() {
            Some("crt") => certificate(host, &text)?,
            Some("key" | "pub") => json!(text.lines().next()),
            Some("yaml") => yaml(&text)?,
            Some("conf") => kubeconfig(host, &text)?,
            _ => json!(text),
        };
        flatten(&mut portrait, name, &contents);
    }
    Ok(portrait)
}

pub fn of_objects(host: &Host) -> Result<Portrait> {
    let kinds = "configmaps,secrets,roles,rolebindings,clusterroles,clusterrolebindings,\
                 daemonsets,deployments,services";
    let mut objects = cluster::items(host, &[kinds, "-A", "-l!kubernetes.io/bootstrapping"])?;
    objects.extend(cluster::items(host, &["-nkube-system", "sa", "coredns", "kube-proxy"])?);
    let mut portrait = Portrait::new();
    for mut object in objects {
        let name = object["metadata"]["name"].as_str().context("no name")?.to_owned();
        if NOT_THE_TOOLS.contains(&name.as_str()) {
            continue;
        }
        let is_secret = object["kind"] == "Secret";
        if let Some(data) = object.get_mut("data").and_then(Value::as_object_mut) {
            data.retain(|key, _| !key.starts_with("jws-"));
            for (key, value) in data {
                let text = value.as_str().unwrap_or_default();
                *value = match key.as_str() {
                    "expiration" | "token-id" | "token-secret" => json!("set"),
                    _ if name == "kubeadm-certs" => json!(!text.is_empty()),
                    _ if is_secret => json!(decoded(text)?),
                    "Corefile" => json!(text),
                    _ if key.starts_with("kubeconfig") => kubeconfig(host, text)?,
                    _ => yaml(text)?,
                };
            }
        }
        let kind = object["kind"].as_str().unwrap_or_default().to_owned();
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or_default().to_owned();
        let name = format!("{kind} {namespace}/{}", steady_name(&name));
        flatten(&mut portrait, name, &steady(object));
    }
    Ok(portrait)
}

pub fn of_nodes(host: &Host) -> Result<Portrait> {
    // Controllers add the other annotations and taints, in their own time.
    let mut portrait = Portrait::new();
    for node in cluster::items(host, &["nodes"])? {
        let metadata = &node["metadata"];
        let annotations = metadata["annotations"].as_object().into_iter().flatten();
        let taints = node["spec"]["taints"].as_array().into_iter().flatten();
        let is_set = |taint: &&Value| !taint["key"].to_string().contains("node.kubernetes.io/");
        let marks = json!({
            "labels": metadata["labels"],
            "annotations": Vec::from_iter(annotations.filter(|(key, _)| key.contains("kubeadm"))),
            "taints": Vec::from_iter(taints.filter(is_set)),
        });
        flatten(&mut portrait, format!("Node {}", metadata["name"]), &marks);
    }
    Ok(portrait)
}

fn steady(mut object: Value) -> Value {
    let remove = |from: Option<&mut Value>, keys: &[&str]| {
        if let Some(fields) = from.and_then(Value::as_object_mut) {
            fields.retain(|key, _| !keys.contains(&key.as_str()));
        }
    };
    remove(Some(&mut object), &["status"]);
    remove(object.get_mut("metadata"), &["name", "uid", "resourceVersion", "creationTimestamp"]);
    if object["kind"] == "Deployment" {
        // Its controller numbers the revision there.
        remove(object.get_mut("metadata"), &["annotations"]);
    }
    if let Some(owner) = object.pointer_mut("/metadata/ownerReferences/0") {
        owner["name"] = json!(steady_name(owner["name"].as_str().unwrap_or_default()));
        remove(Some(owner), &["uid"]);
    }
    object
}

fn steady_name(name: &str) -> &str {
    match name.strip_prefix("bootstrap-token-") {
        Some(id) if !TOKEN.starts_with(id) => "bootstrap-token-random",
        _ => name,
    }
}

fn kubeconfig(host: &Host, text: &str) -> Result<Value> {
    let mut config = yaml(text)?;
    for pointer in [
        "/clusters/0/cluster/certificate-authority-data",
        "/users/0/user/client-certificate-data",
        "/users/0/user/client-key-data",
    ] {
        let Some(value) = config.pointer_mut(pointer) else { continue };
        let pem = decoded(value.as_str().unwrap_or_default())?;
        let is_key = pointer.ends_with("key-data");
        *value = if is_key { json!(pem.lines().next()) } else { certificate(host, &pem)? };
    }
    Ok(config)
}

/// Each heading of openssl's text, with the values on and under it in sorted order.
fn certificate(host: &Host, pem: &str) -> Result<Value> {
    let mut traits: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    let text = host.sh_with_stdin(CERTIFICATE, pem)?;
    let mut heading = "";
    for line in text.lines() {
        let mut values = line.trim();
        if !line.starts_with(&" ".repeat(16)) {
            (heading, values) = values.split_once(':').unwrap_or((values, ""));
        }
        let under = traits.entry(heading).or_default();
        under.extend(values.split(',').map(str::trim).filter(|value| !value.is_empty()));
        under.sort_unstable();
    }
    Ok(traits.into_iter().map(|(heading, values)| (heading, values.join(", "))).collect())
}

fn yaml(text: &str) -> Result<Value> {
    Ok(serde_saphyr::from_str(text)?)
}

fn decoded(text: &str) -> Result<String> {
    Ok(String::from_utf8(BASE64_STANDARD.decode(text)?)?)
}

fn flatten(portrait: &mut Portrait, name: String, value: &Value) {
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            fields
                .iter()
                .for_each(|(key, field)| flatten(portrait, format!("{name}.{key}"), field));
        }
        Value::Array(items) if items.iter().any(Value::is_object) => {
            for (index, item) in items.iter().enumerate() {
                flatten(portrait, format!("{name}[{index}]"), item);
            }
        }
        Value::String(text) => drop(portrait.insert(name, text.clone())),
        other => drop(portrait.insert(name, other.to_string())),
    }
}
