//! `kubetide upgrade apply` and `kubetide upgrade node`.

mod args;
mod preview;

use std::cell::RefCell;
use std::path::Path;

use clap::Subcommand;
use kubetide_core::codec::yaml;
use kubetide_core::config::{UpgradeCommand, UpgradeFlags};
use kubetide_core::engine::Failure;
use kubetide_core::etcd::TwoVoters;
use kubetide_core::kube::{KubernetesVersion, paths};
use kubetide_core::planner::setup::phase::{PREFLIGHT, Phase};
use kubetide_core::planner::upgrade::{self, Goal, Upgrade, UpgradeFacts, manifests};
use kubetide_core::state::upgrade::Attempt;
use kubetide_core::{Problem, problem};
use serde_json::json;

pub use self::args::{ApplyArgs, NodeArgs};
use self::args::{ChangeArgs, SourceArgs};
use super::input::{self, without_blanks};
use crate::engine::{Mode, Operation, Outcome};
use crate::execute::Executor;
use crate::observe;
use crate::output::{self, Progress, report};

#[derive(Subcommand)]
pub enum Command {
    /// Show what each component runs and would run, and check that the upgrade can begin
    Plan(preview::PlanArgs),
    /// Show how this control plane's manifests would change
    Diff(preview::DiffArgs),
    /// Upgrade the first control plane, and the version that the cluster stores
    #[command(args_conflicts_with_subcommands = true)]
    Apply(ApplyArgs),
    /// Bring any other node to the version that the cluster stores
    Node(NodeArgs),
}

pub async fn run(command: Command, progress: &Progress) -> Result<(), Failure> {
    match command {
        Command::Plan(args) => preview::plan(args, progress).await,
        Command::Diff(args) => preview::diff(args, progress).await,
        Command::Apply(args) => apply(None, args, progress).await,
        Command::Node(args) => node(None, args, progress).await,
    }
}

pub async fn apply(
    phase: Option<Phase>,
    args: ApplyArgs,
    progress: &Progress,
) -> Result<(), Failure> {
    let flags = UpgradeFlags { force: args.force, ..args.target.flags(args.version) };
    change(UpgradeCommand::Apply, phase, flags, args.change, args.yes, progress).await
}

pub async fn node(
    phase: Option<Phase>,
    args: NodeArgs,
    progress: &Progress,
) -> Result<(), Failure> {
    if args.for_version.is_some()
        && !args.change.dry_run
        && phase.is_none_or(|it| it.0 != PREFLIGHT)
    {
        return Err(Failure::usage(problem!(
            Usage,
            "--for-version is only for a dry run, or the phase preflight"
        )));
    }
    let flags = UpgradeFlags { version: args.for_version, ..UpgradeFlags::default() };
    change(UpgradeCommand::Node, phase, flags, args.change, true, progress).await
}

async fn change(
    command: UpgradeCommand,
    phase: Option<Phase>,
    flags: UpgradeFlags,
    args: ChangeArgs,
    is_confirmed: bool,
    progress: &Progress,
) -> Result<(), Failure> {
    progress.narrate_as_kubeadm(args.output);
    let flags = UpgradeFlags {
        certificate_renewal: args.certificate_renewal,
        skip_phases: without_blanks(&args.skip_phases),
        dry_run: args.dry_run,
        ..flags
    };
    let mut upgrade = args.source.resolve(command, flags, &args.checks, progress)?;
    if args.keep_quorum {
        upgrade.two_voters = TwoVoters::Refuse;
    }
    let phases = if upgrade.leads { upgrade::APPLY_PHASES } else { upgrade::NODE_PHASES };
    input::check_phases(&upgrade.config.skip_phases, phases, progress)?;
    match phase {
        Some(phase) => upgrade.select(phase),
        None if upgrade.leads && upgrade.config.version.is_none() => {
            let problem = problem!(Usage, "no version is given, as an argument or in --config");
            return Err(Failure::usage(problem.next("kubetide upgrade apply vX.Y.Z")));
        }
        None => {}
    }
    let asks = !is_confirmed && !upgrade.config.force && phase.is_none_or(|it| it.0 == PREFLIGHT);
    // As in kubeadm, the question is part of preflight.
    let skips_preflight = upgrade.config.skip_phases.iter().any(|it| it == PREFLIGHT);
    let mode = Mode::new(upgrade.config.dry_run, !asks || skips_preflight);
    let _lock = input::claim_host("upgrade", mode, &upgrade.config.ignore_preflight_errors)?;
    if upgrade.config.print_config {
        print_config(&upgrade, &inspect(&upgrade, &args.source).await?)?;
    }
    let outcome = perform(&upgrade, args.source.kubeconfig.as_deref(), mode, progress).await?;
    let version = Goal::of(&upgrade, &outcome.facts).map(|it| it.cluster.kubernetes_version);
    let text = match (phase, &version) {
        (Some(phase), _) => report::phase_done(phase, &outcome),
        (None, Ok(version)) => conclusion(&outcome, version),
        (None, Err(_)) => String::new(),
    };
    let fields = json!({"kubernetesVersion": version.ok()});
    report::print(&outcome, args.output, progress, &text, fields)
}

