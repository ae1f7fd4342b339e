//! `endpoint set`: a running cluster gets a new control-plane endpoint, or its first.
//!
//! Certificates come first, then the cluster's objects, then each node's kubeconfigs, so that no
//! client is ever sent to a name that a server lacks. No old name is removed.

mod objects;
pub mod pod_networks;

use std::net::SocketAddr;
use std::path::Path;

pub use objects::{Objects, redirect, stored_endpoint};
use serde_json::json;

use super::agent::local_endpoint::is_switched;
use crate::base::words::list;
use crate::base::words::some_of;
use crate::config::KeyAlgorithm;
use crate::facts::{Certificate, Files, Node, PairPaths};
use crate::kube::{ApiAccess, Host, HostPort, NodeName, ObjectRef, PENDING_ANNOTATION, paths};
use crate::plan::{After, Plan, Task};
use crate::render::certs::CertSpec;
use crate::render::kubeconfig::Kubeconfig;
use crate::step::{ClusterStep, FileStep, KeyPolicy, KubeletStep, PkiStep};
use crate::{Problem, Refusal, problem};

const PHASE: &str = "endpoint";
pub const KUBECONFIGS: [&str; 3] =
    [paths::ADMIN_CONF, paths::SUPER_ADMIN_CONF, paths::KUBELET_CONF];

#[derive(Clone, Debug)]
pub struct EndpointFacts {
    pub name: NodeName,
    pub api: ApiAccess,
    pub kubeconfigs: Files,
    /// A worker may read only its own Node, and of the objects only kubeadm-config.
    pub nodes: Vec<Node>,
    pub objects: Objects,
    pub control_plane: Option<ControlPlane>,
}

#[derive(Clone, Debug)]
pub struct ControlPlane {
    pub address: SocketAddr,
    pub files: PairPaths,
    pub certificate: Certificate,
    /// `None` if the CA's key is not here.
    pub issuer: Option<PairPaths>,
    /// The API servers that answer with a certificate that lacks the new name.
    pub lacking: Vec<SocketAddr>,
    pub silent: Vec<SocketAddr>,
}

impl EndpointFacts {
    pub fn pending(&self) -> impl Iterator<Item = &NodeName> {
        self.nodes
            .iter()
            .filter(|node| node.annotations.contains_key(PENDING_ANNOTATION))
            .map(|node| &node.name)
    }
}

pub fn plan(endpoint: &HostPort, facts: &EndpointFacts) -> Result<Plan, Refusal> {
    let mut plan = Plan::default();
    let is_new = facts.objects.endpoint(endpoint.port).as_ref() != Some(endpoint);
    let Some(plane) = &facts.control_plane else {
        if is_new {
            return Err(problem!(WrongRole, "the cluster's endpoint is not {endpoint} yet")
                .next("run this on a control plane first")
                .into());
        }
        switch_host(&mut plan, &After::START, endpoint, facts, false)?;
        return Ok(plan);
    };
    let lacking =
        some_of(facts.nodes.iter().filter(|node| !is_switched(node)).map(|node| &node.name));
    if is_new && endpoint.is_local_endpoint() && !lacking.is_empty() {
        return Err(problem!(OutageRisk, "these nodes lack the local endpoint: {lacking}")
            .next("on each, run: kubetide agent install --local-endpoint")
            .into());
    }
    let certified = certify(&mut plan, &endpoint.host, facts, plane)?;
    plan.warnings.extend(plane.silent.iter().map(|server| {
        format!(
            "the API server at {server} does not answer: run this there too before it is used again"
        )
    }));
    let lacking: Vec<_> = plane.lacking.iter().filter(|server| **server != plane.address).collect();
    if !lacking.is_empty() {
        let problem = problem!(
            Unfinished,
            "the certificates of the API servers at {} lack {}",
            list(lacking),
            endpoint.host
        );
        plan.unchecked.push(
            problem
                .detail("no client is switched before every server has it")
                .next("run this on those control planes too"),
        );
        return Ok(plan);
    }
    let mut done = certified;
    if is_new {
        let names = facts.nodes.iter().map(|node| &node.name);
        done = plan
            .then(&done, [mark(facts, "mark every Node as yet to switch", names, Some(endpoint))]);
    }
    for (what, object, patch) in facts.objects.patches(endpoint, is_new)? {
        done = plan.then(&done, [Task::new(PHASE, facts.api.patch(what, object, patch))]);
    }
    switch_host(&mut plan, &done, endpoint, facts, is_new)?;
    Ok(plan)
}

