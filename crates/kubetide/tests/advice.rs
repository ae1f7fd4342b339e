//! Every command that a message suggests, against the real command line.
#![cfg(test)]

use std::path::{Path, PathBuf};

use clap::error::ErrorKind;

/// One of these fits each kind of value that a message leaves open.
const SAMPLES: [&str; 7] =
    ["cp1", "192.0.2.1", "192.0.2.1:6443", "v1.34.3", "/run/any.sock", "all", "preflight"];

/// The string literals of the product, each with its file. Unit tests and comments are left out.
fn messages() -> Vec<(PathBuf, String)> {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut paths =
        Vec::from(["core", "drivers", "kubetide"].map(|it| crates.join(it).join("src")));
    let mut found = Vec::new();
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if !path.to_string_lossy().ends_with("tests.rs") {
            let source = std::fs::read_to_string(&path).unwrap();
            let product = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
            found.extend(literals(product).into_iter().map(|text| (path.clone(), text)));
        }
    }
    found
}

fn literals(source: &str) -> Vec<String> {
    let lines = source.lines().map(str::trim).filter(|line| !line.starts_with("//"));
    let code = Vec::from_iter(lines).join("\n").replace("\\\n", "").replace("\\\\", "");
    let code = code.replace("\\\"", "").replace("'\"'", "").replace("\\n", "\n");
    code.split('"').skip(1).step_by(2).map(String::from).collect()
}

/// The words of each command in a text, and whether the text tells the reader to type it.
fn commands<'a>(root: &clap::Command, text: &'a str) -> Vec<(Vec<&'a str>, bool)> {
    let command = |(start, name): (usize, &str)| {
        let line = text[start + name.len()..].split([';', ',', ')', '`', '\n']).next()?;
        let (mut level, mut words) = (root, Vec::<&str>::new());
        for word in line.split(". ").next()?.trim_end_matches('.').split(' ') {
            let follows_flag = words.last().is_some_and(|last| takes_value(level, last));
            match level.find_subcommand(word) {
                Some(inner) => level = inner,
                None if words.is_empty() => return None,
                None if word.starts_with(['-', '{']) || is_placeholder(word) => {}
                None if follows_flag => {}
                None => break,
            }
            words.push(word);
        }
        let is_last = line.trim_end_matches('.').ends_with(words.last()?);
        let lead = text[..start].trim_end();
        let is_told = lead.ends_with(':') || lead.is_empty() && words.len() > 1;
        Some((words, is_last && is_told))
    };
    text.match_indices("kubetide ").filter_map(command).collect()
}

fn takes_value(command: &clap::Command, word: &str) -> bool {
    let is_named = |arg: &&clap::Arg| {
        arg.get_long().is_some_and(|long| word == format!("--{long}"))
            || arg.get_short().is_some_and(|short| word == format!("-{short}"))
    };
    let arg = command.get_arguments().find(is_named);
    arg.is_some_and(|arg| arg.get_action().takes_values() && !arg.is_require_equals_set())
}

fn is_placeholder(word: &str) -> bool {
    word.starts_with('{') || !word.is_empty() && word.chars().all(|it| it.is_ascii_uppercase())
}

fn fault(root: &clap::Command, words: &[&str], is_whole: bool) -> Option<String> {
    let attempt = |sample: &str| {
        let filled = words.iter().map(|word| match word.split_once('{') {
            _ if word.starts_with("{token}") => "abcdef.0123456789abcdef".into(),
            _ if is_placeholder(word) => sample.to_owned(),
            Some((flag, _)) if flag.ends_with('=') => format!("{flag}{sample}"),
            _ => word.split('{').next().unwrap().to_owned(),
        });
        let error = root.clone().no_binary_name(true).try_get_matches_from(filled).err()?;
        let is_mention = [
            ErrorKind::MissingRequiredArgument,
            ErrorKind::MissingSubcommand,
            ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand,
        ];
        (is_whole || !is_mention.contains(&error.kind())).then(|| error.kind().to_string())
    };
    SAMPLES.into_iter().map(attempt).collect::<Option<Vec<_>>>()?.pop()
}

/// What is wrong with the commands in a text.
fn faults(root: &clap::Command, text: &str) -> Vec<String> {
    let check = |(words, is_whole): (Vec<&str>, bool)| {
        let skips_question = words.contains(&"--yes")
            || words.contains(&"-y")
            || words[0] == "reset" && words.iter().any(|it| ["-f", "--force"].contains(it));
        let why = fault(root, &words, is_whole)
            .or(skips_question.then(|| "it skips the question".into()))?;
        Some(format!("kubetide {}: {why}", words.join(" ")))
    };
    commands(root, text).into_iter().filter_map(check).collect()
}

#[test]
fn every_suggested_command_parses_and_asks_first() {
    let (root, mut all) = (kubetide::command(), messages());
    let runbooks = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/runbooks.md");
    all.push((runbooks.clone(), std::fs::read_to_string(runbooks).unwrap()));
    assert!(all.iter().flat_map(|(_, text)| commands(&root, text)).count() > 150);
    let found = all.iter().flat_map(|(path, text)| {
        faults(&root, text).into_iter().map(move |it| format!("{}: {it}", path.display()))
    });
    assert_eq!(Vec::from_iter(found), [""; 0]);
}

#[test]
fn wrong_advice_is_noticed() {
    let root = kubetide::command();
    assert_eq!(
        faults(&root, "run: kubetide remove {name} --powered-off; or kubetide restore again"),
        [""; 0]
    );
    for wrong in [
        "kubetide recover --force",
        "then: kubetide remove",
        "kubetide reset -f",
        "kubetide remove NODE --yes",
    ] {
        assert_eq!(faults(&root, wrong).len(), 1, "{wrong}");
    }
}

#[test]
fn no_message_says_to_skip_the_question_and_doctor_sends_nobody_to_doctor() {
    for (path, text) in messages() {
        let is_doctors =
            ["planner/doctor/", "health/host.rs", "health/checks.rs", "health/drift.rs"];
        let is_doctors = is_doctors.iter().any(|it| path.to_string_lossy().contains(it));
        assert!(!(is_doctors && text.contains("kubetide doctor")), "{text}");
        assert!(text == "--yes" || !text.contains("--yes"), "{text}");
    }
}
