//! `init`, `join` or one of their phases, on a host that already has the files that they write.
//!
//! A file that is replaced is copied first, and the settings that it loses are named. A running
//! component is restarted like any other, and etcd is never pointed at other data.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::base::words::some_of;
use crate::etcd::TwoVoters;
use crate::facts::StaticPod;
use crate::kube::Component;
use crate::node::restart::{Action, ROLLBACK, Restart, Target, without_stand_in};
use crate::node::{NodeFacts, edits};
use crate::plan::Plan;
use crate::state::SavedFile;
use crate::step::{KubeletStep, RolloutStep};
use crate::{Problem, problem};

/// The control plane that the command found on this host.
#[derive(Clone, Debug)]
pub struct Existing {
    /// As it is now.
    pub node: NodeFacts,
    /// When the command began, and the manifests as they were then.
    pub since: Timestamp,
    pub manifests: BTreeMap<Component, SavedFile>,
    /// This run has stopped a component.
    pub has_restarted: bool,
    /// Unset only if the directory that etcd's manifest leads to holds no member.
    pub has_data: bool,
}

impl Existing {
    /// `wanted` are manifests for components that have one.
    pub(crate) fn replace(
        &self,
        plan: &mut Plan,
        restart: Restart,
        wanted: Vec<(Component, SavedFile)>,
    ) -> Result<(), Problem> {
        let (node, mut copies) = (&self.node, Vec::new());
        let mut due = BTreeMap::from_iter(Component::ALL.into_iter().filter_map(|component| {
            Some((component, without_stand_in(node.manifest(component)?)?))
        }));
        for (component, new) in wanted {
            let Some(old) = node.manifest(component) else { continue };
            let path = component.manifest_path();
            let mut lost = Vec::new();
            if let Some((old, new)) = old.pod().zip(new.pod()) {
                self.check_data(&old, &new).map_err(|problem| problem.of(path.display()))?;
                let (old, new) = (old.into_value(), new.into_value());
                if edits::is_same(&old, &new) {
                    continue;
                }
                lost = edits::find(&old, &[new]);
                lost.retain(|edit| !edit.is_deletion());
            }
            let (copy, step) = edits::keep_copy(edits::MANIFEST_COPIES, self.since, &path, old);
            let loses = (!lost.is_empty()).then(|| format!(", and loses {}", some_of(lost)));
            plan.warnings.push(format!(
                "{} is replaced{}; a copy stays in {}",
                path.display(),
                loses.unwrap_or_default(),
                copy.display()
            ));
            // After a killed run, the first copy has the real one.
            copies.extend((!due.contains_key(&component)).then_some(step));
            due.insert(component, new);
        }
        if due.is_empty() {
            return Ok(());
        }

        // An API server cannot become ready on an etcd that only a later phase will repair.
        let awaits_etcd = node.etcd.as_ref().is_some_and(|it| it.fails_probe)
            && !due.contains_key(&Component::Etcd);
        let verifies = !restart.awaits_peers() && !awaits_etcd;
        let restart = Restart { two_voters: TwoVoters::AcceptPause, verifies, ..restart };
        let has_kubelet = node.kubelet.known().is_some_and(|unit| unit.active);
        let (mut writes, mut targets) = (Vec::new(), Vec::new());
        for (component, manifest) in due {
            let is_parked = node.manifest(component).and_then(without_stand_in).is_some();
            let is_up =
                node.pod(component).is_some() || node.healthy.get(&component) == Some(&true);
            // Without its etcd it serves nobody, so there is nothing to wait for or go back to.
            if has_kubelet && (is_up && !awaits_etcd || is_parked) {
                targets.push(Target::new(component, &manifest, Action::Replace));
                continue;
            }
            // Pods outlive their kubelet, and the next one will restart this.
            if is_up {
                restart.permit(component)?;
            }
            writes.push(RolloutStep::WriteManifest { component, manifest });
        }
        let writes = copies.into_iter().chain(writes.into_iter().map(Into::into));
        if targets.is_empty() {
            restart.add(plan, writes);
            // A kubelet that has not reached the API since it started never finishes ending a pod,
            // and so never starts the one that replaces it.
            let is_cut_off = has_kubelet && node.healthy.get(&Component::ApiServer) == Some(&false);
            restart.add(plan, is_cut_off.then_some(KubeletStep::Restart.into()));
            return Ok(());
        }
        restart.lock(plan);
        restart.add(plan, writes);
        restart.run(plan, targets)?;
        restart.finish(plan, None);
        Ok(())
    }

    /// After a restart that failed, the manifests that the command found.
    pub fn rollback(&self) -> Plan {
        let mut plan = Plan::default();
        if !self.has_restarted {
            return plan;
        }
        let restart = Restart::new(&self.node, ROLLBACK, "the rollback of a phase");
        let restart = Restart { two_voters: TwoVoters::AcceptPause, ..restart };
        let real = |(it, old): (&Component, &SavedFile)| {
            (*it, without_stand_in(old).unwrap_or_else(|| old.clone()))
        };
        let mut old = Vec::from_iter(self.manifests.iter().map(real));
        old.retain(|(component, old)| self.node.manifest(*component) != Some(old));
        let minor = |file: &SavedFile| {
            file.pod()?.image_ref()?.version().map(|it| (it.major(), it.minor()))
        };
        let now = self.node.manifest(Component::Etcd).and_then(minor);
        if old.extract_if(.., |(it, old)| *it == Component::Etcd && minor(old) != now).count() > 0 {
            let problem = problem!(
                RollbackFailed,
                "etcd is not rolled back: its data may be of the new release"
            );
            plan.unchecked.push(problem.next("see what is wrong: kubetide doctor"));
        }
        match restart.roll_back(&mut plan, old.iter().map(|(component, old)| (*component, old))) {
            Ok(()) => restart.finish(&mut plan, None),
            Err(problem) => plan.unchecked.push(problem),
        }
        plan
    }

    fn check_data(&self, old: &StaticPod, new: &StaticPod) -> Result<(), Problem> {
        let mut places = old.data_places().into_iter().zip(new.data_places());
        let Some(((flag, was), (_, would))) = places.find(|(old, new)| old != new && self.has_data)
        else {
            return Ok(());
        };
        let [was, would] = [was, would].map(|it| it.unwrap_or_else(|| "its default".into()));
        let field = if flag == "data-dir" { "etcd.local.dataDir" } else { flag };
        Err(problem!(DataAtRisk, "--{flag} would change from {was} to {would}")
            .detail("the cluster would start empty")
            .next(format!("set {field} to {was} in the configuration, then run this again")))
    }
}
