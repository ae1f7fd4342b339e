//! `restore`: an archive becomes a cluster again, with this host as its one control plane.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::spec::RestoreSpec;
use super::{LocalState, PlanBuilder, Stage, bump, others, startup, stranded_endpoint};
use crate::backup::Role;
use crate::base::words::some_of;
use crate::health::checks;
use crate::kube::{Component, ImageRef, NodeName, paths};
use crate::plan::Plan;
use crate::planner::agent::{self, AgentFacts, Server};
use crate::planner::setup::preflight::Preflight;
use crate::planner::setup::{self, SetupFacts};
use crate::state::recovery::Recovery;
use crate::step::{FileStep, KubeletStep, RecoveryStep};
use crate::{Code, Problem, Refusal, problem, state};

/// On a host that is in no cluster, an earlier cluster's would mislead the kubelet.
const KUBELET_FILES: [&str; 4] = [
    paths::KUBELET_CONFIG,
    paths::KUBELET_INSTANCE_CONFIG,
    paths::KUBELET_FLAGS,
    paths::KUBELET_CLIENT_CERT,
];
/// They describe a cluster that is about to be replaced.
const OUTDATED: [&str; 5] =
    [state::ROLLOUT, state::ROTATION, state::MOVE, state::UPGRADE, paths::BOOTSTRAP_KUBELET_CONF];

#[derive(Clone, Debug, Default)]
pub struct RestoreFacts {
    pub local: LocalState,
    pub setup: SetupFacts,
    pub agent: AgentFacts,
    /// The name under which this host is a node already.
    pub own_name: Option<NodeName>,
    /// An `init`, `join` or `reset` has not finished.
    pub is_half_set_up: bool,
    pub missing_images: Vec<ImageRef>,
    /// Of [`paths_of_interest`], those that exist, and whether each is as in the archive.
    pub present: BTreeMap<PathBuf, bool>,
    /// An API server of this cluster, on another host, is ready at the endpoint.
    pub is_served_elsewhere: bool,
}

pub fn paths_of_interest(spec: &RestoreSpec) -> BTreeSet<PathBuf> {
    (spec.made_here().into_iter())
        .chain(spec.copied().into_iter().map(|(path, _)| path.to_owned()))
        .chain(KUBELET_FILES.into_iter().chain(OUTDATED).map(PathBuf::from))
        .chain(spec.manifests.iter().flat_map(|manifest| manifest.required_paths()))
        .collect()
}

/// Any other recovery is given up: what it made is old data like the rest.
pub fn continues(spec: &RestoreSpec, progress: &Recovery) -> bool {
    progress.archive == Some(spec.archive.index.created)
        && (&progress.node, progress.api) == (&spec.node.name, spec.api)
}

