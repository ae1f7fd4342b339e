//! `reboot`: each host is drained, patched and rebooted, while the others keep the cluster up.
//!
//! Each Node is marked until it is back in service, which is all that a second run needs to be told.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;

use super::apply::inventory::{self, ListedHost};
use super::apply::{ApplyFacts, rolling};
use crate::base::words::some_of;
use crate::config::ClusterFile;
use crate::config::hosts::Role;
use crate::fleet::{ClusterReport, Script, Stage};
use crate::kube::{NodeName, REBOOT_ANNOTATION};
use crate::node::NodeFacts;
use crate::node::restart::Restart;
use crate::plan::{After, Plan, Task};
use crate::step::{ClusterOrder, HostOrder, Overrides, RebootStep, RemoteStep};
use crate::{Kept, Refusal};

const PHASE: &str = "reboot";
const PENDING: &str = "pending";

pub struct Reboot {
    pub file: ClusterFile,
    pub script: Option<Script>,
    pub if_required: bool,
    pub batch_size: Option<NonZeroUsize>,
    pub overrides: Overrides,
}

#[derive(Default)]
pub struct RebootFacts {
    pub fleet: ApplyFacts,
    /// The hosts that need no reboot, where that is known before any script has run.
    pub current: BTreeSet<NodeName>,
    pub has_run: bool,
}

/// Those that an earlier run has left, or else all that need it.
pub fn due<'a>(reboot: &'a Reboot, facts: &'a RebootFacts) -> Vec<ListedHost<'a>> {
    let mut hosts = inventory::listed(&reboot.file, &facts.fleet);
    let node = |listed: &ListedHost| facts.fleet.cluster.known()?.node(listed.name());
    hosts.retain(|it| it.report.stage == Stage::Member && node(it).is_some() && !facts.has_run);
    let is_marked = |listed: &ListedHost| node(listed).is_some_and(|node| node.reboot.is_some());
    match hosts.iter().any(is_marked) {
        true => hosts.retain(is_marked),
        false => hosts.retain(|it| !facts.current.contains(it.name())),
    }
    hosts.sort_by_key(|it| {
        node(it).and_then(|node| node.reboot.as_ref()).is_none_or(|mark| mark == PENDING)
    });
    hosts
}

pub fn plan(reboot: &Reboot, facts: &RebootFacts) -> Result<Plan, Refusal> {
    let (fleet, hosts) = (&facts.fleet, due(reboot, facts));
    let cluster = fleet.cluster.known().ok_or_else(|| fleet.no_api())?;
    let mut problems =
        inventory::check_hosts(&inventory::reached(&reboot.file, fleet), Some(&cluster.ca));
    // It may be the host that an earlier run has rebooted, and the first failure stops all.
    problems.extend(
        fleet
            .failed()
            .map(|it| it.next("bring it back, or leave it out with --limit"))
            .chain(fleet.blocked.clone()),
    );
    let (planes, workers): (Vec<_>, Vec<_>) =
        hosts.iter().copied().partition(|it| it.host.role == Role::ControlPlane);
    problems.extend(
        rolling::check_members_can_restart(cluster.members.len())
            .err()
            .filter(|_| !planes.is_empty()),
    );
    if !problems.is_empty() {
        return Err(Refusal(problems));
    }
    let mut builder = Builder { plan: Plan::default(), reboot, cluster };
    builder.plan.kept.extend(
        (!facts.current.is_empty())
            .then(|| Kept::new(some_of(&facts.current), "no reboot is required")),
    );
    let has_peers = cluster.nodes.iter().filter(|node| node.role == Role::ControlPlane).count() > 1;
    if !planes.is_empty() && !has_peers {
        builder
            .plan
            .warnings
            .push("there is one control plane, so the API is down while it reboots".into());
    }
    if hosts.iter().any(|it| builder.mark_of(it).is_some()) {
        builder.plan.warnings.push(format!(
            "an earlier reboot goes on, with {}",
            some_of(hosts.iter().map(ListedHost::name))
        ));
    } else if !hosts.is_empty() {
        builder.mark(&After::START, "mark the Nodes as due for a reboot".into(), &hosts, |_| {
            Some(PENDING.into())
        });
    }
    for listed in planes {
        let cleared = if builder.has_rebooted(&listed) {
            builder.plan.end()
        } else {
            rolling::gate(&mut builder.plan, Some(cluster), listed.name())
        };
        builder.batch(&cleared, &[listed], has_peers && cluster.agent.moves_clients());
    }
    let all = cluster.nodes.iter().filter(|node| node.role == Role::Worker).count();
    let mut done = builder.plan.end();
    for batch in workers.chunks(rolling::batch_size(reboot.batch_size, all)) {
        done = builder.batch(&done, batch, false);
    }
    Ok(builder.plan)
}

