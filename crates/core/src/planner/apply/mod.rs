//! `apply`: the hosts and the cluster come to match a file.
//!
//! Every step is a whole operation on one host, which can be repeated and has its own refusals.
//! What is decided here is which of them are due, and in what order.

mod addons;
mod agents;
mod check;
pub mod drift;
mod host_settings;
pub mod install_kubelet;
pub mod inventory;
mod marks;
mod membership;
mod moves;
mod placement;
pub mod preparation;
pub mod reconfigure;
pub mod restore;
pub mod rolling;
mod rollout;
pub mod upgrade;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use inventory::{ListedHost, UnlistedNode};
use upgrade::{Backlog, is_behind};

use crate::base::words::{list, some_of};
use crate::bundle::Index;
use crate::config::applied::Applied;
use crate::config::hosts::{Role, Target};
use crate::config::maintenance::Maintenance;
use crate::config::sources::Registry;
use crate::config::{ClusterFile, ManifestEdits};
use crate::fleet::objects::Manifest;
use crate::fleet::rotation::Rotation;
use crate::fleet::{ClusterReport, HostReport, Needs, Script, Stage};
use crate::kube::Checksum;
use crate::kube::{HostPort, KubernetesVersion, NodeName};
use crate::plan::{After, Plan, Task};
use crate::state::SavedFile;
use crate::step::{ClusterOrder, HostOrder, KubeletInstall, Overrides, RemoteStep};
use crate::{Fact, Problem, Refusal, problem};

pub use rollout::control_planes_to_reconfigure;

const PHASE: &str = "apply";

#[derive(Clone, Debug)]
pub struct Apply {
    pub file: ClusterFile,
    pub objects: Vec<Manifest>,
    pub bundle: Option<Index>,
    /// With their CAs and passwords read.
    pub registries: Option<Vec<Registry>>,
    /// The file's, with its bucket's CA and key read.
    pub maintenance: Maintenance,
    pub restore: Option<restore::Restore>,
    /// The contents of the file's `files`, in their order.
    pub files: Vec<SavedFile>,
    /// Nothing is to change but on some hosts.
    pub is_limited: bool,
    pub prune: bool,
    /// What accepts connections at the endpoint is a load balancer with no cluster behind it.
    pub create: bool,
    pub overrides: Overrides,
    pub powered_off: BTreeSet<NodeName>,
    pub install_kubelet: Option<Script>,
    pub manifest_edits: Option<ManifestEdits>,
    /// How many workers an upgrade takes out of service at a time.
    pub batch_size: Option<NonZeroUsize>,
}

impl Apply {
    pub fn overrides_for(&self, name: &NodeName) -> Overrides {
        Overrides { powered_off: self.powered_off.contains(name), ..self.overrides.clone() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct ApplyFacts {
    /// Every host of the file, but for workers that are left out.
    pub hosts: BTreeMap<NodeName, HostReport>,
    /// The hosts that this run leaves alone: outside `--limit`, or else with the reason.
    pub left_out: BTreeMap<NodeName, Option<Problem>>,
    /// The stamps of those of the file's `files` that each host has.
    pub stamps: BTreeMap<NodeName, BTreeMap<PathBuf, Checksum>>,
    /// Keys for a rotation that no host has begun.
    pub fresh_keys: Option<Rotation>,
    /// What preparing each would take.
    pub needs: BTreeMap<NodeName, Needs>,
    /// What `prepare` refuses, or else what preflight says of those that are blank.
    pub unfit: BTreeMap<NodeName, Vec<Problem>>,
    /// For each host that is yet to be upgraded, what a dry run of its upgrade refuses.
    pub dry_runs: BTreeMap<NodeName, Vec<Problem>>,
    /// The same for each control plane that is due for a new configuration.
    pub reconfigure_checks: BTreeMap<NodeName, Vec<Problem>>,
    /// What blocks the drain of the nodes that are to be removed, or to get a new kubelet.
    pub blocked: Vec<Problem>,
    /// Absent only if there is no sign of one.
    pub cluster: Fact<ClusterReport>,
    /// The endpoint, if something accepts connections there although no cluster was found.
    pub open_endpoint: Option<HostPort>,
    /// The hosts of nodes that the file does not list, where they were asked.
    pub unlisted: BTreeMap<IpAddr, Fact<HostReport>>,
}

impl ApplyFacts {
    /// For a command that needs a running cluster.
    pub fn no_api(&self) -> Problem {
        let why = self.cluster.why_unknown().unwrap_or("no host of the file is in a cluster");
        problem!(ApiDown, "none of the file's control planes responds")
            .details(why.lines().map(String::from))
            .next("kubetide doctor -f FILE")
    }

    /// The workers that could not be reached or changed.
    pub fn failed(&self) -> impl Iterator<Item = Problem> {
        self.left_out.values().flatten().cloned()
    }
}

pub(super) fn on(target: &Target, order: HostOrder) -> Task {
    Task::new(PHASE, RemoteStep::On(target.clone(), order))
}

pub(super) fn in_cluster(order: ClusterOrder) -> Task {
    Task::new(PHASE, RemoteStep::InCluster(order))
}

/// The host that creates a new cluster: one that has begun to, or else the first control plane.
pub fn first_control_plane<'a>(hosts: &[ListedHost<'a>]) -> Option<ListedHost<'a>> {
    let begun = hosts.iter().find(|listed| listed.report.stage == Stage::Initializing);
    begun.or_else(|| hosts.iter().find(|listed| listed.host.role == Role::ControlPlane)).copied()
}

