//! What the kernel and the installed programs say about this host.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kubetide_core::Fact;
use kubetide_core::facts::{Machine, Process};
use kubetide_core::names::CriSocket;
use kubetide_core::render::{CA_DIR_CANDIDATES, HostProfile};
use kubetide_core::version::KubernetesVersion;

use crate::program::{self, ProgramError};
use crate::{files, network, systemd};

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn cri_sockets() -> Vec<CriSocket> {
    CriSocket::well_known().into_iter().filter(|socket| socket.path().exists()).collect()
}

pub async fn kubelet_version() -> Fact<KubernetesVersion> {
    match program::run(&["kubelet", "--version"], "", Duration::from_secs(30)).await {
        Ok(text) => Fact::from_result(text.split_whitespace().last().unwrap_or_default().parse()),
        Err(ProgramError::Missing { .. }) => Fact::Absent,
        Err(error) => Fact::Unknown(error.to_string()),
    }
}

pub async fn profile() -> HostProfile {
    let resolved = systemd::unit("systemd-resolved.service").await;
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        Some((name.into_string().ok()?, value.into_string().ok()?))
    };
    let is_proxy = |(name, value): &(String, String)| {
        name.to_lowercase().ends_with("_proxy") && !value.is_empty()
    };
    HostProfile {
        hostname: hostname(),
        proxy_env: std::env::vars_os().filter_map(text).filter(is_proxy).collect(),
        ca_dirs: CA_DIR_CANDIDATES.iter().map(PathBuf::from).filter(|dir| dir.exists()).collect(),
        systemd_resolved: matches!(resolved, Ok(Some(unit)) if unit.active),
    }
}

pub async fn observe(kubelet_version: Fact<KubernetesVersion>) -> Machine {
    let read = |path| Fact::from_lookup(files::read_optional(Path::new(path)));
    let is_on = |path| read(path).map(|text| text.trim() == "1");
    Machine {
        cpus: rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count() as usize),
        memory_mib: read("/proc/meminfo")
            .and_then(|text| memory_mib(&text).map_or(Fact::Absent, Fact::Known)),
        swap_on: read("/proc/swaps").map(|text| text.lines().count() > 1),
        forwards_ipv4: is_on("/proc/sys/net/ipv4/ip_forward"),
        forwards_ipv6: is_on("/proc/sys/net/ipv6/conf/default/forwarding"),
        listeners: all_listeners().into_keys().collect(),
        port_owners: BTreeMap::new(),
        has_cgroup_v1: Path::new("/sys/fs/cgroup/memory").is_dir()
            && !Path::new("/sys/fs/cgroup/cgroup.controllers").exists(),
        addresses: Fact::from_result(network::addresses().await),
        kubelet_version,
    }
}

/// Looks through every process's descriptors, and so is left out of [`observe`].
pub fn port_owners() -> BTreeMap<u16, Process> {
    let ports: BTreeMap<_, _> = all_listeners()
        .into_iter()
        .map(|((port, _), inode)| (PathBuf::from(format!("socket:[{inode}]")), port))
        .collect();
    let entries = |dir: &Path| files::list(dir).ok().flatten().unwrap_or_default();
    let mut owners = BTreeMap::new();
    for dir in entries(Path::new("/proc")) {
        let Some(id) = dir.file_name().and_then(|name| name.to_str()?.parse().ok()) else {
            continue;
        };
        for port in
            entries(&dir.join("fd")).iter().filter_map(|fd| ports.get(&fd.read_link().ok()?))
        {
            let name = files::read(&dir.join("comm")).unwrap_or_default().trim().to_owned();
            owners.insert(*port, Process { id, name });
        }
    }
    owners
}

fn all_listeners() -> BTreeMap<(u16, IpAddr), u64> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"]
        .map(|path| files::read(Path::new(path)).unwrap_or_default());
    tables.iter().flat_map(|table| listeners(table)).collect()
}

fn memory_mib(meminfo: &str) -> Option<u64> {
    let total = meminfo.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
    Some(total.split_whitespace().next()?.parse::<u64>().ok()? / 1024)
}

/// Reads the socket table instead of binding, which could take a port from a program that is starting.
fn listeners(table: &str) -> BTreeMap<(u16, IpAddr), u64> {
    const LISTEN: &str = "0A";
    let listener = |line: &str| {
        let mut fields = line.split_whitespace().skip(1);
        let (address, port) = fields.next()?.split_once(':')?;
        fields.nth(1).filter(|state| *state == LISTEN)?;
        // The kernel prints each 32-bit word of the address as a native integer.
        let word = |at| Some(u32::from_str_radix(address.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
        let bytes = (0..address.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
        let address = match <[u8; 4]>::try_from(bytes.as_slice()) {
            Ok(v4) => IpAddr::from(v4),
            Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
        };
        let inode = fields.nth(5)?.parse().ok()?;
        Some(((u16::from_str_radix(port, 16).ok()?, address), inode))
    };
    table.lines().filter_map(listener).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listening_socket_is_found_and_a_connected_one_is_not() {
        let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let client = std::net::TcpStream::connect(server.local_addr().unwrap()).unwrap();
        let found = listeners(&files::read(Path::new("/proc/net/tcp")).unwrap());
        let key = |address: std::net::SocketAddr| (address.port(), address.ip());
        assert!(found.contains_key(&key(server.local_addr().unwrap())));
        assert_eq!(port_owners()[&server.local_addr().unwrap().port()].id, std::process::id());
        assert!(!found.contains_key(&key(client.local_addr().unwrap())));
    }
}
