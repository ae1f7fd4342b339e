//! The framing of netlink, for the few requests outside the routing family.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with,
};

const HEADER: usize = 16;
const ERROR: u16 = 2;
const DONE: u16 = 3;

pub const DUMP: u16 = 0x301;
pub const ACKNOWLEDGED: u16 = 0x5;

pub struct Socket(OwnedFd);

impl Socket {
    pub fn open(protocol: Protocol) -> io::Result<Self> {
        let socket = socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            Some(protocol),
        )?;
        set_socket_timeout(&socket, Timeout::Recv, Some(Duration::from_secs(5)))?;
        Ok(Self(socket))
    }

    /// Sends one message, and returns the bodies of the replies.
    pub fn ask(&self, kind: u16, flags: u16, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut request = ((HEADER + body.len()) as u32).to_ne_bytes().to_vec();
        request.extend([kind, flags].into_iter().flat_map(u16::to_ne_bytes));
        request.resize(HEADER, 0);
        request.extend(body);
        send(&self.0, &request, SendFlags::empty())?;

        let (mut replies, mut buffer) = (Vec::new(), vec![0; 1 << 16]);
        loop {
            let (length, _) = recv(&self.0, &mut buffer[..], RecvFlags::empty())?;
            let mut rest = &buffer[..length];
            while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
                let length = (u32::from_ne_bytes([a, b, c, d]) as usize).max(HEADER);
                let body = rest.get(HEADER..length).unwrap_or_default();
                match (
                    u16::from_ne_bytes([e, f]),
                    body.first_chunk().map(|code| i32::from_ne_bytes(*code)),
                ) {
                    (DONE, _) | (ERROR, Some(0)) => return Ok(replies),
                    (ERROR, code) => {
                        return Err(io::Error::from_raw_os_error(-code.unwrap_or_default()));
                    }
                    _ => replies.push(body.to_vec()),
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}
