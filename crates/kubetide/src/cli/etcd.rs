//! `kubetide etcd`.

use std::path::PathBuf;

use kubetide_core::base::words::bytes;
use kubetide_core::engine::Failure;
use kubetide_core::etcd::Health;
use kubetide_core::etcd::{Alarm, Probed};
use kubetide_core::health::{ClusterView, EtcdView};
use kubetide_core::plan::Plan;
use kubetide_core::planner::etcd_storage::Storage;
use kubetide_core::step::Step;
use kubetide_core::{Problem, problem};
use kubetide_drivers::machine;
use serde_json::{Value, json};

use super::input::{AdminArgs, RunArgs};
use crate::engine::{Mode, Operation, Outcome};
use crate::execute::Executor;
use crate::observe::cluster_view::ClusterObserver;
use crate::output::report::Format;
use crate::output::{Progress, report};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the members, with their health and size
    Members {
        #[command(flatten)]
        admin: AdminArgs,
        /// The output format
        #[arg(short, long, value_name = "FORMAT", default_value = "text")]
        output: Format,
    },
    /// Defragment the members for which it pays, one at a time and the leader last
    Defrag {
        /// Also those for which it does not pay
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        admin: AdminArgs,
        #[command(flatten)]
        run: RunArgs,
    },
    /// List the alarms
    Alarms {
        /// Disarm them, unless their cause is still there
        #[arg(long)]
        disarm: bool,
        #[command(flatten)]
        admin: AdminArgs,
        #[command(flatten)]
        run: RunArgs,
    },
}

pub async fn run(command: Command, progress: &Progress) -> Result<(), Failure> {
    let (Command::Members { admin, .. }
    | Command::Defrag { admin, .. }
    | Command::Alarms { admin, .. }) = &command;
    let kubeconfig = admin.find().map_err(Failure::usage)?;
    match command {
        Command::Members { output, .. } => {
            let (text, members) =
                members(ClusterObserver::new(kubeconfig).view(None).await.stacked_etcd()?);
            output.print(&text, &json!({"members": members}))
        }
        Command::Defrag { all, run, .. } => {
            let outcome =
                converge(kubeconfig, |storage| storage.defragment(all), run.mode(true), progress)
                    .await?;
            let (text, members) = members(outcome.facts.0.stacked_etcd()?);
            let conclusion = if outcome.log.changed {
                ""
            } else {
                "\nIt would not pay, so nothing was changed; --all does it anyway."
            };
            report::print(
                &outcome,
                run.output,
                progress,
                &(text + conclusion),
                json!({"members": members}),
            )
        }
        Command::Alarms { disarm: false, run, .. } if run.dry_run => {
            Err(Failure::usage(problem!(Usage, "--dry-run needs --disarm")))
        }
        Command::Alarms { disarm: false, run, .. } => {
            let (text, alarms) =
                alarms(ClusterObserver::new(kubeconfig).view(None).await.stacked_etcd()?);
            run.output.print(&text, &json!({"alarms": alarms}))
        }
        Command::Alarms { run, .. } => {
            let outcome =
                converge(kubeconfig, |storage| storage.disarm(), run.mode(true), progress).await?;
            let (text, alarms) = alarms(outcome.facts.0.stacked_etcd()?);
            report::print(&outcome, run.output, progress, &text, json!({"alarms": alarms}))
        }
    }
}

pub async fn converge(
    kubeconfig: PathBuf,
    plan: impl Fn(&Storage) -> Result<Plan, Problem>,
    mode: Mode,
    progress: &Progress,
) -> Result<Outcome<(ClusterView, Vec<Step>)>, Failure> {
    let (observer, hostname) = (ClusterObserver::new(kubeconfig), &machine::hostname());
    let observe = async |executor: &Executor<'_>| {
        Ok((observer.view(executor.lease()).await, executor.done()))
    };
    Operation::new(mode, progress)
        .run(observe, |(view, done)| Ok(plan(&Storage { view, done, hostname })?))
        .await
}

fn members(etcd: &EtcdView) -> (String, Vec<Value>) {
    let mut rows = vec![
        ["NAME", "ID", "ADDRESS", "ROLE", "VERSION", "SIZE", "IN USE", "HEALTH"].map(String::from),
    ];
    let mut entries = Vec::new();
    let mut all = Vec::from_iter(&etcd.status.members);
    all.sort_by_key(|it| it.member.label());
    for Probed { member, health } in all {
        let stats = etcd.stats.get(&member.id);
        let role = match member.learner {
            true => "learner",
            false if etcd.status.leader == Some(member.id) => "leader",
            false => "voter",
        };
        let (version, size, used) = (
            stats.and_then(|it| it.version.as_ref()),
            stats.map(|it| it.database_bytes),
            stats.map(|it| it.used_bytes),
        );
        let [address, shown_version, shown_size, shown_used] = [
            member.address().map(|it| it.to_string()),
            version.map(ToString::to_string),
            size.map(bytes),
            used.map(bytes),
        ]
        .map(|it| it.unwrap_or("-".into()));
        rows.push([
            member.label(),
            member.id.to_string(),
            address,
            role.into(),
            shown_version,
            shown_size,
            shown_used,
            health.to_string(),
        ]);
        entries.push(json!({
            "name": member.name, "id": member.id, "peerUrls": member.peer_urls, "role": role, "version": version,
            "databaseBytes": size, "usedBytes": used, "healthy": *health == Health::Healthy,
        }));
    }
    (report::table(&rows, "  "), entries)
}

fn alarms(etcd: &EtcdView) -> (String, Vec<Value>) {
    let describe = |Alarm { member, kind }| {
        let name = etcd.status.member(member).map_or(member.to_string(), |it| it.member.label());
        (format!("{kind}, raised by {name}\n"), json!({"alarm": kind, "member": member}))
    };
    let (text, entries): (String, Vec<_>) =
        etcd.alarms().iter().filter_map(|line| Alarm::parse(line)).map(describe).unzip();
    let conclusion = if entries.is_empty() {
        "etcd has no alarm."
    } else {
        "etcd rejects writes. For the fix, run: kubetide doctor"
    };
    (text + conclusion, entries)
}
