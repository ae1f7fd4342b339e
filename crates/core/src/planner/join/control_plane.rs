//! `join --control-plane`. etcd comes first and the API server only once its member votes, so that
//! it never starts against a store that cannot serve it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::membership::{self, Candidate};
use super::{
    BOOTSTRAP, CHECK_ETCD, Discovered, Join, JoinFacts, LATE_ETCD, await_bootstrap,
    write_bootstrap_conf,
};
use crate::base::words::list;
use crate::config::{ClusterConfig, Etcd, ExternalEtcd};
use crate::etcd::EtcdUrl;
use crate::facts::Files;
use crate::kube::{ApiAccess, paths};
use crate::plan::{After, Plan, Task};
use crate::planner::agent::{self, Installation, Server};
use crate::planner::setup::Setup;
use crate::planner::setup::pki::PkiPlanner;
use crate::planner::setup::static_pods::StaticPods;
use crate::render::ControlPlaneNode;
use crate::render::certs::{self, Authority, KubeconfigSpec};
use crate::render::kubeconfig::Kubeconfig;
use crate::step::{FileStep, KubeletStep};
use crate::{Problem, Refusal, Secret, problem};

pub(super) const DOWNLOAD: &str = "control-plane-prepare/download-certs";
const CERTS: &str = "control-plane-prepare/certs";
const KUBECONFIG: &str = "control-plane-prepare/kubeconfig";
pub const MANIFESTS: &str = "control-plane-prepare/control-plane";
const WAIT: &str = "wait-control-plane";

pub(super) fn plan(
    plan: &mut Plan,
    join: &Join,
    facts: &JoinFacts,
    setup: &Setup,
    cluster: &Discovered,
    node: &ControlPlaneNode,
) -> Result<(), Refusal> {
    let config = &join.config;
    let pki = PkiPlanner { node, facts: setup.facts };
    let downloads = download_tasks(setup.cluster, &setup.facts.files, &cluster.shared)?;
    let pods = StaticPods::new(setup, &pki, [membership::PHASE, MANIFESTS, MANIFESTS, MANIFESTS]);
    let candidate = candidate(join, facts);
    if candidate.is_some() && plan.skips(CHECK_ETCD) {
        plan.warnings.push(format!("{CHECK_ETCD} is not skipped: etcd is never changed unchecked"));
    }
    let obstacles = candidate.as_ref().map(Candidate::obstacles).transpose()?;
    let joining = candidate.zip(obstacles);
    let local = ApiAccess::file(paths::ADMIN_CONF).at(node.api);

    let agent_settings = super::agent_settings(config, &facts.agent.cluster.config);
    if let Some(settings) = agent_settings.as_ref().filter(|_| setup.facts.is_fresh()) {
        plan.warnings.extend(agent::check(settings, &Server::of(setup.cluster), &facts.agent)?);
    }

    let mut ready = After::START;
    if let Some((candidate, obstacles)) = &joining {
        ready = candidate.watch(plan, &ready, obstacles);
    }
    let pulled = ready.and(&setup.pull_images(plan));
    let begun = super::begin(plan, &pulled, config, setup, cluster);
    let keyed = keys(plan, &begun, setup, &pki, cluster, downloads)?;
    let keyed = pods.create_accounts(plan, &keyed);
    let started = setup.start_kubelet(plan, &begun, &keyed);
    let mut running = setup.await_kubelet(plan, &started, "kubelet-start");
    if let Some((candidate, obstacles)) = &joining {
        if setup.facts.is_single_phase() {
            running = without_other_phases(plan, &running, setup, candidate);
        }
        let write =
            |plan: &mut Plan, after: &After, members: &[_]| pods.write_etcd(plan, after, members);
        running = candidate.join_etcd(plan, &running, obstacles, write)?;
    }
    let written = pods.write_servers(plan, &running)?;
    let serving = plan.then(&written, setup.await_api(WAIT, &local));
    pods.await_controllers(plan, &serving, WAIT)?;
    let issued = if pods.external_ca {
        await_bootstrap(plan, &serving, setup)
    } else {
        setup.finalize_kubelet(plan, &serving, BOOTSTRAP)
    };
    setup.register_node(plan, &issued, "control-plane-join/mark-control-plane", &local);
    if let Some(settings) = agent_settings {
        let (node, ca_file) = (setup.facts.node.known(), &setup.ca_file);
        Installation { settings, facts: &facts.agent, node, admin: &local, ca_file }
            .extend(plan, &serving)?;
    }
    Ok(())
}

/// What joining etcd must also do, when it is the only phase to run.
fn without_other_phases(
    plan: &mut Plan,
    after: &After,
    setup: &Setup,
    candidate: &Candidate,
) -> After {
    let has_patches = setup.patches.digest().is_some();
    if candidate.is_voter() && has_patches {
        plan.warnings.push("etcd's manifest is patched only as the member joins; to patch it later, run: kubetide init phase etcd local".into());
    }
    // Removing an earlier member's data stops the kubelet.
    let is_needed =
        !candidate.is_voter() && setup.facts.kubelet.known().is_some_and(|unit| !unit.active);
    plan.then(after, is_needed.then(|| Task::new(membership::PHASE, KubeletStep::Restart)))
}

/// `None` for a worker, where etcd is external, and where joining it is skipped.
pub(super) fn candidate<'a>(join: &'a Join, facts: &'a JoinFacts) -> Option<Candidate<'a>> {
    let (plan, cluster) =
        (Plan::skipping(&join.config.skip_phases), &facts.cluster.as_ref()?.config);
    if plan.skips(membership::PHASE)
        || plan.skips(LATE_ETCD) && !cluster.release().kubelet_local_mode
    {
        return None;
    }
    Some(Candidate {
        facts: facts.etcd.as_ref()?,
        replacement: &join.replacement,
        name: &join.config.node.name,
        peer_url: EtcdUrl::peer(join.config.control_plane.as_ref()?.api.ip()),
        data_dir: &cluster.etcd.local()?.data_dir,
        socket: &join.config.node.cri_socket,
        is_fresh: facts.setup.stored.record.is_none(),
    })
}