pub fn plan(
    spec: &RestoreSpec,
    powered_off: &[String],
    facts: &RestoreFacts,
) -> Result<Plan, Refusal> {
    let (local, index) = (&facts.local, &spec.archive.index);
    let (mut plan, stage) = (Plan::default(), local.stage());
    let mut builder = builder(spec, local);
    if stage == Stage::Unmade {
        check_host(spec, facts)?;
        local
            .room
            .check(&spec.etcd.data_dir, index.entry(Role::Snapshot).map(|entry| entry.size))?;
    }
    if !is_live(facts) {
        let mut lost = others::give_up(&local.others, powered_off)?;
        check_unserved(spec, facts)?;
        let own = (spec.etcd.initial_member.name.as_str(), Some(spec.api.ip()));
        lost.retain(|lost| (lost.member.name.as_str(), lost.member.address()) != own);
        if stage == Stage::Unmade {
            builder.progress.lost = lost;
            builder.progress.replaces.extend(index.snapshot.as_ref().map(|it| it.cluster));
        }
    }
    let (progress, staging) = (&builder.progress, &builder.staging);
    if stage == Stage::Unmade {
        plan.warnings.push(format!("whatever was written after {:.0} is lost", index.created));
        plan.warnings.extend(preflight(spec, facts)?);
        let images = facts.missing_images.clone();
        setup::pull(&mut plan, Recovery::RESTORE, &spec.node, images, true);
    }
    plan.warnings
        .extend(index.omitted.iter().map(|what| format!("the archive lacks this: {what}")));
    plan.warnings.extend(stranded_endpoint(progress, &spec.endpoint));

    if stage != Stage::Placed {
        builder.stop_kubelet(&mut plan);
        builder.hold_peer_port(&mut plan);
    }
    if stage != Stage::Waiting {
        builder.clear_staging(&mut plan);
    }
    if stage == Stage::Unmade {
        let (archive, initial_member) =
            (spec.archive.path.clone(), spec.etcd.initial_member.clone());
        let (bump, progress) = (bump(local.now.duration_since(index.created)), progress.clone());
        builder.next(&mut plan, RecoveryStep::Unpack { staging: staging.clone(), archive });
        if !is_in_cluster(facts) {
            let left = KUBELET_FILES.map(PathBuf::from).into_iter();
            let left = left.filter(|path| facts.present.contains_key(path)).collect();
            set_aside(&mut plan, &builder, "an earlier kubelet's files", "kubelet", left);
        }
        let (staging, progress) = (staging.clone(), Box::new(progress));
        builder.next(&mut plan, RecoveryStep::Rebuild { staging, initial_member, bump, progress });
        // That may have taken minutes, in which the others may have come back.
        plan.replan();
    }
    let mut replaced = Vec::new();
    if stage != Stage::Placed {
        builder.stop_control_plane(&mut plan);
        replaced = in_the_way(spec, facts);
        set_aside(&mut plan, &builder, "the files that are replaced", "files", replaced.clone());
        builder.swap(&mut plan);
    }
    // From here on only what is missing is written, so that a repair by hand outlasts a second run.
    let mut due = spec.copied();
    due.retain(|(path, _)| {
        !facts.present.contains_key(*path) || replaced.iter().any(|it| it == path)
    });
    if !due.is_empty() {
        let entries = due.into_iter().map(|(_, entry)| entry.clone()).collect();
        let archive = spec.archive.path.clone();
        builder.next(&mut plan, RecoveryStep::Extract { archive, entries });
    }
    plan.replan();
    startup::extend(&mut plan, &builder, spec, facts)?;
    if local.disk.has_set_aside || stage != Stage::Placed && local.disk.member.is_some() {
        builder.note_old_data(&mut plan);
    }
    builder.finish_if_done(&mut plan);
    Ok(plan)
}

/// After a failure that came before the new etcd could serve, the host goes on as it was. One that
/// was no control plane keeps the new data once that is in place, for the next run.
pub fn rollback(spec: &RestoreSpec, facts: &RestoreFacts) -> Plan {
    let (mut plan, local) = (Plan::default(), &facts.local);
    let was_control_plane = local.disk.has_set_aside_manifests;
    if local.stage() != Stage::Placed || was_control_plane && !is_live(facts) {
        let builder = builder(spec, local);
        builder.put_back(&mut plan);
        if local.progress.is_some() {
            builder.next(&mut plan, RecoveryStep::Finish);
        }
        let after = plan.end();
        builder.clear_staging(&mut plan);
        let is_due = (is_in_cluster(facts) || was_control_plane) && !local.is_kubelet_active;
        plan.then(&after, is_due.then(|| builder.task(KubeletStep::Restart)));
    }
    plan
}

/// The new etcd has its manifest, and so may have served.
pub fn is_live(facts: &RestoreFacts) -> bool {
    let manifest = Component::Etcd.manifest_path();
    facts.local.stage() == Stage::Placed && facts.present.contains_key(&manifest)
}

fn builder<'a>(spec: &RestoreSpec, local: &'a LocalState) -> PlanBuilder<'a> {
    let (node, archive) = (&spec.node, Some(spec.archive.index.created));
    PlanBuilder::new(local, &node.name, spec.api, &node.cri_socket, spec.etcd.clone(), archive)
}

/// The manifests come first, so that nothing starts on what is half replaced.
fn in_the_way(spec: &RestoreSpec, facts: &RestoreFacts) -> Vec<PathBuf> {
    let own = spec.made_here().into_iter().chain(OUTDATED.map(PathBuf::from));
    let copied = spec.copied().into_iter().map(|(path, _)| path.to_owned());
    (own.filter(|path| facts.present.contains_key(path)))
        .chain(copied.filter(|path| facts.present.get(path) == Some(&false)))
        .collect()
}

fn set_aside(
    plan: &mut Plan,
    builder: &PlanBuilder,
    what: &'static str,
    to: &str,
    paths: Vec<PathBuf>,
) {
    if paths.is_empty() {
        return;
    }
    let names = some_of(paths.iter().rev().map(|path| path.display()));
    let entries = paths.iter().filter_map(|it| it.strip_prefix("/").ok()).map(Path::to_owned);
    let (entries, to) = (entries.collect(), builder.progress.aside().join(to));
    let task = builder.task(FileStep::SetAside { what, dir: "/".into(), entries, to });
    plan.then(&plan.end(), [task.because(names)]);
}

