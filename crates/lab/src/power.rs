//! A host's power switch.

use std::fs::{self, File};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::disk::Disk;
use crate::process::Process;
use crate::{Host, cgroups, home, network, wait_for};

pub(crate) fn on(host: &Host) -> Result<()> {
    let (disk, name) = (&host.disk, host.name());
    ensure!(disk.folder.exists(), "{name} has been removed");
    ensure!(!host.is_running(), "{name} is already running");
    // A host that shut itself down still has its link and its cgroups.
    off(disk)?;
    network::plug(disk, host.spec.number)?;
    let log = File::create(disk.path("boot.log"))?;
    let mut launch = cgroups::prepare(disk, &home::lab_program()?)?;
    launch.args(["inside", "launch"]).arg(&disk.folder);
    launch.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    let mut launcher = launch.spawn().context("cannot start the host's launcher")?;
    let launcher = thread::spawn(move || launcher.wait());

    let booted = wait_for(&format!("{name} to boot"), Duration::from_secs(120), || {
        if launcher.is_finished() {
            return Ok(Some(false));
        }
        host.run(["systemctl", "is-active", "containerd"])?.ok().map(|_| Some(true))
    });
    let log = home::read(&disk.path("boot.log"))?;
    match booted {
        Ok(true) => Ok(()),
        Ok(false) => bail!("{name} stopped while booting:\n{log}"),
        Err(error) => bail!("{error:#}\n{log}"),
    }
}

/// Pulls the plug. The link goes first, so that peers get silence and no TCP reset.
pub(crate) fn off(disk: &Disk) -> Result<()> {
    let unplugged = network::unplug(disk);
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
