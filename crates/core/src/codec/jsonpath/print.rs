//! Results spelled as Go spells them, since scripts compare the text.

use serde_json::Value;

const INDENT: &str = "    ";

pub(super) fn as_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => number.as_f64().map(float).unwrap_or_default(),
        _ => escape_markup(&value.to_string()),
    }
}

/// Indented by one level, with no newline at the end.
pub(super) fn as_array_item(value: &Value) -> String {
    let narrow = escape_markup(&format!("{value:#}"));
    let widen = |line: &str| {
        let text = line.trim_start_matches(' ');
        INDENT.repeat(1 + (line.len() - text.len()) / 2) + text
    };
    narrow.lines().map(widen).collect::<Vec<_>>().join("\n")
}

fn float(number: f64) -> String {
    let scientific = format!("{number:e}");
    let parts = scientific.split_once('e');
    match parts.and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) if !(-4..6).contains(&power) => format!("{digits}e{power:+03}"),
        _ => number.to_string(),
    }
}

/// In JSON these can only be inside a string.
fn escape_markup(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => {
                escaped += &format!("\\u{:04x}", u32::from(character));
            }
            _ => escaped.push(character),
        }
    }
    escaped
}
