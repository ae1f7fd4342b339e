//! What an emulated guest needs besides a host's files: a kernel, and qemu.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{cache, debian, rootfs};
use crate::command::checked;
use crate::{home, tools};

/// It has NVMe and ext4 built in, and so needs no initrd.
const KERNEL: &str = "linux-image-cloud-amd64";
/// Not installed, because it would have to match the qemu tools that this machine may have.
const QEMU: &str = "qemu-system-x86";
const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Emulator {
    base: PathBuf,
    directory: PathBuf,
}

impl Emulator {
    pub fn build() -> Result<Self> {
        ensure!(cfg!(target_arch = "x86_64"), "the lab has guests only on x86-64");
        tools::install(tools::FOR_GUESTS)?;
        let cache = home::directory("cache")?;
        let base = rootfs::entry(&cache)?.join("root");
        let recipe = format!("{base:?} {}", include_str!("emulator.rs"));
        let directory = cache::entry(&cache, "emulator", &recipe, |out| assemble(&base, out))?;
        Ok(Self { base, directory })
    }

    pub fn kernel(&self) -> PathBuf {
        self.directory.join("vmlinuz")
    }

    /// Lies over the root file system, and adds the kernel's modules.
    pub fn layer(&self) -> PathBuf {
        self.directory.join("layer")
    }

    /// qemu, on the libraries of the Debian that it was built for.
    pub fn qemu(&self) -> Command {
        let own = self.directory.join("qemu");
        let mut qemu = Command::new(self.base.join(LIBRARIES).join("ld-linux-x86-64.so.2"));
        let libraries = [&own, &self.base].map(|root| root.join(LIBRARIES).into_os_string());
        qemu.arg("--library-path").arg(libraries.join(":".as_ref()));
        qemu.arg(own.join("usr/bin/qemu-system-x86_64"));
        for firmware in ["usr/share/seabios", "usr/share/qemu"] {
            qemu.arg("-L").arg(own.join(firmware));
        }
        qemu
    }
}

fn assemble(base: &Path, out: &Path) -> Result<()> {
    let (packages, root) = (out.join("qemu"), out.join("scratch"));
    debian::unpack(base, rootfs::SUITE, &[KERNEL, QEMU], &packages)?;
    let modules = home::entries(&packages.join("usr/lib/modules")).pop().context("no modules")?;
    let version = home::file_name(&modules);
    fs::rename(packages.join(format!("boot/vmlinuz-{version}")), out.join("vmlinuz"))?;

    // The package leaves the modules' index to its maintainer script.
    let place = Path::new("usr/lib/modules").join(&version);
    home::link_tree(base, &root)?;
    fs::rename(modules, root.join(&place))?;
    checked(Command::new("chroot").arg(&root).args(["/usr/sbin/depmod", &version]))?;
    home::create_parent(&out.join("layer").join(&place))?;
    fs::rename(root.join(&place), out.join("layer").join(&place))?;
    home::remove_tree(&root)
}
