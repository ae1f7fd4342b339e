//! Matches the file's hosts to the cluster's nodes, and finds unlisted nodes and conflicts.

use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::net::IpAddr;

use super::ApplyFacts;
use crate::config::ClusterFile;
use crate::config::hosts::{Listed, Role, Target};
use crate::fleet::{ClusterReport, HostReport, MemberReport, NodeReport, Stage};
use crate::kube::{CaPin, NodeName};
use crate::{Code, Fact, Problem, problem};

/// A host of the file, with its report.
#[derive(Clone, Copy)]
pub struct ListedHost<'a> {
    pub host: &'a Listed,
    pub report: &'a HostReport,
}

impl ListedHost<'_> {
    pub fn name(&self) -> &NodeName {
        &self.host.target.name
    }

    pub fn has(&self, address: IpAddr) -> bool {
        self.host.target.address == address || self.report.addresses.contains(&address)
    }

    /// A reinstalled host still owns its old Node.
    fn owns(&self, node: &NodeReport) -> bool {
        let is_successor =
            || node.role == self.host.role && node.addresses.iter().any(|it| self.has(*it));
        node.name == *self.name() && (self.report.has_joined() || is_successor())
    }

    /// What is wrong with a host that is in the cluster, and that no step of `apply` fixes.
    pub fn health_problem(&self, cluster: &ClusterReport) -> Option<Problem> {
        let node = cluster.node(self.name()).filter(|_| self.report.stage == Stage::Member)?;
        let votes = |it: &MemberReport| self.is_at(it) && it.is_healthy && !it.member.learner;
        let has_member = self.report.is_control_plane && !cluster.members.is_empty();
        let text = if has_member && !cluster.members.iter().any(votes) {
            "it has no healthy etcd member"
        } else {
            node.is_silent.then_some("its kubelet has stopped posting node status")?
        };
        let problem = Problem::new(Code::Unhealthy, text).of(&self.host.target);
        Some(problem.next("run there: kubetide doctor"))
    }

    pub fn is_at(&self, MemberReport { member, .. }: &MemberReport) -> bool {
        member.address().map_or(member.name == self.name().as_str(), |address| self.has(address))
    }
}

/// A node that the file does not list.
#[derive(Clone, Debug)]
pub struct UnlistedNode {
    pub name: NodeName,
    /// The argument for `remove`. `None` once it is out of the cluster.
    pub word: Option<String>,
    /// Where its host can be reached, unless a host of the file has that address now.
    pub target: Option<Target>,
    pub role: Role,
    pub is_dead: bool,
}

impl UnlistedNode {
    /// The report of the host at its address, if that still is its host.
    pub fn host<'a>(&'a self, facts: &'a ApplyFacts) -> Fact<(&'a Target, &'a HostReport)> {
        let Some((target, report)) =
            self.target.as_ref().and_then(|it| Some((it, facts.unlisted.get(&it.address)?)))
        else {
            return Fact::Absent;
        };
        let ca = facts.cluster.known().map_or(&[][..], |cluster| &cluster.ca);
        match report {
            Fact::Known(report) if report.stage == Stage::Blank => Fact::Absent,
            Fact::Known(report) if report.stage == Stage::Resetting && report.ca.is_empty() => {
                Fact::Known((target, report))
            }
            Fact::Known(report) if !report.is_of(ca) => {
                Fact::Unknown("the host at that address is in another cluster".into())
            }
            Fact::Known(HostReport { name: Some(name), stage: Stage::Member, .. })
                if *name != self.name =>
            {
                Fact::Unknown(format!("the host at that address is {name}"))
            }
            Fact::Known(report) => Fact::Known((target, report)),
            Fact::Unknown(why) => Fact::Unknown(why.clone()),
            Fact::Absent => Fact::Absent,
        }
    }
}

/// Those that this run may change.
pub fn listed<'a>(file: &'a ClusterFile, facts: &'a ApplyFacts) -> Vec<ListedHost<'a>> {
    let mut hosts = reached(file, facts);
    hosts.retain(|listed| !facts.left_out.contains_key(listed.name()));
    hosts
}

pub fn reached<'a>(file: &'a ClusterFile, facts: &'a ApplyFacts) -> Vec<ListedHost<'a>> {
    let pair =
        |host: &'a Listed| Some(ListedHost { host, report: facts.hosts.get(&host.target.name)? });
    file.hosts.iter().filter_map(pair).collect()
}

