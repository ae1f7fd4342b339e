//! Netfilter's netlink. kube-proxy brings its own tools, so a host without them can still be full
//! of its rules.

use std::io;

use rtnetlink::packet_core::{
    DefaultNla, Emitable, NLA_F_NET_BYTEORDER, NLM_F_ACK, NLM_F_DUMP, NlasIterator,
};
use rustix::io::Errno;
use rustix::net::netlink;

use super::raw_netlink::Socket;

/// `struct nfgenmsg`.
const FAMILY_HEADER: usize = 4;

/// The body of a request or a reply. An attribute is parsed only when it is asked for, so that one
/// of a newer kernel, or of someone else's object, cannot fail a dump.
pub struct Message(Vec<u8>);

impl Message {
    pub fn new(family: u8, attributes: &[DefaultNla]) -> Self {
        let mut body = vec![0; FAMILY_HEADER + attributes.buffer_len()];
        body[0] = family;
        attributes.emit(&mut body[FAMILY_HEADER..]);
        Self(body)
    }

    pub fn family(&self) -> u8 {
        self.0.first().copied().unwrap_or_default()
    }

    pub fn value(&self, kind: u16) -> Option<Vec<u8>> {
        let mut attributes = NlasIterator::new(self.0.get(FAMILY_HEADER..)?).flatten();
        Some(attributes.find(|attribute| attribute.kind() == kind)?.value().to_vec())
    }

    pub fn text(&self, kind: u16) -> Option<String> {
        self.value(kind).as_deref().map(c_string)
    }
}

pub fn c_string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned()
}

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

/// Dumps one kind of object, and returns the attribute `wanted` of each.
fn names(kind: u16, attributes: &[DefaultNla], wanted: u16) -> io::Result<Vec<String>> {
    Ok(dump(kind, &Message::new(0, attributes))?.iter().filter_map(|it| it.text(wanted)).collect())
}

pub fn dump(kind: u16, request: &Message) -> io::Result<Vec<Message>> {
    match Socket::open(netlink::NETFILTER).and_then(|it| it.ask(kind, NLM_F_DUMP, &request.0)) {
        // The kernel lacks that part of netfilter, so it holds no such object.
        Err(error)
            if matches!(
                Errno::from_io_error(&error),
                Some(Errno::INVAL | Errno::PROTONOSUPPORT)
            ) =>
        {
            Ok(Vec::new())
        }
        replies => Ok(replies?.into_iter().map(Message).collect()),
    }
}

/// nftables takes changes only in a batch, which must fit into one datagram.
pub fn commit(kind: u16, changes: &[Message]) -> io::Result<()> {
    const BEGIN: u16 = 0x10;
    const END: u16 = 0x11;
    const NFTABLES: &[u8] = &[0, 0, 0, 10];
    for batch in changes.chunks(100) {
        // Any that fails is answered, and before the last is.
        let flags = |index| if index + 1 == batch.len() { NLM_F_ACK } else { 0 };
        let changes = batch.iter().enumerate().map(|(index, it)| (kind, flags(index), &it.0[..]));
        let messages =
            [(BEGIN, 0, NFTABLES)].into_iter().chain(changes).chain([(END, 0, NFTABLES)]);
        Socket::open(netlink::NETFILTER)?.ask_all(messages)?;
    }
    Ok(())
}
