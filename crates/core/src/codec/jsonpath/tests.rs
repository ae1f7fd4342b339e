//! The expected results are those of kubectl 1.34.

use serde_json::json;

use super::*;

fn document() -> Value {
    json!({
        "kind": "X", "a.b": "dot", "e": [], "n": null, "m": {"k": "<é&>"},
        "f": 1.5, "big": 1234567.5, "tiny": 0.00001,
        "l": [
            {"name": "a", "t": 5, "ok": true, "s": [1, 2]},
            {"name": "b", "t": 50, "ok": false, "s": [3]},
            {"name": "c d", "z": null},
        ],
    })
}

fn render(template: &str, allow_missing_keys: bool) -> Result<String, Problem> {
    template.parse::<Template>()?.render(&document(), allow_missing_keys)
}

#[test]
fn prints_what_kubectl_prints() {
    for (template, expected) in [
        ("x{.kind}y}", "xXy}"),
        (r#"{"\t\x41\u00e9\101}"}{'a\n'}{1.50}{true}"#, "\tAéA}a\n1.5true"),
        (r"{.a\.b} {['a\.b']} {['a.b']}", "dot dot "),
        ("{ $.kind }{@.kind}{['kind']}{.m['k']}{['m.k']}{.m.*}", "XXX<é&><é&><é&>"),
        ("{.m} {.n} {.e}", r#"{"k":"\u003cé\u0026\u003e"} null []"#),
        ("{.f} {.big} {.tiny}", "1.5 1.2345675e+06 1e-05"),
        ("{.nope}{.nope.x[0]}{.kind.x}{.}{.n[0]}{.e[*]}{.l[1:1]}{.l.name}", ""),
        ("{.l[*].name}|{.l.*.name}|{..name}|{.l..s[0]}", "a b c d|a b c d|a b c d|1 3"),
        ("{.l[0]..}", r#"{"name":"a","ok":true,"s":[1,2],"t":5} a [1,2]"#),
        ("{.l[-1].name}|{.l[1:].name}|{.l[:-1].name}|{.l[::2].name}", "c d|b c d|a b|a c d"),
        ("{.l[0,2].name}|{.l[*]['name', 't']}", "a c d|a b c d 5 50"),
        ("{range .l[*]}{.name}:{range .s[*]}{@},{end};{end}!", "a:1,2,;b:3,;c d:;!"),
        ("{range .l[*]}{$.kind}{end}{range .e[*]}x{end}{range .l}y{end}", "y"),
        ("{range .l[*]}{.name}", "abc d"),
        ("{.l[?(@.t<10)].name}|{.l[?(@.t >= 5)].name}|{.l[?(@.t!=5)].name}", "a|a b|b"),
        ("{.l[?(@.t>-1)].name}|{.l[?(@.t==@.t)].name}|{.l[0].s[?(@>1)]}", "a b|a b|2"),
        (r#"{.l[?(@.name=="c d")].name}|{.l[?(@.name>'a')].name}"#, "c d|b c d"),
        ("{.l[?(@.ok==false)].name}|{.l[?(@.ok)].name}|{.l[?(@.z)].name}", "b|a b|c d"),
    ] {
        assert_eq!(render(template, true).as_deref(), Ok(expected), "{template}");
    }
}

#[test]
fn whole_numbers_compare_with_fractions() {
    assert_eq!(render("{.l[?(@.t>5.5)].name}", true).as_deref(), Ok("b"));
}

#[test]
fn a_key_is_missing_only_if_no_value_has_it() {
    assert_eq!(render("{.l[*].t}{.e[*].x}|{.l[?(@.t)].name}", false).as_deref(), Ok("5 50|a b"));
    for template in ["{.nope}", "{.n.x}", "{.l[?(@.t<10)]}"] {
        assert!(render(template, false).unwrap_err().summary.ends_with("is not found"));
    }
}

#[test]
fn as_json_each_expression_is_an_array() {
    let template: Template = "{.nope}{.l[*].s}".parse().unwrap();
    let expected = "[]\n[\n    [\n        1,\n        2\n    ],\n    [\n        3\n    ]\n]\n";
    assert_eq!(template.render_as_json(&document(), true).as_deref(), Ok(expected));
}

#[test]
fn refusals_say_why() {
    for (template, why) in [
        ("", "empty"),
        ("é{.kind", "character 8: expected"),
        ("{kind}", "needs a dot"),
        ("{end}", "without a range"),
        (r#"{["kind"]}"#, "'key'"),
        (r#"{"\q"}"#, "escape"),
        ("{.l[::0]}", "above 0"),
        ("{.l[?(@.t=5)]}", "at most one of"),
        ("{.l[?(@.t>1 && @.t<9)]}", "at most one of"),
        ("{.l[3]}", "index 3 does not fit"),
        ("{.l[0:9]}", "does not fit"),
        ("{.l[2:1]}", "does not fit"),
        ("{.m[*]}", "a mapping cannot be indexed"),
        ("{.l[?(@.t=='5')]}", "a number with text"),
        ("{.l[?(@.ok<true)]}", "a boolean with a boolean"),
        ("{.l[?(@.s[*]==3)]}", "several values"),
        (&"{range @}".repeat(9999), "too deeply nested"),
        (&format!("{{{}", "[?(@".repeat(9999)), "too deeply nested"),
        (&format!("{{{}}}", format!("[{}'*']", "'*',".repeat(199)).repeat(3)), "too many"),
        (&format!("{{range .l[{}0]}}{}", "0,".repeat(999), "x".repeat(20_000)), "16 MiB"),
    ] {
        let message = render(template, true).unwrap_err().summary;
        assert!(message.contains(why), "{message}");
    }
}

#[test]
fn a_range_over_any_path_visits_what_the_path_selects() {
    let pieces = [
        ".l",
        ".s",
        ".name",
        ".m",
        ".*",
        "..",
        "[*]",
        "[0]",
        "[-1]",
        "[1:]",
        "[0,1]",
        "['t']",
        "[?(@.t)]",
        "[?(@.t<9)]",
        "[",
        "]",
        "'",
        "\\",
        "é",
        " ",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut selected = 0;
    for _ in 0..5000 {
        let path: String =
            (0..random.usize(..5)).map(|_| pieces[random.usize(..pieces.len())]).collect();
        let Ok(plain) = render(&format!("{{{path} }}"), true) else { continue };
        let ranged = render(&format!("{{range {path} }} {{@}}{{end}}"), true).unwrap();
        assert_eq!(ranged.strip_prefix(' ').unwrap_or_default(), plain, "{path}");
        selected += usize::from(!plain.is_empty());
    }
    assert!(selected > 500, "{selected}");
}
