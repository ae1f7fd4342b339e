//! One running node takes a changed configuration, and goes back if it does not come up healthy.
//!
//! Only the difference between the two configurations is carried into the node's files, so that
//! patches and edits by hand stay.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde_json::Value;

use super::Refusal;
use super::restart::{DELAY_FLAG, grace, has_heir, write};
use crate::agent::lease::Lease;
use crate::config::{Arg, ClusterConfig, LiveConfig, NodeRegistration, Timeouts};
use crate::facts::{Certificate, Node, PairPaths};
use crate::names::{CriSocket, NodeName};
use crate::plan::{After, Plan};
use crate::render::certs::{self, CertSpec};
use crate::render::manifests::{self, Component};
use crate::render::{ControlPlaneNode, HostProfile, kubelet};
use crate::state::{Rollout, SavedFile};
use crate::step::{
    ApiAccess, Change, ClusterStep, HealthWait, KeyPolicy, NodeGate, NodeStep, PkiStep,
    RolloutStep, Step,
};
use crate::{Fact, Problem, Secret, merge, paths, yaml};

const FORWARD: &str = "reconfigure";
const BACK: &str = "roll-back";

#[derive(Clone, Debug)]
pub struct ReconfigureFacts {
    pub name: NodeName,
    pub socket: CriSocket,
    /// Where its API server listens, if it is a control plane.
    pub api: Option<SocketAddr>,
    pub kubelet_config: PathBuf,
    pub kubelet_keys_created: Option<Timestamp>,
    pub rollout: Option<Rollout>,
    /// The kubelet's configuration, the manifests and the certificates.
    pub files: BTreeMap<PathBuf, SavedFile>,
    pub certificates: BTreeMap<PathBuf, Certificate>,
    pub ca_keys: BTreeSet<PathBuf>,
    pub node: Fact<Node>,
    pub agents: Option<Lease>,
}

pub fn plan(change: &Change, facts: &ReconfigureFacts) -> Result<Plan, Refusal> {
    if facts.rollout.as_ref().is_some_and(Rollout::is_on_trial) {
        return Ok(retreat(facts));
    }
    let mut plan = Plan::default();
    let applied = Rollout::in_force(facts.rollout.as_ref(), &change.stored);
    if *applied == change.wanted {
        return Ok(plan);
    }
    let Some(node) = facts.node.known() else {
        let why = facts.node.why_unknown().unwrap_or("it does not exist");
        return Err(Problem::new(format!("its Node cannot be read: {why}")).into());
    };
    let (old, new) = (Setting::of(applied, facts)?, Setting::of(&change.wanted, facts)?);
    let (certificates, manifests) = (reissued(&old, &new)?, edited_manifests(&old, &new)?);
    let kubelet = edited(facts, &facts.kubelet_config, &applied.kubelet, &change.wanted.kubelet)?;

    let touched = (certificates.keys().cloned())
        .chain(manifests.keys().map(|component| component.manifest_path()))
        .chain(kubelet.as_ref().map(|_| facts.kubelet_config.clone()));
    let before = touched.filter_map(|path| Some((path.clone(), facts.files.get(&path)?.clone())));
    let note = |applied: &LiveConfig, before| {
        let (based_on, applied) = (change.stored.digest(), applied.clone());
        let kubelet_keys_created = facts.kubelet_keys_created;
        RolloutStep::Save(Box::new(Rollout { kubelet_keys_created, based_on, applied, before }))
    };
    let mut steps: Vec<Step> = vec![note(applied, before.collect()).into()];
    steps.extend(certificates.into_values().flatten());
    let stops_api = manifests.keys().any(|component| *component <= Component::ApiServer);
    let steps_aside = stops_api && has_heir(facts.agents.as_ref(), &facts.name);
    if steps_aside {
        steps.extend([NodeStep::AskAgentAside, NodeStep::AwaitHandOver].map(|it| new.on_node(it)));
    }
    for (component, manifest) in manifests {
        steps.push(new.replace(component, manifest, true));
        steps.extend(new.await_health(component));
    }
    steps.extend(steps_aside.then(|| new.on_node(NodeStep::RecallAgent)));
    if let Some(file) = kubelet {
        let api = ApiAccess::file(paths::KUBELET_CONF);
        let gate = NodeGate { api, name: facts.name.clone(), must_be_ready: node.ready };
        steps.extend(restart_kubelet(facts, &file, Some(gate)));
    }
    steps.push(note(&change.wanted, BTreeMap::new()).into());
    plan.in_turn(&After::START, FORWARD, steps);
    Ok(plan)
}

