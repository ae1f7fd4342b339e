//! Renders and writes the control plane's manifests, for `init` and `join`.

use serde_json::Value;

use super::Setup;
use super::existing::Existing;
use super::pki::PkiPlanner;
use crate::codec::patch::{Patches, Target};
use crate::codec::yaml;
use crate::config::ClusterConfig;
use crate::facts::{Accounts, Manifests, StaticPod};
use crate::kube::{CONTROLLERS, Component};
use crate::node::restart::Restart;
use crate::plan::{After, Plan, Task};
use crate::render::certs::Authority;
use crate::render::{ControlPlaneNode, RenderedFile, manifests, rootless};
use crate::state::SavedFile;
use crate::step::{AccountStep, RolloutStep};
use crate::{Problem, Secret, problem};

/// Those that come once etcd is there.
const SERVERS: [Component; 3] =
    [Component::ApiServer, Component::ControllerManager, Component::Scheduler];

pub(crate) struct StaticPods<'a> {
    pub setup: &'a Setup<'a>,
    pub node: &'a ControlPlaneNode<'a>,
    pub external_ca: bool,
    /// Of each in [`Component::ALL`].
    pub phases: [&'static str; 4],
}

impl<'a> StaticPods<'a> {
    pub fn new(setup: &'a Setup, pki: &'a PkiPlanner, phases: [&'static str; 4]) -> Self {
        Self { setup, node: pki.node, external_ca: pki.is_external(Authority::Cluster), phases }
    }

    /// The manifests name the accounts by number, so those come a round earlier.
    pub fn create_accounts(&self, plan: &mut Plan, after: &After) -> After {
        let has = &self.setup.facts.accounts;
        let groups = Vec::from_iter(rootless::groups().filter(|it| !has.groups.contains_key(*it)));
        let user = |component| {
            let further = rootless::reads_signing_key(component).then_some(rootless::KEY_READERS);
            Some((rootless::account(component), further)).filter(|it| !has.users.contains_key(it.0))
        };
        let users = Vec::from_iter(Component::ALL.into_iter().filter_map(user));
        let is_needed = self.node.cluster.is_rootless() && !(groups.is_empty() && users.is_empty());
        let Some(phase) = self.phases.into_iter().find(|phase| is_needed && !plan.skips(phase))
        else {
            return after.clone();
        };
        plan.then_replan(after, [Task::new(phase, AccountStep::Create { groups, users })])
    }

    /// `members` are those that etcd starts with, or none in a new cluster.
    pub fn write_all(
        &self,
        plan: &mut Plan,
        after: &After,
        members: &[(String, String)],
    ) -> Result<After, Problem> {
        self.write(plan, after, &Component::ALL, members, self.setup.facts.existing.as_ref())
    }

    /// For a member that joins. It has no vote yet, so its restart costs nothing.
    pub fn write_etcd(
        &self,
        plan: &mut Plan,
        after: &After,
        members: &[(String, String)],
    ) -> Result<After, Problem> {
        self.write(plan, after, &[Component::Etcd], members, None)
    }

    pub fn write_servers(&self, plan: &mut Plan, after: &After) -> Result<After, Problem> {
        self.write(plan, after, &SERVERS, &[], self.setup.facts.existing.as_ref())
    }

    /// Each is asked where its manifest has it listen, whoever wrote or patched that.
    pub fn await_controllers(
        &self,
        plan: &mut Plan,
        after: &After,
        phase: &'static str,
    ) -> Result<After, Problem> {
        if plan.skips(phase) || !self.node.cluster.waits_for_controllers() {
            return Ok(after.clone());
        }
        let mut waits = Vec::new();
        for component in CONTROLLERS {
            let manifest = match self.setup.facts.files.get(component.manifest_path()) {
                Some(on_disk) if plan.skips(self.phase(component)) => on_disk.to_owned(),
                _ => self.render(component, &[])?.contents,
            };
            let pod = StaticPod::parse(&manifest)
                .map_err(|it| it.of(component.manifest_path().display()))?;
            let url = manifests::controller_health_url(self.node, component, &pod);
            let limit = self.node.timeouts.control_plane_component_health_check;
            waits.extend(self.setup.await_health(phase, component.name(), url, limit));
        }
        Ok(plan.then(after, waits))
    }

    fn write(
        &self,
        plan: &mut Plan,
        after: &After,
        components: &[Component],
        members: &[(String, String)],
        existing: Option<&Existing>,
    ) -> Result<After, Problem> {
        let (mut written, mut replacements) = (None::<After>, Vec::new());
        for &component in components {
            let is_external =
                component == Component::Etcd && self.node.cluster.etcd.local().is_none();
            if is_external || plan.skips(self.phase(component)) {
                continue;
            }
            let RenderedFile { path, mode, contents } = self.render(component, members)?;
            let is_due = self.setup.facts.files.get(&path) != Some(&contents);
            let manifest = SavedFile { mode, contents: Secret::new(contents) };
            let mut done = plan.then(after, self.give_files(component));
            if existing.is_some_and(|it| it.manifests.contains_key(&component)) {
                replacements.push((component, manifest));
            } else if is_due {
                let write = RolloutStep::WriteManifest { component, manifest };
                done = plan.then(&done, [Task::new(self.phase(component), write)]);
            }
            written = Some(done.and(&written.unwrap_or_default()));
        }
        let Some((existing, (first, _))) = existing.zip(replacements.first()) else {
            return Ok(written.unwrap_or_else(|| after.clone()));
        };
        let phase = self.phase(*first);
        let restart = Restart::new(&existing.node, phase, format!("the phase {phase}"));
        let restart = Restart { timeouts: self.node.timeouts.clone(), ..restart };
        existing.replace(plan, restart, replacements)?;
        Ok(plan.end())
    }

    pub fn give_files(&self, component: Component) -> Option<Task> {
        let (cluster, facts) = (self.node.cluster, self.setup.facts);
        let mut paths = rootless::owners(cluster, component, &facts.accounts);
        paths.retain(|(path, owner)| {
            facts.owners.get(path) != Some(owner) && !(self.external_ca && path.ends_with("ca.key"))
        });
        (cluster.is_rootless() && !paths.is_empty()).then(|| {
            Task::new(self.phase(component), AccountStep::Give { program: component.name(), paths })
        })
    }

    fn render(
        &self,
        component: Component,
        members: &[(String, String)],
    ) -> Result<RenderedFile, Problem> {
        let file = match (component, self.node.cluster.etcd.local()) {
            (Component::Etcd, Some(etcd)) => manifests::etcd(self.node, etcd, members),
            _ => manifests::control_plane(self.node, component, self.external_ca),
        };
        let Setup { cluster, facts, patches, .. } = self.setup;
        let pod = finished(cluster, component, &file, &facts.accounts, patches)?;
        Ok(RenderedFile { contents: yaml::to_string(&pod), ..file })
    }

    fn phase(&self, component: Component) -> &'static str {
        self.phases[component as usize]
    }
}

