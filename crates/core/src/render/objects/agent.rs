//! What the agents have in the cluster.

use serde_json::{Value, json};

use super::rbac::group;
use super::rbac::{cluster_binding, cluster_role, role, service_account};
use crate::agent::NAME;
use crate::agent::balancer::ApiServers;
use crate::codec::yaml;
use crate::config::AgentConfig;
use crate::kube::token::DEFAULT_GROUP;
use crate::kube::{KUBE_SYSTEM, Kind, Object, ObjectRef};
use crate::render::certs::NODES_GROUP;
use crate::{Problem, problem};

const CONFIG_MAP: &str = "kubetide-config";
const FORMAT_VERSION: u32 = 1;

/// The agents' account, its few rights, and its priority.
pub fn access() -> Vec<Object> {
    let rule = |group, resource, verbs: &[&str]| json!({"apiGroups": [group], "resources": [resource], "resourceNames": [NAME], "verbs": verbs});
    let rules = json!([
        rule("coordination.k8s.io", "leases", &["get", "watch", "patch", "update", "create"]),
        rule("", "serviceaccounts/token", &["create"]),
    ]);
    let nodes = json!([{"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "watch"]}]);
    let mut objects = vec![
        Object::new(account(), json!({"automountServiceAccountToken": false})),
        cluster_role(NAME, nodes),
        cluster_binding(NAME, NAME, service_account(NAME)),
        flow_schema(),
    ];
    objects.extend(role(Some(KUBE_SYSTEM), NAME, rules, &[service_account(NAME)]));
    objects
}

/// The list of API servers, which the agents write and every node reads. It exists for as long as
/// the cluster has the local endpoint, and that is how a worker knows.
pub fn for_balancers() -> Vec<Object> {
    let map = ApiServers::reference();
    let rule = |verbs: &[&str]| json!([{"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [map.name], "verbs": verbs}]);
    let readers = role(
        Some(KUBE_SYSTEM),
        "kubetide:api-servers-reader",
        rule(&["get", "watch"]),
        &[group(NODES_GROUP), group(DEFAULT_GROUP)],
    );
    let writers = role(
        Some(KUBE_SYSTEM),
        "kubetide:api-servers-writer",
        rule(&["patch"]),
        &[service_account(NAME)],
    );
    readers.into_iter().chain(writers).chain([Object::new(map.clone(), json!({}))]).collect()
}

pub fn account() -> ObjectRef {
    ObjectRef::system(Kind::ServiceAccount, NAME)
}

/// The built-in schemas for leader election match neither `patch` nor `watch`.
fn flow_schema() -> Object {
    let subject = json!({"kind": "ServiceAccount", "serviceAccount": {"name": NAME, "namespace": KUBE_SYSTEM}});
    let leases = json!({"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "namespaces": [KUBE_SYSTEM], "verbs": ["*"]});
    let spec = json!({
        "priorityLevelConfiguration": {"name": "leader-election"},
        "matchingPrecedence": 90,
        "distinguisherMethod": {"type": "ByUser"},
        "rules": [{"subjects": [subject], "resourceRules": [leases]}],
    });
    Object::new(ObjectRef::cluster(Kind::FlowSchema, NAME), json!({"spec": spec}))
}

pub fn config_map_reference() -> ObjectRef {
    ObjectRef::system(Kind::ConfigMap, CONFIG_MAP)
}

pub fn config_map(config: &AgentConfig) -> Object {
    let data = json!({"formatVersion": FORMAT_VERSION.to_string(), "Cluster": yaml::to_string(&config.to_document())});
    Object::new(config_map_reference(), json!({"data": data}))
}

pub fn read_config_map(map: &Value) -> Result<AgentConfig, Problem> {
    let origin = config_map_reference().to_string();
    let text = |key| map["data"][key].as_str().unwrap_or_default();
    match text("formatVersion").parse::<u32>() {
        Ok(version) if version > FORMAT_VERSION => Err(problem!(
            Unsupported,
            "{origin} has format {version}, and this kubetide reads up to {FORMAT_VERSION}"
        )
        .next("use the newer kubetide that wrote it")),
        _ => AgentConfig::from_stored(&origin, text("Cluster")),
    }
}
