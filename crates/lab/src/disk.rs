//! A host's files on this machine: its disk, its settings and what the lab knows about it.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::mount::{self, MountFlags, UnmountFlags};
use serde::{Deserialize, Serialize};

use crate::command::checked;
use crate::process::Process;
use crate::{Release, home, network};

const SETTINGS: [(&str, &str); 5] = [
    ("etc/containerd/config.toml", include_str!("../files/containerd.toml")),
    ("etc/systemd/system/kubelet.service", include_str!("../files/kubelet.service")),
    (
        "etc/systemd/system/kubelet.service.d/10-kubeadm.conf",
        include_str!("../files/10-kubeadm.conf"),
    ),
    // Without its `modprobe`, and without an OOM score that needs CAP_SYS_RESOURCE.
    (
        "etc/systemd/system/containerd.service.d/lab.conf",
        "[Service]\nExecStartPre=\nOOMScoreAdjust=0\n",
    ),
    (
        "etc/systemd/journald.conf.d/lab.conf",
        "[Journal]\nStorage=persistent\nReadKMsg=no\nAudit=\n",
    ),
];

/// These would change the kernel that every host shares, or take etcd's port.
const MASKED_UNITS: &str = "etcd.service console-getty.service getty-static.service \
    systemd-sysctl.service systemd-binfmt.service systemd-modules-load.service \
    systemd-pstore.service systemd-random-seed.service systemd-remount-fs.service \
    proc-sys-fs-binfmt_misc.automount proc-sys-fs-binfmt_misc.mount sys-kernel-config.mount \
    sys-kernel-debug.mount sys-kernel-tracing.mount sys-fs-fuse-connections.mount \
    dev-hugepages.mount apt-daily.timer apt-daily-upgrade.timer fstrim.timer dpkg-db-backup.timer";

/// Where a small disk is mounted. etcd's log alone reserves 128 MB of it.
const SMALL_DISK: &str = "small";
const SMALL_DISK_OPTIONS: &CStr = c"size=768m";

/// What stays the same for a host's whole life.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub number: u8,
    pub release: Release,
    /// All but its images lies on a small file system of its own, which can be filled.
    #[serde(default)]
    pub has_small_disk: bool,
}

/// The folder `LAB/hosts/NAME`.
#[derive(Debug, Clone)]
pub(crate) struct Disk {
    pub folder: PathBuf,
}

impl Disk {
    pub fn of(lab: &Path, name: &str) -> Self {
        Self { folder: lab.join("hosts").join(name) }
    }

    pub fn all_of(lab: &Path) -> Vec<Self> {
        home::entries(&lab.join("hosts")).into_iter().map(|folder| Self { folder }).collect()
    }

    pub fn name(&self) -> String {
        home::file_name(&self.folder)
    }

    pub fn lab(&self) -> &Path {
        self.folder.ancestors().nth(2).unwrap_or(&self.folder)
    }

