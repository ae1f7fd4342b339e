//! Kubernetes' strategic merge: a merge patch in which some lists merge item by item.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::Fault;
use crate::codec::yaml::{child_pointer, shown_key};

const DIRECTIVE: &str = "$patch";
const RETAIN_KEYS: &str = "$retainKeys";
const SET_ORDER: &str = "$setElementOrder/";
const DELETE_FROM: &str = "$deleteFromPrimitiveList/";

type Members = Map<String, Value>;

/// What tells the items of a list apart.
#[derive(Clone, Copy)]
enum Identity {
    Field(&'static str),
    Whole,
}

impl Identity {
    /// Of the list `field` in a mapping below `parent`, or none if a patch replaces that list.
    /// These are the lists of a Pod and a Deployment. A KubeletConfiguration merges none.
    fn of_list(parent: &str, field: &str) -> Option<Self> {
        let is_container =
            |name| matches!(name, "containers" | "initContainers" | "ephemeralContainers");
        Some(Self::Field(match (parent, field) {
            ("metadata", "finalizers") => return Some(Self::Whole),
            ("metadata", "ownerReferences") => "uid",
            ("spec", _) if is_container(field) => "name",
            ("spec", "volumes" | "imagePullSecrets" | "schedulingGates" | "resourceClaims") => {
                "name"
            }
            ("spec", "hostAliases") | ("status", "podIPs" | "hostIPs") => "ip",
            ("spec", "topologySpreadConstraints") => "topologyKey",
            ("status", "conditions") => "type",
            ("status", "resourceClaimStatuses") => "name",
            (_, "env") if is_container(parent) => "name",
            (_, "ports") if is_container(parent) => "containerPort",
            (_, "volumeMounts") if is_container(parent) => "mountPath",
            (_, "volumeDevices") if is_container(parent) => "devicePath",
            _ => return None,
        }))
    }

    fn of(self, item: &Value) -> Option<String> {
        let name = match self {
            Self::Field(field) => item.get(field)?,
            Self::Whole => item,
        };
        (!name.is_null() && !name.is_object() && !name.is_array()).then(|| name.to_string())
    }

    /// For an item of the patch's list at `list`.
    fn require(self, item: &Value, list: &str, index: usize) -> Result<String, Fault> {
        self.of(item).ok_or_else(|| {
            let why = match self {
                Self::Field(field) => format!("each item of this list needs its {field}"),
                Self::Whole => "each item of this list must be a plain value".to_owned(),
            };
            Fault::at(&format!("{list}/{index}"), why)
        })
    }

