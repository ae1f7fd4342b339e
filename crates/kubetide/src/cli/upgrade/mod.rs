//! `kubetide upgrade apply` and `kubetide upgrade node`.

mod preview;

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use clap::Subcommand;
use jiff::Timestamp;
use kubetide_core::config::{Timeouts, UpgradeCommand, UpgradeConfig, UpgradeFlags, parse_bool};
use kubetide_core::names::ImageRef;
use kubetide_core::plan::Plan;
use kubetide_core::planner::phase::{PREFLIGHT, Phase};
use kubetide_core::planner::upgrade::{
    self, Goal, ManifestEdits, Upgrade, UpgradeFacts, manifests, skew,
};
use kubetide_core::planner::{Refusal, check_phases};
use kubetide_core::version::KubernetesVersion;
use kubetide_core::{Problem, yaml};
use serde_json::json;

use super::input::{self, without_blanks};
use crate::engine::{self, Mode, Operation, Outcome};
use crate::execute::Executor;
use crate::failure::Failure;
use crate::output::report::{self, Format};
use crate::output::{self, Progress};
use crate::{name, observe};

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

#[derive(clap::Args)]
pub struct ApplyArgs {
    /// The version to go to, such as v1.34.3
    version: Option<KubernetesVersion>,
    /// Do not ask; this overrides nothing else
    #[arg(short, long)]
    yes: bool,
    /// Do not ask, and allow an older minor release, a pre-release, or kubelets that are out of range
    #[arg(short, long)]
    force: bool,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    change: ChangeArgs,
}

#[derive(clap::Args)]
pub struct NodeArgs {
    /// As if the cluster already stored this version
    #[arg(long, hide = true, requires = "dry_run", value_name = "VERSION")]
    for_version: Option<KubernetesVersion>,
    #[command(flatten)]
    change: ChangeArgs,
}

#[derive(clap::Args)]
struct TargetArgs {
    /// Allow an alpha, a beta or a release candidate
    #[arg(long)]
    allow_experimental_upgrades: bool,
    /// Allow a release candidate
    #[arg(long)]
    allow_release_candidate_upgrades: bool,
    /// Print the ClusterConfiguration that the upgrade follows
    #[arg(long)]
    print_config: bool,
}

#[derive(clap::Args)]
struct ChangeArgs {
    /// Renew the certificates of each component that restarts [default: true]
    #[arg(long, value_name = "BOOL", value_parser = switch, default_missing_value = "true", num_args = 0..=1, require_equals = true)]
    certificate_renewal: Option<bool>,
    /// Phases to leave out
    #[arg(long, value_name = "PHASES", value_delimiter = ',')]
    skip_phases: Vec<String>,
    /// Show what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// The form of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    checks: CheckArgs,
    #[command(flatten)]
    source: SourceArgs,
}

#[derive(clap::Args, Default)]
struct CheckArgs {
    /// Upgrade this host's etcd member too [default: true]
    #[arg(long, value_name = "BOOL", value_parser = switch, default_missing_value = "true", num_args = 0..=1, require_equals = true)]
    etcd_upgrade: Option<bool>,
    /// Checks whose errors only warn, or "all"
    #[arg(long, value_name = "CHECKS", value_delimiter = ',')]
    ignore_preflight_errors: Vec<String>,
}

/// What the new manifests are made from.
#[derive(clap::Args)]
struct SourceArgs {
    /// A file with an UpgradeConfiguration
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The credential for the API [default: admin.conf, or on a worker kubelet.conf]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// A folder of patches; those of init or join are not stored, and have to be given again
    #[arg(long, value_name = "DIR")]
    patches: Option<PathBuf>,
    /// keep or drop what was changed by hand in the manifests [default: refuse, and show it]
    #[arg(long, value_name = "WHAT")]
    manifest_edits: Option<ManifestEdits>,
}

fn switch(text: &str) -> Result<bool, Problem> {
    parse_bool(text).ok_or_else(|| Problem::new("it is neither true nor false"))
}

impl TargetArgs {
    fn flags(&self, version: Option<KubernetesVersion>) -> UpgradeFlags {
        UpgradeFlags {
            version,
            allow_experimental: self.allow_experimental_upgrades,
            allow_release_candidates: self.allow_release_candidate_upgrades,
            print_config: self.print_config,
            ..UpgradeFlags::default()
        }
    }
}

