//! How control-plane components are restarted: take the cluster's lock, check the quorum, hand
//! over the VIP and etcd's leadership, restart, and check what runs. A rollback is the same with
//! the old manifests.
//!
//! A component is judged by its running container and its own health endpoint. Its mirror pod is
//! seconds to a minute behind, and needs the very API server that is restarting.

use std::time::Duration;

use super::{NodeFacts, vip};
use crate::Problem;
use crate::codec::{duration, yaml};
use crate::config::Timeouts;
use crate::etcd::{LocalMember, LockHolder, Permit, TwoVoters, quorum};
use crate::kube::ApiAccess;
use crate::kube::paths;
use crate::kube::{Component, PARKED_LABEL};
use crate::plan::{After, Plan, Task};
use crate::render::kubelet;
use crate::state::SavedFile;
use crate::step::NodeGate;
use crate::step::{ClusterStep, EtcdStep, HealthWait, NodeStep, RolloutStep, Step};

/// The phase of a rollback's steps.
pub const ROLLBACK: &str = "roll-back";
/// An API server with open watches takes a minute to exit, although it has stopped serving at once.
const GRACE: Duration = Duration::from_secs(5);

/// One component, and what to do with it.
#[derive(Clone, Debug)]
pub struct Target {
    pub component: Component,
    pub manifest: SavedFile,
    pub action: Action,
    /// Just before it stops.
    pub before: Vec<Step>,
    /// Once it is healthy.
    pub after: Vec<Step>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// A new container in the same pod.
    Restart,
    /// A new pod, from the manifest.
    Replace,
    /// It has been restarted already.
    Verify,
}

impl Target {
    pub fn new(component: Component, manifest: &SavedFile, action: Action) -> Self {
        Self {
            component,
            manifest: manifest.clone(),
            action,
            before: Vec::new(),
            after: Vec::new(),
        }
    }

    fn stops(&self) -> bool {
        self.action != Action::Verify
    }

    fn is_controller(&self) -> bool {
        self.component > Component::ApiServer
    }
}

/// Each method adds its steps after all that the plan has.
#[derive(Clone)]
pub struct Restart<'a> {
    pub node: &'a NodeFacts,
    pub phase: &'static str,
    /// Shown to whoever waits for the lock.
    pub purpose: String,
    pub timeouts: Timeouts,
    pub two_voters: TwoVoters,
    /// Unset while nothing here can become healthy before other hosts have been fixed.
    pub verifies: bool,
    /// A rollback replaces a pod even if its manifest is as before, since a file that it reads is not.
    pub has_other_files: bool,
}

impl<'a> Restart<'a> {
    pub fn new(node: &'a NodeFacts, phase: &'static str, purpose: impl Into<String>) -> Self {
        let (purpose, timeouts) = (purpose.into(), Timeouts::default());
        Self {
            node,
            phase,
            purpose,
            timeouts,
            two_voters: TwoVoters::Refuse,
            verifies: true,
            has_other_files: false,
        }
    }

    /// Whether etcd has no quorum, and needs other members to regain it.
    pub fn awaits_peers(&self) -> bool {
        self.node.etcd.as_ref().is_some_and(|etcd| etcd.lacks_quorum() && !etcd.is_only_member)
    }

    pub fn permit(&self, component: Component) -> Result<Permit, Problem> {
        Permit::request(component, self.node.etcd.as_ref(), self.holder(), self.two_voters)
    }

    /// So that no two control planes restart together, and none joins or leaves meanwhile. What
    /// follows is planned again, since whoever had the lock has changed the cluster.
    pub fn lock(&self, plan: &mut Plan) {
        if let Some(lock) = self.lock_step(plan) {
            self.add(plan, [lock]);
            plan.replan();
        }
    }

    /// etcd and the API server first, and then the controllers in parallel.
    pub fn run(&self, plan: &mut Plan, targets: Vec<Target>) -> Result<(), Problem> {
        if targets.iter().any(Target::stops) {
            self.lock(plan);
        }
        let (controllers, servers): (Vec<_>, _) =
            targets.into_iter().partition(Target::is_controller);
        self.restart_servers(plan, servers)?;
        let served = plan.end();
        for target in &controllers {
            let steps = self.restart(&[target])?.into_iter().chain(self.verify(target));
            plan.in_sequence(&served, self.phase, steps);
        }
        Ok(())
    }

