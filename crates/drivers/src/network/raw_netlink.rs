//! A blocking netlink socket, for the few requests outside the routing family.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rtnetlink::packet_core::{ErrorBuffer, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with,
};

const HEADER: usize = 16;

pub struct Socket(OwnedFd);

impl Socket {
    pub fn open(protocol: Protocol) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC;
        let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, Some(protocol))?;
        set_socket_timeout(&socket, Timeout::Recv, Some(Duration::from_secs(5)))?;
        Ok(Self(socket))
    }

    /// Sends one message, and returns the bodies of the replies.
    pub fn ask(&self, kind: u16, flags: u16, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.ask_all([(kind, flags, body)])
    }

    /// The same for several in one datagram, up to the first that is answered.
    pub fn ask_all<'a>(
        &self,
        messages: impl IntoIterator<Item = (u16, u16, &'a [u8])>,
    ) -> io::Result<Vec<Vec<u8>>> {
        let mut datagram = Vec::new();
        for (kind, flags, body) in messages {
            let mut request = [&[0; HEADER], body].concat();
            let mut header = NetlinkBuffer::new(&mut request);
            header.set_length((HEADER + body.len()) as u32);
            header.set_message_type(kind);
            header.set_flags(NLM_F_REQUEST | flags);
            datagram.extend(request);
        }
        send(&self.0, &datagram, SendFlags::empty())?;

        let (mut replies, mut buffer) = (Vec::new(), vec![0; 1 << 16]);
        loop {
            let (length, _) = recv(&self.0, &mut buffer[..], RecvFlags::empty())?;
            let mut rest = &buffer[..length];
            while !rest.is_empty() {
                let reply = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                match reply.message_type() {
                    NLMSG_DONE => return Ok(replies),
                    NLMSG_ERROR => {
                        let error = ErrorBuffer::new_checked(reply.payload());
                        return match error.map_err(io::Error::other)?.code() {
                            Some(code) => Err(io::Error::from_raw_os_error(-code.get())),
                            None => Ok(replies),
                        };
                    }
                    _ => replies.push(reply.payload().to_vec()),
                }
                rest = rest.get(reply.length().next_multiple_of(4) as usize..).unwrap_or_default();
            }
        }
    }
}