/// Only the first part: this host's API server answers to the new name.
pub fn plan_certificate(endpoint: &HostPort, facts: &EndpointFacts) -> Result<Plan, Refusal> {
    let plane = facts.control_plane.as_ref();
    let plane = plane.ok_or_else(|| problem!(WrongRole, "this host is not a control plane"))?;
    let mut plan = Plan::default();
    certify(&mut plan, &endpoint.host, facts, plane)?;
    Ok(plan)
}

/// The key stays, and so does every name. The API server reads the new file by itself.
fn certify(
    plan: &mut Plan,
    name: &Host,
    facts: &EndpointFacts,
    plane: &ControlPlane,
) -> Result<After, Problem> {
    let Certificate { common_name, dns_names, ips, not_before, not_after, .. } =
        plane.certificate.clone();
    let mut spec =
        CertSpec { common_name, dns_names, ips, server_auth: true, ..CertSpec::default() };
    let is_served = !plane.lacking.contains(&plane.address);
    let is_on_disk = match name {
        Host::Ip(address) => spec.ips.contains(address),
        Host::Dns(name) => spec.dns_names.contains(name),
    };
    let mut done = After::START;
    if !is_on_disk && !is_served {
        let Some(issuer) = plane.issuer.clone() else {
            return Err(problem!(
                CaKeyMissing,
                "{} lacks {name}, and the CA's key is not here",
                plane.files.certificate.display()
            )
            .next("have it issued again with that name added, then run this again"));
        };
        match name.clone() {
            Host::Ip(address) => spec.ips.push(address),
            Host::Dns(name) => spec.dns_names.push(name),
        }
        let validity = not_after.duration_since(not_before).unsigned_abs();
        let policy = KeyPolicy { algorithm: KeyAlgorithm::Rsa2048, validity };
        let step = PkiStep::Certificate { files: plane.files.clone(), issuer, spec, policy };
        done = plan.then(
            &done,
            [Task::new(PHASE, step)
                .because(format!("it keeps its key and its SANs, and adds {name}"))],
        );
    }
    let wait = facts.api.step(ClusterStep::AwaitName { name: name.clone() });
    Ok(plan.then(&done, (!is_served).then(|| Task::new(PHASE, wait))))
}

/// The annotation is removed last, so a run that was killed knows that the restart is still due.
fn switch_host(
    plan: &mut Plan,
    after: &After,
    endpoint: &HostPort,
    facts: &EndpointFacts,
    marks_all: bool,
) -> Result<(), Problem> {
    let (mut writes, mut kubelet_follows, mut kubelet_changes) = (Vec::new(), false, false);
    for path in KUBECONFIGS {
        let Some(text) = facts.kubeconfigs.get(path) else { continue };
        let named = |problem: Problem| problem.of(path);
        let kubeconfig = Kubeconfig::parse(text).map_err(named)?;
        let server = HostPort::from_url(kubeconfig.server()).map_err(named)?;
        let is_kubelets = path == paths::KUBELET_CONF;
        let is_own_server =
            facts.control_plane.as_ref().is_some_and(|plane| server == plane.address.into());
        // A kubelet does best with its own host's API server, and a local proxy is deliberate.
        let is_proxied = server.host.is_loopback() && (is_kubelets || !server.is_local_endpoint());
        if is_proxied || is_kubelets && is_own_server {
            continue;
        }
        kubelet_follows |= is_kubelets;
        if server != *endpoint {
            kubelet_changes |= is_kubelets;
            let contents = kubeconfig.with_server(&endpoint.url()).to_yaml();
            writes.push(Task::new(
                PHASE,
                FileStep::Write { path: Path::new(path).into(), mode: 0o600, contents },
            ));
        }
    }
    let is_marked = marks_all || facts.pending().any(|name| *name == facts.name);
    let own = |what, value| mark(facts, what, [&facts.name], value);
    let marked = plan.then(
        after,
        (kubelet_changes && !is_marked)
            .then(|| own("mark this Node as yet to switch", Some(endpoint))),
    );
    let written = plan.then(&marked, writes);
    if is_marked || kubelet_changes {
        let restarted =
            plan.then(&written, kubelet_follows.then(|| Task::new(PHASE, KubeletStep::Restart)));
        plan.then(&restarted, [own("mark this Node as switched", None)]);
    }
    Ok(())
}

fn mark<'a>(
    facts: &EndpointFacts,
    what: &str,
    nodes: impl IntoIterator<Item = &'a NodeName>,
    pending: Option<&HostPort>,
) -> Task {
    let patch = json!({"metadata": {"annotations": {PENDING_ANNOTATION: pending}}});
    let patches = nodes.into_iter().map(|name| (ObjectRef::node(name), patch.clone()));
    Task::new(
        PHASE,
        facts.api.step(ClusterStep::Patch { what: what.into(), patches: patches.collect() }),
    )
}
