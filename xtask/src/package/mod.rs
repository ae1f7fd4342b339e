//! `cargo xtask package`. The same program and commit give the same bytes.

mod contents;
mod deb;
mod rpm;
mod tarball;

use std::fs::{self, File};
use std::io::Read;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use anyhow::{Context, Result, ensure};

use self::contents::Contents;
use crate::process::{is_on_path, output};
use crate::release::{self, Architecture};
use crate::workspace::{self, Programs};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub struct Args {
    /// The architecture to build for [default: this machine's]
    #[arg(long, value_name = "ARCH")]
    target: Option<Architecture>,
    /// Package this build of the checkout, in place of a new one
    #[arg(long, value_name = "PATH", conflicts_with = "target")]
    binary: Option<PathBuf>,
    /// Where the packages go [default: target/package]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

/// What every format is made from.
struct Job {
    contents: Contents,
    architecture: Architecture,
    /// Every file's time, in seconds since 1970.
    time: u64,
    work: PathBuf,
    out: PathBuf,
}

impl Job {
    fn tool(&self, name: &str) -> Command {
        let mut tool = Command::new(name);
        tool.env("SOURCE_DATE_EPOCH", self.time.to_string()).current_dir(&self.work);
        tool
    }

    /// Fills in a file of `packaging`.
    fn template(&self, name: &str) -> Result<String> {
        let path = workspace::root().join("packaging").join(name);
        let text = fs::read_to_string(path).with_context(|| format!("cannot read {name}"))?;
        Ok(text.replace("@VERSION@", &package_version()))
    }
}

/// To dpkg and rpm, a tilde marks a pre-release.
fn package_version() -> String {
    VERSION.replace('-', "~")
}

pub fn make(programs: &Programs, args: Args) -> Result<()> {
    require_tools()?;
    let time = source_time()?;
    let binary = match args.binary {
        Some(binary) => binary,
        None => release::build(programs, args.target.map_or_else(Architecture::native, Ok)?)?,
    };
    let architecture = architecture_of(&binary)?;
    let out = path::absolute(args.out.unwrap_or_else(|| programs.beside("package")))?;
    let work = out.join(".work");
    delete(&work)?;
    fs::create_dir_all(&work).with_context(|| format!("cannot make {}", work.display()))?;
    let contents = Contents::gather(programs, &binary, &work)?;
    let job = &Job { contents, architecture, time, work, out };

    // Each spends its time compressing, on one core.
    let packages = thread::scope(|threads| {
        [tarball::make, deb::make, rpm::make]
            .map(|make| threads.spawn(move || make(job)))
            .map(|thread| thread.join().ok().context("packing panicked")?)
    });
    let packages = packages.into_iter().collect::<Result<Vec<_>>>()?;
    let sums = write_checksums(&job.out)?;
    delete(&job.work)?;
    for path in [&binary].into_iter().chain(&packages).chain([&sums]) {
        println!("{:>10}  {}", fs::metadata(path)?.len(), path.display());
    }
    Ok(())
}

fn delete(directory: &Path) -> Result<()> {
    output(Command::new("rm").args(["-rf", "--one-file-system"]).arg(directory)).map(drop)
}

fn require_tools() -> Result<()> {
    let tools = [("tar", "tar"), ("gzip", "gzip"), ("dpkg-deb", "dpkg"), ("rpmbuild", "rpm")];
    let (tools, packages): (Vec<_>, Vec<_>) =
        tools.into_iter().filter(|(tool, _)| !is_on_path(tool)).unzip();
    ensure!(
        tools.is_empty(),
        "cannot find {}. Run:\n  apt-get install {}",
        tools.join(", "),
        packages.join(" ")
    );
    Ok(())
}

fn source_time() -> Result<u64> {
    if let Ok(seconds) = env::var("SOURCE_DATE_EPOCH") {
        return seconds.parse().context("SOURCE_DATE_EPOCH is not a number of seconds");
    }
    let mut git = Command::new("git");
    git.args(["log", "-1", "--no-show-signature", "--format=%ct"]).current_dir(workspace::root());
    let seconds = output(&mut git).context("without git, set SOURCE_DATE_EPOCH")?;
    seconds.trim().parse().context("git did not give the last commit's time")
}

fn architecture_of(binary: &Path) -> Result<Architecture> {
    let (mut start, shown) = (Vec::new(), binary.display());
    (File::open(binary).and_then(|file| file.take(64).read_to_end(&mut start)))
        .with_context(|| format!("cannot read {shown}"))?;
    Architecture::of_program(&start)
        .with_context(|| format!("{shown} is not a Linux program for x86_64 or aarch64"))
}

/// It lists every package in the directory, so that two architectures can share one.
fn write_checksums(directory: &Path) -> Result<PathBuf> {
    let mut names = Vec::new();
    for entry in fs::read_dir(directory)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let is_package = [".tar.gz", ".deb", ".rpm"].iter().any(|end| name.ends_with(end));
        names.extend((is_package && name.starts_with("kubetide")).then_some(name));
    }
    names.sort();
    let path = directory.join("SHA256SUMS");
    fs::write(&path, output(Command::new("sha256sum").args(names).current_dir(directory))?)?;
    Ok(path)
}