pub fn plan(apply: &Apply, facts: &ApplyFacts) -> Result<Plan, Refusal> {
    let hosts = inventory::listed(&apply.file, facts);
    let mut plan = Plan::default();
    let cluster = facts.cluster.known();
    let problems = inventory::check_hosts(
        &inventory::reached(&apply.file, facts),
        cluster.map(|cluster| &cluster.ca[..]),
    );
    if !problems.is_empty() {
        return Err(Refusal(problems));
    }
    let restored = plan.then(&After::START, hosts.iter().filter_map(rollout::roll_back_unfinished));
    if cluster.is_none() && !plan.is_empty() {
        plan.warnings.push("the rest can be planned only once the API is back".into());
        return Ok(plan);
    }
    if moves::control_planes(&mut plan, &restored, &apply.file, &hosts, cluster) {
        return Ok(plan);
    }
    plan.unchecked.extend(facts.failed());
    // Before the hosts' preflight, whose advice would clear the way for a second cluster.
    if facts.cluster.is_absent() {
        check::may_create(apply, facts)?;
    }
    let restore = apply.restore.as_ref();
    let restores = restore.map_or(Ok(false), |it| it.is_due(&hosts, facts))?;
    plan.warnings.extend(restore.filter(|_| restores).map(restore::Restore::warning));
    let orders = preparation::Orders::new(apply, facts);
    plan.warnings.extend(orders.check(facts.cluster.is_absent() && !restores)?);
    if !restores
        || facts.cluster.is_absent() && hosts.iter().all(|it| it.report.unfinished.is_none())
    {
        check::hosts(&mut plan, apply, facts, &hosts)?;
    }
    let lacking = hosts.iter().filter(|listed| !listed.report.has_binary);
    let mut installed = BTreeMap::new();
    for listed in lacking {
        let done = plan.then(&After::START, [on(&listed.host.target, HostOrder::CopyProgram)]);
        installed.insert(listed.name().clone(), done);
    }
    let version = preparation::version(apply, facts);
    let empty = ClusterReport::default();
    let (hosts, cluster) = (&hosts[..], cluster.unwrap_or(&empty));
    let unlisted = &inventory::unlisted(&apply.file, hosts, cluster);
    let mut builder = PlanBuilder {
        plan,
        apply,
        facts,
        hosts,
        cluster,
        unlisted,
        installed,
        version,
        orders,
        adds_files: false,
    };
    builder.supply_new_hosts(&restored);
    builder.prepare_hosts(&restored);
    match facts.cluster.is_known() && !restores {
        true => builder.update(&builder.after_preparation(&restored))?,
        false => builder.create()?,
    }
    Ok(builder.plan)
}

