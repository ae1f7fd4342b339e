//! The table of commands and flags in docs/kubeadm.md, against both programs' help.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kubetide_lab::{DEFAULT_RELEASE, Release, binary_under_test};

const MANUAL: &str = include_str!("../../../../../docs/kubeadm.md");
/// Stands for the command itself, among its flags.
const ITSELF: &str = "";

struct Row {
    /// Each may end in ` …`, for itself and all below it.
    commands: Vec<&'static str>,
    flags: Vec<&'static str>,
    status: &'static str,
}

#[test]
#[ignore = "needs the lab"]
fn the_manual_gives_the_status_of_every_command_and_flag() -> Result<()> {
    let kubetide = binary_under_test()?.context("KUBETIDE_BIN is not set")?;
    let mut kubeadms = BTreeMap::new();
    walk(&Release::build(DEFAULT_RELEASE)?.kubeadm(), "", &mut kubeadms)?;
    ensure!(kubeadms.len() > 100, "kubeadm's help was not understood: {kubeadms:?}");

    let (rows, mut faults) = (rows()?, Vec::new());
    let mut unused: BTreeSet<_> = (rows.iter().enumerate())
        .flat_map(|(index, row)| {
            row.commands.iter().chain(&row.flags).map(move |word| (index, *word))
        })
        .collect();
    for (command, flags) in &kubeadms {
        let ours = help(&kubetide, command)?;
        for flag in flags.iter().map(String::as_str).chain([ITSELF]) {
            let found = rows.iter().enumerate().find_map(|(index, row)| {
                let pattern = row.commands.iter().find(|pattern| covers(pattern, command))?;
                let is_listed = row.flags.contains(&flag)
                    || flag == ITSELF && row.flags.contains(&"itself")
                    || row.flags.contains(&"all");
                is_listed.then_some((index, row, *pattern))
            });
            let Some((index, row, pattern)) = found else {
                faults.push(format!("`{command} {flag}` is not in the table"));
                continue;
            };
            let used = [pattern, flag, "all", if flag == ITSELF { "itself" } else { flag }];
            unused.retain(|(other, word)| *other != index || !used.contains(word));
            let is_there = ours
                .as_ref()
                .is_some_and(|text| flag == ITSELF || flags_in(text).any(|it| it == flag));
            if is_there == (row.status == "missing") {
                faults.push(format!("`{command} {flag}` is not {}", row.status));
            }
        }
    }
    faults.extend(
        unused.iter().map(|(index, word)| format!("row {}: `{word}` matches nothing", index + 1)),
    );
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

fn covers(pattern: &str, command: &str) -> bool {
    match pattern.strip_suffix(" …") {
        Some(parent) => format!("{command} ").starts_with(&format!("{parent} ")),
        None => pattern == command || pattern == "kubeadm" && command.is_empty(),
    }
}

fn rows() -> Result<Vec<Row>> {
    let table = MANUAL.lines().skip_while(|line| !line.starts_with("| Command | Flags |")).skip(2);
    let row = |line: &'static str| {
        let [_, commands, flags, status, why, _] =
            Vec::from_iter(line.split('|').map(str::trim))[..]
        else {
            anyhow::bail!("not a row of four cells: {line}");
        };
        ensure!(["same", "differs", "missing"].contains(&status), "no status: {line}");
        ensure!(status == "same" || !why.is_empty(), "no reason: {line}");
        let words =
            |cell: &'static str| cell.split(", ").map(|word| word.trim_matches('`')).collect();
        Ok(Row { commands: words(commands), flags: words(flags), status })
    };
    table.take_while(|line| line.starts_with('|')).map(row).collect()
}

/// `None` if there is no such command.
fn help(program: &Path, command: &str) -> Result<Option<String>> {
    let output = Command::new(program)
        .env_clear()
        .args(command.split_whitespace())
        .arg("--help")
        .output()?;
    let text = String::from_utf8(output.stdout)?;
    // A command that takes arguments would take a missing one below it for an argument.
    let is_its_own =
        text.lines().any(|line| line.contains(&format!(" {command} ")) || line.ends_with(command));
    Ok((output.status.success() && is_its_own).then_some(text))
}

fn walk(kubeadm: &Path, command: &str, found: &mut BTreeMap<String, Vec<String>>) -> Result<()> {
    let text = help(kubeadm, command)?.with_context(|| format!("no help for {command}"))?;
    let section = |title| {
        text.lines()
            .skip_while(move |line| *line != title)
            .skip(1)
            .take_while(|line| !line.is_empty())
    };
    let flags =
        section("Flags:").flat_map(flags_in).filter(|flag| !["-h", "--help"].contains(flag));
    found.insert(command.into(), flags.map(String::from).collect());
    let below = section("Available Commands:").filter_map(|line| line.split_whitespace().next());
    below
        .filter(|name| *name != "help")
        .try_for_each(|name| walk(kubeadm, format!("{command} {name}").trim(), found))
}

/// The flags with which lines start, short and long.
fn flags_in(help: &str) -> impl Iterator<Item = &str> {
    let starts = help
        .lines()
        .flat_map(|line| line.split_whitespace().take_while(|word| word.starts_with('-')));
    starts.filter_map(|word| word.split([',', '[']).next())
}
