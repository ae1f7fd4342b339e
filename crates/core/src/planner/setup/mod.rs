//! What `init`, `join` and `restore` have in common.

pub mod existing;
pub mod phase;
pub(super) mod pki;
pub mod preflight;
pub(super) mod static_pods;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use existing::Existing;
use jiff::Timestamp;
use phase::RECORD;

use crate::codec::patch::Patches;
use crate::codec::yaml;
use crate::config::{
    Arg, CONTROL_PLANE_ROLE, ClusterConfig, ComponentConfig, NodeRegistration, PullPolicy,
    Timeouts, differences,
};
use crate::facts::{
    Accounts, Files, KubeletSettings, Machine, Manifests, Node, Owner, Pki, Runtime, Unit,
};
use crate::health::arguments::InputFile;
use crate::health::checks::is_ignored;
use crate::health::drift::ManualEdit;
use crate::kube::{ApiAccess, CONTROLLERS, CaPin, Component, ImageRef, KubernetesVersion, paths};
use crate::network::Inventory;
use crate::node::edits;
use crate::plan::{After, Plan, Task};
use crate::render::{ControlPlaneNode, HostProfile, RenderedFile, images, kubelet, manifests};
use crate::state::unfinished::Unfinished;
use crate::state::{Before, Intent, Journal, Membership, Once, Origin, Record, SavedFile, Stored};
use crate::step::{ClusterStep, FileStep, HealthWait, KubeletStep, NodeMarks, PodStep, StateStep};
use crate::{Code, Fact, Problem, problem};

pub use static_pods::preview;

pub const KUBELET: &str = "the kubelet";

#[derive(Clone, Debug, Default)]
pub struct SetupFacts {
    pub now: Timestamp,
    pub stored: Stored,
    pub membership: Membership,
    pub machine: Machine,
    pub profile: HostProfile,
    pub kubelet: Fact<Unit>,
    pub runtime: Fact<Runtime>,
    /// Of the images that this node needs, those that the runtime has.
    pub images: BTreeSet<ImageRef>,
    pub files: Files,
    pub pki: Pki,
    /// It holds something other than `lost+found`.
    pub etcd_dir_in_use: bool,
    pub has_etcd_dir: bool,
    pub has_agent: bool,
    /// The kubelet has a certificate that it asked for itself.
    pub has_rotated_certificate: bool,
    /// Observed only while the host has no record.
    pub before: Before,
    /// The local components whose health endpoint answers.
    pub healthy: BTreeSet<&'static str>,
    /// This host's Node.
    pub node: Fact<Node>,
    /// The command line that the kubelet's unit gives it.
    pub kubelet_args: Vec<String>,
    pub has_firewalld: bool,
    /// These two are observed only while the host has no record.
    pub network: Inventory,
    pub endpoint_addresses: Fact<BTreeSet<IpAddr>>,
    /// What each endpoint of an external etcd says its version is. Observed only for `init`.
    pub etcd_versions: BTreeMap<String, Fact<KubernetesVersion>>,
    /// These two are observed only for a control plane that does not run as root.
    pub accounts: Accounts,
    pub owners: BTreeMap<PathBuf, Owner>,
    /// These four are observed only on a control plane that has no record: the manifests that it would
    /// get, the files that they need and it lacks, and how it would differ from the others.
    pub planned: Manifests,
    pub missing_files: Vec<InputFile>,
    pub manual_edits: Vec<ManualEdit>,
    pub wrong_encryption_keys: Option<PathBuf>,
    /// This run has made its etcd member a voter.
    pub has_promoted: bool,
    /// Observed only if the command may write a manifest, and found one when it began.
    pub existing: Option<Existing>,
}

impl SetupFacts {
    pub fn is_fresh(&self) -> bool {
        self.stored.record.is_none() && self.stored.journal.is_none()
    }

