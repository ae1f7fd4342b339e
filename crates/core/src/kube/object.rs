//! A Kubernetes object, and where the API server keeps it.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::names::NodeName;

pub const KUBE_SYSTEM: &str = "kube-system";
pub const KUBE_PUBLIC: &str = "kube-public";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    ClusterRole,
    ClusterRoleBinding,
    ConfigMap,
    DaemonSet,
    Deployment,
    EndpointSlice,
    Endpoints,
    Event,
    FlowSchema,
    Lease,
    Namespace,
    Node,
    Pod,
    Role,
    RoleBinding,
    Secret,
    Service,
    ServiceAccount,
}

impl Kind {
    pub fn api_version(self) -> &'static str {
        match self {
            Self::ClusterRole | Self::ClusterRoleBinding | Self::Role | Self::RoleBinding => {
                "rbac.authorization.k8s.io/v1"
            }
            Self::DaemonSet | Self::Deployment => "apps/v1",
            Self::EndpointSlice => "discovery.k8s.io/v1",
            Self::FlowSchema => "flowcontrol.apiserver.k8s.io/v1",
            Self::Lease => "coordination.k8s.io/v1",
            Self::ConfigMap
            | Self::Endpoints
            | Self::Event
            | Self::Namespace
            | Self::Node
            | Self::Pod
            | Self::Secret
            | Self::Service
            | Self::ServiceAccount => "v1",
        }
    }

    /// The name in URLs and RBAC rules.
    pub fn resource(self) -> String {
        let ending = if self == Self::Endpoints { "" } else { "s" };
        format!("{self}{ending}").to_ascii_lowercase()
    }

    /// The URL path that lists this kind, in one namespace or in all.
    pub fn collection_path(self, namespace: Option<&str>) -> String {
        let version = self.api_version();
        let root = if version.contains('/') { "apis" } else { "api" };
        let scope = namespace.map(|name| format!("/namespaces/{}", percent_encode(name)));
        format!("/{root}/{version}{}/{}", scope.unwrap_or_default(), self.resource())
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

pub fn percent_encode(text: &str) -> String {
    let encode = |byte: u8| match byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    text.bytes().map(encode).collect()
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectRef {
    pub kind: Kind,
    pub namespace: Option<String>,
    pub name: String,
}

impl ObjectRef {
    pub fn namespaced(kind: Kind, namespace: &str, name: impl Into<String>) -> Self {
        Self { kind, namespace: Some(namespace.to_owned()), name: name.into() }
    }

    /// In `kube-system`.
    pub fn system(kind: Kind, name: impl Into<String>) -> Self {
        Self::namespaced(kind, KUBE_SYSTEM, name)
    }

    /// In no namespace.
    pub fn cluster(kind: Kind, name: impl Into<String>) -> Self {
        Self { kind, namespace: None, name: name.into() }
    }

    pub fn node(name: &NodeName) -> Self {
        Self::cluster(Kind::Node, name.as_str())
    }

    pub fn collection_path(&self) -> String {
        self.kind.collection_path(self.namespace.as_deref())
    }

    pub fn url_path(&self) -> String {
        format!("{}/{}", self.collection_path(), percent_encode(&self.name))
    }
}

impl fmt::Display for ObjectRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{} {namespace}/{}", self.kind, self.name),
            None => write!(f, "{} {}", self.kind, self.name),
        }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Object {
    reference: ObjectRef,
    value: Value,
}

impl Object {
    /// Adds the type, name and namespace to `body`, which must be a JSON object.
    pub fn new(reference: ObjectRef, mut body: Value) -> Self {
        body["apiVersion"] = json!(reference.kind.api_version());
        body["kind"] = json!(reference.kind);
        body["metadata"]["name"] = json!(reference.name);
        if let Some(namespace) = &reference.namespace {
            body["metadata"]["namespace"] = json!(namespace);
        }
        Self { reference, value: body }
    }

    pub fn value(&self) -> &Value {
        &self.value
    }

    pub fn reference(&self) -> ObjectRef {
        self.reference.clone()
    }
}

impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.reference.kind {
            Kind::Secret => write!(f, "{} <secret>", self.reference),
            _ => write!(f, "{} {}", self.reference, self.value),
        }
    }
}
