//! `init phase`. Where `init` leaves alone what a cluster has, a phase brings it up to date.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::{Init, keys, preflight, static_pods, uploaded_certificates};
use crate::codec::merge;
use crate::config::InitConfig;
use crate::kube::{ApiAccess, HostPort, Kind, Object, ObjectRef, paths};
use crate::plan::{After, Plan, Task};
use crate::planner::setup::SetupFacts;
use crate::planner::setup::phase::{PREFLIGHT, Phase};
use crate::planner::setup::pki::PkiPlanner;
use crate::render::{certs, objects};
use crate::state::Once;
use crate::{Problem, Refusal, problem};

#[derive(Clone, Debug, Default)]
pub struct PhaseFacts {
    pub setup: SetupFacts,
    /// For a phase that [`needs_cluster`].
    pub cluster: Option<LiveCluster>,
}

#[derive(Clone, Debug)]
pub struct LiveCluster {
    pub api: ApiAccess,
    /// What the kubeconfig says of the cluster. Without a file, the configuration only guesses.
    pub server: HostPort,
    pub ca_pem: String,
    /// The super admin, while the admins have no rights yet.
    pub binder: Option<ApiAccess>,
    /// Those of the phase's objects that exist.
    pub objects: BTreeMap<ObjectRef, Value>,
}

pub fn needs_cluster(phase: Phase) -> bool {
    ["upload-config", "upload-certs", "mark-control-plane", "bootstrap-token", "addon"]
        .contains(&phase.group())
}

/// Whether what it makes has this host's address in it.
pub fn needs_address(phase: Phase) -> bool {
    const WITH_ADDRESS: [&str; 10] = [
        PREFLIGHT,
        "certs/apiserver",
        "certs/etcd-server",
        "certs/etcd-peer",
        "kubeconfig",
        "etcd",
        "control-plane/apiserver",
        "wait-control-plane",
        "addon/kube-proxy",
        "show-join-command",
    ];
    WITH_ADDRESS.iter().any(|other| phase.includes(other) || phase.group() == *other)
}

/// A phase that is asked for by name runs, whatever the file skips or disables.
pub fn select(phase: Phase, config: &mut InitConfig) {
    config.skip_phases = phase.others(super::PHASES, &[]);
    config.cluster.dns.disabled &= phase.0 != "addon/coredns";
    config.cluster.proxy_disabled &= phase.0 != "addon/kube-proxy";
}

/// For a configuration that has been through [`select`].
pub fn plan(
    phase: Phase,
    init: &Init,
    kubeconfig_dir: &Path,
    facts: &PhaseFacts,
) -> Result<Plan, Refusal> {
    let (host, start) = (&facts.setup, &After::START);
    let mut plan = Plan::skipping(&init.config.skip_phases);
    let init = &init.adapted_to(host, &mut plan.warnings);
    let (setup, node) = (init.setup(host)?, init.node(&host.profile));
    let pki = PkiPlanner { node: &node, facts: host };
    let pods = init.static_pods(&setup, &pki);
    match (phase.group(), &facts.cluster) {
        (PREFLIGHT, _) if host.is_fresh() => {
            plan.warnings.extend(preflight(init, &setup)?);
            setup.pull_images(&mut plan);
        }
        ("certs" | "kubeconfig", _) => {
            keys(&mut plan, start, &pki, certs::kubeconfigs_in(&node, kubeconfig_dir))?;
        }
        ("etcd" | "control-plane", _) => {
            let created = pods.create_accounts(&mut plan, start);
            static_pods(&mut plan, &created, &pods)?;
        }
        ("kubelet-start", _) => drop(setup.start_kubelet(&mut plan, start, start)),
        ("wait-control-plane", _) => {
            let running = setup.await_kubelet(&mut plan, start, phase.0);
            let ready = plan.then(&running, setup.await_api(phase.0, &init.as_admin()));
            pods.await_controllers(&mut plan, &ready, phase.0)?;
        }
        ("kubelet-finalize", _) => {
            if !host.files.has(paths::KUBELET_CONF) {
                let problem = problem!(NotFound, "{} is missing", paths::KUBELET_CONF);
                return Err(problem.next("kubetide init phase kubeconfig kubelet").into());
            }
            super::finalize_kubelet(&mut plan, start, &setup, &pki);
        }
        (_, Some(cluster)) => {
            let bound = plan.then(start, bind_admins(phase, cluster));
            setup.register_node(&mut plan, &bound, "mark-control-plane", &cluster.api);
            populate(&mut plan, &bound, init, host, cluster)?;
            if !plan.skips("upload-certs") {
                init.check_upload(&pki)?;
            }
        }
        _ => {}
    }
    Ok(plan)
}

fn bind_admins(phase: Phase, cluster: &LiveCluster) -> Option<Task> {
    let objects = vec![objects::admin_binding()];
    Some(Task::new(phase.0, cluster.binder.as_ref()?.create(super::ADMIN_BINDING, objects, false)?))
}

fn populate(
    plan: &mut Plan,
    after: &After,
    init: &Init,
    host: &SetupFacts,
    cluster: &LiveCluster,
) -> Result<(), Problem> {
    // The API server may normalise a value, so what has been written is not compared again.
    let is_written = host.stored.has_done(Once::ObjectsWritten);
    let outdated = |object: Object| match cluster.objects.get(&object.reference()) {
        Some(live) => keeping_users_choices(object, live)
            .filter(|wanted| !is_written && !merge::contains(live, wanted.value())),
        None => Some(object),
    };
    let mut tasks = Vec::new();
    let groups = init.objects_for(&host.profile, &cluster.server, &cluster.ca_pem)?;
    for (phase, what, objects) in
        groups.into_iter().filter(|(_, what, _)| *what != super::ADMIN_BINDING)
    {
        let objects = Vec::from_iter(objects.into_iter().filter_map(outdated));
        let create = cluster.api.create(what, objects, true);
        tasks.extend(create.map(|step| Task::new(phase, step).once(Once::ObjectsWritten)));
    }
    tasks.extend(init.create_tokens(host, &cluster.api));
    if !is_written || !cluster.objects.contains_key(&uploaded_certificates()) {
        tasks.extend(init.upload(host, &cluster.api).map(|task| task.once(Once::ObjectsWritten)));
    }
    plan.then(after, tasks);
    Ok(())
}

/// CoreDNS keeps its number of replicas, and a Corefile that someone has changed.
fn keeping_users_choices(object: Object, live: &Value) -> Option<Object> {
    let (reference, mut wanted) = (object.reference(), object.value().clone());
    match (reference.kind, live["data"]["Corefile"].as_str()) {
        (Kind::ConfigMap, Some(corefile)) if !objects::is_default_corefile(corefile) => {
            return None;
        }
        (Kind::Deployment, _) => wanted["spec"]["replicas"] = live["spec"]["replicas"].clone(),
        _ => {}
    }
    Some(Object::new(reference, wanted))
}
