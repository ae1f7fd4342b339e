//! Ending TCP connections, through the kernel's socket diagnostics.

use std::io;
use std::net::IpAddr;

use netlink_packet_sock_diag::inet::{
    ExtensionFlags, InetRequest, InetResponseHeader, SocketId, StateFlags,
};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SOCK_DESTROY, SOCK_DIAG_BY_FAMILY};
use rtnetlink::packet_core::{Emitable, NLM_F_ACK, NLM_F_DUMP, Parseable};
use rustix::io::Errno;
use rustix::net::netlink;

use super::raw_netlink::Socket;

/// Resets every connection that has `address` at this end.
pub fn reset_connections(address: IpAddr) -> io::Result<()> {
    let socket = Socket::open(netlink::SOCK_DIAG)?;
    // A server that listens on `[::]` has its IPv4 clients among the IPv6 sockets.
    for (family, any) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
        for reply in socket.ask(SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, &request(family, any))? {
            let id = InetResponseHeader::parse(&reply[..]).map_err(io::Error::other)?.socket_id;
            if id.source_address.to_canonical() == address
                && let Err(error) = socket.ask(SOCK_DESTROY, NLM_F_ACK, &request(family, id))
                && Errno::from_io_error(&error) != Some(Errno::NOENT)
            {
                return Err(error);
            }
        }
    }
    Ok(())
}

fn request(family: u8, socket_id: SocketId) -> Vec<u8> {
    let states = !(StateFlags::TIME_WAIT | StateFlags::CLOSE | StateFlags::LISTEN);
    let extensions = ExtensionFlags::empty();
    let request = InetRequest { family, protocol: IPPROTO_TCP, extensions, states, socket_id };
    let mut bytes = vec![0; request.buffer_len()];
    request.emit(&mut bytes);
    bytes
}
