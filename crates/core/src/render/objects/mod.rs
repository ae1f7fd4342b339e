//! What `init` stores in the cluster.

mod addons;
pub mod agent;
pub mod applied;
pub mod maintenance;
pub mod probe;
mod rbac;

use std::collections::BTreeMap;

pub use addons::{coredns, coredns_deployment, is_default_corefile, kube_proxy, proxy_daemon_set};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
pub use rbac::{admin_binding, bootstrap_rbac, certs_rbac, kubelet_client_binding};
use rbac::{allow_reading, group, user};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::certs::NODES_GROUP;
use crate::codec::yaml;
use crate::config::{ClusterConfig, ComponentConfig};
use crate::kube::token::{BootstrapToken, DEFAULT_GROUP, SECRET_TYPE, TokenId, TokenSpec};
use crate::kube::{HostPort, KUBE_PUBLIC, Kind, Object, ObjectRef};
use crate::render::kubeconfig::Kubeconfig;

pub const KUBEADM_CONFIG: &str = "kubeadm-config";
pub const KUBELET_CONFIG: &str = "kubelet-config";
pub const CLUSTER_INFO: &str = "cluster-info";
pub const CERTS_SECRET: &str = "kubeadm-certs";
pub const GENERATED_HASH: &str = "kubeadm.kubernetes.io/component-config.hash";

fn with_readers(object: Object, role: &str, subjects: &[Value]) -> Vec<Object> {
    let rbac = allow_reading(&object.reference(), role, subjects);
    std::iter::once(object).chain(rbac).collect()
}

/// The ConfigMap, then its Role and binding.
pub fn kubeadm_config(cluster: &ClusterConfig) -> Vec<Object> {
    let body = json!({"data": {"ClusterConfiguration": yaml::to_string(&cluster.to_document())}});
    let map = Object::new(ObjectRef::system(Kind::ConfigMap, KUBEADM_CONFIG), body);
    with_readers(map, "kubeadm:nodes-kubeadm-config", &[group(DEFAULT_GROUP), group(NODES_GROUP)])
}

/// The ConfigMap, then its Role and binding.
pub fn kubelet_config(kubelet: &ComponentConfig) -> Vec<Object> {
    let body = component_map(kubelet, [("kubelet", yaml::to_string(&kubelet.document))].into());
    let map = Object::new(ObjectRef::system(Kind::ConfigMap, KUBELET_CONFIG), body);
    with_readers(map, "kubeadm:kubelet-config", &[group(NODES_GROUP), group(DEFAULT_GROUP)])
}

/// The hash tells a later kubeadm that the data is generated, and safe to generate again.
fn component_map(config: &ComponentConfig, data: BTreeMap<&str, String>) -> Value {
    let mut body = json!({"data": data});
    if !config.user_supplied {
        body["metadata"]["annotations"] =
            json!({GENERATED_HASH: generated_hash(data.into_values())});
    }
    body
}

/// Of a ConfigMap's values, in the order of their keys.
pub fn generated_hash(values: impl Iterator<Item = String>) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(values.collect::<String>())))
}

/// The ConfigMap, then the Role and binding that let anyone read it.
pub fn cluster_info(server: &HostPort, ca_pem: &str) -> Vec<Object> {
    let kubeconfig = Kubeconfig::cluster_only("", &server.url(), ca_pem).to_yaml();
    let body = json!({"data": {"kubeconfig": kubeconfig.expose()}});
    let map = Object::new(ObjectRef::namespaced(Kind::ConfigMap, KUBE_PUBLIC, CLUSTER_INFO), body);
    with_readers(map, "kubeadm:bootstrap-signer-clusterinfo", &[user("system:anonymous")])
}

fn secret_data(data: &BTreeMap<String, impl AsRef<[u8]>>) -> Value {
    data.iter().map(|(key, value)| (key, BASE64_STANDARD.encode(value))).collect()
}

pub fn token_secret(token: &BootstrapToken, spec: &TokenSpec, now: Timestamp) -> Object {
    let expiration = spec.lifetime.expiry(now).map(|time| format!("{time:.0}"));
    let fields = [
        ("token-id", token.id().to_string()),
        ("token-secret", token.secret().to_owned()),
        ("description", spec.description.clone().unwrap_or_default()),
        ("expiration", expiration.unwrap_or_default()),
        ("auth-extra-groups", spec.groups.join(",")),
    ];
    let data = (fields.into_iter().filter(|(_, value)| !value.is_empty()))
        .map(|(key, value)| (key.to_owned(), value))
        .chain(spec.usages.iter().map(|usage| (usage.secret_key(), "true".to_owned())))
        .collect();
    let body = json!({"type": SECRET_TYPE, "data": secret_data(&data)});
    Object::new(ObjectRef::system(Kind::Secret, token.id().secret_name()), body)
}

/// The cluster deletes this Secret when the token that owns it expires.
pub fn certs_secret(
    encrypted: &BTreeMap<String, Vec<u8>>,
    owner: &TokenId,
    owner_uid: &str,
) -> Object {
    let owner = json!({
        "apiVersion": "v1",
        "kind": Kind::Secret,
        "name": owner.secret_name(),
        "uid": owner_uid,
        "controller": true,
        "blockOwnerDeletion": true,
    });
    let body = json!({"metadata": {"ownerReferences": [owner]}, "data": secret_data(encrypted)});
    Object::new(ObjectRef::system(Kind::Secret, CERTS_SECRET), body)
}
