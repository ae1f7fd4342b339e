//! `kubetide certs renew`.

use std::cell::OnceCell;

use clap::error::ErrorKind;
use clap::{ArgMatches, FromArgMatches, Subcommand};
use jiff::Timestamp;
use kubetide_core::base::words::list;
use kubetide_core::engine::Failure;
use kubetide_core::planner::certs::renew::{self, RenewFacts, Renewable, Renewal, Status};
use kubetide_core::planner::restart::InTurn;
use kubetide_core::step::HostOrder;
use kubetide_core::step::KeyPolicy;
use kubetide_core::step::RenewalStep;
use kubetide_core::step::Step;
use kubetide_core::{Fact, Problem, problem};
use serde_json::{Value, json};

use super::{SourceArgs, read_inventory};
use crate::binary_name;
use crate::cli::input::{self, RunArgs};
use crate::cli::restart;
use crate::cli::workstation::OptionalFile;
use crate::engine::{Mode, Operation, Outcome};
use crate::execute::Executor;
use crate::observe::certs::running;
use crate::observe::{this_host, this_node};
use crate::output::{Progress, report};

const ALL: &str = "all";
const KUBELET: &str = "kubelet";

#[derive(clap::Args)]
#[command(mut_args(|arg| arg.global(true)))]
pub struct Args {
    #[command(subcommand)]
    chosen: Chosen,
    /// Also restart what uses them, one at a time, and check that the new ones are served
    #[arg(long)]
    restart: bool,
    /// For kubelet.conf on a worker: a bootstrap token, with which the cluster signs it
    #[arg(long, conflicts_with = "file")]
    token: Option<String>,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    cluster: OptionalFile,
    #[command(flatten)]
    run: RunArgs,
}

/// One certificate, or all. As in kubeadm, each name is a command.
struct Chosen(Option<Renewable>);

impl Subcommand for Chosen {
    fn augment_subcommands(command: clap::Command) -> clap::Command {
        let one = |it: Renewable| clap::Command::new(it.name).about(format!("The {}", it.purpose));
        command
            .subcommand(clap::Command::new(ALL).about("All of this host's certificates"))
            .subcommands(Renewable::all().map(one))
    }

    fn augment_subcommands_for_update(command: clap::Command) -> clap::Command {
        Self::augment_subcommands(command)
    }

    fn has_subcommand(name: &str) -> bool {
        name == ALL || Renewable::all().any(|which| which.name == name)
    }
}

impl FromArgMatches for Chosen {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let name =
            matches.subcommand_name().ok_or(clap::Error::new(ErrorKind::MissingSubcommand))?;
        Ok(Self(Renewable::all().find(|which| which.name == name)))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|chosen| *self = chosen)
    }
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    let (Chosen(chosen), mode) = (args.chosen, args.run.mode(true));
    let token = input::secret("--token", args.token.as_deref())?;
    if token.is_some() && chosen != Some(Renewable::KUBELET) {
        let problem = problem!(Usage, "--token is only for certs renew kubelet.conf");
        return Err(Failure::usage(problem));
    }
    if let Some(path) = &args.cluster.file {
        let SourceArgs { cert_dir: None, config: None, kubeconfig: None } = args.source else {
            return Err(Failure::usage(problem!(
                Usage,
                "--cert-dir, --config and --kubeconfig are for one host, not for --file"
            )));
        };
        let (name, is_restarted) = (chosen.map_or(ALL, |which| which.name), args.restart);
        let order = |text, flag: Option<&str>| {
            HostOrder::command(
                "renew",
                format!("renew {name}{text}"),
                ["certs", "renew", name].into_iter().chain(flag),
            )
        };
        let command = match is_restarted {
            true => InTurn {
                order: order(", and restart what uses them", Some("--restart")),
                with_workers: false,
                first_aid: Some(order("", None)),
            },
            false => InTurn { order: order("", None), with_workers: false, first_aid: None },
        };
        let rest = if is_restarted {
            ", and uses them"
        } else {
            ". To put them to use, run this with --restart"
        };
        let conclusion = format!("Every control plane has new certificates{rest}.");
        return restart::in_turn(
            &command,
            path,
            &args.cluster.ssh,
            &args.run,
            &conclusion,
            progress,
        )
        .await;
    }
    let source = args.source.read(progress).await?;
    let _lock = input::claim_host("certs renew", mode, &[])?;
    let cluster = source.cluster.as_ref().ok();
    // A script for kubeadm restarts no kubelet, and never passes --restart.
    let kubelets = (args.restart || !binary_name::is_kubeadm()).then_some(Renewable::KUBELET);
    let all = || renew::of_cluster(cluster).into_iter().chain(kubelets).collect();
    let renewal = &Renewal {
        wanted: chosen.map_or_else(all, |which| vec![which]),
        policy: cluster.map(KeyPolicy::of),
        token,
        restart: args.restart,
        accepts_expired_ca: binary_name::is_kubeadm(),
        since: None,
        timeouts: source.timeouts.clone(),
        before: read_inventory(&source.dir).map_err(Failure::refused)?,
    };
    if let Err(problem) = &source.cluster
        && renewal.token.is_none()
        && renewal.targets().next().is_some()
    {
        progress.warn(&format!(
            "the cluster's configuration cannot be read, so each certificate keeps its key type and lifetime: {}",
            problem.summary
        ));
    }
    let of_kubelet = renewal.before.certificate(Renewable::KUBELET);
    if of_kubelet.is_some_and(|it| it.not_after < Timestamp::now())
        && !renewal.wanted.contains(&Renewable::KUBELET)
    {
        progress
            .warn("the kubelet's credential has expired too: kubetide certs renew kubelet.conf");
    }

    let outcome = perform(renewal, mode, progress).await?;
    let outdated = if renewal.restart { Vec::new() } else { still_running(renewal).await };
    let mut text = source.preamble("renew");
    text.extend(renewal.wanted.iter().map(|which| line(renewal, *which) + "\n"));
    text += &ending(renewal, chosen, &outdated, &outcome);
    let entry = |which: &Renewable| entry(renewal, *which, &outcome);
    let fields = json!({
        "certificates": Value::from_iter(renewal.wanted.iter().map(entry)),
        "restartRequired": outdated,
    });
    report::print(&outcome, args.run.output, progress, &text, fields)
}