fn is_in_cluster(facts: &RestoreFacts) -> bool {
    facts.setup.membership.has_kubelet_conf || facts.setup.membership.has_manifests
}

fn check_host(spec: &RestoreSpec, facts: &RestoreFacts) -> Result<(), Problem> {
    const RESET: &str = "first run: kubetide reset";
    let (host, pin) = (&facts.setup, &spec.archive.index.ca);
    if facts.is_half_set_up {
        return Err(
            problem!(Unfinished, "an init, join or reset of this host did not finish").next(RESET)
        );
    }
    let kubelets = host.pki.kubeconfig(paths::KUBELET_CONF).known();
    let is_same_cluster =
        host.membership.ca.contains(pin) || kubelets.is_some_and(|it| it.ca_pins.contains(pin));
    if is_in_cluster(facts) && !is_same_cluster {
        return Err(problem!(Conflict, "this host is in another cluster than the archive's")
            .next(format!("if it is to leave that one, {RESET}")));
    }
    if let Some(own) = facts.own_name.as_ref().filter(|own| **own != spec.node.name) {
        return Err(problem!(Conflict, "this host is the node {own} already")
            .next(format!("leave out --node-name, or {RESET}")));
    }
    let address = spec.api.ip();
    if host.machine.addresses.is_known() && !host.machine.has_address(address) {
        return Err(problem!(InvalidConfig, "no interface of this host has the address {address}")
            .next("give one of its addresses as --apiserver-advertise-address"));
    }
    let coming = Vec::from_iter(spec.copied().into_iter().map(|(path, _)| path.to_owned()));
    let coming = [coming, spec.made_here(), vec![spec.etcd.data_dir.clone()]].concat();
    for manifest in &spec.manifests {
        let is_missing = |path: &PathBuf| {
            !facts.present.contains_key(path) && !coming.iter().any(|file| file.starts_with(path))
        };
        if let Some(path) = manifest.required_paths().into_iter().find(is_missing) {
            let (component, path) = (manifest.component, path.display());
            let summary = format!("{component} mounts {path}, which is not here or in the archive");
            return Err(
                Problem::new(Code::NotFound, summary).next("put it there, then run this again")
            );
        }
    }
    Ok(())
}

fn check_unserved(spec: &RestoreSpec, facts: &RestoreFacts) -> Result<(), Problem> {
    if !facts.is_served_elsewhere {
        return Ok(());
    }
    Err(problem!(DataAtRisk, "the cluster is still being served at {}", spec.endpoint)
        .detail("a control plane may have joined since the archive was taken")
        .next("stop every control plane; to add this host to the cluster as it is: kubetide join"))
}

fn preflight(spec: &RestoreSpec, facts: &RestoreFacts) -> Result<Vec<String>, Vec<Problem>> {
    let RestoreSpec { cluster, node, api, kubelet, .. } = spec;
    let mut warnings = Vec::new();
    if is_in_cluster(facts) {
        checks::runtime(&facts.setup.runtime).map_or(Ok(()), |problem| Err(vec![problem]))?;
        let version = facts.setup.machine.kubelet_version.known();
        let skew = version.and_then(|own| checks::version_skew(own, &cluster.kubernetes_version));
        return Ok(Vec::from_iter(skew.map(|problem| problem.summary)));
    }
    // Old data is no obstacle: it is set aside.
    let mut host = SetupFacts { etcd_dir_in_use: false, ..facts.setup.clone() };
    // The manifests are the archive's, whatever this shell has.
    host.profile.proxy_env.clear();
    let mut checks = Preflight::new(&host, node);
    checks.control_plane(cluster, *api);
    checks.any_node();
    checks.fits_cluster(cluster, &host.adopt_cgroup_driver(kubelet, &mut warnings));
    warnings.extend(checks.finish()?);
    if let Some(settings) = spec.agent_settings() {
        let mut around = facts.agent.clone();
        let hook = settings.cluster.floating.as_ref().and_then(|it| it.hook.as_ref());
        around.environment.hook_is_executable |=
            hook.is_some_and(|hook| spec.archive.index.file(hook).is_some());
        let checked = agent::check(&settings, &Server::of(cluster), &around);
        warnings.extend(checked.map_err(|problem| vec![problem])?);
    }
    Ok(warnings)
}
