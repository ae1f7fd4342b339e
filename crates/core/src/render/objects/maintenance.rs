//! What `maintain` has in the cluster.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::rbac::{allow_reading, group, user};
use crate::codec::yaml;
use crate::config::maintenance::{Duty, Maintenance};
use crate::kube::KUBE_PUBLIC;
use crate::kube::{Kind, NodeName, Object, ObjectRef};
use crate::{Problem, problem};

const NAME: &str = "kubetide-maintenance";
const RENEWED: &str = "kubetide-renewed-certificates";
const FORMAT_VERSION: u32 = 1;

/// The settings, and the key of their bucket.
pub fn references() -> [ObjectRef; 2] {
    [Kind::ConfigMap, Kind::Secret].map(|kind| ObjectRef::system(kind, NAME))
}

pub fn settings(settings: &Maintenance) -> Vec<Object> {
    let [map, secret] = references();
    let readable = allow_reading(&map, NAME, &[group("system:nodes")]);
    let data = json!({"formatVersion": FORMAT_VERSION.to_string(), "Cluster": yaml::to_string(&settings.to_document())});
    let access = BASE64_STANDARD.encode(json!(settings.backup.server.access).to_string());
    let own = [
        Object::new(secret, json!({"data": {"bucket": access}})),
        Object::new(map, json!({"data": data})),
    ];
    own.into_iter().chain(readable).collect()
}

/// Either may be null.
pub fn read_settings(map: &Value, secret: &Value) -> Result<Maintenance, Problem> {
    let ([origin, _], Some(text)) = (references(), map["data"]["Cluster"].as_str()) else {
        return Ok(Maintenance::default());
    };
    let version = map["data"]["formatVersion"].as_str().and_then(|text| text.parse::<u32>().ok());
    if let Some(version) = version.filter(|version| *version > FORMAT_VERSION) {
        return Err(problem!(
            Unsupported,
            "{origin} has format {version}, and this kubetide reads up to {FORMAT_VERSION}"
        )
        .next("use the newer kubetide that wrote it"));
    }
    let access = || {
        serde_json::from_slice(&BASE64_STANDARD.decode(secret["data"]["bucket"].as_str()?).ok()?)
            .ok()
    };
    Maintenance::from_stored(&origin.to_string(), text, access().unwrap_or_default())
}

/// By node. A kubelet whose credential has expired can only ask for its own without one.
pub fn renewed_reference() -> ObjectRef {
    ObjectRef::namespaced(Kind::ConfigMap, KUBE_PUBLIC, RENEWED)
}

/// As a merge patch too, in which null deletes an entry.
pub fn renewed(certificates: Value) -> Vec<Object> {
    let readable = allow_reading(&renewed_reference(), RENEWED, &[user("system:anonymous")]);
    readable
        .into_iter()
        .chain([Object::new(renewed_reference(), json!({"data": certificates}))])
        .collect()
}

/// In `default`, like the kubelet's, so that `kubectl describe node` shows it.
pub fn failure_event(node: &NodeName, duty: Duty, problem: &Problem, now: Timestamp) -> Object {
    let (name, time) = (format!("{node:.200}.{:x}", now.as_nanosecond()), format!("{now:.0}"));
    let body = json!({
        "type": "Warning",
        "reason": "MaintenanceFailed",
        "message": format!("{duty}: {:.900}", problem.summary),
        "involvedObject": {"kind": Kind::Node, "name": node, "uid": node},
        "source": {"component": "kubetide", "host": node},
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    });
    Object::new(ObjectRef::namespaced(Kind::Event, "default", name), body)
}