struct Builder<'a> {
    plan: Plan,
    reboot: &'a Reboot,
    cluster: &'a ClusterReport,
}

impl Builder<'_> {
    fn batch(&mut self, after: &After, batch: &[ListedHost], hands_over: bool) -> After {
        let due = Vec::from_iter(batch.iter().copied().filter(|it| !self.has_rebooted(it)));
        let (names, mut drained) =
            (Vec::from_iter(due.iter().map(|it| it.name().clone())), after.clone());
        if !due.is_empty() {
            drained =
                self.mark(after, format!("{}: note the boot ID", some_of(&names)), &due, |it| {
                    it.report.boot_id.clone()
                });
            drained = self.in_cluster(
                &drained,
                ClusterOrder::Drain { names, to: None, overrides: self.reboot.overrides.clone() },
            );
        }
        batch
            .iter()
            .map(|listed| self.host(&drained, listed, hands_over))
            .fold(After::START, |all, one| all.and(&one))
    }

    fn host(&mut self, after: &After, listed: &ListedHost, hands_over: bool) -> After {
        let (name, mut done) = (|| listed.name().clone(), after.clone());
        let mut orders = Vec::new();
        if !self.has_rebooted(listed) {
            if hands_over {
                done = self.in_cluster(&done, ClusterOrder::HandOver { name: name() });
            }
            orders.extend(self.reboot.script.clone().map(HostOrder::RunScript));
            orders.push(HostOrder::Reboot { if_required: self.reboot.if_required });
        }
        // If no Node is Ready, the cluster has no pod network.
        orders.push(HostOrder::AwaitBoot {
            must_be_ready: self.cluster.nodes.iter().any(|node| node.ready),
        });
        done = self.plan.in_sequence(
            &done,
            PHASE,
            orders.into_iter().map(|it| RemoteStep::On(listed.host.target.clone(), it).into()),
        );
        if listed.host.role == Role::ControlPlane {
            done = self.in_cluster(&done, ClusterOrder::AwaitControlPlanes { after: name() });
        }
        done = self.in_cluster(&done, ClusterOrder::PutBack { name: name() });
        self.mark(&done, format!("{}: note that it is done", name()), &[*listed], |_| None)
    }

    fn mark_of(&self, listed: &ListedHost) -> Option<&String> {
        self.cluster.node(listed.name())?.reboot.as_ref()
    }

    fn has_rebooted(&self, listed: &ListedHost) -> bool {
        self.mark_of(listed)
            .is_some_and(|mark| mark != PENDING && Some(mark) != listed.report.boot_id.as_ref())
    }

    fn mark(
        &mut self,
        after: &After,
        what: String,
        hosts: &[ListedHost],
        value: impl Fn(&ListedHost) -> Option<String>,
    ) -> After {
        let values = hosts.iter().map(|it| (it.name().clone(), value(it))).collect();
        self.in_cluster(
            after,
            ClusterOrder::Annotate { what, key: REBOOT_ANNOTATION.into(), values },
        )
    }

    fn in_cluster(&mut self, after: &After, order: ClusterOrder) -> After {
        self.plan.then(after, [Task::new(PHASE, RemoteStep::InCluster(order))])
    }
}

/// On the host itself. `node` is unset once the reboot has been asked for.
pub fn here(node: Option<&NodeFacts>) -> Result<Plan, Refusal> {
    let mut plan = Plan::default();
    if let Some(node) = node {
        Restart::new(node, PHASE, "a reboot")
            .stopping_all(&mut plan, vec![RebootStep::Reboot.into()])?;
    }
    Ok(plan)
}
