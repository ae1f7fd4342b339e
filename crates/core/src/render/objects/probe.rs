//! What `verify` runs in the cluster. The pods meet the restricted pod security standard.

use serde_json::json;

use crate::kube::{ImageRef, Kind, NodeName, Object, ObjectRef};

pub const NAMESPACE: &str = "kubetide-verify";
pub const SERVICE: &str = "probe";
pub const PORT: u16 = 8080;
/// On the namespace, so that one of that name which is someone else's is never deleted.
pub const OWNER_LABEL: &str = "kubetide.dev/verify";
/// Each pod logs and serves this, with its own name after it.
pub const GREETING: &str = "kubetide-probe";

pub fn namespace() -> Object {
    Object::new(
        ObjectRef::cluster(Kind::Namespace, NAMESPACE),
        json!({"metadata": {"labels": {OWNER_LABEL: "true"}}}),
    )
}

pub fn service() -> Object {
    let spec = json!({"selector": {"app": SERVICE}, "ports": [{"port": PORT}]});
    Object::new(ObjectRef::namespaced(Kind::Service, NAMESPACE, SERVICE), json!({"spec": spec}))
}

/// It ends by itself, should `verify` be killed.
pub fn pod(name: &str, node: &NodeName, image: &ImageRef, lifetime_seconds: u64) -> Object {
    let script = format!(
        "trap 'exit 0' TERM; echo {GREETING} {name} | tee /www/index.html; httpd -f -p {PORT} -h /www & wait"
    );
    let container = json!({
        "name": SERVICE,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sh", "-c", script],
        "volumeMounts": [{"name": "www", "mountPath": "/www"}],
        "resources": {"limits": {"memory": "64Mi"}, "requests": {"memory": "4Mi"}},
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
    });
    let spec = json!({
        "nodeName": node,
        "containers": [container],
        "volumes": [{"name": "www", "emptyDir": {}}],
        "tolerations": [{"operator": "Exists"}],
        "restartPolicy": "Never",
        "automountServiceAccountToken": false,
        "terminationGracePeriodSeconds": 1,
        "activeDeadlineSeconds": lifetime_seconds,
        "securityContext": {"runAsNonRoot": true, "runAsUser": 65534, "seccompProfile": {"type": "RuntimeDefault"}},
    });
    Object::new(
        ObjectRef::namespaced(Kind::Pod, NAMESPACE, name),
        json!({"metadata": {"labels": {"app": SERVICE}}, "spec": spec}),
    )
}
