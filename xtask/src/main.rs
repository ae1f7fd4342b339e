//! The project's chores: `cargo xtask --help`.

mod lint;
mod package;
mod process;
mod release;
mod test;
mod workspace;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::process::{require_root, run};
use crate::release::Architecture;
use crate::workspace::{Programs, cargo};

/// The project's chores
#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
enum Task {
    /// Check formatting, lints and dependencies
    Lint,
    /// Run the tests and the core of the lab's scenarios (needs root)
    Test(test::Args),
    /// Run a command of the lab (needs root)
    #[command(disable_help_flag = true)]
    Lab {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Measure the shipped program on lab hosts (needs root)
    Bench {
        /// Run only the benchmarks whose names contain one of these
        filters: Vec<OsString>,
    },
    /// Take one cluster through random operations, under faults (needs root)
    #[command(disable_help_flag = true)]
    Soak {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Make a cluster on lab hosts and take it down again, with commentary (needs root)
    Demo {
        /// Leave the cluster up
        #[arg(long)]
        keep: bool,
    },
    /// Make a tarball, a .deb and an .rpm of a static build
    Package(package::Args),
}

fn main() -> ExitCode {
    match perform(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn perform(task: Task) -> Result<()> {
    let programs = Programs::locate()?;
    match task {
        Task::Lint => lint::check(),
        Task::Test(args) => test::perform(&programs, &args),
        Task::Lab { args } => {
            run(&mut cargo("build --workspace --locked --quiet"))?;
            Err(programs.command("lab").args(args).exec()).context("cannot run the lab")
        }
        Task::Bench { filters } => {
            require_root("bench")?;
            let shipped = release::build(&programs, Architecture::native()?)?;
            run(&mut cargo("build --workspace --locked"))?;
            let error = programs.command("bench").env("KUBETIDE_BIN", shipped).args(filters).exec();
            Err(error).context("cannot run the benchmarks")
        }
        Task::Soak { args } => {
            run(&mut cargo("build --workspace --locked"))?;
            Err(programs.command("soak").args(args).exec()).context("cannot run the soak")
        }
        Task::Demo { keep } => {
            require_root("demo")?;
            run(&mut cargo("build --workspace --locked"))?;
            let error = programs.command("demo").args(keep.then_some("--keep")).exec();
            Err(error).context("cannot run the demo")
        }
        Task::Package(args) => package::make(&programs, args),
    }
}
