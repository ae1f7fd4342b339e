//! Telling an interface's neighbours which host has an address: gratuitous ARP, or an unsolicited
//! neighbour advertisement.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;

use rustix::net::addr::{SocketAddrArg, SocketAddrLen, SocketAddrOpaque};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, sendto, socket_with};

pub type Mac = [u8; 6];

const ARP: u16 = 0x0806;
const IPV6: u16 = 0x86dd;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// Kept open, since the kernel takes tens of milliseconds to close one. It receives nothing.
pub struct Announcer(OwnedFd);

impl Announcer {
    pub fn open() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Ok(Self(socket_with(AddressFamily::PACKET, SocketType::DGRAM, flags, None)?))
    }

    pub fn announce(&self, address: IpAddr, link: u32, mac: Mac) -> io::Result<()> {
        let send = |protocol, to, packet: &[u8]| {
            sendto(&self.0, packet, SendFlags::empty(), &Recipient::new(link, protocol, to))
                .map(drop)
        };
        match address {
            // Some devices heed only requests, and others only replies.
            IpAddr::V4(v4) => [1, 2]
                .into_iter()
                .try_for_each(|operation| send(ARP, [0xff; 6], &arp(operation, v4, mac)))?,
            IpAddr::V6(v6) => send(IPV6, [0x33, 0x33, 0, 0, 0, 1], &advertisement(v6, mac))?,
        }
        Ok(())
    }
}

fn arp(operation: u8, address: Ipv4Addr, mac: Mac) -> Vec<u8> {
    let ethernet_and_ipv4 = [0, 1, 0x08, 0, 6, 4];
    let target = if operation == 1 { [0; 6] } else { mac };
    [&ethernet_and_ipv4[..], &[0, operation], &mac, &address.octets(), &target, &address.octets()]
        .concat()
}

fn advertisement(address: Ipv6Addr, mac: Mac) -> Vec<u8> {
    const ICMP: u8 = 58;
    const ADVERTISEMENT: u8 = 136;
    const OVERRIDE: u8 = 0x20;
    const LENGTH: u8 = 32;
    let link_address = [2, 1];
    let mut message =
        [&[ADVERTISEMENT, 0, 0, 0, OVERRIDE, 0, 0, 0][..], &address.octets(), &link_address, &mac]
            .concat();
    let ends = [address.octets(), ALL_NODES.octets()].concat();
    let sum = checksum(&[&ends[..], &[0, LENGTH, 0, ICMP], &message].concat());
    message[2..4].copy_from_slice(&sum.to_be_bytes());
    // Neighbours accept only the highest hop limit, which proves that no router forwarded it.
    [&[0x60, 0, 0, 0, 0, LENGTH, ICMP, u8::MAX][..], &ends, &message].concat()
}

fn checksum(bytes: &[u8]) -> u16 {
    let words = bytes.as_chunks().0.iter().map(|pair| u16::from_be_bytes(*pair));
    !words.fold(0, |sum: u16, word| {
        let (sum, carries) = sum.overflowing_add(word);
        sum + u16::from(carries)
    })
}

/// `struct sockaddr_ll`.
#[repr(C)]
struct Recipient {
    family: u16,
    protocol: [u8; 2],
    link: u32,
    unused: [u8; 3],
    address_length: u8,
    address: [u8; 8],
}

impl Recipient {
    fn new(link: u32, protocol: u16, [a, b, c, d, e, f]: Mac) -> Self {
        let (family, protocol) = (AddressFamily::PACKET.as_raw(), protocol.to_be_bytes());
        let address = [a, b, c, d, e, f, 0, 0];
        Self { family, protocol, link, unused: [0; 3], address_length: 6, address }
    }
}

// SAFETY: the pointer is to `self`, which has the layout of `sockaddr_ll` with no padding, is as
// long as the length given, and outlives the call.
#[expect(unsafe_code, reason = "rustix has no type for a link-layer address")]
unsafe impl SocketAddrArg for Recipient {
    unsafe fn with_sockaddr<R>(
        &self,
        call: impl FnOnce(*const SocketAddrOpaque, SocketAddrLen) -> R,
    ) -> R {
        call(std::ptr::from_ref(self).cast(), size_of::<Self>() as SocketAddrLen)
    }
}
