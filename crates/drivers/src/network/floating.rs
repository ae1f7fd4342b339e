//! A floating address (VIP) that the kernel removes by itself unless it is renewed.

use std::fmt::Display;
use std::io;
use std::net::IpAddr;

use futures::TryStreamExt;
use ipnet::IpNet;
use kubetide_core::network::link_for;
use kubetide_core::{Problem, problem};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{AddressAttribute, AddressFlags, AddressMessage, CacheInfo};
use rtnetlink::packet_route::link::{LinkAttribute, LinkFlags};
use rtnetlink::packet_route::route::{RouteAttribute, RouteMessage, RouteScope, RouteType};

use super::announce::{Announcer, Mac};
use super::netlink::{self, Netlink, deleted, failed};
use super::{all, kernel, sockets};

const LOCAL_TABLE: u8 = 255;

#[derive(Clone, Debug)]
pub enum Place {
    Loopback,
    /// An interface, by name, or else the one whose subnet has the address.
    Link(Option<String>),
}

pub struct Floating {
    address: IpAddr,
    place: Place,
    netlink: Netlink,
    announcer: Announcer,
    /// Where it was last bound. A recreated interface has another index.
    link: Option<(u32, Option<Mac>)>,
}

/// The result of unbinding the address.
pub enum Unbound {
    WasAbsent,
    Removed,
    /// The kernel could not reset its connections, for this reason, so their clients will hang.
    LeftConnections(io::Error),
}

impl Floating {
    pub fn new(address: IpAddr, place: Place) -> Result<Self, Problem> {
        let announcer = Announcer::open().map_err(kernel("open a packet socket"))?;
        Ok(Self { address, place, netlink: Netlink::open()?, announcer, link: None })
    }

    /// Gives the address this lifetime from now, and says whether it was missing. `afresh` first
    /// drops any copy, which may have another prefix or have lost its route.
    pub async fn bind(&mut self, seconds: u32, afresh: bool) -> Result<bool, Problem> {
        let known = self.link.take().filter(|_| !afresh);
        let index = match known {
            Some((index, _)) => index,
            None => self.find_link().await?,
        };
        let mac = self.check_link(index).await?;
        if afresh {
            self.delete_copies().await?;
        }
        let added = match self.add(index, seconds, false).await {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                self.add(index, seconds, true).await.map(|()| false)
            }
            added => added.map(|()| true),
        };
        let was_missing = added.map_err(|cause| self.cannot_bind(cause))?;
        self.link = Some((index, mac));
        Ok(was_missing)
    }

    /// An interface with no Ethernet address, such as a tunnel, has no neighbours to tell.
    pub fn announce(&self) -> Result<(), Problem> {
        let Some((index, Some(mac))) = self.link else { return Ok(()) };
        self.announcer.announce(self.address, index, mac).map_err(kernel("announce the address"))
    }

    /// Without its route the address takes no new connection, but can still send the resets that
    /// end the old ones. Once it is gone it can send nothing, and clients would wait for minutes.
    pub async fn unbind(&mut self) -> Result<Unbound, Problem> {
        if self.copies().await?.is_empty() && self.link.is_none() {
            return Ok(Unbound::WasAbsent);
        }
        // If this fails, at worst a connection hangs.
        let _ = self.netlink.handle.route().del(self.local_route()).execute().await;
        let reset = sockets::reset_connections(self.address);
        self.delete_copies().await?;
        self.link = None;
        Ok(reset.map_or_else(Unbound::LeftConnections, |()| Unbound::Removed))
    }

    async fn find_link(&self) -> Result<u32, Problem> {
        let name = match &self.place {
            Place::Loopback => Some("lo"),
            Place::Link(name) => name.as_deref(),
        };
        let links = self.netlink.links().await?;
        let missing = || match name {
            Some(name) => self.cannot_bind(format!("there is no interface {name}")),
            None => self.cannot_bind("no interface is on its subnet"),
        };
        link_for(&links, self.address, name).map(|link| link.index).ok_or_else(missing)
    }

    async fn check_link(&self, index: u32) -> Result<Option<Mac>, Problem> {
        let replies = self.netlink.handle.link().get().match_index(index).execute();
        let found: Vec<_> =
            replies.try_collect().await.map_err(failed("read the address's interface"))?;
        let up = LinkFlags::Up | LinkFlags::LowerUp;
        let link = found.first().filter(|link| link.header.flags.contains(up));
        let link = link.ok_or_else(|| self.cannot_bind("its interface is down"))?;
        Ok(link.attributes.iter().find_map(|attribute| match attribute {
            LinkAttribute::Address(bytes) => bytes.as_slice().try_into().ok(),
            _ => None,
        }))
    }

    /// Alone in its subnet and deprecated, it is never the source of a connection to another host.
    async fn add(&self, index: u32, seconds: u32, replace: bool) -> io::Result<()> {
        let prefix = IpNet::from(self.address).prefix_len();
        let mut request = self.netlink.handle.address().add(index, self.address, prefix);
        let mut lifetimes = CacheInfo::default();
        lifetimes.ifa_valid = seconds;
        request.message_mut().attributes = vec![
            AddressAttribute::Local(self.address),
            AddressAttribute::Address(self.address),
            AddressAttribute::CacheInfo(lifetimes),
            AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute),
        ];
        let request = if replace { request.replace() } else { request };
        request.execute().await.map_err(netlink::cause_of)
    }

    /// An interface's primary address in a subnet is the host's own, whatever the settings say.
    async fn copies(&self) -> Result<Vec<AddressMessage>, Problem> {
        const LOOPBACK: u32 = 1;
        let mut messages = self.netlink.address_messages().await?;
        messages.retain(|message| {
            netlink::address(message).is_some_and(|own| {
                own.net.addr() == self.address
                    && (own.is_alone()
                        || own.secondary
                        || self.address.is_ipv6()
                        || message.header.index == LOOPBACK)
            })
        });
        Ok(messages)
    }

    async fn delete_copies(&self) -> Result<(), Problem> {
        let mut results = Vec::new();
        for message in self.copies().await? {
            let result = self.netlink.handle.address().del(message).execute().await;
            results.push(deleted(result, format!("unbind {}", self.address)));
        }
        all(results)
    }

    fn local_route(&self) -> RouteMessage {
        let mut route = RouteMessage::default();
        route.header.address_family =
            if self.address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        route.header.destination_prefix_length = IpNet::from(self.address).prefix_len();
        (route.header.table, route.header.kind, route.header.scope) =
            (LOCAL_TABLE, RouteType::Local, RouteScope::NoWhere);
        route.attributes.push(RouteAttribute::Destination(self.address.into()));
        route
    }

    fn cannot_bind(&self, cause: impl Display) -> Problem {
        problem!(Io, "cannot bind {}: {cause}", self.address)
    }
}
