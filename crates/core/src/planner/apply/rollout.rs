//! A changed agent, endpoint or configuration, rolled out to the nodes one at a time.
//!
//! The cluster's stored configuration changes last. Until then it is what a joining host gets, and
//! what tells a second run that the rollout is unfinished.

use super::agents;
use super::inventory;
use super::inventory::{ListedHost, UnlistedNode};
use super::rolling::{Pace, check_members_can_restart};
use super::{Apply, ApplyFacts, PlanBuilder, in_cluster, names, on};
use crate::Kept;
use crate::base::words::list;
use crate::base::words::some_of;
use crate::config::AgentConfig;
use crate::config::hosts::{Role, Target};
use crate::fleet::NodeReport;
use crate::fleet::{ClusterReport, HostReport, Stage};
use crate::kube::HostPort;
use crate::plan::{After, Task};
use crate::planner::endpoint;
use crate::state::Rollout;
use crate::step::{Change, ClusterOrder, HostOrder};
use crate::{Problem, Refusal, problem};
use serde_json::Value;
use std::collections::BTreeMap;

pub(super) struct DesiredState {
    agent: AgentConfig,
    /// Set if it is not the cluster's yet.
    new_endpoint: Option<HostPort>,
    /// From what will be stored once the endpoint is set.
    pub change: Change,
    /// The KubeProxyConfiguration.
    pub proxy: Value,
}

impl DesiredState {
    pub fn of(apply: &Apply, cluster: &ClusterReport) -> Result<Self, Problem> {
        let (file, mut stored) = (&apply.file, cluster.stored.clone());
        let agent = file.lay_over_agent(&cluster.agent, &cluster.applied)?;
        agents::check(cluster, &agent)?;
        let wanted_endpoint = cluster.wanted(file)?.endpoint();
        let new_endpoint = wanted_endpoint.filter(|new| stored.endpoint().as_ref() != Some(new));
        if let Some(new) = &new_endpoint {
            endpoint::redirect(&mut stored.cluster, new);
        }
        let mut wanted = file.lay_over(&stored, cluster.port, &cluster.applied)?;
        // No rollout changes the version; an upgrade does.
        wanted.cluster["kubernetesVersion"] = stored.cluster["kubernetesVersion"].clone();
        stored.check_changes_to(&wanted)?;
        if stored.changes_to(&wanted).is_empty() {
            wanted = stored.clone();
        }
        let proxy = file.lay_over_proxy(&cluster.proxy, &wanted.read()?, &cluster.applied)?;
        Ok(Self { agent, new_endpoint, proxy, change: Change { stored, wanted, host: None } })
    }
}

/// Empty if the file cannot be rolled out at all, which the plan then says.
pub fn control_planes_to_reconfigure<'a>(
    apply: &Apply,
    hosts: &[ListedHost<'a>],
    cluster: &ClusterReport,
    facts: &ApplyFacts,
) -> Vec<(&'a Target, Change)> {
    let Ok(DesiredState { change, .. }) = DesiredState::of(apply, cluster) else {
        return Vec::new();
    };
    let is_due = |ListedHost { host, report }: &&ListedHost| {
        let applied = Rollout::in_force(report.rollout.as_ref(), &change.stored);
        let differs =
            *applied != change.wanted || !apply.own_changes(host, report, facts).is_empty();
        report.stage == Stage::Member && report.is_control_plane && differs
    };
    hosts
        .iter()
        .filter(is_due)
        .map(|it| {
            (&it.host.target, Change { host: Some(apply.settings_for(it.host)), ..change.clone() })
        })
        .collect()
}

/// Only for the faults that no earlier step could end, as it could a missing quorum.
pub(super) fn check_hosts_can_take_it(facts: &ApplyFacts) -> Result<(), Refusal> {
    use crate::Code::{CaKeyMissing, CertificateDamaged, DiskFull, MissingFile, StaticPodShadowed};
    let lasts = |it: &&Problem| {
        matches!(
            it.code,
            CaKeyMissing | CertificateDamaged | DiskFull | MissingFile | StaticPodShadowed
        )
    };
    let found = facts
        .reconfigure_checks
        .iter()
        .flat_map(|(name, all)| all.iter().filter(lasts).map(move |it| it.clone().of(name)));
    let found = Vec::from_iter(found);
    if found.is_empty() { Ok(()) } else { Err(Refusal(found)) }
}

/// Needs no health check and no API, since this host's change may be what broke the cluster.
pub(super) fn roll_back_unfinished(listed: &ListedHost) -> Option<Task> {
    let rollout = listed.report.rollout.as_ref().filter(|rollout| rollout.is_unverified())?;
    Some(on(&listed.host.target, HostOrder::RollBack(Box::new(rollout.applied.clone()))))
}

/// A node that misses a change would be assumed to have it, once the cluster has stored it.
fn check_none_is_missed(unlisted: &[UnlistedNode], change: &Change) -> Result<(), Problem> {
    let is_missed = |it: &&UnlistedNode| {
        let lines = change.stored.diff_to(&change.wanted, it.role == Role::ControlPlane);
        it.word.is_some() && !lines.is_empty()
    };
    let missed = names(unlisted.iter().filter(is_missed));
    if missed.is_empty() {
        return Ok(());
    }
    Err(problem!(
        InvalidConfig,
        "the change would miss nodes that the file does not list: {missed}"
    )
    .next("list them, as kubetide apply --export does; or remove them with --prune"))
}

