//! Interfaces, addresses, routes and policy rules, through rtnetlink.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use futures::TryStreamExt;
use ipnet::IpNet;
use kubetide_core::Problem;
use kubetide_core::network::{Address, Link, PolicyRule, Route};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope,
};
use rtnetlink::packet_route::link::{LinkAttribute, LinkInfo, LinkMessage};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteType, RouteVia,
};
use rtnetlink::packet_route::rule::{RuleAttribute, RuleMessage};
use rtnetlink::{Handle, IpVersion};
use rustix::io::Errno;
use tokio::task::JoinHandle;

use super::{all, changed, kernel};

pub struct Netlink {
    pub(super) handle: Handle,
    connection: JoinHandle<()>,
}

impl Drop for Netlink {
    fn drop(&mut self) {
        self.connection.abort();
    }
}

impl Netlink {
    pub fn open() -> Result<Self, Problem> {
        let (connection, handle, _) =
            rtnetlink::new_connection().map_err(kernel("open a netlink socket"))?;
        Ok(Self { handle, connection: tokio::spawn(connection) })
    }

    pub async fn links(&self) -> Result<Vec<Link>, Problem> {
        let replies = self.handle.link().get().execute();
        let messages: Vec<_> = replies.try_collect().await.map_err(failed("list interfaces"))?;
        let mut links: Vec<_> = messages.iter().map(link).collect();
        for message in self.address_messages().await? {
            if let Some(link) = links.iter_mut().find(|link| link.index == message.header.index) {
                link.addresses.extend(address(&message));
            }
        }
        Ok(links)
    }

    pub async fn routes(&self) -> Result<Vec<Route>, Problem> {
        Ok(self.route_messages().await?.iter().filter_map(route).collect())
    }

    pub async fn policy_rules(&self) -> Result<Vec<PolicyRule>, Problem> {
        Ok(self.rule_messages().await?.iter().filter_map(policy_rule).collect())
    }

    pub async fn delete_links(&self, planned: &[Link]) -> Result<(), Problem> {
        let now = self.links().await?;
        let mut results = Vec::new();
        for link in planned {
            let Some(current) = now.iter().find(|other| other.name == link.name) else { continue };
            // A bridge is deleted only with all its ports; other owners' must be gone already.
            let has_foreign_port = now.iter().any(|port| {
                port.controller == Some(link.index)
                    && !planned.iter().any(|l| l.index == port.index)
            });
            results.push(if current.index != link.index || has_foreign_port {
                Err(changed(format!("interface {}", link.name)))
            } else {
                let result = self.handle.link().del(link.index).execute().await;
                deleted(result, format!("delete interface {}", link.name))
            });
        }
        all(results)
    }

    pub async fn delete_addresses(&self, link: &Link) -> Result<(), Problem> {
        let mut results = Vec::new();
        for message in self.address_messages().await? {
            let planned =
                address(&message).filter(|now| link.addresses.iter().any(|a| a.net == now.net));
            if let Some(Address { net, .. }) =
                planned.filter(|_| message.header.index == link.index)
            {
                let result = self.handle.address().del(message).execute().await;
                results.push(deleted(result, format!("remove {net} from interface {}", link.name)));
            }
        }
        all(results)
    }

    pub async fn delete_routes(&self, planned: &[Route]) -> Result<(), Problem> {
        let mut results = Vec::new();
        for mut message in self.route_messages().await? {
            let Some(route) = route(&message).filter(|route| planned.contains(route)) else {
                continue;
            };
            // The kernel reports a next-hop object along with its contents, but refuses both at once.
            let attributes = &mut message.attributes;
            if attributes.iter().any(|attribute| matches!(attribute, RouteAttribute::NhId(_))) {
                use RouteAttribute::{Gateway, MultiPath, Oif, Via};
                attributes.retain(|a| !matches!(a, Gateway(_) | Via(_) | Oif(_) | MultiPath(_)));
            }
            let result = self.handle.route().del(message).execute().await;
            results.push(deleted(result, format!("delete route {route}")));
        }
        all(results)
    }

    pub async fn delete_policy_rules(&self, planned: &[PolicyRule]) -> Result<(), Problem> {
        let mut results = Vec::new();
        for message in self.rule_messages().await? {
            if let Some(rule) = policy_rule(&message).filter(|rule| planned.contains(rule)) {
                let result = self.handle.rule().del(message).execute().await;
                results.push(deleted(result, format!("delete policy rule {rule}")));
            }
        }
        all(results)
    }

    pub(super) async fn address_messages(&self) -> Result<Vec<AddressMessage>, Problem> {
        self.handle.address().get().execute().try_collect().await.map_err(failed("list addresses"))
    }

    /// Of every family and table.
    async fn route_messages(&self) -> Result<Vec<RouteMessage>, Problem> {
        let request = self.handle.route().get(RouteMessage::default());
        request.execute().try_collect().await.map_err(failed("list routes"))
    }

