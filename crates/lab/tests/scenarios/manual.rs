//! The manual, against the program. None of this needs a lab.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kubetide_lab::binary_under_test;
use serde_json::Value;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

#[test]
fn every_command_has_a_row() -> Result<()> {
    let program = binary_under_test()?.context("KUBETIDE_BIN is not set")?;
    let page = read("docs/commands.md")?;
    let (commands, _) = page.split_once("## Error codes").context("it has no error codes")?;
    let rows: BTreeSet<_> = first_cells(commands).filter(|name| !name.starts_with('-')).collect();
    let (mut unused, mut queue, mut faults) = (rows, vec![String::new()], Vec::new());
    while let Some(command) = queue.pop() {
        // What is below a listed command are its phases, or the names of things.
        let has_row = unused.remove(command.as_str());
        if has_row && !unused.iter().any(|row| row.starts_with(&format!("{command} "))) {
            continue;
        }
        let help = Command::new(&program).args(command.split_whitespace()).arg("-h").output()?;
        let help = String::from_utf8(help.stdout)?;
        let section = help.lines().skip_while(|line| *line != "Commands:").skip(1);
        let below: Vec<_> = (section.take_while(|line| !line.is_empty()))
            .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
            .filter(|name| !["", "help"].contains(name))
            .map(|name| format!("{command} {name}").trim().to_owned())
            .collect();
        if below.is_empty() && !has_row {
            faults.push(format!("`{command}` has no row"));
        }
        queue.extend(below);
    }
    none(faults.into_iter().chain(unused.iter().map(|name| format!("`{name}` is no command"))))
}

#[test]
fn every_field_of_the_cluster_document_has_a_row() -> Result<()> {
    let schema: Value = serde_json::from_str(&read("docs/cluster.schema.json")?)?;
    let is_own = |case: &&Value| case["if"]["properties"]["kind"]["const"] == "Cluster";
    let own = schema["allOf"].as_array().into_iter().flatten().find(is_own);
    let mut fields = fields_of(&own.context("the schema has no Cluster")?["then"], "");
    fields.retain(|name| {
        name != "apiVersion"
            && name != "kind"
            && !["].ssh.", "].taints[", "].kubeletExtraArgs["].iter().any(|it| name.contains(it))
    });
    let page = read("docs/cluster-file.md")?;
    assert_eq!(first_cells(&page).map(String::from).collect::<BTreeSet<_>>(), fields);
    Ok(())
}

fn fields_of(schema: &Value, prefix: &str) -> BTreeSet<String> {
    let mut fields = BTreeSet::new();
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        fields.extend(fields_of(field, &format!("{prefix}{name}.")));
        fields.extend(fields_of(&field["items"], &format!("{prefix}{name}[].")));
        fields.insert(format!("{prefix}{name}"));
    }
    fields
}

#[test]
fn every_link_leads_somewhere() -> Result<()> {
    let mut pages = files("docs", "md")?;
    pages.extend(["README.md", "CONTRIBUTING.md"].map(|name| Path::new(ROOT).join(name)));
    let mut faults = Vec::new();
    for page in &pages {
        let text = fs::read_to_string(page)?;
        let links = prose(&text).flat_map(|line| line.split("](").skip(1));
        for link in links.filter_map(|it| it.split(')').next()).filter(|it| !it.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor = |text: String| anchors(&text).any(|it| it == anchor);
            let is_there = match anchor {
                "" => target.exists(),
                _ => fs::read_to_string(target).is_ok_and(has_anchor),
            };
            if !is_there {
                faults.push(format!("{}: {link}", page.strip_prefix(ROOT)?.display()));
            }
        }
    }
    none(faults.into_iter())
}

/// As GitHub makes them of headings.
fn anchors(page: &str) -> impl Iterator<Item = String> {
    prose(page).filter(|line| line.starts_with('#')).map(|line| {
        let title = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).collect()
    })
}

/// The lines outside blocks of code.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    page.split("```").step_by(2).flat_map(str::lines)
}

pub fn code_spans(line: &str) -> impl Iterator<Item = &str> {
    line.split('`').skip(1).step_by(2)
}

/// What stands as code in the first column of a page's tables.
fn first_cells(page: &str) -> impl Iterator<Item = &str> {
    let cells = prose(page).filter_map(|line| line.strip_prefix('|')?.split('|').next());
    cells.flat_map(code_spans)
}

pub fn read(name: &str) -> Result<String> {
    fs::read_to_string(Path::new(ROOT).join(name)).with_context(|| format!("cannot read {name}"))
}

pub fn files(directory: &str, extension: &str) -> Result<Vec<PathBuf>> {
    let (mut queue, mut found) = (vec![Path::new(ROOT).join(directory)], Vec::new());
    while let Some(path) = queue.pop() {
        if path.is_dir() {
            for entry in path.read_dir()? {
                queue.push(entry?.path());
            }
        } else if path.extension().is_some_and(|it| it == extension) {
            found.push(path);
        }
    }
    Ok(found)
}

fn none(faults: impl Iterator<Item = String>) -> Result<()> {
    let faults = Vec::from_iter(faults);
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
