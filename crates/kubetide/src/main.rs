//! kubetide brings machines into a Kubernetes cluster and takes them out again, safely.

mod agent;
mod cli;
mod engine;
mod execute;
mod failure;
mod fleet;
mod name;
mod observe;
mod output;
mod serve;
mod verify;
mod wait;

use std::process::ExitCode;

fn main() -> ExitCode {
    kubetide_drivers::crypto::install();
    cli::main()
}
