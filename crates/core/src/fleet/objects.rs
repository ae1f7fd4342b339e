//! The objects of the file's `manifests`, and the list of hosts that are being removed.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::codec::json::items;
use crate::codec::{merge, yaml};
use crate::kube::{ImageRef, KUBE_SYSTEM, Kind, NodeName, Object, ObjectRef};
use crate::{Problem, problem};

/// On each object that was applied: a digest of what the file said.
const DIGEST_ANNOTATION: &str = "kubetide.dev/manifest";

const CHART: &str = "chart:";

/// An object of any kind. It has an `apiVersion`, a `kind` and a name.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Manifest(Value);

impl Manifest {
    pub fn parse_all(origin: &str, bytes: &[u8]) -> Result<Vec<Self>, Problem> {
        let stream = yaml::parse_objects(origin, bytes)?;
        stream.duplicate_key.map_or(Ok(()), Err)?;
        let mut manifests = Vec::new();
        for yaml::Document { value, lines, .. } in stream.documents {
            let is_list = value["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
            let items = value["items"].as_array().filter(|_| is_list).cloned();
            for manifest in items.unwrap_or_else(|| vec![value]).into_iter().map(Self) {
                if !manifest.is_whole() {
                    let line = lines.get("").copied().unwrap_or(1);
                    return Err(problem!(
                        InvalidConfig,
                        "{origin}:{line}: an object needs apiVersion, kind and metadata.name"
                    ));
                }
                manifests.push(manifest);
            }
        }
        Ok(manifests)
    }

    /// What `helm install` would create of a chart's rendered objects, and its namespace first.
    ///
    /// A chart may draw new keys at every rendering, so its objects count as changed only with `key`.
    pub fn of_chart(rendered: Vec<Self>, namespace: &str, key: &str) -> Vec<Self> {
        let own =
            Self(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}));
        let is_installed = |object: &Self| {
            object.0["metadata"]["annotations"]["helm.sh/hook"]
                .as_str()
                .is_none_or(|hooks| hooks.contains("-install"))
        };
        let place = |mut object: Self| {
            let metadata = &mut object.0["metadata"];
            // The API server drops it from an object that has none.
            if metadata["namespace"].as_str().is_none_or(str::is_empty) {
                metadata["namespace"] = namespace.into();
            }
            metadata["annotations"][DIGEST_ANNOTATION] = format!("{CHART}{key}").into();
            object
        };
        let is_built_in = ["default", KUBE_SYSTEM].contains(&namespace);
        (!is_built_in)
            .then_some(own)
            .into_iter()
            .chain(rendered.into_iter().filter(is_installed).map(place))
            .collect()
    }

    pub fn value(&self) -> &Value {
        &self.0
    }

    /// Those of any containers in it, however deep. A CRD's schema has mappings there, not lists.
    pub fn images(&self) -> Vec<ImageRef> {
        fn collect(value: &Value, found: &mut Vec<ImageRef>) {
            let containers =
                ["containers", "initContainers"].into_iter().flat_map(|key| items(&value[key]));
            found
                .extend(containers.filter_map(|it| it["image"].as_str()?.parse::<ImageRef>().ok()));
            let children = value.as_object().into_iter().flat_map(|fields| fields.values());
            children.chain(items(value)).for_each(|child| collect(child, found));
        }
        let mut found = Vec::new();
        collect(&self.0, &mut found);
        found
    }

    fn is_whole(&self) -> bool {
        let annotations = &self.0["metadata"]["annotations"];
        [self.api_version(), self.kind(), self.name()].iter().all(|text| !text.is_empty())
            && (annotations.is_null() || annotations.is_object())
    }

    pub fn api_version(&self) -> &str {
        self.0["apiVersion"].as_str().unwrap_or_default()
    }

    pub fn kind(&self) -> &str {
        self.0["kind"].as_str().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.0["metadata"]["namespace"].as_str().filter(|it| !it.is_empty()).unwrap_or("default")
    }

    /// Of several with the same identity, the last one wins, in the place of the first.
    pub fn without_repeats(all: Vec<Self>) -> Vec<Self> {
        let (mut places, mut kept) = (BTreeMap::new(), Vec::new());
        for object in all {
            let group = object.api_version().rsplit_once('/').unwrap_or_default().0;
            let identity =
                [group, object.kind(), object.namespace(), object.name()].map(String::from);
            let place = *places.entry(identity).or_insert(kept.len());
            match kept.get_mut(place) {
                Some(earlier) => *earlier = object,
                None => kept.push(object),
            }
        }
        kept
    }

    fn digest(&self) -> String {
        let given = self.0["metadata"]["annotations"][DIGEST_ANNOTATION]
            .as_str()
            .filter(|it| it.starts_with(CHART));
        given.map_or_else(|| hex::encode(&Sha256::digest(self.0.to_string())[..16]), String::from)
    }

    /// What is sent to the server.
    pub fn stamped(&self) -> Value {
        let mut object = self.0.clone();
        object["metadata"]["annotations"][DIGEST_ANNOTATION] = self.digest().into();
        object
    }

    /// Once it was applied, only a change to the file counts, so that controllers may edit it.
    pub fn is_met_by(&self, live: &Value) -> bool {
        match live["metadata"]["annotations"][DIGEST_ANNOTATION].as_str() {
            Some(digest) => digest == self.digest(),
            None => merge::contains(live, &self.0),
        }
    }
}

impl fmt::Display for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind(), self.name())
    }
}

/// It may be a Secret.
impl fmt::Debug for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Once a Node is deleted, nothing else says the address of the host that still needs a reset.
pub fn departures_reference() -> ObjectRef {
    ObjectRef::system(Kind::ConfigMap, "kubetide-departures")
}

pub fn departure(name: &NodeName, address: Option<IpAddr>) -> Object {
    Object::new(departures_reference(), json!({"data": {name.as_str(): address}}))
}

pub fn read_departures(map: &Value) -> BTreeMap<NodeName, IpAddr> {
    let entries = map["data"].as_object().into_iter().flatten();
    entries
        .filter_map(|(name, address)| Some((name.parse().ok()?, address.as_str()?.parse().ok()?)))
        .collect()
}
