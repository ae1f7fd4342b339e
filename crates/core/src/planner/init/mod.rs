//! `init`: the first control plane of a new cluster.

mod intent;
pub mod phase;

use std::collections::BTreeSet;

pub use intent::Init;

use super::agent::{self, AgentFacts, Installation, Server};
use super::setup::phase::RECORD;
use super::setup::pki::PkiPlanner;
use super::setup::static_pods::StaticPods;
use super::setup::{Setup, SetupFacts, check_same_intent, finish_if_done};
use crate::config::InitConfig;
use crate::facts::PairPaths;
use crate::kube::{ApiAccess, Component, Kind, ObjectRef, paths};
use crate::plan::{After, Plan, Task};
use crate::planner::setup::preflight::Preflight;
use crate::render::certs::{self, Authority, KubeconfigSpec};
use crate::state::{Intent, Origin};
use crate::step::{FileStep, StateStep};
use crate::{Problem, Refusal, problem};

const WAIT: &str = "wait-control-plane";
const ADMIN_BINDING: &str = "the admins' role binding";

pub const PHASES: &[&str] = &[
    "preflight",
    "certs/ca",
    "certs/apiserver",
    "certs/apiserver-kubelet-client",
    "certs/front-proxy-ca",
    "certs/front-proxy-client",
    "certs/etcd-ca",
    "certs/etcd-server",
    "certs/etcd-peer",
    "certs/etcd-healthcheck-client",
    "certs/apiserver-etcd-client",
    "certs/sa",
    "kubeconfig/admin",
    "kubeconfig/super-admin",
    "kubeconfig/kubelet",
    "kubeconfig/controller-manager",
    "kubeconfig/scheduler",
    "etcd/local",
    "control-plane/apiserver",
    "control-plane/controller-manager",
    "control-plane/scheduler",
    "kubelet-start",
    "wait-control-plane",
    "upload-config/kubeadm",
    "upload-config/kubelet",
    "upload-certs",
    "mark-control-plane",
    "bootstrap-token",
    "kubelet-finalize/enable-client-cert-rotation",
    "addon/coredns",
    "addon/kube-proxy",
    agent::PHASE,
    super::maintain::PHASE,
    "show-join-command",
];

#[derive(Clone, Debug, Default)]
pub struct InitFacts {
    pub setup: SetupFacts,
    /// Of the objects that `init` makes, those that the API server was seen to have.
    pub objects: BTreeSet<ObjectRef>,
    pub agent: AgentFacts,
}

pub fn plan(init: &Init, facts: &InitFacts) -> Result<Plan, Refusal> {
    let (host, asked) = (&facts.setup, init.settings());
    let mut plan = Plan::skipping(&init.config.skip_phases);
    let init = &init.adapted_to(host, &mut plan.warnings);
    let (config, setup) = (&init.config, init.setup(host)?);
    check_same_intent(&host.stored, Origin::Init, &asked)?;
    let endpoint = config.cluster.control_plane_endpoint.as_ref();
    if endpoint.is_some_and(|it| it.is_local_endpoint()) && plan.skips(agent::PHASE) {
        let problem =
            problem!(Usage, "without the phase agent, nothing would serve the local endpoint");
        return Err(problem
            .next("leave it out of --skip-phases, or set a controlPlaneEndpoint")
            .into());
    }
    if host.stored.is_finished() {
        plan.then(&After::START, setup.await_api(WAIT, &init.as_admin()));
        finish_if_done(&mut plan, host);
        return Ok(plan);
    }
    if host.is_fresh() && !plan.skips("preflight") {
        plan.warnings.extend(preflight(init, &setup)?);
    }
    let agent_settings = init.agent_settings();
    if let Some(settings) = agent_settings.as_ref().filter(|_| host.is_fresh()) {
        plan.warnings.extend(agent::check(settings, &Server::of(&config.cluster), &facts.agent)?);
    }
    check_skipped_keys(&plan, config, host)?;

    let node = init.node(&host.profile);
    let pki = PkiPlanner { node: &node, facts: host };
    let pods = init.static_pods(&setup, &pki);
    let api = init.as_super_admin(&plan, &host.files);
    let intent = Intent::Init(init.secrets.clone());
    init.check_upload(&pki)?;

    let pulled = setup.pull_images(&mut plan);
    let begun = plan.then(&pulled, setup.begin(Origin::Init, None, asked, intent));
    let keyed = keys(&mut plan, &begun, &pki, certs::kubeconfigs(&node))?;
    let keyed = pods.create_accounts(&mut plan, &keyed);
    if !host.files.has(&setup.ca_file) {
        // cluster-info holds the CA, which is only about to be made.
        plan.replan();
    }
    let written = static_pods(&mut plan, &keyed, &pods)?;
    let started = setup.start_kubelet(&mut plan, &begun, &written);
    let running = setup.await_kubelet(&mut plan, &started, WAIT);
    finalize_kubelet(&mut plan, &running, &setup, &pki);
    let ready = plan.then(&running, setup.await_api(WAIT, &api));
    pods.await_controllers(&mut plan, &ready, WAIT)?;
    setup.register_node(&mut plan, &ready, "mark-control-plane", &api);
    populate(&mut plan, &ready, init, facts, &api)?;
    if let Some(settings) = agent_settings {
        let (node, ca_file) = (host.node.known(), &setup.ca_file);
        Installation { settings, facts: &facts.agent, node, admin: &api, ca_file }
            .extend(&mut plan, &ready)?;
    }
    finish_if_done(&mut plan, host);
    Ok(plan)
}

