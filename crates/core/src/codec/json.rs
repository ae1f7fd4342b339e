//! Reading documents that are kept as plain JSON.

use serde_json::Value;

/// None for anything but a list.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// What tells the items of a list apart. A flag's name is what comes before its `=`.
pub(crate) fn item_name(item: &Value) -> Option<&str> {
    item["name"].as_str().or_else(|| item.as_str()?.split('=').next())
}
