//! A range visits what its path selects, the JSON form is JSON, and strictness only adds refusals.
#![no_main]

use std::sync::LazyLock;

use kubetide_core::codec::jsonpath::Template;
use serde_json::{Deserializer, Value, json};

static DOCUMENT: LazyLock<Value> = LazyLock::new(|| {
    json!({
        "a": [{"a": 1, "b": "x", "c": true}, {"a": 2.5, "b": "<é\n", "c": [[], [0, -1]]}, null],
        "b": {"a.b": "", "c": {}},
    })
});

fn selected(text: &str) -> Option<Vec<Value>> {
    let json = text.parse::<Template>().ok()?.render_as_json(&DOCUMENT, true).ok()?;
    let arrays = Deserializer::from_str(&json).into_iter::<Vec<Value>>();
    Some(arrays.flat_map(|array| array.expect("the output is JSON arrays")).collect())
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(template) = text.parse::<Template>()
        && let Ok(strict) = template.render(&DOCUMENT, false)
        && let Ok(lenient) = template.render(&DOCUMENT, true)
        // In a filter, a missing key under a union makes "no" of what would be "yes".
        && !text.contains("[?(")
    {
        assert_eq!(strict, lenient);
    }
    let values = selected(&format!("{{{text}}}"));
    if !text.contains('}')
        && let Some(values) = values
        && let Some(ranged) = selected(&format!("{{range {text}}}{{@}}{{end}}"))
    {
        assert_eq!(ranged, values);
    }
});