/// The user's patches are applied last.
pub(crate) fn finished(
    cluster: &ClusterConfig,
    component: Component,
    file: &RenderedFile,
    accounts: &Accounts,
    patches: &Patches,
) -> Result<Value, Problem> {
    let mut pod = yaml::parse(&file.contents)?;
    if cluster.is_rootless() {
        rootless::confine(&mut pod, component, accounts);
    }
    let target = match component {
        Component::Etcd => Target::Etcd,
        Component::ApiServer => Target::ApiServer,
        Component::ControllerManager => Target::ControllerManager,
        Component::Scheduler => Target::Scheduler,
    };
    let pod = patches.apply(target, pod)?;
    let mut containers = pod["spec"]["containers"].as_array().into_iter().flatten();
    if let Some(added) = containers.find(|container| container["image"].is_null()) {
        let name = &added["name"];
        return Err(problem!(
            InvalidConfig,
            "with the patches, the container {name} of {component} has no image"
        )
        .next(format!("give it one, or name the container \"{component}\" if that is meant")));
    }
    if let Some(field) = StaticPod::first_unquoted(&pod) {
        return Err(problem!(
            InvalidConfig,
            "with the patches, {field} of {component} is not a string"
        )
        .next("put the value in quotes; the kubelet would not run this pod"));
    }
    Ok(pod)
}

/// The manifests that a host would get. Whatever keeps one from being rendered is for its plan to say.
pub fn preview(node: &ControlPlaneNode, accounts: &Accounts, patches: &Patches) -> Manifests {
    let render = |component| {
        let file = manifests::control_plane(node, component, false);
        Some((
            component,
            StaticPod::from_mirror(
                finished(node.cluster, component, &file, accounts, patches).ok()?,
            ),
        ))
    };
    let is_own = |it: &Component| *it != Component::Etcd || node.cluster.etcd.local().is_some();
    Component::ALL.into_iter().filter(is_own).filter_map(render).collect()
}
