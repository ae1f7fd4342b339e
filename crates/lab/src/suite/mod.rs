//! Runs the scenarios of a tier side by side, on each platform.

mod job;
mod tier;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use self::job::Job;
use crate::command::{checked, text};
use crate::{PLATFORM_VARIABLE, Platform, home};

/// How much of a failed scenario's log is printed.
const LAST_LINES: usize = 80;

/// Runs lab scenarios. `cargo xtask test --help` explains the flags
#[derive(clap::Parser)]
pub struct Suite {
    /// The test binary that has the scenarios
    #[arg(long)]
    scenarios: PathBuf,
    /// The directory for each scenario's log and outcome
    #[arg(long)]
    records: PathBuf,
    #[arg(long)]
    full: bool,
    #[arg(long, env = PLATFORM_VARIABLE)]
    platform: Option<Platform>,
    #[arg(long)]
    resume: bool,
    #[arg(long)]
    jobs: Option<NonZeroUsize>,
    filters: Vec<String>,
}

impl Suite {
    /// Returns whether every scenario passed.
    pub fn run(&self) -> Result<bool> {
        let all = list(&self.scenarios)?;
        let names = tier::select(&all, self.full, &self.filters)?;
        if names.is_empty() {
            return Ok(true);
        }
        let platforms = match self.platform {
            None if self.full => Vec::from_iter(Platform::all()),
            platform => vec![platform.unwrap_or_default()],
        };
        let versions = platforms.iter().copied().map(build_platform).collect::<Result<Vec<_>>>()?;
        let binary = home::binary_under_test()?.context("KUBETIDE_BIN is not set")?;
        let (records, build) = (&self.records, &format!("{:?}", binary.metadata()?.modified()?));
        let mut jobs = Vec::new();
        for (&platform, versions) in platforms.iter().zip(&versions) {
            jobs.extend(names.iter().map(|name| Job { name, platform, versions, build, records }));
        }
        if !self.resume {
            jobs.iter().try_for_each(Job::forget)?;
        }
        let (done, jobs): (Vec<_>, Vec<_>) = jobs.into_iter().partition(Job::has_passed);
        let (started, at_once) =
            (Instant::now(), self.jobs.map_or_else(thread::available_parallelism, Ok)?);
        println!(
            "\nrunning {} scenarios, {at_once} at a time; logs are in {}",
            jobs.len(),
            records.display()
        );

        let (heavy, light): (Vec<_>, Vec<_>) =
            jobs.iter().partition(|job| tier::is_heavy(job.name));
        let mut failed = self.side_by_side(&heavy, (at_once.get() / 2).max(1))?;
        failed.extend(self.side_by_side(&light, at_once.get())?);
        println!("\nthe scenarios took {} s", started.elapsed().as_secs());
        for job in &failed {
            println!(
                "failed: {} on {}; see {}",
                job.name,
                job.platform.name(),
                job.log().display()
            );
        }
        if !failed.is_empty() {
            println!("The same command with --resume runs only these again.");
        }
        let outdated = done.iter().filter(|job| job.passed_with().as_ref() != Some(build)).count();
        if outdated > 0 {
            println!("Of those skipped, {outdated} last passed with an earlier build of kubetide.");
        }
        let passed = jobs.len() - failed.len();
        println!("scenarios: {passed} passed, {} failed, {} skipped", failed.len(), done.len());
        Ok(failed.is_empty())
    }

    /// Starts the jobs in their order, and returns those that failed.
    fn side_by_side<'a>(&self, jobs: &[&'a Job<'a>], at_once: usize) -> Result<Vec<&'a Job<'a>>> {
        let next = AtomicUsize::new(0);
        let work = || {
            let mut failed = Vec::new();
            while let Some(&job) = jobs.get(next.fetch_add(1, Ordering::Relaxed)) {
                if !self.run_and_report(job)? {
                    failed.push(job);
                }
            }
            anyhow::Ok(failed)
        };
        thread::scope(|threads| {
            let workers = Vec::from_iter((0..at_once).map(|_| threads.spawn(work)));
            let outcomes =
                workers.into_iter().map(|it| it.join().ok().context("a thread panicked")?);
            Ok(outcomes.collect::<Result<Vec<_>>>()?.concat())
        })
    }

    fn run_and_report(&self, job: &Job) -> Result<bool> {
        let started = Instant::now();
        let passed = job.run(&self.scenarios)?;
        let (seconds, verdict) =
            (started.elapsed().as_secs(), if passed { "ok" } else { "FAILED" });
        let mut report =
            format!("{verdict:<6} {seconds:>4} s  {}  {}\n", job.platform.name(), job.name);
        if !passed {
            let log = text(&std::fs::read(job.log())?);
            let last = log.lines().skip(log.lines().count().saturating_sub(LAST_LINES));
            report.extend(last.map(|line| format!("    | {line}\n")));
        }
        print!("{report}");
        Ok(passed)
    }
}

/// The scenarios are the tests that a plain `cargo test` ignores.
fn list(scenarios: &Path) -> Result<Vec<String>> {
    let listing = checked(Command::new(scenarios).args(["--list", "--ignored", "--format=terse"]))?;
    Ok(listing.lines().filter_map(|line| line.strip_suffix(": test")).map(String::from).collect())
}

/// Builds a platform's hosts, and returns their versions and their place in the cache, which
/// changes with any component.
fn build_platform(platform: Platform) -> Result<String> {
    let mut lab = Command::new(home::lab_program()?);
    lab.arg("build").env(PLATFORM_VARIABLE, platform.name());
    let output = lab.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "cannot build the platform {}", platform.name());
    let versions = text(&output.stdout).trim().to_owned();
    println!("{}: {}", platform.name(), versions.lines().next().unwrap_or_default());
    Ok(versions)
}
