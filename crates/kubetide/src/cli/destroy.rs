//! `kubetide destroy`.

use std::path::PathBuf;

use kubetide_core::Refusal;
use kubetide_core::config::ClusterFile;
use kubetide_core::engine::Failure;
use kubetide_core::plan::Plan;
use kubetide_core::planner::apply::ApplyFacts;
use kubetide_core::planner::destroy;
use serde_json::json;

use super::workstation::{FleetArgs, Workstation, cluster_file};
use crate::engine::{self, Operation};
use crate::execute::Executor;
use crate::fleet::Fleet;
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
    let operation = Destroying { file, workstation: Workstation::new("destroy", &args.fleet)? };
    let mut outcome = engine::run(&operation, operation.workstation.mode, progress).await?;
    operation.workstation.fleet.add_leftovers(&mut outcome.plan);
    let conclusion = if outcome.log.changed {
        "The cluster is gone, and its hosts are reset and checked."
    } else {
        "No host of the file is in a cluster. Nothing was changed."
    };
    let text = report::account(&outcome) + conclusion;
    report::print(&outcome, args.fleet.run.output, progress, &text, json!({}))
}

struct Destroying {
    file: ClusterFile,
    workstation: Workstation,
}

impl Operation for Destroying {
    type Facts = ApplyFacts;

    async fn observe(&self, executor: &Executor<'_>) -> Result<ApplyFacts, Failure> {
        self.workstation.inspect(&self.file, None, executor.progress).await
    }

    fn plan(&self, facts: &ApplyFacts) -> Result<Plan, Refusal> {
        destroy::plan(&self.file, facts)
    }

    fn fleet(&self) -> Option<&Fleet> {
        Some(&self.workstation.fleet)
    }
}
