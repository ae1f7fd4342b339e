//! `kubetide doctor -f`: `doctor` on every host of a cluster file.

use std::path::Path;

use kubetide_core::base::words::some_of;
use kubetide_core::config::hosts::Target;
use kubetide_core::engine::Failure;
use kubetide_core::fleet::HostReport;
use kubetide_core::health::{Finding, Remedy};
use kubetide_core::kube::{NodeName, paths};
use kubetide_core::{Code, Problem};
use serde::Deserialize;
use serde_json::json;

use super::Args;
use crate::cli::survey::Survey;
use crate::engine::{self, Mode};
use crate::fleet::protocol_error;
use crate::output::{Progress, findings};

#[derive(Deserialize)]
struct Report {
    findings: Vec<Reported>,
    changed: bool,
}

#[derive(Deserialize)]
struct Reported {
    id: Code,
    summary: String,
    evidence: Vec<String>,
    fix: Option<String>,
    fixable: bool,
}

/// A finding, and the hosts that have it.
type Shared<'a> = (Finding, Vec<&'a NodeName>);

/// Returns the findings that are left, and whether it has changed anything.
pub async fn run(
    args: &Args,
    path: &Path,
    progress: &Progress,
) -> Result<(Vec<Finding>, bool), Failure> {
    let survey = Survey::of(path, &args.cluster.ssh, progress).await?;
    let (mut found, mut changed, mode) =
        (examine(&survey, progress).await, false, args.run.mode(args.yes));
    let fixable = Vec::from_iter(found.iter().filter(|(finding, _)| finding.remedy.is_some()));
    if args.fix && mode != Mode::DryRun && !fixable.is_empty() {
        if mode == Mode::Ask {
            let shown = findings::text(&with_hosts(fixable.iter().copied().cloned()));
            engine::ask(&format!(
                "--fix is to run on each host that has one of these:\n\n{shown}\n"
            ))
            .await?;
        }
        // One at a time: the first may fix what all have found, and a fix may restart etcd.
        for host in survey
            .members()
            .filter(|(target, _)| fixable.iter().any(|(_, hosts)| hosts.contains(&&target.name)))
        {
            // One that fails may have done its part, and what is left is found again below.
            let fixed = on_host(&survey, host, &["--fix", "--yes"], progress).await;
            changed |= fixed
                .inspect_err(|it| progress.warn(&format!("{}: {}", host.0.name, it.summary)))
                .ok()
                .is_none_or(|it| it.changed);
        }
        found = examine(&survey, progress).await;
    }
    let found = with_hosts(found);
    let document =
        json!({"findings": findings::json(&found), "changed": changed, "rebootRequired": false});
    args.run.output.print(&findings::text(&found), &document)?;
    Ok((found, changed))
}

async fn on_host(
    survey: &Survey,
    (target, host): (&Target, &HostReport),
    flags: &[&str],
    progress: &Progress,
) -> Result<Report, Problem> {
    let admin = host.has_admin_conf.then_some(["--kubeconfig", paths::ADMIN_CONF]);
    let words = Vec::from_iter(
        ["doctor", "-ojson"].iter().chain(flags).chain(admin.iter().flatten()).copied(),
    );
    serde_json::from_str(&survey.capture(target, &words, progress).await?)
        .map_err(|_| protocol_error())
}

async fn examine<'a>(survey: &'a Survey, progress: &Progress) -> Vec<Shared<'a>> {
    let mut found =
        Vec::from_iter(survey.absent().map(|problem| (Finding::from(problem), Vec::new())));
    let ask = async |host| on_host(survey, host, &[], progress).await;
    for ((target, host), report) in survey.fleet.each(survey.members(), ask).await {
        let findings = report.map_or_else(
            |problem| vec![problem.into()],
            |it| it.findings.into_iter().map(finding).collect(),
        );
        // The control planes check what a worker cannot.
        for new in findings
            .into_iter()
            .filter(|it| host.has_admin_conf || it.problem.summary != "could not check the cluster")
        {
            match found.iter_mut().find(|(old, _): &&mut Shared| {
                (old.id, &old.problem.summary) == (new.id, &new.problem.summary)
            }) {
                Some((_, hosts)) => hosts.push(&target.name),
                None => found.push((new, vec![&target.name])),
            }
        }
    }
    found.sort_by_key(|(finding, _)| (finding.severity, finding.id));
    found
}

fn finding(Reported { id, summary, evidence, fix, fixable }: Reported) -> Finding {
    Finding::new(
        Problem { next: fix, ..Problem::new(id, summary).details(evidence) },
        fixable.then_some(Remedy::OnItsHost),
    )
}

fn with_hosts<'a>(found: impl IntoIterator<Item = Shared<'a>>) -> Vec<Finding> {
    let name = |(mut finding, hosts): Shared| {
        finding
            .problem
            .details
            .extend((!hosts.is_empty()).then(|| format!("found on {}", some_of(hosts))));
        finding
    };
    found.into_iter().map(name).collect()
}
