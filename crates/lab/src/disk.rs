//! A host's files on this machine: its disk, its settings and what the lab knows about it.

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::mount::{self, MountFlags, UnmountFlags};
use serde::{Deserialize, Serialize};

use crate::build::Emulator;
use crate::command::checked;
use crate::process::Process;
use crate::{Release, guest, home, network};

const SETTINGS: [(&str, &str); 3] = [
    ("etc/systemd/system/kubelet.service", include_str!("../files/kubelet.service")),
    (
        "etc/systemd/system/kubelet.service.d/10-kubeadm.conf",
        include_str!("../files/10-kubeadm.conf"),
    ),
    (
        "etc/systemd/journald.conf.d/lab.conf",
        "[Journal]\nStorage=persistent\nReadKMsg=no\nAudit=\n",
    ),
];

/// These would take etcd's port, or time for nothing.
const MASKED_UNITS: &str = "etcd.service console-getty.service getty-static.service \
    apt-daily.timer apt-daily-upgrade.timer fstrim.timer dpkg-db-backup.timer";
/// These would change the kernel that hosts in namespaces share.
const KERNEL_UNITS: &str = "systemd-sysctl.service systemd-binfmt.service \
    systemd-modules-load.service systemd-pstore.service systemd-random-seed.service \
    systemd-remount-fs.service proc-sys-fs-binfmt_misc.automount proc-sys-fs-binfmt_misc.mount \
    sys-kernel-config.mount sys-kernel-debug.mount sys-kernel-tracing.mount \
    sys-fs-fuse-connections.mount dev-hugepages.mount";

/// Where a small disk is mounted. In a long soak etcd's log and database each grow past 300 MB, and a
/// backup wants as much again.
const SMALL_DISK: &str = "small";
const SMALL_DISK_OPTIONS: &CStr = c"size=2g";

/// What stays the same for a host's whole life.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub number: u8,
    pub release: Release,
    pub machine: Machine,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Machine {
    Namespaces,
    /// The same, with all but its images on a small file system of its own, which can be filled.
    SmallDisk,
    Guest(Emulator),
}

impl Spec {
    pub fn has_small_disk(&self) -> bool {
        matches!(self.machine, Machine::SmallDisk)
    }

    pub fn is_guest(&self) -> bool {
        matches!(self.machine, Machine::Guest(_))
    }
}

/// The directory `LAB/hosts/NAME`.
#[derive(Debug, Clone)]
pub(crate) struct Disk {
    pub directory: PathBuf,
}

impl Disk {
    pub fn of(lab: &Path, name: &str) -> Self {
        Self { directory: lab.join("hosts").join(name) }
    }

    pub fn all_of(lab: &Path) -> Vec<Self> {
        home::entries(&lab.join("hosts")).into_iter().map(|directory| Self { directory }).collect()
    }

    pub fn name(&self) -> String {
        home::file_name(&self.directory)
    }

    pub fn lab(&self) -> &Path {
        self.directory.ancestors().nth(2).unwrap_or(&self.directory)
    }

    /// Names the host's network namespace and its cgroups on this machine.
    pub fn id(&self) -> String {
        format!("{}.{}", network::fabric(self.lab()), self.name())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    pub fn spec(&self) -> Result<Spec> {
        Ok(serde_json::from_str(&home::read(&self.path("spec.json"))?)?)
    }

    /// A guest's qemu, or else the host's process 1 once it is systemd. Until then that still sees
    /// this machine's files.
    pub fn running(&self) -> Option<Process> {
        let init = Process::recorded(&self.path("init"))?;
        let name = fs::read_to_string(format!("/proc/{}/comm", init.pid)).ok()?;
        (name == "systemd\n" || self.spec().ok()?.is_guest()).then_some(init)
    }

    /// Records the host, and so claims its name and number.
    pub fn claim(&self, spec: &Spec) -> Result<()> {
        home::write(&self.path("spec.json"), serde_json::to_vec(spec)?)
    }

    pub fn fill(&self, spec: &Spec) -> Result<()> {
        self.fill_layer(spec)?;
        if let Machine::Guest(emulator) = &spec.machine {
            return guest::make_image(self, spec, emulator);
        }
        for directory in ["root", SMALL_DISK] {
            fs::create_dir(self.path(directory))?;
        }
        if spec.has_small_disk() {
            let small = self.path(SMALL_DISK);
            mount::mount("tmpfs", &small, "tmpfs", MountFlags::empty(), SMALL_DISK_OPTIONS)?;
        }
        for directory in ["upper", "work", "var"] {
            if spec.has_small_disk() {
                fs::create_dir(self.path(SMALL_DISK).join(directory))?;
                symlink(Path::new(SMALL_DISK).join(directory), self.path(directory))?;
            } else {
                fs::create_dir(self.path(directory))?;
            }
        }
        self.fill_var(spec)
    }

    /// Takes all the room that is left on a small disk.
    pub fn use_up(&self) -> Result<()> {
        ensure!(self.spec()?.has_small_disk(), "{} shares this machine's disk", self.name());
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
        home::remove_tree(&self.directory)
    }

    /// containerd's directory. Its images are links into the cache, so it is never on a small disk.
    pub fn images(&self, spec: &Spec) -> PathBuf {
        self.path(if spec.has_small_disk() { "containerd" } else { "var/lib/containerd" })
    }

    /// The topmost of the read-only layers.
    fn fill_layer(&self, spec: &Spec) -> Result<()> {
        let layer = self.path("layer");
        let runtime = spec.release.runtime();
        for (path, contents) in SETTINGS.iter().chain(runtime.settings()) {
            home::write(&layer.join(path), contents)?;
            if contents.starts_with("#!") {
                fs::set_permissions(layer.join(path), Permissions::from_mode(0o755))?;
            }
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
        let (mut masked, mut enabled) =
            (vec![MASKED_UNITS], vec!["kubelet.service", runtime.unit()]);
        if spec.is_guest() {
            for (path, contents) in guest::settings(spec.number) {
                home::write(&layer.join(path), contents)?;
            }
            enabled.push(guest::NETWORK_UNIT);
        } else {
            masked.push(KERNEL_UNITS);
        }
        let units = layer.join("etc/systemd/system");
        for unit in masked.into_iter().flat_map(str::split_whitespace) {
            symlink("/dev/null", units.join(unit))?;
        }
        fs::create_dir(units.join("multi-user.target.wants"))?;
        for unit in enabled {
            // systemd goes by the link's name, wherever the unit's file is.
            symlink(Path::new("..").join(unit), units.join("multi-user.target.wants").join(unit))?;
        }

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

    /// `/var` is a plain directory, because containerd cannot stack overlays on an overlay.
    fn fill_var(&self, spec: &Spec) -> Result<()> {
        let var = self.path("var").canonicalize()?;
        checked(Command::new("cp").arg("-aT").arg(spec.release.system.root.join("var")).arg(var))?;
        let (shared, own) = (spec.release.containerd_store(), self.images(spec));
        home::link_tree(&shared, &own)?;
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
