//! `kubetide upgrade plan` and `kubetide upgrade diff`, which change nothing.

use std::fmt::Write;

use futures::future::try_join_all;
use kubetide_core::config::{ManifestEdits, UpgradeCommand, UpgradeFlags};
use kubetide_core::engine::{Failure, refusal};
use kubetide_core::kube::{Component, KubernetesVersion};
use kubetide_core::planner::upgrade::overview::{self, KUBELET, Row};
use kubetide_core::planner::upgrade::{self, Goal};
use kubetide_drivers::api::{Api, ApiError};
use kubetide_drivers::machine;
use serde_json::json;
use similar::TextDiff;

use super::args::{CheckArgs, SourceArgs, TargetArgs};
use super::{inspect, print_config};
use crate::cli::input;
use crate::engine::Mode;
use crate::observe::nodes;
use crate::output::{self, Progress, report, structured};

#[derive(clap::Args)]
pub struct PlanArgs {
    /// The version to upgrade to [default: the installed kubelet's if that is newer, else the cluster's]
    version: Option<KubernetesVersion>,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    checks: CheckArgs,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    output: structured::Args,
}

#[derive(clap::Args)]
pub struct DiffArgs {
    /// The version to upgrade to [default: the cluster's]
    version: Option<KubernetesVersion>,
    /// Unchanged lines around each change [default: 3]
    #[arg(short, long, value_name = "LINES")]
    context_lines: Option<usize>,
    #[command(flatten)]
    source: SourceArgs,
}

pub async fn plan(args: PlanArgs, progress: &Progress) -> Result<(), Failure> {
    let flags = args.target.flags(args.version);
    let mut upgrade = args.source.resolve(UpgradeCommand::Plan, flags, &args.checks, progress)?;
    input::claim_host("upgrade", Mode::DryRun, &upgrade.config.ignore_preflight_errors)?;
    let mut facts = inspect(&upgrade, &args.source).await?;
    if let (None, Some(live)) = (&upgrade.config.version, facts.cluster.known()) {
        let installed = machine::kubelet_version().await.known().cloned();
        upgrade.config.version = installed.max(Some(live.config.kubernetes_version.clone()));
        facts = inspect(&upgrade, &args.source).await?;
    }
    if upgrade.config.print_config {
        print_config(&upgrade, &facts)?;
    }
    // Edits are for `apply` to refuse. Here they are only shown.
    let is_undecided = upgrade.edits.is_none();
    upgrade.edits.get_or_insert(ManifestEdits::Keep);
    let goal = Goal::of(&upgrade, &facts).map_err(Failure::refused)?;
    let plan = upgrade::plan(&upgrade, &facts).map_err(refusal)?;
    crate::engine::check_host(&plan, &upgrade.config.ignore_preflight_errors, progress).await?;
    plan.warnings.iter().for_each(|it| progress.warn(it));
    for (path, edits) in goal.changes()?.edits().filter(|_| is_undecided) {
        progress.warn(&format!(
            "{} has edits, so the upgrade needs --manifest-edits=keep or =drop: {edits}",
            path.display()
        ));
    }

    let api = Api::connect(&facts.node.access).await?;
    let read = async |it| Ok::<_, ApiError>((it, nodes::mirror_pods(&api, it).await?));
    let rows = overview::rows(&goal, &try_join_all(Component::ALL.map(read)).await?);
    let version = &goal.cluster.kubernetes_version;
    let is_due = rows.iter().any(|row| row.current_version != row.new_version);
    let description = format!("version in the v1.{} series", version.minor());
    let group = |group: &str, version: &str| json!({"group": group, "currentVersion": version, "preferredVersion": version, "manualUpgradeRequired": false});
    let document = json!({
        "kind": "UpgradePlan",
        "apiVersion": structured::API_VERSION,
        "availableUpgrades": is_due.then(|| [json!({"description": description, "components": rows})]),
        "configVersions": [
            group("kubeproxy.config.k8s.io", "v1alpha1"),
            group("kubelet.config.k8s.io", "v1beta1"),
        ],
    });
    let text = match is_due {
        true => tables(&rows, version),
        false => format!(
            "Every component is at {version}. To check another version: kubetide upgrade plan vX.Y.Z\n"
        ),
    };
    args.output.print(&[document], &crate::binary_name::in_commands(&text), progress)
}

fn tables(rows: &[Row], version: &KubernetesVersion) -> String {
    let table = |of_kubelets: bool| {
        let cells = |row: &Row| {
            let node = row.node_name.as_ref().map(ToString::to_string).unwrap_or_default();
            [row.name.into(), node, row.current_version.clone(), row.new_version.clone()]
        };
        let chosen = rows.iter().filter(|row| (row.name == KUBELET) == of_kubelets).map(cells);
        let heading = ["COMPONENT", "NODE", "CURRENT", "TARGET"].map(String::from);
        report::table(&Vec::from_iter([heading].into_iter().chain(chosen)), "   ")
    };
    format!(
        "{}\nUpgrade these yourself, after the control planes:\n{}\n\
         To begin:\n\n\tkubetide upgrade apply {version}\n",
        table(false),
        table(true)
    )
}

pub async fn diff(args: DiffArgs, progress: &Progress) -> Result<(), Failure> {
    let (version, context_lines) = (args.version, args.context_lines);
    let flags = UpgradeFlags { version, context_lines, ..UpgradeFlags::default() };
    let upgrade =
        args.source.resolve(UpgradeCommand::Diff, flags, &CheckArgs::default(), progress)?;
    input::claim_host("upgrade", Mode::DryRun, &[])?;
    let facts = inspect(&upgrade, &args.source).await?;
    let goal = Goal::of(&upgrade, &facts).map_err(Failure::refused)?;
    let changes = goal.changes().map_err(Failure::refused)?;
    changes.warnings.iter().for_each(|warning| progress.warn(warning));
    let mut text = String::new();
    for change in changes.manifests.iter().filter(|change| change.differs) {
        let lines =
            TextDiff::from_lines(change.before.contents.expose(), change.after.contents.expose());
        let mut diff = lines.unified_diff();
        let path = change.component.manifest_path().display().to_string();
        diff.context_radius(upgrade.config.context_lines).header(&path, "new manifest");
        let _ = write!(text, "{diff}");
    }
    output::print_data(&text)
}
