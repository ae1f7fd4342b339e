//! What the commands for a workstation share: the cluster file, and the connections to its hosts.

use std::collections::BTreeSet;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use kubetide_core::config::ClusterFile;
use kubetide_core::config::hosts;
use kubetide_core::engine::Failure;
use kubetide_core::fleet::Script;
use kubetide_core::kube::NodeName;
use kubetide_core::step::Overrides;
use kubetide_core::{Code, Problem, Secret, problem};
use kubetide_drivers::files;
use kubetide_drivers::machine;
use kubetide_drivers::ssh::{Access, Binary};

use super::input::parse_duration;
use super::input::{self, RunArgs};
use crate::engine::Mode;
use crate::engine::Operation;
use crate::fleet::Fleet;
use crate::fleet::observe::FleetObserver;
use crate::observe::agent::OWN_BINARY;
use crate::output::{Activity, Progress};
use crate::supply::Supply;

#[derive(clap::Args)]
pub struct FleetArgs {
    /// Do not ask for confirmation; safety checks still apply
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    pub ssh: SshArgs,
    #[command(flatten)]
    pub run: RunArgs,
}

impl FleetArgs {
    pub fn mode(&self) -> Mode {
        self.run.mode(self.yes)
    }
}

/// For a command that works on this host, or from a workstation.
#[derive(clap::Args)]
pub struct OptionalFile {
    /// Work over SSH, on the hosts of this cluster file
    #[arg(short, long, value_name = "FILE")]
    pub file: Option<PathBuf>,
    #[command(flatten)]
    pub ssh: SshArgs,
}

#[derive(clap::Args)]
pub struct SshArgs {
    /// How many hosts to work on at a time
    #[arg(long, value_name = "NUMBER", default_value = "20", requires = "file")]
    parallel: NonZeroU16,
    /// A kubetide binary to use instead of this one on hosts of its architecture; can be repeated
    #[arg(long, value_name = "FILE", requires = "file")]
    binary: Vec<PathBuf>,
    /// Ask for the password that sudo wants on the hosts
    #[arg(long, requires = "file")]
    ask_sudo_password: bool,
}

#[derive(clap::Args)]
pub struct LimitArgs {
    /// Change only these hosts, by their names or their role
    #[arg(long, value_name = "HOSTS", value_delimiter = ',', requires = "file")]
    pub limit: Vec<String>,
}

#[derive(clap::Args)]
pub struct DrainArgs {
    /// How long each drain may take
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    timeout: Duration,
    /// Evict pods that no controller manages
    #[arg(long)]
    delete_unmanaged_pods: bool,
    /// Delete pods even if a PodDisruptionBudget forbids it
    #[arg(long)]
    ignore_disruption_budgets: bool,
}

impl DrainArgs {
    pub fn overrides(&self) -> Overrides {
        let Self { timeout, delete_unmanaged_pods, ignore_disruption_budgets } = *self;
        Overrides { timeout, delete_unmanaged_pods, ignore_disruption_budgets, powered_off: false }
    }
}

pub struct Workstation {
    pub fleet: Fleet,
    pub mode: Mode,
    holder: String,
    limit: Option<BTreeSet<NodeName>>,
}

pub fn cluster_file(path: &Path, progress: &Progress) -> Result<ClusterFile, Failure> {
    let dir = path.parent().unwrap_or(Path::new(""));
    input::resolved(ClusterFile::read(input::config_file(path)?, dir), progress)
}

/// `what` is the field or flag that names it.
pub fn read_script(what: &str, path: &Path) -> Result<Script, Failure> {
    let script = files::read_bounded(path)
        .map_err(Problem::from)
        .and_then(|it| Script::parse(&it).map_err(|problem| problem.of(path.display())));
    script.map_err(|problem| Failure::usage(problem.of(what)))
}

/// A download may work the next time. Anything else that is wrong with an entry is the file's fault.
pub fn unreadable(problem: Problem) -> Failure {
    if problem.code == Code::DownloadFailed { problem.into() } else { Failure::usage(problem) }
}

impl Workstation {
    pub fn new(command: &str, args: &SshArgs, mode: Mode, supply: Supply) -> Result<Self, Failure> {
        let paths = args.binary.iter().map(PathBuf::as_path).chain([Path::new(OWN_BINARY)]);
        let binaries = paths.map(Binary::read).collect::<Result<_, _>>().map_err(Failure::usage)?;
        let ask =
            || rpassword::prompt_password("Password for sudo on the hosts: ").map(Secret::new);
        let sudo_password = args.ask_sudo_password.then(ask).transpose().map_err(|error| {
            Failure::usage(problem!(Usage, "--ask-sudo-password needs a terminal: {error}"))
        })?;
        let user =
            ["SUDO_USER", "USER", "LOGNAME"].iter().find_map(|name| std::env::var(name).ok());
        let user = user.map(|user| format!(" by {user}")).unwrap_or_default();
        let (host, process) = (machine::hostname(), std::process::id());
        Ok(Self {
            limit: None,
            fleet: Fleet::new(
                Access { binaries, sudo_password },
                supply,
                args.parallel.get().into(),
            ),
            mode,
            holder: format!(
                "{command}{user} on {host} (process {process}), since {:.0}",
                Timestamp::now()
            ),
        })
    }

    /// For a command that sends the hosts no programs.
    pub fn plain(command: &str, args: &SshArgs, mode: Mode) -> Result<Self, Failure> {
        Self::new(command, args, mode, Supply::of_parts(Vec::new()))
    }

    pub fn limited(
        self,
        file: &ClusterFile,
        LimitArgs { limit }: &LimitArgs,
    ) -> Result<Self, Failure> {
        let chosen = (!limit.is_empty()).then(|| hosts::select(&file.hosts, limit)).transpose();
        Ok(Self { limit: chosen.map_err(|problem| Failure::usage(problem.of("--limit")))?, ..self })
    }

    /// It shows its plan and asks, unless told not to.
    pub fn operation<'a, Facts>(&'a self, progress: &'a Progress) -> Operation<'a, Facts> {
        Operation {
            fleet: Some(&self.fleet),
            supply: Some(&self.fleet.supply),
            always_asks: true,
            ..Operation::new(self.mode, progress)
        }
    }

    pub async fn inspect<Facts>(
        &self,
        file: &ClusterFile,
        progress: &Progress,
        look: impl AsyncFnOnce(&FleetObserver<'_>) -> Result<Facts, Failure>,
    ) -> Result<Facts, Failure> {
        let holder = (self.mode != Mode::DryRun).then(|| self.holder.clone());
        let work = async |activity: &Activity<'_>| {
            look(&FleetObserver {
                fleet: &self.fleet,
                file,
                holder,
                activity,
                limit: self.limit.as_ref(),
            })
            .await
        };
        progress.step("check-hosts", "check", "check the hosts and the cluster".into(), work).await
    }
}
