//! nftables, through netlink: a host's `nft` may be missing, or so old that it crashes on the sets
//! that kube-proxy's has made.

use std::io;

use kubetide_core::Problem;
use kubetide_core::network::{NftRule, NftTable, known};
use rtnetlink::packet_core::DefaultNla;

use super::kernel;
use super::nfnetlink::{self, Message};

const GET_TABLE: u16 = 0x0a01;
const DELETE_TABLE: u16 = 0x0a02;
const GET_RULE: u16 = 0x0a07;
const DELETE_RULE: u16 = 0x0a08;

/// The attributes of a table or a rule.
const TABLE: u16 = 1;
const CHAIN: u16 = 2;
const HANDLE: u16 = 3;
const USER_DATA: u16 = 7;

const FAMILIES: [(u8, &str); 6] =
    [(1, "inet"), (2, "ip"), (3, "arp"), (5, "netdev"), (7, "bridge"), (10, "ip6")];

pub fn observe() -> Result<Option<Vec<NftTable>>, Problem> {
    Ok(Some(tables()?).filter(|tables| !tables.is_empty()))
}

pub fn delete_tables(planned: &[NftTable]) -> Result<(), Problem> {
    let found = tables()?.into_iter().filter(|table| planned.contains(table));
    let deletions = Vec::from_iter(found.map(|table| about(&table, [])));
    nfnetlink::commit(DELETE_TABLE, &deletions).map_err(kernel("delete nftables tables"))
}

pub fn delete_rules(planned: &NftTable) -> Result<(), Problem> {
    let delete = || {
        let found = rules(planned)?.into_iter().filter(|rule| planned.rules.contains(rule));
        let deletions = found.map(|NftRule { chain, handle, .. }| {
            about(
                planned,
                [text(CHAIN, &chain), DefaultNla::new(HANDLE, handle.to_be_bytes().into())],
            )
        });
        nfnetlink::commit(DELETE_RULE, &Vec::from_iter(deletions))
    };
    delete().map_err(kernel(format!("delete rules of the nftables table {planned}")))
}

/// Only the CNI plugins' tables come with their rules.
fn tables() -> Result<Vec<NftTable>, Problem> {
    let list = || {
        let mut tables = Vec::new();
        for found in nfnetlink::dump(GET_TABLE, &Message::new(0, &[]))? {
            let family = FAMILIES.iter().find(|(number, _)| *number == found.family());
            let Some(((_, family), name)) = family.zip(found.text(TABLE)) else { continue };
            let mut table = NftTable { family: (*family).into(), name, rules: Vec::new() };
            if known::CNI_NFT_TABLES.contains(&table.name.as_str()) {
                table.rules = rules(&table)?;
            }
            tables.push(table);
        }
        Ok(tables)
    };
    list().map_err(kernel("list the nftables tables"))
}

/// Those that have a comment, which is how a plugin says whose they are.
fn rules(table: &NftTable) -> io::Result<Vec<NftRule>> {
    let rule = |found: &Message| {
        Some(NftRule {
            chain: found.text(CHAIN)?,
            handle: u64::from_be_bytes(found.value(HANDLE)?.try_into().ok()?),
            comment: comment(&found.value(USER_DATA)?)?,
        })
    };
    Ok(nfnetlink::dump(GET_RULE, &about(table, []))?.iter().filter_map(rule).collect())
}

/// User data is a list of type, length and value, in which a comment has the type 0.
fn comment(user_data: &[u8]) -> Option<String> {
    let ([kind, length], rest) = user_data.split_first_chunk()?;
    let (value, rest) = rest.split_at_checked((*length).into())?;
    if *kind == 0 { Some(nfnetlink::c_string(value)) } else { comment(rest) }
}

fn about(table: &NftTable, more: impl IntoIterator<Item = DefaultNla>) -> Message {
    let family = FAMILIES.iter().find(|(_, name)| *name == table.family).map_or(0, |it| it.0);
    Message::new(family, &Vec::from_iter([text(TABLE, &table.name)].into_iter().chain(more)))
}

fn text(kind: u16, value: &str) -> DefaultNla {
    DefaultNla::new(kind, format!("{value}\0").into())
}