    /// A phase that is run by itself has a journal, and no record.
    pub fn is_single_phase(&self) -> bool {
        self.stored.record.is_none() && self.stored.journal.is_some()
    }

    /// The unit's own arguments come last, and so win.
    pub fn kubelet_settings(
        &self,
        node: &NodeRegistration,
        config: &ComponentConfig,
    ) -> KubeletSettings {
        let extra =
            node.kubelet_extra_args.iter().map(|arg| format!("--{}={}", arg.name, arg.value));
        KubeletSettings {
            document: config.document.clone(),
            args: extra.chain(self.kubelet_args.clone()).collect(),
        }
    }

    /// The kubelet's configuration with the runtime's cgroup driver, unless the user has chosen one.
    pub fn adopt_cgroup_driver(
        &self,
        config: &ComponentConfig,
        warnings: &mut Vec<String>,
    ) -> ComponentConfig {
        let mut config = config.clone();
        if let Some(Runtime {
            name, cgroup_driver: Some(driver), leads_cgroup_driver: false, ..
        }) = self.runtime.known()
            && !config.chooses_cgroup_driver
            && config.document["cgroupDriver"] != *driver
        {
            config.document["cgroupDriver"] = (*driver).into();
            warnings.push(format!(
                "{name} uses the cgroup driver {driver}, so this host's kubelet is given that too"
            ));
        }
        config
    }

    /// After a restart that failed, the manifests that the command found.
    pub fn rollback(&self) -> Plan {
        self.existing.as_ref().map(Existing::rollback).unwrap_or_default()
    }

    /// When the operation first began.
    pub fn started(&self) -> Timestamp {
        self.stored.journal.as_ref().map_or(self.now, |journal| journal.started)
    }
}

/// Refuses to go on where another operation, or the same one with other settings, came first.
pub fn check_same_intent(
    stored: &Stored,
    origin: Origin,
    settings: &BTreeMap<String, String>,
) -> Result<(), Problem> {
    if matches!(stored.journal, Some(Journal { intent: Intent::Reset(_), .. })) {
        return Err(Unfinished::Reset.problem());
    }
    let Some(record) = &stored.record else { return Ok(()) };
    let state = if stored.is_finished() { "was set up" } else { "is half set up" };
    let earlier = format!("this host {state} by kubetide {}", record.origin);
    if record.origin != origin {
        return Err(Problem::new(Code::Conflict, earlier).next("to start over: kubetide reset"));
    }
    let differences = differences(&record.settings, settings);
    if differences.is_empty() {
        return Ok(());
    }
    Err(problem!(Conflict, "{earlier} with a different configuration")
        .details(differences.into_values())
        .next("run it with the earlier configuration, or start over: kubetide reset"))
}

/// The images to pull in preflight. The runtime's own sandbox image overrides the release's
/// default, which is only a guess and so is never required of a worker.
pub fn needed_images(
    cluster: &ClusterConfig,
    runtime: &Fact<Runtime>,
    is_control_plane: bool,
) -> Vec<ImageRef> {
    let sandbox = runtime.known().and_then(|runtime| runtime.sandbox_image.clone());
    if !is_control_plane {
        return Vec::from_iter(sandbox);
    }
    let sandbox = sandbox.unwrap_or_else(|| images::pause(cluster));
    [sandbox].into_iter().chain(images::control_plane(cluster)).collect()
}

/// One after the other or all at once, as the node's configuration has it.
pub fn pull(
    plan: &mut Plan,
    phase: &'static str,
    node: &NodeRegistration,
    images: Vec<ImageRef>,
    required: bool,
) -> After {
    let mut pulled = After::START;
    for image in images {
        let task =
            Task::new(phase, PodStep::Pull { socket: node.cri_socket.clone(), image, required });
        let after = if node.image_pull_serial { &pulled } else { &After::START };
        pulled = pulled.and(&plan.then(after, [task]));
    }
    pulled
}

