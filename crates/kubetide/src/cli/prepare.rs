//! `kubetide prepare`.

use std::path::PathBuf;

use kubetide_core::bundle::Purpose;
use kubetide_core::config::InitFlags;
use kubetide_core::engine::{Failure, Outcome};
use kubetide_core::facts::KubeletSettings;
use kubetide_core::fleet::Preparation;
use kubetide_core::health::checks;
use kubetide_core::kube::programs::Program;
use kubetide_core::kube::{KubernetesVersion, Url, releases};
use kubetide_core::planner::prepare::{self, PrepareFacts};
use kubetide_core::state::prepared::INCOMING;
use kubetide_core::step::{PrepareStep, Step};
use kubetide_drivers::download::Cache;
use serde_json::json;

use super::input::{self, RunArgs};
use crate::engine::{Mode, Operation};
use crate::execute::Executor;
use crate::observe;
use crate::output::{Progress, report};
use crate::supply::{self, Supply};

#[derive(clap::Args)]
pub struct Args {
    /// The version of the kubelet [default: the bundle's, the installed one, or the newest known]
    #[arg(long, value_name = "VERSION")]
    kubernetes_version: Option<KubernetesVersion>,
    /// Take programs and images from this bundle, and use no network
    #[arg(long, value_name = "FILE", conflicts_with = "mirror")]
    bundle: Option<PathBuf>,
    /// Download from URL/github.com/... and URL/dl.k8s.io/... instead of those sites
    #[arg(long, value_name = "URL")]
    mirror: Option<Url>,
    /// The cluster's file for init, for its version, imageRepository, subnets and swap
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    run: RunArgs,
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    let bundle = args
        .bundle
        .as_deref()
        .map(kubetide_drivers::bundle::open)
        .transpose()
        .map_err(Failure::usage)?;
    let (index, parts) = bundle.unzip();
    let mut host = input::host_defaults().await.0;
    let version =
        index.as_ref().map(|it| it.kubernetes_version.clone()).or(host.kubelet_version.take());
    host.kubelet_version = Some(version.unwrap_or_else(releases::newest));
    let flags = InitFlags {
        kubernetes_version: args.kubernetes_version.map(|it| it.to_string()),
        ..InitFlags::default()
    };
    let config =
        input::init_config(args.config.as_deref(), &flags, &host.for_any_host(), progress)?;
    let version = &config.cluster.kubernetes_version;
    index.as_ref().map_or(Ok(()), |it| it.check_version(version)).map_err(Failure::refused)?;

    let mode = args.run.mode(true);
    let _lock = input::claim_host("prepare", mode, &[])?;
    let node = observe::prepare::as_node().await?;
    let most = match node {
        None => Purpose::ControlPlane,
        Some((true, _)) => Purpose::Upgrade,
        Some((false, _)) => Purpose::AnyNode,
    };
    let order = Preparation {
        is_explicit: true,
        // A kubelet may not be newer than the control plane.
        upgrades: node.as_ref().is_some_and(|(_, stored)| stored.as_ref() == Some(version)),
        allows_swap: checks::allows_swap(&KubeletSettings {
            document: config.kubelet.document.clone(),
            args: Vec::new(),
        }),
        ..Preparation::new(&config.cluster, index.as_ref(), most)
    };
    let supply = parts.map_or_else(
        || Supply::of_downloads(Cache(INCOMING.into()), args.mirror),
        Supply::of_parts,
    );
    let outcome = converge(&order, &supply, mode, progress).await?;
    if mode != Mode::DryRun {
        supply::discard_incoming();
    }
    let text = report::account(&outcome) + &conclusion(&outcome, version);
    report::print(&outcome, args.run.output, progress, &text, json!({"kubernetesVersion": version}))
}

pub async fn converge(
    order: &Preparation,
    supply: &Supply,
    mode: Mode,
    progress: &Progress,
) -> Result<Outcome<PrepareFacts>, Failure> {
    let observe = async |executor: &Executor<'_>| {
        Ok(observe::prepare::observe(order, &executor.done()).await?)
    };
    let operation = Operation { supply: Some(supply), ..Operation::new(mode, progress) };
    operation.run(observe, |facts| prepare::plan(order, facts)).await
}

fn conclusion(outcome: &Outcome<PrepareFacts>, version: &KubernetesVersion) -> String {
    let is_kubelet = |step: &Step| matches!(step, Step::Prepare(PrepareStep::Install { build, .. }) if build.program == Program::Kubelet);
    match (outcome.log.changed, outcome.facts.is_member) {
        (false, _) => "This host is prepared already. Nothing was changed.".into(),
        (true, false) => format!(
            "This host is ready to be a node of Kubernetes {version}.\nNext: kubetide init, or the cluster's join command."
        ),
        (true, true) if outcome.log.done.iter().any(|task| is_kubelet(&task.step)) => {
            format!(
                "The kubelet {version} is installed. Once the node is drained: systemctl restart kubelet"
            )
        }
        (true, true) => "This node is prepared.".into(),
    }
}