    /// Where each name first occurs. Names do repeat: CoreDNS has port 53 twice.
    fn places(self, items: &[Value]) -> HashMap<Option<String>, usize> {
        items.iter().enumerate().rev().map(|(place, item)| (self.of(item), place)).collect()
    }
}

pub(super) fn apply(document: &mut Value, patch: &Value) -> Result<(), Fault> {
    match (document, patch) {
        (Value::Object(members), Value::Object(patch)) => merge_mapping(members, patch, "", ""),
        _ => Err(Fault::at("", "only mappings can be merged")),
    }
}

/// `name` is the field that holds `target`, or the list that it is in. `at` points to `patch`.
fn merge_mapping(target: &mut Members, patch: &Members, name: &str, at: &str) -> Result<(), Fault> {
    if let Some(directive) = patch.get(DIRECTIVE) {
        *target = match directive.as_str() {
            Some("replace") => plain_members(patch),
            Some("delete") => Members::new(),
            _ => return Err(unknown_directive(at)),
        };
        return Ok(());
    }
    retain_keys(target, patch, at)?;
    let order_of = |field: &str| patch.contains_key(&format!("{SET_ORDER}{field}"));
    let mut former = Members::new();
    for (field, change) in patch.iter().filter(|(field, _)| !is_directive(field)) {
        let at = child_pointer(at, field);
        if order_of(field) {
            former.insert(field.clone(), target.get(field).cloned().unwrap_or_default());
        }
        match (target.get_mut(field), change, Identity::of_list(name, field)) {
            (Some(Value::Object(members)), Value::Object(change), _) => {
                merge_mapping(members, change, field, &at)?;
            }
            (Some(Value::Array(items)), Value::Array(change), Some(identity)) => {
                merge_list(items, change, identity, field, &at)?;
            }
            (Some(Value::Array(items)), Value::Array(change), None) => {
                *items = change.iter().filter_map(replacing_item).collect();
            }
            (_, _, Some(_)) if !change.is_array() && !change.is_null() => {
                return Err(Fault::at(&at, format!("{field} must be a list")));
            }
            _ => {
                match plain(change) {
                    Some(value) => target.insert(field.clone(), value),
                    None => target.remove(field),
                };
            }
        }
    }
    for (key, listed) in patch {
        let Some(field) = key.strip_prefix(SET_ORDER).or(key.strip_prefix(DELETE_FROM)) else {
            continue;
        };
        let at = child_pointer(at, key);
        let listed = listed.as_array().ok_or_else(|| Fault::at(&at, "this must be a list"))?;
        let Some(Value::Array(items)) = target.get_mut(field) else { continue };
        if key.starts_with(DELETE_FROM) {
            let unwanted = names(listed, Identity::Whole, &at)?;
            let unwanted: HashSet<_> = unwanted.into_iter().map(Some).collect();
            items.retain(|item| !unwanted.contains(&Identity::Whole.of(item)));
        } else {
            let identity = Identity::of_list(name, field).unwrap_or(Identity::Whole);
            check_order(patch.get(field), listed, identity, &at)?;
            let before = former.get(field).map_or(items.as_slice(), items_of);
            let before = identity.places(before);
            arrange(items, listed, &before, identity);
        }
    }
    Ok(())
}

fn retain_keys(target: &mut Members, patch: &Members, at: &str) -> Result<(), Fault> {
    let Some(listed) = patch.get(RETAIN_KEYS) else { return Ok(()) };
    let fault = |why: String| Fault::at(&child_pointer(at, RETAIN_KEYS), why);
    let listed = listed.as_array().ok_or_else(|| fault(format!("{RETAIN_KEYS} must be a list")))?;
    let kept: HashSet<_> = listed.iter().filter_map(Value::as_str).collect();
    let mut set = patch.iter().filter(|(key, value)| !is_directive(key) && !value.is_null());
    if let Some((key, _)) = set.find(|(key, _)| !kept.contains(key.as_str())) {
        return Err(fault(format!("{RETAIN_KEYS} lacks {}, which is set here", shown_key(key))));
    }
    target.retain(|key, _| kept.contains(key.as_str()));
    Ok(())
}

fn merge_list(
    items: &mut Vec<Value>,
    patch: &[Value],
    identity: Identity,
    name: &str,
    at: &str,
) -> Result<(), Fault> {
    let (mut changes, mut deleted, mut replaces) = (Vec::new(), HashSet::new(), false);
    for (index, item) in patch.iter().enumerate() {
        match item.get(DIRECTIVE).map(Value::as_str) {
            None => changes.push((index, item)),
            Some(Some("replace")) => replaces = true,
            Some(Some("delete")) => _ = deleted.insert(Some(identity.require(item, at, index)?)),
            Some(_) => return Err(unknown_directive(&format!("{at}/{index}"))),
        }
    }
    let mentioned: Vec<_> = changes.iter().filter_map(|(_, item)| plain(item)).collect();
    if replaces {
        *items = mentioned;
        return Ok(());
    }
    items.retain(|item| !deleted.contains(&identity.of(item)));
    let before = identity.places(items);
    let mut places = before.clone();
    for (index, change) in changes {
        let key = Some(identity.require(change, at, index)?);
        match places.get(&key).and_then(|place| items.get_mut(*place)) {
            Some(item) => {
                if let (Value::Object(members), Value::Object(change)) = (item, change) {
                    merge_mapping(members, change, name, &format!("{at}/{index}"))?;
                }
            }
            None => {
                places.insert(key, items.len());
                items.extend(plain(change));
            }
        }
    }
    arrange(items, &mentioned, &before, identity);
    Ok(())
}

/// The items that `order` names come in that order, and the others keep theirs. One of the others
/// goes ahead of a named item only if it was ahead of it `before`, so new items come early.
fn arrange(
    items: &mut Vec<Value>,
    order: &[Value],
    before: &HashMap<Option<String>, usize>,
    identity: Identity,
) {
    let order = identity.places(order);
    let rank = |item: &Value| order.get(&identity.of(item));
    let old_place = |item: &Value| before.get(&identity.of(item));
    let (mut named, mut others): (Vec<_>, Vec<_>) =
        items.drain(..).partition(|item| rank(item).is_some());
    named.sort_by_cached_key(rank);
    others.sort_by_cached_key(old_place);
    let mut others = others.into_iter().peekable();
    for item in named {
        let was_ahead =
            |other: &Value| old_place(other).is_some() && old_place(other) < old_place(&item);
        items.extend(std::iter::from_fn(|| others.next_if(was_ahead)));
        items.push(item);
    }
    items.extend(others);
}

/// A patch that gives a list and also its order must not contradict itself.
fn check_order(
    list: Option<&Value>,
    order: &[Value],
    identity: Identity,
    at: &str,
) -> Result<(), Fault> {
    let mut remaining = names(order, identity, at)?.into_iter();
    let mut given = list.map_or(&[][..], items_of).iter().filter(|it| it.get(DIRECTIVE).is_none());
    let mut comes_later = |wanted: Option<String>| remaining.any(|name| Some(name) == wanted);
    if order.is_empty() || given.all(|item| comes_later(identity.of(item))) {
        return Ok(());
    }
    Err(Fault::at(at, "this order leaves out or swaps items of the list that it is for"))
}

fn names(items: &[Value], identity: Identity, at: &str) -> Result<Vec<String>, Fault> {
    items.iter().enumerate().map(|(index, item)| identity.require(item, at, index)).collect()
}

fn items_of(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// What a part of a patch adds where there is nothing to merge it with. As in Kubernetes, a
/// mapping with `$patch` adds nothing, even if it says `replace`.
fn plain(value: &Value) -> Option<Value> {
    match value {
        Value::Null => None,
        Value::Object(members) if members.contains_key(DIRECTIVE) => None,
        Value::Object(members) => Some(plain_members(members).into()),
        Value::Array(items) => Some(items.iter().filter_map(plain).collect()),
        _ => Some(value.clone()),
    }
}

/// In a list that does not merge, kubeadm overlooks `$patch` and keeps the rest of the item.
fn replacing_item(item: &Value) -> Option<Value> {
    match item {
        Value::Object(members) if members.len() > 1 => Some(plain_members(members).into()),
        _ => plain(item),
    }
}

fn plain_members(members: &Members) -> Members {
    let fields = members.iter().filter(|(key, _)| !is_directive(key));
    fields.filter_map(|(key, value)| Some((key.clone(), plain(value)?))).collect()
}

fn is_directive(key: &str) -> bool {
    [DIRECTIVE, RETAIN_KEYS].contains(&key)
        || key.starts_with(SET_ORDER)
        || key.starts_with(DELETE_FROM)
}

fn unknown_directive(at: &str) -> Fault {
    Fault::at(&child_pointer(at, DIRECTIVE), format!("{DIRECTIVE} must be replace or delete"))
}
