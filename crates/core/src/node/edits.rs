//! Finds what someone has changed in a manifest, and carries it into another.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde_json::Value;

use crate::codec::json::item_name;
use crate::kube::paths;
use crate::state::SavedFile;
use crate::step::{FileStep, Step};

/// Where kubeadm's users know to look for the files from before a change.
pub const MANIFEST_COPIES: &str = "kubeadm-backup-manifests";
pub const KUBELET_COPIES: &str = "kubeadm-kubelet-config";

/// These depend on how the node joined or on the timeouts in use then, and are not user edits.
const INCIDENTAL: [&[&str]; 5] = [
    &["labels", crate::kube::PARKED_LABEL],
    &["command", "--initial-cluster"],
    &["command", "--initial-cluster-state"],
    &["startupProbe", "failureThreshold"],
    &["status"],
];
/// These say where the cluster's data is.
const DATA: [&str; 4] = ["--data-dir", "--wal-dir", "--etcd-prefix", "etcd-data"];

#[derive(Clone, PartialEq)]
pub struct Edit {
    /// Keys of mappings, and names of items in lists.
    path: Vec<String>,
    /// Null for what was deleted. Items of a list that share a name are a list.
    value: Value,
}

pub fn copies_dir(kind: &str, time: Timestamp) -> PathBuf {
    Path::new(paths::TMP_DIR).join(format!("{kind}-{}", time.strftime("%Y-%m-%d-%H-%M-%S")))
}

/// The copy's path, and the step that writes it. People put credentials into these files.
pub fn keep_copy(kind: &str, time: Timestamp, path: &Path, file: &SavedFile) -> (PathBuf, Step) {
    let copy = copies_dir(kind, time).join(path.file_name().unwrap_or_default());
    (copy.clone(), FileStep::write(copy, &SavedFile { mode: 0o600, ..file.clone() }).into())
}

/// Says which fields of the kubelet's configuration lose their values, if any do.
pub fn lost_fields(current: &Value, wanted: &Value, copy: &Path) -> Option<String> {
    let fields = current.as_object().into_iter().flatten();
    let is_lost = |(name, value): &(&String, &Value)| {
        *name != "containerRuntimeEndpoint" && !is_same(value, &wanted[name])
    };
    let lost = crate::base::words::some_of(fields.filter(is_lost).map(|(name, _)| name));
    (!lost.is_empty()).then(|| {
        let (path, copy) = (paths::KUBELET_CONFIG, copy.display());
        format!("{path} gets new values for {lost}; a copy stays in {copy}")
    })
}

/// The fields in which `current` differs from all of the generated manifests in `made`.
pub fn find(current: &Value, made: &[Value]) -> Vec<Edit> {
    let mut edits = Vec::new();
    walk(&mut Vec::new(), &with_joined_flags(current), made, &mut edits);
    let is_at =
        |edit: &Edit, end: &[&str]| edit.path.iter().rev().take(end.len()).eq(end.iter().rev());
    edits.retain(|edit| !INCIDENTAL.iter().any(|end| is_at(edit, end)));
    edits
}

fn walk(path: &mut Vec<String>, current: &Value, made: &[Value], edits: &mut Vec<Edit>) {
    if made.iter().any(|other| is_same(current, other)) {
        return;
    }
    let theirs = Vec::from_iter(made.iter().filter_map(keys));
    let Some(own) = keys(current).filter(|_| !theirs.is_empty()) else {
        return edits.push(Edit { path: path.clone(), value: current.clone() });
    };
    let mut seen = BTreeSet::new();
    for key in own.into_iter().chain(theirs.into_iter().flatten()).filter(|key| seen.insert(*key)) {
        path.push(key.to_owned());
        let others = Vec::from_iter(made.iter().map(|other| child(other, key)));
        match child(current, key) {
            duplicates @ Value::Array(_) if current.is_array() && !others.contains(&duplicates) => {
                edits.push(Edit { path: path.clone(), value: duplicates });
            }
            value => walk(path, &value, &others, edits),
        }
        path.pop();
    }
}

