//! `recover` and `restore`. Both build new data for a one-member etcd beside the
//! old, check the other members once more, and only then swap the two.

mod lost_nodes;
pub mod manifest;
mod others;
pub mod recover;
pub mod restore;
mod room;
pub mod spec;
mod startup;
pub mod superseded;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};
pub use lost_nodes::{RecoveredCluster, names_of_lost};
use manifest::EtcdSettings;
pub use others::{Other, Reachability, merge_members};
pub use room::Room;

use crate::Kept;
use crate::config::Timeouts;
use crate::etcd::{EtcdAccess, EtcdUrl, Identity};
use crate::facts::Node;
use crate::kube::{ApiAccess, CONTROLLERS, Component, CriSocket, Host, HostPort, NodeName, paths};
use crate::plan::{After, Plan, Task};
use crate::state::layout::EtcdOnDisk;
use crate::state::recovery::Recovery;
use crate::step::api_endpoints::EndpointRemoval;
use crate::step::{ClusterStep, FileStep, KubeletStep, RecoveryStep, Staging, Step};

/// What is in etcd's data directory.
#[derive(Clone, Debug, Default)]
pub struct Disk {
    pub member: Option<EtcdOnDisk>,
    pub has_staging: bool,
    /// Of the new data in the staging directory.
    pub waiting: Option<Identity>,
    /// This run has moved old data or files aside, so what is left in their place is incomplete.
    pub has_set_aside: bool,
    /// Those files include the manifests of a control plane, which can run again.
    pub has_set_aside_manifests: bool,
}

/// Where the new data is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Unmade,
    Waiting,
    Placed,
}

impl Disk {
    pub fn stage(&self, progress: &Recovery) -> Stage {
        match progress.rebuilt {
            None => Stage::Unmade,
            new if new == self.identity() => Stage::Placed,
            new if new == self.waiting => Stage::Waiting,
            Some(_) => Stage::Unmade,
        }
    }

    pub fn has_old_data(&self, progress: Option<&Recovery>) -> bool {
        progress.is_none_or(|it| self.stage(it) != Stage::Placed)
            && self.identity().is_some()
            && !self.has_set_aside
    }

    pub fn identity(&self) -> Option<Identity> {
        self.member.as_ref()?.identity
    }

    /// Whether an unfinished run is obsolete: the host has been reset since, or members have
    /// joined the new etcd.
    pub fn has_outlived(&self, progress: &Recovery, kubelet_keys: Option<Timestamp>) -> bool {
        let members = self.member.as_ref().and_then(|disk| disk.members.as_ref());
        progress.kubelet_keys_created.is_some_and(|then| Some(then) != kubelet_keys)
            || self.stage(progress) == Stage::Placed && members.is_some_and(|all| all.len() > 1)
    }
}

/// What both commands see of this host.
#[derive(Clone, Debug, Default)]
pub struct LocalState {
    pub now: Timestamp,
    pub kubelet_keys_created: Option<Timestamp>,
    /// Of an earlier round or run.
    pub progress: Option<Recovery>,
    pub disk: Disk,
    pub room: Room,
    pub is_kubelet_active: bool,
    pub running: BTreeSet<Component>,
    /// Observed until the new etcd has its manifest.
    pub others: Vec<Other>,
    /// Once the API is ready on the new data.
    pub recovered_cluster: Option<RecoveredCluster>,
    /// This run has taken the lost API servers out of the `kubernetes` Service, or tried to.
    pub has_removed_endpoints: bool,
    pub has_recorded: bool,
    pub holds_peer_port: bool,
}

impl LocalState {
    /// Notes those of this run's steps that leave nothing to observe.
    pub fn note_done(&mut self, done: &[Step]) {
        for step in done {
            self.has_removed_endpoints |= step.removes_endpoints();
            self.has_recorded |= matches!(step, Step::Recovery(RecoveryStep::Record(..)));
            self.holds_peer_port |= matches!(step, Step::Recovery(RecoveryStep::HoldPeerPort(_)));
        }
    }

