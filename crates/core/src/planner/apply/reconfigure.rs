//! A running node gets a new configuration, and is rolled back if it does not come up healthy.
//!
//! Only the difference between the two configurations is carried into the node's files, so that
//! patches and edits by hand stay.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::Value;
use serde_json::json;

use super::placement::{self, Edits, Pods};
use crate::codec::{merge, yaml};
use crate::config::{ClusterConfig, LiveConfig, NodeRegistration, Timeouts};
use crate::facts::StaticPod;
use crate::facts::{Certificate, PairPaths};
use crate::fleet::HostSettings;
use crate::kube::ImageRef;
use crate::kube::{ApiAccess, Component, paths};
use crate::node::NodeFacts;
use crate::node::restart::{Action, ROLLBACK, Restart, Target};
use crate::plan::Plan;
use crate::render::certs::{self, CertSpec};
use crate::render::{ControlPlaneNode, HostProfile, kubelet, manifests};
use crate::state::{Rollout, SavedFile};
use crate::step::PodStep;
use crate::step::{Change, ClusterStep, FileStep, KeyPolicy, NodeGate, PkiStep, RolloutStep, Step};
use crate::{Code, Problem, Refusal, problem};

const PHASE: &str = "reconfigure";
const PURPOSE: &str = "a configuration change";

#[derive(Clone, Debug)]
pub struct ReconfigureFacts {
    /// Its files include the certificates.
    pub node: NodeFacts,
    pub rollout: Option<Rollout>,
    pub certificates: BTreeMap<PathBuf, Certificate>,
    pub ca_keys: BTreeSet<PathBuf>,
}

pub fn plan(change: &Change, facts: &ReconfigureFacts) -> Result<Plan, Refusal> {
    if facts.rollout.as_ref().is_some_and(Rollout::is_unverified) {
        let plan = rollback(facts);
        return if plan.unchecked.is_empty() { Ok(plan) } else { Err(Refusal(plan.unchecked)) };
    }
    let (mut plan, node) = (Plan::default(), &facts.node);
    let applied = Rollout::in_force(facts.rollout.as_ref(), &change.stored);
    let placed = facts.rollout.as_ref().map(|it| it.placed.clone()).unwrap_or_default();
    let wanted_placed = change.host.as_ref().map_or(placed.clone(), HostSettings::as_placed);
    let has_files = change
        .host
        .iter()
        .flat_map(|it| &it.files)
        .all(|(path, file)| node.files.get(path) == Some(file));
    if *applied == change.wanted && placed == wanted_placed && has_files {
        return Ok(plan);
    }
    let Some(object) = node.object.known() else {
        let why = node.object.why_unknown().unwrap_or("it does not exist");
        let code = if node.object.is_absent() { Code::NotFound } else { Code::ApiDown };
        return Err(Problem::new(code, format!("its Node cannot be read: {why}")).into());
    };
    let (old, new) = (Setting::of(applied, facts)?, Setting::of(&change.wanted, facts)?);
    let (certificates, mut manifests) = (reissued(&old, &new)?, edited_manifests(&old, &new)?);
    let pod = |it: Component| Some((it, manifests.get(&it).or(node.manifest(it))?.pod()?));
    let pods = Pods::from_iter(Component::ALL.into_iter().filter_map(pod));
    let edits = change
        .host
        .as_ref()
        .map(|it| Edits::of(it, &placed, node, &pods))
        .transpose()?
        .unwrap_or_default();
    for reader in edits.readers(&pods) {
        manifests.extend(
            node.manifest(reader)
                .filter(|_| !manifests.contains_key(&reader))
                .map(|it| (reader, it.clone())),
        );
    }
    let kubelet = edited(facts, &node.kubelet_config, &applied.kubelet, &change.wanted.kubelet)?;
    let kubelet = kubelet.or(node
        .files
        .get(&node.kubelet_config)
        .filter(|_| edits.restart_kubelet(node))
        .cloned());
    // It restarts with etcd, so a rollback needs its manifest too.
    let server = node.manifest(Component::ApiServer);
    if let Some(server) = server.filter(|_| manifests.contains_key(&Component::Etcd)) {
        manifests.entry(Component::ApiServer).or_insert_with(|| server.clone());
    }

    let touched = certificates
        .keys()
        .chain(edits.0.keys())
        .cloned()
        .chain(manifests.keys().map(|component| component.manifest_path()))
        .chain(kubelet.as_ref().map(|_| node.kubelet_config.clone()));
    let before = touched.filter_map(|path| Some((path.clone(), node.files.get(&path)?.clone())));
    let done = Rollout {
        kubelet_keys_created: node.kubelet_keys_created,
        based_on: change.stored.digest(),
        applied: change.wanted.clone(),
        before: BTreeMap::new(),
        created: BTreeSet::new(),
        placed: wanted_placed,
    };
    let created = edits.0.keys().filter(|path| !node.files.contains_key(*path)).cloned().collect();
    let begun = Rollout {
        applied: applied.clone(),
        before: before.collect(),
        created,
        placed: placed.clone(),
        ..done.clone()
    };
    let restart = Restart::new(node, PHASE, PURPOSE);
    restart.add(&mut plan, new_images(node, &pods));
    if !manifests.is_empty() {
        restart.lock(&mut plan);
    }
    let placements =
        placement::originals(&placed, &done.placed, node).into_iter().chain(edits.steps());
    restart
        .add(&mut plan, [RolloutStep::Save(Box::new(begun)).into()].into_iter().chain(placements));
    restart.add(&mut plan, certificates.into_values().flatten());
    // A kubelet that is down restarts no pod, and its new configuration may be the fix.
    if let Some(file) = kubelet.as_ref().filter(|_| object.is_silent && !manifests.is_empty()) {
        restart.add(&mut plan, restart_kubelet(node, file, None));
    }
    let target = |(component, manifest): (&Component, _)| {
        let after =
            Vec::from_iter((*component == Component::ApiServer).then(|| restart.await_api()));
        Target { after, ..Target::new(*component, manifest, Action::Replace) }
    };
    restart.run(&mut plan, manifests.iter().map(target).collect())?;
    if let Some(file) = kubelet {
        let api = ApiAccess::file(paths::KUBELET_CONF);
        let gate = NodeGate { api, name: node.name.clone(), must_be_ready: object.ready };
        restart.add(&mut plan, restart_kubelet(node, &file, Some(gate)));
    }
    let discards = edits.used_copies(node, &done.placed);
    restart
        .finish(&mut plan, [RolloutStep::Save(Box::new(done)).into()].into_iter().chain(discards));
    Ok(plan)
}