    async fn rule_messages(&self) -> Result<Vec<RuleMessage>, Problem> {
        // Asking for IPv6 by name fails on a kernel that was booted without it.
        let mut request = self.handle.rule().get(IpVersion::V4);
        request.message_mut().header.family = AddressFamily::Unspec;
        request.execute().try_collect().await.map_err(failed("list policy rules"))
    }
}

fn link(message: &LinkMessage) -> Link {
    let mut link = Link { index: message.header.index, ..Link::default() };
    for attribute in &message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name.clone_from(name),
            LinkAttribute::Controller(index) => link.controller = Some(*index),
            LinkAttribute::Address(bytes) => {
                let octets: Vec<_> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
                link.mac = Some(octets.join(":"));
            }
            LinkAttribute::LinkInfo(infos) => {
                link.kind = infos.iter().find_map(|info| match info {
                    LinkInfo::Kind(kind) => Some(kind.to_string()),
                    _ => None,
                });
            }
            _ => {}
        }
    }
    link
}

pub(super) fn address(message: &AddressMessage) -> Option<Address> {
    let (mut local, mut peer) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(ip) => local = Some(*ip),
            AddressAttribute::Address(ip) => peer = Some(*ip),
            _ => {}
        }
    }
    let header = &message.header;
    Some(Address {
        net: IpNet::new(local.or(peer)?, header.prefix_len).ok()?,
        global: header.scope == AddressScope::Universe,
        secondary: header.flags.contains(AddressHeaderFlags::Secondary),
        deprecated: header.flags.contains(AddressHeaderFlags::Deprecated),
    })
}

fn route(message: &RouteMessage) -> Option<Route> {
    let header = &message.header;
    if header.flags.contains(RouteFlags::Cloned) {
        return None;
    }
    let prefix = |ip| IpNet::new(ip, header.destination_prefix_length).ok();
    let mut route = Route {
        table: header.table.into(),
        destination: prefix(unspecified(header.address_family)?)?,
        gateway: gateway(&message.attributes),
        link: None,
        protocol: header.protocol.into(),
        discards: matches!(
            header.kind,
            RouteType::BlackHole | RouteType::Unreachable | RouteType::Prohibit
        ),
        metric: 0,
    };
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => route.destination = prefix(ip(address)?)?,
            RouteAttribute::Table(table) => route.table = *table,
            RouteAttribute::Oif(index) => route.link = Some(*index),
            RouteAttribute::Priority(metric) => route.metric = *metric,
            RouteAttribute::MultiPath(hops) => {
                route.link = hops.first().map(|hop| hop.interface_index);
                route.gateway = hops.first().and_then(|hop| gateway(&hop.attributes));
            }
            _ => {}
        }
    }
    Some(route)
}

fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        RouteAttribute::Via(RouteVia::Inet(ip)) => Some((*ip).into()),
        RouteAttribute::Via(RouteVia::Inet6(ip)) => Some((*ip).into()),
        _ => None,
    })
}

fn policy_rule(message: &RuleMessage) -> Option<PolicyRule> {
    let header = &message.header;
    let source = IpNet::new(unspecified(header.family)?, 0).ok()?;
    let mut rule = PolicyRule { priority: 0, source, mark: None, table: header.table.into() };
    for attribute in &message.attributes {
        match attribute {
            RuleAttribute::Priority(priority) => rule.priority = *priority,
            RuleAttribute::Source(ip) => rule.source = IpNet::new(*ip, header.src_len).ok()?,
            RuleAttribute::FwMark(mark) => rule.mark = Some(*mark),
            RuleAttribute::Table(table) => rule.table = *table,
            _ => {}
        }
    }
    Some(rule)
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(ip) => Some((*ip).into()),
        RouteAddress::Inet6(ip) => Some((*ip).into()),
        _ => None,
    }
}

fn unspecified(family: AddressFamily) -> Option<IpAddr> {
    match family {
        AddressFamily::Inet => Some(Ipv4Addr::UNSPECIFIED.into()),
        AddressFamily::Inet6 => Some(Ipv6Addr::UNSPECIFIED.into()),
        _ => None,
    }
}

pub(super) fn cause_of(error: rtnetlink::Error) -> io::Error {
    match error {
        rtnetlink::Error::NetlinkError(message) => message.to_io(),
        other => io::Error::other(other),
    }
}

pub(super) fn failed(action: &str) -> impl FnOnce(rtnetlink::Error) -> Problem {
    move |error| kernel(action)(cause_of(error))
}

/// Each kind of object has its own way of saying that it is already gone.
pub(super) fn deleted(result: Result<(), rtnetlink::Error>, action: String) -> Result<(), Problem> {
    const GONE: [Errno; 4] = [Errno::NODEV, Errno::SRCH, Errno::NOENT, Errno::ADDRNOTAVAIL];
    match result.map_err(cause_of) {
        Err(cause) if Errno::from_io_error(&cause).is_some_and(|it| GONE.contains(&it)) => Ok(()),
        other => other.map_err(kernel(action)),
    }
}
