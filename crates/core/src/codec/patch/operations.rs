//! JSON patches (RFC 6902), within bounds and with the liberties that kubeadm allows.

use json_patch::jsonptr::PointerBuf;
use json_patch::{AddOperation, PatchErrorKind, PatchOperation};
use serde::Deserialize;
use serde_json::Value;

use super::Fault;
use crate::codec::yaml::Limits;

pub(super) fn parse(patch: &Value) -> Result<Vec<PatchOperation>, Fault> {
    let items = patch.as_array().ok_or_else(|| Fault::at("", "a +json patch must be a list"))?;
    let operation = |(index, item): (usize, &Value)| {
        // serde would take a list for the fields in order, and its messages quote values.
        let parsed = PatchOperation::deserialize(item).ok().filter(|_| item.is_object());
        parsed.ok_or_else(|| {
            let why = match item["op"].as_str() {
                Some("add" | "replace" | "test") => "needs a value, and a path that starts with /",
                Some("move" | "copy") => "needs a from and a path that start with /",
                Some("remove") => "needs a path that starts with /",
                _ => "needs an op: add, remove, replace, move, copy or test",
            };
            Fault::at(&format!("/{index}"), format!("operation {} {why}", index + 1))
        })
    };
    items.iter().enumerate().map(operation).collect()
}

/// `allowance` is how many more bytes may be copied or moved.
pub(super) fn apply(
    document: &mut Value,
    patch: &Value,
    allowance: &mut usize,
) -> Result<(), Fault> {
    for (index, operation) in parse(patch)?.into_iter().enumerate() {
        perform(document, operation, allowance).map_err(|why| {
            Fault::at(&format!("/{index}"), format!("operation {} {why}", index + 1))
        })?;
    }
    Ok(())
}

fn perform(
    document: &mut Value,
    mut operation: PatchOperation,
    allowance: &mut usize,
) -> Result<(), &'static str> {
    use PatchOperation::{Add, Copy, Move, Remove, Replace, Test};

    let inserts = matches!(operation, Add(_) | Copy(_) | Move(_));
    let (path, from, value) = match &mut operation {
        Add(it) => (&mut it.path, None, Some(&it.value)),
        Replace(it) => (&mut it.path, None, Some(&it.value)),
        Copy(it) => (&mut it.path, Some(&mut it.from), None),
        Move(it) => (&mut it.path, Some(&mut it.from), None),
        Remove(it) => (&mut it.path, None, None),
        Test(it) => (&mut it.path, None, None),
    };
    *path = counted_from_the_start(document, path, inserts);
    let source = from.and_then(|from| {
        *from = counted_from_the_start(document, from, false);
        document.pointer(from.as_str())
    });
    if let Some(source) = source {
        let left = allowance.checked_sub(source.to_string().len());
        *allowance = left.ok_or("brings what is copied or moved past the limit of 4 MiB")?;
    }
    // As deep as a YAML file may be. Whatever handles the result recurses.
    if value.or(source).is_some_and(|value| path.count() + depth(value) > Limits::USUAL.depth) {
        return Err("nests the document too deeply");
    }
    let operation = match operation {
        // For kubeadm, a field that a mapping lacks is there and null.
        Replace(it) if is_missing_field(document, &it.path) => {
            Add(AddOperation { path: it.path, value: it.value })
        }
        Test(it) if it.value.is_null() && is_missing_field(document, &it.path) => return Ok(()),
        other => other,
    };
    json_patch::patch_unsafe(document, &[operation]).map_err(|error| match error.kind {
        PatchErrorKind::TestFailed => "tests for a value that is not there",
        PatchErrorKind::InvalidFromPointer => "has a from that does not exist",
        PatchErrorKind::CannotMoveInsideItself => "moves a value into itself",
        _ => "has a path that does not exist",
    })
}

/// kubeadm takes -1 for the last item of a list, or for the place after it when it `inserts`.
fn counted_from_the_start(document: &Value, path: &PointerBuf, inserts: bool) -> PointerBuf {
    let (mut counted, mut place) = (PointerBuf::new(), Some(document));
    let mut tokens = path.tokens().peekable();
    while let Some(token) = tokens.next() {
        let extra = usize::from(inserts && tokens.peek().is_none());
        let back = token.encoded().strip_prefix('-').and_then(|digits| digits.parse().ok());
        let length = place.and_then(Value::as_array).map(|items| items.len() + extra);
        let index = length.zip(back).and_then(|(length, back)| length.checked_sub(back));
        let token = index.map_or(token.into_owned(), Into::into);
        place = place.and_then(|place| place.pointer(&format!("/{}", token.encoded())));
        counted.push_back(token);
    }
    counted
}

fn is_missing_field(document: &Value, path: &PointerBuf) -> bool {
    let parent = path.parent().and_then(|parent| document.pointer(parent.as_str()));
    parent.is_some_and(Value::is_object) && document.pointer(path.as_str()).is_none()
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
