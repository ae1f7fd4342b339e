//! The upgrade of the whole cluster.
//!
//! A kubelet may not be newer than any API server, so every control plane's pods come first. The
//! kubelets follow: the control planes' one at a time, then the workers' in batches. A Node is marked
//! from its drain until it is back in service, which is all that a second run needs to be told.

mod backlog;
mod check;

pub use backlog::{Backlog, NodeBacklog, is_behind};

use super::rolling;
use super::rolling::Pace;
use super::{PlanBuilder, in_cluster};
use crate::base::words::some_of;
use crate::config::hosts::Role;
use crate::facts::Node;
use crate::fleet::Preparation;
use crate::kube::{KubernetesVersion, NodeName};
use crate::plan::{After, Task};
use crate::step::{ClusterOrder, HostOrder, KubeletInstall, RemoteStep, Step, UpgradeScope};
use crate::{Code, Kept, Problem, Refusal, problem};

/// Whether a node is back with its new kubelet. Checks once: the workstation polls.
pub fn check_kubelet(
    node: Node,
    to: Option<&KubernetesVersion>,
    must_be_ready: bool,
) -> Result<(), Problem> {
    if let Some(has) = node.version.filter(|has| to.is_some_and(|to| is_behind(Some(has), to))) {
        return Err(problem!(VersionSkew, "its Node reports {has}"));
    }
    if node.is_silent || must_be_ready && !node.ready {
        return Err(Problem::new(
            Code::NodeNotReady,
            node.trouble.unwrap_or("it is not Ready".into()),
        ));
    }
    Ok(())
}

/// Whether its outcome is the same before an upgrade as after it.
fn suits_any_version(task: &Task) -> bool {
    matches!(
        task.step,
        Step::Remote(
            RemoteStep::Try(_, HostOrder::Prepare(_))
                | RemoteStep::On(
                    _,
                    HostOrder::CopyProgram | HostOrder::Prepare(_) | HostOrder::InstallAgent(_)
                )
                | RemoteStep::InCluster(
                    ClusterOrder::ApplyObjects { .. }
                        | ClusterOrder::Label { .. }
                        | ClusterOrder::Taint { .. }
                        | ClusterOrder::NoteApplied(_)
                        | ClusterOrder::NoteDeparture { .. }
                )
        )
    )
}

fn name<'a>(progress: &'a &NodeBacklog) -> &'a NodeName {
    &progress.node.name
}