    /// For steps that stop every static pod by other means.
    pub fn stopping_all(&self, plan: &mut Plan, steps: Vec<Step>) -> Result<(), Problem> {
        // These steps may take minutes, in which a quorum could come back to depend on this member.
        let status = self.node.etcd.as_ref().and_then(|etcd| etcd.status.known());
        status.filter(|_| self.awaits_peers()).map_or(Ok(()), quorum::check_quorum)?;
        let check = self.node.etcd.as_ref().map(|_| self.permit(Component::Etcd)).transpose()?;
        self.lock(plan);
        self.add(plan, self.move_leader());
        for step in steps {
            self.add(plan, check.clone().map(|it| RolloutStep::CheckQuorum(it).into()));
            self.add(plan, [step]);
        }
        Ok(())
    }

    /// For steps after which the kubelet restarts every static pod by itself.
    pub fn around(&self, plan: &mut Plan, steps: Vec<Step>) -> Result<(), Problem> {
        self.stopping_all(plan, steps)?;
        let (socket, limit) = (self.node.socket.clone(), self.timeouts.upgrade_manifests);
        self.add(plan, [RolloutStep::AwaitStaticPods { socket, limit }.into()]);
        let target = |it| Some(Target::new(it, self.node.manifest(it)?, Action::Verify));
        self.run(plan, Component::ALL.into_iter().filter_map(target).collect())
    }

    /// Restores these manifests. If etcd cannot spare its member, the other components are still
    /// rolled back, and the error says why etcd is not.
    pub fn roll_back<'m>(
        &self,
        plan: &mut Plan,
        manifests: impl IntoIterator<Item = (Component, &'m SavedFile)>,
    ) -> Result<(), Problem> {
        let back = Self { phase: ROLLBACK, ..self.clone() };
        let mut targets = Vec::from_iter(manifests.into_iter().map(|(component, old)| {
            let is_touched = self.has_other_files || self.node.manifest(component) != Some(old);
            Target::new(component, old, if is_touched { Action::Replace } else { Action::Verify })
        }));
        let is_denied = |it: &Target| it.stops().then(|| self.permit(it.component).err())?;
        let denied = targets.iter().find_map(is_denied);
        targets.retain(|target| is_denied(target).is_none());
        // A rollback has only one round. The permits are checked again when the steps run.
        let lock = self.lock_step(plan).filter(|_| targets.iter().any(Target::stops));
        back.add(plan, lock);
        // The controllers go first, since they may not be newer than their API server.
        let (controllers, servers): (Vec<_>, _) =
            targets.into_iter().partition(Target::is_controller);
        let start = plan.end();
        for target in &controllers {
            plan.in_sequence(&start, ROLLBACK, back.restart(&[target])?);
        }
        back.restart_servers(plan, servers)?;
        back.add(plan, controllers.iter().flat_map(|target| self.verify(target)));
        denied.map_or(Ok(()), Err)
    }

    /// Lets this node hold the VIP again, adds the `closing` steps, and releases the lock.
    pub fn finish(&self, plan: &mut Plan, closing: impl IntoIterator<Item = Step>) {
        let releases = has_step(plan, |it| matches!(it, Step::Node(.., NodeStep::ReleaseVip)));
        if self.verifies && (releases || vip::was_released(self.node, !plan.is_empty())) {
            let is_awaited = plan.tasks().last().is_some_and(|it| it.step == self.await_api());
            self.add(plan, (!is_awaited).then(|| self.await_api()));
            self.add(plan, [self.node.step(NodeStep::AllowVip)]);
        }
        self.add(plan, closing);
        let locked = self.node.etcd.as_ref().filter(|etcd| etcd.holds_lock() || takes_lock(plan));
        self.add(plan, locked.map(|etcd| etcd.access.step(EtcdStep::Unlock)));
    }

