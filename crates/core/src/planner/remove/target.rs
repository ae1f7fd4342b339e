//! Resolves a name, address or member ID to a machine. A Node and a member are one machine only
//! when both their name and their address agree; anything less is never guessed at.

use std::fmt;
use std::net::IpAddr;

use crate::base::words::list;
use crate::etcd::{Member, MemberId};
use crate::facts::Node;
use crate::kube::{MEMBER_ANNOTATION, NodeName};
use crate::{Problem, problem};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Target {
    /// Also set where the Node is gone, since its Lease or pods may not be.
    pub node: Option<NodeName>,
    pub member: Option<MemberId>,
}

pub fn is_same_machine(node: &Node, member: &Member) -> bool {
    // A member that is addressed by a DNS name has only its own name to go by.
    node.name.as_str() == member.name
        && member.address().is_none_or(|address| node.addresses.contains(&address))
}

struct Machine<'a> {
    node: Option<&'a Node>,
    member: Option<&'a Member>,
}

impl Machine<'_> {
    fn is_named_by(&self, word: &str) -> bool {
        let address = word.parse::<IpAddr>().ok();
        let is_id = |id: MemberId| word.parse() == Ok(id);
        let as_node = |node: &Node| {
            node.name.as_str().eq_ignore_ascii_case(word)
                || address.is_some_and(|address| node.addresses.contains(&address))
                || node
                    .annotations
                    .get(MEMBER_ANNOTATION)
                    .and_then(|id| id.parse().ok())
                    .is_some_and(is_id)
        };
        let as_member = |member: &Member| {
            member.name.eq_ignore_ascii_case(word)
                || address.is_some() && member.address() == address
                || is_id(member.id)
        };
        self.node.is_some_and(as_node) || self.member.is_some_and(as_member)
    }
}

impl fmt::Display for Machine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let node =
            self.node.map(|node| format!("the Node {} at {}", node.name, list(&node.addresses)));
        let member = self.member.map(|member| {
            format!(
                "the etcd member {} ({}) at {}",
                member.label(),
                member.id,
                list(&member.peer_urls)
            )
        });
        f.write_str(&node.into_iter().chain(member).collect::<Vec<_>>().join(" with "))
    }
}

pub fn resolve(word: &str, nodes: &[Node], members: &[Member]) -> Result<Target, Problem> {
    let with_node = nodes.iter().map(|node| Machine {
        node: Some(node),
        member: members.iter().find(|member| is_same_machine(node, member)),
    });
    let loose =
        members.iter().filter(|member| !nodes.iter().any(|node| is_same_machine(node, member)));
    let alone = |member| Machine { node: None, member: Some(member) };
    let machines = with_node.chain(loose.clone().map(alone));
    let mut named: Vec<_> =
        machines.filter(|machine| !word.is_empty() && machine.is_named_by(word)).collect();

    // Removing such a Node alone could leave its member behind under another name.
    if let [Machine { node: Some(node), member: None }] = named[..] {
        let shares_address = |member: &&Member| {
            member.address().is_some_and(|address| node.addresses.contains(&address))
        };
        named.extend(loose.filter(shares_address).map(alone));
    }
    let unclaimed =
        |name: &str| name.parse().ok().filter(|name| !nodes.iter().any(|node| node.name == *name));
    match &named[..] {
        [] => Ok(Target { node: unclaimed(word), member: None }),
        [Machine { node, member }] => Ok(Target {
            node: node.map(|node| node.name.clone()).or_else(|| unclaimed(&member.as_ref()?.name)),
            member: member.map(|member| member.id),
        }),
        several => Err(problem!(Usage, "{word} could mean more than one machine")
            .details(several.iter().map(ToString::to_string))
            .next("name a member by its ID, or a Node by a name or address that only it has")),
    }
}
