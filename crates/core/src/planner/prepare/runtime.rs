//! The container runtime, its registries and its images.

use std::path::Path;

use super::{Builder, PHASE};
use crate::base::words::list;
use crate::bundle::Image;
use crate::kube::CriSocket;
use crate::kube::ImageRef;
use crate::kube::programs::Program;
use crate::plan::{After, Task};
use crate::render::host::{self, CONTAINERD};
use crate::step::{FileStep, PrepareStep, Step};
use crate::{Problem, problem};

pub const CRI_O: &str = "crio.service";

impl Builder<'_> {
    /// Returns the unit that has to be running and enabled, unless that is not for kubetide to see to.
    pub(super) fn choose_runtime(&mut self) -> Result<Option<&'static str>, Problem> {
        let (order, facts) = (self.order, self.facts);
        let unit = [CONTAINERD, CRI_O].into_iter().find(|unit| facts.units.contains_key(unit));
        let is_other =
            facts.socket.as_ref().is_some_and(|it| !it.is_same(&CriSocket::containerd()));
        let has_none = unit.is_none()
            && !facts.found.contains_key(&Program::Containerd)
            && !facts.runtime.is_known();
        if !is_other && (has_none || facts.owns(Program::Containerd)) {
            self.own_containerd()?;
            return Ok(Some(CONTAINERD));
        }
        if order.registries.as_ref().is_some_and(|all| !all.is_empty()) {
            self.plan.warnings.push("registries is not applied here: kubetide did not install this runtime, and leaves its configuration alone".into());
        }
        if facts.runtime.is_known() {
            self.check_sandbox_image()?;
            self.keep(Program::Containerd);
            return Ok(None);
        }
        if facts.is_cri_disabled {
            let users = Some(&facts.foreign_namespaces).filter(|all| !all.is_empty());
            return Err(problem!(Conflict, "this host's containerd has its CRI plugin disabled, as Docker's package leaves it")
                .detail("kubetide does not rewrite its configuration, or restart it")
                .details(users.map(|all| format!("it runs containers of {}", list(all))))
                .next(format!("remove \"cri\" from disabled_plugins in {}, and when it suits you: systemctl restart containerd", host::CONTAINERD_CONFIG)));
        }
        // One that is stopped runs no container that starting it could disturb.
        match unit.filter(|unit| !is_other && !facts.is_member && !facts.units[unit].active) {
            Some(unit) => Ok(Some(unit)),
            None => Err(problem!(
                RuntimeDown,
                "this host has a runtime of its own, which does not answer"
            )
            .details(facts.runtime.why_unknown().map(String::from))
            .next("start it, or remove it so that kubetide can install one")),
        }
    }

    /// With a bundle, the host may have nowhere to pull it from.
    fn check_sandbox_image(&self) -> Result<(), Problem> {
        let (bundled, facts) = (&self.order.images, self.facts);
        let is_missing = |name: &&ImageRef| {
            !facts.images.contains_key(name) && bundled.iter().all(|it| it.name != **name)
        };
        match facts.runtime.known().and_then(|it| it.sandbox_image.as_ref()).filter(is_missing) {
            Some(name) if !bundled.is_empty() => Err(problem!(
                NotFound,
                "this host's runtime needs {name}, which neither it nor the bundle has"
            )
            .next("list it under images in the cluster file, and make the bundle again")),
            _ => Ok(()),
        }
    }

    fn own_containerd(&mut self) -> Result<(), Problem> {
        let (order, facts) = (self.order, self.facts);
        self.want(Program::Containerd)?;
        if facts.owns(Program::Runc) || !facts.found.contains_key(&Program::Runc) {
            self.want(Program::Runc)?;
        }
        // Any sandbox image serves, so a node's runtime is not restarted for a newer one.
        let sandbox = facts
            .record
            .sandbox_image
            .as_ref()
            .filter(|_| facts.is_member)
            .unwrap_or(&order.sandbox_image);
        if facts.record.sandbox_image.as_ref() != Some(sandbox) {
            self.notes.push(PrepareStep::NoteSandboxImage(sandbox.clone()).into());
        }
        host::containerd(&facts.bin_dir, sandbox).into_iter().for_each(|file| self.write(file));

        // A node's runtime is not restarted for what one login happens to have in its environment.
        if !facts.proxy_env.is_empty() && (order.is_explicit || !facts.is_member) {
            self.write(host::proxy(&facts.proxy_env));
        }
        let Some(wanted) = order.registries.as_deref().map(host::registries) else { return Ok(()) };
        for (path, _) in facts.files.iter().filter(|(_, file)| file.is_ours) {
            let is_of_registry = path.starts_with(host::REGISTRY_DIR) || path == host::CREDENTIALS;
            if is_of_registry && wanted.iter().all(|file| file.path != *path) {
                self.notes.push(FileStep::Discard { path: path.clone() }.into());
            }
        }
        wanted.into_iter().for_each(|file| self.write(file));
        Ok(())
    }

    pub(super) fn start_runtime(&mut self, after: &After, unit: Option<&'static str>) -> After {
        let (facts, Some(unit)) = (self.facts, unit) else { return after.clone() };
        let state = facts.units.get(unit).cloned().unwrap_or_default();
        let enabled = self.add(after, (!state.enabled).then_some(PrepareStep::Enable(unit)));

        // It reads a registry's hosts.toml at each pull, and the rest only as it starts.
        let is_read_once = |path: &Path| {
            path.ends_with(CONTAINERD)
                || path.starts_with("/etc/containerd") && !path.starts_with(host::REGISTRY_DIR)
        };
        let discards = self.notes.iter().any(
            |step| matches!(step, Step::File(FileStep::Discard { path }) if is_read_once(path)),
        );
        let is_outdated = facts.is_runtime_outdated
            || discards
            || self.files.iter().any(|file| is_read_once(&file.path))
            || self.builds.iter().any(|build| build.program == Program::Containerd);
        if state.active && is_outdated && !facts.foreign_namespaces.is_empty() {
            self.plan.warnings.push(format!(
                "containerd is not restarted under the containers of {}; its changes take effect after: systemctl restart containerd",
                list(&facts.foreign_namespaces)
            ));
            return enabled;
        }
        let socket = if unit == CRI_O { CriSocket::cri_o() } else { CriSocket::containerd() };
        let is_due = !state.active || is_outdated || !facts.runtime.is_known();
        self.add(&enabled, is_due.then_some(PrepareStep::StartRuntime { unit, socket }))
    }

    pub(super) fn missing_images(&self) -> Result<Vec<Image>, Problem> {
        let facts = self.facts;
        let other = facts.runtime.known().filter(|runtime| runtime.name != "containerd");
        let is_there = |image: &&Image| {
            facts.images.get(&image.name).is_some_and(|(id, is_pinned)| {
                other.is_some() || *is_pinned && id.as_ref() == Some(&image.id)
            })
        };
        let missing =
            Vec::from_iter(self.order.images.iter().filter(|image| !is_there(image)).cloned());
        match other.zip(missing.first()) {
            Some((runtime, image)) => Err(problem!(
                Unsupported,
                "kubetide imports images only into containerd, and {} lacks {}",
                runtime.name,
                image.name
            )
            .next("load the OCI archives in the bundle's images/ with skopeo, or use a registry")),
            None => Ok(missing),
        }
    }

    /// Once the kubelet has followed, an earlier bundle's images may be collected like any other.
    pub(super) fn import(&mut self, after: &After, images: Vec<Image>) {
        let (order, facts) = (self.order, self.facts);
        let socket = facts.socket.clone().unwrap_or_else(CriSocket::containerd);
        let import = |image| PrepareStep::Import { socket: socket.clone(), image }.into();
        let imported = self.plan.in_sequence(after, PHASE, images.into_iter().map(import));

        let is_current =
            !order.images.is_empty() && facts.kubelet_version.known() == Some(&order.version);
        let is_stale = |name: &&_| {
            order.images.iter().all(|it| it.name != **name)
                && facts.record.sandbox_image.as_ref() != Some(name)
        };
        let images = Vec::from_iter(facts.record.images.iter().filter(is_stale).cloned());
        if is_current && !images.is_empty() {
            self.plan.then(&imported, [Task::new(PHASE, PrepareStep::Unpin { socket, images })]);
        }
    }
}
