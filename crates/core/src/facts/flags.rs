//! The flags on a Go binary's command line.

use serde_json::Value;

use crate::codec::json::items;

/// Each name with its value, given as `--name=value` or `--name value`, with one dash or two.
pub fn flags<'a>(
    words: impl Iterator<Item = &'a str>,
) -> impl Iterator<Item = (&'a str, Option<&'a str>)> {
    let mut words = words.peekable();
    std::iter::from_fn(move || {
        let flag = words.find(|word| word.starts_with('-'))?.trim_start_matches('-');
        Some(match flag.split_once('=') {
            Some((name, value)) => (name, Some(value)),
            None => (flag, words.next_if(|next| !next.starts_with('-'))),
        })
    })
}

/// The last value given.
pub fn flag_value<'a, S: AsRef<str> + ?Sized + 'a>(
    words: impl IntoIterator<Item = &'a S>,
    name: &str,
) -> Option<&'a str> {
    let given = flags(words.into_iter().map(S::as_ref));
    given.filter_map(|(flag, value)| value.filter(|_| flag == name)).last()
}

pub(crate) fn command_line(container: &Value) -> impl Iterator<Item = &str> {
    items(&container["command"]).chain(items(&container["args"])).filter_map(Value::as_str)
}
