//! Whether the cluster may go on without its other members. A network partition looks just
//! like their failure, and going on would cause a split brain.

use crate::base::words::list;
use crate::etcd::quorum::majority;
use crate::etcd::{Member, Port};
use crate::state::recovery::{HostState, Lost};
use crate::{Code, Problem, problem};

#[derive(Clone, Debug, PartialEq)]
pub struct Other {
    pub member: Member,
    pub seen: Reachability,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reachability {
    /// With its commit index, if it reported one.
    Running(Option<u64>),
    /// It does not run, but its kubelet does: it may only be between two crashes.
    MayRestart,
    /// Every connection was refused, by its host or by a firewall.
    Stopped,
    /// Holds the reason.
    Unreachable(String),
    /// This host has its address now.
    Replaced,
}

impl Reachability {
    /// From the member's client and peer ports, and its kubelet's.
    pub fn from_ports(etcd: &[Port], kubelet: &Port) -> Self {
        let silence = etcd.iter().chain([kubelet]).find_map(|port| match port {
            Port::Silent(reason) => Some(reason.clone()),
            Port::Open | Port::Closed => None,
        });
        match silence {
            _ if etcd.contains(&Port::Open) => Self::Running(None),
            _ if *kubelet == Port::Open => Self::MayRestart,
            Some(reason) => Self::Unreachable(reason),
            None if etcd.is_empty() => Self::Unreachable("it has no address".into()),
            None => Self::Stopped,
        }
    }
}

/// Adds the members at addresses that are new, and what is newly known of the others. A member's
/// data may have only its peer URL.
pub fn merge_members(known: &mut Vec<Member>, more: Vec<Member>) {
    for member in more {
        match known.iter_mut().find(|it| it.peer_urls == member.peer_urls) {
            Some(old) if !member.name.is_empty() => *old = member,
            Some(_) => {}
            None => known.push(member),
        }
    }
}

/// etcd before 3.5.20 never updates a member's entry in its database, so one that joined as a
/// learner stays a learner without a name there, long after its promotion.
pub(super) fn may_vote(member: &Member) -> bool {
    !member.learner || member.name.is_empty()
}

/// Nothing tells a refusal by a firewall from one by the host. So refusals are taken for proof
/// only from members that are too few for a quorum, even if they have dropped this host since.
fn could_have_quorum(unproven: usize, others: &[Other]) -> bool {
    let voters = others.iter().filter(|it| !it.member.learner && it.seen != Reachability::Replaced);
    unproven >= majority(voters.count())
}

fn is_named_by(member: &Member, word: &str) -> bool {
    member.name.eq_ignore_ascii_case(word)
        || member.address().is_some_and(|address| word.parse() == Ok(address))
        || word.parse() == Ok(member.id)
}

/// The members to go on without, or every reason not to.
pub(super) fn give_up(others: &[Other], powered_off: &[String]) -> Result<Vec<Lost>, Vec<Problem>> {
    const STOP: &str = "systemctl stop kubelet; pkill -x etcd";
    let (mut lost, mut problems, mut unsure) = (Vec::new(), Vec::new(), Vec::new());
    let is_member = |word: &str| others.iter().any(|other| is_named_by(&other.member, word));
    for word in powered_off {
        if !is_member(word) {
            let known = others.iter().map(|Other { member, .. }| {
                format!(
                    "{} ({}) is at {}",
                    member.display_name(),
                    member.id,
                    list(&member.peer_urls)
                )
            });
            let summary =
                format!("--powered-off names {word}, which is not one of the other etcd members");
            let next = match others.iter().any(|other| other.member.name.is_empty()) {
                true => "this host does not know every name; give such a member's address or ID",
                false => "give each member's name, address or ID",
            };
            problems.push(Problem::new(Code::Usage, summary).details(known).next(next));
        }
    }
    let is_named = |member: &Member| powered_off.iter().any(|word| is_named_by(member, word));
    let is_unproven = |it: &&Other| {
        it.seen == Reachability::Stopped && may_vote(&it.member) && !is_named(&it.member)
    };
    let may_be_firewalled = could_have_quorum(others.iter().filter(is_unproven).count(), others);
    for Other { member, seen } in others {
        let (name, is_named) = (member.display_name(), is_named(member));
        let host = match (seen, is_named) {
            (Reachability::Running(_), _) => {
                let despite = if is_named { ", although --powered-off names it" } else { "" };
                let problem = problem!(DataAtRisk, "the etcd member {name} is running{despite}")
                    .detail("a recover or restore that is under way on its host looks the same");
                problems.push(problem.next(format!("power it off, or run there: {STOP}")));
                continue;
            }
            (Reachability::MayRestart, false) => {
                let summary = format!("the kubelet of {name} runs, and may start its etcd again");
                problems.push(
                    Problem::new(Code::DataAtRisk, summary).next(format!("run there: {STOP}")),
                );
                continue;
            }
            (Reachability::Unreachable(reason), false) => {
                unsure.push((name, reason.as_str()));
                continue;
            }
            (Reachability::Stopped, false) if may_be_firewalled => {
                unsure.push((name, "it refuses every connection, but so may a firewall"));
                continue;
            }
            (Reachability::MayRestart, true) => HostState::KubeletRunning,
            (Reachability::Stopped, _) => HostState::KubeletStopped,
            (Reachability::Unreachable(_), true) | (Reachability::Replaced, _) => HostState::Off,
        };
        lost.push(Lost { member: member.clone(), host });
    }
    if !unsure.is_empty() {
        let names = || unsure.iter().map(|(name, _)| name.as_str());
        let is_unsure = |it: &&Other| names().any(|name| name == it.member.display_name());
        let due = Vec::from_iter(others.iter().filter(|it| is_named(&it.member) || is_unsure(it)));
        // Pasted on two survivors, such lists would make two clusters.
        let answering = due
            .iter()
            .filter(|it| !matches!(it.seen, Reachability::Unreachable(_) | Reachability::Replaced));
        let next = match list(answering.map(|it| it.member.display_name())) {
            on if on.is_empty() => {
                let all = Vec::from_iter(due.iter().map(|it| it.member.display_name())).join(",");
                format!("make sure that each is off, then pass --powered-off {all}")
            }
            on => format!(
                "something answers at {on}: choose one host to go on with, power off the others, and run this again there"
            ),
        };
        problems.push(
            problem!(DataAtRisk, "{} cannot be reached, but may still be running", list(names()))
                .details(unsure.iter().map(|(name, reason)| format!("{name}: {reason}")))
                .detail("if this host is only cut off, going on would split the cluster in two")
                .next(next),
        );
    }
    if problems.is_empty() { Ok(lost) } else { Err(problems) }
}
