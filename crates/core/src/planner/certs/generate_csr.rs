//! `certs generate-csr`: keys and signing requests, for a CA whose key is never on this host.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::facts::PairPaths;
use crate::plan::{After, Plan, Task};
use crate::render::{ControlPlaneNode, certs};
use crate::step::{KeyPlace, PkiStep};

/// Each request's file, and the step that makes it. A key that is there already is used.
pub fn wanted(node: &ControlPlaneNode, kubeconfig_dir: &Path) -> Vec<(PathBuf, PkiStep)> {
    let (cluster, algorithm) = (node.cluster, node.cluster.encryption_algorithm);
    let leaves = certs::leaves(node).into_iter().map(|leaf| {
        let key = PairPaths::new(&cluster.certificates_dir, leaf.base_name).key;
        (key.with_extension("csr"), KeyPlace::File(key), leaf.spec)
    });
    let kubeconfigs = certs::kubeconfigs_in(node, kubeconfig_dir).into_iter().map(|it| {
        let (server, cluster_name) = (it.server, cluster.cluster_name.clone());
        let request = it.path.with_extension("conf.csr");
        (request, KeyPlace::Kubeconfig { path: it.path, server, cluster_name }, it.spec)
    });
    let step = |(path, key, spec): (PathBuf, _, _)| {
        (path.clone(), PkiStep::Request { path, key, spec, algorithm })
    };
    leaves.chain(kubeconfigs).map(step).collect()
}

pub fn plan(wanted: &[(PathBuf, PkiStep)], existing: &BTreeSet<PathBuf>) -> Plan {
    let missing = wanted.iter().filter(|(path, _)| !existing.contains(path));
    let mut plan = Plan::default();
    plan.then(&After::START, missing.map(|(_, step)| Task::new("certs", step.clone())));
    plan
}
