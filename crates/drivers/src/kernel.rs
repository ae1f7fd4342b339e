//! Modules, sysctls and swap.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use crate::files::{self, FileError, failed};
use crate::program::{self, ProgramError};

const SYSCTLS: &str = "/proc/sys";

/// A module that is built in need not be in `/sys/module`, so what it provides counts too.
pub fn has_module(name: &str) -> bool {
    let is_file_system = || text("/proc/filesystems").split_whitespace().any(|it| it == name);
    Path::new("/sys/module").join(name).exists()
        || is_file_system()
        || name == "br_netfilter" && Path::new(SYSCTLS).join("net/bridge").exists()
}

pub async fn load_modules(names: &[&str]) -> Result<(), ProgramError> {
    program::run(&[&["modprobe", "-a"], names].concat(), "", Duration::from_mins(1)).await.map(drop)
}

pub fn sysctl(name: &str) -> Option<String> {
    files::read(&Path::new(SYSCTLS).join(name)).ok().map(|text| text.trim().into())
}

pub fn set_sysctl(name: &str, value: &str) -> Result<(), FileError> {
    let path = Path::new(SYSCTLS).join(name);
    std::fs::write(&path, value).map_err(failed("write", &path))
}

/// The interfaces that have an IPv6 default route.
pub fn ipv6_uplinks() -> BTreeSet<String> {
    let uplink = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [_, "00", .., interface] if interface != "lo" => Some(interface.to_owned()),
        _ => None,
    };
    text("/proc/net/ipv6_route").lines().filter_map(uplink).collect()
}

pub fn is_swap_on() -> bool {
    text("/proc/swaps").lines().count() > 1
}

pub fn has_swap_in_fstab() -> bool {
    text("/etc/fstab").lines().any(|line| match Vec::from_iter(line.split_whitespace())[..] {
        [device, _, "swap", ..] => !device.starts_with('#') && !line.contains("noauto"),
        _ => false,
    })
}

/// It reads back all that was swapped out.
pub async fn swap_off() -> Result<(), ProgramError> {
    program::run(&["swapoff", "-a"], "", Duration::from_mins(10)).await.map(drop)
}

fn text(path: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}
