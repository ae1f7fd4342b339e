//! Whether the kubelet and the control plane's containers are merely slow, or will never come up.

use jiff::Timestamp;

use crate::facts::ContainerId;
use crate::kube::Component;
use crate::{Problem, problem};

/// After this many crashes, a component whose dependencies are up is not expected to recover.
const MAX_CRASHES: usize = 3;

/// What a component logs about settings that it will never accept.
const FATAL_MESSAGES: [&str; 15] = [
    "flag provided but not defined",
    "unknown flag",
    "invalid argument",
    "invalid value",
    "invalid configuration",
    "failed to validate",
    "failed to decode",
    "unrecognized feature gate",
    "is not a valid",
    "is unknown",
    "must be",
    "running with swap on",
    "cgroup v1",
    "executable file not found",
    "exec format error",
];
/// How many of those, from the start, are about a flag.
const FLAG_FAULTS: usize = 4;
/// What the kubelet logs about a pod that it will never start.
const UNSTARTABLE: [&str; 4] = [
    "expected cgroupsPath",
    "InvalidImageName",
    "ErrImageNeverPull",
    "Could not process manifest file",
];
/// What a component logs when it exits waiting for a dependency or a slow disk.
const TRANSIENT_MESSAGES: [&str; 6] = [
    "deadline exceeded",
    "etcdserver:",
    "leaderelection lost",
    "PostStartHook",
    "connection refused",
    "timeout",
];

#[derive(Clone, Debug, Default)]
pub struct Vitals {
    pub kubelet: Kubelet,
    /// The newest container of each component.
    pub runs: Vec<Run>,
}

