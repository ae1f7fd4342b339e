//! The command line: flags in, one operation run, its result out.

mod about;
mod address;
mod agent;
mod apply;
mod backup;
mod bundle;
mod certs;
mod complete;
mod config;
mod destroy;
mod doctor;
mod endpoint;
mod etcd;
mod host;
mod init;
mod init_phase;
mod init_result;
mod input;
mod join;
mod kubeadm_syntax;
mod kubeconfig;
mod local_endpoint;
mod maintain;
mod phases;
mod prepare;
mod reboot;
mod recover;
mod remove;
mod reset;
mod restart;
mod restore;
mod rotate;
mod status;
mod survey;
mod token;
mod upgrade;
mod verify;
mod workstation;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use self::workstation::OptionalFile;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use kubetide_core::engine::{Exit, Failure};
use kubetide_core::etcd::split_brain::Relation;
use kubetide_core::kube::paths;
use kubetide_core::planner::setup::phase::Phase;
use kubetide_core::state::unfinished;
use kubetide_core::{Problem, problem};
use kubetide_drivers::host_lock;
use tokio::runtime::Builder;

pub use self::input::{host_defaults, read_patches};
use crate::output::{self, Progress, Style};
use crate::{binary_name, observe};

/// Brings machines into a Kubernetes cluster and takes them out again, safely.
#[derive(Parser)]
#[command(name = "kubetide", version, args_override_self = true, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How to show progress, which goes to stderr
    #[arg(long, global = true, value_name = "STYLE", default_value = "auto")]
    progress: Style,
    /// Work on the host whose root is this directory, by a chroot into it
    #[arg(long, global = true, value_name = "DIR")]
    rootfs: Option<PathBuf>,
    /// Above 0, show the end of every step and the reason of every wait
    #[arg(short, long = "v", global = true, value_name = "LEVEL", default_value = "0")]
    verbosity: u32,
    /// For kubeadm's scripts; the same as -v=1
    #[arg(long, global = true, value_name = "SPEC")]
    vmodule: Option<String>,
}

const EXIT_CODES: &str = "Exit codes: 0 done and checked; 1 failed, run it again; 2 bad usage or input; 3 refused, nothing changed; 4 doctor found a problem.";

#[derive(Subcommand)]
enum Command {
    /// Install and set up what this host needs to be a node: containerd, the kubelet, kernel settings
    Prepare(prepare::Args),
    /// Make this host the first control plane of a new cluster
    Init(Box<init::Args>),
    /// Join this host to a cluster
    Join(Box<join::Args>),
    /// Remove this host from its cluster, and leave everything else on it alone
    Reset(reset::Args),
    /// Remove a live or dead node from the cluster, from any machine with admin credentials
    Remove(remove::Args),
    /// Make a whole cluster match a file, over SSH: create, grow, replace or reconfigure it
    Apply(apply::Args),
    /// Reset every host in a cluster file, and delete the cluster's data
    Destroy(destroy::Args),
    /// Gather the programs and images for hosts without internet
    #[command(subcommand)]
    Bundle(bundle::Command),
    /// Show the nodes, and how many more failures the cluster survives
    Status(status::Args),
    /// Say what is wrong with the cluster and this host, and how to fix it
    Doctor(doctor::Args),
    /// Check that pods, Services, DNS, logs and exec work on every node
    Verify(verify::Args),
    /// Upgrade this node, or the cluster, to a newer Kubernetes
    #[command(subcommand)]
    Upgrade(upgrade::Command),
    /// Save etcd, the keys and the configuration in one archive
    Backup(backup::Args),
    /// Restore a cluster from a backup, with this host as its only control plane
    Restore(restore::Args),
    /// Recover a cluster that has lost etcd quorum, with this host as its only control plane
    Recover(recover::Args),
    /// Do what is due on this host: renew certificates, take the backup, defragment etcd
    Maintain(maintain::Args),
    /// Restart a component of this node, or of each in turn, without costing etcd its quorum
    Restart(restart::Args),
    /// Drain, patch and reboot the hosts of a cluster file, a few at a time
    Reboot(reboot::Args),
    /// Replace the CAs, the service accounts' key or the encryption key, on every host of a cluster file
    Rotate(rotate::Args),
    /// Follow a change of this host's own address
    #[command(subcommand)]
    Address(address::Command),
    /// List etcd's members and alarms, and defragment it
    #[command(subcommand)]
    Etcd(etcd::Command),
    /// Manage bootstrap tokens
    Token(token::Args),
    /// Print, check or migrate a configuration; list or pull its images
    Config(config::Args),
    /// Check and renew certificates; generate certificate keys and signing requests
    #[command(subcommand, alias = "certificates")]
    Certs(certs::Command),
    /// Generate kubeconfigs
    #[command(subcommand)]
    Kubeconfig(kubeconfig::Command),
    /// Manage the service on each control plane that holds the floating address (VIP)
    #[command(subcommand)]
    Agent(agent::Command),
    /// Manage the address at which nodes and clients reach the API
    #[command(subcommand)]
    Endpoint(endpoint::Command),
    /// Print the version
    Version(about::VersionArgs),
    /// Print a script that completes these commands in a shell
    Completion(about::CompletionArgs),
    #[command(subcommand, hide = true)]
    Host(host::Command),
    #[command(skip)]
    InitPhase(Phase, Box<init_phase::Args>),
    #[command(skip)]
    JoinPhase(Phase, Box<join::Args>),
    #[command(skip)]
    ResetPhase(Phase, reset::Args),
    #[command(skip)]
    UpgradeApplyPhase(Phase, upgrade::ApplyArgs),
    #[command(skip)]
    UpgradeNodePhase(Phase, upgrade::NodeArgs),
}

