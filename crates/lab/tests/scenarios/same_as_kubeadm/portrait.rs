//! What a tool made, as named traits, without what is random or depends on the time.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use kubetide_lab::fixtures::TOKEN;
use kubetide_lab::{Host, cluster};
use serde_json::{Value, json};

use super::transcript::{self, Transcript};

pub type Portrait = BTreeMap<String, String>;
/// Gives openssl's text for a certificate in PEM.
type Describe<'a> = &'a dyn Fn(&str) -> Result<String>;

/// The API server and the controller manager make these.
const NOT_THE_TOOLS: [&str; 3] = [
    "kube-root-ca.crt",
    "extension-apiserver-authentication",
    "kube-apiserver-legacy-service-account-token-tracking",
];

pub fn of_files(host: &Host) -> Result<Portrait> {
    let transcript = Transcript::of(host, "print_files", "")?;
    let files = of_printed_files(&transcript)?.into_iter();
    Ok(files.map(|(name, value)| (format!("{}:{name}", host.name()), value)).collect())
}

/// The files that `print_files` printed.
pub fn of_printed_files(transcript: &Transcript) -> Result<Portrait> {
    let describe = |pem: &str| {
        let found = transcript.get("certificate", &BASE64_STANDARD.encode(pem));
        found.map(String::from).context("a certificate was not described")
    };
    let mut portrait = Portrait::new();
    for (path, mode) in transcript.all("mode") {
        portrait.insert(format!("{path} mode"), mode.trim().into());
    }
    for (path, text) in transcript.all("file") {
        let contents = match path.rsplit('.').next() {
            Some("crt") => certificate(&describe(text)?),
            Some("yaml") => yaml(text)?,
            Some("conf") => kubeconfig(text, &describe)?,
            _ => json!(text),
        };
        flatten(&mut portrait, path.into(), &contents);
    }
    Ok(portrait)
}

pub fn of_objects(host: &Host) -> Result<Portrait> {
    let kinds = "configmaps,secrets,roles,rolebindings,clusterroles,clusterrolebindings,\
                 daemonsets,deployments,services";
    let mut objects = cluster::items(host, &[kinds, "-A", "-l!kubernetes.io/bootstrapping"])?;
    objects.extend(cluster::items(host, &["-nkube-system", "sa", "coredns", "kube-proxy"])?);
    of_listed(objects, &|pem| transcript::describe_certificate(host, pem))
}

/// The objects in a stream of YAML documents.
pub fn of_manifest(text: &str) -> Result<Portrait> {
    // kubeadm reports on its patches in the same stream.
    let text: String =
        text.split_inclusive('\n').filter(|line| !line.starts_with("[patches]")).collect();
    // It also leaves out the line end before a patched object.
    of_listed(documents(&text.replace("---apiVersion", "---\napiVersion"))?, &|_| {
        bail!("a manifest has a certificate")
    })
}

/// The documents of a kubeadm config, by kind.
pub fn of_config(text: &str) -> Result<Portrait> {
    let mut portrait = Portrait::new();
    for mut document in documents(text)? {
        if let Some(token) = document.pointer_mut("/bootstrapTokens/0/token") {
            // One that the file did not give is random.
            *token = json!(token.as_str().map(str::len));
        }
        let kind = document["kind"].as_str().context("a document has no kind")?;
        flatten(&mut portrait, kind.into(), &document);
    }
    Ok(portrait)
}

pub fn documents(text: &str) -> Result<Vec<Value>> {
    let mut documents: Vec<Value> = serde_saphyr::from_multiple(text)?;
    documents.retain(|document| !document.is_null());
    Ok(documents)
}

fn of_listed(objects: Vec<Value>, describe: Describe) -> Result<Portrait> {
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
                    _ if key.starts_with("kubeconfig") => kubeconfig(text, describe)?,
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

fn kubeconfig(text: &str, describe: Describe) -> Result<Value> {
    let mut config = yaml(text)?;
    for pointer in [
        "/clusters/0/cluster/certificate-authority-data",
        "/users/0/user/client-certificate-data",
        "/users/0/user/client-key-data",
    ] {
        let Some(value) = config.pointer_mut(pointer) else { continue };
        let pem = decoded(value.as_str().unwrap_or_default())?;
        let is_key = pointer.ends_with("key-data");
        *value = if is_key { json!(pem.lines().next()) } else { certificate(&describe(&pem)?) };
    }
    Ok(config)
}

/// Each heading of openssl's text, with the values on and under it in sorted order.
fn certificate(text: &str) -> Value {
    let mut traits: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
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
    traits.into_iter().map(|(heading, values)| (heading, values.join(", "))).collect()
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
