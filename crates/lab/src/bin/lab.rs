//! The lab's command line.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use kubetide_lab::{Lab, Release, binary_under_test, inside, tools, with_lab};

/// Real Kubernetes hosts on one machine
#[derive(Parser)]
#[command(name = "lab")]
struct Cli {
    /// Keeps several labs apart
    #[arg(long, env = "KUBETIDE_LAB_NAME", default_value = "lab")]
    name: String,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Build the hosts' root file system and a Kubernetes release
    Build {
        #[command(flatten)]
        release: ReleaseFlag,
    },
    /// Create and boot hosts, which stay until `down`
    Up(NewHosts),
    /// Boot hosts, run a command as `outside` does, and take the lab down
    With {
        #[command(flatten)]
        hosts: NewHosts,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Run a command on a host
    Exec {
        host: String,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Copy a file to a host
    Put { host: String, file: PathBuf, path: String },
    /// Copy $KUBETIDE_BIN to every running host
    Install,
    /// Run a command on this machine's files but the lab's network
    Outside {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Pull a host's plug
    Kill { host: String },
    /// Power a host on again, with the same disk
    Boot { host: String },
    /// Reboot a guest from the inside
    Reboot { host: String },
    /// Drop all of a host's traffic
    Cut { host: String },
    /// Restore a host's traffic
    Heal { host: String },
    /// Add another release's images to a host, and its binaries under /opt/k8s
    Load { host: String, release: String },
    /// Remove a host
    Rm { host: String },
    /// Remove every host and the network
    Down,
    /// Install the tools that the workspace's tests call on this machine
    #[command(hide = true)]
    InstallTestTools,
    #[command(subcommand, hide = true)]
    Inside(inside::Step),
}

#[derive(clap::Args)]
struct ReleaseFlag {
    /// Another version of Kubernetes than the lab's own
    #[arg(long)]
    release: Option<String>,
}

impl ReleaseFlag {
    fn build(&self) -> Result<Release> {
        self.release.as_deref().map_or_else(Release::standard, Release::build)
    }
}

#[derive(clap::Args)]
struct NewHosts {
    #[command(flatten)]
    release: ReleaseFlag,
    /// Emulate them, each with a kernel of its own
    #[arg(long)]
    guest: bool,
    /// Such as cp1:11, for a host cp1 at 198.18.0.11
    #[arg(required = true, value_name = "NAME:NUMBER", value_parser = name_and_number)]
    hosts: Vec<(String, u8)>,
}

impl NewHosts {
    fn boot_in(&self, lab: &Lab) -> Result<()> {
        let hosts: Vec<_> = self.hosts.iter().map(|(name, number)| (&**name, *number)).collect();
        let start = if self.guest { Lab::guests_with } else { Lab::hosts_with };
        start(lab, &self.release.build()?, &hosts).map(drop)
    }
}

fn name_and_number(text: &str) -> Result<(String, u8)> {
    let parts = text.split_once(':').and_then(|(name, n)| Some((name.into(), n.parse().ok()?)));
    parts.context("write a host as NAME:NUMBER, such as cp1:11")
}

fn main() {
    let cli = Cli::parse();
    // As `env` and `timeout` do, so that it differs from the usual codes of a command.
    let failure = if matches!(cli.verb, Verb::Inside(_) | Verb::Exec { .. }) { 125 } else { 1 };
    std::process::exit(run(&cli.name, cli.verb).unwrap_or_else(|error| {
        eprintln!("lab: {error:#}");
        failure
    }));
}

fn run(name: &str, verb: Verb) -> Result<i32> {
    let lab = || Lab::open(name)?.with_context(|| format!("no lab {name} is up; try `up cp1:11`"));
    match verb {
        Verb::Build { release } => {
            let release = release.build()?;
            println!("{release}\n{}", release.directory().display());
        }
        Verb::Up(hosts) => {
            binary_under_test()?;
            Lab::sweep()?;
            let lab = Lab::open(name)?.map_or_else(|| Lab::new(name), Ok)?;
            hosts.boot_in(&lab)?;
            lab.keep()?;
        }
        Verb::With { hosts, command } => {
            return with_lab(name, |lab| {
                hosts.boot_in(lab)?;
                let status =
                    lab.outside_command(command).env("KUBETIDE_LAB_NAME", name).status()?;
                Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))
            });
        }
        Verb::Exec { host, command } => {
            // A person's shell is not cut off.
            let host = lab()?.find(&host)?.with_deadline(Duration::MAX);
            return Err(host.command(command).exec().into());
        }
        Verb::Put { host, file, path } => {
            let bytes =
                fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
            let mode = fs::metadata(&file)?.permissions().mode() & 0o7777;
            lab()?.find(&host)?.write(&path, bytes, mode)?;
        }
        Verb::Install => {
            let binary = fs::read(binary_under_test()?.context("KUBETIDE_BIN is not set")?)?;
            for host in lab()?.all_hosts()?.iter().filter(|host| host.is_running()) {
                host.write("/usr/bin/kubetide", &binary, 0o755)?;
            }
        }
        Verb::Outside { command } => return Err(lab()?.outside_command(command).exec().into()),
        Verb::Kill { host } => lab()?.find(&host)?.power_off()?,
        Verb::Boot { host } => lab()?.find(&host)?.boot()?,
        Verb::Reboot { host } => lab()?.find(&host)?.reboot()?,
        Verb::Cut { host } => lab()?.find(&host)?.cut()?,
        Verb::Heal { host } => lab()?.find(&host)?.heal()?,
        Verb::Load { host, release } => lab()?.find(&host)?.load(&release)?,
        Verb::Rm { host } => lab()?.find(&host)?.remove()?,
        Verb::Down => {
            Lab::open(name)?.map(Lab::down).transpose()?;
            Lab::sweep()?;
        }
        Verb::InstallTestTools => tools::install(tools::FOR_TESTS)?,
        Verb::Inside(step) => return step.run(),
    }
    Ok(0)
}
