//! The project's chores: `cargo xtask --help`.

use std::env;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::Parser;

/// The project's chores
#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
enum Task {
    /// Check formatting and lints
    Lint,
    /// Prepare the lab and run every test (needs root)
    Test {
        /// Run only the tests whose names contain one of these; harness flags may follow
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        filters: Vec<OsString>,
    },
    /// Run a command of the lab (needs root)
    #[command(disable_help_flag = true)]
    Lab {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Measure a release build on lab hosts (needs root)
    Bench {
        /// Run only the benchmarks whose names contain one of these
        filters: Vec<OsString>,
    },
    /// Make a cluster on lab hosts and take it down again, with commentary (needs root)
    Demo {
        /// Leave the cluster up
        #[arg(long)]
        keep: bool,
    },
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
    // Asked before any build, which may replace this program's file.
    let programs = Programs(env::current_exe()?.parent().context("xtask has no folder")?.into());
    match task {
        Task::Lint => {
            run(&mut cargo("fmt --all --check"))?;
            run(&mut cargo("clippy --workspace --all-targets --locked -- -D warnings"))?;
            run(&mut cargo("check --workspace --locked"))
        }
        Task::Test { filters } => {
            require_root("test")?;
            run(&mut cargo("build --workspace --all-targets --locked"))?;
            run(programs.command("lab").args(["build", "--test-tools"]))?;
            let mut test = cargo("test --workspace --locked --no-fail-fast --");
            run(programs.set_environment(&mut test).args(filters))
        }
        Task::Lab { args } => {
            run(&mut cargo("build --workspace --locked --quiet"))?;
            Err(programs.command("lab").args(args).exec()).context("cannot run the lab")
        }
        Task::Bench { filters } => {
            require_root("bench")?;
            run(&mut cargo("build --workspace --locked"))?;
            run(&mut cargo("build --package kubetide --release --locked"))?;
            let release = programs.0.with_file_name("release").join("kubetide");
            let error = programs.command("bench").env("KUBETIDE_BIN", release).args(filters).exec();
            Err(error).context("cannot run the benchmarks")
        }
        Task::Demo { keep } => {
            require_root("demo")?;
            run(&mut cargo("build --workspace --locked"))?;
            let error = programs.command("demo").args(keep.then_some("--keep")).exec();
            Err(error).context("cannot run the demo")
        }
    }
}

/// The folder of the workspace's built programs.
struct Programs(PathBuf);

impl Programs {
    fn command(&self, name: &str) -> Command {
        let mut command = Command::new(self.0.join(name));
        self.set_environment(&mut command);
        command
    }

    fn set_environment<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        // Root's PATH lacks the sbin folders after a plain `su`.
        let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
        path.push(":/usr/sbin:/sbin");
        command.env("KUBETIDE_BIN", self.0.join("kubetide")).env("PATH", path)
    }
}

fn cargo(args: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    let manifest_folder = env::var_os("CARGO_MANIFEST_DIR");
    let xtask = manifest_folder.unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into());
    cargo.args(args.split(' ')).current_dir(Path::new(&xtask).join(".."));
    // These describe xtask. Build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    cargo
}

fn run(command: &mut Command) -> Result<()> {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let shown = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    let status = command.status().with_context(|| format!("cannot run `{shown}`"))?;
    ensure!(status.success(), "`{shown}` failed ({status})");
    Ok(())
}

fn require_root(task: &str) -> Result<()> {
    ensure!(
        std::fs::metadata("/proc/self").context("the lab needs Linux")?.uid() == 0,
        "`{task}` needs root, to make namespaces and mounts. Run:\n  \
         sudo -E env \"PATH=$PATH\" cargo xtask {task}"
    );
    Ok(())
}
