//! `doctor`'s findings, for 80 columns and without colour, and as JSON.

use kubetide_core::Severity;
use kubetide_core::base::words::count;
use kubetide_core::health::Finding;
use serde_json::{Value, json};

use super::report::wrap;

pub fn text(findings: &[Finding]) -> String {
    let mut text = String::new();
    for Finding { id, severity, problem, remedy } in findings {
        text += &format!("{severity} [{}]\n", id.name());
        text += &wrap("  ", &problem.summary);
        text.extend(problem.details.iter().map(|line| wrap("  | ", line)));
        text.extend(problem.next.as_deref().map(fix));
        text.extend(remedy.as_ref().map(|_| "       kubetide doctor --fix can do this\n"));
        text.push('\n');
    }
    let number = |severity| findings.iter().filter(|finding| finding.severity == severity).count();
    text + &match (number(Severity::Error), number(Severity::Warning)) {
        (0, 0) => "No problem was found.".into(),
        (errors, warnings) => {
            format!("{} and {}.", count(errors, "error"), count(warnings, "warning"))
        }
    }
}

/// A command at the end gets a line of its own, so that it can be copied.
fn fix(advice: &str) -> String {
    const LEAD: &str = "  fix: ";
    let wrapped = wrap(LEAD, advice);
    match advice.rsplit_once(": ").filter(|_| wrapped.lines().count() > 1) {
        Some((words, command)) if command.contains(' ') && !command.contains([';', ',']) => {
            wrap(LEAD, &format!("{words}:")) + &wrap("         ", command)
        }
        _ => wrapped,
    }
}

pub fn json(findings: &[Finding]) -> Value {
    let one = |Finding { id, severity, problem, remedy }: &Finding| {
        json!({
            "id": id, "severity": severity, "summary": problem.summary,
            "evidence": problem.details, "fix": problem.next, "fixable": remedy.is_some(),
        })
    };
    findings.iter().map(one).collect()
}
