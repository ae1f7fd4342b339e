//! A node comes to reach the API through its own balancer, or stops doing so.
//!
//! A kubelet is switched only once its balancer answers. kube-proxy has one configuration for all
//! nodes, so it follows only once every Node is marked as switched.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde_json::json;

use super::PHASE;
use crate::agent::balancer::{API_SERVERS, ApiServers, BINARY_COPY, STATE_DIR};
use crate::config::Timeouts;
use crate::facts::{Files, Node};
use crate::kube::{
    ApiAccess, HostPort, LOCAL_ENDPOINT, LOCAL_ENDPOINT_ANNOTATION, NodeName, Object, ObjectRef,
    paths,
};
use crate::plan::{After, Plan};
use crate::planner::endpoint::Objects;
use crate::render::kubeconfig::Kubeconfig;
use crate::render::{self, RenderedFile, objects};
use crate::step::{BalancerStep, ClusterStep, FileStep, NodeGate, RolloutStep, Step};
use crate::{Problem, Refusal, problem, state};

pub struct LocalEndpointFacts {
    pub is_wanted: bool,
    pub name: NodeName,
    /// An admin's on a control plane, and else the kubelet's.
    pub api: ApiAccess,
    /// Set on a control plane.
    pub own_api: Option<SocketAddr>,
    /// Unset if the cluster has no list of them.
    pub servers: Option<ApiServers>,
    /// A worker may read only its own Node, and of the objects only kubeadm-config.
    pub nodes: Vec<Node>,
    pub objects: Objects,
    pub balancer: BalancerFacts,
}

#[derive(Clone, Debug, Default)]
pub struct BalancerFacts {
    /// The path of this binary.
    pub program: PathBuf,
    pub has_current_copy: bool,
    /// Its own, and the kubelet's kubeconfig.
    pub files: Files,
    pub is_installed: bool,
    pub is_enabled: bool,
    pub answers: bool,
}

impl LocalEndpointFacts {
    /// The Nodes that have yet to follow the cluster's setting.
    pub fn pending(&self) -> impl Iterator<Item = &NodeName> {
        self.nodes.iter().filter(|node| is_switched(node) != self.is_wanted).map(|node| &node.name)
    }

    /// What the node uses once the local endpoint is off.
    pub fn other_endpoint(&self) -> Result<HostPort, Problem> {
        let saved = self.balancer.files.get(API_SERVERS);
        let saved = saved.and_then(|text| state::decode::<ApiServers>(API_SERVERS, text).ok());
        let port = saved.unwrap_or_default().port(self.own_api);
        check_can_end(self.objects.endpoint(port).as_ref()).cloned()
    }

    fn is_marked(&self) -> bool {
        self.nodes.iter().any(|node| node.name == self.name && is_switched(node))
    }

    fn kubeconfig(&self) -> Result<Option<Kubeconfig>, Problem> {
        let text = self.balancer.files.get(paths::KUBELET_CONF);
        text.map(Kubeconfig::parse).transpose().map_err(|problem| problem.of(paths::KUBELET_CONF))
    }

    fn mark(&self, is_on: bool) -> Step {
        let patch = json!({"metadata": {"annotations": {LOCAL_ENDPOINT_ANNOTATION: is_on.then_some("true")}}});
        let what = format!(
            "mark this Node as {}using the local endpoint",
            if is_on { "" } else { "not " }
        );
        self.api.patch(what, ObjectRef::node(&self.name), patch)
    }

    fn restart_kubelet(&self) -> Step {
        let gate = NodeGate {
            api: ApiAccess::file(paths::KUBELET_CONF),
            name: self.name.clone(),
            must_be_ready: false,
        };
        RolloutStep::RestartKubelet {
            health_url: None,
            node: Some(gate),
            limit: Timeouts::default().kubelet_health_check,
        }
        .into()
    }

    fn switch_proxy(&self, to: &HostPort) -> impl Iterator<Item = Step> {
        self.objects
            .switch_proxy(to)
            .into_iter()
            .map(|(what, object, patch)| self.api.patch(what, object, patch))
    }
}

pub fn is_switched(node: &Node) -> bool {
    node.annotations.contains_key(LOCAL_ENDPOINT_ANNOTATION)
}

/// The nodes need some other way to the API.
pub fn check_can_end(endpoint: Option<&HostPort>) -> Result<&HostPort, Problem> {
    endpoint.filter(|it| !it.is_local_endpoint()).ok_or_else(|| {
        problem!(OutageRisk, "the cluster has no endpoint but the local one")
            .next("first give it another: controlPlaneEndpoint or floatingAddress in its file, or kubetide endpoint set ADDRESS")
    })
}