/// The many phase subcommands are built only when needed, since the agent has a tight memory limit.
pub fn command(with_phases: bool) -> clap::Command {
    let command = Cli::command().name(binary_name::get()).bin_name(binary_name::get());
    if !with_phases {
        return command;
    }
    command
        .mut_subcommand("init", |it| it.subcommand(phases::tree::<init_phase::Args>(phases::INIT)))
        .mut_subcommand("join", |it| it.subcommand(phases::tree::<join::Args>(phases::JOIN)))
        .mut_subcommand("reset", |it| it.subcommand(phases::tree::<reset::Args>(phases::RESET)))
        .mut_subcommand("upgrade", |upgrade| {
            let apply = phases::tree::<upgrade::ApplyArgs>(phases::UPGRADE_APPLY);
            let node = phases::tree::<upgrade::NodeArgs>(phases::UPGRADE_NODE);
            (upgrade.mut_subcommand("apply", |it| it.subcommand(apply)))
                .mut_subcommand("node", |it| it.subcommand(node))
        })
}

fn parse(words: Vec<OsString>) -> Result<Cli, clap::Error> {
    let command = command(
        words.iter().any(|it| ["init", "join", "reset", "upgrade"].iter().any(|name| it == name)),
    );
    let words = kubeadm_syntax::arrange(&command, words);
    let matches = command.no_binary_name(true).try_get_matches_from(words)?;
    let phase = match matches.subcommand() {
        Some(("init", it)) => phases::chosen(phases::INIT, it, Command::InitPhase)?,
        Some(("join", it)) => phases::chosen(phases::JOIN, it, Command::JoinPhase)?,
        Some(("reset", it)) => phases::chosen(phases::RESET, it, Command::ResetPhase)?,
        Some(("upgrade", it)) => match it.subcommand() {
            Some(("apply", it)) => {
                phases::chosen(phases::UPGRADE_APPLY, it, Command::UpgradeApplyPhase)?
            }
            Some(("node", it)) => {
                phases::chosen(phases::UPGRADE_NODE, it, Command::UpgradeNodePhase)?
            }
            _ => None,
        },
        _ => None,
    };
    let cli = Cli::from_arg_matches(&matches)?;
    Ok(Cli { command: phase.unwrap_or(cli.command), ..cli })
}

