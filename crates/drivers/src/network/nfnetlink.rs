//! Asking the kernel for the names of netfilter objects, when the host has no tool that could.
//! kube-proxy brings its own tools, so a host without them can still be full of its rules.

use std::io;

use rtnetlink::packet_core::{DefaultNla, Emitable, NLA_F_NET_BYTEORDER, NLM_F_DUMP, NlasIterator};
use rustix::io::Errno;
use rustix::net::netlink;

use super::raw_netlink::Socket;

/// `struct nfgenmsg`.
const FAMILY_HEADER: usize = 4;

pub fn nft_tables() -> Option<Vec<String>> {
    names(0x0a01, &[], 1).ok()
}

pub fn nft_chains() -> Option<Vec<String>> {
    names(0x0a04, &[], 3).ok()
}

pub fn ipsets() -> Option<Vec<String>> {
    let protocol_version = DefaultNla::new(1, vec![6]);
    let names_only = DefaultNla::new(6 | NLA_F_NET_BYTEORDER, 2_u32.to_be_bytes().into());
    names(0x0607, &[protocol_version, names_only], 2).ok()
}

/// Dumps one kind of object, and returns the attribute `wanted` of each. No other attribute is
/// parsed, so that one of a newer kernel, or of someone else's object, cannot fail the dump.
fn names(message: u16, attributes: &[DefaultNla], wanted: u16) -> io::Result<Vec<String>> {
    let mut request = vec![0; FAMILY_HEADER + attributes.buffer_len()];
    attributes.emit(&mut request[FAMILY_HEADER..]);
    let name = |body: &Vec<u8>| {
        let mut attributes = NlasIterator::new(body.get(FAMILY_HEADER..)?).flatten();
        let name = attributes.find(|attribute| attribute.kind() == wanted)?;
        Some(String::from_utf8_lossy(name.value()).trim_end_matches('\0').to_owned())
    };
    match Socket::open(netlink::NETFILTER)?.ask(message, NLM_F_DUMP, &request) {
        // The kernel lacks that part of netfilter, so it holds no such object.
        Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => Ok(Vec::new()),
        replies => Ok(replies?.iter().filter_map(name).collect()),
    }
}