    fn nodes(&self) -> &[Node] {
        self.recovered_cluster.as_ref().map_or(&[], |it| &it.nodes)
    }

    pub fn stage(&self) -> Stage {
        self.progress.as_ref().map_or(Stage::Unmade, |progress| self.disk.stage(progress))
    }
}

/// Clients have seen revisions that the data lacks, and would miss every change until etcd has
/// come that far again. So it starts beyond them, with all before marked as compacted, which makes
/// them list afresh. The lead grows with the data's age, so that it also covers an earlier restore.
fn bump(age: SignedDuration) -> u64 {
    const LEAD: u64 = 1_000_000_000;
    /// More than a cluster's etcd can write.
    const PER_SECOND: u64 = 10_000;
    LEAD + u64::try_from(age.as_secs()).unwrap_or(0) * PER_SECOND
}

/// If the cluster's endpoint is the address of a lost member.
fn stranded_endpoint(progress: &Recovery, endpoint: &HostPort) -> Option<String> {
    let Host::Ip(address) = endpoint.host else { return None };
    let owner = progress.lost.iter().find(|lost| lost.member.address() == Some(address))?;
    (address != progress.api.ip()).then(|| {
        format!(
            "the cluster's endpoint, {endpoint}, is the address of {}, so workers cannot reach the \
             API until you run here, and then on each: kubetide endpoint set {}",
            owner.member.display_name(),
            progress.api
        )
    })
}

/// The parts of a plan that both commands have. Each comes after all that is in the plan so far.
struct PlanBuilder<'a> {
    local: &'a LocalState,
    progress: Recovery,
    staging: Staging,
    etcd: Option<EtcdAccess>,
    peer_port: Option<HostPort>,
}

impl<'a> PlanBuilder<'a> {
    fn new(
        local: &'a LocalState,
        node: &NodeName,
        api: SocketAddr,
        socket: &CriSocket,
        etcd: EtcdSettings,
        archive: Option<Timestamp>,
    ) -> Self {
        let progress = local.progress.clone().unwrap_or_else(|| Recovery {
            started: local.now,
            archive,
            kubelet_keys_created: local.kubelet_keys_created,
            node: node.clone(),
            api,
            cri_socket: socket.clone(),
            data_dir: etcd.data_dir.clone(),
            lost: Vec::new(),
            replaces: local.disk.identity().map(|old| old.cluster).into_iter().collect(),
            rebuilt: None,
        });
        let staging =
            Staging { data_dir: etcd.data_dir, socket: socket.clone(), image: etcd.image };
        let peer_port = etcd.initial_member.peer_urls.first().and_then(EtcdUrl::server);
        Self { local, progress, staging, etcd: etcd.access, peer_port }
    }

    fn task(&self, step: impl Into<Step>) -> Task {
        Task::new(self.progress.command(), step)
    }

    fn next(&self, plan: &mut Plan, step: impl Into<Step>) -> After {
        plan.then(&plan.end(), [self.task(step)])
    }

    fn admin(&self) -> ApiAccess {
        ApiAccess::file(paths::ADMIN_CONF).at(self.progress.api)
    }

    fn stop_kubelet(&self, plan: &mut Plan) {
        if self.local.is_kubelet_active {
            self.next(plan, KubeletStep::Stop);
        }
    }

    /// The API server and the controllers too, since they hold what they read from the old data.
    fn stop_control_plane(&self, plan: &mut Plan) {
        if !self.local.running.is_empty() {
            self.next(plan, RecoveryStep::StopControlPlane(self.staging.socket.clone()));
        }
    }

    /// Of two runs on stopped members, the one that checks the others last then sees the other run.
    fn hold_peer_port(&self, plan: &mut Plan) {
        let (stage, is_held) = (self.local.stage(), self.local.holds_peer_port);
        if let Some(port) = self.peer_port.clone().filter(|_| stage != Stage::Placed && !is_held) {
            self.next(plan, RecoveryStep::HoldPeerPort(port));
            if stage == Stage::Waiting {
                plan.replan();
            }
        }
    }

