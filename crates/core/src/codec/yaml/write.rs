//! Writes YAML laid out as kubeadm's is, because people edit these files with sed: block style,
//! sorted keys, lists level with their key, and no folded lines.

use serde_json::Value;

pub fn to_string(value: &Value) -> String {
    let mut out = String::new();
    write_value(&mut out, value, 0);
    out
}

/// Several documents as one file.
pub fn to_stream<'a>(documents: impl IntoIterator<Item = &'a Value>) -> String {
    Vec::from_iter(documents.into_iter().map(to_string)).join("---\n")
}

/// Continues the current line, whose content starts at column `indent`, and ends with a newline.
fn write_value(out: &mut String, value: &Value, indent: usize) {
    let margin = " ".repeat(indent);
    match value {
        Value::Object(members) if !members.is_empty() => {
            let mut members: Vec<_> = members.iter().collect();
            members.sort_by_key(|(key, _)| *key);
            for (index, (key, member)) in members.into_iter().enumerate() {
                out.extend([if index == 0 { "" } else { &margin }, &scalar(key), ":"]);
                let (separator, inner) = match member {
                    Value::Object(map) if !map.is_empty() => (format!("\n{margin}  "), indent + 2),
                    Value::Array(list) if !list.is_empty() => (format!("\n{margin}"), indent),
                    _ => (" ".to_owned(), indent + 2),
                };
                out.push_str(&separator);
                write_value(out, member, inner);
            }
        }
        Value::Array(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                out.extend([if index == 0 { "" } else { &margin }, "- "]);
                write_value(out, item, indent + 2);
            }
        }
        Value::String(text) if indent > 0 && fits_literal_block(text) => {
            out.push_str(if text.ends_with('\n') { "|\n" } else { "|-\n" });
            for line in text.lines() {
                out.extend([if line.is_empty() { "" } else { &margin }, line, "\n"]);
            }
        }
        Value::String(text) => out.extend([&scalar(text), "\n"]),
        other => out.extend([&other.to_string(), "\n"]),
    }
}

fn needs_escape(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

fn fits_literal_block(text: &str) -> bool {
    text.contains('\n')
        && !text.starts_with([' ', '\n'])
        && !text.ends_with("\n\n")
        && text.split('\n').all(|line| !line.ends_with(' ') && !line.contains(needs_escape))
}

fn scalar(text: &str) -> String {
    if text.contains(needs_escape) || reads_as_another_type(text) {
        let escape = |c| match c {
            '"' | '\\' => format!("\\{c}"),
            '\n' => "\\n".to_owned(),
            c if needs_escape(c) => format!("\\u{:04x}", u32::from(c)),
            c => c.to_string(),
        };
        format!("\"{}\"", text.chars().map(escape).collect::<String>())
    } else if reads_as_syntax(text) {
        format!("'{}'", text.replace('\'', "''"))
    } else {
        text.to_owned()
    }
}

/// By the rules of YAML 1.1, which Kubernetes follows, erring towards quotes.
fn reads_as_another_type(text: &str) -> bool {
    const WORDS: [&str; 15] = [
        "", "~", "null", "true", "false", "yes", "no", "on", "off", "y", "n", ".inf", ".nan", "<<",
        "=",
    ];
    let lower = text.to_ascii_lowercase().replace('_', "");
    let bare = lower.trim_start_matches(['+', '-']);
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let is_base_60 = bare.contains(':') && bare.replacen('.', "", 1).split(':').all(is_digits);
    let is_date = bare.split_once('-').is_some_and(|(year, _)| year.len() == 4 && is_digits(year));
    WORDS.contains(&bare)
        || bare.parse::<f64>().is_ok()
        || ["0x", "0o", "0b"].iter().any(|prefix| bare.starts_with(prefix))
        || is_base_60
        || is_date
}

fn reads_as_syntax(text: &str) -> bool {
    text.starts_with(|c: char| c.is_whitespace() || "#,[]{}&*!|>'\"%@`?".contains(c))
        || ["- ", "---", "..."].iter().any(|start| text.starts_with(start))
        || text.ends_with(|c: char| c.is_whitespace() || c == ':')
        || text.contains(": ")
        || text.contains(" #")
}