#[derive(Clone, Debug, Default)]
pub struct Kubelet {
    pub is_down: bool,
    /// It is down because someone stopped it or never started it.
    pub is_stopped: bool,
    pub restarts: usize,
    /// The end of what it has logged.
    pub log: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Run {
    pub component: Component,
    pub id: ContainerId,
    pub exit: Option<Exit>,
}

#[derive(Clone, Debug)]
pub struct Exit {
    pub code: i32,
    pub at: Timestamp,
    /// Its manifest has been written since it was started, so the next run may differ.
    pub is_outdated: bool,
    pub log: Vec<String>,
}

/// The last few lines that report an error, or else just the last.
pub fn error_lines(log: &[String]) -> Vec<String> {
    const LINES: usize = 3;
    const LONGEST: usize = 400;
    let is_klog_error = |line: &str| {
        line.strip_prefix(['E', 'F'])
            .is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    let is_error = |line: &&String| {
        is_klog_error(line)
            || ["Error:", "error:", "panic:", "flag provided", "invalid value"]
                .iter()
                .any(|start| line.starts_with(start))
            || ["fatal", "panic", "error"]
                .iter()
                .any(|level| line.contains(&format!("\"level\":\"{level}\"")))
    };
    let mut lines: Vec<_> = log.iter().filter(is_error).collect();
    if lines.is_empty() {
        lines = log.iter().filter(|line| !line.trim().is_empty()).collect();
    }
    let shown = |line: &&String| line.chars().filter(|c| !c.is_control()).take(LONGEST).collect();
    lines[lines.len().saturating_sub(LINES)..].iter().map(shown).collect()
}

/// Only the last log line counts: the component may have recovered from earlier errors.
fn ends_with_any(log: &[String], phrases: &[&str]) -> bool {
    error_lines(log).last().is_some_and(|line| phrases.iter().any(|phrase| line.contains(phrase)))
}

impl Vitals {
    pub fn kubelet_trouble(&self) -> Option<Problem> {
        self.kubelet.is_down.then(|| {
            let problem = problem!(KubeletDown, "the kubelet is not running");
            if self.kubelet.is_stopped {
                return problem.detail("it is stopped").next("systemctl start kubelet");
            }
            problem
                .details(error_lines(&self.kubelet.log))
                .next("fix what it names; to read more: journalctl -u kubelet")
        })
    }

    fn is_running(&self, component: Component) -> bool {
        self.runs.iter().any(|run| run.component == component && run.exit.is_none())
    }
}

impl Run {
    pub fn trouble(&self) -> Option<Problem> {
        let (exit, name) = (self.exit.as_ref()?, self.component.name());
        let problem = problem!(ComponentCrashing, "{name} has exited with code {}", exit.code)
            .details(error_lines(&exit.log));
        Some(problem.next(format!(
            "fix what it names; to read more: tail /var/log/pods/kube-system_{name}-*/*/*.log"
        )))
    }
}

/// Detects fatal errors and crash loops during a wait.
#[derive(Debug)]
pub struct FailureDetector {
    since: Timestamp,
    first_restarts: Option<usize>,
    crashes: Vec<(Component, ContainerId)>,
}

impl FailureDetector {
    pub fn new(since: Timestamp) -> Self {
        Self { since, first_restarts: None, crashes: Vec::new() }
    }

    /// The reason to stop waiting, if there is one. The kubelet's log must start at `since`.
    pub fn judge(&mut self, vitals: &Vitals, is_runtime_up: bool) -> Option<Problem> {
        let kubelet = &vitals.kubelet;
        let restarts =
            kubelet.restarts.saturating_sub(*self.first_restarts.get_or_insert(kubelet.restarts));
        if kubelet.is_down
            && (ends_with_any(&kubelet.log, &FATAL_MESSAGES)
                || is_runtime_up && restarts + 1 >= MAX_CRASHES)
        {
            return vitals.kubelet_trouble();
        }
        let is_ours = |line: &&String| {
            Component::ALL.iter().any(|component| {
                line.contains(&format!("{component}-"))
                    || line.contains(&format!("/{component}.yaml"))
            })
        };
        if let Some(line) = kubelet
            .log
            .iter()
            .filter(is_ours)
            .rfind(|line| UNSTARTABLE.iter().any(|phrase| line.contains(phrase)))
        {
            let problem =
                problem!(ComponentCrashing, "the kubelet cannot start the control plane's pods")
                    .details(error_lines(std::slice::from_ref(line)));
            return Some(problem.next("for the likely cause, run: kubetide doctor"));
        }
        vitals.runs.iter().find(|run| self.has_failed(run, vitals)).and_then(Run::trouble)
    }

    fn has_failed(&mut self, run: &Run, vitals: &Vitals) -> bool {
        const KILLED: [i32; 2] = [137, 143];
        let Some(exit) = run.exit.as_ref().filter(|exit| !exit.is_outdated) else { return false };
        if KILLED.contains(&exit.code)
            || exit.code == 0
            || ends_with_any(&exit.log, &TRANSIENT_MESSAGES)
                && !ends_with_any(&exit.log, &FATAL_MESSAGES[..FLAG_FAULTS])
        {
            return false;
        }
        let dependencies_are_up = match run.component {
            Component::Etcd => true,
            Component::ApiServer => vitals
                .runs
                .iter()
                .all(|other| other.component != Component::Etcd || other.exit.is_none()),
            Component::ControllerManager | Component::Scheduler => {
                vitals.is_running(Component::ApiServer)
            }
        };
        let crash = (run.component, run.id.clone());
        if dependencies_are_up && exit.at >= self.since && !self.crashes.contains(&crash) {
            self.crashes.push(crash);
        }
        // A file that it reads may have been fixed since an earlier crash. Its flags have not.
        let fatal = if exit.at >= self.since {
            &FATAL_MESSAGES[..]
        } else {
            &FATAL_MESSAGES[..FLAG_FAULTS]
        };
        ends_with_any(&exit.log, fatal)
            || self.crashes.iter().filter(|(component, _)| *component == run.component).count()
                >= MAX_CRASHES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many such crashes of the API server the wait ends.
    fn crashes_tolerated(code: i32, last_line: &str, etcd_is_down: bool) -> Option<usize> {
        let exit = |code, line: &str| {
            Some(Exit {
                code,
                at: Timestamp::UNIX_EPOCH,
                is_outdated: false,
                log: vec!["I1225 starting".into(), line.into(), "Usage:".into()],
            })
        };
        let mut detector = FailureDetector::new(Timestamp::UNIX_EPOCH);
        (1..10).find(|number| {
            let run =
                |component, exit| Run { component, id: ContainerId(number.to_string()), exit };
            let runs = vec![
                run(Component::ApiServer, exit(code, last_line)),
                run(Component::Etcd, exit(137, "").filter(|_| etcd_is_down)),
            ];
            let vitals = Vitals { runs, ..Vitals::default() };
            // Polling sees one crash many times.
            let verdict = (0..5).find_map(|_| detector.judge(&vitals, true));
            verdict.inspect(|problem| assert_eq!(problem.details, [last_line])).is_some()
        })
    }

    #[test]
    fn a_wait_ends_for_what_cannot_heal_and_not_for_what_is_slow() {
        assert_eq!(crashes_tolerated(1, "Error: unknown flag: --request-timeoutt", true), Some(1));
        assert_eq!(
            crashes_tolerated(1, "E1225 \"command failed\" err=\"address already in use\"", false),
            Some(3)
        );
        assert_eq!(
            crashes_tolerated(1, "E1225 \"command failed\" err=\"address already in use\"", true),
            None
        );
        assert_eq!(
            crashes_tolerated(255, "F1225 Error creating leases: context deadline exceeded", false),
            None
        );
        assert_eq!(crashes_tolerated(137, "E1225 anything", false), None);
    }

    #[test]
    fn a_slow_pull_is_tolerated() {
        let log = vec![
            "E1225 Error syncing pod kube-apiserver-cp1: ErrImagePull: context deadline exceeded"
                .into(),
        ];
        let vitals = Vitals { kubelet: Kubelet { log, ..Kubelet::default() }, runs: Vec::new() };
        assert_eq!(FailureDetector::new(Timestamp::UNIX_EPOCH).judge(&vitals, true), None);
    }
}
