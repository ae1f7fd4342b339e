//! `kubetide doctor`.

mod remote;
use std::path::PathBuf;

use kubetide_core::config::AgentFlags;
use kubetide_core::engine::{Exit, Failure};
use kubetide_core::etcd::AlarmKind;
use kubetide_core::etcd::EtcdCredential;
use kubetide_core::health::{ClusterView, Finding, Remedy};
use kubetide_core::planner::apply::reconfigure;
use kubetide_core::planner::doctor::{self, DoctorFacts};
use kubetide_core::{Fact, Problem, Severity};
use kubetide_drivers::etcd::LeaseId;
use kubetide_drivers::machine;
use serde_json::json;

use super::input::{self, AdminArgs, RunArgs};
use super::workstation::OptionalFile;
use crate::engine::{Mode, Operation};
use crate::execute::Executor;
use crate::observe;
use crate::observe::cluster_view::ClusterObserver;
use crate::observe::{agent, drift, host_view};
use crate::output::report::{self, Format};
use crate::output::{Progress, findings};
use crate::wait::{self, because};

#[derive(clap::Args)]
#[command(mut_arg("file", |it| it.conflicts_with("kubeconfig")))]
pub struct Args {
    /// Show a plan of the safe fixes, ask for confirmation, and apply it
    #[arg(long)]
    fix: bool,
    /// Do not ask for confirmation
    #[arg(short, long, requires = "fix")]
    yes: bool,
    #[command(flatten)]
    admin: AdminArgs,
    #[command(flatten)]
    cluster: OptionalFile,
    #[command(flatten)]
    run: RunArgs,
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    if let Some(path) = &args.cluster.file {
        let (found, changed) = remote::run(&args, path, progress).await?;
        return conclude(&found, changed);
    }
    let kubeconfig = match args.admin.find() {
        Err(problem) if args.admin.kubeconfig.is_some() => return Err(Failure::usage(problem)),
        found => found,
    };
    let doctor = Doctor {
        observer: kubeconfig.clone().map(ClusterObserver::new),
        kubeconfig: kubeconfig.ok(),
    };
    let (found, changed) = if args.fix {
        doctor.fix(&args, progress).await?
    } else {
        (doctor.report(args.run.output, progress).await?, false)
    };
    conclude(&found, changed)
}

fn conclude(found: &[Finding], changed: bool) -> Result<(), Failure> {
    if found.iter().all(|finding| finding.severity == Severity::Note) {
        return Ok(());
    }
    Err(Failure { exit: Exit::Found, problems: Vec::new(), changed })
}

struct Doctor {
    /// On a worker there is none, and the host is all that can be examined.
    observer: Result<ClusterObserver, Problem>,
    kubeconfig: Option<PathBuf>,
}

impl Doctor {
    async fn report(&self, format: Format, progress: &Progress) -> Result<Vec<Finding>, Failure> {
        let found = self.examine(None, progress).await?.findings();
        let document =
            json!({"findings": findings::json(&found), "changed": false, "rebootRequired": false});
        format.print(&findings::text(&found), &document)?;
        Ok(found)
    }

    async fn fix(&self, args: &Args, progress: &Progress) -> Result<(Vec<Finding>, bool), Failure> {
        let mode = args.run.mode(args.yes);
        let _lock =
            machine::is_root().then(|| input::claim_host("doctor --fix", mode, &[])).transpose()?;
        let rollback = |facts: &DoctorFacts| {
            facts.quota.as_ref().map(|it| reconfigure::rollback(&it.host)).unwrap_or_default()
        };
        let operation = Operation {
            always_asks: true,
            rollback: Some(&rollback),
            ..Operation::new(mode, progress)
        };
        let observe = async |executor: &Executor<'_>| self.for_fix(executor, progress).await;
        let outcome = operation.run(observe, |facts| Ok(doctor::plan(facts))).await?;
        // A reset's last step comes after the last observation.
        let is_fresh = outcome.plan.is_empty() || mode == Mode::DryRun;
        let found = if is_fresh {
            outcome.facts.findings()
        } else {
            self.examine(None, progress).await?.findings()
        };
        let done = if outcome.log.changed {
            report::account(&outcome) + "Everything that --fix can repair is repaired.\n"
        } else {
            "There is nothing that --fix can fix. Nothing was changed.\n".into()
        };
        let text = format!("{done}\n{}", findings::text(&found));
        let fields = json!({"findings": findings::json(&found)});
        report::print(&outcome, args.run.output, progress, &text, fields)?;
        Ok((found, outcome.log.changed))
    }

    async fn for_fix(
        &self,
        executor: &Executor<'_>,
        progress: &Progress,
    ) -> Result<DoctorFacts, Failure> {
        let mut facts = DoctorFacts {
            done: executor.done(),
            ..self.examine(executor.lease(), progress).await?
        };
        let etcd = facts
            .cluster
            .known()
            .and_then(|view| view.etcd.known())
            .filter(|it| it.has_alarm(AlarmKind::NoSpace));
        // With keys of its own, this host is a control plane of that very cluster.
        if let Some(etcd) =
            etcd.filter(|it| matches!(it.access.credential, EtcdCredential::Files { .. }))
        {
            match observe::reconfigure::for_quota(etcd, executor.lease()).await {
                Ok(quota) => facts.quota = quota,
                Err(problem) => {
                    progress.warn(&format!("cannot raise etcd's quota: {}", problem.summary))
                }
            }
        }
        if facts.findings().iter().any(|finding| finding.remedy == Some(Remedy::InstallAgent)) {
            match agent::for_install(&AgentFlags::default(), false).await {
                Ok(install) => facts.install = Some(install),
                Err(failure) => failure.problems.iter().for_each(|problem| {
                    progress.warn(&format!("cannot install the agent: {}", problem.summary))
                }),
            }
        }
        Ok(facts)
    }

    async fn examine(
        &self,
        lease: Option<LeaseId>,
        progress: &Progress,
    ) -> Result<DoctorFacts, Failure> {
        let cluster = async {
            match &self.observer {
                Ok(observer) => {
                    let mut view = settled_view(observer, lease, progress).await;
                    drift::add_to(&mut view).await;
                    Fact::Known(view)
                }
                Err(problem) => Fact::Unknown(problem.summary.clone()),
            }
        };
        let (cluster, host) = tokio::join!(cluster, host_view::observe(self.kubeconfig.as_deref()));
        if let Err(problem) = &self.observer
            && !host.is_known()
        {
            let why =
                host.why_unknown().map(|why| format!("this host cannot be checked either: {why}"));
            return Err(Failure::usage(problem.clone().details(why)));
        }
        Ok(DoctorFacts { hostname: machine::hostname(), cluster, host, ..DoctorFacts::default() })
    }
}

/// Gives a learner that no kubetide join added the time to be promoted.
async fn settled_view(
    observer: &ClusterObserver,
    lease: Option<LeaseId>,
    progress: &Progress,
) -> ClusterView {
    let view = observer.view(lease).await;
    if !doctor::may_be_promoting(&view) {
        return view;
    }
    let attempt = async || {
        Some(observer.view(lease).await)
            .filter(|view| !doctor::may_be_promoting(view))
            .map_or(because("it is still a learner"), Ok)
    };
    let (text, limit) =
        ("see whether a join is promoting etcd's learner", 2 * doctor::LEARNER_GRACE);
    wait::step(progress, "watch-member", "doctor", text, limit, attempt).await.unwrap_or(view)
}
