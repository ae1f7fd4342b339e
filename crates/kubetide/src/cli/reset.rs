//! `kubetide reset`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use kubetide_core::config::{ResetConfig, ResetFlags};
use kubetide_core::engine::Failure;
use kubetide_core::plan::Plan;
use kubetide_core::planner::prepare::uninstall;
use kubetide_core::planner::reset::{self, Reset, ResetFacts};
use kubetide_core::planner::setup::phase::{PREFLIGHT, Phase};
use kubetide_core::problem;
use kubetide_core::state::reset::{Evidence, MemberOutcome};
use kubetide_drivers::install;
use serde_json::json;

use super::input::{self, HostArgs, parse_duration};
use crate::engine::{self, Mode, Operation, Outcome};
use crate::execute::Executor;
use crate::observe;
use crate::output::{Progress, report};

pub const GRACE_PERIOD: &str = "30s";

#[derive(clap::Args)]
pub struct Args {
    /// Do not ask for confirmation; safety checks still apply
    #[arg(short, long, visible_alias = "yes", visible_short_alias = 'y')]
    force: bool,
    /// The longest that a pod may take to stop
    #[arg(long, value_name = "DURATION", default_value = GRACE_PERIOD, value_parser = parse_grace_period)]
    grace_period: Duration,
    /// Go on even if this host cannot leave etcd; its data is then set aside
    #[arg(long, conflicts_with = "destroy_cluster")]
    abandon_etcd: bool,
    /// The whole cluster is going: do not leave etcd, and delete its data and keys
    #[arg(long)]
    destroy_cluster: bool,
    /// Also take away what prepare installed: containerd, the kubelet, and their settings
    #[arg(long, conflicts_with = "skip_phases")]
    uninstall: bool,
    /// Another directory of the cluster's keys and certificates to clean
    #[arg(long, value_name = "DIR")]
    cert_dir: Option<PathBuf>,
    /// Also empty /etc/kubernetes/tmp, where kubeadm's upgrades leave backups
    #[arg(long)]
    cleanup_tmp_dir: bool,
    /// An admin kubeconfig with which to check the other API servers
    #[arg(long, value_name = "FILE", default_value = kubetide_core::kube::paths::ADMIN_CONF)]
    kubeconfig: PathBuf,
    #[command(flatten)]
    host: HostArgs,
}

/// kubectl's flag of this name takes bare seconds.
pub fn parse_grace_period(text: &str) -> Result<Duration, kubetide_core::Problem> {
    text.parse().map(Duration::from_secs).or_else(|_| parse_duration(text))
}

pub async fn run(phase: Option<Phase>, args: Args, progress: &Progress) -> Result<(), Failure> {
    progress.narrate_as_kubeadm(args.host.output);
    let flags = ResetFlags {
        cert_dir: args.cert_dir.clone(),
        cleanup_tmp_dir: args.cleanup_tmp_dir,
        cri_socket: args.host.cri_socket.clone(),
        force: args.force,
        ignore_preflight_errors: args.host.ignored_checks(),
        skip_phases: args.host.skipped_phases(),
    };
    let mut config =
        input::resolved(ResetConfig::resolve(args.host.file()?.as_ref(), &flags), progress)?;
    input::check_phases(&config.skip_phases, reset::PHASES, progress)?;
    if let Some(phase) = phase.filter(|phase| phase.0 != PREFLIGHT) {
        reset::select(phase, &mut config);
    }
    // kubeadm's question is part of its preflight phase.
    let is_confirmed = config.force || config.skip_phases.iter().any(|phase| phase == PREFLIGHT);
    let mode = Mode::new(args.host.dry_run || config.dry_run, is_confirmed);
    if args.uninstall && config.skip_phases.iter().any(|phase| phase != PREFLIGHT) {
        return Err(Failure::usage(problem!(
            Usage,
            "--uninstall needs a whole reset, and the file has skipPhases"
        )));
    }
    let Args { grace_period, destroy_cluster, abandon_etcd, kubeconfig, host, uninstall, .. } =
        args;
    let reset = Reset { config, grace_period, destroy_cluster, abandon_etcd };
    match phase {
        Some(phase @ Phase(PREFLIGHT)) if mode != Mode::DryRun => {
            input::claim_host("reset", Mode::DryRun, &reset.config.ignore_preflight_errors)?;
            let dry_run_outcome = converge(&reset, &kubeconfig, Mode::DryRun, progress).await?;
            if mode == Mode::Ask && !dry_run_outcome.plan.destroys().is_empty() {
                engine::confirm(&dry_run_outcome.plan).await?;
            }
            let outcome = Outcome { plan: Plan::default(), dry_run: false, ..dry_run_outcome };
            let text = report::phase_done(phase, &outcome);
            report::print(&outcome, host.output, progress, &text, json!({}))
        }
        _ if uninstall => {
            reset_and_uninstall(&reset, &kubeconfig, mode, host.output, progress).await
        }
        _ => perform(reset, kubeconfig, mode, host.output, progress).await,
    }
}