/// The warning, if a restart takes the API down. `planes` counts those left once the dead are gone.
fn check_outage(planes: usize, change: &Change) -> Result<Option<String>, Problem> {
    let restarting = change.stored.restarts_for(&change.wanted, true);
    if restarting.contains(&"etcd") {
        check_members_can_restart(planes)?;
    }
    let is_alone = planes == 1 && restarting.contains(&"kube-apiserver");
    Ok(is_alone.then(|| "there is one control plane, so the API is down while it restarts".into()))
}

pub(super) type Member<'a> = (&'a Target, &'a HostReport);

impl PlanBuilder<'_> {
    pub(super) fn roll(&mut self, after: &After, desired: &DesiredState) -> Result<After, Problem> {
        let (facts, unlisted) = (self.facts, self.unlisted);
        if !self.apply.prune {
            check_none_is_missed(unlisted, &desired.change)?;
        }
        let listed = self.hosts_at(Stage::Member);
        let mut members = Vec::from_iter(listed.map(|listed| (&listed.host.target, listed.report)));
        let living = || unlisted.iter().filter(|it| !it.is_dead);
        let planes = inventory::reached(&self.apply.file, facts)
            .iter()
            .filter(|it| it.report.stage == Stage::Member && it.report.is_control_plane)
            .count()
            + living().filter(|it| it.role == Role::ControlPlane).count();
        self.plan.warnings.extend(check_outage(planes, &desired.change)?);

        let leaving =
            living().filter(|_| self.apply.prune).filter_map(|it| it.host(facts).known().copied());
        members.extend(leaving.filter(|(_, report)| report.stage == Stage::Member));
        members.sort_by_key(|(target, report)| {
            (!report.is_control_plane, !self.is_down(&target.name))
        });
        if desired.new_endpoint.is_some() && !self.apply.prune && living().next().is_some() {
            self.plan
                .warnings
                .push(format!("these nodes keep the old endpoint: {}", names(living())));
        }
        let installed = self.install_agents(after, &members, &desired.agent);
        let switched = self.switch(&installed, &members, desired);
        let rolled = self.reconfigure(&switched, planes > 1, &members, &desired.change);
        self.store(&rolled, desired)
    }

    /// Only once every node has the change.
    fn store(&mut self, after: &After, desired: &DesiredState) -> Result<After, Problem> {
        let Change { stored, wanted, .. } = &desired.change;
        let is_missed = |node: &&NodeReport| {
            self.facts.left_out.contains_key(&node.name)
                && !stored.diff_to(wanted, node.role == Role::ControlPlane).is_empty()
        };
        let missed = some_of(self.cluster.nodes.iter().filter(is_missed).map(|node| &node.name));
        if !missed.is_empty() {
            self.plan.kept.push(Kept::new(
                "the cluster's stored configuration",
                format!("this run leaves out {missed}"),
            ));
        }
        if !missed.is_empty() || self.apply.is_limited {
            return Ok(after.clone());
        }
        let followed = self.follow_with_addons(after, desired)?;
        let store = in_cluster(ClusterOrder::StoreConfig(Box::new(desired.change.clone())));
        Ok(self.plan.then(&followed, (stored != wanted).then_some(store)))
    }

    fn switch(&mut self, after: &After, members: &[Member], desired: &DesiredState) -> After {
        let (Some(endpoint), mut done) = (desired.change.stored.endpoint(), after.clone()) else {
            return after.clone();
        };
        let is_new = desired.new_endpoint.is_some();
        // The first to switch the cluster needs the name in every other server's certificate.
        for (target, _) in
            members.iter().filter(|(_, report)| is_new && report.is_control_plane).skip(1)
        {
            done = self.order(&done, target, HostOrder::AddName(endpoint.clone()), None);
        }
        for (target, _) in members {
            if is_new || self.cluster.node(&target.name).is_some_and(|node| node.is_switching) {
                done = self.order(&done, target, HostOrder::SetEndpoint(endpoint.clone()), None);
            }
        }
        done
    }

    fn reconfigure(
        &mut self,
        after: &After,
        has_peers: bool,
        members: &[Member],
        change: &Change,
    ) -> After {
        let (apply, facts) = (self.apply, self.facts);
        let listed = BTreeMap::from_iter(self.hosts.iter().map(|it| (it.name(), it.host)));
        let due = members.iter().filter_map(|(target, report)| {
            let applied = Rollout::in_force(report.rollout.as_ref(), &change.stored);
            let mut lines = applied.diff_to(&change.wanted, report.is_control_plane);
            lines.extend(
                listed
                    .get(&target.name)
                    .into_iter()
                    .flat_map(|host| apply.own_changes(host, report, facts)),
            );
            let restarting = list(applied.restarts_for(&change.wanted, report.is_control_plane));
            lines.extend((!restarting.is_empty()).then(|| format!("this restarts {restarting}")));
            (!lines.is_empty()).then(|| (*target, report.is_control_plane, lines.join("\n")))
        });
        let (planes, workers): (Vec<_>, Vec<_>) = due.partition(|(_, is_plane, _)| *is_plane);
        let (mut done, mut shown) = (after.clone(), String::new());
        for (hosts, pace) in
            [(planes, Pace::ControlPlanes { has_peers }), (workers, Pace::Batches(1))]
        {
            done = self.roll_through(
                &done,
                &hosts,
                |it| &it.0.name,
                pace,
                |builder, after, batch| {
                    let (target, _, why) = &batch[0];
                    let is_new = std::mem::replace(&mut shown, why.clone()) != *why;
                    let host = listed.get(&target.name).map(|host| apply.settings_for(host));
                    let order = HostOrder::Reconfigure(Box::new(Change { host, ..change.clone() }));
                    builder.order(after, target, order, is_new.then_some(why))
                },
            );
        }
        done
    }
}
