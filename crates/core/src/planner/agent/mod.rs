//! The agent's part of `init` and `join`, and the commands `agent install` and `agent uninstall`.

mod check;
pub mod install;
pub mod local_endpoint;
pub mod uninstall;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

pub use check::{Server, VipEnvironment, VipManager, check, kube_vip_has, mentions};

use crate::agent::lease::{self, Lease};
use crate::agent::{BINARY_COPY, SETTINGS_DIR, Settings, Status};
use crate::config::{AgentConfig, Arg, FloatingMode, NodeRegistration};
use crate::facts::{Files, Machine, Node, Unit};
use crate::kube::{ApiAccess, LEAVING_ANNOTATION, NodeName, Object, ObjectRef};
use crate::plan::{After, Plan, Task};
use crate::render::{self, objects};
use crate::step::{AgentStep, FileStep, NodeStep};
use crate::{Fact, Problem, state};

pub const PHASE: &str = "agent";

#[derive(Clone, Debug, Default)]
pub struct AgentFacts {
    /// The path of this binary.
    pub program: PathBuf,
    pub has_current_copy: bool,
    pub files: Files,
    pub unit: Fact<Unit>,
    /// From a running agent of this version.
    pub status: Option<Status>,
    pub credential_works: bool,
    pub cluster: Shared,
    pub environment: VipEnvironment,
}

/// What the agents have in the cluster.
#[derive(Clone, Debug, Default)]
pub struct Shared {
    pub objects: BTreeSet<ObjectRef>,
    pub config: AgentConfig,
    pub lease: Option<Lease>,
}

/// All of the agents' API objects, except their ConfigMap.
pub fn objects() -> Vec<Object> {
    objects::agent::access().into_iter().chain([lease::vacant()]).collect()
}

/// For `init` and `join`. `None` if the host gets no agent.
pub fn settings(
    node: &NodeName,
    api: SocketAddr,
    config: &AgentConfig,
    skipped: &[String],
) -> Option<Settings> {
    (config.is_wanted() && !Plan::skipping(skipped).skips(PHASE)).then(|| Settings {
        node: node.clone(),
        api,
        standby: false,
        cluster: config.clone(),
    })
}

/// The installation of one host's agent.
pub struct Installation<'a> {
    pub settings: Settings,
    pub facts: &'a AgentFacts,
    pub node: Option<&'a Node>,
    /// Through this host's API server.
    pub admin: &'a ApiAccess,
    pub ca_file: &'a Path,
}

impl Installation<'_> {
    pub fn extend(&self, plan: &mut Plan, after: &After) -> Result<After, Problem> {
        let Self { settings, facts, admin, .. } = self;
        let task = |step: AgentStep| Task::new(PHASE, step);
        let tasks_before = plan.tasks().len();
        let shared = plan.then(after, self.share());
        let host_tasks_before = plan.tasks().len();

        let directory = FileStep::CreateDir { path: SETTINGS_DIR.into(), mode: 0o700 };
        let mut writes = Vec::new();
        for file in render::agent::files(settings, &facts.program)? {
            if facts.files.get(&file.path) != Some(&file.contents) {
                writes.push(Task::new(PHASE, FileStep::from(file)));
            }
        }
        let mut directories = Vec::from_iter((!writes.is_empty()).then_some(directory));
        if !writes.is_empty() && settings.cluster.remove_dead_after.is_some() {
            // The unit cannot make it, and needs it for the snapshot before a removal.
            directories.push(FileStep::CreateDir { path: state::STATE_DIR.into(), mode: 0o700 });
        }
        let needs_copy =
            render::agent::program(&facts.program) == BINARY_COPY && !facts.has_current_copy;
        writes.extend(needs_copy.then(|| task(AgentStep::CopyProgram)));
        let (ca_file, server) = (self.ca_file.to_owned(), settings.api);
        let issue = AgentStep::IssueCredential { admin: (*admin).clone(), ca_file, server };
        writes.extend((!facts.credential_works).then(|| task(issue)));
        let made = plan.then(&shared, directories.into_iter().map(|step| Task::new(PHASE, step)));
        let written = plan.then(&made, writes);

        let status = facts.status.as_ref().filter(|status| status.settings == *settings);
        let runs = plan.tasks().len() == host_tasks_before
            && status.is_some()
            && facts.unit.known().is_some_and(|unit| unit.active && unit.enabled);
        let started = plan.then(&written, (!runs).then(|| task(AgentStep::Start)));
        let is_settled = plan.tasks().len() == tasks_before
            && status.is_some_and(|status| status.unsettled().is_none());
        Ok(plan.then(
            &started,
            (!is_settled).then(|| task(AgentStep::Await(Box::new(settings.clone())))),
        ))
    }

    /// Standby settings stay on their host, so that no joining host acts on them.
    fn share(&self) -> Vec<Task> {
        let Self { settings, facts, admin, .. } = self;
        let mut objects = objects();
        if settings.cluster.local_endpoint && !settings.standby {
            objects.extend(objects::agent::for_balancers());
        }
        objects.retain(|object| !facts.cluster.objects.contains(&object.reference()));
        let what = "the agents' ServiceAccount, RBAC rules and Lease";
        let mut steps = Vec::from_iter(admin.create(what, objects, false));
        if !settings.standby && facts.cluster.config != settings.cluster {
            let objects = vec![objects::agent::config_map(&settings.cluster)];
            steps.extend(admin.create("kubetide-config", objects, true));
        }
        if self.node.is_some_and(|node| node.annotations.contains_key(LEAVING_ANNOTATION)) {
            steps.push(admin.on_node(&settings.node, NodeStep::AllowVip));
        }
        steps.into_iter().map(|step| Task::new(PHASE, step)).collect()
    }
}

/// By default a kubelet uses the first address of its interface, which may be the VIP.
pub fn may_confuse_kubelet(config: &AgentConfig) -> bool {
    config.floating.as_ref().is_some_and(|floating| floating.mode == FloatingMode::Announce)
}

/// The registration of a control plane that advertises `address`, with the kubelet told to use it.
pub fn pin_node_address(
    node: &NodeRegistration,
    address: IpAddr,
    config: &AgentConfig,
    machine: &Machine,
) -> NodeRegistration {
    let mut node = node.clone();
    let is_free = Arg::last(&node.kubelet_extra_args, "node-ip").is_none();
    if may_confuse_kubelet(config) && is_free && machine.has_address(address) {
        node.kubelet_extra_args.push(Arg::new("node-ip", address));
    }
    node
}
