//! The pods that may still need a key that is being rotated.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::fleet::rotation::Rotated;

/// The kubelet replaces a token after this long, however long it lasts.
const LONGEST_TOKEN: i64 = 24 * 3600;

/// Its name, if this pod got its CA or its token before `switched`. A process reads the CA once,
/// and a token again whenever the kubelet has replaced it.
pub fn old_pod(
    pod: &Value,
    rotated: Rotated,
    switched: Timestamp,
    now: Timestamp,
) -> Option<String> {
    let items = |list: &'_ Value| list.as_array().cloned().unwrap_or_default();
    let is_old = |time: &Value| {
        time.as_str().and_then(|it| it.parse::<Timestamp>().ok()).is_some_and(|it| it < switched)
    };
    let sources = Vec::from_iter(
        items(&pod["spec"]["volumes"]).iter().flat_map(|it| items(&it["projected"]["sources"])),
    );
    let needs_it = match rotated {
        Rotated::Ca => {
            let has_ca = sources.iter().any(|it| it["configMap"]["name"] == "kube-root-ca.crt");
            let containers = [
                items(&pod["status"]["containerStatuses"]),
                items(&pod["status"]["initContainerStatuses"]),
            ]
            .concat();
            has_ca && containers.iter().any(|it| is_old(&it["state"]["running"]["startedAt"]))
        }
        _ => {
            let longest = sources
                .iter()
                .filter_map(|it| it["serviceAccountToken"]["expirationSeconds"].as_i64())
                .max();
            let may_last = longest.is_some_and(|it| {
                switched.duration_until(now) < SignedDuration::from_secs(it.min(LONGEST_TOKEN))
            });
            may_last && pod["status"]["phase"] == "Running" && is_old(&pod["status"]["startTime"])
        }
    };
    (needs_it && pod["metadata"]["deletionTimestamp"].is_null()).then(|| name(pod))
}

/// A token in a Secret is never replaced.
pub fn old_token(secret: &Value, switched: Timestamp) -> Option<String> {
    let created: Timestamp = secret["metadata"]["creationTimestamp"].as_str()?.parse().ok()?;
    (created < switched).then(|| format!("the Secret {}", name(secret)))
}

fn name(object: &Value) -> String {
    ["namespace", "name"].map(|key| object["metadata"][key].as_str().unwrap_or_default()).join("/")
}