/// The health endpoint that the kubelet's configuration on this host gives it.
pub fn kubelet_health_url(files: &Files) -> Option<(&'static str, String)> {
    Some((KUBELET, kubelet::health_url_in(files.get(paths::KUBELET_CONFIG)?)?))
}

/// The health endpoints that the manifests on this host give the controllers.
pub fn controller_health_urls(
    files: &Files,
    node: &ControlPlaneNode,
) -> Vec<(&'static str, String)> {
    let url = |component: Component| {
        let pod = files.manifest(component)?;
        Some((component.name(), manifests::controller_health_url(node, component, &pod)))
    };
    CONTROLLERS.into_iter().filter_map(url).collect()
}

/// The file in which the kubelet keeps the certificate that it renews.
pub fn rotated_certificate(node: &NodeRegistration) -> PathBuf {
    match Arg::last(&node.kubelet_extra_args, "cert-dir") {
        Some(dir) => PathBuf::from(dir).join("kubelet-client-current.pem"),
        None => paths::KUBELET_CLIENT_CERT.into(),
    }
}

/// A host that is creating or joining a cluster.
pub(super) struct Setup<'a> {
    pub facts: &'a SetupFacts,
    pub cluster: &'a ClusterConfig,
    pub node: NodeRegistration,
    /// As this node runs it.
    pub kubelet: ComponentConfig,
    pub patches: &'a Patches,
    pub timeouts: &'a Timeouts,
    pub ca_file: PathBuf,
    /// Where its API server listens, if it is a control plane.
    pub api: Option<SocketAddr>,
}