    fn clear_staging(&self, plan: &mut Plan) {
        if self.local.disk.has_staging {
            self.next(plan, RecoveryStep::Clear(self.staging.clone()));
        }
    }

    fn swap(&self, plan: &mut Plan) {
        if self.local.disk.member.is_some() {
            let (dir, to) = (self.staging.data_dir.clone(), self.progress.aside().join("etcd"));
            let entries = vec![PathBuf::from("member")];
            self.next(plan, FileStep::SetAside { what: "etcd's old data", dir, entries, to });
        }
        self.next(plan, RecoveryStep::Place(self.staging.clone()));
        self.next(plan, RecoveryStep::Clear(self.staging.clone()));
    }

    /// Undoes [`Self::swap`], and whatever else has been set aside.
    fn put_back(&self, plan: &mut Plan) {
        if self.local.disk.has_set_aside {
            let (aside, data_dir) = (self.progress.aside(), self.staging.data_dir.clone());
            self.next(plan, RecoveryStep::PutBack { aside, data_dir });
        }
    }

    fn await_api(&self, plan: &mut Plan) {
        let limit = Timeouts::default().control_plane_component_health_check;
        // First, since the new etcd is live whether or not its API server ever starts.
        if let Some(etcd) = self.etcd.clone().filter(|_| !self.local.has_recorded) {
            self.next(plan, RecoveryStep::Record(etcd, self.progress.record()));
        }
        if self.local.recovered_cluster.is_none() {
            self.next(plan, self.admin().step(ClusterStep::AwaitReady { limit }));
            plan.replan();
        }

        if let Some(step) = self.remove_endpoints().filter(|_| !self.local.has_removed_endpoints) {
            self.next(plan, step);
        }
    }

    /// The new data has the lost API servers' leases, and etcd restarts each one's TTL.
    fn remove_endpoints(&self) -> Option<Step> {
        let Recovery { lost, node: own, api, started, .. } = &self.progress;
        let nodes = self.local.nodes().iter();
        let others = nodes.filter(|node| node.is_control_plane() && node.name != *own);
        // A resumed run may find control planes that have joined since.
        let (new, old): (Vec<_>, Vec<_>) = others.partition(|node| node.created > Some(*started));
        let is_in_use = |address: &IpAddr| {
            *address == api.ip() || new.iter().any(|it| it.addresses.contains(address))
        };
        let addresses = (lost.iter().filter_map(|lost| lost.member.address()))
            .chain(old.iter().flat_map(|node| node.addresses.clone()));
        let removal = EndpointRemoval {
            addresses: addresses.filter(|address| !is_in_use(address)).collect(),
            ready: [api.ip()].into(),
            etcd: self.etcd.clone(),
        };
        removal.step(&self.admin())
    }

    /// From a ready API to a cluster with its controllers, and without the lost members' Nodes.
    fn settle(&self, plan: &mut Plan) {
        let limit = Timeouts::default().control_plane_component_health_check;
        let is_due = |it: &Component| {
            self.local.recovered_cluster.is_none() || !self.local.running.contains(it)
        };
        let components = Vec::from_iter(CONTROLLERS.into_iter().filter(is_due));
        if !components.is_empty() {
            let socket = self.staging.socket.clone();
            self.next(plan, RecoveryStep::AwaitComponents { socket, components, limit });
        }
        let recovered_cluster = self.local.recovered_cluster.as_ref();
        if let Some(step) =
            lost_nodes::delete(&self.progress, recovered_cluster, self.admin(), &mut plan.kept)
        {
            self.next(plan, step);
        }
    }

    fn finish_if_done(&self, plan: &mut Plan) {
        if plan.is_empty() {
            self.next(plan, RecoveryStep::Finish);
        }
    }

    fn note_old_data(&self, plan: &mut Plan) {
        let why = "what this host had before; delete it once the cluster is healthy";
        plan.kept.push(Kept::new(self.progress.aside().display(), why));
    }
}