impl SourceArgs {
    fn resolve(
        &self,
        command: UpgradeCommand,
        flags: UpgradeFlags,
        checks: &CheckArgs,
        progress: &Progress,
    ) -> Result<Upgrade, Failure> {
        let flags = UpgradeFlags {
            patches: self.patches.clone(),
            etcd_upgrade: checks.etcd_upgrade,
            ignore_preflight_errors: without_blanks(&checks.ignore_preflight_errors),
            ..flags
        };
        let file = self.config.as_deref().map(input::config_file).transpose()?;
        let resolved = UpgradeConfig::resolve(command, file.as_ref(), &flags);
        let mut config = input::resolved(resolved, progress)?;
        input::resolved(input::read_patches(&mut config.patches).map(|it| ((), it)), progress)?;
        Ok(Upgrade {
            config,
            leads: command != UpgradeCommand::Node,
            only_checks: false,
            edits: self.manifest_edits.or(name::is_kubeadm().then_some(ManifestEdits::Drop)),
            started: Timestamp::now(),
        })
    }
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
    let phases = if upgrade.leads { upgrade::APPLY_PHASES } else { upgrade::NODE_PHASES };
    check_phases(&upgrade.config.skip_phases, phases).map_err(Failure::usage)?;
    match phase {
        Some(phase) => upgrade.select(phase),
        None if upgrade.leads && upgrade.config.version.is_none() => {
            let problem = Problem::new("no version is given, as an argument or in --config");
            return Err(Failure::usage(problem.next("kubetide upgrade apply vX.Y.Z")));
        }
        None => {}
    }
    let asks = !is_confirmed && !upgrade.config.force && phase.is_none_or(|it| it.0 == PREFLIGHT);
    let mode = match (upgrade.config.dry_run, asks) {
        (true, _) => Mode::DryRun,
        // As in kubeadm, the question is part of preflight.
        (false, true) if !upgrade.config.skip_phases.iter().any(|it| it == PREFLIGHT) => Mode::Ask,
        (false, _) => Mode::Go,
    };
    let _lock = input::claim_host("upgrade", mode, &upgrade.config.ignore_preflight_errors)?;
    let operation = Upgrading::new(upgrade, args.source.kubeconfig.as_deref());
    if operation.upgrade.config.print_config {
        output::to_stderr(&operation.configuration(&operation.look().await?)?);
    }
    let outcome =
        engine::run(&operation, mode, progress).await.map_err(|it| operation.with_fate(it))?;
    let version =
        Goal::of(&operation.upgrade, &outcome.facts).map(|it| it.cluster.kubernetes_version);
    let text = match (phase, &version) {
        (Some(phase), _) => report::phase_done(phase, &outcome),
        (None, Ok(version)) => conclusion(&outcome, version),
        (None, Err(_)) => String::new(),
    };
    let fields = json!({"kubernetesVersion": version.ok()});
    Ok(report::print(&outcome, args.output, progress, &text, fields)?)
}

fn conclusion(outcome: &Outcome<UpgradeFacts>, version: &KubernetesVersion) -> String {
    let (facts, release) = (&outcome.facts, skew::release(version));
    let name = &facts.name;
    let mut lines = vec![match (outcome.log.changed, facts.api) {
        (false, _) => format!("{name} is already set up for {version}. Nothing was changed."),
        (true, Some(_)) => format!("The control plane of {name} is upgraded to {version}."),
        (true, None) => format!("The kubelet's files on {name} are ready for {version}."),
    }];
    let Some(live) = facts.cluster.known() else { return lines.concat() };
    let is_behind =
        |other: Option<&KubernetesVersion>| other.map(skew::release) != Some(release.clone());
    let servers = live.servers.iter().filter(|(_, other)| is_behind(other.known()));
    let servers = Vec::from_iter(servers.map(|(address, _)| address.ip()));
    if !servers.is_empty() {
        lines.push(format!(
            "Next, on each other control plane ({}): kubetide upgrade node\n\
             The last of them upgrades CoreDNS and kube-proxy.",
            kubetide_core::words::some_of(servers)
        ));
    }
    if live.nodes.iter().any(|node| is_behind(node.version.as_ref())) {
        lines.push(match facts.api {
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

struct Upgrading<'a> {
    upgrade: Upgrade,
    kubeconfig: Option<&'a Path>,
    /// Once a failure has led to a retreat: the images to go back to, or why that cannot be done.
    retreat: RefCell<Option<Result<Vec<ImageRef>, Vec<Problem>>>>,
}

impl<'a> Upgrading<'a> {
    fn new(upgrade: Upgrade, kubeconfig: Option<&'a Path>) -> Self {
        Self { upgrade, kubeconfig, retreat: RefCell::default() }
    }

    async fn look(&self) -> Result<UpgradeFacts, Failure> {
        observe::upgrade::observe(&self.upgrade, self.kubeconfig, &[], None).await
    }

    fn configuration(&self, facts: &UpgradeFacts) -> Result<String, Failure> {
        let goal = Goal::of(&self.upgrade, facts).map_err(Failure::refused)?;
        Ok(yaml::to_string(&goal.cluster.to_document()))
    }

    /// Says in what state a failure has left the control plane.
    fn with_fate(&self, mut failure: Failure) -> Failure {
        let Some(retreat) = self.retreat.take() else { return failure };
        let fate = match (retreat, observe::upgrade::attempt()) {
            (Err(obstacles), _) => obstacles,
            (Ok(images), Ok(None)) => vec![
                Problem::new("the change is rolled back, and this control plane is healthy again")
                    .details(images.iter().map(|image| format!("it runs {image}")))
                    .next("mend the cause, then run the same command again"),
            ],
            _ => vec![
                Problem::new("the rollback did not finish")
                    .detail(format!("the old manifests are in {}", kubetide_core::paths::TMP_DIR))
                    .next("see what is wrong: kubetide doctor; then run the same command again"),
            ],
        };
        failure.problems.extend(fate);
        failure
    }
}

impl Operation for Upgrading<'_> {
    type Facts = UpgradeFacts;
    const RETREATS: bool = true;
    const ALWAYS_ASKS: bool = true;

    async fn observe(&self, executor: &Executor<'_>) -> Result<UpgradeFacts, Failure> {
        let (done, lease) = (executor.done(), executor.lease());
        observe::upgrade::observe(&self.upgrade, self.kubeconfig, &done, lease).await
    }

    fn plan(&self, facts: &UpgradeFacts) -> Result<Plan, Refusal> {
        upgrade::plan(&self.upgrade, facts)
    }

    fn retreat(&self, facts: &UpgradeFacts) -> Plan {
        let plan = upgrade::retreat(&self.upgrade, facts);
        self.retreat.replace(facts.attempt.as_ref().map(|attempt| {
            let old = attempt.swaps.values().filter_map(|swap| manifests::image_of(&swap.before));
            if plan.unchecked.is_empty() { Ok(old.collect()) } else { Err(plan.unchecked.clone()) }
        }));
        plan
    }

    fn timeouts(&self) -> Timeouts {
        self.upgrade.config.timeouts.clone()
    }

    fn keeps_journal(&self) -> bool {
        false
    }
}