impl Setup<'_> {
    /// Pulls come before the record, so that a wrong repository can be corrected without a reset.
    pub fn pull_images(&self, plan: &mut Plan) -> After {
        if !self.facts.is_fresh() || plan.skips("preflight") {
            return After::START;
        }
        let required = !is_ignored(&self.node.ignore_preflight_errors, "ImagePull");
        let policy = self.node.image_pull_policy;
        let mut wanted = needed_images(self.cluster, &self.facts.runtime, self.api.is_some());
        wanted.retain(|image| policy == PullPolicy::Always || !self.facts.images.contains(image));
        if policy == PullPolicy::Never {
            let missing = wanted
                .iter()
                .map(|image| format!("{image} is missing, and imagePullPolicy is Never"));
            plan.warnings.extend(missing);
            return After::START;
        }
        pull(plan, "preflight", &self.node, wanted, required)
    }

    pub fn begin(
        &self,
        origin: Origin,
        cluster: Option<CaPin>,
        settings: BTreeMap<String, String>,
        intent: Intent,
    ) -> Option<Task> {
        if self.facts.stored.journal.is_some() {
            return None;
        }
        let etcd = self.cluster.etcd.local().filter(|_| self.api.is_some());
        let mut before = self.facts.before.clone();
        if origin == Origin::Join {
            // What a joining host was given are copies of the cluster's.
            before.files.clear();
        }
        let record = self.facts.stored.record.clone().unwrap_or_else(|| Record {
            origin,
            cluster,
            node: self.node.name.clone(),
            cri_socket: self.node.cri_socket.clone(),
            ca_file: self.ca_file.clone(),
            address: self.api.map(|api| api.ip()),
            etcd_data_dir: etcd.map(|etcd| etcd.data_dir.clone()),
            pod_subnets: self.cluster.networking.pod_subnets.clone(),
            settings,
            before,
            finished: None,
        });
        let journal = Box::new(Journal::new(self.facts.now, intent));
        Some(Task::new(RECORD, StateStep::Begin { record: Box::new(record), journal }))
    }

    pub fn write(&self, phase: &'static str, file: RenderedFile) -> Option<Task> {
        (self.facts.files.get(&file.path) != Some(&file.contents))
            .then(|| Task::new(phase, FileStep::from(file)))
    }

    /// Writes the kubelet's files after `begun`, and starts it once `prepared` is reached too.
    pub fn start_kubelet(&self, plan: &mut Plan, begun: &After, prepared: &After) -> After {
        const PHASE: &str = "kubelet-start";
        let Self { facts, cluster, kubelet, api, .. } = self;
        let node = &self.with_agents_pin();
        let files = kubelet::files(cluster, kubelet, node, api.is_some(), &facts.profile);
        let copied = self.keep_copies(plan, &begun.and(prepared), &files, PHASE);
        let writes = Vec::from_iter(files.into_iter().filter_map(|file| self.write(PHASE, file)));
        // After a single phase it may still lack its credential, and go on restarting.
        let runs = writes.is_empty()
            && facts.stored.has_done(Once::KubeletStarted)
            && (facts.is_single_phase() || facts.kubelet.known().is_some_and(|unit| unit.active));
        // A unit that restarts by itself picks the files up as soon as they are there.
        let written = plan.then(&copied, writes);
        if facts.is_single_phase() && !facts.kubelet.is_known() && !plan.skips(PHASE) {
            let why = facts.kubelet.why_unknown().unwrap_or("systemd has no kubelet.service");
            plan.warnings.push(format!("the kubelet is not started: {why}"));
            return written;
        }
        let restart = Task::new(PHASE, KubeletStep::Restart).once(Once::KubeletStarted);
        plan.then(&written, (!runs).then_some(restart))
    }

    /// Of the files that a kubelet has run with, and that are about to change.
    fn keep_copies(
        &self,
        plan: &mut Plan,
        after: &After,
        files: &[RenderedFile],
        phase: &'static str,
    ) -> After {
        let has_run = self.facts.membership.kubelet_keys_created.is_some() && !plan.skips(phase);
        let mut copies = Vec::new();
        for new in files.iter().filter(|_| has_run) {
            let on_disk = self.facts.files.0.get(&new.path);
            let Some(old) = on_disk.filter(|old| old.expose() != new.contents) else { continue };
            let file = SavedFile { mode: new.mode, contents: old.clone() };
            let (copy, step) =
                edits::keep_copy(edits::KUBELET_COPIES, self.facts.now, &new.path, &file);
            plan.warnings.extend(if new.path.as_os_str() == paths::KUBELET_CONFIG {
                let [old, new] =
                    [old.expose(), &new.contents].map(|it| yaml::parse(it).unwrap_or_default());
                edits::lost_fields(&old, &new, &copy)
            } else {
                Some(format!(
                    "{} is replaced; a copy stays in {}",
                    new.path.display(),
                    copy.display()
                ))
            });
            copies.push(Task::new(phase, step));
        }
        plan.then(after, copies)
    }

    /// A single phase does not know of the VIP, so it keeps the `--node-ip` that was set for it.
    fn with_agents_pin(&self) -> NodeRegistration {
        let (facts, mut node) = (self.facts, self.node.clone());
        let was_pinned =
            facts.files.get(paths::KUBELET_FLAGS).is_some_and(|it| it.contains("--node-ip="));
        let is_lost =
            facts.is_single_phase() && Arg::last(&node.kubelet_extra_args, "node-ip").is_none();
        if let Some(api) = self.api.filter(|_| facts.has_agent && was_pinned && is_lost) {
            node.kubelet_extra_args.push(Arg::new("node-ip", api.ip()));
        }
        node
    }

    pub fn await_kubelet(&self, plan: &mut Plan, after: &After, phase: &'static str) -> After {
        let url = match kubelet_health_url(&self.facts.files) {
            Some((_, on_disk)) if plan.skips("kubelet-start") => Some(on_disk),
            _ => kubelet::health_url(&self.kubelet),
        };
        let limit = self.timeouts.kubelet_health_check;
        plan.then(after, url.and_then(|url| self.await_health(phase, KUBELET, url, limit)))
    }

    pub fn await_api(&self, phase: &'static str, api: &ApiAccess) -> Option<Task> {
        let limit = self.timeouts.control_plane_component_health_check;
        (!self.facts.healthy.contains(Component::ApiServer.name()))
            .then(|| Task::new(phase, api.step(ClusterStep::AwaitReady { limit })))
    }

    pub fn await_health(
        &self,
        phase: &'static str,
        program: &'static str,
        url: String,
        limit: std::time::Duration,
    ) -> Option<Task> {
        (!self.facts.healthy.contains(program))
            .then(|| Task::new(phase, HealthWait { program, url, limit }))
    }

    /// Waits for the Node to register, never for it to be Ready: that takes a pod network, which
    /// can only be installed once this command has returned.
    pub fn register_node(
        &self,
        plan: &mut Plan,
        after: &After,
        phase: &'static str,
        api: &ApiAccess,
    ) -> After {
        let (name, since) = (self.node.name.clone(), self.facts.started());
        let registered = self.facts.node.known().filter(|node| node.has_reported_since(since));
        let limit = self.timeouts.tls_bootstrap;
        let wait = api.step(ClusterStep::AwaitNode { name: name.clone(), since, limit });
        let waited = plan.then(after, registered.is_none().then(|| Task::new(phase, wait)));

        let marks = self.node_marks();
        let marked =
            marks == NodeMarks::default() || registered.is_some_and(|node| marks.are_on(node));
        let mark = Task::new(phase, api.step(ClusterStep::MarkNode { name, marks }));
        plan.then(&waited, (!marked).then_some(mark))
    }

    /// A worker's kubelet registers its own taints.
    fn node_marks(&self) -> NodeMarks {
        const NO_LOAD_BALANCERS: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
        let annotations = kubelet::node_annotations(self.cluster, &self.node);
        if self.api.is_none() {
            return NodeMarks { annotations, ..NodeMarks::default() };
        }
        let labels = [CONTROL_PLANE_ROLE, NO_LOAD_BALANCERS].map(|key| (key.into(), String::new()));
        NodeMarks {
            labels: labels.into(),
            annotations,
            taints: self.node.taints.clone(),
            ..NodeMarks::default()
        }
    }

    pub fn await_kubelet_credential(&self, phase: &'static str) -> Task {
        let (certificate, limit) = (rotated_certificate(&self.node), self.timeouts.tls_bootstrap);
        Task::new(phase, KubeletStep::AwaitCredential { certificate, limit })
    }

    /// A `kubelet.conf` that was signed here embeds a certificate that nothing renews. The running
    /// kubelet already uses the one that it rotates, so no restart is needed.
    pub fn finalize_kubelet(&self, plan: &mut Plan, after: &After, phase: &'static str) -> After {
        let kubeconfig = self.facts.pki.kubeconfig(paths::KUBELET_CONF);
        let rotates =
            Arg::last(&self.node.kubelet_extra_args, "rotate-certificates") != Some("false");
        if !rotates
            || self.leaves_kubelet_alone(plan)
            || kubeconfig.known().is_some_and(|file| !file.embeds_certificate)
        {
            return after.clone();
        }
        let issued = plan.then(after, [self.await_kubelet_credential(phase)]);
        let certificate = rotated_certificate(&self.node);
        plan.then(&issued, [Task::new(phase, KubeletStep::UseRotatedCertificate { certificate })])
    }

    /// Nothing that needs the kubelet is waited for, if the user has chosen to start it later.
    pub fn leaves_kubelet_alone(&self, plan: &Plan) -> bool {
        plan.skips("kubelet-start") && !self.facts.is_single_phase()
    }
}

/// Closes the journal, once an observation has found nothing left to do.
pub(super) fn finish_if_done(plan: &mut Plan, facts: &SetupFacts) {
    if plan.is_empty() && facts.stored.journal.is_some() {
        plan.then(&After::START, [Task::new(RECORD, StateStep::Finish)]);
    }
}