/// Whether they mean the same. Writers differ in which empty values they leave out.
pub fn is_same(one: &Value, other: &Value) -> bool {
    fn pruned(value: &Value) -> Value {
        match value {
            Value::Object(members) => {
                let kept = members.iter().map(|(key, value)| (key.clone(), pruned(value)));
                let kept: serde_json::Map<_, _> = kept.filter(|(_, it)| !it.is_null()).collect();
                if kept.is_empty() { Value::Null } else { kept.into() }
            }
            Value::Array(items) if !items.is_empty() => items.iter().map(pruned).collect(),
            Value::Array(_) => Value::Null,
            text if text == "" => Value::Null,
            other => other.clone(),
        }
    }
    pruned(one) == pruned(other)
}

fn keys(value: &Value) -> Option<Vec<&str>> {
    match value {
        Value::Object(members) => Some(members.keys().map(String::as_str).collect()),
        Value::Array(items) => items.iter().map(item_name).collect(),
        _ => None,
    }
}

fn child(value: &Value, key: &str) -> Value {
    let Some(items) = value.as_array() else { return value[key].clone() };
    let mut named =
        Vec::from_iter(items.iter().filter(|item| item_name(item) == Some(key)).cloned());
    if named.len() > 1 { named.into() } else { named.pop().unwrap_or_default() }
}

/// With `--name value` as `--name=value`, so that each flag is one item.
fn with_joined_flags(pod: &Value) -> Value {
    let mut pod = pod.clone();
    let containers = pod.pointer_mut("/spec/containers").and_then(Value::as_array_mut);
    let is_ours = |container: &&mut Value| container["command"][0] == container["name"];
    for container in containers.into_iter().flatten().filter(is_ours) {
        let Some(words) = container.get_mut("command").and_then(Value::as_array_mut) else {
            continue;
        };
        words.dedup_by(|next, flag| match (flag.as_str(), next.as_str()) {
            (Some(name), Some(value))
                if name.starts_with("--") && !name.contains('=') && !value.starts_with('-') =>
            {
                *flag = format!("{name}={value}").into();
                true
            }
            _ => false,
        });
    }
    pod
}

impl Edit {
    /// False if the pod no longer has the field's parent.
    pub fn carry_into(&self, pod: &mut Value) -> bool {
        let Some((last, parents)) = self.path.split_last() else { return false };
        let parent = parents.iter().try_fold(pod, |value, key| match value {
            Value::Array(items) => items.iter_mut().find(|item| item_name(item) == Some(key)),
            other => other.get_mut(key),
        });
        match (parent, self.value.clone()) {
            (Some(Value::Object(members)), Value::Null) => drop(members.remove(last)),
            (Some(Value::Object(members)), value) => drop(members.insert(last.clone(), value)),
            (Some(Value::Array(items)), value) => {
                let is_it = |item: &Value| item_name(item) == Some(last);
                let place = items.iter().position(is_it).unwrap_or(items.len());
                items.retain(|item| !is_it(item));
                let replacement = match value {
                    Value::Null => Vec::new(),
                    Value::Array(duplicates) => duplicates,
                    item => vec![item],
                };
                items.splice(place..place, replacement);
            }
            (_, value) => return value.is_null(),
        }
        true
    }

    pub fn is_deletion(&self) -> bool {
        self.value.is_null()
    }

    pub fn places_data(&self) -> bool {
        self.path.iter().any(|key| DATA.contains(&key.as_str()))
    }
}

/// Shows a value only where people do not put credentials.
impl fmt::Display for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = Vec::from_iter(self.path.iter().map(String::as_str));
        let (place, is_flag) = match path[..] {
            ["spec", "containers", _, "command" | "args", flag] => (flag.to_owned(), true),
            ["spec", "containers", _, ref rest @ ..] if !rest.is_empty() => (rest.join("."), false),
            _ => (path.join("."), false),
        };
        let may_be_secret = path.contains(&"env")
            || ["secret", "password", "token", "key"].iter().any(|word| place.ends_with(word));
        match &self.value {
            Value::Null => write!(f, "{place} is deleted"),
            Value::String(text) if may_be_secret || text.contains("://") && text.contains('@') => {
                write!(f, "{place} is set")
            }
            Value::String(text) if is_flag => f.write_str(text),
            Value::Array(_) | Value::Object(_) => write!(f, "{place} is set"),
            value => write!(f, "{place} is {value}"),
        }
    }
}

impl fmt::Debug for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