/// Puts back the files of a change that has not proved itself. The kubelet comes first, since the
/// pods need it.
pub fn retreat(facts: &ReconfigureFacts) -> Plan {
    let mut plan = Plan::default();
    let on_trial = facts.rollout.as_ref().filter(|rollout| rollout.is_on_trial());
    let Some((rollout, Ok(old))) = on_trial.map(|it| (it, Setting::of(&it.applied, facts))) else {
        return plan;
    };
    let changed =
        |path: &Path| rollout.before.get(path).filter(|it| facts.files.get(path) != Some(it));
    let mut steps = Vec::new();
    if let Some(file) = rollout.before.get(&facts.kubelet_config) {
        steps.extend(restart_kubelet(facts, file, None));
    }
    let certificates =
        rollout.before.keys().filter(|path| path.extension() == Some("crt".as_ref()));
    steps.extend(certificates.filter_map(|path| Some(write(path, changed(path)?))));
    let components = Component::ALL.into_iter();
    let components = components.filter(|it| rollout.before.contains_key(&it.manifest_path()));
    steps.extend(components.clone().filter_map(|component| {
        Some(old.replace(component, changed(&component.manifest_path())?.clone(), false))
    }));
    steps.extend(components.clone().flat_map(|component| old.await_health(component)));
    steps.extend(components.take(1).map(|_| old.on_node(NodeStep::RecallAgent)));
    let settled = Rollout { before: BTreeMap::new(), ..rollout.clone() };
    steps.push(RolloutStep::Save(Box::new(settled)).into());
    plan.in_turn(&After::START, BACK, steps);
    plan
}

fn restart_kubelet(
    facts: &ReconfigureFacts,
    file: &SavedFile,
    node: Option<NodeGate>,
) -> [Step; 2] {
    let health_url = kubelet::health_url_in(file.contents.expose());
    let limit = Timeouts::default().kubelet_health_check;
    [
        write(&facts.kubelet_config, file),
        RolloutStep::RestartKubelet { health_url, node, limit }.into(),
    ]
}

/// The file with the change carried into it, or `None` if that leaves it as it is.
fn edited(
    facts: &ReconfigureFacts,
    path: &Path,
    old: &Value,
    new: &Value,
) -> Result<Option<SavedFile>, Problem> {
    if old == new {
        return Ok(None);
    }
    let named = |problem: Problem| problem.of(path.display());
    let file = facts.files.get(path).ok_or_else(|| named(Problem::new("there is no such file")))?;
    let current = yaml::parse(file.contents.expose()).map_err(named)?;
    let merged = merge::carry(old, new, &current);
    let contents = Secret::new(yaml::to_string(&merged));
    Ok((merged != current).then_some(SavedFile { mode: file.mode, contents }))
}

fn edited_manifests(
    old: &Setting,
    new: &Setting,
) -> Result<BTreeMap<Component, SavedFile>, Problem> {
    let mut files = BTreeMap::new();
    let Some((old_node, new_node)) = old.node().zip(new.node()) else { return Ok(files) };
    for component in Component::ALL {
        let render = |node| yaml::parse(&manifests::control_plane(node, component, false).contents);
        let (was, now) = (render(&old_node)?, render(&new_node)?);
        let file = edited(new.facts, &component.manifest_path(), &was, &now)?;
        files.extend(file.map(|file| (component, file)));
    }
    Ok(files)
}

