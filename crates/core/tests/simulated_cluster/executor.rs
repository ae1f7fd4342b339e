//! The steps that wait or ask first, in the order of the real executor's calls. Only the real permit
//! and the real guard stand between a step and etcd.

use std::cell::Cell;

use kubetide_core::etcd::guard::{self, Verdict};
use kubetide_core::etcd::{Clearance, MemberStatus, Permit};
use kubetide_core::kube::Component;
use kubetide_core::node::restart;
use kubetide_core::state::SavedFile;
use kubetide_core::step::{ClusterStep, EtcdStep, RolloutStep, Step};

use crate::etcd::Etcd;
use crate::lock::Holder;
use crate::quorum::Check;
use crate::restart_observer::node_facts;
use crate::scenario::Operation;
use crate::simulation::{Case, Simulation};
use crate::world::World;
use crate::{kubelet, steps};

/// In ticks. It outlasts the restart of a pod.
const TIMEOUT: u32 = 4 * kubelet::MAX_DELAY;
const LOCK_TIMEOUT: u32 = 60;

pub struct Executor<'a> {
    simulation: &'a Simulation,
    host: usize,
    machine: u8,
    /// It has taken the lock, which may have lapsed since.
    has_lease: Cell<bool>,
}

impl<'a> Executor<'a> {
    pub fn new(simulation: &'a Simulation, operation: &Operation) -> Self {
        Self {
            simulation,
            host: operation.host,
            machine: operation.machine,
            has_lease: Cell::new(false),
        }
    }

    pub async fn perform(&self, step: &Step) -> Result<(), String> {
        let (host, machine) = (self.host, self.machine);
        match step {
            Step::Etcd(_, EtcdStep::Lock { .. }) => self.lock().await,
            Step::Etcd(_, EtcdStep::Unlock) => {
                self.release();
                Ok(())
            }
            Step::Etcd(_, EtcdStep::RemoveMember { id, only_if, .. }) => {
                self.guarded(|it| guard::remove(it, *id, *only_if), |etcd| etcd.remove(*id)).await
            }
            Step::Etcd(_, EtcdStep::AddLearner { peer_url }) => {
                let add = |etcd: &mut Etcd| {
                    etcd.joining = Some(peer_url.clone());
                    etcd.add(machine);
                };
                self.guarded(|it| guard::add_learner(it, peer_url), add).await
            }
            Step::Etcd(_, EtcdStep::Promote { peer_url }) => {
                let promote = |etcd: &mut Etcd| {
                    let own = etcd.peers.iter_mut().filter(|peer| peer.machine == machine);
                    own.for_each(|peer| peer.learner = false);
                    etcd.joining = None;
                };
                self.guarded(|it| guard::promote(it, peer_url), promote).await
            }
            Step::Rollout(RolloutStep::CheckQuorum(permit)) => self.clear(permit).await,
            Step::Rollout(RolloutStep::ParkPod { permit, stand_in, .. }) => {
                self.supersede(permit, stand_in).await
            }
            Step::Rollout(RolloutStep::AwaitPodGone { .. }) => {
                self.simulation.sleep(1).await;
                Ok(())
            }
            Step::Rollout(RolloutStep::ReplacePod { permit, manifest, .. }) => {
                self.supersede(permit, manifest).await?;
                self.wait_for(|world| world.hosts[host].kubelet.is_current(permit.component()))
                    .await
            }
            Step::Rollout(RolloutStep::WriteManifest { component, manifest }) => {
                if self.runs(*component) {
                    let node = node_facts(host, &self.simulation.world.borrow());
                    let permit = restart::permit_to_write(&node, *component);
                    self.clear(&permit.map_err(|problem| problem.summary)?).await?;
                }
                let (path, text) = (component.manifest_path(), manifest.contents.expose());
                self.simulation.change(host, |world| world.hosts[host].write(&path, text));
                Ok(())
            }
            Step::Rollout(RolloutStep::AwaitStaticPods { .. }) => {
                self.wait_for(|world| {
                    let kubelet = &world.hosts[host].kubelet;
                    let is_taken_over =
                        |it| kubelet.pod(it).manifest.is_none() || kubelet.is_current(it);
                    Component::ALL.into_iter().all(is_taken_over)
                })
                .await
            }
            Step::Health(wait) => {
                let component = Component::ALL.into_iter().find(|it| it.name() == wait.program);
                let component = component.expect("only static pods are probed");
                self.wait_for(|world| world.is_healthy(host, component)).await
            }
            Step::Cluster(_, ClusterStep::AwaitReady { .. }) => {
                self.wait_for(|world| world.is_healthy(host, Component::ApiServer)).await
            }
            _ => self.simulation.change(host, |world| steps::apply(world, host, step)),
        }
    }

