//! Which operation is unfinished on this host, and what that means for the next command.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::facts::Node;
use crate::kube::REBOOT_ANNOTATION;
use crate::kube::{
    CORDONED_ANNOTATION, KubernetesVersion, LEAVING_ANNOTATION, MEMBER_ANNOTATION,
    PENDING_ANNOTATION, UPGRADING_ANNOTATION,
};
use crate::state::recovery::Recovery;
use crate::state::upgrade::Attempt;
use crate::state::{Intent, Journal, Rollout};
use crate::{Problem, problem};

/// An operation that began on this host, and neither finished nor rolled back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unfinished {
    Reset,
    Recover,
    /// Of the archive that was taken at this time.
    Restore(Timestamp),
    Upgrade(KubernetesVersion),
    Reconfigure,
    Init,
    Join,
    /// A phase keeps no record, but leaves a stand-in among the manifests.
    Phase,
}

/// What operations leave on a host while they are under way.
#[derive(Clone, Debug, Default)]
pub struct Records {
    pub journal: Option<Journal>,
    pub recovery: Option<Recovery>,
    pub upgrade: Option<Attempt>,
    pub rollout: Option<Rollout>,
    pub has_stand_in: bool,
}

/// Commands, grouped by how an unfinished operation affects them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    InitOrJoin,
    Reset,
    Recover,
    Restore,
    Upgrade,
    Reconfigure,
    InstallKubelet,
    /// A duty of `maintain` that changes the host, or saves its files.
    Maintain,
    /// One that only reads, or that an operator may need in order to finish the other.
    Other,
}

impl Records {
    /// Of several, the one that has to be finished first.
    pub fn unfinished(&self) -> Option<Unfinished> {
        let journal = self.journal.as_ref().map(|journal| match journal.intent {
            Intent::Reset(_) => Unfinished::Reset,
            Intent::Init(_) => Unfinished::Init,
            Intent::Join => Unfinished::Join,
        });
        let recovery = self.recovery.as_ref();
        let is_reconfiguring = self.rollout.as_ref().is_some_and(Rollout::is_unverified);
        (journal.clone().filter(|it| *it == Unfinished::Reset))
            .or(recovery.map(|it| it.archive.map_or(Unfinished::Recover, Unfinished::Restore)))
            .or(self.upgrade.as_ref().map(|it| Unfinished::Upgrade(it.version.clone())))
            .or(is_reconfiguring.then_some(Unfinished::Reconfigure))
            .or(journal)
            .or(self.has_stand_in.then_some(Unfinished::Phase))
    }
}

impl Unfinished {
    /// Names it, and says how to resume it.
    pub fn problem(&self) -> Problem {
        const AGAIN: &str = "run the same command again; or start over: kubetide reset";
        let problem = |what: &str, next: &str| {
            problem!(Unfinished, "{what} did not finish on this host").next(next)
        };
        match self {
            Self::Reset => problem("kubetide reset", "kubetide reset"),
            Self::Recover => problem("kubetide recover", "run kubetide recover again"),
            Self::Restore(taken) => problem(
                "kubetide restore",
                &format!("run kubetide restore again, with the archive taken at {taken}"),
            ),
            Self::Upgrade(to) => problem(
                &format!("kubetide upgrade to {to}"),
                &format!("run the same command again, such as: kubetide upgrade apply {to}"),
            ),
            Self::Reconfigure => {
                problem("a configuration change by kubetide apply", "kubetide apply -f FILE")
            }
            Self::Init => problem("kubetide init", AGAIN),
            Self::Join => problem("kubetide join", AGAIN),
            Self::Phase => {
                problem("a phase's restart of the control plane", "run the same phase again")
            }
        }
    }

    /// A warning for a command that may run anyway, nothing for one that resumes it, and a
    /// refusal for one that would build on its half-changed files.
    pub fn check(&self, command: Command) -> Result<Option<Problem>, Problem> {
        match (self, command) {
            (Self::Init | Self::Join, Command::InitOrJoin)
            | (Self::Reset, Command::Reset)
            | (Self::Recover, Command::Recover)
            | (Self::Restore(_), Command::Restore)
            | (Self::Upgrade(_), Command::Upgrade)
            | (Self::Reconfigure, Command::Reconfigure) => Ok(None),
            // A node whose join failed in its last wait may have served for years since.
            (Self::Init | Self::Join | Self::Phase, _) => Ok(Some(self.problem())),
            (Self::Reset, Command::InitOrJoin)
            | (Self::Restore(_), Command::Recover)
            | (
                _,
                Command::Upgrade
                | Command::Reconfigure
                | Command::InstallKubelet
                | Command::Maintain,
            ) => Err(self.problem()),
            _ => Ok(Some(self.problem())),
        }
    }
}

/// Operations that run elsewhere annotate the Node that they work on.
pub fn of_node(node: &Node) -> Option<Problem> {
    let (name, mark) = (&node.name, |key| node.annotations.get(key));
    let (what, next) = if let Some(to) = mark(UPGRADING_ANNOTATION) {
        (format!("the upgrade of {name} to {to}"), "kubetide apply -f FILE".to_owned())
    } else if mark(REBOOT_ANNOTATION).is_some() {
        (format!("the reboot of {name}"), "kubetide reboot -f FILE".to_owned())
    } else if mark(CORDONED_ANNOTATION).or(mark(MEMBER_ANNOTATION)).is_some() {
        (format!("the removal of {name}"), format!("kubetide remove {name}"))
    } else if let Some(endpoint) = mark(PENDING_ANNOTATION) {
        let next = format!("on {name}: kubetide endpoint set {endpoint}");
        (format!("the switch of {name} to {endpoint}"), next)
    } else {
        mark(LEAVING_ANNOTATION)?;
        let next = "run that restart or removal again".to_owned();
        (format!("a command that moved the floating address off {name}"), next)
    };
    Some(
        problem!(Unfinished, "{what} has not finished")
            .next(format!("unless it is still running: {next}")),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_but_the_one_that_resumes_it_names_it() {
        use Command::*;
        let commands =
            [InitOrJoin, Reset, Recover, Restore, Upgrade, Reconfigure, InstallKubelet, Other];
        // Resumes, warns, or is refused.
        for (unfinished, expected) in [
            (Unfinished::Init, ".wwwwwww"),
            (Unfinished::Join, ".wwwwwww"),
            (Unfinished::Reset, "R.wwRRRw"),
            (Unfinished::Recover, "ww.wRRRw"),
            (Unfinished::Restore(Timestamp::UNIX_EPOCH), "wwR.RRRw"),
            (Unfinished::Upgrade(KubernetesVersion::new(1, 34, 0)), "wwww.RRw"),
            (Unfinished::Reconfigure, "wwwwR.Rw"),
            (Unfinished::Phase, "wwwwwwww"),
        ] {
            let letters = commands.map(|command| match unfinished.check(command) {
                Ok(None) => '.',
                Ok(Some(_)) => 'w',
                Err(_) => 'R',
            });
            assert_eq!(String::from_iter(letters), expected, "{unfinished:?}");
        }
    }
}