/// Restores the files of a change that is not yet verified. The kubelet comes first, since the
/// pods need it.
pub fn rollback(facts: &ReconfigureFacts) -> Plan {
    let (mut plan, node) = (Plan::default(), &facts.node);
    let Some(rollout) = facts.rollout.as_ref().filter(|it| it.is_unverified()) else { return plan };
    let is_manifest = |path: &PathBuf| Component::ALL.iter().any(|it| it.manifest_path() == *path);
    let others = Vec::from_iter(
        rollout
            .before
            .iter()
            .filter(|(path, _)| !is_manifest(path) && **path != node.kubelet_config),
    );
    let has_other_files = !rollout.created.is_empty()
        || others.iter().any(|(path, _)| !facts.certificates.contains_key(*path));
    let restart = Restart { has_other_files, ..Restart::new(node, ROLLBACK, PURPOSE) };
    let changed = others.into_iter().filter(|(path, old)| node.files.get(*path) != Some(old));
    let discards = rollout.created.iter().map(|path| FileStep::Discard { path: path.clone() });
    restart.add(
        &mut plan,
        changed.map(|(path, old)| FileStep::write(path, old)).chain(discards).map(Step::from),
    );
    if let Some(file) = rollout.before.get(&node.kubelet_config) {
        restart.add(&mut plan, restart_kubelet(node, file, None));
    }
    let old =
        |component: Component| Some((component, rollout.before.get(&component.manifest_path())?));
    if let Err(problem) = restart.roll_back(&mut plan, Component::ALL.into_iter().filter_map(old)) {
        plan.unchecked.push(problem);
        return plan;
    }
    restart.add(&mut plan, old(Component::ApiServer).map(|_| restart.await_api()));
    let settled = Rollout { before: BTreeMap::new(), created: BTreeSet::new(), ..rollout.clone() };
    restart.finish(&mut plan, [RolloutStep::Save(Box::new(settled)).into()]);
    plan
}

