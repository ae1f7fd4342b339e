//! kubetide brings machines into a Kubernetes cluster and takes them out again, safely.

mod agent;
mod binary_name;
mod cli;
mod engine;
mod execute;
mod fleet;
mod observe;
mod output;
mod serve;
mod supply;
mod verify;
mod wait;

use std::process::ExitCode;

pub fn main() -> ExitCode {
    kubetide_drivers::crypto::install();
    cli::main()
}

/// The whole command line, from which the manual is made.
pub fn command() -> clap::Command {
    cli::command(true)
}
