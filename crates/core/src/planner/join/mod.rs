//! `join`: a host joins an existing cluster.

mod control_plane;
pub mod etcd_image;
mod membership;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub use control_plane::{MANIFESTS, check_shared_files};
pub use membership::{Candidate, MembershipFacts, Replacement, Suspect, SuspectNode};

use super::agent::{self, AgentFacts};
use super::setup::phase::Phase;
use super::setup::{Setup, SetupFacts, check_same_intent, finish_if_done};
use crate::agent::Settings;
use crate::base::words::list;
use crate::config::{AgentConfig, ClusterConfig, ComponentConfig, JoinConfig};
use crate::etcd::Health;
use crate::facts::Node;
use crate::kube::{ApiAccess, CaPin, Component, HostPort, paths};
use crate::plan::{After, Plan, Task};
use crate::planner::setup::preflight::Preflight;
use crate::render::{ControlPlaneNode, HostProfile, RenderedFile, kubelet};
use crate::state::{Intent, Origin};
use crate::step::{FileStep, KubeletStep};
use crate::{Fact, Problem, Refusal, Secret, problem};

const CHECK_ETCD: &str = "check-etcd";
const BOOTSTRAP: &str = "kubelet-wait-bootstrap";
/// Where kubeadm joins etcd while a control plane's kubelet uses the cluster's endpoint.
const LATE_ETCD: &str = "control-plane-join/etcd";

pub const PHASES: &[&str] = &[
    "preflight",
    "control-plane-prepare/download-certs",
    "control-plane-prepare/certs",
    "control-plane-prepare/kubeconfig",
    "control-plane-prepare/control-plane",
    CHECK_ETCD,
    "kubelet-start",
    membership::PHASE,
    BOOTSTRAP,
    LATE_ETCD,
    "control-plane-join/mark-control-plane",
    "wait-control-plane",
    agent::PHASE,
    super::maintain::PHASE,
];

#[derive(Clone, Debug)]
pub struct Join {
    pub config: JoinConfig,
    pub replacement: Replacement,
}

/// What discovery learned, once the cluster's CA was verified.
#[derive(Clone, Debug)]
pub struct Discovered {
    pub server: HostPort,
    pub ca_pem: String,
    pub pins: Vec<CaPin>,
    /// A kubeconfig with which the kubelet can ask for its own certificate.
    pub bootstrap: Secret,
    pub config: ClusterConfig,
    pub kubelet: ComponentConfig,
    /// The control planes' shared keys, if they were downloaded, by where they belong.
    pub shared: BTreeMap<PathBuf, Secret>,
    pub has_local_endpoint: bool,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct JoinFacts {
    pub setup: SetupFacts,
    /// Not asked of a host that has joined, whose token may be long gone.
    pub cluster: Option<Discovered>,
    /// The CAs of the cluster that this run was pointed at.
    pub pins: Vec<CaPin>,
    /// For a control plane with a stacked member.
    pub etcd: Option<MembershipFacts>,
    /// For a control plane.
    pub agent: AgentFacts,
}

/// What to skip so that only this phase runs. kubeadm cannot run the wait for the kubelet's
/// credential by itself, so that goes with the first phase after which it can end.
pub fn phases_beside(phase: Phase, config: &JoinConfig) -> Vec<String> {
    let last = match config.control_plane {
        Some(_) => "control-plane-join/mark-control-plane",
        None => "kubelet-start",
    };
    let also = [
        Some(CHECK_ETCD),
        phase.includes(last).then_some(BOOTSTRAP),
        phase.includes(LATE_ETCD).then_some(membership::PHASE),
        phase.includes(membership::PHASE).then_some(LATE_ETCD),
    ];
    phase.others(PHASES, &Vec::from_iter(also.into_iter().flatten()))
}

/// `None` if this host gets no agent.
pub fn agent_settings(config: &JoinConfig, shared: &AgentConfig) -> Option<Settings> {
    let api = config.control_plane.as_ref()?.api;
    agent::settings(&config.node.name, api, shared, &config.skip_phases)
}

/// `None` for a worker.
pub fn plane<'a>(
    config: &'a JoinConfig,
    cluster: &'a ClusterConfig,
    host: &'a HostProfile,
) -> Option<ControlPlaneNode<'a>> {
    let (api, timeouts) = (config.control_plane.as_ref()?.api, &config.timeouts);
    Some(ControlPlaneNode { cluster, node: &config.node, api, timeouts, host })
}

/// The refusals that need no cluster. They come first, since discovery may wait for minutes.
pub fn check_host(config: &JoinConfig, facts: &SetupFacts) -> Result<Vec<String>, Refusal> {
    check_same_intent(&facts.stored, Origin::Join, &config.settings())?;
    let mut checks = Preflight::new(facts, &config.node);
    if runs_preflight(config, facts) {
        checks.file_is_absent(paths::KUBELET_CONF);
        checks.file_is_absent(paths::BOOTSTRAP_KUBELET_CONF);
        checks.any_node();
    }
    Ok(checks.finish()?)
}

