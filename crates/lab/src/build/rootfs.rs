//! The Debian system that every platform starts from. Its settings are in [`crate::disk`].

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::cache;
use crate::command::{DOWNLOAD_DEADLINE, checked, checked_with};
use crate::{home, tools};

pub(super) const SUITE: &str = "trixie";
const PACKAGES: &str = "systemd,systemd-sysv,dbus,containerd,runc,containernetworking-plugins,\
    iproute2,iptables,nftables,ipset,ipvsadm,conntrack,ethtool,socat,procps,kmod,curl,ca-certificates,\
    openssh-server,etcd-server,etcd-client,busybox-static,util-linux,mount,keepalived,sudo,fuse3,\
    bindfs";
/// Every host gets a copy of `/var`, so it is kept small.
const REMOVED: [&str; 4] =
    ["var/cache/apt", "var/lib/apt/lists", "var/lib/etcd", "var/lib/containerd"];
const CREATED: [&str; 7] = [
    "etc/cni/net.d",
    "etc/kubernetes/manifests",
    "opt/cni/bin",
    "root/.ssh",
    "usr/lib/modules",
    "var/lib/containerd",
    "var/log/journal",
];
/// Raise it when `build` changes in a way that the lists above do not show.
const REVISION: u32 = 2;

/// A directory with the system in `root`, and the key that logs in to it.
pub(super) fn entry(cache: &Path) -> Result<PathBuf> {
    let recipe = format!("{REVISION} {SUITE} {PACKAGES} {REMOVED:?} {CREATED:?}");
    cache::entry(cache, "rootfs", &recipe, build)
}

fn build(out: &Path) -> Result<()> {
    tools::install(tools::FOR_BUILDING)?;
    let root = out.join("root");
    // In a mount namespace, so that an interrupted debootstrap leaves nothing mounted.
    let mut debootstrap = Command::new("unshare");
    debootstrap.args(["--mount", "debootstrap", "--variant=minbase"]);
    debootstrap.arg(format!("--include={PACKAGES}")).arg(SUITE).arg(&root);
    checked_with(&mut debootstrap, b"", DOWNLOAD_DEADLINE)?;
    for directory in REMOVED {
        home::remove_tree(&root.join(directory))?;
    }
    for directory in CREATED {
        fs::create_dir_all(root.join(directory))?;
    }
    let mut keygen = Command::new("ssh-keygen");
    keygen.args(["-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f"]).arg(out.join("id_ed25519"));
    checked(&mut keygen)?;
    fs::copy(out.join("id_ed25519.pub"), root.join("root/.ssh/authorized_keys"))?;
    Ok(())
}
