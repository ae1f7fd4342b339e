//! Plans and results, as text and as JSON.

use std::fmt::Write;

use kubetide_core::engine::Failure;
use kubetide_core::plan::{Plan, Task};
use kubetide_core::planner::setup::phase::Phase;
use kubetide_core::step::{FileStep, Step};
use serde_json::{Value, json};

use super::Progress;
use crate::engine::Outcome;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    /// Prints a result that is not an operation's.
    pub fn print(self, text: &str, document: &Value) -> Result<(), Failure> {
        match self {
            Self::Text => super::print(text),
            Self::Json => super::print(&format!("{document:#}")),
        }
    }
}

/// What a plan would do and what it would leave, each with its evidence.
pub fn forecast(plan: &Plan) -> String {
    if plan.is_empty() {
        return format!("There is nothing to do.\n{}", remains(plan));
    }
    let steps = plan.tasks().iter().map(|task| (task.step.summary().text, task.evidence.clone()));
    section("The plan:", steps) + &remains(plan)
}

/// What is left after a run, and where. Its progress has already told each step.
pub fn account<Facts>(outcome: &Outcome<Facts>) -> String {
    let moved = outcome.log.done.iter().filter_map(|task| match &task.step {
        Step::File(FileStep::SetAside { what, to, .. }) => {
            Some((format!("{what}, in {}", to.display()), task.evidence.clone()))
        }
        _ => None,
    });
    section("Set aside:", moved) + &remains(&outcome.plan)
}

pub fn phase_done<Facts>(phase: Phase, outcome: &Outcome<Facts>) -> String {
    let changes = if outcome.log.changed { "" } else { " Nothing was changed." };
    format!("The phase {phase} is done.{changes}")
}

fn remains(plan: &Plan) -> String {
    let kept = |in_doubt| {
        let matching = plan.kept.iter().filter(move |kept| kept.in_doubt == in_doubt);
        matching.map(|kept| (kept.what.clone(), Some(kept.why.clone())))
    };
    section("Stays:", kept(false))
        + &section("Stays, but may be the cluster's:", kept(true))
        + &items("Only a reboot clears:", &plan.needs_reboot)
}

/// A heading and its lines, or nothing if there are none.
pub fn items(heading: &str, items: &[impl ToString]) -> String {
    section(heading, items.iter().map(|item| (item.to_string(), None)))
}

fn section(heading: &str, items: impl Iterator<Item = (String, Option<String>)>) -> String {
    let mut text = String::new();
    for (what, why) in items {
        let why = why.iter().flat_map(|why| why.lines()).map(|line| format!("\n      {line}"));
        let why: String = why.collect();
        let _ = writeln!(text, "  {what}{why}");
    }
    if text.is_empty() { text } else { format!("{heading}\n{text}") }
}

/// Prints a command's result. In a dry run the forecast stands in for `text`; `fields` are what
/// the command adds to the JSON that all of them share.
pub fn print<Facts>(
    outcome: &Outcome<Facts>,
    format: Format,
    progress: &Progress,
    text: &str,
    mut fields: Value,
) -> Result<(), Failure> {
    let Outcome { plan, log, dry_run, .. } = outcome;
    if format == Format::Text {
        return super::print(&if *dry_run {
            forecast(plan) + "This was a dry run: nothing was changed."
        } else {
            text.to_owned()
        });
    }
    let step = |task: &Task| {
        let summary = task.step.summary();
        json!({"kind": summary.kind, "phase": task.phase, "text": summary.text, "evidence": task.evidence})
    };
    fields["changed"] = log.changed.into();
    fields["dryRun"] = (*dry_run).into();
    fields["rebootRequired"] = (!plan.needs_reboot.is_empty()).into();
    fields["rebootReasons"] = json!(plan.needs_reboot);
    fields["steps"] = if *dry_run { plan.tasks() } else { &log.done }.iter().map(step).collect();
    fields["kept"] = json!(plan.kept);
    fields["warnings"] = json!(progress.warnings());
    super::print(&format!("{fields:#}"))
}

/// Breaks text at spaces, to fit 80 columns. `lead` starts the first line, and spaces as wide the rest.
pub fn wrap(lead: &str, text: &str) -> String {
    const WIDTH: usize = 80;
    let (mut wrapped, mut column) = (lead.to_owned(), lead.len());
    for word in text.split_whitespace() {
        let length = word.chars().count();
        if column > lead.len() && column + 1 + length > WIDTH {
            let _ = write!(wrapped, "\n{:1$}", "", lead.len());
            column = lead.len();
        } else if column > lead.len() {
            wrapped.push(' ');
            column += 1;
        }
        wrapped.push_str(word);
        column += length;
    }
    wrapped + "\n"
}

/// Rows in aligned columns, with `gap` between them.
pub fn table(rows: &[impl AsRef<[String]>], gap: &str) -> String {
    aligned(rows, gap).map(|line| format!("{}\n", line.trim_end())).collect()
}

/// The lines of a [`table`], each with the spaces at its end. The last column is not padded.
pub fn aligned(rows: &[impl AsRef<[String]>], gap: &str) -> impl Iterator<Item = String> {
    let width = |column: usize| rows.iter().map(|row| row.as_ref()[column].chars().count()).max();
    let padded = rows.first().map_or(0, |row| row.as_ref().len().saturating_sub(1));
    let widths: Vec<_> = (0..padded).filter_map(width).chain([0]).collect();
    rows.iter().map(move |row| {
        let cells = row.as_ref().iter().zip(&widths);
        Vec::from_iter(cells.map(|(cell, &width)| format!("{cell:width$}"))).join(gap)
    })
}
