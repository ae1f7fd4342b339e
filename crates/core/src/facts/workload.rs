//! Facts about the pods on a node, and the budgets that guard them.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde_json::Value;

use super::cluster::read;
use crate::codec::json::items;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub labels: BTreeMap<String, String>,
    /// The kind of its controller.
    pub controller: Option<String>,
    /// It only mirrors a static pod.
    pub mirror: bool,
    /// Its containers have ended for good, or it is being deleted already.
    pub ending: bool,
    pub ready: bool,
    pub volume_claims: usize,
    pub has_empty_dir: bool,
}

impl Pod {
    pub fn from_object(object: &Value) -> Option<Self> {
        let metadata = &object["metadata"];
        let controller =
            items(&metadata["ownerReferences"]).find(|owner| owner["controller"] == true);
        let is_claim = |volume: &&Value| {
            volume["persistentVolumeClaim"].is_object() || volume["ephemeral"].is_object()
        };
        Some(Self {
            namespace: read(&metadata["namespace"])?,
            name: read(&metadata["name"])?,
            uid: read(&metadata["uid"])?,
            labels: read(&metadata["labels"]).unwrap_or_default(),
            controller: controller.and_then(|owner| read(&owner["kind"])),
            mirror: metadata["annotations"]["kubernetes.io/config.mirror"].is_string(),
            ending: metadata["deletionTimestamp"].is_string()
                || matches!(object["status"]["phase"].as_str(), Some("Succeeded" | "Failed")),
            ready: items(&object["status"]["conditions"])
                .any(|it| it["type"] == "Ready" && it["status"] == "True"),
            volume_claims: items(&object["spec"]["volumes"]).filter(is_claim).count(),
            has_empty_dir: items(&object["spec"]["volumes"]).any(|it| it["emptyDir"].is_object()),
        })
    }

    pub fn is_controlled_by(&self, kind: &str) -> bool {
        self.controller.as_deref() == Some(kind)
    }

    /// The others belong to their node, and end with it.
    pub fn is_evictable(&self) -> bool {
        !self.mirror && !self.is_controlled_by("DaemonSet")
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// A PodDisruptionBudget.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Budget {
    pub namespace: String,
    pub name: String,
    /// Without one it covers no pod; an empty one covers all.
    pub selector: Option<Selector>,
    pub disruptions_allowed: u64,
    pub healthy: u64,
    pub expected: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    pub match_labels: BTreeMap<String, String>,
    pub match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Requirement {
    key: String,
    operator: Operator,
    #[serde(default)]
    values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl Budget {
    pub const ALL: &str = "/apis/policy/v1/poddisruptionbudgets";

    pub fn from_object(object: &Value) -> Option<Self> {
        let number = |name| object["status"][name].as_u64().unwrap_or(0);
        Some(Self {
            namespace: read(&object["metadata"]["namespace"])?,
            name: read(&object["metadata"]["name"])?,
            selector: read(&object["spec"]["selector"]),
            disruptions_allowed: number("disruptionsAllowed"),
            healthy: number("currentHealthy"),
            expected: number("expectedPods"),
        })
    }

    pub fn covers(&self, pod: &Pod) -> bool {
        let holds = |Requirement { key, operator, values }: &Requirement| {
            let value = pod.labels.get(key);
            match operator {
                Operator::In => value.is_some_and(|value| values.contains(value)),
                Operator::NotIn => value.is_none_or(|value| !values.contains(value)),
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
            }
        };
        let matches = |selector: &Selector| {
            selector.match_labels.iter().all(|(key, value)| pod.labels.get(key) == Some(value))
                && selector.match_expressions.iter().all(holds)
        };
        self.namespace == pod.namespace && self.selector.as_ref().is_some_and(matches)
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_budget_covers_what_its_selector_matches() {
        let pod = Pod {
            namespace: "a".into(),
            labels: [("app".into(), "db".into())].into(),
            ..Pod::default()
        };
        let expression = |key, operator, values: &[&str]| json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
        for (namespace, selector, covers) in [
            ("a", json!(null), false),
            ("a", json!({}), true),
            ("b", json!({}), false),
            ("a", json!({"matchLabels": {"app": "db"}}), true),
            ("a", json!({"matchLabels": {"app": "web"}}), false),
            ("a", expression("app", "In", &["web", "db"]), true),
            ("a", expression("app", "NotIn", &["db"]), false),
            ("a", expression("tier", "NotIn", &["db"]), true),
            ("a", expression("tier", "Exists", &[]), false),
            ("a", expression("tier", "DoesNotExist", &[]), true),
        ] {
            let object = json!({"metadata": {"namespace": namespace, "name": "b"}, "spec": {"selector": selector}});
            assert_eq!(Budget::from_object(&object).unwrap().covers(&pod), covers, "{object}");
        }
    }
}
