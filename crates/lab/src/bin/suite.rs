//! The part of `cargo xtask test` that runs the scenarios.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use kubetide_lab::suite::Suite;

fn main() -> Result<ExitCode> {
    Ok(if Suite::parse().run()? { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