pub fn unlisted(
    file: &ClusterFile,
    hosts: &[ListedHost],
    cluster: &ClusterReport,
) -> Vec<UnlistedNode> {
    let (seen, addresses) = (
        BTreeMap::from_iter(hosts.iter().map(|listed| (listed.name(), listed))),
        BTreeSet::from_iter(
            file.hosts
                .iter()
                .map(|it| &it.target.address)
                .chain(hosts.iter().flat_map(|it| &it.report.addresses)),
        ),
    );
    let is_listed = |address: &IpAddr| addresses.contains(address);
    // A host that this run leaves out is still the file's.
    let names = BTreeSet::from_iter(file.hosts.iter().map(|host| &host.target.name));
    let is_owned = |node: &NodeReport| {
        seen.get(&node.name).map_or(names.contains(&node.name), |listed| listed.owns(node))
    };
    let unlisted_node =
        |name: &NodeName, word, address: Option<IpAddr>, role, is_dead: bool| UnlistedNode {
            target: (address.filter(|address| !is_listed(address))).map(|address| Target {
                name: name.clone(),
                address,
                ssh: file.ssh.clone(),
            }),
            is_dead: is_dead || address.as_ref().is_some_and(is_listed),
            name: name.clone(),
            word,
            role,
        };
    let is_of = |node: &NodeReport, it: &MemberReport| node.name.as_str() == it.member.name;
    let mut found = Vec::new();
    for node in cluster.nodes.iter().filter(|node| !is_owned(node)) {
        let member = cluster.members.iter().find(|member| is_of(node, member));
        let is_dead = node.is_silent || member.is_some_and(|member| !member.is_healthy);
        let address = member.and_then(|it| it.member.address()).or(node.addresses.first().copied());
        found.push(unlisted_node(
            &node.name,
            Some(node.name.to_string()),
            address,
            node.role,
            is_dead,
        ));
    }
    for loose in cluster.members.iter().filter(|member| {
        !cluster.nodes.iter().any(|node| is_of(node, member))
            && !hosts.iter().any(|listed| listed.is_at(member))
    }) {
        let MemberReport { member, is_healthy } = loose;
        let (id, is_dead) = (member.id.to_string(), !is_healthy || member.learner);
        found.extend(member.name.parse().or_else(|_| id.parse()).ok().map(|name: NodeName| {
            unlisted_node(&name, Some(id), member.address(), Role::ControlPlane, is_dead)
        }));
    }
    for (name, address) in &cluster.departures {
        let is_back = hosts.iter().any(|listed| listed.name() == name && listed.has(*address));
        if !is_back && !found.iter().any(|other| other.name == *name) {
            found.push(unlisted_node(name, None, Some(*address), Role::Worker, true));
        }
    }
    found
}

/// Conflicts that keep the file's hosts from being one cluster, for `apply` and `destroy` alike.
pub fn check_hosts(hosts: &[ListedHost], ca: Option<&[CaPin]>) -> Vec<Problem> {
    let joined = || hosts.iter().filter(|listed| listed.report.has_joined());
    let with_ca = || joined().filter(|listed| !listed.report.ca.is_empty());
    // Where they disagree, the majority's CA is taken for the cluster's.
    let agreeing =
        |one: &&ListedHost| with_ca().filter(|other| other.report.is_of(&one.report.ca)).count();
    let ca =
        ca.or_else(|| with_ca().rev().max_by_key(agreeing).map(|listed| &listed.report.ca[..]));
    let mut problems = Vec::new();
    for listed @ ListedHost { host, report } in joined() {
        let problem = match (&report.name, ca) {
            (_, Some(ca)) if !report.ca.is_empty() && !report.is_of(ca) => {
                problem!(Conflict, "it belongs to another cluster")
                    .detail(format!("its CA is {}", report.ca[0]))
                    .next("take it out of the file; or to move it, run there: kubetide reset")
            }
            (Some(name), _) if name != listed.name() => {
                problem!(Conflict, "it is the node {name}").next("give it that name in the file")
            }
            _ if report.role() != host.role => problem!(
                WrongRole,
                "it has the role {}, which cannot change in place",
                report.role()
            )
            .next("take it out of the file, apply with --prune, and list it again"),
            _ => continue,
        };
        problems.push(problem.of(&host.target));
    }
    let mut earlier = BTreeMap::<IpAddr, &ListedHost>::new();
    for listed in hosts {
        let address = listed.host.target.address;
        let same = listed
            .report
            .addresses
            .iter()
            .filter_map(|it| earlier.get(it).copied())
            .find(|other| other.has(address));
        earlier.insert(address, listed);
        problems.extend(same.map(|other| {
            problem!(
                InvalidConfig,
                "{} and {} are the same machine",
                other.host.target,
                listed.host.target
            )
        }));
    }
    problems
}