pub fn plan(join: &Join, facts: &JoinFacts) -> Result<Plan, Refusal> {
    let (config, host) = (&join.config, &facts.setup);
    let mut plan = Plan::skipping(&config.skip_phases);
    plan.warnings = check_host(config, host)?;
    check_same_cluster(facts)?;
    let Some(cluster) = facts.cluster.as_ref().filter(|_| !host.stored.is_finished()) else {
        check_still_registered(&mut plan, config, host)?;
        finish_if_done(&mut plan, host);
        return Ok(plan);
    };
    plan.warnings.extend(cluster.warnings.clone());
    let kubelet = own_kubelet(config, host, &cluster.kubelet, &mut plan.warnings)?;
    if runs_preflight(config, host) {
        check_name_is_free(join, facts)?;
        if config.control_plane.is_some() {
            check_has_endpoint(&cluster.config)?;
        }
        plan.warnings.extend(check_host_fits(config, host, &cluster.config, &kubelet)?);
    }
    let api = config.control_plane.as_ref().map(|plane| plane.api);
    let pinned = api.map(|api| {
        agent::pin_node_address(&config.node, api.ip(), &facts.agent.cluster.config, &host.machine)
    });
    let setup = Setup {
        facts: host,
        cluster: &cluster.config,
        node: pinned.unwrap_or_else(|| config.node.clone()),
        kubelet,
        patches: &config.patches.contents,
        timeouts: &config.timeouts,
        ca_file: ca_file(config, &cluster.config),
        api,
    };
    match plane(config, &cluster.config, &host.profile) {
        Some(node) => control_plane::plan(&mut plan, join, facts, &setup, cluster, &node)?,
        None => worker(&mut plan, config, &setup, cluster),
    }
    finish_if_done(&mut plan, host);
    Ok(plan)
}

/// What to roll back after a failure.
pub fn rollback(join: &Join, facts: &JoinFacts) -> Plan {
    if let Some(existing) = facts.setup.existing.as_ref().filter(|it| it.has_restarted) {
        return existing.rollback();
    }
    let candidate = control_plane::candidate(join, facts);
    // One whose API server is ready may have clients, and lacks little that another run would not add.
    let has_failed_as_voter =
        facts.setup.has_promoted && !facts.setup.healthy.contains(Component::ApiServer.name());
    let undo = |it: Candidate| if has_failed_as_voter { it.leave() } else { it.rollback() };
    let mut plan = candidate.map(undo).unwrap_or_default();
    // A whole join starts it again by itself, and a single phase may run on a live node.
    if facts.setup.is_single_phase() && !plan.is_empty() {
        plan.then(&plan.end(), [Task::new(membership::PHASE, KubeletStep::Restart)]);
    }
    plan
}

/// The cluster's configuration for the kubelet, as this host will run it.
pub fn own_kubelet(
    config: &JoinConfig,
    host: &SetupFacts,
    shared: &ComponentConfig,
    warnings: &mut Vec<String>,
) -> Result<ComponentConfig, Problem> {
    let adapted = host.adopt_cgroup_driver(shared, warnings);
    kubelet::for_node(&adapted, &host.profile, &config.patches.contents)
}

pub fn ca_file(config: &JoinConfig, cluster: &ClusterConfig) -> PathBuf {
    match config.control_plane {
        Some(_) => cluster.certificates_dir.join("ca.crt"),
        None => config.ca_cert_path.clone(),
    }
}

fn worker(plan: &mut Plan, config: &JoinConfig, setup: &Setup, cluster: &Discovered) {
    let pulled = setup.pull_images(plan);
    let begun = begin(plan, &pulled, config, setup, cluster);
    let trusted = plan.then(&begun, write_ca(setup, cluster));
    let prepared = plan.then(&trusted, write_bootstrap_conf(setup, &cluster.bootstrap));
    let started = setup.start_kubelet(plan, &begun, &prepared);
    let running = setup.await_kubelet(plan, &started, BOOTSTRAP);
    let issued = await_bootstrap(plan, &running, setup);
    setup.register_node(plan, &issued, BOOTSTRAP, &ApiAccess::file(paths::KUBELET_CONF));
}

/// A record names its cluster only if the host is about to have that cluster's CA.
fn begin(
    plan: &mut Plan,
    after: &After,
    config: &JoinConfig,
    setup: &Setup,
    cluster: &Discovered,
) -> After {
    let gets_ca = !plan.skips(if config.control_plane.is_some() {
        control_plane::DOWNLOAD
    } else {
        "kubelet-start"
    });
    let pin = cluster.pins.first().filter(|_| gets_ca || setup.facts.files.has(&setup.ca_file));
    plan.then(after, setup.begin(Origin::Join, pin.cloned(), config.settings(), Intent::Join))
}

