//! The lab's network: a bridge in a namespace of its own, the fabric, which has no way out.

use std::fs::{self, File};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::command::{DEADLINE, checked, checked_with};
use crate::disk::{Disk, Spec};
use crate::home;
use crate::process::Process;

/// The bridge's own number.
pub(crate) const GATEWAY: u8 = 1;

/// The sysctls that a node needs.
pub(crate) const FORWARDING: [&str; 2] =
    ["net.ipv4.ip_forward=1", "net.ipv6.conf.all.forwarding=1"];

pub(crate) fn mac(number: u8) -> String {
    format!("02:00:00:00:00:{number:02x}")
}

pub(crate) fn address(number: u8) -> Ipv4Addr {
    Ipv4Addr::new(198, 18, subnet(number), number)
}

/// Hosts 210 to 239 are on the three subnets of [`add_subnets`], by their middle digit.
fn subnet(number: u8) -> u8 {
    if (210..240).contains(&number) { number / 10 % 10 } else { 0 }
}

/// Each has a bridge of its own, and the fabric routes between all four.
pub(crate) fn add_subnets(lab: &Path) -> Result<()> {
    let bridge = |n| {
        format!(
            "link add br{n} address {} up type bridge\naddr add 198.18.{n}.{GATEWAY}/24 dev br{n}\n",
            mac(GATEWAY)
        )
    };
    ip(&fabric(lab), &String::from_iter((1..=3).map(bridge)))?;
    checked(within(&fabric(lab)).args(["sysctl", "-qw", "net.ipv4.ip_forward=1"])).map(drop)
}

/// Host 11 is `fd00:18::11`: the digits carry over, not the value.
pub(crate) fn address_v6(number: u8) -> Ipv6Addr {
    let n = u16::from(number);
    Ipv6Addr::new(0xfd00, 0x18, 0, 0, 0, 0, 0, n / 100 * 0x100 + n / 10 % 10 * 0x10 + n % 10)
}

/// The fabric's name. The hash keeps apart labs of one name in different homes.
pub(crate) fn fabric(lab: &Path) -> String {
    let hash = home::sha256(lab.as_os_str().as_encoded_bytes());
    format!("kubetide-{}-{}", home::file_name(lab), &hash[..6])
}

fn namespace_file(name: &str) -> PathBuf {
    Path::new("/run/netns").join(name)
}

/// The start of a command that runs in a network namespace.
pub(crate) fn within(namespace: &str) -> Command {
    let mut command = Command::new("nsenter");
    command.arg(format!("--net={}", namespace_file(namespace).display())).arg("--");
    command
}

/// Moves this thread into a network namespace.
pub(crate) fn enter(namespace: &str) -> Result<()> {
    let file = File::open(namespace_file(namespace))?;
    Ok(move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))?)
}

pub(crate) fn spawn_within(namespace: String, work: impl FnOnce() -> Result<()> + Send + 'static) {
    let inside = move || enter(&namespace).and_then(|()| work());
    std::thread::spawn(|| inside().map_err(|error| eprintln!("lab: a thread ended: {error:#}")));
}

fn ip(namespace: &str, batch: &str) -> Result<()> {
    let mut ip = Command::new("ip");
    checked_with(ip.args(["-n", namespace, "-batch", "-"]), batch.as_bytes(), DEADLINE).map(drop)
}

fn add_namespace(name: &str, settings: [&str; 2]) -> Result<()> {
    checked(Command::new("ip").args(["netns", "add", name]))?;
    checked(within(name).args(["sysctl", "-qew"]).args(settings))?;
    ip(name, "link set lo up\n")
}

fn delete_namespace(name: &str) -> Result<()> {
    if namespace_file(name).exists() {
        checked(Command::new("ip").args(["netns", "del", name]))?;
    }
    Ok(())
}

fn addresses(number: u8, device: &str) -> String {
    let (v4, v6) = (address(number), address_v6(number));
    format!("addr add {v4}/24 dev {device}\naddr add {v6}/64 dev {device} nodad\n")
}

pub(crate) fn ensure_fabric(lab: &Path) -> Result<()> {
    let fabric = fabric(lab);
    if namespace_file(&fabric).exists() {
        return Ok(());
    }
    add_namespace(&fabric, ["net.ipv4.ip_forward=0", "net.bridge.bridge-nf-call-iptables=0"])?;
    // Without an address of its own, a bridge changes it as hosts come and go.
    let bridge = format!("link add br0 address {} up type bridge", mac(GATEWAY));
    ip(&fabric, &format!("{bridge}\n{}", addresses(GATEWAY, "br0")))
}

/// Also ends the commands that still run there, since each would keep the namespace alive.
pub(crate) fn delete_fabric(lab: &Path) -> Result<()> {
    let fabric = fabric(lab);
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    if let Some(ours) = identity(&namespace_file(&fabric)) {
        let is_inside = |pid| identity(Path::new(&format!("/proc/{pid}/ns/net"))) == Some(ours);
        let inside = Process::all_where(|pid| pid != std::process::id() && is_inside(pid));
        inside.iter().try_for_each(Process::kill)?;
    }
    delete_namespace(&fabric)
}

/// A host's end of the bridge.
pub(crate) fn port(number: u8) -> String {
    format!("host{number}")
}

pub(crate) fn plug(disk: &Disk, spec: &Spec) -> Result<()> {
    let (fabric, host, port) = (fabric(disk.lab()), disk.id(), port(spec.number));
    if spec.is_guest() {
        return ip(
            &fabric,
            &format!("tuntap add {port} mode tap\nlink set {port} master br0 up\n"),
        );
    }
    add_namespace(&host, FORWARDING)?;
    let cable = format!(
        "link add name {port} master br{} up type veth peer name eth0 netns {host}",
        subnet(spec.number)
    );
    ip(&fabric, &format!("{cable}\n"))?;
    ip(&host, &host_setup(spec.number))
}

/// For `ip -batch` on the host.
pub(crate) fn host_setup(number: u8) -> String {
    let link = format!("link set eth0 address {} up", mac(number));
    let route = format!("route add default via 198.18.{}.{GATEWAY}", subnet(number));
    format!("{link}\n{}{route}\n", addresses(number, "eth0"))
}

pub(crate) fn unplug(disk: &Disk) -> Result<()> {
    let fabric = fabric(disk.lab());
    if let Ok(spec) = disk.spec() {
        let port = port(spec.number);
        if ip(&fabric, &format!("link show dev {port}\n")).is_ok() {
            ip(&fabric, &format!("link del dev {port}\n"))?;
        }
    }
    delete_namespace(&disk.id())
}

/// Off the bridge, a host keeps its carrier and its packets vanish.
pub(crate) fn set_bridged(disk: &Disk, number: u8, bridged: bool) -> Result<()> {
    let master = if bridged { format!("master br{}", subnet(number)) } else { "nomaster".into() };
    ip(&fabric(disk.lab()), &format!("link set dev {} {master}\n", port(number)))
}
