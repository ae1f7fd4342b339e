//! `kubetide reboot`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use kubetide_core::Problem;
use kubetide_core::base::words::count;
use kubetide_core::engine::Failure;
use kubetide_core::planner::reboot::{self, Reboot, RebootFacts};
use kubetide_core::step::{HostOrder, RemoteStep, Step};
use serde_json::json;

use super::workstation::{DrainArgs, FleetArgs, LimitArgs, Workstation, cluster_file, read_script};
use crate::execute::Executor;
use crate::fleet::observe::FleetObserver;
use crate::fleet::protocol::Request;
use crate::output::{Progress, report};

#[derive(clap::Args)]
pub struct Args {
    /// The cluster file, as for apply
    #[arg(short, long, value_name = "FILE")]
    file: PathBuf,
    #[command(flatten)]
    limit: LimitArgs,
    /// Run this script on each host once it is drained, such as to install updates
    #[arg(long = "run", value_name = "SCRIPT")]
    script: Option<PathBuf>,
    /// Reboot only the hosts whose distribution says that they need it
    #[arg(long)]
    if_required: bool,
    /// How many workers to reboot at a time [default: a tenth, and at least 1]
    #[arg(long, value_name = "NUMBER")]
    batch_size: Option<NonZeroUsize>,
    #[command(flatten)]
    drain: DrainArgs,
    #[command(flatten)]
    fleet: FleetArgs,
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    let intent = Reboot {
        file: cluster_file(&args.file, progress)?,
        script: args.script.as_deref().map(|path| read_script("--run", path)).transpose()?,
        if_required: args.if_required,
        batch_size: args.batch_size,
        overrides: args.drain.overrides(),
    };
    let workstation = Workstation::plain("reboot", &args.fleet.ssh, args.fleet.mode())?
        .limited(&intent.file, &args.limit)?;
    let observe = async |executor: &Executor<'_>| {
        workstation
            .inspect(&intent.file, progress, async |it| {
                observe(it, &intent, executor.has_done(|_| true)).await
            })
            .await
    };
    let outcome =
        workstation.operation(progress).run(observe, |facts| reboot::plan(&intent, facts)).await?;
    let hosts = Vec::from_iter(outcome.log.done.iter().filter_map(|task| match &task.step {
        Step::Remote(RemoteStep::On(target, HostOrder::AwaitBoot { .. })) => Some(&target.name),
        _ => None,
    }));
    let text = match hosts.len() {
        0 => "No host is due for a reboot. Nothing was changed.".into(),
        number => format!("Done with {}, and each is back in service.", count(number, "host")),
    };
    report::print(
        &outcome,
        args.fleet.run.output,
        progress,
        &(report::account(&outcome) + &text),
        json!({"hosts": hosts}),
    )
}

async fn observe(
    observer: &FleetObserver<'_>,
    intent: &Reboot,
    has_run: bool,
) -> Result<RebootFacts, Failure> {
    let FleetObserver { fleet, activity, .. } = observer;
    let mut facts =
        RebootFacts { fleet: observer.for_members().await?, has_run, ..RebootFacts::default() };
    if intent.if_required && intent.script.is_none() {
        let due =
            Vec::from_iter(reboot::due(intent, &facts).iter().map(|it| it.host.target.clone()));
        for (target, needs) in fleet
            .each(due.iter(), async |target| {
                fleet.ask::<bool>(target, &Request::NeedsReboot, activity).await
            })
            .await
        {
            let needs = needs.map_err(|it| Failure::refused(Problem::from(it).of(target)))?;
            facts.current.extend((!needs).then(|| target.name.clone()));
        }
    }
    let drained = Vec::from_iter(
        reboot::due(intent, &facts).iter().map(|it| (it.name().clone(), intent.overrides.clone())),
    );
    if !drained.is_empty() {
        facts.fleet.blocked = fleet
            .ask_cluster(&Request::Blockers(drained), activity)
            .await
            .map_err(Failure::refused)?;
    }
    Ok(facts)
}
