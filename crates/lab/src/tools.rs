//! Programs that this machine needs, and installing them.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::command::{DOWNLOAD_DEADLINE, checked, checked_with};
use crate::home;

/// A program on PATH or an absolute path, and the Debian package that has it.
type Tool = (&'static str, &'static str);

pub(crate) const FOR_HOSTS: &[Tool] =
    &[("ip", "iproute2"), ("unshare", "util-linux"), ("mount", "mount"), ("sysctl", "procps")];

pub(crate) const FOR_BUILDING: &[Tool] = &[
    ("debootstrap", "debootstrap"),
    ("/usr/share/keyrings/debian-archive-keyring.gpg", "debian-archive-keyring"),
    ("/etc/ssl/certs/ca-certificates.crt", "ca-certificates"),
    ("/usr/include/unistd.h", "libc6-dev"),
    ("cc", "gcc"),
    ("curl", "curl"),
    ("ssh-keygen", "openssh-client"),
];

pub(crate) const FOR_GUESTS: &[Tool] = &[("mkfs.ext4", "e2fsprogs"), ("ssh", "openssh-client")];

/// What the workspace's tests call on this machine itself.
pub const FOR_TESTS: &[Tool] = &[
    ("ip", "iproute2"),
    ("iptables", "iptables"),
    ("nft", "nftables"),
    ("ipset", "ipset"),
    ("rpm", "rpm"),
    ("rpmbuild", "rpm"),
    ("unshare", "util-linux"),
    ("openssl", "openssl"),
    ("curl", "curl"),
];

pub(crate) fn present(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|directory| directory.join(program).is_file())
}

/// Installs those that are missing, with apt.
pub fn install(tools: &[Tool]) -> Result<()> {
    let missing = || -> Vec<_> { tools.iter().filter(|t| !present(t.0)).map(|t| t.1).collect() };
    let packages = missing();
    if packages.is_empty() {
        return Ok(());
    }
    home::require_root()?;
    ensure!(present("apt-get"), "install these packages first: {}", packages.join(" "));
    let _turn = home::lock(Path::new("/run/kubetide-lab-apt.lock"))?;
    eprintln!("lab: installing {}", packages.join(" "));
    // One unreachable source fails the update, and need not fail the installation.
    if let Err(error) = checked(Command::new("apt-get").args(["update", "-qq"])) {
        eprintln!("lab: going on after {error:#}");
    }
    let mut apt = Command::new("apt-get");
    apt.args(["install", "-y", "-qq", "--no-install-recommends", "-o", "DPkg::Lock::Timeout=300"]);
    apt.args(packages).env("DEBIAN_FRONTEND", "noninteractive");
    checked_with(&mut apt, b"", DOWNLOAD_DEADLINE)?;
    let still = missing().join(" ");
    ensure!(still.is_empty(), "installed, but not on PATH (add /usr/sbin): {still}");
    Ok(())
}