pub fn plan(facts: &LocalEndpointFacts) -> Result<Plan, Refusal> {
    let mut plan = Plan::default();
    let steps = if facts.is_wanted { turn_on(facts)? } else { turn_off(facts)? };
    plan.in_sequence(&After::START, PHASE, steps);
    Ok(plan)
}

/// Gives a balancer that is cut off these servers. It asks nothing of the cluster, since the way to
/// a new credential for the kubelet leads through the balancer too.
pub fn plan_rescue(balancer: &BalancerFacts, servers: &ApiServers) -> Result<Plan, Refusal> {
    let mut plan = Plan::default();
    if balancer.is_installed && !balancer.answers {
        plan.in_sequence(&After::START, PHASE, install(balancer, servers)?);
    }
    Ok(plan)
}

/// The mark is set last, so a run that was killed knows that the kubelet's restart is still due.
fn turn_on(facts: &LocalEndpointFacts) -> Result<Vec<Step>, Problem> {
    let mut steps = install(&facts.balancer, &facts.servers.clone().unwrap_or_default())?;
    let outdated = facts.kubeconfig()?.filter(|it| !it.uses_local_endpoint());
    let is_due = outdated.is_some() || !facts.is_marked();
    if let Some(kubeconfig) = outdated {
        steps.extend(facts.is_marked().then(|| facts.mark(false)));
        steps.push(write(&kubeconfig.with_local_endpoint()));
    }
    if is_due {
        steps.extend([facts.restart_kubelet(), facts.mark(true)]);
    }
    if facts.pending().all(|name| *name == facts.name) {
        steps.extend(facts.switch_proxy(&LOCAL_ENDPOINT.into()));
    }
    Ok(steps)
}

/// A balancer that answers keeps its own list. One that does not may know only servers that are gone.
fn install(balancer: &BalancerFacts, servers: &ApiServers) -> Result<Vec<Step>, Problem> {
    let mut steps = Vec::<Step>::new();
    if render::balancer::program(&balancer.program) == BINARY_COPY && !balancer.has_current_copy {
        steps.push(BalancerStep::CopyProgram.into());
    }
    let units = render::balancer::files(&balancer.program).into_iter();
    let units = units.filter(|file| balancer.files.get(&file.path) != Some(&file.contents));
    steps.extend(units.map(|file| FileStep::from(file).into()));
    if !balancer.answers || !balancer.files.has(API_SERVERS) {
        let list = RenderedFile {
            path: API_SERVERS.into(),
            mode: 0o600,
            contents: state::encode(servers)?,
        };
        let directory = FileStep::CreateDir { path: STATE_DIR.into(), mode: 0o700 };
        steps.extend([directory, list.into()].map(Step::from));
    }
    if !steps.is_empty() || !balancer.is_enabled {
        steps.extend([BalancerStep::Start, BalancerStep::Await].map(Step::from));
    }
    Ok(steps)
}

/// The balancer goes last, so a run that was killed knows that there is more to do.
fn turn_off(facts: &LocalEndpointFacts) -> Result<Vec<Step>, Problem> {
    if !facts.balancer.is_installed && facts.servers.is_none() {
        return Ok(Vec::new());
    }
    let endpoint = &facts.other_endpoint()?;
    let mut steps = Vec::from_iter(facts.switch_proxy(endpoint));
    if facts.servers.is_some() {
        let objects = objects::agent::for_balancers().iter().rev().map(Object::reference).collect();
        steps
            .push(facts.api.step(ClusterStep::Delete { what: "the list of API servers", objects }));
    }
    if facts.balancer.is_installed {
        let server = facts.own_api.map_or(endpoint.clone(), HostPort::from);
        let local = facts.kubeconfig()?.filter(Kubeconfig::uses_local_endpoint);
        steps.extend(local.map(|kubeconfig| write(&kubeconfig.with_server(&server.url()))));
        let proxy = BalancerStep::DeleteProxyPod(facts.api.clone(), facts.name.clone());
        steps.extend([
            facts.restart_kubelet(),
            proxy.into(),
            facts.mark(false),
            BalancerStep::Remove.into(),
        ]);
    }
    Ok(steps)
}

fn write(kubeconfig: &Kubeconfig) -> Step {
    FileStep::Write {
        path: paths::KUBELET_CONF.into(),
        mode: 0o600,
        contents: kubeconfig.to_yaml(),
    }
    .into()
}
