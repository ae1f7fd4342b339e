//! `cargo xtask test`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::process::{output, require_root, run};
use crate::workspace::{Programs, cargo};

const BUILD: &str = "build --workspace --all-targets --locked";
const TEST: &str = "test --workspace --locked --no-fail-fast --";

#[derive(clap::Args)]
pub struct Args {
    /// Run every scenario on every platform, and not only the core on the default one
    #[arg(long)]
    full: bool,
    /// Run the scenarios on this platform alone: containerd-2 or containerd-1.7
    #[arg(long, env = "KUBETIDE_LAB_PLATFORM")]
    platform: Option<String>,
    /// Leave out the scenarios that passed when they last ran
    #[arg(long)]
    resume: bool,
    /// How many scenarios run side by side [default: one for each core]
    #[arg(long)]
    jobs: Option<NonZeroUsize>,
    /// Run only the tests, of either tier, whose names contain one of these, such as `reset::`
    filters: Vec<String>,
}

pub fn perform(programs: &Programs, args: &Args) -> Result<()> {
    require_root("test")?;
    let scenarios = build()?;
    let cargo_test = || {
        let mut command = cargo(TEST);
        programs.set_environment(&mut command).args(&args.filters);
        command
    };
    if !args.filters.is_empty() {
        let names = output(cargo_test().arg("--list"))?;
        let unknown = args.filters.iter().find(|filter| !names.contains(*filter));
        ensure!(unknown.is_none(), "no test's name contains {:?}", unknown.map_or("", |it| it));
    }
    run(programs.command("lab").arg("install-test-tools"))?;

    let (tested, built) = thread::scope(|threads| {
        // A filter may choose no scenario, and then no lab is needed.
        let lab = args.filters.is_empty().then(|| threads.spawn(|| build_lab(programs, args)));
        (run(&mut cargo_test()), lab.map(|lab| lab.join()).transpose())
    });
    tested?;
    built.ok().context("the lab's build panicked")?.transpose()?;
    run(&mut suite(programs, args, scenarios))
}

/// Builds everything, and returns the test binary that has the scenarios.
fn build() -> Result<PathBuf> {
    let messages = output(cargo(BUILD).arg("--message-format=json-render-diagnostics"))?;
    let messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let mut scenarios = messages.filter(|message| message["target"]["name"] == "scenarios");
    let binary = scenarios.find_map(|message| message["executable"].as_str().map(PathBuf::from));
    binary.context("cargo has built no test named scenarios")
}

fn build_lab(programs: &Programs, args: &Args) -> Result<()> {
    let mut lab = programs.command("lab");
    lab.envs(args.platform.iter().map(|platform| ("KUBETIDE_LAB_PLATFORM", platform)));
    output(lab.arg("build")).map(drop)
}

fn suite(programs: &Programs, args: &Args, scenarios: PathBuf) -> Command {
    let mut suite = programs.command("suite");
    suite.arg("--scenarios").arg(scenarios).arg("--records").arg(programs.beside("scenarios"));
    suite.args(args.full.then_some("--full")).args(args.resume.then_some("--resume"));
    suite.args(args.platform.iter().map(|platform| format!("--platform={platform}")));
    suite.args(args.jobs.map(|jobs| format!("--jobs={jobs}"))).args(&args.filters);
    suite
}
