//! Asking the kernel for the names of netfilter objects, when the host has no program that could.
//! kube-proxy brings its own programs, so a host without them can still be full of its rules.

use std::io;
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with,
};

const HEADER: usize = 16;
/// `struct nfgenmsg`.
const FAMILY_HEADER: usize = 4;
const REQUEST_DUMP: u16 = 0x301;
const ERROR: u16 = 2;
const DONE: u16 = 3;

pub fn nft_tables() -> Option<Vec<String>> {
    names(0x0a01, &[], 1).ok()
}

pub fn nft_chains() -> Option<Vec<String>> {
    names(0x0a04, &[], 3).ok()
}

pub fn ipsets() -> Option<Vec<String>> {
    // Protocol version 6, then the flag that asks for names only, in network byte order.
    let request = [attribute(1, &[6]), attribute(0x4006, &2_u32.to_be_bytes())].concat();
    names(0x0607, &request, 2).ok()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// Dumps one kind of object, and returns the attribute `wanted` of each.
fn names(message: u16, attributes: &[u8], wanted: u16) -> io::Result<Vec<String>> {
    let protocol = Some(netlink::NETFILTER);
    let socket =
        socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
    set_socket_timeout(&socket, Timeout::Recv, Some(Duration::from_secs(5)))?;
    let mut request = ((HEADER + FAMILY_HEADER + attributes.len()) as u32).to_ne_bytes().to_vec();
    request.extend([message, REQUEST_DUMP].into_iter().flat_map(u16::to_ne_bytes));
    request.resize(HEADER + FAMILY_HEADER, 0);
    request.extend(attributes);
    send(&socket, &request, SendFlags::empty())?;

    let mut names = Vec::new();
    let mut buffer = vec![0; 1 << 16];
    loop {
        let (length, _) = recv(&socket, &mut buffer[..], RecvFlags::empty())?;
        let mut rest = &buffer[..length];
        while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
            let length = (u32::from_ne_bytes([a, b, c, d]) as usize).max(HEADER);
            match u16::from_ne_bytes([e, f]) {
                DONE => return Ok(names),
                // The kernel lacks that part of netfilter, so it holds no such object.
                ERROR if is_unsupported(rest) => return Ok(names),
                ERROR => return Err(io::Error::other("the kernel refused the request")),
                _ => names.extend(
                    rest.get(HEADER + FAMILY_HEADER..length).and_then(|body| find(body, wanted)),
                ),
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn is_unsupported(error: &[u8]) -> bool {
    let code =
        error.get(HEADER..).and_then(<[u8]>::first_chunk).map(|code| i32::from_ne_bytes(*code));
    code == Some(-rustix::io::Errno::INVAL.raw_os_error())
}

fn find(mut attributes: &[u8], wanted: u16) -> Option<String> {
    loop {
        let &[a, b, c, d] = attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b])).max(4);
        if u16::from_ne_bytes([c, d]) == wanted {
            let text = String::from_utf8_lossy(attributes.get(4..length)?);
            return Some(text.trim_end_matches('\0').to_owned());
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}