    /// With `must_report`, it must also be in touch with the cluster again.
    pub fn kubelet(&self, must_report: bool) -> Step {
        let node = self.node;
        let must_be_ready = node.object.known().is_some_and(|it| it.ready);
        let gate = must_report.then(|| NodeGate {
            api: ApiAccess::file(paths::KUBELET_CONF),
            name: node.name.clone(),
            must_be_ready,
        });
        let health_url = node.text(&node.kubelet_config).and_then(kubelet::health_url_in);
        RolloutStep::RestartKubelet {
            health_url,
            node: gate,
            limit: self.timeouts.kubelet_health_check,
        }
        .into()
    }

    /// Until the API server is ready for an admin. Its probe is asked without credentials.
    pub fn await_api(&self) -> Step {
        let limit = self.timeouts.control_plane_component_health_check;
        self.node.access.step(ClusterStep::AwaitReady { limit })
    }

    pub fn add(&self, plan: &mut Plan, steps: impl IntoIterator<Item = Step>) -> After {
        plan.in_sequence(&plan.end(), self.phase, steps)
    }

    fn holder(&self) -> LockHolder {
        LockHolder { host: self.node.name.to_string(), doing: self.purpose.clone() }
    }

    /// Without a quorum there is no lock to take.
    fn lock_step(&self, plan: &Plan) -> Option<Step> {
        let is_due = |etcd: &&LocalMember| etcd.quorum().is_some() && !etcd.holds_lock();
        let etcd = self.node.etcd.as_ref().filter(is_due).filter(|_| !takes_lock(plan))?;
        Some(etcd.access.lock(self.node.name.as_str(), self.purpose.clone()))
    }

    fn restart_servers(&self, plan: &mut Plan, mut targets: Vec<Target>) -> Result<(), Problem> {
        targets.sort_by_key(|target| target.component);
        let etcd = targets.iter().find(|it| it.component == Component::Etcd).map(|it| it.action);
        if etcd == Some(Action::Replace) {
            self.include_api_server(&mut targets);
        }
        if targets.iter().any(Target::stops) && vip::can_release(self.node) {
            self.add(plan, vip::RELEASE.map(|step| self.node.step(step)));
        }
        if etcd.is_some_and(|action| action != Action::Verify) {
            let voters = self.node.etcd.as_ref().and_then(LocalMember::quorum);
            let is_pair = voters.is_some_and(|status| status.voters().count() == 2);
            plan.warnings.extend((is_pair && self.two_voters == TwoVoters::AcceptPause).then(
                || "etcd has two voters, so it stops for as long as this one restarts".into(),
            ));
            self.add(plan, self.move_leader());
        }
        // New pods start together, so that the API is down only once.
        let together = if etcd == Some(Action::Replace) { 2 } else { 1 };
        for group in targets.chunks(together) {
            self.add(plan, self.restart(&Vec::from_iter(group))?);
            self.add(plan, group.iter().flat_map(|target| self.verify(target)));
        }
        Ok(())
    }

    /// An API server without its etcd holds each request for half a minute, and the kubelet starts
    /// no pod until its own request is answered. So it stops before etcd does.
    fn include_api_server(&self, targets: &mut Vec<Target>) {
        let component = Component::ApiServer;
        if let Some(target) = targets.iter_mut().find(|target| target.component == component) {
            target.action = Action::Replace;
        } else if let Some(manifest) = self.node.manifest(component) {
            let real = without_stand_in(manifest);
            let is_up = real.is_some() || self.node.pod(component).is_some();
            let manifest = real.as_ref().unwrap_or(manifest);
            targets.extend(is_up.then(|| Target::new(component, manifest, Action::Replace)));
        }
    }

    fn move_leader(&self) -> Option<Step> {
        let etcd = self.node.etcd.as_ref()?;
        let from = etcd.own?;
        etcd.quorum().filter(|it| it.leader == Some(from))?.healthy_voter_other_than(Some(from))?;
        Some(etcd.access.step(EtcdStep::MoveLeadership { from }))
    }

