//! The first moments of a host's process 1.

use std::env;
use std::ffi::CString;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::umask;

use crate::disk::Disk;
use crate::process::Process;
use crate::{cgroups, home};

/// The kubelet sets these, and they belong to the whole machine: it gets files of its own.
const KUBELET_SYSCTLS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1\n"),
    ("vm/panic_on_oom", "0\n"),
    ("kernel/panic", "10\n"),
    ("kernel/panic_on_oops", "1\n"),
    ("kernel/keys/root_maxkeys", "1000000\n"),
    ("kernel/keys/root_maxbytes", "25000000\n"),
];

pub(super) fn become_systemd(disk: &Disk) -> Result<i32> {
    super::require_process_one()?;
    Process::record_self(&disk.path("init"))?;
    let spec = disk.spec()?;
    let (release, root) = (&spec.release, disk.path("root"));
    overlay(&[&disk.path("layer"), &release.layer(), &release.system.root], &disk.directory)?;
    bind(&disk.path("var"), &root.join("var"))?;
    if spec.has_small_disk() {
        bind(&disk.images(&spec), &root.join("var/lib/containerd"))?;
    }
    mount_basics(&root)?;
    mount_new("sysfs", &root.join("sys"), MountFlags::RDONLY, "")?;
    mount_cgroups(&root.join("sys/fs/cgroup"))?;
    shield_sysctls(&root)?;
    hide_swap(&root)?;
    hold_timer(&root)?;
    rustix::system::sethostname(disk.name().as_bytes())?;

    let mut systemd = Command::new("/sbin/init");
    systemd.env_clear().env("container", "lab");
    if !cgroups::is_v2() {
        // In a container, systemd reads its arguments as the kernel's command line.
        systemd.arg("SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1");
    }
    env::set_current_dir(&root)?;
    rustix::process::pivot_root(".", "mnt").context("cannot change to the host's root")?;
    mount::unmount("/mnt", UnmountFlags::DETACH)?;
    mount::mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?;
    super::drop_machine_wide_powers()?;
    super::exec(&mut systemd)
}

/// Mounts `layers`, topmost first, on `directory/root`. Writes go to `directory/upper`.
pub(super) fn overlay(layers: &[&Path], directory: &Path) -> Result<()> {
    let lower: Vec<_> = layers.iter().map(|layer| layer.to_string_lossy()).collect();
    let (lower, own) = (lower.join(":"), directory.display());
    let options = format!("lowerdir={lower},upperdir={own}/upper,workdir={own}/work");
    mount_new("overlay", &directory.join("root"), MountFlags::empty(), &options)
}

/// `/proc`, `/run`, and a `/dev` without this machine's disks.
pub(super) fn mount_basics(root: &Path) -> Result<()> {
    let dev = root.join("dev");
    mount_new("proc", &root.join("proc"), MountFlags::empty(), "")?;
    mount_new("tmpfs", &root.join("run"), MountFlags::empty(), "mode=755")?;
    mount_new("tmpfs", &dev, MountFlags::empty(), "mode=755")?;
    umask(Mode::empty());
    for name in ["null", "zero", "full", "random", "urandom", "tty", "fuse"] {
        if let Ok(device) = fs::metadata(Path::new("/dev").join(name)) {
            let mode = Mode::from_raw_mode(0o666);
            mknodat(CWD, dev.join(name), FileType::CharacterDevice, mode, device.rdev())?;
        }
    }
    umask(Mode::from_raw_mode(0o022));
    fs::create_dir(dev.join("shm"))?;
    mount_new("devpts", &dev.join("pts"), MountFlags::empty(), "newinstance,ptmxmode=666,gid=5")?;
    symlink("pts/ptmx", dev.join("ptmx"))?;
    Ok(symlink("null", dev.join("kmsg"))?)
}

fn mount_cgroups(target: &Path) -> Result<()> {
    let flags = MountFlags::empty();
    if cgroups::is_v2() {
        return mount_new("cgroup2", target, flags, "");
    }
    mount_new("tmpfs", target, flags, "mode=755")?;
    for hierarchy in cgroups::hierarchies()? {
        let directory = target.join(&hierarchy.name);
        match hierarchy.controllers.as_str() {
            "" => mount_new("cgroup2", &directory, flags, "")?,
            list => mount_new("cgroup", &directory, flags, &list.replace("name=", "none,name="))?,
        }
        for alias in hierarchy.name.split(',').filter(|&alias| alias != hierarchy.name) {
            symlink(&hierarchy.name, target.join(alias))?;
        }
    }
    Ok(())
}

/// Leaves only the network's settings writable, which belong to the host's own namespace.
fn shield_sysctls(root: &Path) -> Result<()> {
    let (sys, sysrq) = (root.join("proc/sys"), root.join("proc/sysrq-trigger"));
    bind(&sys, &sys)?;
    bind(&sys.join("net"), &sys.join("net"))?;
    let boot_id = home::read(Path::new("/proc/sys/kernel/random/uuid"))?;
    for (name, value) in KUBELET_SYSCTLS.into_iter().chain([("kernel/random/boot_id", &*boot_id)]) {
        if sys.join(name).exists() {
            let own = root.join("run/sysctl").join(name);
            home::write(&own, value)?;
            bind(&own, &sys.join(name))?;
        }
    }
    let read_only = MountFlags::BIND | MountFlags::RDONLY;
    if sysrq.exists() {
        bind(&sysrq, &sysrq)?;
        mount::mount_remount(&sysrq, read_only, "")?;
    }
    Ok(mount::mount_remount(&sys, read_only, "")?)
}

/// A backup or a restart at a moment of its own would upset a scenario that counts such things.
fn hold_timer(root: &Path) -> Result<()> {
    let dir = root.join("run/systemd/system/kubetide-maintain.service.d");
    fs::create_dir_all(&dir)?;
    home::write(
        &dir.join("lab.conf"),
        format!("[Unit]\nConditionPathExists={}\n", crate::maintenance::RELEASED),
    )
}

/// A host that saw this machine's swap would turn it off.
fn hide_swap(root: &Path) -> Result<()> {
    let (swaps, own) = (root.join("proc/swaps"), root.join("run/swaps"));
    home::write(&own, "Filename\tType\tSize\tUsed\tPriority\n")?;
    if swaps.exists() { bind(&own, &swaps) } else { Ok(()) }
}

fn mount_new(kind: &str, target: &Path, flags: MountFlags, options: &str) -> Result<()> {
    fs::create_dir_all(target)?;
    mount::mount(kind, target, kind, flags, CString::new(options)?.as_c_str())
        .with_context(|| format!("cannot mount {kind} on {} ({options})", target.display()))
}

pub(super) fn bind(source: &Path, target: &Path) -> Result<()> {
    mount::mount_bind(source, target)
        .with_context(|| format!("cannot bind {} to {}", source.display(), target.display()))
}
