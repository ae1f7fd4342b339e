//! YAML in and out. No message from here shows a value, because files hold tokens and keys.

mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, thread};

use serde::de::{self, Deserialize, Deserializer};
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Error, Spanned};
pub use write::{to_stream, to_string};

use crate::{Code, Problem, problem};

#[derive(Clone, Copy)]
pub struct Limits {
    pub bytes: usize,
    pub depth: usize,
    documents: usize,
    nodes: usize,
}

impl Limits {
    /// Twice the depth that a pod needs. The parser recurses, and 64 levels can fill a thread's stack.
    pub const USUAL: Self = Self { bytes: 4 << 20, depth: 24, documents: 1024, nodes: 250_000 };
    /// For objects of any kind. Real CRDs take megabytes and some 40 levels, and JSON ends at 128.
    pub const OBJECTS: Self =
        Self { bytes: 32 << 20, depth: 96, documents: 50_000, nodes: 3_000_000 };
}

const NO_BREAK_SPACE: &str = "invalid YAML: a no-break space (U+00A0); type a plain space instead";

#[derive(Clone, PartialEq)]
pub struct Document {
    pub value: Value,
    /// The line of each key and list item, by JSON pointer.
    pub lines: BTreeMap<String, u64>,
    /// The keys that were given twice.
    pub duplicate_keys: Vec<Problem>,
}

#[derive(Clone, PartialEq)]
pub struct Stream {
    /// Without the empty ones.
    pub documents: Vec<Document>,
    /// The first key that was given twice. Its later value is the one in `documents`.
    pub duplicate_key: Option<Problem>,
}

/// Reads one document, which may be JSON. Empty text is null.
pub fn parse(text: &str) -> Result<Value, Problem> {
    let mut stream = parse_stream("", text.as_bytes())?;
    match (stream.duplicate_key, stream.documents.pop()) {
        (Some(problem), _) => Err(problem),
        _ if !stream.documents.is_empty() => {
            Err(problem!(InvalidConfig, "more than one YAML document"))
        }
        (None, only) => Ok(only.map(|document| document.value).unwrap_or_default()),
    }
}

/// Reads a file as an editor may have saved it. `origin` names it in messages.
pub fn parse_stream(origin: &str, bytes: &[u8]) -> Result<Stream, Problem> {
    parse_within(Limits::USUAL, origin, bytes)
}

/// The same under [`Limits::OBJECTS`], on a stack that is deep enough for them.
pub fn parse_objects(origin: &str, bytes: &[u8]) -> Result<Stream, Problem> {
    const STACK: usize = 64 << 20;
    let parse = || parse_within(Limits::OBJECTS, origin, bytes);
    let parsed = thread::scope(|scope| {
        thread::Builder::new().stack_size(STACK).spawn_scoped(scope, parse).ok()?.join().ok()
    });
    parsed.ok_or_else(|| problem!(Internal, "cannot start a thread to read {origin}"))?
}

fn parse_within(limits: Limits, origin: &str, bytes: &[u8]) -> Result<Stream, Problem> {
    let text =
        text_within(limits, bytes).map_err(|problem| located(origin, 0, &problem.summary))?;
    let read = |policy| {
        let mut options = serde_saphyr::Options::default();
        options.with_snippet = false;
        // File modes in manifests are written 0644.
        options.legacy_octal_numbers = true;
        options.duplicate_keys = policy;
        let budget = options.budget.get_or_insert_default();
        (budget.max_depth, budget.max_documents) = (limits.depth, limits.documents);
        (budget.max_nodes, budget.max_events) = (limits.nodes, 4 * limits.nodes);
        serde_saphyr::from_str_multiple_with_options::<_, Vec<Spanned<Node>>>(&text, options)
    };
    let (nodes, duplicate_key) = match read(DuplicateKeyPolicy::Error) {
        Err(error) if matches!(error.original_error(), Error::DuplicateMappingKey { .. }) => {
            (read(DuplicateKeyPolicy::LastWins), Some(describe(origin, &error, limits)))
        }
        other => (other, None),
    };
    let document = |node: Spanned<Node>| {
        let (mut lines, mut duplicate_keys) = (BTreeMap::new(), Vec::new());
        if duplicate_key.is_some() {
            node.value.find_duplicates(origin, &mut duplicate_keys);
        }
        let value = node.value.into_value(String::new(), node.referenced.line(), &mut lines);
        (!value.is_null()).then_some(Document { value, lines, duplicate_keys })
    };
    let nodes = nodes.map_err(|error| {
        let line = error.location().map_or(0, |location| location.line());
        pasted_by_mistake(origin, &text, line).unwrap_or_else(|| describe(origin, &error, limits))
    })?;
    let documents: Vec<_> = nodes.into_iter().filter_map(document).collect();
    // Indenting with no-break spaces is valid YAML, in which a field silently becomes another.
    let keys = documents.iter().flat_map(|document| &document.lines);
    let indented = keys.filter(|(pointer, _)| pointer.contains("/\u{a0}"));
    let swallowed = swallowed_keys(&documents, &text);
    match indented.map(|(_, line)| *line).chain(swallowed).min() {
        Some(line) => Err(located(origin, line, NO_BREAK_SPACE)),
        None => Ok(Stream { documents, duplicate_key }),
    }
}

