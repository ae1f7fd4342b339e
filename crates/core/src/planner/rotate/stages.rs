//! Which hosts have which stage of a rotation still to do.

use jiff::Timestamp;

use crate::config::hosts::Role;
use crate::fleet::rotation::{Keys, Rotation, RotationOrder, RotationRecord, RotationStage};
use crate::fleet::{ClusterReport, Stage};
use crate::plan::{Plan, Task};
use crate::planner::apply::inventory::ListedHost;
use crate::planner::apply::rolling;
use crate::step::{ClusterOrder, HostOrder, RemoteStep};

const PHASE: &str = "rotate";

/// Each method adds its steps after all that the plan has.
pub struct Stages<'a> {
    pub rotation: &'a Rotation,
    pub is_at_once: bool,
    cluster: Option<&'a ClusterReport>,
    /// A control plane that is down comes first.
    planes: Vec<ListedHost<'a>>,
    workers: Vec<ListedHost<'a>>,
}

impl<'a> Stages<'a> {
    /// Of the rotation that a control plane has begun, or else of `fresh`.
    pub fn of(
        hosts: &[ListedHost<'a>],
        cluster: Option<&'a ClusterReport>,
        fresh: Option<&'a Rotation>,
    ) -> Option<Self> {
        let members = hosts.iter().copied().filter(|it| it.report.stage == Stage::Member);
        let (mut planes, mut workers): (Vec<_>, Vec<_>) =
            members.partition(|it| it.host.role == Role::ControlPlane);
        let rotation = planes
            .iter()
            .find_map(|it| it.report.rotation.as_ref())
            .map(|it| &it.rotation)
            .or(fresh)?;
        planes.sort_by_key(|listed| {
            cluster.and_then(|it| it.node(listed.name())).is_none_or(|node| !node.is_down)
        });
        workers.retain(|_| rotation.authorities().is_some());
        Some(Self { rotation, is_at_once: false, cluster, planes, workers })
    }

    pub fn has_begun(&self, stage: RotationStage) -> bool {
        self.records().any(|it| it.reached >= Some(stage))
    }

    pub fn is_due(&self, stage: RotationStage) -> bool {
        self.planes.iter().chain(&self.workers).any(|it| self.reached(it) < Some(stage))
    }

    /// When the last control plane switched to the new key, if that is all that they have done.
    pub fn switched(&self) -> Option<Timestamp> {
        let is_between =
            self.planes.iter().all(|it| self.reached(it) == Some(RotationStage::Issue));
        self.records().filter_map(|it| it.at).max().filter(|_| is_between)
    }

    /// The next stage is planned again, without the workers that have failed.
    pub fn add(&self, plan: &mut Plan, stage: RotationStage) {
        if !self.is_due(stage) {
            return;
        }
        match (&self.rotation.keys, stage) {
            _ if self.is_at_once => {}
            (Keys::Encryption { old, .. }, RotationStage::Serve) => {
                then(plan, ClusterOrder::Rewrite(old.clone()))
            }
            // After a kill, the API server of the first may be down until its own order has run.
            (_, RotationStage::Issue | RotationStage::Serve) if self.cluster.is_some() => {
                self.publish(plan, false)
            }
            _ => {}
        }
        let order = |listed: &ListedHost| {
            let order = RotationOrder {
                rotation: self.rotation.clone(),
                stage,
                is_at_once: self.is_at_once,
                credential: None,
            };
            HostOrder::Rotate(listed.host.role, Box::new(order))
        };
        let (is_due, start) = (|it: &&ListedHost| self.reached(it) < Some(stage), plan.end());
        for listed in self.planes.iter().filter(is_due) {
            let cleared = match stage {
                _ if self.is_at_once => start.clone(),
                RotationStage::Serve => plan.end(),
                _ => rolling::gate(plan, self.cluster, listed.name()),
            };
            plan.then(
                &cleared,
                [Task::new(PHASE, RemoteStep::On(listed.host.target.clone(), order(listed)))],
            );
        }
        if let Some(last) = self.planes.last().filter(|_| self.is_at_once) {
            then(plan, ClusterOrder::AwaitControlPlanes { after: last.name().clone() });
        }
        let workers = self
            .workers
            .iter()
            .filter(is_due)
            .map(|it| Task::new(PHASE, RemoteStep::Try(it.host.target.clone(), order(it))));
        plan.then(&plan.end(), workers);
        plan.replan();
    }

    pub fn finish(&self, plan: &mut Plan) {
        if let Some(last) = self.planes.last().filter(|_| self.cluster.is_none()) {
            then(plan, ClusterOrder::AwaitControlPlanes { after: last.name().clone() });
        }
        self.publish(plan, true);
        self.forget(plan);
    }

    /// The control planes last, whose records say that there is a rotation.
    pub fn forget(&self, plan: &mut Plan) {
        let order = HostOrder::command(
            "end-rotation",
            "delete the record of the rotation",
            ["host", "end-rotation"],
        );
        for hosts in [&self.workers, &self.planes] {
            plan.then(
                &plan.end(),
                hosts.iter().map(|it| {
                    Task::new(PHASE, RemoteStep::On(it.host.target.clone(), order.clone()))
                }),
            );
        }
    }

    fn publish(&self, plan: &mut Plan, is_final: bool) {
        then(plan, ClusterOrder::PublishKeys { rotated: self.rotation.rotated(), is_final });
    }

    fn record(&self, listed: &ListedHost<'a>) -> Option<&'a RotationRecord> {
        listed.report.rotation.as_ref().filter(|it| it.rotation.started == self.rotation.started)
    }

    fn records(&self) -> impl Iterator<Item = &'a RotationRecord> {
        self.planes.iter().filter_map(|listed| self.record(listed))
    }

    /// A host without a record has missed the rotation so far, has joined during it, or is done.
    fn reached(&self, listed: &ListedHost<'a>) -> Option<RotationStage> {
        if let Some(record) = self.record(listed) {
            return record.reached;
        }
        let is_done = match self.rotation.authorities() {
            Some(ca) => !listed.report.ca.contains(&ca.old_pin),
            None => {
                self.has_begun(RotationStage::Drop)
                    && self.records().all(|it| it.reached == Some(RotationStage::Drop))
            }
        };
        // The second stage has all of the first in it.
        if is_done {
            Some(RotationStage::Drop)
        } else {
            self.has_begun(RotationStage::Issue).then_some(RotationStage::Trust)
        }
    }
}

fn then(plan: &mut Plan, order: ClusterOrder) {
    plan.then(&plan.end(), [Task::new(PHASE, RemoteStep::InCluster(order))]);
}
