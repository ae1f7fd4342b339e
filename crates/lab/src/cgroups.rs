//! A host's cgroups.
//!
//! On v1 they nest below the caller's, so whatever limits the caller limits its hosts. On v2 a
//! cgroup with processes cannot hand controllers down, so systemd delegates a scope to each host.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::disk::Disk;
use crate::process::Process;
use crate::{home, wait_for};

const ROOT: &str = "/sys/fs/cgroup";
/// A guest's share of the CPUs, as a multiple of a host's. It needs its one core whatever runs beside it.
const GUEST_WEIGHT: u32 = 16;

pub(crate) fn is_v2() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

/// A mounted hierarchy of the v1 layout.
pub(crate) struct Hierarchy {
    /// As in `/proc/self/cgroup`: empty for the v2 tree of the hybrid layout.
    pub controllers: String,
    /// Its directory in `/sys/fs/cgroup`.
    pub name: String,
    own: PathBuf,
}

pub(crate) fn hierarchies() -> Result<Vec<Hierarchy>> {
    let listing = home::read(Path::new("/proc/self/cgroup"))?;
    let all = listing.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let name = if controllers.is_empty() { "unified" } else { controllers };
        let name = name.trim_start_matches("name=");
        let mount = Path::new(ROOT).join(name);
        let own = mount.join(path.trim_start_matches('/'));
        mount.exists().then(|| Hierarchy {
            controllers: controllers.into(),
            name: name.into(),
            own,
        })
    });
    Ok(all.collect())
}

/// Makes room for a host, and gives the command that runs `program` as its launcher.
pub(crate) fn prepare(disk: &Disk, program: &Path) -> Result<Command> {
    let weight = if disk.spec()?.is_guest() { GUEST_WEIGHT } else { 1 };
    if is_v2() {
        ensure!(Path::new("/run/systemd/system").exists(), "on cgroup v2 the lab needs systemd");
        let mut scope = Command::new("systemd-run");
        scope.args(["--quiet", "--scope", "--collect", "--property=Delegate=yes"]);
        scope.args(["--property=TasksMax=infinity", &format!("--unit={}.scope", disk.id())]);
        scope.arg(format!("--property=CPUWeight={}", 100 * weight)).arg(program);
        return Ok(scope);
    }
    let hierarchies = hierarchies()?;
    let groups: Vec<_> = hierarchies.iter().map(|parent| parent.own.join(disk.id())).collect();
    // Recorded first, so that a crash cannot leave one that nobody knows of.
    record(disk, &groups)?;
    for (parent, group) in hierarchies.iter().zip(&groups) {
        fs::create_dir_all(group).with_context(|| format!("cannot create {}", group.display()))?;
        let has = |name| parent.controllers.split(',').any(|controller| controller == name);
        if has("cpu") {
            fs::write(group.join("cpu.shares"), (1024 * weight).to_string())?;
        }
        if has("cpuset") {
            for file in ["cpuset.cpus", "cpuset.mems"] {
                fs::write(group.join(file), home::read(&parent.own.join(file))?)?;
            }
        }
    }
    Ok(Command::new(program))
}

/// Puts the launcher, and so all that it starts, where [`destroy`] finds it.
pub(crate) fn join_as_launcher(disk: &Disk) -> Result<()> {
    if !is_v2() {
        return recorded(disk).iter().try_for_each(|group| join(group));
    }
    let listing = home::read(Path::new("/proc/self/cgroup"))?;
    let own = listing.lines().find_map(|line| line.strip_prefix("0::/"));
    let scope = Path::new(ROOT).join(own.context("this process has no v2 cgroup")?);
    ensure!(belongs_to(disk, &scope), "{} is not the host's scope", scope.display());
    record(disk, std::slice::from_ref(&scope))?;
    fs::create_dir(scope.join("launcher"))?;
    fs::create_dir(scope.join("host"))?;
    join(&scope.join("launcher"))?;
    for controller in home::read(&scope.join("cgroup.controllers"))?.split_whitespace() {
        fs::write(scope.join("cgroup.subtree_control"), format!("+{controller}"))
            .with_context(|| format!("cannot give the host the {controller} controller"))?;
    }
    Ok(())
}

/// On v2 the host's root cgroup must hold no process that its systemd cannot move.
pub(crate) fn join_as_init(disk: &Disk) -> Result<()> {
    if is_v2() {
        join(&recorded(disk).pop().context("the host has no scope")?.join("host"))?;
    }
    Ok(())
}

fn join(group: &Path) -> Result<()> {
    let joined = fs::write(group.join("cgroup.procs"), "0");
    joined.with_context(|| format!("cannot join {}", group.display()))
}

fn record(disk: &Disk, groups: &[PathBuf]) -> Result<()> {
    let lines: Vec<_> = groups.iter().map(|group| group.to_string_lossy()).collect();
    Ok(fs::write(disk.path("cgroups"), lines.join("\n"))?)
}

fn recorded(disk: &Disk) -> Vec<PathBuf> {
    let lines = fs::read_to_string(disk.path("cgroups")).unwrap_or_default();
    // A line that a crash cut short could name a cgroup full of other people's processes.
    lines.lines().map(PathBuf::from).filter(|group| belongs_to(disk, group)).collect()
}

fn belongs_to(disk: &Disk, group: &Path) -> bool {
    [disk.id(), format!("{}.scope", disk.id())].contains(&home::file_name(group))
}

/// Kills whatever is left in a host's cgroups, and removes them.
pub(crate) fn destroy(disk: &Disk) -> Result<()> {
    let groups = recorded(disk);
    wait_for(&format!("the processes of {} to end", disk.name()), Duration::from_secs(120), || {
        // Each hierarchy gets its turn: the freezer may hold the processes that block the others.
        let results: Vec<_> = groups.iter().map(|group| empty_and_remove(group)).collect();
        results.into_iter().collect::<Result<()>>().map(Some)
    })
}

fn empty_and_remove(group: &Path) -> Result<()> {
    if !group.exists() {
        return Ok(());
    }
    let freezer = group.join("freezer.state");
    if freezer.exists() {
        fs::write(freezer, "THAWED")?;
    }
    for pid in members(group) {
        if let Some(process) = Process::open_if(pid, || members(group).contains(&pid)) {
            process.kill()?;
        }
    }
    let children = home::entries(group).into_iter().filter(|path| path.is_dir());
    let results: Vec<_> = children.map(|child| empty_and_remove(&child)).collect();
    results.into_iter().collect::<Result<()>>()?;
    fs::remove_dir(group).with_context(|| format!("cannot remove {}", group.display()))
}

fn members(group: &Path) -> Vec<u32> {
    let listing = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    listing.lines().filter_map(|line| line.parse().ok()).collect()
}
