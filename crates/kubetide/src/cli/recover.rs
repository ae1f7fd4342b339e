//! `kubetide recover`.

use std::path::Path;

use kubetide_core::base::words::list;
use kubetide_core::engine::Failure;
use kubetide_core::planner::recovery::recover::{self};
use kubetide_core::state::RECOVERY;
use kubetide_core::state::recovery::Recovery;
use serde_json::{Value, json};

use super::input::{self, RunArgs};
use crate::engine::Operation;
use crate::execute::Executor;
use crate::observe;
use crate::output::{Progress, report};

/// Also `restore`'s.
#[derive(clap::Args)]
pub struct Args {
    /// The other etcd members that are off and will stay so, by name, address or ID
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    powered_off: Vec<String>,
    /// Do not ask for confirmation; safety checks still apply
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub run: RunArgs,
}

impl Args {
    pub fn powered_off(&self) -> Vec<String> {
        input::without_blanks(&self.powered_off)
    }
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    let mode = args.run.mode(args.yes);
    let _lock = input::claim_host(Recovery::RECOVER, mode, &[])?;
    let observe = async |executor: &Executor<'_>| {
        let mut facts = observe::recovery::recover::observe().await.map_err(Failure::refused)?;
        facts.local.note_done(&executor.done());
        Ok(facts)
    };
    let operation =
        Operation { rollback: Some(&recover::rollback), ..Operation::new(mode, progress) };
    let outcome = operation.run(observe, |facts| recover::plan(&args.powered_off(), facts)).await;
    let outcome = outcome.map_err(with_rollback_result)?;
    let (text, fields) = conclusion(outcome.facts.local.progress.as_ref());
    let text = report::account(&outcome) + &text;
    report::print(&outcome, args.run.output, progress, &text, fields)
}

/// Only a rollback deletes the record of a run that has not succeeded.
pub fn with_rollback_result(mut failure: Failure) -> Failure {
    let is_undone = failure.changed && !Path::new(RECOVERY).exists();
    if let Some(problem) = failure.problems.first_mut().filter(|_| is_undone) {
        problem.details.push("it is rolled back: this host has its old data and files".into());
    }
    failure
}

/// What is left for the operator to do. A dry run may have no recorded progress.
pub fn conclusion(progress: Option<&Recovery>) -> (String, Value) {
    let Some(Recovery { node, lost, rebuilt, .. }) = progress else {
        return (String::new(), json!({}));
    };
    let lost = Vec::from_iter(lost.iter().map(|lost| lost.member.display_name()));
    let mut text = format!("\nThe cluster is back, with {node} as its only control plane.\n\n");
    if !lost.is_empty() {
        text += &report::wrap(
            "",
            &format!(
                "The old data is still on {}. If such a host comes back, its agent stops it from \
                 serving; without an agent it could form a second cluster. Run on it:",
                list(&lost)
            ),
        );
        text += "  kubetide reset --abandon-etcd\n\n";
    }
    text += "To add a control plane, run this here, and the command that it prints there:\n";
    text += "  kubetide token create --print-join-command --control-plane";
    let cluster = rebuilt.map(|identity| identity.cluster);
    (text, json!({"node": node, "etcdCluster": cluster, "lostMembers": lost}))
}