struct PlanBuilder<'a> {
    plan: Plan,
    apply: &'a Apply,
    facts: &'a ApplyFacts,
    hosts: &'a [ListedHost<'a>],
    /// Empty if it has yet to be created.
    cluster: &'a ClusterReport,
    unlisted: &'a [UnlistedNode],
    /// The point at which each host that lacked the binary has it.
    installed: BTreeMap<NodeName, After>,
    /// What the cluster is to run.
    version: KubernetesVersion,
    orders: preparation::Orders<'a>,
    adds_files: bool,
}

impl<'a> PlanBuilder<'a> {
    fn is_listed(&self, name: &NodeName) -> bool {
        self.hosts.iter().any(|listed| listed.name() == name)
    }

    fn hosts_at(&self, stage: Stage) -> impl Iterator<Item = ListedHost<'a>> + use<'a> {
        self.hosts.iter().copied().filter(move |listed| listed.report.stage == stage)
    }

    fn create(&mut self) -> Result<(), Problem> {
        let (file, Some(first)) = (&self.apply.file, first_control_plane(self.hosts)) else {
            return Ok(());
        };
        let endpoint = &file.fresh.cluster.control_plane_endpoint;
        check_has_endpoint(file.control_planes().count() > 1, endpoint.is_some())?;
        let prepared = self.prepare(&self.after_preparation(&After::START), first);
        let init = || HostOrder::Init { file: file.for_init(first.host, first.report) };
        let order = self.apply.restore.as_ref().map_or_else(init, |it| it.order(self.apply));
        let created = self.order(&prepared, &first.host.target, order, None);
        if self.apply.restore.is_some() {
            // The endpoint and the Nodes are the archive's.
            self.plan.replan();
        }
        self.mark(&created, first, None);
        if let Some(applied) = Some(Applied::of(file)).filter(|it| *it != Applied::default()) {
            self.note_applied(&created, applied);
        }
        self.store_maintenance(&created)?;
        let up = self.apply_objects(&created, self.apply.objects.clone());

        let (port, mut whole) = (file.fresh.api.port(), up.clone());
        for listed in self.hosts.iter().copied().filter(|listed| listed.name() != first.name()) {
            match listed.host.role {
                Role::ControlPlane => whole = self.join(&whole, listed, port),
                Role::Worker => drop(self.join(&up, listed, port)),
            }
        }
        Ok(())
    }

    fn update(&mut self, restored: &After) -> Result<(), Refusal> {
        let cluster = self.cluster;
        if self.readdress_nodes() {
            return Ok(());
        }
        let backlog = Backlog::of(self.apply, self.hosts, cluster)?;
        let desired = rollout::DesiredState::of(self.apply, cluster)?;
        if cluster.is_full
            && !desired.change.stored.restarts_for(&desired.change.wanted, true).contains(&"etcd")
        {
            return Err(problem!(EtcdAlarm, "etcd is full, and takes no writes")
                .next("kubetide doctor --fix -f FILE")
                .into());
        }
        self.check_membership(desired.change.wanted.endpoint())?;
        if !self.hosts.iter().any(|listed| listed.report.has_joined()) {
            self.plan.warnings.push(format!(
                "no host of the file is in a cluster, but its endpoint leads to that of {}",
                some_of(cluster.nodes.iter().map(|node| &node.name))
            ));
        }
        // Until the run is complete, a second one must know what either file has set.
        let applied = Applied::of(&self.apply.file);
        let both = cluster.applied.and(&applied);
        let restored = &if both == cluster.applied {
            restored.clone()
        } else {
            self.note_applied(restored, both.clone())
        };
        for listed in self.hosts_at(Stage::Member) {
            self.mark(restored, listed, Some(cluster));
        }
        let due = cluster
            .due_objects
            .iter()
            .filter(|_| !self.apply.is_limited)
            .filter_map(|index| self.apply.objects.get(*index));
        let supplied = self.apply_objects(restored, due.cloned().collect());
        let removed = self.remove_dead(restored);
        rollout::check_hosts_can_take_it(self.facts)?;
        let keyed = self.encrypt(&supplied.and(&removed), &desired)?;
        let rolled = self.roll(&keyed, &desired)?;
        self.move_workers(&rolled);
        let stored =
            if self.apply.is_limited { rolled.clone() } else { self.store_maintenance(&rolled)? };
        if both != applied && self.facts.left_out.is_empty() && !self.apply.is_limited {
            self.note_applied(&self.plan.end(), applied);
        }
        // With a new binary, since the timer may name the one that it shadows.
        let file = &self.apply.file;
        let wanting = self
            .hosts_at(Stage::Member)
            .filter(|it| !file.skips(it.host.role, super::maintain::PHASE));
        for listed in wanting.filter(|it| it.report.lacks_timer || !it.report.has_binary) {
            self.order(&stored, &listed.host.target, HostOrder::InstallTimer, None);
        }
        self.replace(&rolled);
        self.upgrade(&backlog)
    }

