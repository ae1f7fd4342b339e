//! Small helpers for messages.

use std::fmt::Display;

/// "1 pod", "2 pods", "2 directories".
pub fn count(number: usize, noun: &str) -> String {
    match noun.strip_suffix("ory") {
        _ if number == 1 => format!("1 {noun}"),
        Some(stem) => format!("{number} {stem}ories"),
        None => format!("{number} {noun}s"),
    }
}

/// "a, b, c".
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Like [`list`], but cut short so that it fits a line or two.
pub fn some_of(items: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 4;
    let items: Vec<_> = items.into_iter().collect();
    match items.len().saturating_sub(SHOWN) {
        0 | 1 => list(items),
        more => format!("{} and {more} more", list(&items[..SHOWN])),
    }
}

/// "2.1 MB".
pub fn bytes(number: u64) -> String {
    let (scale, unit) = if number < 1_000_000_000 { (1e6, "MB") } else { (1e9, "GB") };
    let scaled = number as f64 / scale;
    format!("{scaled:.*} {unit}", usize::from(scaled < 10.0))
}
