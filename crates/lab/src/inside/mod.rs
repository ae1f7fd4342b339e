//! Steps that change their process's namespaces or outlive their caller. The library runs each
//! as `lab inside STEP`.

mod init;
mod unpack;

use std::env;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::thread::{self, CapabilitySet, ThreadNameSpaceType};

use crate::command::{LINGER, exit_code, exits_within};
use crate::disk::{Disk, Machine};
use crate::process::Process;
use crate::{cgroups, guest, home, network, sweep};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";

#[derive(clap::Subcommand)]
pub enum Step {
    /// Makes a host's namespaces and stays as the parent of its process 1, or becomes a guest's qemu
    Launch { host: PathBuf },
    /// As process 1, makes the host's cgroup namespace
    Nest { host: PathBuf },
    /// As process 1, mounts the host's files and becomes systemd
    Init { host: PathBuf },
    /// Runs a command on a host
    Enter {
        host: PathBuf,
        seconds: u64,
        #[arg(last = true, required = true)]
        argv: Vec<OsString>,
    },
    /// Prints a host's journal
    Journal { host: PathBuf },
    /// Unpacks a release's images
    Unpack { rootfs: PathBuf, release: PathBuf },
    /// Cleans up once a lab's owner has ended
    Reap { lab: PathBuf },
}

impl Step {
    /// Gives the exit code.
    pub fn run(self) -> Result<i32> {
        match self {
            Self::Launch { host } => launch(&Disk { directory: host }),
            Self::Nest { host } => nest(&Disk { directory: host }),
            Self::Init { host } => init::become_systemd(&Disk { directory: host }),
            Self::Enter { host, seconds, argv } => {
                enter(&Disk { directory: host }, Duration::from_secs(seconds), &argv)
            }
            Self::Journal { host } => journal(&Disk { directory: host }),
            Self::Unpack { rootfs, release } => unpack::images(&rootfs, &release).map(|()| 0),
            Self::Reap { lab } => sweep::reap(&lab).map(|()| 0),
        }
    }
}

fn launch(disk: &Disk) -> Result<i32> {
    cgroups::join_as_launcher(disk)?;
    rustix::process::setsid()?;
    let spec = disk.spec()?;
    if let Machine::Guest(emulator) = &spec.machine {
        Process::record_self(&disk.path("init"))?;
        network::enter(&network::fabric(disk.lab()))?;
        return exec(&mut guest::qemu(disk, spec.number, emulator));
    }
    let mut next = network::within(&disk.id());
    next.args(["unshare", "--mount", "--uts", "--ipc", "--pid", "--kill-child"]);
    exec(next.arg(home::lab_program()?).args(["inside", "nest"]).arg(&disk.directory))
}

fn nest(disk: &Disk) -> Result<i32> {
    require_process_one()?;
    cgroups::join_as_init(disk)?;
    let mut next = Command::new("unshare");
    exec(
        next.arg("--cgroup")
            .arg(home::lab_program()?)
            .args(["inside", "init"])
            .arg(&disk.directory),
    )
}

fn enter(disk: &Disk, deadline: Duration, argv: &[OsString]) -> Result<i32> {
    let (program, args) = argv.split_first().context("no command")?;
    let init = disk.running().with_context(|| format!("{} is not running", disk.name()))?;
    let spec = disk.spec()?;
    let mut command = if spec.is_guest() {
        guest::ssh(disk, &spec, argv)?
    } else {
        enter_namespaces(&init).with_context(|| format!("cannot enter {}", disk.name()))?;
        let mut command = Command::new(program);
        command.args(args).env_clear().env("HOME", "/root").env("PATH", PATH);
        command.env("TERM", env::var_os("TERM").unwrap_or_else(|| "dumb".into()));
        command
    };
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            eprintln!("lab: cannot run {} on {}: {error}", program.display(), disk.name());
            return Ok(127);
        }
    };
    if exits_within(&mut child, deadline)? {
        return Ok(exit_code(child.wait()?));
    }
    eprintln!("lab: killed {} after {deadline:?}", program.display());
    child.kill()?;
    exits_within(&mut child, LINGER)?;
    Ok(124)
}

fn enter_namespaces(init: &Process) -> Result<()> {
    // Through the pidfd, so these are that very process's namespaces or the call fails.
    let namespaces = ThreadNameSpaceType::MOUNT
        | ThreadNameSpaceType::HOST_NAME_AND_NIS_DOMAIN_NAME
        | ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION
        | ThreadNameSpaceType::NETWORK
        | ThreadNameSpaceType::PROCESS_ID
        | ThreadNameSpaceType::CONTROL_GROUP;
    thread::move_into_thread_name_spaces(init.as_fd(), namespaces)?;
    drop_machine_wide_powers()
}

fn journal(disk: &Disk) -> Result<i32> {
    require_process_one()?;
    let rootfs = disk.spec()?.release.system.root;
    init::bind(&disk.path("var/log/journal"), &rootfs.join("mnt"))?;
    init::bind(Path::new("/proc"), &rootfs.join("proc"))?;
    let mut read = Command::new("chroot");
    read.arg(rootfs).args(["/usr/bin/journalctl", "--directory=/mnt", "--merge", "--no-pager"]);
    exec(read.arg("--output=short-precise"))
}

fn exec(command: &mut Command) -> Result<i32> {
    Err(command.exec()).with_context(|| format!("cannot run {command:?}"))
}

/// No namespace covers the clock or the kernel's modules.
fn drop_machine_wide_powers() -> Result<()> {
    for capability in [CapabilitySet::SYS_TIME, CapabilitySet::SYS_MODULE] {
        thread::remove_capability_from_bounding_set(capability)?;
    }
    Ok(())
}

/// Refuses a step that was started by hand, where its mounts would be this machine's.
fn require_process_one() -> Result<()> {
    ensure!(std::process::id() == 1, "only the lab itself may run this step");
    Ok(())
}