    fn store_maintenance(&mut self, after: &After) -> Result<After, Problem> {
        let (stored, access) =
            (&self.cluster.maintenance, self.apply.maintenance.backup.server.access.clone());
        let wanted = self
            .apply
            .file
            .lay_over_maintenance(stored, &self.cluster.applied)?
            .with_access(access);
        Ok(self.plan.then(
            after,
            (wanted != *stored)
                .then(|| in_cluster(ClusterOrder::StoreMaintenance(Box::new(wanted)))),
        ))
    }

    /// Adds an order for a host, once that has the binary.
    fn order(
        &mut self,
        after: &After,
        target: &Target,
        order: HostOrder,
        why: Option<&str>,
    ) -> After {
        self.add(after, target, on(target, order), why)
    }

    fn add(&mut self, after: &After, target: &Target, task: Task, why: Option<&str>) -> After {
        let after = self.installed.get(&target.name).map_or(after.clone(), |it| it.and(after));
        let task = Task { evidence: why.map(String::from), ..task };
        self.plan.then(&after, [task])
    }

    /// Prepares a host to join. With an old kubelet, it would need a drain right after joining.
    fn prepare(&mut self, after: &After, ListedHost { host, report }: ListedHost) -> After {
        let mut done = after.clone();
        if report.stage == Stage::Resetting {
            let why = Some("an earlier reset did not finish");
            done = self.order(&done, &host.target, HostOrder::Reset, why);
        }
        let to = Some(self.version.clone())
            .filter(|to| is_behind(report.kubelet_version.as_ref(), to) && !report.owns_kubelet());
        if let Some((script, to)) = self.apply.install_kubelet.clone().zip(to) {
            let order = HostOrder::InstallKubelet(KubeletInstall {
                script: Some(script),
                to,
                restarts: false,
            });
            done = self.order(&done, &host.target, order, None);
        }
        done
    }

    fn join(&mut self, after: &After, listed: ListedHost, port: u16) -> After {
        let config = self.apply.file.for_join(listed.host, listed.report, port);
        let (mut prepared, role) = (self.prepare(after, listed), listed.host.role);
        if role == Role::ControlPlane {
            prepared = self.add_restored_files(&prepared, listed);
        }
        let joined =
            self.order(&prepared, &listed.host.target, HostOrder::Join { role, config }, None);
        self.mark(&joined, listed, None);
        joined
    }

    fn note_applied(&mut self, after: &After, applied: Applied) -> After {
        self.plan.then(after, [in_cluster(ClusterOrder::NoteApplied(applied))])
    }

    fn apply_objects(&mut self, after: &After, objects: Vec<Manifest>) -> After {
        let (is_due, names) = (!objects.is_empty(), some_of(&objects));
        let may_fail = self.hosts.iter().any(|listed| listed.report.stage != Stage::Member);
        let task = in_cluster(ClusterOrder::ApplyObjects { objects, may_fail }).because(names);
        self.plan.then(after, is_due.then_some(task))
    }
}

fn check_has_endpoint(is_needed: bool, is_there: bool) -> Result<(), Problem> {
    if is_there || !is_needed {
        return Ok(());
    }
    Err(problem!(InvalidConfig, "multiple control planes need a shared controlPlaneEndpoint").next(
        "give the file a floatingAddress, localEndpoint: true, or a controlPlaneEndpoint that leads to all of them",
    ))
}

fn names<'a>(unlisted: impl IntoIterator<Item = &'a UnlistedNode>) -> String {
    list(unlisted.into_iter().map(|unlisted_node| &unlisted_node.name))
}
