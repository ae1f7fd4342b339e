//! `config migrate`: v1beta3 as v1beta4. It fills in no defaults, so the file stays independent of
//! the host.

use serde_json::{Value, json};

use super::document::{ApiVersion, Document};
use super::file::{ConfigFile, Kind};
use super::node::read_args;
use crate::codec::yaml;
use crate::{Problem, Secret};

const ARGS: [&[&str]; 5] = [
    &["apiServer", "extraArgs"],
    &["controllerManager", "extraArgs"],
    &["scheduler", "extraArgs"],
    &["etcd", "local", "extraArgs"],
    &["nodeRegistration", "kubeletExtraArgs"],
];

/// A timeout's kind, parent and name in v1beta3, and its kind and name in v1beta4.
const TIMEOUTS: [(Kind, &str, &str, Kind, &str); 2] = [
    (
        Kind::Cluster,
        "apiServer",
        "timeoutForControlPlane",
        Kind::Init,
        "controlPlaneComponentHealthCheck",
    ),
    (Kind::Join, "discovery", "timeout", Kind::Join, "discovery"),
];

impl ConfigFile {
    pub fn migrated(&self) -> Result<Secret, Problem> {
        let mut documents = self.documents.clone();
        for document in documents.values_mut().filter(|it| it.api_version == ApiVersion::V1beta3) {
            document.value = with_listed_args(document)?;
            document.value["apiVersion"] = ApiVersion::V1beta4.to_string().into();
        }
        for (from, parent, old_name, to, new_name) in TIMEOUTS {
            let parent = documents.get_mut(&from).and_then(|it| it.value.get_mut(parent));
            let timeout = parent.and_then(|it| it.as_object_mut()?.remove(old_name));
            if let Some(timeout) = timeout.filter(|it| !it.is_null()) {
                let value = &mut documents.entry(to).or_default().value;
                value["apiVersion"] = ApiVersion::V1beta4.to_string().into();
                value["kind"] = to.name().into();
                value["timeouts"][new_name] = timeout;
            }
        }
        Ok(Secret::new(yaml::to_stream(documents.values().map(|document| &document.value))))
    }
}

/// The document with each map of arguments as a list.
pub(super) fn with_listed_args(document: &Document) -> Result<Value, Problem> {
    let mut value = document.value.clone();
    for path in ARGS {
        let args = path.iter().fold(document.root(), |parent, key| parent.get(key));
        if let Some(place) = value.pointer_mut(&args.pointer) {
            *place = json!(read_args(&args)?);
        }
    }
    Ok(value)
}
