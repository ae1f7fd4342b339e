//! The command line: flags in, one operation run, its result out.

mod agent;
mod apply;
mod destroy;
mod doctor;
mod endpoint;
mod host;
mod init;
mod input;
mod join;
mod remove;
mod reset;
mod status;
mod token;
mod verify;
mod workstation;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use kubetide_core::Problem;
use tokio::runtime::Builder;

pub use self::input::host_defaults;
use crate::failure::{Exit, Failure};
use crate::output::{self, Progress, Style};

/// Brings machines into a Kubernetes cluster and takes them out again, safely.
#[derive(Parser)]
#[command(name = "kubetide", version, args_override_self = true, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How to show progress, which goes to stderr
    #[arg(long, global = true, value_name = "STYLE", default_value = "auto")]
    progress: Style,
}

const EXIT_CODES: &str = "Exit codes: 0 done and checked; 1 failed, run it again; 2 bad usage or input; 3 refused, nothing changed; 4 doctor found a problem.";

#[derive(Subcommand)]
enum Command {
    /// Make this host the first control plane of a new cluster
    Init(Box<init::Args>),
    /// Bring this host into a cluster
    Join(Box<join::Args>),
    /// Take this host out of its cluster, and leave everything else on it alone
    Reset(reset::Args),
    /// Take a live or dead node out of the cluster, from any machine with admin credentials
    Remove(remove::Args),
    /// Make a whole cluster match a file, over SSH: create, grow, replace or reconfigure it
    Apply(apply::Args),
    /// Reset every host of a cluster's file, and delete the cluster's data
    Destroy(destroy::Args),
    /// Show the nodes, and how many more failures the cluster survives
    Status(status::Args),
    /// Say what is wrong with the cluster and this host, and how to mend it
    Doctor(doctor::Args),
    /// Check that pods, Services, DNS, logs and exec work on every node
    Verify(verify::Args),
    /// Manage the tokens with which hosts join
    Token(token::Args),
    /// Manage the service on each control plane that holds the floating address
    #[command(subcommand)]
    Agent(agent::Command),
    /// Manage the address at which nodes and clients reach the API
    #[command(subcommand)]
    Endpoint(endpoint::Command),
    #[command(subcommand, hide = true)]
    Host(host::Command),
}

pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() => {
            output::to_stderr(&input::without_secrets(&error.to_string()));
            return ExitCode::from(Exit::Usage as u8);
        }
        Err(help) => help.exit(),
    };
    let progress = Progress::new(cli.progress);
    match run(cli.command, &progress) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            progress.fail(&failure);
            ExitCode::from(failure.exit as u8)
        }
    }
}

fn run(command: Command, progress: &Progress) -> Result<(), Failure> {
    let runtime = match command {
        Command::Agent(agent::Command::Run) => Builder::new_current_thread().enable_all().build(),
        // Steps share the main thread. The workers keep connections and the etcd lock alive meanwhile.
        _ => Builder::new_multi_thread().worker_threads(2).enable_all().build(),
    };
    let runtime = runtime.map_err(|error| Problem::new(format!("cannot start: {error}")))?;
    let result = runtime.block_on(async {
        match command {
            Command::Init(args) => init::run(*args, progress).await,
            Command::Join(args) => join::run(*args, progress).await,
            Command::Reset(args) => reset::run(args, progress).await,
            Command::Remove(args) => remove::run(args, progress).await,
            Command::Apply(args) => apply::run(args, progress).await,
            Command::Destroy(args) => destroy::run(args, progress).await,
            Command::Host(command) => host::run(command, progress).await,
            Command::Status(args) => status::run(args).await,
            Command::Doctor(args) => doctor::run(args, progress).await,
            Command::Verify(args) => verify::run(args, progress).await,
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
    use clap::CommandFactory;

    #[test]
    fn the_flags_are_consistent() {
        super::Cli::command().debug_assert();
    }
}