/// The lines on which a no-break space after a key has made one text of the key and its value.
fn swallowed_keys(documents: &[Document], text: &str) -> Vec<u64> {
    let suspects = (1..).zip(text.lines()).filter_map(|(number, line)| {
        let line = line.trim_start_matches([' ', '-']);
        Some((number, line))
            .filter(|_| line.split(' ').next().is_some_and(|it| it.contains(":\u{a0}")))
    });
    let is_value = |line: &str| {
        let mut texts = documents.iter().flat_map(|document| {
            document.lines.keys().filter_map(|it| document.value.pointer(it)?.as_str())
        });
        texts.any(|text| text.starts_with(line.trim_end()) && !text.contains('\n'))
    };
    suspects.take(16).filter(|(_, line)| is_value(line)).map(|(number, _)| number).collect()
}

/// What a copy from a web page or a chat brings along, if it explains an error at `line`.
fn pasted_by_mistake(origin: &str, text: &str, line: u64) -> Option<Problem> {
    // The parser may notice only on the next line.
    let mut near = (1..=line).zip(text.lines()).filter(|(number, _)| number + 1 >= line);
    near.find_map(|(number, text)| {
        let why = if text.starts_with("```") {
            "invalid YAML: a Markdown code fence; delete this line"
        } else if text.contains(":\u{a0}") || text.trim_start_matches(' ').starts_with('\u{a0}') {
            NO_BREAK_SPACE
        } else {
            return None;
        };
        Some(located(origin, number, why))
    })
}

/// The text of a file, in whichever encoding an editor saved it.
pub fn text_of(bytes: &[u8]) -> Result<String, Problem> {
    text_within(Limits::USUAL, bytes)
}

fn text_within(limits: Limits, bytes: &[u8]) -> Result<String, Problem> {
    if bytes.len() > limits.bytes {
        return Err(problem!(InvalidConfig, "larger than the limit of {} MiB", limits.bytes >> 20));
    }
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let units: Vec<_> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| rest.is_empty())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8(bytes.to_vec()).ok(),
    };
    // The parser would take a NUL for the end, and drop what follows without a word.
    let text = text
        .filter(|text| !text.contains('\0'))
        .ok_or_else(|| problem!(InvalidConfig, "not UTF-8, or UTF-16 with a byte order mark"))?;
    // Files joined with cat can have a byte order mark before each document.
    Ok(text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n").replace("\r\n", "\n"))
}

fn describe(origin: &str, error: &Error, limits: Limits) -> Problem {
    let why = match error.original_error() {
        Error::DuplicateMappingKey { key, .. } => {
            format!("duplicate key {}", shown_key(key.as_deref().unwrap_or_default()))
        }
        Error::Budget { .. }
        | Error::AliasReplayLimitExceeded { .. }
        | Error::AliasExpansionLimitExceeded { .. }
        | Error::AliasReplayStackDepthExceeded { .. } => {
            let Limits { depth, documents, nodes, .. } = limits;
            format!(
                "too deeply nested, or too large once aliases are expanded; the limits are {depth} levels, {documents} documents and {nodes} values"
            )
        }
        Error::UnknownAnchor { .. } => {
            "unknown anchor; quote a value that starts with *".to_owned()
        }
        // The scanner's messages describe syntax and hold at most one character of the input.
        Error::ExternalMessage { msg, .. } => format!("invalid YAML: {msg}"),
        _ => "invalid YAML: this value cannot be read".to_owned(),
    };
    located(origin, error.location().map_or(0, |location| location.line()), &why)
}

fn located(origin: &str, line: u64, why: &str) -> Problem {
    Problem::new(
        Code::InvalidConfig,
        match (origin, line) {
            ("", 0) => why.to_owned(),
            ("", _) => format!("line {line}: {why}"),
            (_, 0) => format!("{origin}: {why}"),
            _ => format!("{origin}:{line}: {why}"),
        },
    )
}

/// A key as far as it looks like a field's name: `{token:abc...}` makes a key of a secret.
pub(crate) fn shown_key(key: &str) -> String {
    let is_name =
        key.len() < 40 && key.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if is_name {
        return key.to_owned();
    }
    key.chars().take_while(char::is_ascii_alphabetic).take(6).chain("...".chars()).collect()
}

pub(crate) fn child_pointer(parent: &str, key: &str) -> String {
    format!("{parent}/{}", key.replace('~', "~0").replace('/', "~1"))
}

/// The entry for a JSON pointer, or else for the nearest of its ancestors.
pub(crate) fn innermost<'a, T>(entries: &'a BTreeMap<String, T>, pointer: &str) -> Option<&'a T> {
    std::iter::successors(Some(pointer), |it| it.rsplit_once('/').map(|(parent, _)| parent))
        .find_map(|pointer| entries.get(pointer))
}