fn enter(root: &Path) -> Result<(), Failure> {
    std::os::unix::fs::chroot(root).and_then(|()| std::env::set_current_dir("/")).map_err(|error| {
        Failure::usage(problem!(Usage, "--rootfs: cannot chroot into {}: {error}", root.display()))
    })
}

pub fn main() -> ExitCode {
    let mut words = Vec::from_iter(std::env::args_os().skip(1));
    if binary_name::is_kubeadm() {
        if let Some(answer) = complete::answer(&words) {
            return output::print_data(&answer).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
        }
        kubeadm_syntax::ask_for_help(&mut words);
    }
    let cli = match parse(words) {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() => {
            output::to_stderr(&input::without_secrets(&error.to_string()));
            return ExitCode::from(binary_name::exit_code(Exit::Usage));
        }
        Err(help) => help.exit(),
    };
    let progress = Progress::new(cli.progress, cli.verbosity > 0 || cli.vmodule.is_some());
    match cli.rootfs.as_deref().map_or(Ok(()), enter).and_then(|()| run(cli.command, &progress)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            progress.fail(&failure);
            ExitCode::from(binary_name::exit_code(failure.exit))
        }
    }
}

/// On the wrong side of a split brain, these would mix one cluster's etcd with the other's API, or
/// pass off the old cluster as the current one.
async fn check_split_brain(command: &Command) -> Result<(), Failure> {
    use upgrade::Command::{Apply, Node};
    let is_resuming = async || observe::recovery::unfinished().await.is_ok_and(|it| it.is_some());
    let refused: &[Relation] = match command {
        Command::Backup(backup::Args {
            command: None,
            cluster: OptionalFile { file: None, .. },
            ..
        }) => &[Relation::Successor],
        Command::Recover(_) if is_resuming().await => &[Relation::Successor],
        Command::Recover(_) | Command::Remove(_) | Command::Upgrade(Apply(_) | Node(_)) => {
            &[Relation::Successor, Relation::Unknown]
        }
        _ => return Ok(()),
    };
    refuse_split_brain(refused).await
}

async fn refuse_split_brain(refused: &[Relation]) -> Result<(), Failure> {
    let split = observe::split_brain::through(observe::server_of(paths::ADMIN_CONF.as_ref())).await;
    split
        .filter(|it| refused.contains(&it.other))
        .map_or(Ok(()), |it| Err(Failure::refused(it.problem())))
}

/// Warns of an unfinished operation on this host, and refuses a command that would build on it.
async fn check_unfinished(command: &Command, progress: &Progress) -> Result<(), Failure> {
    use unfinished::Command as Kind;
    let kind = match command {
        Command::Init(_) | Command::Join(_) => Kind::InitOrJoin,
        Command::Reset(_) | Command::ResetPhase(..) | Command::Remove(_) => Kind::Reset,
        Command::Recover(_) => Kind::Recover,
        Command::Restore(_) => Kind::Restore,
        Command::Upgrade(upgrade::Command::Apply(_) | upgrade::Command::Node(_))
        | Command::UpgradeApplyPhase(..)
        | Command::UpgradeNodePhase(..) => Kind::Upgrade,
        Command::Host(host::Command::Reconfigure { .. }) => Kind::Reconfigure,
        Command::Host(host::Command::InstallKubelet | host::Command::Prepare) => {
            Kind::InstallKubelet
        }
        // doctor has a finding for it, apply and maintain ask for themselves, and the rest are not about this one.
        Command::Doctor(_)
        | Command::Apply(_)
        | Command::Destroy(_)
        | Command::Bundle(_)
        | Command::Reboot(_)
        | Command::Rotate(_)
        | Command::Host(host::Command::Serve | host::Command::Metrics)
        | Command::Maintain(_)
        | Command::Agent(agent::Command::Run)
        | Command::Version(_)
        | Command::Completion(_) => return Ok(()),
        _ => Kind::Other,
    };
    for problem in kubetide_drivers::state::damaged() {
        // The others can do without what the host had before, and without an unfinished run's secrets.
        if matches!(command, Command::Init(_) | Command::Join(_) | Command::Reset(_)) {
            return Err(Failure::refused(problem));
        }
        progress.warn(&format!("{}; {}", problem.summary, problem.next.unwrap_or_default()));
    }
    // A record that cannot be read is for the command that needs it to report.
    let found = observe::unfinished::records().await.ok().and_then(|records| records.unfinished());
    let is_running = || host_lock::holder(host_lock::PATH.as_ref()).is_some();
    let Some(found) = found.filter(|_| !is_running()) else { return Ok(()) };
    if (kind, &found) == (Kind::InitOrJoin, &unfinished::Unfinished::Reset) {
        // Their planner refuses, once they have deleted the CNI config that a killed reset left.
        return Ok(());
    }
    if let Some(Problem { summary, next, .. }) = found.check(kind).map_err(Failure::refused)? {
        progress.warn(&format!("{summary}; to resume it: {}", next.unwrap_or_default()));
    }
    Ok(())
}