    /// Stops these from the last to the first, and starts them in order.
    fn restart(&self, targets: &[&Target]) -> Result<Vec<Step>, Problem> {
        let (mut steps, mut stops, mut starts) = (Vec::new(), Vec::new(), Vec::new());
        for target in targets.iter().filter(|target| target.stops()) {
            let (component, socket) = (target.component, self.node.socket.clone());
            let on_disk = self.node.manifest(component).unwrap_or(&target.manifest);
            let (permit, grace) = (self.permit(component)?, grace(component, on_disk));
            let must_differ = target.action == Action::Replace;
            // A stand-in runs if kubetide is killed. etcd's data may no longer suit its old binary.
            let is_back = self.phase == ROLLBACK && component != Component::Etcd;
            let like = if is_back { &target.manifest } else { on_disk };
            if let Some(stand_in) = stand_in(like).filter(|_| must_differ) {
                let (socket, permit) = (socket.clone(), permit.clone());
                stops.insert(0, RolloutStep::ParkPod { socket, permit, stand_in, grace });
                let uid = self.node.pod_uid(component).cloned();
                starts.extend(uid.map(|uid| RolloutStep::AwaitPodGone { component, uid }));
            }
            let (manifest, limit) = (target.manifest.clone(), self.timeouts.upgrade_manifests);
            starts.push(RolloutStep::ReplacePod {
                socket,
                permit,
                manifest,
                grace,
                must_differ,
                limit,
            });
            steps.extend(target.before.clone());
        }
        steps.extend(stops.into_iter().chain(starts).map(Step::from));
        Ok(steps)
    }

    /// Uses the kubelet's own probe, since the kubelet kills a component that fails it.
    fn verify(&self, target: &Target) -> Vec<Step> {
        let (program, limit) =
            (target.component.name(), self.timeouts.control_plane_component_health_check);
        let wait = match target.manifest.pod().and_then(|pod| pod.probe_url()) {
            Some(url) => Some(HealthWait { program, url, limit }.into()),
            None => (target.component == Component::ApiServer).then(|| self.await_api()),
        };
        let steps = wait.into_iter().chain(target.after.clone()).chain(self.await_clients(target));
        steps.filter(|_| self.verifies).collect()
    }

    fn await_clients(&self, target: &Target) -> Option<Step> {
        let NodeFacts { api, name, working_clients, .. } = self.node;
        let is_changed =
            (target.component, target.action) == (Component::ApiServer, Action::Replace);
        let api =
            api.filter(|_| is_changed && self.phase != ROLLBACK && !working_clients.is_empty())?;
        Some(
            RolloutStep::AwaitClients { api, node: name.clone(), clients: working_clients.clone() }
                .into(),
        )
    }
}

fn has_step(plan: &Plan, is_it: impl Fn(&Step) -> bool) -> bool {
    plan.tasks().iter().any(|Task { step, .. }| is_it(step))
}

fn takes_lock(plan: &Plan) -> bool {
    has_step(plan, |step| matches!(step, Step::Etcd(_, EtcdStep::Lock { .. })))
}

/// How long a component may take to stop. An API server may be told to give a load balancer time.
fn grace(component: Component, manifest: &SavedFile) -> Duration {
    let pod = manifest.pod();
    let delay = pod.and_then(|pod| duration::parse(pod.flag("shutdown-delay-duration")?).ok());
    if component == Component::ApiServer { GRACE + delay.unwrap_or_default() } else { 6 * GRACE }
}

/// The same pod under another UID.
fn stand_in(like: &SavedFile) -> Option<SavedFile> {
    let mut pod = like.pod()?.into_value();
    let labels = pod.pointer_mut("/metadata/labels")?.as_object_mut()?;
    labels.insert(PARKED_LABEL.into(), "true".into());
    Some(like.with_text(yaml::to_string(&pod)))
}

/// The manifest that this one stands in for, if it is a stand-in.
pub fn without_stand_in(manifest: &SavedFile) -> Option<SavedFile> {
    let mut pod = manifest.pod()?.into_value();
    pod.pointer_mut("/metadata/labels")?.as_object_mut()?.remove(PARKED_LABEL)?;
    Some(manifest.with_text(yaml::to_string(&pod)))
}

/// For [`RolloutStep::WriteManifest`], when the component turns out to run.
pub fn permit_to_write(node: &NodeFacts, component: Component) -> Result<Permit, Problem> {
    let restart = Restart::new(node, "", "a new manifest");
    Restart { two_voters: TwoVoters::AcceptPause, ..restart }.permit(component)
}
