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
}

impl Code {
    pub fn found(self, problem: Problem) -> Finding {
        Finding {
            id: self,
            severity: self.severity(),
            problem: Problem { code: self, ..problem },
            remedy: None,
        }
    }
}

impl Finding {
    pub fn unchecked(what: &str, why: &str) -> Self {
        Code::Unchecked.found(problem!(Unchecked, "could not check {what}").detail(why))
    }

    #[must_use]
    pub fn fixed_by(self, remedy: Option<Remedy>) -> Self {
        Self { remedy, ..self }
    }
}