/// A value whose children remember their lines.
enum Node {
    Scalar(Value),
    List(Vec<Spanned<Node>>),
    Map(Vec<(Spanned<String>, Node)>),
}

impl Node {
    fn find_duplicates(&self, origin: &str, found: &mut Vec<Problem>) {
        const ENOUGH: usize = 20;
        match self {
            Self::Scalar(_) => {}
            Self::List(items) => {
                items.iter().for_each(|item| item.value.find_duplicates(origin, found));
            }
            Self::Map(entries) => {
                let mut seen = BTreeSet::new();
                for (key, node) in entries {
                    if !seen.insert(&key.value) && found.len() < ENOUGH {
                        let why = format!("duplicate key {}", shown_key(&key.value));
                        found.push(located(origin, key.referenced.line(), &why));
                    }
                    node.find_duplicates(origin, found);
                }
            }
        }
    }

    fn into_value(self, pointer: String, line: u64, lines: &mut BTreeMap<String, u64>) -> Value {
        let mut child = |key: &str, node: Self, line| {
            node.into_value(child_pointer(&pointer, key), line, lines)
        };
        let value = match self {
            Self::Scalar(value) => value,
            Self::List(items) => (items.into_iter().enumerate())
                .map(|(index, item)| child(&index.to_string(), item.value, item.referenced.line()))
                .collect(),
            Self::Map(entries) => (entries.into_iter())
                .map(|(key, node)| {
                    (key.value.clone(), child(&key.value, node, key.referenced.line()))
                })
                .collect(),
        };
        // No field has a longer path, and long keys above many children would multiply in memory.
        if pointer.len() <= 256 {
            lines.insert(pointer, line);
        }
        value
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),+) => {
        $(fn $method<E: de::Error>(self, value: $type) -> Result<Node, E> {
            Ok(Node::Scalar(value.into()))
        })+
    };
}

impl<'de> de::Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E: de::Error>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_none<E: de::Error>(self) -> Result<Node, E> {
        self.visit_unit()
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose());
        items.collect::<Result<_, _>>().map(Node::List)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        let entries = std::iter::from_fn(|| entries.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(Node::Map)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn reads_what_kubernetes_reads() {
        let text = "base: &b {mode: 0644, up: yes}\nother:\n  <<: *b\n  up: 'no'\n1: x\n";
        let expected = json!({"base": {"mode": 420, "up": true}, "other": {"mode": 420, "up": "no"}, "1": "x"});
        assert_eq!(parse(text), Ok(expected));
        assert_eq!(parse("a: |\n  b:\u{a0}c\n"), Ok(json!({"a": "b:\u{a0}c\n"})));
        assert_eq!(parse("# nothing\n---\n"), Ok(Value::Null));
    }

    #[test]
    fn refusals_give_the_line_and_no_value() {
        let deep = format!("{}{}", "[".repeat(100), "]".repeat(100));
        let deep_aliases: String = (1..99).map(|n| format!(", &a{n} [*a{}]", n - 1)).collect();
        let wide_aliases = format!("[&a {}{}]", "x".repeat(1 << 20), ", *a".repeat(99));
        for (text, expected) in [
            ("a: 1\nb: hunter2\n  c: 3\n", "line 3: invalid YAML"),
            ("a: hunter2\nb: 1\na: hunter2\n", "line 3: duplicate key a"),
            ("a: 1\nb: *hunter2\n", "line 2: unknown anchor"),
            ("a: !!int hunter2\n", "line 1: invalid YAML"),
            ("a:\u{a0}hunter2\nb: 1\n", "line 1: invalid YAML: a no-break space"),
            ("a:\n\u{a0}\u{a0}b: hunter2\n", "line 2: invalid YAML: a no-break space"),
            ("a:\n  b:\u{a0}hunter2\n", "line 2: invalid YAML: a no-break space"),
            ("```yaml\na: hunter2\n```\n", "line 1: invalid YAML: a Markdown code fence"),
            ("a: 1\n---\nb: 1\n", "more than one"),
            ("a: 1\n\0b: 1\n", "not UTF-8"),
            (&format!("[&a0 x{deep_aliases}]"), "line 1: too deeply nested"),
            (&wide_aliases, "line 1: too deeply nested, or too large"),
            (&deep, "line 1: too deeply nested"),
            (&"#".repeat(Limits::USUAL.bytes + 1), "larger than"),
        ] {
            let message = parse(text).unwrap_err().to_string();
            assert!(message.starts_with(expected) && !message.contains("hunter2"), "{message}");
        }
    }

    #[test]
    fn any_text_that_is_written_reads_back() {
        let pieces = [
            "", " ", "\n", "\t", "\r", ":", "#", "-", "?", "'", "\"", "\\", "*", "[", ",", "|",
            "~", "no", "null", "0", "1", "x", "e", ".", "_", "<<", "---", "é", "\u{85}",
            "\u{feff}",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let text: String =
                (0..random.usize(..5)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let value = json!({"a": [[text], {"b": text, "c": {}}], text.clone(): text});
            assert_eq!(parse(&to_string(&value)), Ok(value), "{text:?}");
        }
    }
}