fn write_ca(setup: &Setup, cluster: &Discovered) -> Option<Task> {
    let file =
        RenderedFile { path: setup.ca_file.clone(), mode: 0o644, contents: cluster.ca_pem.clone() };
    (!setup.facts.files.has(&file.path)).then(|| Task::new("kubelet-start", FileStep::from(file)))
}

fn write_bootstrap_conf(setup: &Setup, kubeconfig: &Secret) -> Option<Task> {
    if setup.facts.files.has(paths::KUBELET_CONF) {
        return None;
    }
    let (path, contents) = (paths::BOOTSTRAP_KUBELET_CONF.into(), kubeconfig.expose().into());
    setup.write("kubelet-start", RenderedFile { path, mode: 0o600, contents })
}

/// Waits for the kubelet to trade its token for a certificate, then takes the token off the disk.
fn await_bootstrap(plan: &mut Plan, running: &After, setup: &Setup) -> After {
    let files = &setup.facts.files;
    if files.has(paths::KUBELET_CONF) && !files.has(paths::BOOTSTRAP_KUBELET_CONF)
        || setup.leaves_kubelet_alone(plan)
    {
        return running.clone();
    }
    let issued = plan.then(running, [setup.await_kubelet_credential(BOOTSTRAP)]);
    let path = PathBuf::from(paths::BOOTSTRAP_KUBELET_CONF);
    plan.then(&issued, [Task::new(BOOTSTRAP, FileStep::Discard { path })])
}

pub fn runs_preflight(config: &JoinConfig, facts: &SetupFacts) -> bool {
    facts.is_fresh() && !config.skip_phases.iter().any(|phase| phase == "preflight")
}

fn check_same_cluster(facts: &JoinFacts) -> Result<(), Problem> {
    let recorded = facts.setup.stored.record.as_ref().and_then(|record| record.cluster.clone());
    let own: Vec<_> = facts.setup.membership.ca.iter().cloned().chain(recorded).collect();
    if own.is_empty() || own.iter().any(|pin| facts.pins.contains(pin)) {
        return Ok(());
    }
    Err(problem!(Conflict, "this host belongs to a different cluster")
        .detail(format!("its CA:       {}", own[0]))
        .detail(format!("asked to join {}", list(&facts.pins)))
        .next("to move it: kubetide reset, then join again"))
}

/// The refusals that need the cluster's configuration, but not the cluster.
pub fn check_host_fits(
    config: &JoinConfig,
    facts: &SetupFacts,
    cluster: &ClusterConfig,
    kubelet: &ComponentConfig,
) -> Result<Vec<String>, Refusal> {
    let mut checks = Preflight::new(facts, &config.node);
    checks.fits_cluster(cluster, kubelet);
    if let Some(plane) = &config.control_plane {
        checks.control_plane(cluster, plane.api);
        checks.fits_control_planes(plane.api);
    }
    Ok(checks.finish()?)
}

pub fn check_has_endpoint(cluster: &ClusterConfig) -> Result<(), Problem> {
    if cluster.control_plane_endpoint.is_some() {
        return Ok(());
    }
    Err(problem!(InvalidConfig, "the cluster has no controlPlaneEndpoint, so it can have only one control plane")
        .next("on its control plane, run: kubetide agent install --vip ADDRESS && kubetide endpoint set ADDRESS"))
}

/// A Node stays Ready for most of a minute after its host is reset or dies. If it has this host's
/// address, it is this host's old Node; and a dead control plane is about to be replaced.
fn check_name_is_free(join: &Join, facts: &JoinFacts) -> Result<(), Problem> {
    let (name, host) = (&join.config.node.name, &facts.setup);
    let is_this_host = |node: &Node| node.addresses.iter().any(|ip| host.machine.has_address(*ip));
    let mut members =
        facts.etcd.iter().filter_map(|etcd| etcd.status.known()).flat_map(|status| &status.members);
    let is_down = members
        .any(|probed| probed.member.name == name.as_str() && probed.health != Health::Healthy);
    match &host.node {
        Fact::Known(node) if node.ready && !is_this_host(node) && !is_down => {
            Err(problem!(Conflict, "the cluster already has a Ready Node named {name}")
                .detail(format!("it is at {}", list(&node.addresses)))
                .next("join under another name with --node-name"))
        }
        Fact::Unknown(reason) => {
            Err(problem!(ApiDown, "cannot tell whether the name {name} is taken: {reason}"))
        }
        _ => Ok(()),
    }
}

fn check_still_registered(
    plan: &mut Plan,
    config: &JoinConfig,
    facts: &SetupFacts,
) -> Result<(), Problem> {
    let name = &config.node.name;
    match &facts.node {
        Fact::Known(_) => {}
        Fact::Absent => {
            return Err(problem!(NotFound, "this host joined as {name}, but that Node is gone")
                .next("to join again: kubetide reset, then this command"));
        }
        Fact::Unknown(reason) => plan.unchecked.push(problem!(
            ApiDown,
            "this host has joined as {name}, but its Node cannot be checked: {reason}"
        )),
    }
    Ok(())
}
