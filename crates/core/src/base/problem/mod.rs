//! Trouble, in the form that an operator reads.

mod code;

use std::fmt;

pub use code::{Code, Severity};
use serde::{Deserialize, Serialize};

/// Names the object and the cause, and where there is one, the next command.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub code: Code,
    /// One line: lower case, no full stop.
    pub summary: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub details: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
    /// How many later steps did not run because of it.
    #[serde(skip)]
    pub blocked_steps: usize,
}

/// A [`Problem`] from the name of its [`Code`], and a summary as `format!` takes it.
#[macro_export]
macro_rules! problem {
    ($code:ident, $($summary:tt)+) => {
        $crate::Problem::new($crate::Code::$code, format!($($summary)+))
    };
}

impl Problem {
    pub fn new(code: Code, summary: impl Into<String>) -> Self {
        Self { code, summary: summary.into(), details: Vec::new(), next: None, blocked_steps: 0 }
    }

    #[must_use]
    pub fn detail(mut self, line: impl Into<String>) -> Self {
        self.details.push(line.into());
        self
    }

    #[must_use]
    pub fn details(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.details.extend(lines);
        self
    }

    /// Says which host or file it is about.
    #[must_use]
    pub fn of(self, subject: impl fmt::Display) -> Self {
        Self { summary: format!("{subject}: {}", self.summary), ..self }
    }

    #[must_use]
    pub fn next(mut self, action: impl Into<String>) -> Self {
        self.next = Some(action.into());
        self
    }
}

/// What a person is shown of a failure, however many hosts or pods are behind it.
pub fn abridged(problems: &[Problem]) -> Vec<Problem> {
    const PROBLEMS: usize = 12;
    const DETAILS: usize = 12;
    const CHARACTERS: usize = 600;
    let line = |text: &String| match text.char_indices().nth(CHARACTERS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.clone(),
    };
    let more = |left: usize| format!("and {left} more; --progress=json shows all");
    let shorten = |problem: &Problem| {
        let rest = problem.details.len().checked_sub(DETAILS).filter(|left| *left > 0).map(more);
        let details = problem.details.iter().take(DETAILS).map(line).chain(rest).collect();
        Problem { summary: line(&problem.summary), details, ..problem.clone() }
    };
    let rest =
        problems.get(PROBLEMS).map(|it| Problem::new(it.code, more(problems.len() - PROBLEMS)));
    problems.iter().take(PROBLEMS).map(shorten).chain(rest).collect()
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)?;
        for line in &self.details {
            write!(f, "\n  {line}")?;
        }
        if self.blocked_steps > 0 {
            write!(f, "\n  {} did not run", super::words::count(self.blocked_steps, "later step"))?;
        }
        if let Some(next) = &self.next {
            write!(f, "\n  next: {next}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Problem {}

/// Why an operation will not go ahead.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal(pub Vec<Problem>);

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl From<Vec<Problem>> for Refusal {
    fn from(problems: Vec<Problem>) -> Self {
        Self(problems)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_on_a_thousand_hosts_is_told_briefly() {
        let short = problem!(Io, "one").detail("why").next("what to do");
        assert_eq!(abridged(std::slice::from_ref(&short)), std::slice::from_ref(&short));
        let long = Problem { summary: "é".repeat(9000), ..short }.details(vec!["line".into(); 999]);
        let shown = abridged(&vec![long; 1000]);
        assert_eq!(
            (shown.len(), shown[0].details.len(), shown[0].summary.chars().count()),
            (13, 13, 603)
        );
        assert!(shown[12].summary.starts_with("and 988 more") && shown[0].next.is_some());
    }
}
