//! The ConfigMap that says what `apply` has set.

use serde_json::{Value, json};

use crate::config::applied::Applied;
use crate::kube::{Kind, Object, ObjectRef};
use crate::{Problem, problem};

const FORMAT_VERSION: &str = "1";

pub fn reference() -> ObjectRef {
    ObjectRef::system(Kind::ConfigMap, "kubetide-applied")
}

pub fn config_map(applied: &Applied) -> Object {
    Object::new(
        reference(),
        json!({"data": {"formatVersion": FORMAT_VERSION, "applied": json!(applied).to_string()}}),
    )
}

/// `map` is null where nothing has been recorded.
pub fn read(map: &Value) -> Result<Applied, Problem> {
    if map["data"]["formatVersion"].as_str().is_some_and(|it| it != FORMAT_VERSION) {
        return Err(problem!(
            Unsupported,
            "{} has a format that this kubetide cannot read",
            reference()
        )
        .next("use the newer kubetide that wrote it"));
    }
    Ok(map["data"]["applied"]
        .as_str()
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default())
}