    /// Names the host's network namespace and its cgroups on this machine.
    pub fn id(&self) -> String {
        format!("{}.{}", network::fabric(self.lab()), self.name())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn spec(&self) -> Result<Spec> {
        Ok(serde_json::from_str(&home::read(&self.path("spec.json"))?)?)
    }

    /// The host's process 1, once it is systemd. Until then it still sees this machine's files.
    pub fn systemd(&self) -> Option<Process> {
        let init = Process::recorded(&self.path("init"))?;
        let name = fs::read_to_string(format!("/proc/{}/comm", init.pid)).ok()?;
        (name == "systemd\n").then_some(init)
    }

    /// Records the host, and so claims its name and number.
    pub fn claim(&self, spec: &Spec) -> Result<()> {
        home::write(&self.path("spec.json"), serde_json::to_vec(spec)?)
    }

    pub fn fill(&self, spec: &Spec) -> Result<()> {
        for folder in ["root", SMALL_DISK] {
            fs::create_dir(self.path(folder))?;
        }
        if spec.has_small_disk {
            let small = self.path(SMALL_DISK);
            mount::mount("tmpfs", &small, "tmpfs", MountFlags::empty(), SMALL_DISK_OPTIONS)?;
        }
        for folder in ["upper", "work", "var"] {
            if spec.has_small_disk {
                fs::create_dir(self.path(SMALL_DISK).join(folder))?;
                symlink(Path::new(SMALL_DISK).join(folder), self.path(folder))?;
            } else {
                fs::create_dir(self.path(folder))?;
            }
        }
        self.fill_layer(spec)?;
        self.fill_var(spec)
    }

    /// Takes all the room that is left on a small disk.
    pub fn use_up(&self) -> Result<()> {
        ensure!(self.spec()?.has_small_disk, "{} shares this machine's disk", self.name());
        let filled = File::create(self.ballast())
            .and_then(|mut ballast| io::copy(&mut io::repeat(0), &mut ballast));
        match filled {
            Err(error) if error.kind() != io::ErrorKind::StorageFull => Err(error.into()),
            _ => Ok(()),
        }
    }

    pub fn make_room(&self) -> Result<()> {
        fs::remove_file(self.ballast()).with_context(|| format!("{} is not full", self.name()))
    }

    fn ballast(&self) -> PathBuf {
        self.path(SMALL_DISK).join("ballast")
    }

    pub fn delete(&self) -> Result<()> {
        // It fails where nothing is mounted. If something stays mounted, so does the deletion.
        mount::unmount(self.path(SMALL_DISK), UnmountFlags::DETACH).ok();
        home::remove_tree(&self.folder)
    }

    /// containerd's folder. Its images are links into the cache, so it is never on a small disk.
    pub fn images(&self, spec: &Spec) -> PathBuf {
        self.path(if spec.has_small_disk { "containerd" } else { "var/lib/containerd" })
    }

    /// The topmost of the read-only layers.
    fn fill_layer(&self, spec: &Spec) -> Result<()> {
        let layer = self.path("layer");
        for (path, contents) in SETTINGS {
            home::write(&layer.join(path), contents)?;
        }
        let (name, address) = (self.name(), network::address(spec.number));
        let machine_id = home::read(Path::new("/proc/sys/kernel/random/uuid"))?.replace('-', "");
        for (path, contents) in [
            ("etc/hostname", format!("{name}\n")),
            ("etc/hosts", format!("127.0.0.1 localhost\n::1 localhost\n{address} {name}\n")),
            ("etc/resolv.conf", format!("nameserver {}\n", network::address(network::GATEWAY))),
            ("etc/machine-id", machine_id),
        ] {
            home::write(&layer.join(path), contents)?;
        }
        let units = layer.join("etc/systemd/system");
        for unit in MASKED_UNITS.split_whitespace() {
            symlink("/dev/null", units.join(unit))?;
        }
        let enabled = units.join("multi-user.target.wants/kubelet.service");
        home::create_parent(&enabled)?;
        symlink("/etc/systemd/system/kubelet.service", enabled)?;

        if let Some(binary) = home::binary_under_test()? {
            // A link is safe: the host writes only to its own copy, and cargo replaces the file.
            let installed = layer.join("usr/bin/kubetide");
            home::create_parent(&installed)?;
            if fs::hard_link(&binary, &installed).is_err() {
                fs::copy(&binary, &installed)?;
            }
        }
        Ok(())
    }

    /// `/var` is a plain folder, because containerd cannot stack overlays on an overlay.
    fn fill_var(&self, spec: &Spec) -> Result<()> {
        let var = self.path("var").canonicalize()?;
        checked(Command::new("cp").arg("-aT").arg(spec.release.rootfs.join("var")).arg(var))?;
        let (shared, own) = (spec.release.containerd_store(), self.images(spec));
        checked(Command::new("cp").arg("-alT").arg(&shared).arg(&own))?;
        // Image contents never change, but containerd writes to its databases in place.
        for plugin in home::entries(&own) {
            for file in home::entries(&plugin) {
                if file.extension().is_some_and(|extension| extension == "db") {
                    fs::remove_file(&file)?;
                    fs::copy(shared.join(file.strip_prefix(&own)?), &file)?;
                }
            }
        }
        Ok(())
    }
}
