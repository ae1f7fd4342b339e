//! IPVS services, and how to tell the cluster's from a load balancer's that shares the host.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::inventory::{Inventory, items};
use super::known;
use crate::codec::text::keywords;

keywords!(Protocol { Tcp = "tcp", Udp = "udp", Sctp = "sctp" });

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Service {
    pub protocol: Protocol,
    pub address: SocketAddr,
}

/// Baselines hold this text, so it must not change.
impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.protocol, self.address)
    }
}

/// Reads `/proc/net/ip_vs`. Services chosen by firewall mark are left out: kube-proxy makes none.
pub fn parse(table: &str) -> Vec<Service> {
    let service = |line: &str| {
        let mut words = line.split_whitespace();
        let word = words.next()?;
        let protocol = Protocol::ALL.into_iter().find(|it| it.name().to_uppercase() == word)?;
        let (host, port) = words.next()?.rsplit_once(':')?;
        let host: IpAddr = match host.strip_prefix('[') {
            Some(host) => host.strip_suffix(']')?.parse().ok()?,
            None => Ipv4Addr::from(u32::from_str_radix(host, 16).ok()?).into(),
        };
        Some(Service { protocol, address: (host, u16::from_str_radix(port, 16).ok()?).into() })
    };
    table.lines().filter_map(service).collect()
}

/// Whether an ipset of this name lists kube-proxy's services or node ports.
pub fn names_services(set: &str) -> bool {
    known::any_matches(known::KUBE_PROXY.ipsets, set) && !set.ends_with("LOOP-BACK")
}

/// The services on the addresses of a service proxy's own interface, or in kube-proxy's ipsets.
pub(super) fn of_the_cluster(inventory: &Inventory) -> impl Iterator<Item = Service> {
    items(&inventory.ipvs).iter().copied().filter(|service| {
        let (ip, port) = (service.address.ip(), service.address.port());
        let holders: Vec<_> = (items(&inventory.links).iter())
            .filter(|link| link.addresses.iter().any(|address| address.net.addr() == ip))
            .map(|link| link.name.as_str())
            .collect();
        let protocol = service.protocol.name();
        let (entry, port) = (format!("{ip},{protocol}:{port}"), port.to_string());
        let node_ports = format!("NODE-PORT-{}", protocol.to_uppercase());
        holders.iter().any(|name| matches!(*name, "kube-ipvs0" | "kube-dummy-if"))
            || items(&inventory.ipsets).iter().filter(|set| names_services(&set.name)).any(|set| {
                set.members.contains(&entry)
                    || (!holders.is_empty()
                        && set.name.ends_with(&node_ports)
                        && set.name.starts_with("KUBE-6-") == ip.is_ipv6()
                        && set.members.contains(&port))
            })
    })
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    #[test]
    fn any_service_that_the_kernel_lists_reads_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let protocol = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp][random.usize(..3)];
            let (ip, host): (IpAddr, _) = if random.bool() {
                let bits = random.u32(..) >> random.u32(..32);
                (Ipv4Addr::from(bits).into(), format!("{bits:08X}"))
            } else {
                let ip = Ipv6Addr::from(random.u128(..) >> random.u32(..128));
                (ip.into(), format!("[{}]", ip.segments().map(|it| format!("{it:04x}")).join(":")))
            };
            let (name, port) = (protocol.name().to_uppercase(), random.u16(..));
            let table = format!("{name}  {host}:{port:04X} rr\n  -> {host}:0050 Masq 1 0 0\n");
            assert_eq!(parse(&table), [Service { protocol, address: (ip, port).into() }]);
        }
    }
}
