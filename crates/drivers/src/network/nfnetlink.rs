//! Asking the kernel for the names of netfilter objects, when the host has no program that could.
//! kube-proxy brings its own programs, so a host without them can still be full of its rules.

use std::io;

use rustix::io::Errno;
use rustix::net::netlink;

use super::raw_netlink::{DUMP, Socket};

/// `struct nfgenmsg`.
const FAMILY_HEADER: usize = 4;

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
    let request = [&[0; FAMILY_HEADER], attributes].concat();
    match Socket::open(netlink::NETFILTER)?.ask(message, DUMP, &request) {
        // The kernel lacks that part of netfilter, so it holds no such object.
        Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => Ok(Vec::new()),
        replies => Ok(replies?
            .iter()
            .filter_map(|body| find(body.get(FAMILY_HEADER..)?, wanted))
            .collect()),
    }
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
