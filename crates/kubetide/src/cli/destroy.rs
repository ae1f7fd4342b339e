//! `kubetide destroy`.

use std::path::PathBuf;

use kubetide_core::engine::Failure;
use kubetide_core::planner::destroy;
use serde_json::json;

use super::workstation::{FleetArgs, Workstation, cluster_file};
use crate::engine::Operation;
use crate::execute::Executor;
use crate::output::{Progress, report};

#[derive(clap::Args)]
pub struct Args {
    /// The cluster file, as for apply
    #[arg(short, long, value_name = "FILE")]
    file: PathBuf,
    #[command(flatten)]
    fleet: FleetArgs,
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    let file = cluster_file(&args.file, progress)?;
    let workstation = Workstation::plain("destroy", &args.fleet.ssh, args.fleet.mode())?;
    let Workstation { fleet, mode, .. } = &workstation;
    let operation = Operation { fleet: Some(fleet), ..Operation::new(*mode, progress) };
    let observe = async |_: &Executor<'_>| {
        workstation.inspect(&file, progress, async |it| it.for_destroy().await).await
    };
    let mut outcome = operation.run(observe, |facts| destroy::plan(&file, facts)).await?;
    fleet.add_leftovers(&mut outcome.plan);
    let conclusion = if outcome.log.changed && !outcome.plan.kept.is_empty() {
        "The cluster is gone, and its hosts are reset and checked. What stays is listed above."
    } else if outcome.log.changed {
        "The cluster is gone, and its hosts are reset and checked."
    } else {
        "No host of the file is in a cluster. Nothing was changed."
    };
    let text = report::account(&outcome) + conclusion;
    report::print(&outcome, args.fleet.run.output, progress, &text, json!({}))
}
