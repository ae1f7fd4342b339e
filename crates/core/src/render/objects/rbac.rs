//! Who may do what, so that nodes can join.

use serde_json::{Value, json};

use super::CERTS_SECRET;
use crate::config::ClusterConfig;
use crate::kube::token::DEFAULT_GROUP;
use crate::kube::{KUBE_SYSTEM, Kind, Object, ObjectRef};
use crate::render::certs::{ADMIN_GROUP, KUBELET_CLIENT_USER, NODES_GROUP};

const RBAC_GROUP: &str = "rbac.authorization.k8s.io";

pub(super) fn group(name: &str) -> Value {
    json!({"kind": "Group", "name": name})
}

pub(super) fn user(name: &str) -> Value {
    json!({"kind": "User", "name": name})
}

pub(super) fn service_account(name: &str) -> Value {
    json!({"kind": "ServiceAccount", "name": name, "namespace": KUBE_SYSTEM})
}

pub(super) fn cluster_role(name: &str, rules: Value) -> Object {
    Object::new(ObjectRef::cluster(Kind::ClusterRole, name), json!({"rules": rules}))
}

pub(super) fn cluster_binding(name: &str, role: &str, subject: Value) -> Object {
    let role = json!({"apiGroup": RBAC_GROUP, "kind": Kind::ClusterRole, "name": role});
    let body = json!({"roleRef": role, "subjects": [subject]});
    Object::new(ObjectRef::cluster(Kind::ClusterRoleBinding, name), body)
}

/// A Role and a RoleBinding, both called `name`, that let `subjects` get one object.
pub(super) fn allow_reading(target: &ObjectRef, name: &str, subjects: &[Value]) -> [Object; 2] {
    let rule = json!({
        "apiGroups": [""],
        "resources": [target.kind.resource()],
        "resourceNames": [target.name],
        "verbs": ["get"],
    });
    role(target.namespace.as_deref(), name, json!([rule]), subjects)
}

/// A Role and its binding, both called `name`.
pub(super) fn role(
    namespace: Option<&str>,
    name: &str,
    rules: Value,
    subjects: &[Value],
) -> [Object; 2] {
    let named =
        |kind| ObjectRef { kind, namespace: namespace.map(String::from), name: name.into() };
    let role = json!({"apiGroup": RBAC_GROUP, "kind": Kind::Role, "name": name});
    [
        Object::new(named(Kind::Role), json!({"rules": rules})),
        Object::new(named(Kind::RoleBinding), json!({"roleRef": role, "subjects": subjects})),
    ]
}

/// What gives `admin.conf` its rights.
pub fn admin_binding() -> Object {
    cluster_binding(ADMIN_GROUP, "cluster-admin", group(ADMIN_GROUP))
}

/// Lets a token's holder become a node, and a node renew its certificate.
pub fn bootstrap_rbac(cluster: &ClusterConfig) -> Vec<Object> {
    let approval = |kind| format!("system:certificates.k8s.io:certificatesigningrequests:{kind}");
    let joiners = || group(DEFAULT_GROUP);
    let get_nodes = json!([{"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]}]);
    let mut objects = vec![
        cluster_role("kubeadm:get-nodes", get_nodes),
        cluster_binding("kubeadm:get-nodes", "kubeadm:get-nodes", joiners()),
        cluster_binding("kubeadm:kubelet-bootstrap", "system:node-bootstrapper", joiners()),
        cluster_binding("kubeadm:node-autoapprove-bootstrap", &approval("nodeclient"), joiners()),
        cluster_binding(
            "kubeadm:node-autoapprove-certificate-rotation",
            &approval("selfnodeclient"),
            group(NODES_GROUP),
        ),
    ];
    objects.extend(cluster.release().kubelet_client_binding.then(kubelet_client_binding));
    objects
}

/// Lets the API server reach kubelets with a certificate that is in no group.
pub fn kubelet_client_binding() -> Object {
    cluster_binding(
        "kubeadm:apiserver-kubelet-client",
        "system:kubelet-api-admin",
        user(KUBELET_CLIENT_USER),
    )
}

pub fn certs_rbac() -> Vec<Object> {
    let secret = ObjectRef::system(Kind::Secret, CERTS_SECRET);
    allow_reading(&secret, "kubeadm:kubeadm-certs", &[group(DEFAULT_GROUP)]).into()
}