fn preflight(init: &Init, setup: &Setup) -> Result<Vec<String>, Vec<Problem>> {
    let (config, facts) = (&init.config, setup.facts);
    let mut checks = Preflight::new(facts, &config.node);
    checks.control_plane(&config.cluster, config.api);
    checks.any_node();
    checks.fits_cluster(&config.cluster, &setup.kubelet);
    checks.new_cluster(&config.cluster);
    checks.finish().map_err(|problems| {
        if !(facts.membership.has_manifests && facts.membership.has_kubelet_conf) {
            return problems;
        }
        // A dozen taken ports and files then have one cause, and one remedy.
        let cause = problem!(Conflict, "this host is already a control plane")
            .details(problems.into_iter().map(|problem| problem.summary))
            .next("only if it is to leave that cluster: kubetide reset");
        vec![cause]
    })
}

/// A skipped phase counts as done, but these make files that later steps of `init` itself read.
fn check_skipped_keys(plan: &Plan, config: &InitConfig, facts: &SetupFacts) -> Result<(), Problem> {
    let authorities = certs::authorities(&config.cluster).into_iter().map(|authority| {
        let files = PairPaths::new(&config.cluster.certificates_dir, authority.base_name());
        (authority.phase(), facts.pki.pair(&files).is_absent(), files.certificate)
    });
    let admin = ("kubeconfig/admin", !facts.files.has(paths::ADMIN_CONF), paths::ADMIN_CONF.into());
    match authorities.chain([admin]).find(|(phase, missing, _)| *missing && plan.skips(phase)) {
        Some((phase, _, path)) => {
            Err(problem!(NotFound, "{phase} is skipped, but {} is missing", path.display())
                .next("put the file there, or do not skip that phase"))
        }
        None => Ok(()),
    }
}

fn keys(
    plan: &mut Plan,
    begun: &After,
    pki: &PkiPlanner,
    kubeconfigs: Vec<KubeconfigSpec>,
) -> Result<After, Problem> {
    let mut done =
        plan.then(begun, pki.service_account_key().into_iter().chain(pki.encryption_key()));
    for authority in certs::authorities(pki.node.cluster) {
        let signs_kubeconfigs = authority == Authority::Cluster;
        let leaves = certs::leaves(pki.node).into_iter().filter(|leaf| leaf.authority == authority);
        let mut phases = (leaves.map(|leaf| leaf.phase).chain([authority.phase()]))
            .chain(kubeconfigs.iter().map(|spec| spec.phase).filter(|_| signs_kubeconfigs));
        if pki.facts.is_single_phase() && phases.all(|phase| plan.skips(phase)) {
            continue;
        }
        let mut made = plan.then(begun, pki.authority(authority)?);
        if signs_kubeconfigs {
            let record = pki.facts.stored.record.as_ref();
            let name = StateStep::NameCluster { ca: pki.files_of(authority).certificate };
            let unnamed = record.is_none_or(|record| record.cluster.is_none());
            made = plan.then(&made, unnamed.then(|| Task::new(RECORD, name)));
            done = done.and(&pki.add_kubeconfigs(plan, &made, kubeconfigs.clone())?);
        }
        done = done.and(&pki.add_leaves(plan, &made, authority, None)?);
    }
    Ok(done)
}

fn static_pods(plan: &mut Plan, after: &After, pods: &StaticPods) -> Result<After, Problem> {
    let facts = pods.setup.facts;
    let etcd = pods.node.cluster.etcd.local().filter(|_| !facts.has_etcd_dir);
    let data = etcd.map(|etcd| FileStep::CreateDir { path: etcd.data_dir.clone(), mode: 0o700 });
    let created = plan.then(after, data.map(|step| Task::new("etcd/local", step)));
    // A member that joined must never bootstrap a new cluster, as it would on an empty disk.
    let may_have_joined = facts.is_single_phase() || facts.existing.is_some();
    let on_disk = facts.files.manifest(Component::Etcd).filter(|_| may_have_joined);
    let members = on_disk.and_then(|pod| pod.joined_members());
    pods.write_all(plan, &created, &members.unwrap_or_default())
}

/// Under an external CA nothing signs the kubelet's request, unless the user has a signer for it.
fn finalize_kubelet(plan: &mut Plan, after: &After, setup: &Setup, pki: &PkiPlanner) {
    if !pki.is_external(Authority::Cluster) || setup.facts.has_rotated_certificate {
        setup.finalize_kubelet(plan, after, "kubelet-finalize/enable-client-cert-rotation");
    }
}

fn populate(
    plan: &mut Plan,
    ready: &After,
    init: &Init,
    facts: &InitFacts,
    api: &ApiAccess,
) -> Result<(), Problem> {
    let ca = facts.setup.files.get(init.config.cluster.certificates_dir.join("ca.crt"));
    let mut tasks = Vec::new();
    for (phase, what, mut objects) in init.objects(&facts.setup.profile, ca.unwrap_or_default())? {
        objects.retain(|object| !facts.objects.contains(&object.reference()));
        // On restored etcd data, CoreDNS may have been customised; the rest must follow this host.
        let update = phase != "addon/coredns";
        tasks.extend(api.create(what, objects, update).map(|step| Task::new(phase, step)));
    }
    tasks.extend(init.create_tokens(&facts.setup, api));
    if !facts.objects.contains(&uploaded_certificates()) {
        tasks.extend(init.upload(&facts.setup, api));
    }
    plan.then(ready, tasks);
    Ok(())
}

pub fn uploaded_certificates() -> ObjectRef {
    ObjectRef::system(Kind::Secret, "kubeadm-certs")
}
