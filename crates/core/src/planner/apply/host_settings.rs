//! The files and kubelet arguments that the cluster file has for single hosts, and the key for Secrets.

use serde_json::json;
use std::collections::BTreeSet;
use std::path::PathBuf;

use super::inventory;
use super::inventory::ListedHost;
use super::rollout::DesiredState;
use super::{Apply, ApplyFacts, PlanBuilder};
use crate::config::Arg;
use crate::config::encryption;
use crate::config::hosts::{Listed, Role};
use crate::config::settings;
use crate::fleet::rotation::RotationStage;
use crate::fleet::{HostFile, HostReport, HostSettings, Stage};
use crate::kube::Component;
use crate::plan::After;
use crate::planner::rotate::Stages;
use crate::step::HostOrder;
use crate::{Problem, problem};

impl Apply {
    pub fn settings_for(&self, host: &Listed) -> HostSettings {
        let own = self
            .file
            .files
            .iter()
            .zip(&self.files)
            .filter(|(entry, _)| entry.hosts.contains(&host.target.name));
        HostSettings {
            files: own.map(|(entry, file)| (entry.path.clone(), file.clone())).collect(),
            kubelet_args: host.kubelet_args.clone(),
            inherited_args: self.file.inherited_kubelet_args(host.role),
        }
    }

    /// As the lines of a diff. A file's contents are never shown.
    pub(super) fn own_changes(
        &self,
        host: &Listed,
        report: &HostReport,
        facts: &ApplyFacts,
    ) -> Vec<String> {
        let wanted = self.settings_for(host).as_placed();
        let placed = report.rollout.as_ref().map(|it| it.placed.clone()).unwrap_or_default();
        let stamps = facts.stamps.get(&host.target.name);
        let file = |path: &PathBuf| {
            let sign = match (placed.files.get(path), wanted.files.get(path)) {
                (_, None) => '-',
                (None, _) => '+',
                (was, now) if was == now && stamps.and_then(|it| it.get(path)) == now => {
                    return None;
                }
                _ => '!',
            };
            Some(format!("{sign} file {}", path.display()))
        };
        let paths = BTreeSet::from_iter(placed.files.keys().chain(wanted.files.keys()));
        let args = |args: &[Arg]| json!({"kubelet": {"extraArgs": args}});
        let args = settings::diff(&args(&placed.kubelet_args), &args(&wanted.kubelet_args));
        paths.into_iter().filter_map(file).chain(args).collect()
    }
}

impl PlanBuilder<'_> {
    /// Before their preflight is believed, and before they join.
    pub(super) fn supply_new_hosts(&mut self, after: &After) {
        for listed in self.hosts.iter().filter(|it| it.report.stage != Stage::Member) {
            let (on_disk, mut files) =
                (self.facts.stamps.get(listed.name()), self.apply.settings_for(listed.host).files);
            files.retain(|path, file| on_disk.and_then(|it| it.get(path)) != Some(&file.stamp()));
            let files =
                Vec::from_iter(files.into_iter().map(|(path, it)| {
                    HostFile::new(path, it.mode, it.contents.expose().as_bytes())
                }));
            if !files.is_empty() {
                self.order(
                    after,
                    &listed.host.target,
                    HostOrder::AddFiles { files, replaces: true },
                    None,
                );
                self.adds_files = true;
            }
        }
    }

    /// Every API server can read the new key before any writes with it, so the flag is rolled out
    /// between the first stage of a rotation and the rest.
    pub(super) fn encrypt(
        &mut self,
        after: &After,
        desired: &DesiredState,
    ) -> Result<After, Problem> {
        let hosts = inventory::reached(&self.apply.file, self.facts);
        let Some(stages) = Stages::of(&hosts, Some(self.cluster), self.facts.fresh_keys.as_ref())
        else {
            return Ok(after.clone());
        };
        let command = stages.rotation.command();
        if !stages.rotation.is_first_encryption() {
            if self
                .hosts
                .iter()
                .any(|it| it.host.role == Role::ControlPlane && it.report.stage != Stage::Member)
            {
                return Err(problem!(
                    Unfinished,
                    "no control plane can join while a rotation is unfinished"
                )
                .next(command));
            }
            self.plan.warnings.push(format!("a rotation is unfinished; to resume it: {command}"));
            return Ok(after.clone());
        }
        let has_own = |it: &&ListedHost| {
            it.report
                .manifests
                .get(&Component::ApiServer)
                .is_some_and(|pod| pod.flag(encryption::FLAG).is_some())
        };
        if let Some(listed) = hosts
            .iter()
            .filter(|it| it.report.rotation.is_none())
            .find(has_own)
            .filter(|_| !stages.has_begun(RotationStage::Trust))
        {
            let problem = problem!(
                Conflict,
                "its API server has --{} already, and a new key could not read its Secrets",
                encryption::FLAG
            );
            return Err(problem
                .of(&listed.host.target)
                .next("put that argument into the file in place of encryptSecrets"));
        }
        if self.apply.is_limited {
            return Err(problem!(Usage, "encryptSecrets changes every control plane")
                .next("leave out --limit"));
        }
        let [has_flag, wants_flag] = [&desired.change.stored, &desired.change.wanted]
            .map(|it| it.read().map(|it| it.own_encryption().is_some()));
        match (has_flag?, wants_flag?) {
            (false, true) => stages.add(&mut self.plan, RotationStage::Trust),
            (false, false) => stages.forget(&mut self.plan),
            (true, _) => {
                [RotationStage::Issue, RotationStage::Serve, RotationStage::Drop]
                    .into_iter()
                    .for_each(|it| stages.add(&mut self.plan, it));
                stages.finish(&mut self.plan);
            }
        }
        Ok(self.plan.end())
    }
}