fn run(command: Command, progress: &Progress) -> Result<(), Failure> {
    let runtime = match command {
        Command::Agent(agent::Command::Run) => Builder::new_current_thread().enable_all().build(),
        // Steps share the main thread. The workers keep connections and the etcd lock alive meanwhile.
        _ => Builder::new_multi_thread().worker_threads(2).enable_all().build(),
    };
    let runtime = runtime.map_err(|error| problem!(Io, "cannot start: {error}"))?;
    let result = runtime.block_on(async {
        check_unfinished(&command, progress).await?;
        check_split_brain(&command).await?;
        match command {
            Command::Prepare(args) => prepare::run(args, progress).await,
            Command::Bundle(command) => bundle::run(command, progress).await,
            Command::Init(args) => init::run(*args, progress).await,
            Command::Join(args) => join::run(None, *args, progress).await,
            Command::Reset(args) => reset::run(None, args, progress).await,
            Command::InitPhase(phase, args) => init_phase::run(phase, *args, progress).await,
            Command::JoinPhase(phase, args) => join::run(Some(phase), *args, progress).await,
            Command::ResetPhase(phase, args) => reset::run(Some(phase), args, progress).await,
            Command::UpgradeApplyPhase(phase, args) => {
                upgrade::apply(Some(phase), args, progress).await
            }
            Command::UpgradeNodePhase(phase, args) => {
                upgrade::node(Some(phase), args, progress).await
            }
            Command::Config(args) => config::run(args, progress).await,
            Command::Certs(command) => certs::run(command, progress).await,
            Command::Kubeconfig(command) => kubeconfig::run(command, progress).await,
            Command::Version(args) => about::version(args).await,
            Command::Completion(args) => about::completion(&args),
            Command::Remove(args) => remove::run(args, progress).await,
            Command::Apply(args) => apply::run(args, progress).await,
            Command::Destroy(args) => destroy::run(args, progress).await,
            Command::Host(command) => host::run(command, progress).await,
            Command::Status(args) => status::run(args, progress).await,
            Command::Doctor(args) => doctor::run(args, progress).await,
            Command::Verify(args) => verify::run(args, progress).await,
            Command::Upgrade(args) => upgrade::run(args, progress).await,
            Command::Backup(args) => backup::run(args, progress).await,
            Command::Restore(args) => restore::run(args, progress).await,
            Command::Recover(args) => recover::run(args, progress).await,
            Command::Maintain(args) => maintain::run(args, progress).await,
            Command::Restart(args) => restart::run(args, progress).await,
            Command::Reboot(args) => reboot::run(args, progress).await,
            Command::Rotate(args) => rotate::run(args, progress).await,
            Command::Address(command) => address::run(command, progress).await,
            Command::Etcd(command) => etcd::run(command, progress).await,
            Command::Token(args) => token::run(args, progress).await,
            Command::Agent(command) => agent::run(command, progress).await,
            Command::Endpoint(command) => endpoint::run(command, progress).await,
        }
    });
    // A name look-up that hangs must not hold the exit up.
    runtime.shutdown_background();
    result
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_flags_are_consistent() {
        super::command(true).debug_assert();
    }
}
