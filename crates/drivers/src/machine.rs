//! What the kernel and the installed binaries say about this host.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::SignedDuration;
use jiff::Timestamp;
use kubetide_core::Fact;
use kubetide_core::facts::{Machine, Process};
use kubetide_core::kube::paths;
use kubetide_core::kube::programs::Architecture;
use kubetide_core::kube::{CriSocket, KubernetesVersion};
use kubetide_core::render::{CA_DIR_CANDIDATES, HostProfile};
use kubetide_core::state::maintenance::Boot;
use procfs::net::{TcpNetEntry, TcpState};
use procfs::process::FDTarget;
use procfs::{Current, Meminfo};

use crate::program::{self, ProgramError};
use crate::{files, network, systemd};

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn architecture() -> Option<Architecture> {
    Architecture::of_machine(rustix::system::uname().machine().to_str().ok()?)
}

pub fn user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}

pub fn boot() -> Option<Boot> {
    let id = files::read(Path::new("/proc/sys/kernel/random/boot_id")).ok()?.trim().into();
    let uptime = files::read(Path::new("/proc/uptime")).ok()?.split('.').next()?.parse().ok()?;
    Some(Boot { id, at: Timestamp::now().checked_sub(SignedDuration::from_secs(uptime)).ok()? })
}

pub async fn is_clock_synchronized() -> bool {
    let argv = ["timedatectl", "show", "--property=NTPSynchronized", "--value"];
    program::run(&argv, "", Duration::from_secs(5)).await.is_ok_and(|answer| answer.trim() == "yes")
}

pub fn cri_sockets() -> Vec<CriSocket> {
    CriSocket::well_known().into_iter().filter(|socket| socket.path().exists()).collect()
}

/// Of the binary that its unit starts, which need not be the one on `PATH`.
pub async fn kubelet_version() -> Fact<KubernetesVersion> {
    let of_unit = systemd::binary(systemd::KUBELET).await;
    // A wrapper script may ignore its arguments, and start a kubelet.
    let of_unit = of_unit.filter(|it| it.ends_with("/kubelet") && Path::new(it).is_file());
    match program::run(
        &[of_unit.as_deref().unwrap_or("kubelet"), "--version"],
        "",
        Duration::from_secs(30),
    )
    .await
    {
        Ok(text) => Fact::from_result(text.split_whitespace().last().unwrap_or_default().parse()),
        Err(ProgramError::Missing { .. }) => Fact::Absent,
        Err(error) => Fact::Unknown(error.to_string()),
    }
}

pub fn proxy_variables() -> Vec<(String, String)> {
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        Some((name.into_string().ok()?, value.into_string().ok()?))
    };
    let is_proxy = |(name, value): &(String, String)| {
        name.to_lowercase().ends_with("_proxy") && !value.is_empty()
    };
    std::env::vars_os().filter_map(text).filter(is_proxy).collect()
}

pub fn is_read_only(path: &Path) -> bool {
    let disk = path.ancestors().find_map(|dir| rustix::fs::statvfs(dir).ok());
    disk.is_some_and(|it| it.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY))
}

pub async fn profile() -> HostProfile {
    let resolved = systemd::unit("systemd-resolved.service").await;
    let flex_volumes = Path::new(paths::FLEX_VOLUME_DIR);
    HostProfile {
        cannot_have_flex_volumes: !flex_volumes.exists() && is_read_only(flex_volumes),
        hostname: hostname(),
        proxy_env: proxy_variables(),
        ca_dirs: CA_DIR_CANDIDATES.iter().map(PathBuf::from).filter(|dir| dir.exists()).collect(),
        systemd_resolved: matches!(resolved, Ok(Some(unit)) if unit.active),
    }
}

pub async fn observe(kubelet_version: Fact<KubernetesVersion>) -> Machine {
    let read = |path| Fact::from_lookup(files::read_optional(Path::new(path)));
    let is_on = |path| read(path).map(|text| text.trim() == "1");
    Machine {
        cpus: rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count() as usize),
        memory_mib: Fact::from_result(Meminfo::current().map(|memory| memory.mem_total >> 20)),
        swap_on: read("/proc/swaps").map(|text| text.lines().count() > 1),
        forwards_ipv4: is_on("/proc/sys/net/ipv4/ip_forward"),
        forwards_ipv6: is_on("/proc/sys/net/ipv6/conf/default/forwarding"),
        listeners: listeners().map(|it| (it.local_address.port(), it.local_address.ip())).collect(),
        port_owners: BTreeMap::new(),
        has_cgroup_v1: Path::new("/sys/fs/cgroup/memory").is_dir()
            && !Path::new("/sys/fs/cgroup/cgroup.controllers").exists(),
        cgroup_controllers: cgroup_controllers(),
        addresses: Fact::from_result(network::addresses().await),
        kubelet_version,
    }
}

/// Newer kernels leave controllers out of `/proc/cgroups`, so that serves only for cgroup v1.
fn cgroup_controllers() -> Fact<BTreeSet<String>> {
    match files::read(Path::new("/sys/fs/cgroup/cgroup.controllers")) {
        Ok(text) => Fact::Known(text.split_whitespace().map(String::from).collect()),
        Err(_) => Fact::from_result(procfs::cgroups())
            .map(|all| all.0.into_iter().filter(|it| it.enabled).map(|it| it.name).collect()),
    }
}

/// Scans every process's descriptors, and so is left out of [`observe`].
pub fn port_owners() -> BTreeMap<u16, Process> {
    let ports: BTreeMap<_, _> = listeners().map(|it| (it.inode, it.local_address.port())).collect();
    let mut owners = BTreeMap::new();
    for process in procfs::process::all_processes().into_iter().flatten().flatten() {
        for descriptor in process.fd().into_iter().flatten().flatten() {
            if let FDTarget::Socket(inode) = descriptor.target
                && let Some(port) = ports.get(&inode)
            {
                let name = process.stat().map(|stat| stat.comm).unwrap_or_default();
                owners.insert(*port, Process { id: process.pid.cast_unsigned(), name });
            }
        }
    }
    owners
}

/// Reads the socket table instead of binding, which could take a starting process's port.
fn listeners() -> impl Iterator<Item = TcpNetEntry> {
    let sockets = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
    sockets.filter(|socket| socket.state == TcpState::Listen)
}

/// By the mark of Debian or SUSE, or by dnf's own judgement.
pub async fn needs_reboot() -> bool {
    let asked =
        crate::program::run(&["needs-restarting", "-r"], "", std::time::Duration::from_mins(2))
            .await;
    let has_dnf_said_so = matches!(asked, Err(crate::program::ProgramError::Failed { stdout, .. }) if stdout.contains("Reboot is required"));
    has_dnf_said_so
        || ["/run/reboot-required", "/run/reboot-needed"].iter().any(|it| Path::new(it).exists())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listening_socket_is_found_and_a_connected_one_is_not() {
        let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let client = std::net::TcpStream::connect(server.local_addr().unwrap()).unwrap();
        let found: Vec<_> = listeners().map(|socket| socket.local_address).collect();
        assert!(found.contains(&server.local_addr().unwrap()));
        assert_eq!(port_owners()[&server.local_addr().unwrap().port()].id, std::process::id());
        assert!(!found.contains(&client.local_addr().unwrap()));
    }
}