impl PlanBuilder<'_> {
    /// It comes after everything else.
    pub(super) fn upgrade(&mut self, backlog: &Backlog) -> Result<(), Refusal> {
        let cluster = self.cluster;
        self.note_old_kubelets(backlog);
        if backlog.is_empty() {
            return Ok(());
        }
        let others = Vec::from_iter(self.plan.tasks().iter().filter(|it| !suits_any_version(it)));
        check::is_alone(backlog, &others)?;
        let mut problems = check::kubelets(backlog, cluster);
        problems.extend(check::limit(backlog, self.facts));
        let rotation = self
            .hosts
            .iter()
            .find_map(|it| it.report.rotation.as_ref().filter(|_| it.report.is_control_plane));
        problems.extend(rotation.map(|it| {
            problem!(Unfinished, "an upgrade has to wait until the rotation has finished")
                .next(it.rotation.command())
        }));
        if !others.is_empty() {
            // An upgrade that has begun may depend on those, such as the removal of a dead member.
            self.plan.replan();
        } else if !backlog.nodes.iter().any(NodeBacklog::is_interrupted) {
            problems.extend(check::health(backlog, cluster, self.unlisted));
            if problems.is_empty() {
                problems = check::dry_runs(self.facts);
                problems.retain(|it| !(self.is_preparing() && it.code == Code::ImageUnavailable));
            }
        }
        if !problems.is_empty() {
            return Err(Refusal(problems));
        }

        let planes = Vec::from_iter(backlog.of_role(Role::ControlPlane));
        if matches!(planes[..], [only] if only.upgrade.is_some() || only.replaces_kubelet) {
            let warning = "there is one control plane, so the API is down while it restarts";
            self.plan.warnings.push(warning.into());
        }
        let (has_peers, to) = (planes.len() > 1, &backlog.to);
        let pace = Pace::ControlPlanes { has_peers };
        let due =
            Vec::from_iter(planes.iter().copied().filter(|progress| progress.upgrade.is_some()));
        let supplied = self.supply(backlog);
        let done = self.roll_through(&supplied, &due, name, pace, |builder, after, batch| {
            let done = builder.upgrade_node(after, batch[0]);
            // Its pods may be down until then, and every other host's checks would fail.
            if batch[0].is_interrupted() {
                builder.plan.replan();
            }
            done
        });
        let has_vip = has_peers
            && self.apply.file.lay_over_agent(&cluster.agent, &cluster.applied)?.moves_clients();
        let due =
            Vec::from_iter(planes.iter().copied().filter(|progress| progress.is_out_of_service()));
        let done = self.roll_through(&done, &due, name, pace, |builder, after, batch| {
            let drained = builder.drain(after, batch, to);
            // A new kubelet restarts every static pod.
            let hand_over = in_cluster(ClusterOrder::HandOver { name: batch[0].node.name.clone() });
            let moves = has_vip && batch[0].replaces_kubelet;
            let released = builder.plan.then(&drained, moves.then_some(hand_over));
            builder.replace_kubelet(&released, batch[0], to)
        });
        self.upgrade_workers(&done, backlog);
        Ok(())
    }

    /// Every host has what it needs before the first is changed. A bundle's images are imported by now.
    fn supply(&mut self, backlog: &Backlog) -> After {
        let before = self.plan.end();
        let replaced = backlog.nodes.iter().filter(|progress| progress.replaces_kubelet);
        self.fetch_kubelets(&before, replaced.map(|progress| progress.listed));
        if backlog.from != backlog.to
            && self.apply.bundle.is_none()
            && !backlog.nodes.iter().any(NodeBacklog::is_interrupted)
        {
            for NodeBacklog { listed, upgrade, .. } in &backlog.nodes {
                if let Some(upgrade) = upgrade.clone() {
                    self.order(&before, &listed.host.target, HostOrder::PullImages(upgrade), None);
                }
            }
        }
        self.plan.end()
    }

    fn upgrade_workers(&mut self, done: &After, backlog: &Backlog) {
        let workers = || backlog.of_role(Role::Worker);
        let all = workers().count();
        let size = rolling::batch_size(self.apply.batch_size, all);
        let due = Vec::from_iter(workers().filter(|progress| progress.is_due()));
        if due.len() == all && size >= all && due.iter().any(|progress| progress.replaces_kubelet) {
            let warning = "no worker is left in service during the drain, so its pods may be down";
            self.plan.warnings.push(warning.into());
        }
        self.roll_through(done, &due, name, Pace::Batches(size), |builder, after, batch| {
            let written = batch.iter().map(|progress| builder.upgrade_node(after, progress));
            let written = written.fold(After::START, |all, one| all.and(&one));
            let drained = builder.drain(&written, batch, &backlog.to);
            let back = batch
                .iter()
                .map(|progress| builder.replace_kubelet(&drained, progress, &backlog.to));
            back.fold(After::START, |all, one| all.and(&one))
        });
    }

    fn upgrade_node(&mut self, after: &After, progress: &NodeBacklog) -> After {
        let Some(upgrade) = progress.upgrade.clone() else { return after.clone() };
        let why = (upgrade.reach == UpgradeScope::Cluster)
            .then_some("after a backup; a control plane that fails its upgrade is rolled back");
        self.order(after, &progress.listed.host.target, HostOrder::Upgrade(upgrade), why)
    }

    fn drain(&mut self, after: &After, batch: &[&NodeBacklog], to: &KubernetesVersion) -> After {
        let due = batch.iter().filter(|progress| progress.replaces_kubelet);
        let names = Vec::from_iter(due.map(|progress| progress.node.name.clone()));
        let (is_due, overrides) = (!names.is_empty(), self.apply.overrides.clone());
        let order = ClusterOrder::Drain { names, to: Some(to.clone()), overrides };
        self.plan.then(after, is_due.then(|| in_cluster(order)))
    }

    fn replace_kubelet(
        &mut self,
        after: &After,
        progress: &NodeBacklog,
        to: &KubernetesVersion,
    ) -> After {
        let (name, mut done) = (|| progress.node.name.clone(), after.clone());
        if progress.replaces_kubelet {
            let own =
                self.orders.of(progress.listed).filter(|_| progress.listed.report.owns_kubelet());
            let script = self.apply.install_kubelet.clone().filter(|_| own.is_none());
            if let Some(order) = own {
                let order = HostOrder::Prepare(Box::new(Preparation { upgrades: true, ..order }));
                done = self.order(&done, &progress.listed.host.target, order, None);
            }
            let install = KubeletInstall { script, to: to.clone(), restarts: true };
            let why = progress.node.version.as_ref().map(|has| format!("it runs {has}"));
            let order = HostOrder::InstallKubelet(install);
            done = self.order(&done, &progress.listed.host.target, order, why.as_deref());
        }
        let NodeBacklog { must_be_ready, .. } = *progress;
        let back = ClusterOrder::AwaitKubelet { name: name(), to: to.clone(), must_be_ready };
        done = self.plan.then(&done, [in_cluster(back)]);
        if progress.listed.host.role == Role::ControlPlane {
            let healthy = ClusterOrder::AwaitControlPlanes { after: name() };
            done = self.plan.then(&done, [in_cluster(healthy)]);
        }
        self.plan.then(&done, [in_cluster(ClusterOrder::PutBack { name: name() })])
    }

    /// A cluster may run with older kubelets for as long as it likes.
    fn note_old_kubelets(&mut self, backlog: &Backlog) {
        let Backlog { from, to, nodes } = backlog;
        let is_old = |version: &Option<_>| is_behind(version.as_ref(), to);
        let left = nodes
            .iter()
            .filter(|progress| is_old(&progress.node.version) && !progress.replaces_kubelet);
        let left = some_of(left.map(|progress| &progress.node.name));
        if !left.is_empty() {
            let what = format!("the kubelets that are older than {to}: {left}");
            self.plan.kept.push(Kept::new(what, "the file has no installKubelet"));
        }
        let old = self.cluster.nodes.iter().filter(|node| is_old(&node.version));
        let missed = some_of(old.map(|node| &node.name).filter(|name| !self.is_listed(name)));
        if from != to && !missed.is_empty() {
            self.plan.warnings.push(format!(
                "nodes that the file does not list keep their old kubelets: {missed}"
            ));
        }
    }
}
