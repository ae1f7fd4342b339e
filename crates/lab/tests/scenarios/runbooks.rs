//! Each command of the runbooks has succeeded on real hosts, in the scenario that is named here.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use kubetide_lab::Lab;

use crate::manual::{code_spans, files, read};

/// A scenario, and the command lines that must succeed in it. Their values do not count.
const PROVEN_IN: [(&str, &[&str]); 9] = [
    ("apply", &["apply -f F --dry-run", "apply -f F --prune"]),
    ("dead-replaced", &["remove N --powered-off", "reset --abandon-etcd"]),
    ("external-etcd", &["backup"]),
    ("grow-and-shrink", &["remove N", "reset"]),
    ("preflight", &["doctor", "init --config F", "reset --destroy-cluster"]),
    (
        "recovery",
        &[
            "agent install",
            "recover --powered-off N",
            "restore F --powered-off N",
            "status",
            "token create --print-join-command",
            "token create --print-join-command --control-plane",
        ],
    ),
    ("stall", &["apply --export", "apply -f F"]),
    ("upgrade", &["upgrade plan V"]),
    ("upgrade-own", &["upgrade apply V"]),
];

/// What follows `kubetide`, without the values.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Usage {
    command: Vec<String>,
    flags: BTreeSet<String>,
}

impl Usage {
    fn of(arguments: &str) -> Self {
        let words = arguments.split_whitespace().take_while(|word| !["#", "|", "&"].contains(word));
        let is_name = |word: &&str| {
            !word.starts_with('-') && word.chars().all(|c| c.is_ascii_lowercase() || c == '-')
        };
        // A scenario skips the question that an operator is asked.
        let skips_question =
            |word: &&str| *word == "--yes" || *word == "-f" && arguments.starts_with("reset");
        let flags = words.clone().filter(|word| word.starts_with('-') && !skips_question(word));
        Self {
            command: words.take_while(is_name).map(String::from).collect(),
            flags: flags.filter_map(|flag| flag.split('=').next()).map(String::from).collect(),
        }
    }

    fn all_in<'a>(lines: impl Iterator<Item = &'a str>) -> BTreeSet<Self> {
        lines.filter_map(|line| line.trim_start().strip_prefix("kubetide ")).map(Self::of).collect()
    }
}

/// For the end of each scenario.
pub fn assert_followed(lab: &Lab) -> Result<()> {
    let missing = not_followed(&lab.name(), &lab.successful_commands()?);
    ensure!(missing.is_empty(), "the runbooks rely on this scenario to run {missing:?}");
    Ok(())
}

fn not_followed(scenario: &str, succeeded: &str) -> Vec<&'static str> {
    let run = Usage::all_in(succeeded.lines());
    let due = PROVEN_IN.iter().filter(|(name, _)| *name == scenario).flat_map(|(_, lines)| *lines);
    due.copied().filter(|line| !run.contains(&Usage::of(line))).collect()
}

#[test]
fn each_command_is_given_to_a_scenario_that_exists() -> Result<()> {
    let page = read("docs/runbooks.md")?;
    let written = Usage::all_in(page.lines().flat_map(|line| code_spans(line).chain([line])));
    let proven = PROVEN_IN.iter().flat_map(|(_, lines)| *lines).map(|line| Usage::of(line));
    assert_eq!(written, proven.collect());

    let sources =
        files("crates/lab/tests/scenarios", "rs")?.into_iter().map(std::fs::read_to_string);
    let source = sources.collect::<Result<String, _>>()?;
    for (name, _) in PROVEN_IN {
        ensure!(source.contains(&format!(" scenario({name:?}")), "there is no scenario {name}");
    }
    Ok(())
}

#[test]
fn a_command_with_other_flags_does_not_count() {
    let succeeded =
        "kubetide upgrade plan v1.34.3\nkubetide upgrade apply v1.34.3 --yes --dry-run\n";
    assert_eq!(not_followed("upgrade", succeeded), [""; 0]);
    assert_eq!(not_followed("upgrade-own", succeeded), ["upgrade apply V"]);
}
