//! Unpacks a release's images once, with the hosts' own containerd. Hosts then get hard links.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};

use super::PATH;
use super::init::{bind, mount_basics, overlay};
use crate::command::checked;
use crate::{home, wait_for};

pub(super) fn images(rootfs: &Path, release: &Path) -> Result<()> {
    super::require_process_one()?;
    let scratch = release.join("scratch");
    for directory in ["upper", "work"] {
        fs::create_dir_all(scratch.join(directory))?;
    }
    overlay(&[rootfs], &scratch)?;
    let root = scratch.join("root");
    mount_basics(&root)?;
    bind(&release.join("containerd"), &root.join("var/lib/containerd"))?;
    bind(&release.join("images"), &root.join("mnt"))?;
    rustix::process::chroot(&root)?;
    std::env::set_current_dir("/")?;

    let program = |name: &str| {
        let mut command = Command::new(name);
        command.env_clear().env("PATH", PATH);
        command
    };
    let mut containerd = program("containerd").stdout(Stdio::null()).spawn()?;
    wait_for("containerd", Duration::from_secs(120), || {
        checked(program("ctr").arg("version")).map(Some)
    })?;
    for image in home::entries(Path::new("/mnt")) {
        checked(program("ctr").args(["-n", "k8s.io", "images", "import"]).arg(image))?;
    }
    kill_process(Pid::from_child(&containerd), Signal::TERM)?;
    containerd.wait()?;
    Ok(())
}
