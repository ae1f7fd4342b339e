//! One finding of `doctor`.

use std::path::PathBuf;

use crate::etcd::MemberId;
use crate::kube::NodeName;
use crate::{Code, Problem, Severity, problem};

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub id: Code,
    pub severity: Severity,
    /// Its details are the evidence, and its next step is the fix.
    pub problem: Problem,
    pub remedy: Option<Remedy>,
}

/// What `doctor --fix` may do about a finding.
#[derive(Clone, Debug, PartialEq)]
pub enum Remedy {
    RemoveMember(MemberId),
    DeleteStatusEntry(NodeName),
    SetAside(PathBuf),
    InstallAgent,
    Reset,
    /// Ends NOSPACE.
    MakeRoom,
    /// One that `doctor` on another host has reported.
    OnItsHost,
}

impl From<Problem> for Finding {
    fn from(problem: Problem) -> Self {
        Self::new(problem, None)
    }
}

impl Finding {
    pub fn new(problem: Problem, remedy: Option<Remedy>) -> Self {
        Self { id: problem.code, severity: problem.code.severity(), problem, remedy }
    }
}

pub(crate) fn unchecked(what: &str, why: &str) -> Problem {
    problem!(Unchecked, "could not check {what}").detail(why)
}