/// What still runs with the old certificates. If that is unknown, all of their users.
async fn still_running(renewal: &Renewal) -> Vec<&'static str> {
    let pods = async {
        Ok::<_, Problem>(this_node::pods(&this_host::usual_layout().await?.0.socket()).await?)
    };
    let (containers, is_down) = tokio::join!(pods, running::is_kubelet_down());
    let runs =
        |component: &_| containers.as_ref().ok().is_none_or(|all| all.contains_key(component));
    let pods = renewal.users().into_iter().filter(runs).map(|component| component.name());
    pods.chain((renewal.renews_kubelets() && is_down != Ok(true)).then_some(KUBELET)).collect()
}

/// kubeadm's lines, which scripts look for.
fn line(renewal: &Renewal, which: Renewable) -> String {
    let (purpose, ca) = (which.purpose, which.authority.base_name());
    match renewal.status(which) {
        Status::Renewed => format!("{purpose} renewed"),
        Status::External => format!("Detected external {ca}, {purpose} can't be renewed"),
        Status::Missing => format!("MISSING! {purpose}"),
    }
}

fn entry(renewal: &Renewal, which: Renewable, outcome: &Outcome<RenewFacts>) -> Value {
    let end = outcome.facts.inventory.certificate(which).map(|it| it.not_after);
    json!({"name": which.name, "status": renewal.status(which), "expirationDate": end})
}

fn ending(
    renewal: &Renewal,
    chosen: Option<Renewable>,
    outdated: &[&str],
    outcome: &Outcome<RenewFacts>,
) -> String {
    let mut text = "\nDone renewing certificates.".to_owned();
    if !outdated.is_empty() {
        text += &format!(
            " These started with the old ones, and must be restarted: {}.\nTo restart them: kubetide certs renew {}{} --restart",
            list(outdated),
            chosen.map_or(ALL, |which| which.name),
            if renewal.token.is_some() { " --token TOKEN" } else { "" },
        );
    } else if renewal.restart && outcome.log.changed {
        text += " The new ones are in use.";
    }
    if renewal.targets().any(|which| which.name == "admin.conf") {
        text += "\nA copy of admin.conf, such as ~/.kube/config, still has the old one.";
    }
    text + "\n" + &report::account(outcome)
}

pub async fn perform(
    renewal: &Renewal,
    mode: Mode,
    progress: &Progress,
) -> Result<Outcome<RenewFacts>, Failure> {
    // The containers that were running when the files were written.
    let outdated = OnceCell::new();
    let observe = async |executor: &Executor<'_>| {
        let inventory = read_inventory(&renewal.before.certificates_dir)?;
        let mut running = match renewal.restart {
            true => running::observe(&outdated, executor).await.map(Some),
            false => Ok(None),
        };
        if let (Ok(Some(users)), Some(written)) =
            (&mut running, renewal.since.and(renewal.written(&inventory)))
            && !executor.has_done(|step| matches!(step, Step::Renewal(RenewalStep::Sign { .. })))
            && mode != Mode::DryRun
        {
            let older = running::started_before(written, &users.node.socket).await?;
            users.outdated.retain(|container| older.contains(container));
        }
        Ok(RenewFacts {
            running: Fact::from_lookup(running.map_err(|problem| problem.summary)),
            inventory,
            now: Timestamp::now(),
        })
    };
    let operation =
        Operation { timeouts: renewal.timeouts.clone(), ..Operation::new(mode, progress) };
    operation.run(observe, |facts| renew::plan(renewal, facts)).await
}
