//! Carrying changes from one document to another.

use serde_json::Value;

use super::duration;
use super::json::item_name;

/// A merge patch: mappings merge, null deletes, and anything else replaces. A value that is only
/// written in another way stays as it is.
pub fn lay_over(target: &mut Value, patch: &Value) {
    let Some(changes) = patch.as_object() else {
        let length = |value: &Value| duration::parse(value.as_str()?).ok();
        if length(patch).is_none() || length(patch) != length(target) {
            *target = patch.clone();
        }
        return;
    };
    let mut members = target.as_object().cloned().unwrap_or_default();
    for (key, change) in changes {
        if change.is_null() {
            members.remove(key);
        } else if change != "" || members.contains_key(key) {
            lay_over(members.entry(key).or_insert(Value::Null), change);
        }
    }
    *target = members.into();
}

/// A three-way merge: applies the change from `old` to `new` to `current`, and keeps other edits.
pub fn carry(old: &Value, new: &Value, current: &Value) -> Value {
    match (new, current) {
        _ if old == new => current.clone(),
        _ if old == current => new.clone(),
        (Value::Object(_) | Value::Null, Value::Object(members)) if !old.is_array() => {
            let keys = [old, new].into_iter().filter_map(Value::as_object).flat_map(|it| it.keys());
            let mut members = members.clone();
            for key in keys.filter(|key| old[key] != new[key]) {
                match carry(&old[key], &new[key], &current[key]) {
                    Value::Null => members.remove(key),
                    value => members.insert(key.clone(), value),
                };
            }
            members.into()
        }
        (Value::Array(_) | Value::Null, Value::Array(items)) => carry_items(old, new, items),
        _ => new.clone(),
    }
}

/// Items are told apart by their name, which for a flag is what comes before its `=`.
fn carry_items(old: &Value, new: &Value, current: &[Value]) -> Value {
    let [old, new] = [old, new].map(|list| list.as_array().map_or(&[][..], Vec::as_slice));
    if old.iter().chain(new).any(|item| item_name(item).is_none()) {
        return new.into();
    }
    let mut items = current.to_vec();
    for wanted in old.iter().chain(new).map(item_name) {
        let named = |list: &[Value]| {
            Vec::from_iter(list.iter().filter(|item| item_name(item) == wanted).cloned())
        };
        let replacement = match (&named(old)[..], &named(new)[..], &named(current)[..]) {
            (old, new, _) if old == new => continue,
            ([old], [new], [current]) => vec![carry(old, new, current)],
            (_, new, _) => new.to_vec(),
        };
        let place = items.iter().position(|item| item_name(item) == wanted).unwrap_or(items.len());
        items.retain(|item| item_name(item) != wanted);
        items.splice(place..place, replacement);
    }
    items.into()
}

/// Whether `part` is a subset of `whole`. The API server omits empty values.
pub fn contains(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (_, Value::Null) => true,
        (_, Value::Object(members)) => members.iter().all(|(key, it)| contains(&whole[key], it)),
        (Value::Array(all), Value::Array(some)) => {
            all.len() == some.len() && all.iter().zip(some).all(|(all, some)| contains(all, some))
        }
        (Value::Null, Value::Array(items)) => items.is_empty(),
        (Value::Null, _) => *part == false || *part == 0 || *part == "",
        _ => whole == part,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_a_patch_leaves_out_stays() {
        let mut stored = json!({"a": {"b": 1, "c": [1, 2]}, "period": "1m0s", "gone": 1});
        lay_over(&mut stored, &json!({"a": {"c": [3]}, "period": "60s", "gone": null, "no": ""}));
        assert_eq!(stored, json!({"a": {"b": 1, "c": [3]}, "period": "1m0s"}));
    }

    #[test]
    fn a_change_is_carried_past_edits_by_hand() {
        let pod = |command: &[&str], more: Value| {
            let mut container = json!({"name": "api", "command": command});
            lay_over(&mut container, &more);
            json!({"containers": [container]})
        };
        let old = pod(&["api", "--a=1", "--b=1", "--c=1"], json!({"env": [{"name": "OURS"}]}));
        let new = pod(&["api", "--a=1", "--b=2", "--b=3", "--d=1"], json!({}));
        let by_hand = json!({"cpu": 2, "env": [{"name": "OURS"}, {"name": "THEIRS"}]});
        let current = pod(&["api", "--a=9", "--b=1", "--c=1", "--own=1"], by_hand);
        let carried = carry(&old, &new, &current);
        let command = ["api", "--a=9", "--b=2", "--b=3", "--own=1", "--d=1"];
        assert_eq!(carried, pod(&command, json!({"cpu": 2, "env": [{"name": "THEIRS"}]})));
        assert_eq!(carry(&old, &new, &carried), carried);
    }

    #[test]
    fn a_server_may_add_fields_and_drop_empty_ones() {
        let live = json!({"spec": {"ports": [{"port": 53, "protocol": "TCP"}]}});
        assert!(contains(&live, &json!({"spec": {"ports": [{"port": 53}], "paused": false}})));
        assert!(!contains(&live, &json!({"spec": {"ports": [{"port": 54}]}})));
        assert!(!contains(&live, &json!({"spec": {"paused": true}})));
    }
}