/// No pod stops for an image that cannot be had.
fn new_images(node: &NodeFacts, pods: &Pods) -> Vec<Step> {
    let new = |(component, pod): (&Component, &StaticPod)| {
        pod.image_ref().filter(|it| {
            node.manifest(*component).and_then(|old| old.pod()?.image_ref()).as_ref() != Some(it)
        })
    };
    pods.iter()
        .filter_map(new)
        .map(|image| PodStep::Fetch { socket: node.socket.clone(), image }.into())
        .collect()
}

/// Only the repository is carried. The tag is an upgrade's to change, and etcd's may be behind.
fn keep_tag(was: &mut Value, now: &mut Value, current: Option<ImageRef>) {
    let [old, new] = [&*was, &*now].map(|it| StaticPod::from_mirror(it.clone()).image_ref());
    if let Some((new, tag)) =
        new.filter(|new| Some(new) != old.as_ref()).zip(current.as_ref().and_then(ImageRef::tag))
    {
        was["spec"]["containers"][0]["image"] = json!(current);
        now["spec"]["containers"][0]["image"] = format!("{}:{tag}", new.repository()).into();
    }
}

fn restart_kubelet(node: &NodeFacts, file: &SavedFile, gate: Option<NodeGate>) -> [Step; 2] {
    let health_url = kubelet::health_url_in(file.contents.expose());
    let limit = Timeouts::default().kubelet_health_check;
    [
        FileStep::write(&node.kubelet_config, file).into(),
        RolloutStep::RestartKubelet { health_url, node: gate, limit }.into(),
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
    let missing = || named(problem!(NotFound, "there is no such file"));
    let file = facts.node.files.get(path).ok_or_else(missing)?;
    let current = yaml::parse(file.contents.expose()).map_err(named)?;
    let merged = merge::carry(old, new, &current);
    Ok((merged != current).then(|| file.with_text(yaml::to_string(&merged))))
}

fn edited_manifests(
    old: &Setting,
    new: &Setting,
) -> Result<BTreeMap<Component, SavedFile>, Problem> {
    let mut files = BTreeMap::new();
    let Some((old_node, new_node)) = old.node().zip(new.node()) else { return Ok(files) };
    for component in Component::ALL {
        let render = |node| yaml::parse(&manifests::control_plane(node, component, false).contents);
        let (mut was, mut now) = (render(&old_node)?, render(&new_node)?);
        keep_tag(
            &mut was,
            &mut now,
            new.facts.node.manifest(component).and_then(|it| it.pod()?.image_ref()),
        );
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
        let named = |code, text: &str| Problem::new(code, text).of(files.certificate.display());
        let has = facts
            .certificates
            .get(&files.certificate)
            .ok_or_else(|| named(Code::InvalidFile, "cannot be read"))?;
        let dns_names = carried(&was.spec.dns_names, &leaf.spec.dns_names, &has.dns_names);
        let ips = carried(&was.spec.ips, &leaf.spec.ips, &has.ips);
        if dns_names == has.dns_names && ips == has.ips {
            continue;
        }
        let issuer = PairPaths::new(dir, leaf.authority.base_name());
        if !facts.ca_keys.contains(&issuer.key) {
            return Err(named(
                Code::CaKeyMissing,
                "needs other SANs, and its CA's key is not here",
            )
            .next("have it issued again with the file's names, then run this again"));
        }
        let added = (dns_names.iter().filter(|name| !has.dns_names.contains(name)).cloned())
            .chain(ips.iter().filter(|ip| !has.ips.contains(ip)).map(ToString::to_string))
            .find_map(|name| name.parse().ok())
            .filter(|_| leaf.base_name == "apiserver");
        let served = added.map(|name| facts.node.access.step(ClusterStep::AwaitName { name }));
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
        let registration =
            NodeRegistration::plain(facts.node.name.clone(), facts.node.socket.clone());
        let (timeouts, profile) = Default::default();
        Ok(Self { facts, cluster: config.read()?, registration, timeouts, profile })
    }

    fn node(&self) -> Option<ControlPlaneNode<'_>> {
        let Self { cluster, registration, timeouts, profile, facts } = self;
        Some(ControlPlaneNode {
            cluster,
            node: registration,
            api: facts.node.api?,
            timeouts,
            host: profile,
        })
    }
}
