//! `kubetide restart`.

use std::path::Path;

use kubetide_core::engine::Failure;
use kubetide_core::planner::restart::{self, InTurn, Restartable};
use kubetide_core::problem;
use kubetide_core::step::{HostOrder, RolloutStep, Step};
use serde_json::json;

use super::input::{self, RunArgs};
use super::workstation::{OptionalFile, SshArgs, Workstation, cluster_file};
use crate::engine::Operation;
use crate::execute::Executor;
use crate::observe::{this_host, this_node};
use crate::output::{Progress, report};

#[derive(clap::Args)]
pub struct Args {
    /// etcd, kube-apiserver, kube-controller-manager, kube-scheduler or kubelet
    #[arg(value_name = "COMPONENT")]
    which: Restartable,
    #[command(flatten)]
    cluster: OptionalFile,
    #[command(flatten)]
    run: RunArgs,
}

pub async fn run(Args { which, cluster, run }: Args, progress: &Progress) -> Result<(), Failure> {
    if let Some(path) = &cluster.file {
        let order = HostOrder::command(
            "restart",
            format!("restart {which}"),
            ["restart".into(), which.to_string()],
        );
        let command =
            InTurn { order, with_workers: which == Restartable::Kubelet, first_aid: None };
        return in_turn(
            &command,
            path,
            &cluster.ssh,
            &run,
            &format!("{which} is restarted everywhere, and healthy."),
            progress,
        )
        .await;
    }
    let mode = run.mode(true);
    let _lock = input::claim_host("restart", mode, &[])?;
    this_host::identity().await?.ok_or_else(|| {
        Failure::refused(
            problem!(WrongRole, "this host is not in a cluster")
                .next("run this on a node, or pass -f FILE"),
        )
    })?;
    let is_restart = |step: &Step| {
        matches!(
            step,
            Step::Rollout(RolloutStep::ReplacePod { .. } | RolloutStep::RestartKubelet { .. })
        )
    };
    let observe = async |executor: &Executor<'_>| {
        Ok((this_node::observe(None, executor.lease()).await?, executor.has_done(is_restart)))
    };
    let outcome = Operation::new(mode, progress)
        .run(observe, |(node, has_restarted)| restart::plan(which, node, *has_restarted))
        .await?;
    report::print(
        &outcome,
        run.output,
        progress,
        &format!("{which} is restarted, and healthy."),
        json!({"node": outcome.facts.0.name}),
    )
}

/// Like the command that it runs on each host, it asks nothing.
pub async fn in_turn(
    command: &InTurn,
    path: &Path,
    ssh: &SshArgs,
    run: &RunArgs,
    conclusion: &str,
    progress: &Progress,
) -> Result<(), Failure> {
    let (file, workstation) =
        (cluster_file(path, progress)?, Workstation::plain("a restart", ssh, run.mode(true))?);
    let observe = async |executor: &Executor<'_>| {
        Ok((
            workstation.inspect(&file, progress, async |it| it.for_members().await).await?,
            executor.has_done(|_| true),
        ))
    };
    let outcome = workstation
        .operation(progress)
        .run(observe, |(facts, has_run)| restart::in_turn(command, &file, facts, *has_run))
        .await?;
    report::print(&outcome, run.output, progress, conclusion, json!({}))
}
