//! `join --control-plane`. etcd comes first and the API server only once its member votes, so that
//! it never starts against a store that cannot serve it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use super::membership::{self, Candidate};
use super::{Discovered, Join, JoinFacts, await_bootstrap, write_bootstrap_conf};
use crate::config::ClusterConfig;
use crate::etcd::EtcdUrl;
use crate::facts::Files;
use crate::kubeconfig::Kubeconfig;
use crate::plan::{After, Plan, Task};
use crate::planner::Refusal;
use crate::planner::agent::{self, Installation, Server};
use crate::planner::pki::PkiPlanner;
use crate::planner::setup::Setup;
use crate::render::certs::{self, Authority, KubeconfigSpec};
use crate::render::{ControlPlaneNode, manifests};
use crate::state::{Intent, Origin};
use crate::step::{ApiAccess, FileStep};
use crate::words::list;
use crate::{Problem, Secret, paths};

const CERTS: &str = "control-plane-prepare/certs";
const KUBECONFIG: &str = "control-plane-prepare/kubeconfig";
const MANIFESTS: &str = "control-plane-prepare/control-plane";
const WAIT: &str = "wait-control-plane";

pub(super) fn plan(
    plan: &mut Plan,
    join: &Join,
    facts: &JoinFacts,
    setup: &Setup,
    cluster: &Discovered,
    api: SocketAddr,
) -> Result<(), Refusal> {
    let config = &join.config;
    let node = ControlPlaneNode {
        cluster: setup.cluster,
        node: setup.node,
        api,
        timeouts: setup.timeouts,
        host: &setup.facts.profile,
    };
    let pki = PkiPlanner { node: &node, facts: setup.facts };
    let downloads = download_tasks(setup.cluster, &setup.facts.files, &cluster.shared)?;
    let candidate = candidate(join, facts).filter(|_| !plan.skips(membership::PHASE));
    let obstacles = candidate.as_ref().map(Candidate::obstacles).transpose()?;
    let joining = candidate.zip(obstacles);
    let local = ApiAccess::file(paths::ADMIN_CONF).at(api);

    let agent_settings = super::agent_settings(config, &facts.agent.cluster.config);
    if let Some(settings) = agent_settings.as_ref().filter(|_| setup.facts.is_fresh()) {
        plan.warnings.extend(agent::check(settings, &Server::of(setup.cluster), &facts.agent)?);
    }

    let mut ready = After::START;
    if let Some((candidate, obstacles)) = &joining {
        ready = candidate.watch(plan, &ready, obstacles);
    }
    let pulled = ready.and(&setup.pull_images(plan));
    let begun = plan.then(
        &pulled,
        setup.begin(Origin::Join, cluster.pins.first().cloned(), config.settings(), Intent::Join),
    );
    let keyed = keys(plan, &begun, setup, &pki, cluster, downloads)?;
    let started = setup.start_kubelet(plan, &begun, &keyed);
    let mut running = plan.then(&started, setup.await_kubelet("kubelet-start"));
    if let (Some((candidate, obstacles)), Some(etcd)) = (&joining, setup.cluster.etcd.local()) {
        let manifest =
            |members: &[_]| setup.write(membership::PHASE, manifests::etcd(&node, etcd, members));
        running = candidate.enter(plan, &running, obstacles, manifest);
    }
    let external_ca = pki.is_external(Authority::Cluster);
    let written = plan.then(&running, setup.write_manifests(&node, [MANIFESTS; 3], external_ca));
    let serving = plan.then(&written, setup.await_api(WAIT, &local));
    plan.then(&serving, setup.await_controllers(WAIT, &node));
    let issued = if external_ca {
        await_bootstrap(plan, &serving, setup)
    } else {
        setup.finalize_kubelet(plan, &serving, "kubelet-wait-bootstrap")
    };
    setup.register_node(plan, &issued, "control-plane-join/mark-control-plane", &local);
    if let Some(settings) = agent_settings {
        let (node, ca_file) = (setup.facts.node.known(), &setup.ca_file);
        Installation { settings, facts: &facts.agent, node, admin: &local, ca_file }
            .extend(plan, &serving)?;
    }
    Ok(())
}

/// `None` for a worker, and where etcd is external.
pub(super) fn candidate<'a>(join: &'a Join, facts: &'a JoinFacts) -> Option<Candidate<'a>> {
    Some(Candidate {
        facts: facts.etcd.as_ref()?,
        replacement: &join.replacement,
        name: &join.config.node.name,
        peer_url: EtcdUrl::peer(join.config.control_plane.as_ref()?.api.ip()),
        data_dir: &facts.cluster.as_ref()?.config.etcd.local()?.data_dir,
        socket: &join.config.node.cri_socket,
        is_fresh: facts.setup.is_fresh(),
    })
}

/// Refuses a host that lacks what all control planes share. A CA's key may be missing, for then
/// someone else has signed.
pub fn check_shared_files(
    cluster: &ClusterConfig,
    on_disk: &Files,
    downloaded: &BTreeMap<PathBuf, Secret>,
) -> Result<(), Problem> {
    let shared = certs::shared_files(cluster)
        .into_iter()
        .filter(|(name, path)| !name.ends_with("ca.key") && !path.as_os_str().is_empty());
    let missing: Vec<_> = shared
        .map(|(_, path)| path)
        .filter(|path| !on_disk.has(path) && !downloaded.contains_key(path))
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    Err(Problem::new("this host lacks the keys that all control planes share")
        .detail(list(missing.iter().map(|path| path.display())))
        .next("copy them here, or on a control plane run: kubetide token create --print-join-command --control-plane"))
}

fn download_tasks(
    cluster: &ClusterConfig,
    on_disk: &Files,
    downloaded: &BTreeMap<PathBuf, Secret>,
) -> Result<Vec<Task>, Problem> {
    check_shared_files(cluster, on_disk, downloaded)?;
    let mut tasks = Vec::new();
    for (path, contents) in downloaded {
        match on_disk.get(path) {
            Some(own) if own.trim() == contents.expose().trim() => {}
            Some(_) => {
                return Err(Problem::new(format!("{} differs from the cluster's", path.display()))
                    .next("move it away, or clean the host: kubetide reset"));
            }
            None => {
                let mode = if path.extension().is_some_and(|ending| ending == "crt") {
                    0o644
                } else {
                    0o600
                };
                let write =
                    FileStep::Write { path: path.clone(), mode, contents: contents.clone() };
                tasks.push(Task::new("control-plane-prepare/download-certs", write));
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
    let shared = plan.then(begun, downloads);
    if is_downloading {
        plan.look_again();
    }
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
    let specs = specs.into_iter().map(|spec| KubeconfigSpec { phase: KUBECONFIG, ..spec });
    Ok(done.and(&pki.add_kubeconfigs(plan, &shared, specs)?))
}
