//! For `status`, `doctor` and `backup` from a workstation: whichever of the file's hosts answer.

use std::path::Path;

use kubetide_core::config::ClusterFile;
use kubetide_core::config::hosts::Target;
use kubetide_core::engine::{Exit, Failure};
use kubetide_core::fleet::HostReport;
use kubetide_core::{Problem, problem};

use super::workstation::{SshArgs, Workstation, cluster_file};
use crate::engine::Mode;
use crate::fleet::Fleet;
use crate::fleet::protocol::Request;
use crate::output::{Activity, Progress};

pub struct Survey {
    pub file: ClusterFile,
    pub fleet: Fleet,
    /// In the file's order.
    pub hosts: Vec<(Target, Result<HostReport, Problem>)>,
}

impl Survey {
    /// It takes no lock, and installs nothing.
    pub async fn of(path: &Path, ssh: &SshArgs, progress: &Progress) -> Result<Self, Failure> {
        let file = cluster_file(path, progress)?;
        let Workstation { fleet, .. } = Workstation::plain("", ssh, Mode::DryRun)?;
        let describe = async |activity: &Activity<'_>| {
            let ask = async |target| Ok(fleet.ask(target, &Request::Describe, activity).await?);
            let reports = fleet.each(file.hosts.iter().map(|host| &host.target), ask).await;
            Ok::<_, Failure>(Vec::from_iter(
                reports.into_iter().map(|(target, report)| (target.clone(), report)),
            ))
        };
        let hosts =
            progress.step("check-hosts", "check", "reach the hosts".into(), describe).await?;
        Ok(Self { file, fleet, hosts })
    }

    /// Those that cannot be reached, or are not in a cluster.
    pub fn absent(&self) -> impl Iterator<Item = Problem> {
        self.hosts.iter().filter_map(|(target, report)| match report {
            Err(problem) => Some(problem.clone().of(target)),
            Ok(report) if report.has_joined() => None,
            Ok(_) => Some(
                problem!(NodeMissing, "it is not in the cluster")
                    .of(target)
                    .next("kubetide apply -f FILE"),
            ),
        })
    }

    pub fn members(&self) -> impl Iterator<Item = (&Target, &HostReport)> {
        self.hosts.iter().filter_map(|(target, report)| {
            Some((target, report.as_ref().ok().filter(|it| it.has_joined())?))
        })
    }

    /// Tries one control plane after the other.
    pub async fn on_a_control_plane<T>(
        &self,
        work: impl AsyncFn(&Target) -> Result<T, Problem>,
    ) -> Result<T, Failure> {
        let mut problems = Vec::new();
        for (target, _) in self.members().filter(|(_, report)| report.can_serve_api()) {
            match work(target).await {
                Ok(result) => return Ok(result),
                Err(problem) => problems.push(problem.of(target)),
            }
        }
        if problems.is_empty() {
            problems.push(problem!(ApiDown, "none of the file's control planes can be asked"));
            problems.extend(self.absent());
        }
        Err(Failure::new(Exit::Failed, problems))
    }

    /// What one of kubetide's commands prints there.
    pub async fn capture(
        &self,
        target: &Target,
        words: &[&str],
        progress: &Progress,
    ) -> Result<String, Problem> {
        let request = Request::Capture(words.iter().map(ToString::to_string).collect());
        let ask =
            async |activity: &Activity<'_>| Ok(self.fleet.ask(target, &request, activity).await?);
        progress.step("ask-host", "check", format!("{}: {}", target.name, words[0]), ask).await
    }
}