/// Refuses a host that lacks what all control planes share. A CA's key may be missing, as with an
/// external CA.
pub fn check_shared_files(
    cluster: &ClusterConfig,
    on_disk: &Files,
    downloaded: &BTreeMap<PathBuf, Secret>,
) -> Result<(), Problem> {
    let text = |name| {
        downloaded
            .get(&cluster.certificates_dir.join(name))
            .map(Secret::expose)
            .or(on_disk.get(cluster.certificates_dir.join(name)))
    };
    let has_own_signer = cluster
        .controller_manager
        .extra_args
        .iter()
        .any(|it| it.name.starts_with("cluster-signing-"));
    if text("ca.crt").is_some_and(|it| it.matches("BEGIN CERTIFICATE").count() > 1)
        && text("ca.key").is_some()
        && !has_own_signer
    {
        let problem = problem!(
            InvalidFile,
            "ca.crt has several certificates, and the controller manager signs only with a file that has one"
        );
        return Err(problem
            .next("if the CA is being rotated, finish that first: kubetide rotate ca -f FILE"));
    }
    let mut missing = certs::shared_files(cluster);
    missing.retain(|(name, path)| !name.ends_with("ca.key") && !path.as_os_str().is_empty());
    missing.retain(|(_, path)| !on_disk.has(path) && !downloaded.contains_key(path));
    if missing.is_empty() {
        return Ok(());
    }
    Err(problem!(NotFound, "this host lacks the keys that all control planes share")
        .detail(list(missing.iter().map(|(_, path)| path.display())))
        .next("copy them here, or on a control plane run: kubetide token create --print-join-command --control-plane"))
}

/// An external etcd may have given each host a client certificate of its own, under one name.
fn own_etcd_client<'a>(cluster: &'a ClusterConfig, on_disk: &Files) -> Vec<&'a PathBuf> {
    match &cluster.etcd {
        Etcd::External(ExternalEtcd {
            cert_file: Some(certificate), key_file: Some(key), ..
        }) if on_disk.has(certificate) && on_disk.has(key) => vec![certificate, key],
        _ => Vec::new(),
    }
}

fn download_tasks(
    cluster: &ClusterConfig,
    on_disk: &Files,
    downloaded: &BTreeMap<PathBuf, Secret>,
) -> Result<Vec<Task>, Problem> {
    check_shared_files(cluster, on_disk, downloaded)?;
    let own_client = own_etcd_client(cluster, on_disk);
    let mut tasks = Vec::new();
    for (path, contents) in downloaded.iter().filter(|(path, _)| !own_client.contains(path)) {
        match on_disk.get(path) {
            Some(own) if own.trim() == contents.expose().trim() => {}
            Some(_) => {
                return Err(problem!(Conflict, "{} differs from the cluster's", path.display())
                    .next("move it away, or clean the host: kubetide reset"));
            }
            None => {
                let is_public = path.extension().is_some_and(|ending| ending == "crt");
                let mode = if is_public { 0o644 } else { 0o600 };
                let write =
                    FileStep::Write { path: path.clone(), mode, contents: contents.clone() };
                tasks.push(Task::new(DOWNLOAD, write));
            }
        }
    }
    Ok(tasks)
}

/// With the CA's key here, the kubelet's first certificate is signed at once, as `init` does.
fn keys(
    plan: &mut Plan,
    begun: &After,
    setup: &Setup,
    pki: &PkiPlanner,
    cluster: &Discovered,
    downloads: Vec<Task>,
) -> Result<After, Problem> {
    let is_downloading = !downloads.is_empty();
    if is_downloading && plan.skips(DOWNLOAD) && !(plan.skips(CERTS) && plan.skips(KUBECONFIG)) {
        return Err(problem!(
            NotFound,
            "the keys that all control planes share are not on this host yet"
        )
        .next(format!("run the phase {DOWNLOAD} first")));
    }
    let shared = plan.then_replan(begun, downloads);
    let mut done = shared.clone();
    for authority in certs::authorities(setup.cluster) {
        // Only its check is wanted: a joining host never makes a CA.
        pki.authority(authority)?;
        done = done.and(&pki.add_leaves(plan, &shared, authority, Some(CERTS))?);
    }
    let mut specs = certs::kubeconfigs(pki.node);
    specs.retain(|spec| spec.path.as_os_str() != paths::SUPER_ADMIN_CONF);
    if pki.is_external(Authority::Cluster) {
        for kubelets in specs.extract_if(.., |spec| spec.path.as_os_str() == paths::KUBELET_CONF) {
            let bootstrap =
                Kubeconfig::parse(cluster.bootstrap.expose())?.with_server(&kubelets.server.url());
            done = done.and(&plan.then(&shared, write_bootstrap_conf(setup, &bootstrap.to_yaml())));
        }
    }
    let specs = specs.into_iter().map(|spec| {
        // Preflight takes a kubelet.conf for the sign of a host that has joined.
        let is_kubelets = spec.path.as_os_str() == paths::KUBELET_CONF;
        KubeconfigSpec { phase: if is_kubelets { "kubelet-start" } else { KUBECONFIG }, ..spec }
    });
    Ok(done.and(&pki.add_kubeconfigs(plan, &shared, specs)?))
}
