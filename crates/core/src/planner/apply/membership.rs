//! Joins and removals. Dead nodes are removed first; a live one only after its replacement joins.

use super::inventory::{ListedHost, UnlistedNode};
use super::{PlanBuilder, check_has_endpoint, in_cluster, names};
use crate::config::hosts::Role;
use crate::fleet::Stage;
use crate::kube::{Host, HostPort, NodeName};
use crate::plan::After;
use crate::step::{ClusterOrder, HostOrder};
use crate::{Fact, Kept, Problem, problem};

const UNLISTED: &str = "the file does not list it";

impl<'a> PlanBuilder<'a> {
    fn newcomers(&self, role: Role) -> Vec<ListedHost<'a>> {
        let is_new =
            |listed: &ListedHost| listed.host.role == role && listed.report.stage != Stage::Member;
        self.hosts.iter().copied().filter(is_new).collect()
    }

    fn is_unlisted(&self, name: &NodeName) -> bool {
        self.unlisted.iter().any(|it| it.name == *name)
    }

    pub(super) fn check_membership(&mut self, endpoint: Option<HostPort>) -> Result<(), Problem> {
        let unlisted = self.unlisted;
        let adds_plane = !self.newcomers(Role::ControlPlane).is_empty();
        check_has_endpoint(adds_plane, endpoint.is_some())?;
        let has_listed_name = |it: &&UnlistedNode| it.word.is_some() && self.is_listed(&it.name);
        if let Some(UnlistedNode { name, .. }) =
            unlisted.iter().filter(has_listed_name).find(|it| !it.is_dead)
        {
            return Err(problem!(Conflict, "another machine is running as the node {name}")
                .next("give the new host another name"));
        }
        let mut staying = self.apply.powered_off.iter().filter(|name| !self.is_unlisted(name));
        if let Some(name) = staying.find(|it| self.is_listed(it) || self.cluster.node(it).is_some())
        {
            return Err(problem!(Usage, "--powered-off names {name}, which is not being removed"));
        }
        let has_endpoint = |it: &&UnlistedNode| {
            let own = it.target.as_ref().map(|target| Host::Ip(target.address));
            own.is_some() && own.as_ref() == endpoint.as_ref().map(|endpoint| &endpoint.host)
        };
        if let Some(UnlistedNode { name, .. }) =
            unlisted.iter().find(has_endpoint).filter(|_| self.apply.prune)
        {
            return Err(problem!(
                OutageRisk,
                "the cluster's endpoint is the address of {name}, which is to be removed"
            )
            .next("give the file a floatingAddress, and make that its controlPlaneEndpoint"));
        }
        if self.apply.prune {
            return Ok(());
        }
        let blocks = |it: &&UnlistedNode| {
            has_listed_name(it) || adds_plane && it.is_dead && it.role == Role::ControlPlane
        };
        if unlisted.iter().any(|it| blocks(&it)) {
            let dead = names(unlisted.iter().filter(blocks));
            return Err(problem!(
                Unhealthy,
                "dead nodes that the file does not list are in the way: {dead}"
            )
            .next("to remove them, pass --prune"));
        }
        let why = format!("{UNLISTED}, and --prune was not given");
        self.plan
            .kept
            .extend(unlisted.iter().map(|it| Kept::new(format!("the node {}", it.name), &why)));
        Ok(())
    }

    /// The old etcd members of reinstalled hosts count as dead, and need no `--prune`.
    pub(super) fn remove_dead(&mut self, after: &After) -> After {
        let (cluster, mut done) = (self.cluster, after.clone());
        for listed in self.hosts_at(Stage::Blank) {
            for old in cluster.members.iter().filter(|old| listed.is_at(old) && !old.is_healthy) {
                let (name, word) = (listed.name().clone(), old.member.id.to_string());
                let overrides = self.apply.overrides.clone();
                let order = ClusterOrder::Remove { name, word, keep_node: true, overrides };
                done = self
                    .plan
                    .then(&done, [in_cluster(order).because("the host at its address is blank")]);
            }
        }
        let back = cluster.departures.keys().filter(|name| !self.is_unlisted(name)).cloned();
        let notes = back.map(|name| ClusterOrder::NoteDeparture { name, address: None });
        self.plan.then(&After::START, Vec::from_iter(notes.map(in_cluster)));
        for unlisted_node in self.leaving(Role::ControlPlane, true) {
            done = self.depart(&done, unlisted_node);
        }
        // A dead worker holds nothing up, unless a new host needs its name.
        let mut all = done.clone();
        for unlisted_node in self.leaving(Role::Worker, true) {
            let gone = self.depart(&done, unlisted_node);
            if self.is_listed(&unlisted_node.name) {
                all = all.and(&gone);
            }
        }
        all
    }

    /// Old workers go last, when their pods have somewhere to go.
    pub(super) fn replace(&mut self, after: &After) {
        let cluster = self.cluster;
        let [old_planes, old_workers] =
            [Role::ControlPlane, Role::Worker].map(|role| self.leaving(role, false));
        let has_network = cluster.nodes.iter().any(|node| node.ready);
        let await_ready =
            |builder: &mut Self, joined: &After, listed: ListedHost, is_successor: bool| {
                let order = ClusterOrder::AwaitReady { name: listed.name().clone() };
                builder.plan.then(joined, (is_successor && has_network).then(|| in_cluster(order)))
            };
        // An earlier run may have ended between a join and this wait.
        let (mut planes_ready, mut workers_ready) = (after.clone(), after.clone());
        for listed in self.hosts_at(Stage::Member) {
            let (point, old) = match listed.host.role {
                Role::ControlPlane => (&mut planes_ready, &old_planes),
                Role::Worker => (&mut workers_ready, &old_workers),
            };
            let is_unready = cluster.node(listed.name()).is_some_and(|node| !node.ready);
            *point = await_ready(self, point, listed, is_unready && !old.is_empty());
        }
        let mut joins = after.clone();
        for listed in self.newcomers(Role::Worker) {
            let joined = self.join(after, listed, cluster.port);
            joins = joins.and(&joined);
            workers_ready =
                workers_ready.and(&await_ready(self, &joined, listed, !old_workers.is_empty()));
        }
        // Until it has its balancer, a joining worker depends on one control plane.
        if !old_planes.is_empty()
            && cluster.stored.endpoint().is_some_and(|it| it.is_local_endpoint())
        {
            planes_ready = planes_ready.and(&joins);
        }
        let new_planes = self.newcomers(Role::ControlPlane);
        let surplus = old_planes.len().saturating_sub(new_planes.len());
        let mut old_planes = old_planes.into_iter();
        for old in old_planes.by_ref().take(surplus) {
            planes_ready = self.depart(&planes_ready, old);
        }
        for listed in new_planes {
            planes_ready = self.join(&planes_ready, listed, cluster.port);
            if let Some(old) = old_planes.next() {
                let ready = await_ready(self, &planes_ready, listed, true);
                planes_ready = self.depart(&ready, old);
            }
        }
        if !old_workers.is_empty() && self.facts.failed().next().is_some() {
            let why = "a worker of the file has failed, which may be its replacement";
            self.plan.kept.extend(
                old_workers.iter().map(|it| Kept::new(format!("the node {}", it.name), why)),
            );
            return;
        }
        old_workers
            .into_iter()
            .fold(planes_ready.and(&workers_ready), |done, old| self.depart(&done, old));
    }

    fn leaving(&self, role: Role, dead: bool) -> Vec<&'a UnlistedNode> {
        let is_due = |it: &&UnlistedNode| self.apply.prune && it.role == role && it.is_dead == dead;
        self.unlisted.iter().filter(is_due).collect()
    }

    fn depart(&mut self, after: &After, unlisted_node: &UnlistedNode) -> After {
        let UnlistedNode { name, word, .. } = unlisted_node;
        let overrides = self.apply.overrides_for(name);
        let why = if unlisted_node.is_dead {
            format!("it is down, and {UNLISTED}")
        } else {
            UNLISTED.into()
        };
        let remove = word.clone().map(|word| {
            let (name, overrides) = (name.clone(), overrides.clone());
            in_cluster(ClusterOrder::Remove { name, word, keep_node: false, overrides })
                .because(&why)
        });
        let note =
            |address| in_cluster(ClusterOrder::NoteDeparture { name: name.clone(), address });
        let is_noted = self.cluster.departures.contains_key(name);
        let host = unlisted_node.host(self.facts);
        if let (Fact::Unknown(why), Some(target)) = (&host, &unlisted_node.target) {
            self.plan.warnings.push(format!(
                "{target} will not be reset: {why}. Before it is used again, run there: kubetide reset"
            ));
        }
        let Some((target, report)) = host.known() else {
            let removed = self.plan.then(after, remove);
            return self.plan.then(&removed, is_noted.then(|| note(None)));
        };
        let noted = self.plan.then(after, (!is_noted).then(|| note(Some(target.address))));
        // Only a control plane has the credentials to do both halves in the right order by itself.
        let leaves_by_itself = report.has_admin_conf
            && report.is_control_plane
            && report.name.as_ref() == Some(name)
            && (report.stage == Stage::Resetting || !unlisted_node.is_dead);
        let left = if leaves_by_itself && word.is_some() {
            self.order(&noted, target, HostOrder::Leave(overrides), Some(&why))
        } else {
            let removed = self.plan.then(&noted, remove);
            self.order(&removed, target, HostOrder::Reset, None)
        };
        self.plan.then(&left, [note(None)])
    }
}