fn conclusion(outcome: &Outcome<UpgradeFacts>, version: &KubernetesVersion) -> String {
    let (facts, release) = (&outcome.facts, version.release());
    let name = &facts.node.name;
    let mut lines = vec![match (outcome.log.changed, facts.node.api) {
        (false, _) => format!("{name} is already set up for {version}. Nothing was changed."),
        (true, Some(_)) => format!("The control plane of {name} is upgraded to {version}."),
        (true, None) => format!("The kubelet's files on {name} are ready for {version}."),
    }];
    let Some(live) = facts.cluster.known() else { return lines.concat() };
    let is_behind = |other: Option<&KubernetesVersion>| {
        other.map(KubernetesVersion::release) != Some(release.clone())
    };
    let servers = live.servers.iter().filter(|(_, other)| is_behind(other.known()));
    let servers = Vec::from_iter(servers.map(|(address, _)| address.ip()));
    if !servers.is_empty() {
        lines.push(format!(
            "Next, on each other control plane ({}): kubetide upgrade node\n\
             The last of them upgrades CoreDNS and kube-proxy.",
            kubetide_core::base::words::some_of(servers)
        ));
    }
    if live.nodes.iter().any(|node| is_behind(node.version.as_ref())) {
        lines.push(match facts.node.api {
            Some(_) => format!(
                "Once all control planes are upgraded, on each node in turn: drain it, run \
                 kubetide upgrade node,\ninstall the kubelet {version}, restart it, and uncordon."
            ),
            None => {
                format!("Next: drain it, install the kubelet {version}, restart it, and uncordon.")
            }
        });
    }
    lines.join("\n")
}

/// The facts, before anything is done.
async fn inspect(upgrade: &Upgrade, source: &SourceArgs) -> Result<UpgradeFacts, Failure> {
    observe::upgrade::observe(upgrade, source.kubeconfig.as_deref(), &[], None).await
}

fn print_config(upgrade: &Upgrade, facts: &UpgradeFacts) -> Result<(), Failure> {
    let goal = Goal::of(upgrade, facts).map_err(Failure::refused)?;
    output::to_stderr(&yaml::to_string(&goal.cluster.to_document()));
    Ok(())
}

async fn perform(
    upgrade: &Upgrade,
    kubeconfig: Option<&Path>,
    mode: Mode,
    progress: &Progress,
) -> Result<Outcome<UpgradeFacts>, Failure> {
    let observe = async |executor: &Executor<'_>| {
        observe::upgrade::observe(upgrade, kubeconfig, &executor.done(), executor.lease()).await
    };
    // Once a failure has led to a rollback: the attempt that it undoes.
    let undone = RefCell::new(None);
    let rollback = |facts: &UpgradeFacts| {
        let plan = upgrade::rollback(upgrade, facts);
        undone.replace(facts.attempt.clone().filter(|_| plan.unchecked.is_empty()));
        plan
    };
    let operation = Operation {
        rollback: Some(&rollback),
        always_asks: true,
        timeouts: upgrade.config.timeouts.clone(),
        ignored_checks: &upgrade.config.ignore_preflight_errors,
        keeps_journal: false,
        ..Operation::new(mode, progress)
    };
    operation.run(observe, |facts| upgrade::plan(upgrade, facts)).await.map_err(|mut failure| {
        failure.problems.extend(undone.take().as_ref().map(rollback_result));
        failure
    })
}

/// Says in what state a failure has left the control plane.
fn rollback_result(attempt: &Attempt) -> Problem {
    let images = attempt.swaps.values().filter_map(|swap| manifests::image_of(&swap.before));
    match observe::unfinished::upgrade() {
        Ok(None) => problem!(
            RolledBack,
            "the change is rolled back, and this control plane is healthy again"
        )
        .details(images.map(|image| format!("it runs {image}")))
        .next("fix the cause, then run the same command again"),
        _ => problem!(RollbackFailed, "the rollback did not finish")
            .detail(format!("the old manifests are in {}", paths::TMP_DIR))
            .next("see what is wrong: kubetide doctor; then run the same command again"),
    }
}
