//! Ending TCP connections, through the kernel's socket diagnostics.

use std::io;
use std::net::{IpAddr, Ipv6Addr};

use rustix::io::Errno;
use rustix::net::{AddressFamily, netlink};

use super::raw_netlink::{ACKNOWLEDGED, DUMP, Socket};

const LIST: u16 = 20;
const DESTROY: u16 = 21;
const TCP: u8 = 6;
/// Every state but TIME_WAIT, CLOSE and LISTEN.
const CONNECTED: u32 = 0xffe & !(1 << 6 | 1 << 7 | 1 << 10);
/// `struct inet_diag_sockid`: two ports, the local and the remote address, a link and a cookie.
const ID_LENGTH: usize = 48;

/// Resets every connection that has `address` at this end.
pub fn reset_connections(address: IpAddr) -> io::Result<()> {
    let socket = Socket::open(netlink::SOCK_DIAG)?;
    // A server that listens on `[::]` has its IPv4 clients among the IPv6 sockets.
    for family in [AddressFamily::INET, AddressFamily::INET6] {
        let request = |id: &[u8]| {
            [&[family.as_raw() as u8, TCP, 0, 0], &CONNECTED.to_ne_bytes(), id].concat()
        };
        for reply in socket.ask(LIST, DUMP, &request(&[0; ID_LENGTH]))? {
            let Some(id) =
                reply.get(4..4 + ID_LENGTH).filter(|id| local_address(family, id) == Some(address))
            else {
                continue;
            };
            match socket.ask(DESTROY, ACKNOWLEDGED, &request(id)) {
                Err(error) if Errno::from_io_error(&error) != Some(Errno::NOENT) => {
                    return Err(error);
                }
                _ => {}
            }
        }
    }
    Ok(())
}

fn local_address(family: AddressFamily, id: &[u8]) -> Option<IpAddr> {
    let bytes = id.get(4..)?;
    Some(match family {
        AddressFamily::INET => IpAddr::from(*bytes.first_chunk::<4>()?),
        _ => Ipv6Addr::from(*bytes.first_chunk::<16>()?).to_canonical(),
    })
}
