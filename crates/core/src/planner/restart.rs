//! `restart`, and any command that a workstation runs on one host after the other.

use std::fmt;
use std::str::FromStr;

use super::apply::{ApplyFacts, inventory, on, rolling};
use crate::base::words::list;
use crate::config::ClusterFile;
use crate::config::hosts::Role;
use crate::fleet::Stage;
use crate::kube::Component;
use crate::node::NodeFacts;
use crate::node::restart::{Action, Restart, Target};
use crate::plan::Plan;
use crate::step::HostOrder;
use crate::{Problem, Refusal, problem};

const KUBELET: &str = "kubelet";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restartable {
    Pod(Component),
    Kubelet,
}

impl FromStr for Restartable {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let pod = Component::ALL
            .into_iter()
            .find(|it| it.name() == text || it.name().strip_prefix("kube-") == Some(text));
        pod.map(Self::Pod)
            .or((text == KUBELET).then_some(Self::Kubelet))
            .ok_or_else(|| problem!(Usage, "it is not one of {}, {KUBELET}", list(Component::ALL)))
    }
}

impl fmt::Display for Restartable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if let Self::Pod(component) = self { component.name() } else { KUBELET })
    }
}

pub fn plan(which: Restartable, node: &NodeFacts, has_restarted: bool) -> Result<Plan, Refusal> {
    let (mut plan, mut restart) =
        (Plan::default(), Restart::new(node, "restart", format!("restart {which}")));
    restart.verifies = !restart.awaits_peers();
    match which {
        _ if has_restarted => {}
        Restartable::Kubelet => {
            drop(restart.add(&mut plan, [restart.kubelet(node.object.is_known())]))
        }
        Restartable::Pod(component) => {
            let manifest = node
                .manifest(component)
                .ok_or_else(|| problem!(WrongRole, "this host does not run {component}"))?;
            restart.run(&mut plan, vec![Target::new(component, manifest, Action::Restart)])?;
        }
    }
    restart.finish(&mut plan, None);
    if !restart.verifies && which != Restartable::Kubelet {
        plan.unchecked.push(
            problem!(QuorumLost, "{which} was restarted, but etcd has no quorum")
                .next("kubetide doctor"),
        );
    }
    Ok(plan)
}

/// One command for the control planes, each once the others are healthy, and then perhaps the workers.
pub struct InTurn {
    pub order: HostOrder,
    pub with_workers: bool,
    /// For every control plane first, if the API is down.
    pub first_aid: Option<HostOrder>,
}

pub fn in_turn(
    command: &InTurn,
    file: &ClusterFile,
    facts: &ApplyFacts,
    has_run: bool,
) -> Result<Plan, Refusal> {
    let (mut plan, cluster, mut hosts) =
        (Plan::default(), facts.cluster.known(), inventory::listed(file, facts));
    let problems = inventory::check_hosts(&hosts, cluster.map(|it| &it.ca[..]));
    if !problems.is_empty() {
        return Err(Refusal(problems));
    }
    hosts.retain(|it| {
        it.report.stage == Stage::Member
            && (command.with_workers || it.host.role == Role::ControlPlane)
    });
    if hosts.is_empty() {
        return Err(problem!(NotFound, "no host that this applies to is in a cluster").into());
    }
    plan.unchecked.extend(facts.failed().filter(|_| command.with_workers));
    if has_run {
        return Ok(plan);
    }
    hosts.sort_by_key(|it| {
        (
            it.host.role,
            cluster.and_then(|cluster| cluster.node(it.name())).is_none_or(|node| !node.is_down),
        )
    });
    if let Some(order) = command.first_aid.as_ref().filter(|_| cluster.is_none()) {
        plan.then(&plan.end(), hosts.iter().map(|it| on(&it.host.target, order.clone())));
    }
    let mut done = plan.end();
    for listed in hosts {
        if listed.host.role == Role::ControlPlane {
            done = rolling::gate(&mut plan, cluster, listed.name());
        }
        done = plan.then(&done, [on(&listed.host.target, command.order.clone())]);
    }
    Ok(plan)
}
