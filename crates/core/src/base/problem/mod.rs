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
