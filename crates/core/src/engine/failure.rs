//! A command's failure, and its exit code.

use crate::{Problem, Refusal};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// It may have changed something; run it again.
    Failed = 1,
    Usage = 2,
    /// Nothing was changed.
    Refused = 3,
    /// `doctor` found a problem.
    Found = 4,
}

#[derive(Debug)]
pub struct Failure {
    pub exit: Exit,
    pub problems: Vec<Problem>,
    pub changed: bool,
}

impl Failure {
    pub fn new(exit: Exit, problems: Vec<Problem>) -> Self {
        Self { exit, problems, changed: false }
    }

    pub fn usage(problem: Problem) -> Self {
        Self::new(Exit::Usage, vec![problem])
    }

    pub fn refused(problem: Problem) -> Self {
        Self::new(Exit::Refused, vec![problem])
    }

    /// Only what comes before the first change counts as a refusal.
    #[must_use]
    pub fn after_changes(self, changed: bool) -> Self {
        if changed { Self { exit: Exit::Failed, changed, ..self } } else { self }
    }
}

impl<E: Into<Problem>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::new(Exit::Failed, vec![error.into()])
    }
}

pub fn refusal(Refusal(problems): Refusal) -> Failure {
    Failure::new(Exit::Refused, problems)
}
