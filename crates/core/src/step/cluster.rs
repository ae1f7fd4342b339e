//! Steps that go through the Kubernetes API.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;

use super::{NodeStep, Step, Summary, changes, destroys, waits};
use crate::base::words::{list, some_of};
use crate::config::Taint;
use crate::facts::Node;
use crate::kube::token::{BootstrapToken, CertificateKey, TokenId, TokenSpec};
use crate::kube::{ApiAccess, Host, NodeName, Object, ObjectRef};
use crate::step::api_endpoints::EndpointRemoval;

impl ApiAccess {
    pub fn step(&self, step: ClusterStep) -> Step {
        Step::Cluster(self.clone(), step)
    }

    /// `None` if there are no objects.
    pub fn create(&self, what: &'static str, objects: Vec<Object>, update: bool) -> Option<Step> {
        (!objects.is_empty()).then(|| self.step(ClusterStep::Create { what, objects, update }))
    }

    pub fn patch(&self, what: String, object: ObjectRef, patch: serde_json::Value) -> Step {
        self.step(ClusterStep::Patch { what, patches: vec![(object, patch)] })
    }

    pub fn on_node(&self, name: &NodeName, step: NodeStep) -> Step {
        Step::Node(self.clone(), name.clone(), step)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum ClusterStep {
    AwaitReady {
        limit: Duration,
    },
    /// Waits until this host's kubelet has reported, so that a stale Node of the name will not do.
    AwaitNode {
        name: NodeName,
        since: Timestamp,
        limit: Duration,
    },
    AwaitAddress {
        name: NodeName,
        address: IpAddr,
    },
    MarkNode {
        name: NodeName,
        marks: NodeMarks,
    },
    /// Creates objects. Those that exist are brought up to date only if `update` is set.
    Create {
        what: &'static str,
        objects: Vec<Object>,
        update: bool,
    },
    /// Merge patches. An object that is gone needs none. `what` is the whole of the step's text.
    Patch {
        what: String,
        patches: Vec<(ObjectRef, serde_json::Value)>,
    },
    /// A merge patch of a subresource, by its path.
    PatchAt {
        what: String,
        path: String,
        patch: serde_json::Value,
    },
    Delete {
        what: &'static str,
        objects: Vec<ObjectRef>,
    },
    /// A failure only warns, since the entries lapse by themselves. So it is planned beside a step
    /// that is done once, and never because an address is still listed.
    RemoveEndpoints(Box<EndpointRemoval>),
    /// Waits until the server's certificate has this name.
    AwaitName {
        name: Host,
    },
    CreateTokens {
        tokens: Vec<(BootstrapToken, TokenSpec)>,
        update: bool,
    },
    DeleteToken {
        id: TokenId,
    },
    /// Encrypts `files` into a Secret that lives as long as the token `owner`.
    UploadCertificates {
        files: Vec<(String, PathBuf)>,
        key: CertificateKey,
        owner: BootstrapToken,
    },
}

impl ClusterStep {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::AwaitReady { .. } => waits("await-api", "wait for the API server"),
            Self::AwaitNode { name, .. } => {
                waits("await-node", format!("wait for the Node {name} to register"))
            }
            Self::AwaitAddress { name, address } => {
                waits("await-address", format!("wait for the Node {name} to show {address}"))
            }
            Self::MarkNode { name, .. } => {
                changes("mark-node", format!("mark the Node {name} with its role"))
            }
            Self::Create { what, .. } => changes("create-objects", format!("create {what}")),
            Self::Patch { what, .. } | Self::PatchAt { what, .. } => changes("patch-objects", what),
            Self::Delete { what, .. } => destroys("delete-objects", what, format!("delete {what}")),
            Self::RemoveEndpoints(removal) => changes(
                "remove-api-endpoint",
                format!("take {} out of the kubernetes Service", some_of(&removal.addresses)),
            ),
            Self::AwaitName { name } => {
                waits("await-certificate", format!("wait for the API server to answer as {name}"))
            }
            Self::CreateTokens { tokens, .. } => {
                let ids = list(tokens.iter().map(|(token, _)| token.id()));
                changes("create-token", format!("create the bootstrap token {ids}"))
            }
            Self::DeleteToken { id } => {
                let text = format!("delete the bootstrap token {id}");
                destroys("delete-token", id, text)
            }
            Self::UploadCertificates { .. } => changes(
                "upload-certs",
                "upload the encrypted CAs, for two hours, to the Secret kube-system/kubeadm-certs",
            ),
        }
    }
}

/// What a Node must carry, beside whatever else it has.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeMarks {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// Those that it must not carry.
    pub removed_taints: Vec<Taint>,
}

impl NodeMarks {
    pub fn are_on(&self, node: &Node) -> bool {
        self.labels.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && self.annotations.iter().all(|(key, value)| node.annotations.get(key) == Some(value))
            && self.taints.iter().all(|taint| node.taints.iter().any(|own| own.is(taint)))
    }
}

/// Waits until a local component's health endpoint answers 200.
#[derive(Clone, Debug, PartialEq)]
pub struct HealthWait {
    pub program: &'static str,
    pub url: String,
    pub limit: Duration,
}

impl HealthWait {
    pub(super) fn summary(&self) -> Summary {
        waits("await-health", format!("wait for {}", self.program))
    }
}