/// A certificate keeps its key, and the names that it has from elsewhere. Its server reads the new
/// file by itself.
fn reissued(old: &Setting, new: &Setting) -> Result<BTreeMap<PathBuf, Vec<Step>>, Problem> {
    fn carried<T: Clone + PartialEq>(old: &[T], new: &[T], current: &[T]) -> Vec<T> {
        let kept = current.iter().filter(|name| new.contains(name) || !old.contains(name));
        kept.chain(new.iter().filter(|name| !current.contains(name))).cloned().collect()
    }
    let (facts, dir, mut steps) = (new.facts, &new.cluster.certificates_dir, BTreeMap::new());
    let leaves = |setting: &Setting| setting.node().as_ref().map(certs::leaves).unwrap_or_default();
    for (was, leaf) in leaves(old).iter().zip(leaves(new)).filter(|(was, now)| *was != now) {
        let files = PairPaths::new(dir, leaf.base_name);
        let named = |text: &str| Problem::new(text).of(files.certificate.display());
        let has =
            facts.certificates.get(&files.certificate).ok_or_else(|| named("cannot be read"))?;
        let dns_names = carried(&was.spec.dns_names, &leaf.spec.dns_names, &has.dns_names);
        let ips = carried(&was.spec.ips, &leaf.spec.ips, &has.ips);
        if dns_names == has.dns_names && ips == has.ips {
            continue;
        }
        let issuer = PairPaths::new(dir, leaf.authority.base_name());
        if !facts.ca_keys.contains(&issuer.key) {
            return Err(named("needs other names, and its CA's key is not here")
                .next("have it issued again with the file's names, then run this again"));
        }
        let added = (dns_names.iter().filter(|name| !has.dns_names.contains(name)).cloned())
            .chain(ips.iter().filter(|ip| !has.ips.contains(ip)).map(ToString::to_string))
            .find_map(|name| name.parse().ok())
            .filter(|_| leaf.base_name == "apiserver");
        let served = added.map(|name| new.admin().step(ClusterStep::AwaitName { name }));
        let (spec, policy) =
            (CertSpec { dns_names, ips, ..leaf.spec }, KeyPolicy::of(&new.cluster));
        let path = files.certificate.clone();
        let issue = PkiStep::Certificate { files, issuer, spec, policy }.into();
        steps.insert(path, [issue].into_iter().chain(served).collect());
    }
    Ok(steps)
}

/// This node under one of the two configurations. What else shapes its files is the same under
/// both, so defaults stand in for it.
struct Setting<'a> {
    facts: &'a ReconfigureFacts,
    cluster: ClusterConfig,
    registration: NodeRegistration,
    timeouts: Timeouts,
    profile: HostProfile,
}

impl<'a> Setting<'a> {
    fn of(config: &LiveConfig, facts: &'a ReconfigureFacts) -> Result<Self, Problem> {
        let registration = NodeRegistration::plain(facts.name.clone(), facts.socket.clone());
        let (timeouts, profile) = Default::default();
        Ok(Self { facts, cluster: config.read()?, registration, timeouts, profile })
    }

    fn node(&self) -> Option<ControlPlaneNode<'_>> {
        let Self { cluster, registration, timeouts, profile, facts } = self;
        Some(ControlPlaneNode {
            cluster,
            node: registration,
            api: facts.api?,
            timeouts,
            host: profile,
        })
    }

    fn admin(&self) -> ApiAccess {
        ApiAccess { server: self.facts.api.map(Into::into), ..ApiAccess::file(paths::ADMIN_CONF) }
    }

    fn on_node(&self, step: NodeStep) -> Step {
        self.admin().on_node(&self.facts.name, step)
    }

    fn replace(&self, component: Component, manifest: SavedFile, must_differ: bool) -> Step {
        let grace = grace(component, Arg::last(&self.cluster.api_server.extra_args, DELAY_FLAG));
        let (socket, limit) = (self.facts.socket.clone(), self.timeouts.upgrade_manifests);
        RolloutStep::ReplacePod { socket, component, manifest, grace, must_differ, limit }.into()
    }

    /// It is asked without credentials, as the kubelet will ask it, and kill it if it says no.
    fn await_health(&self, component: Component) -> Vec<Step> {
        let limit = self.timeouts.control_plane_component_health_check;
        let url = self.node().map(|node| manifests::health_url(&node, component));
        let probe = url.map(|url| HealthWait { program: component.name(), url, limit }.into());
        let ready = self.admin().step(ClusterStep::AwaitReady { limit });
        probe.into_iter().chain((component <= Component::ApiServer).then_some(ready)).collect()
    }
}
