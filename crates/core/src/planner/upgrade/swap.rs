//! Puts an attempt's manifests in place, or puts the old ones back.

use std::time::Duration;

use super::manifests::{tag_of, version_of};
use super::{CONTROL_PLANE, Upgrade, UpgradeFacts, etcd, skew};
use crate::kube::Component;
use crate::node::restart::{Action, ROLLBACK, Restart, Target, without_stand_in};
use crate::plan::Plan;
use crate::planner::certs::renew;
use crate::state::SavedFile;
use crate::state::upgrade::{Attempt, Swap};
use crate::step::{KeyPolicy, StateStep, Step};
use crate::{Problem, problem};

pub struct Swapping<'a> {
    upgrade: &'a Upgrade,
    facts: &'a UpgradeFacts,
    attempt: &'a Attempt,
    pub restart: Restart<'a>,
}

/// Restores the manifests from before an unverified attempt. Renewed certificates stay,
/// since the old binaries can use them.
pub fn rollback(upgrade: &Upgrade, facts: &UpgradeFacts) -> Plan {
    let mut plan = Plan::default();
    let Some(attempt) = &facts.attempt else { return plan };
    if let Err(problem) = Swapping::new(upgrade, facts, attempt).roll_back(&mut plan) {
        plan.unchecked.push(problem);
    }
    plan
}

impl<'a> Swapping<'a> {
    pub fn new(upgrade: &'a Upgrade, facts: &'a UpgradeFacts, attempt: &'a Attempt) -> Self {
        let restart = Restart {
            timeouts: upgrade.config.timeouts.clone(),
            two_voters: upgrade.two_voters,
            ..Restart::new(&facts.node, CONTROL_PLANE, format!("upgrade to {}", attempt.version))
        };
        Self { upgrade, facts, attempt, restart }
    }

    /// For an attempt that has been saved, by this run or by one that was killed.
    pub fn resume(&self, plan: &mut Plan) -> Result<(), Problem> {
        let version = &self.attempt.version;
        if plan.skips(CONTROL_PLANE) {
            return Err(problem!(Unfinished, "an upgrade to {version} did not finish")
                .next("finish it first: run that command again"));
        }
        if self.is_superseded() {
            plan.warnings.push(format!(
                "an upgrade to {version} did not finish, and is forgotten: the images have changed since"
            ));
            self.restart.finish(plan, [StateStep::EndUpgrade.into()]);
            return Ok(());
        }
        self.restart.lock(plan);
        let Some(other) = self.upgrade.config.version.as_ref().filter(|other| *other != version)
        else {
            return self.forward(plan);
        };
        let is_in_place = self.swaps().all(|(component, swap)| self.runs(component, swap));
        let old = self.attempt.swap(Component::ApiServer).and_then(|it| version_of(&it.before));
        skew::check(old.as_ref().filter(|_| !is_in_place).unwrap_or(version), other)?;
        let outcome = if is_in_place { "finished" } else { "rolled back" };
        plan.warnings.push(format!(
            "an upgrade to {version} did not finish; it is {outcome}, and then this node goes to {other}"
        ));
        if is_in_place { self.forward(plan) } else { self.roll_back(plan) }
    }

    pub fn forward(&self, plan: &mut Plan) -> Result<(), Problem> {
        let targets = self.swaps().map(|(component, swap)| {
            let action = if self.runs(component, swap) { Action::Verify } else { Action::Replace };
            let manifest = self.written(component, swap).unwrap_or(&swap.after);
            let (before, after) = (self.renewals(component), self.once_healthy(component));
            Target { before, after, ..Target::new(component, manifest, action) }
        });
        self.restart.run(plan, targets.collect())?;
        self.restart.finish(plan, [StateStep::EndUpgrade.into()]);
        Ok(())
    }

    /// If it cannot, the attempt stays on record, so that the next run goes on with it.
    fn roll_back(&self, plan: &mut Plan) -> Result<(), Problem> {
        self.check_rollback().map_err(|why| {
            problem!(RollbackFailed, "etcd is not rolled back: {why}")
                .next("fix its manifest, and run this again; or: kubetide restore BACKUP")
        })?;
        let restart = Restart { phase: ROLLBACK, ..self.restart.clone() };
        restart.roll_back(plan, self.swaps().map(|(component, swap)| (component, &swap.before)))?;
        restart.add(plan, [restart.await_api()]);
        restart.finish(plan, [StateStep::EndUpgrade.into()]);
        Ok(())
    }

    fn swaps(&self) -> impl Iterator<Item = (Component, &'a Swap)> {
        Component::ALL.into_iter().filter_map(|it| Some((it, self.attempt.swap(it)?)))
    }

    /// Whether kubeadm or a person has since put in an image that the attempt knows nothing of.
    fn is_superseded(&self) -> bool {
        self.swaps().any(|(component, swap)| {
            let on_disk = self.facts.node.manifest(component).and_then(tag_of);
            on_disk.is_some() && on_disk != tag_of(&swap.before) && on_disk != tag_of(&swap.after)
        })
    }

    /// Whether the kubelet has started a pod of the new manifest.
    fn runs(&self, component: Component, swap: &Swap) -> bool {
        let uid = self.facts.node.pod_uid(component);
        self.written(component, swap).is_some() && uid.is_some() && uid != swap.old_pod.as_ref()
    }

    /// The new manifest, if it is in place. Someone may have fixed it since.
    fn written(&self, component: Component, swap: &Swap) -> Option<&'a SavedFile> {
        self.facts.node.manifest(component).filter(|file| {
            **file != swap.before
                && tag_of(file) == tag_of(&swap.after)
                && without_stand_in(file).is_none()
        })
    }

    /// Certificates that need no restart follow the API server's, so that all expire together. So
    /// do etcd's, which it reads anew for each connection.
    fn renewals(&self, component: Component) -> Vec<Step> {
        let Some(renewal) = &self.attempt.renewal else { return Vec::new() };
        let validity = Duration::from_secs(renewal.validity_seconds);
        let policy = KeyPolicy { algorithm: renewal.algorithm, validity };
        let mut users = vec![Some(component)];
        match component {
            Component::Etcd => users.clear(),
            Component::ApiServer => {
                users.insert(0, None);
                users.extend(self.upgrade.config.upgrades_etcd.then_some(Some(Component::Etcd)));
            }
            _ => {}
        }
        let renew = |user| renew::for_upgrade(&self.facts.certificates, user, policy);
        users.into_iter().flat_map(renew).collect()
    }

    fn once_healthy(&self, component: Component) -> Vec<Step> {
        let mut rest = self.attempt.clone();
        rest.swaps.remove(&component.manifest_path());
        match component {
            Component::Etcd => vec![StateStep::KeepEtcd(Box::new(rest)).into()],
            Component::ApiServer => vec![self.restart.await_api()],
            _ => Vec::new(),
        }
    }

    fn check_rollback(&self) -> Result<(), String> {
        let swap = self.attempt.swap(Component::Etcd);
        let tags = swap.and_then(|swap| tag_of(&swap.before).zip(tag_of(&swap.after)));
        let on_disk = self.facts.node.manifest(Component::Etcd).and_then(tag_of);
        match (tags, &self.facts.node.etcd) {
            (Some((old, new)), Some(member)) if on_disk.as_ref() != Some(&old) => {
                etcd::check_rollback(&old, &new, member)
            }
            _ => Ok(()),
        }
    }
}