    /// Without a quorum nobody hears of it, and the lock has to lapse.
    pub fn release(&self) {
        let etcd = &mut self.simulation.world.borrow_mut().etcd;
        self.has_lease.set(false);
        if etcd.has_quorum() {
            etcd.lock.release(self.host)
        } else {
            etcd.lock.stop_renewing(self.host)
        }
    }

    async fn lock(&self) -> Result<(), String> {
        let simulation = self.simulation;
        self.release();
        let take = || {
            let world = &mut *simulation.world.borrow_mut();
            if !world.etcd.has_quorum() {
                return None;
            }
            match world.etcd.lock.holders.first() {
                Some(Holder::Rival) => world.let_rival_finish(self.machine),
                Some(Holder::Stale { .. }) => simulation.reach(Case::WaitedForLapse),
                Some(Holder::Run(_)) => {
                    simulation.reach(Case::WaitedForLock(simulation.operations[self.host].kind))
                }
                None => {}
            }
            world.etcd.lock.try_take(self.host).then_some(Ok(()))
        };
        self.until(LOCK_TIMEOUT, take).await?;
        self.has_lease.set(true);
        simulation.note(self.host, "    has the lock");
        Ok(())
    }

    async fn clear(&self, permit: &Permit) -> Result<(), String> {
        let (simulation, is_etcd) = (self.simulation, permit.component() == Component::Etcd);
        if !is_etcd && self.has_lease.get() {
            return Ok(());
        }
        let has_lock =
            || match permit.judge(simulation.world.borrow().etcd.status(self.host).known()) {
                Clearance::Go => Some(Ok(true)),
                Clearance::TakeLock => Some(Ok(false)),
                Clearance::Wait(_) => None,
                Clearance::Refuse(problem) => {
                    simulation.reach(Case::RefusedByPermit);
                    Some(Err(problem.summary))
                }
            };
        while !self.until(TIMEOUT, has_lock).await? {
            self.lock().await?;
        }
        if is_etcd {
            simulation.note(self.host, "    the permit lets etcd stop");
            simulation.last_checks[self.host].set(Some(Check::of(&simulation.world.borrow())));
        }
        Ok(())
    }

    /// Writes a manifest, and stops what ran before.
    async fn supersede(&self, permit: &Permit, manifest: &SavedFile) -> Result<(), String> {
        let component = permit.component();
        if self.runs(component) {
            self.clear(permit).await?;
            self.simulation.sleep(1).await;
            self.simulation.sleep_up_to(2).await;
        }
        self.simulation.note(self.host, format!("    {component} stops"));
        self.simulation.change(self.host, |world| {
            let host = &mut world.hosts[self.host];
            host.write(&component.manifest_path(), manifest.contents.expose());
            host.kubelet.pod_mut(component).container = None;
        });
        Ok(())
    }

    async fn guarded(
        &self,
        judge: impl Fn(&MemberStatus) -> Verdict,
        make: impl Fn(&mut Etcd),
    ) -> Result<(), String> {
        let attempt = || {
            let status = self.simulation.world.borrow().etcd.status(self.host);
            match judge(status.known().filter(|status| status.confirmed)?) {
                Verdict::Done => Some(Ok(())),
                Verdict::Wait(_) => None,
                Verdict::Refuse(problem) => Some(Err(problem.summary)),
                Verdict::Go { through } => self.simulation.change(self.host, |world| {
                    let is_fit = world.etcd.voters().any(|peer| peer.id == through && peer.running);
                    assert!(is_fit, "the change is sent to {through}, which cannot take it");
                    self.simulation.note(self.host, "    the member list changes");
                    make(&mut world.etcd);
                    Some(Ok(()))
                }),
            }
        };
        self.until(TIMEOUT, attempt).await
    }

    fn runs(&self, component: Component) -> bool {
        self.simulation.world.borrow().hosts[self.host].kubelet.pod(component).container.is_some()
    }

    async fn wait_for(&self, holds: impl Fn(&World) -> bool) -> Result<(), String> {
        self.until(TIMEOUT, || holds(&self.simulation.world.borrow()).then_some(Ok(()))).await
    }

    /// Tries at every other tick, until there is an answer.
    async fn until<T>(
        &self,
        limit: u32,
        attempt: impl Fn() -> Option<Result<T, String>>,
    ) -> Result<T, String> {
        for _ in 0..limit / 2 {
            if let Some(answer) = attempt() {
                return answer;
            }
            self.simulation.sleep(2).await;
        }
        Err("it timed out".into())
    }
}
