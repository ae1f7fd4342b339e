//! From restored data and keys to a running control plane, by the same pieces as `init`.

use super::restore::RestoreFacts;
use super::spec::RestoreSpec;
use super::{PlanBuilder, Stage};
use crate::Problem;
use crate::codec::patch::Patches;
use crate::config::{NodeRegistration, Taint};
use crate::facts::Node;
use crate::kube::HostPort;
use crate::kube::{Component, paths};
use crate::plan::Plan;
use crate::planner::agent::{self, Installation};
use crate::planner::setup::pki::PkiPlanner;
use crate::planner::setup::static_pods::StaticPods;
use crate::planner::setup::{Setup, SetupFacts};
use crate::render::certs::{self, Authority};
use crate::render::kubeconfig::Kubeconfig;
use crate::render::{RenderedFile, kubelet, rootless};
use crate::state::recovery::Recovery;
use crate::step::FileStep;
use crate::step::{KubeletStep, RolloutStep, Step};

const PHASE: &str = Recovery::RESTORE;

pub(super) fn extend(
    plan: &mut Plan,
    builder: &PlanBuilder,
    spec: &RestoreSpec,
    facts: &RestoreFacts,
) -> Result<(), Problem> {
    let RestoreSpec { cluster, api, timeouts, .. } = spec;
    let host = &as_it_will_be(plan, spec, facts);
    let mut node = agent::pin_node_address(&spec.node, api.ip(), &spec.agent, &host.machine);
    node.taints = taints(&node, facts.local.nodes());
    let (patches, ca_file) = (&Patches::default(), spec.ca_file());
    let shared = host.adopt_cgroup_driver(&spec.kubelet, &mut Vec::new());
    let kubelet = kubelet::for_node(&shared, &host.profile, patches)?;
    let setup =
        Setup { facts: host, cluster, node, kubelet, patches, timeouts, ca_file, api: Some(*api) };
    let plane = spec.control_plane(&host.profile);
    let external_ca = !spec.can_sign(Authority::Cluster);

    let (pki, placed) = (PkiPlanner { node: &plane, facts: host }, plan.end());
    for authority in certs::authorities(cluster).into_iter().filter(|ca| spec.can_sign(*ca)) {
        pki.add_leaves(plan, &placed, authority, Some(PHASE))?;
    }
    if !external_ca {
        pki.add_kubeconfigs(plan, &placed, spec.kubeconfigs())?;
    }
    let pods = StaticPods { setup: &setup, node: &plane, external_ca, phases: [PHASE; 4] };
    pods.create_accounts(plan, &plan.end());
    for component in Component::ALL {
        plan.then(&plan.end(), pods.give_files(component));
    }

    let mut files =
        Vec::from_iter(kubelet_files(&setup, spec).into_iter().map(|it| Step::File(it.into())));
    // Under an external CA it is the archive's, and the balancer comes only once the node is up.
    let archived = host
        .files
        .get(paths::KUBELET_CONF)
        .filter(|_| external_ca)
        .and_then(|it| Kubeconfig::parse(it).ok());
    if let Some(kubeconfig) = archived.filter(Kubeconfig::uses_local_endpoint) {
        let contents = kubeconfig.with_server(&HostPort::from(*api).url()).to_yaml();
        files.push(
            FileStep::Write { path: paths::KUBELET_CONF.into(), mode: 0o600, contents }.into(),
        );
    }
    for manifest in spec.manifests.iter().rev() {
        let mut manifest = manifest.clone();
        if cluster.is_rootless() {
            rootless::confine(&mut manifest.pod, manifest.component, &host.accounts);
        }
        let file = Some(manifest.file()).filter(|file| !host.files.has(&file.path));
        files.extend(
            file.map(|it| RolloutStep::write_manifest(manifest.component, it.contents).into()),
        );
    }
    let must_start = !files.is_empty() || !facts.local.is_kubelet_active;
    for file in files {
        builder.next(plan, file);
    }
    if must_start {
        builder.next(plan, KubeletStep::Restart);
    }
    builder.await_api(plan);

    let (ready, admin) = (plan.end(), &builder.admin());
    if let Some(settings) = spec.agent_settings() {
        let (node, ca_file) = (host.node.known(), &setup.ca_file);
        Installation { settings, facts: &facts.agent, node, admin, ca_file }
            .extend(plan, &ready)?;
    }
    setup.register_node(plan, &ready, PHASE, admin);
    builder.settle(plan);
    if !external_ca {
        setup.finalize_kubelet(plan, &plan.end(), PHASE);
    }
    Ok(())
}

/// A forecast must not judge the files that are about to be replaced.
fn as_it_will_be(plan: &Plan, spec: &RestoreSpec, facts: &RestoreFacts) -> SetupFacts {
    let mut host = facts.setup.clone();
    if !plan.is_empty() {
        host.pki = Default::default();
    }
    if facts.local.stage() != Stage::Placed {
        let made = spec.made_here();
        host.files.0.retain(|path, _| !made.contains(path));
    }
    host
}

/// A node keeps the files that it has, except a `--node-ip` that names its old address.
fn kubelet_files(setup: &Setup, spec: &RestoreSpec) -> Vec<RenderedFile> {
    let (host, old, new) = (setup.facts, spec.archive.index.api.ip(), spec.api.ip());
    let mut files = kubelet::files(setup.cluster, &setup.kubelet, &setup.node, true, &host.profile);
    files.retain(|file| !host.files.has(&file.path));
    if let Some(text) = host.files.get(paths::KUBELET_FLAGS).filter(|_| old != new) {
        let repin = |text: String, end| {
            text.replace(&format!("--node-ip={old}{end}"), &format!("--node-ip={new}{end}"))
        };
        let contents = [' ', '"', ','].into_iter().fold(text.to_owned(), repin);
        let is_changed = contents != text;
        let path = paths::KUBELET_FLAGS.into();
        files.extend(is_changed.then_some(RenderedFile { path, mode: 0o644, contents }));
    }
    files
}

/// A new Node takes workloads only if the old control planes did, and an old one stays as it was.
fn taints(own: &NodeRegistration, nodes: &[Node]) -> Vec<Taint> {
    let taint = Taint::control_plane();
    let planes = || nodes.iter().filter(|node| node.is_control_plane());
    let is_tainted = |node: &Node| node.taints.iter().any(|it| it.is(&taint));
    let is_due = planes().all(|node| node.name != own.name)
        && (planes().next().is_none() || planes().any(is_tainted));
    Vec::from_iter(is_due.then_some(taint))
}
