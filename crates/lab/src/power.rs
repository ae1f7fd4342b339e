//! A host's power switch.

use std::fs::{self, File};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::disk::Disk;
use crate::process::Process;
use crate::{Host, cgroups, guest, home, network, wait_for};

pub(crate) fn on(host: &Host) -> Result<()> {
    let (disk, name) = (&host.disk, host.name());
    ensure!(disk.directory.exists(), "{name} has been removed");
    ensure!(!host.is_running(), "{name} is already running");
    // A host that shut itself down still has its link and its cgroups.
    off(disk)?;
    network::plug(disk, &host.spec)?;
    let log = File::create(disk.path("boot.log"))?;
    let mut launch = cgroups::prepare(disk, &home::lab_program()?)?;
    launch.args(["inside", "launch"]).arg(&disk.directory);
    launch.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    let mut launcher = launch.spawn().context("cannot start the host's launcher")?;
    let launcher = thread::spawn(move || launcher.wait());

    let booted = wait_for(&format!("{name} to boot"), boot_deadline(host), || {
        if launcher.is_finished() {
            return Ok(Some(false));
        }
        runtime_is_up(host).map(|()| Some(true))
    });
    let log = home::read(&disk.path("boot.log"))?;
    match booted {
        Ok(true) => Ok(()),
        Ok(false) => bail!("{name} stopped while booting:\n{log}"),
        Err(error) => bail!("{error:#}\n{log}"),
    }
}

/// Has a guest's own systemd shut it down, and its kernel start again.
pub(crate) fn reboot(host: &Host) -> Result<()> {
    ensure!(host.spec.is_guest(), "{} has no kernel of its own to restart", host.name());
    let boot_id = || host.read("/proc/sys/kernel/random/boot_id");
    let before = boot_id()?;
    // The connection may end before the command does.
    host.run(["systemctl", "reboot"])?;
    wait_for(&format!("{} to boot again", host.name()), boot_deadline(host), || {
        if boot_id()? == before {
            // The guest may go without closing it.
            return guest::disconnect(&host.disk).map(|()| None);
        }
        runtime_is_up(host).map(Some)
    })
}

fn boot_deadline(host: &Host) -> Duration {
    Duration::from_mins(if host.spec.is_guest() { 15 } else { 2 })
}

fn runtime_is_up(host: &Host) -> Result<()> {
    host.run(["systemctl", "is-active", host.runtime().unit()])?.ok().map(drop)
}

/// Pulls the plug. The link goes first, so that peers get silence and no TCP reset.
pub(crate) fn off(disk: &Disk) -> Result<()> {
    let unplugged = network::unplug(disk).and(guest::disconnect(disk));
    if let Some(init) = Process::recorded(&disk.path("init")) {
        // The kernel ends the rest of the host's PID namespace with it.
        init.kill()?;
        // Its launcher collects it and exits. Killed as well, it would leave that to our init.
        let gone = || Ok(Process::recorded(&disk.path("init")).is_none().then_some(()));
        wait_for("process 1 to end", Duration::from_secs(5), gone).ok();
    }
    cgroups::destroy(disk)?;
    if disk.path("init").exists() {
        fs::remove_file(disk.path("init"))?;
    }
    unplugged
}
