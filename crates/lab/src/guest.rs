//! A host with a kernel of its own, under qemu's software emulation.
//!
//! Its disk is an image of the files that any host gets, and its commands travel over SSH.

use std::ffi::OsString;
use std::fs::{self, File};
use std::process::Command;

use anyhow::{Context, Result};

use crate::build::Emulator;
use crate::command::checked;
use crate::disk::{Disk, Spec};
use crate::{home, network};

/// These names are relative to the host's directory, since a socket's path must be short.
const IMAGE: &str = "disk.img";
const SSH_SOCKET: &str = "ssh.sock";
/// Sparse, so it takes only what the guest writes.
const DISK_SIZE: u64 = 16 << 30;

pub(crate) const NETWORK_UNIT: &str = "lab-network.service";
/// Hardening is off, since it costs much under emulation.
const KERNEL_ARGUMENTS: &str = "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet mitigations=off \
    init_on_alloc=0 norandmaps tsc=reliable apparmor=0 audit=0 \
    systemd.getty_auto=no systemd.ssh_auto=no systemd.default_timeout_start_sec=600";

/// Files that only a guest has, by their paths.
pub(crate) fn settings(number: u8) -> [(&'static str, String); 5] {
    let unit = format!(
        "[Unit]\nAfter=systemd-modules-load.service\nBefore=network.target\n\n\
         [Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=ip -batch -\n{}",
        (network::host_setup(number).lines())
            .map(|line| format!("StandardInputText={line}\n"))
            .collect::<String>()
    );
    [
        ("etc/systemd/system/lab-network.service", unit),
        ("etc/modules-load.d/lab.conf", "virtio_net\noverlay\nbr_netfilter\n".into()),
        ("etc/sysctl.d/lab.conf", network::FORWARDING.join("\n")),
        // Until the join it would fail and start again without a pause, and leave no CPU for others.
        (
            "etc/systemd/system/kubelet.service.d/20-guest.conf",
            "[Unit]\nConditionPathExists=/var/lib/kubelet/config.yaml\n".into(),
        ),
        // A shutdown would wait 90 s for the containers that ignore SIGTERM.
        ("etc/systemd/system.conf.d/lab.conf", "[Manager]\nDefaultTimeoutStopSec=15s\n".into()),
    ]
}

/// Packs the layers that a host in namespaces would mount into one file system.
pub(crate) fn make_image(disk: &Disk, spec: &Spec, emulator: &Emulator) -> Result<()> {
    let (root, release) = (disk.path("root"), &spec.release);
    for layer in [&release.system.root, &release.layer(), &emulator.layer(), &disk.path("layer")] {
        home::link_tree(layer, &root)?;
    }
    home::link_tree(&release.containerd_store(), &root.join("var/lib/containerd"))?;
    File::create(disk.path(IMAGE))?.set_len(DISK_SIZE)?;
    let mut mkfs = Command::new("mkfs.ext4");
    // Or the guest would spend its first minutes on zeroing a file that is all zeroes.
    mkfs.args(["-q", "-E", "lazy_itable_init=0", "-d"]).arg(&root).arg(disk.path(IMAGE));
    checked(&mut mkfs)?;
    home::remove_tree(&root)
}

/// To be run in the fabric, which has the guest's tap device.
pub(crate) fn qemu(disk: &Disk, number: u8, emulator: &Emulator) -> Command {
    let mut qemu = emulator.qemu();
    qemu.current_dir(&disk.directory);
    // TCG alone: the lab never asks for KVM. With a second CPU, each would wait for the other.
    qemu.args(["-accel", "tcg,tb-size=1024", "-cpu", "Nehalem", "-smp", "1"]);
    qemu.args(["-m", "3072", "-nodefaults", "-no-user-config", "-display", "none"]);
    qemu.args(["-serial", "stdio", "-append", KERNEL_ARGUMENTS, "-kernel"]).arg(emulator.kernel());
    qemu.args(["-drive", &format!("id=disk,file={IMAGE},if=none,format=raw,cache=unsafe")]);
    qemu.args(["-device", "nvme,drive=disk,serial=lab", "-netdev"]);
    qemu.arg(format!("tap,id=net,ifname={},script=no,downscript=no", network::port(number)));
    let card = format!("virtio-net-pci,netdev=net,romfile=,mac={}", network::mac(number));
    qemu.args(["-device", &card]);
    qemu
}

/// Runs `argv` on the guest. A login takes seconds there, so all commands share one connection.
pub(crate) fn ssh(disk: &Disk, spec: &Spec, argv: &[OsString]) -> Result<Command> {
    let words = argv.iter().map(|word| word.to_str()).collect::<Option<Vec<_>>>();
    let line = shlex::try_join(words.context("a guest's command must be text")?)?;
    let mut ssh = network::within(&network::fabric(disk.lab()));
    ssh.current_dir(&disk.directory).args(["ssh", "-F", "/dev/null", "-i"]);
    ssh.arg(&spec.release.ssh_identity).arg(format!("-oControlPath={SSH_SOCKET}"));
    ssh.args(["-oControlMaster=auto", "-oControlPersist=yes", "-oServerAliveInterval=30"]);
    ssh.args(["-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null", "-oLogLevel=ERROR"]);
    ssh.args(["-oBatchMode=yes", "-oIdentitiesOnly=yes", "-oConnectTimeout=60"]);
    ssh.arg(format!("root@{}", network::address(spec.number))).arg(format!("cd / && exec {line}"));
    Ok(ssh)
}

/// Ends the shared connection, which would else wait for a guest that has lost power.
pub(crate) fn disconnect(disk: &Disk) -> Result<()> {
    let socket = disk.path(SSH_SOCKET);
    if socket.exists() {
        let mut ssh = Command::new("ssh");
        ssh.current_dir(&disk.directory).args([
            "-F",
            "/dev/null",
            "-S",
            SSH_SOCKET,
            "-O",
            "exit",
            "guest",
        ]);
        // It fails if the connection has ended by itself, and then the socket may be left.
        if checked(&mut ssh).is_err() && socket.exists() {
            fs::remove_file(socket)?;
        }
    }
    Ok(())
}