pub async fn perform(
    reset: Reset,
    kubeconfig: PathBuf,
    mode: Mode,
    format: report::Format,
    progress: &Progress,
) -> Result<(), Failure> {
    let _lock = input::claim_host("reset", mode, &reset.config.ignore_preflight_errors)?;
    let outcome = converge(&reset, &kubeconfig, mode, progress).await?;
    let text = format!("{}{}", report::account(&outcome), conclusion(&outcome, &reset));
    report::print(&outcome, format, progress, &text, json!({}))
}

/// One plan, so that it is shown and confirmed as a whole.
async fn reset_and_uninstall(
    reset: &Reset,
    kubeconfig: &Path,
    mode: Mode,
    format: report::Format,
    progress: &Progress,
) -> Result<(), Failure> {
    let _lock = input::claim_host("reset", mode, &reset.config.ignore_preflight_errors)?;
    let record = install::record()?;
    let observe = async |executor: &Executor<'_>| {
        let node = observe::reset::observe(reset, kubeconfig, executor.lease()).await?;
        Ok((node, observe::prepare::for_uninstall(record.clone(), &executor.done()).await?))
    };
    let plan = |(node, installed): &_| {
        let mut plan = reset::plan(reset, node)?;
        uninstall::extend(&mut plan, installed)?;
        Ok(plan)
    };
    let outcome = operation(reset, mode, progress).run(observe, plan).await?;
    let conclusion = match (record.is_some(), outcome.log.changed) {
        (true, _) => "This host is reset and checked, and what prepare installed is gone.",
        (false, true) => "This host is reset and checked. prepare had installed nothing here.",
        (false, false) => {
            "Nothing on this host is a cluster's, or came from prepare. Nothing was changed."
        }
    };
    report::print(&outcome, format, progress, &(report::account(&outcome) + conclusion), json!({}))
}

fn operation<'a, Facts>(reset: &Reset, mode: Mode, progress: &'a Progress) -> Operation<'a, Facts> {
    Operation {
        timeouts: reset.config.timeouts.clone(),
        keeps_journal: reset.keeps_journal(),
        ..Operation::new(mode, progress)
    }
}

fn conclusion(outcome: &Outcome<ResetFacts>, reset: &Reset) -> String {
    if !reset.config.skip_phases.iter().all(|phase| phase == "preflight") {
        return "The phases that were not skipped are done.".into();
    }
    if !outcome.log.changed {
        return "Nothing on this host is known to be a cluster's. Nothing was changed.".into();
    }
    let evidence = Evidence::saved(&outcome.facts.stored);
    let was_in_live_cluster = evidence.is_some_and(|evidence| {
        evidence.membership.has_kubelet_conf
            && evidence.etcd != Some(MemberOutcome::Last)
            && !reset.destroy_cluster
    });
    let node = if was_in_live_cluster {
        "\nIts Node is still in the cluster, unless it was removed there: kubetide remove NAME"
    } else {
        ""
    };
    format!("This host is reset and checked.{node}")
}

async fn converge(
    reset: &Reset,
    kubeconfig: &Path,
    mode: Mode,
    progress: &Progress,
) -> Result<Outcome<ResetFacts>, Failure> {
    let observe = async |executor: &Executor<'_>| {
        observe::reset::observe(reset, kubeconfig, executor.lease()).await
    };
    operation(reset, mode, progress).run(observe, |facts| reset::plan(reset, facts)).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doctor_resets_with_the_flags_default() {
        assert_eq!(parse_grace_period(GRACE_PERIOD), Ok(ResetConfig::GRACE_PERIOD));
    }
}
