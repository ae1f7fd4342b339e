//! Which hosts are prepared, and with what. It comes before every join and every upgrade.

use super::inventory::{self, ListedHost};
use super::{Apply, ApplyFacts, PlanBuilder, first_control_plane};

use crate::base::words::{list, some_of};
use crate::bundle::{self, Content, Purpose};
use crate::config::ClusterConfig;
use crate::config::hosts::Role;
use crate::facts::KubeletSettings;
use crate::fleet::objects::Manifest;
use crate::fleet::{Preparation, pod_network};
use crate::health::checks;
use crate::kube::programs::{Build, Program};
use crate::kube::{KubernetesVersion, releases};
use crate::plan::{After, Task};
use crate::render::images;
use crate::step::RemoteStep;
use crate::step::{HostOrder, PrepareStep};
use crate::{Code, Problem};

/// What preflight finds on a host that has yet to be prepared. The next round asks again.
pub(super) const CURED: [Code; 6] = [
    Code::RuntimeDown,
    Code::NotFound,
    Code::ForwardingOff,
    Code::Swap,
    Code::VersionSkew,
    Code::InvalidConfig,
];

/// What the cluster is to run.
pub fn version(apply: &Apply, facts: &ApplyFacts) -> KubernetesVersion {
    if let Some(restore) = apply.restore.as_ref().filter(|_| !facts.cluster.is_known()) {
        return restore.index.kubernetes_version.clone();
    }
    let stored = || facts.cluster.known()?.stored.read().ok().map(|it| it.kubernetes_version);
    let bundled = || apply.bundle.as_ref().map(|index| index.kubernetes_version.clone());
    let installed = || {
        first_control_plane(&inventory::listed(&apply.file, facts))?.report.kubelet_version.clone()
    };
    apply
        .file
        .version
        .clone()
        .or_else(stored)
        .or_else(bundled)
        .or_else(installed)
        .unwrap_or_else(releases::newest)
}

/// What the hosts' orders have in common.
pub struct Orders<'a> {
    apply: &'a Apply,
    cluster: ClusterConfig,
    allows_swap: bool,
}

impl<'a> Orders<'a> {
    pub fn new(apply: &'a Apply, facts: &ApplyFacts) -> Self {
        let (file, version) = (&apply.file, version(apply, facts));
        let live = facts.cluster.known().and_then(|it| it.wanted(file).ok());
        let cluster = match live.as_ref().and_then(|it| it.read().ok()) {
            Some(cluster) => ClusterConfig { kubernetes_version: version, ..cluster },
            None => file.cluster_at(&version),
        };
        let document = live.map_or_else(|| file.fresh.kubelet.document.clone(), |it| it.kubelet);
        Self {
            apply,
            cluster,
            allows_swap: checks::allows_swap(&KubeletSettings { document, args: Vec::new() }),
        }
    }

    /// `None` for a node that someone else has prepared, unless there is a bundle to import.
    pub fn of(&self, ListedHost { host, report }: ListedHost) -> Option<Preparation> {
        let Apply { file, bundle, registries, .. } = self.apply;
        if report.has_joined() && report.programs.is_empty() && bundle.is_none() {
            return None;
        }
        let etcd =
            self.cluster.etcd.local().and_then(|it| images::etcd(&self.cluster, it).version());
        let is_etcd_behind = report
            .etcd_version
            .as_ref()
            .zip(etcd)
            .is_some_and(|(own, wanted)| own.series() < wanted.series());
        let most = match host.role {
            Role::Worker => Purpose::AnyNode,
            Role::ControlPlane if is_etcd_behind => Purpose::Upgrade,
            Role::ControlPlane => Purpose::ControlPlane,
        };
        Some(Preparation {
            socket: report.cri_socket.clone().or(file.cri_socket(host.role)),
            registries: Some(registries.clone().unwrap_or_default()),
            allows_swap: self.allows_swap
                || file.kubelet_args(host.role).to_string().contains("fail-swap-on"),
            ..Preparation::new(&self.cluster, bundle.as_ref(), most)
        })
    }

    /// Returns the warnings.
    pub(super) fn check(&self, is_new: bool) -> Result<Vec<String>, Problem> {
        let (objects, mut warnings) = (&self.apply.objects, Vec::new());
        if is_new {
            warnings = pod_network::check(objects, &self.cluster.networking.pod_subnets);
        }
        let Some(index) = &self.apply.bundle else { return Ok(warnings) };
        index.check_version(&self.cluster.kubernetes_version)?;
        let mut lacking =
            bundle::images::of(&self.cluster, objects.iter().flat_map(Manifest::images));
        lacking.retain(|name, purpose| {
            *purpose != Purpose::Upgrade && index.images().all(|it| it.name != *name)
        });
        if !lacking.is_empty() {
            warnings.push(format!("the bundle lacks {}, which the hosts would have to pull; to add that: kubetide bundle create -f FILE BUNDLE", some_of(lacking.keys())));
        }
        Ok(warnings)
    }
}

impl PlanBuilder<'_> {
    /// All at once, and then the hosts are checked again.
    pub(super) fn prepare_hosts(&mut self, after: &After) {
        for &listed in self.hosts {
            let needs = self.facts.needs.get(listed.name()).filter(|it| !it.changes.is_empty());
            if let Some((needs, order)) = needs.zip(self.orders.of(listed)) {
                let is_newcomer = listed.host.role == Role::Worker && !listed.report.has_joined();
                let step = if is_newcomer { RemoteStep::Try } else { RemoteStep::On };
                let task = Task::new(
                    super::PHASE,
                    step(listed.host.target.clone(), HostOrder::Prepare(Box::new(order))),
                );
                self.add(after, &listed.host.target, task, Some(&list(&needs.changes)));
            }
        }
        if self.is_preparing() {
            self.plan.replan();
        }
    }

    pub(super) fn after_preparation(&self, otherwise: &After) -> After {
        if self.is_preparing() { self.plan.end() } else { otherwise.clone() }
    }

    pub(super) fn is_preparing(&self) -> bool {
        self.adds_files || self.facts.needs.values().any(|it| !it.changes.is_empty())
    }

    /// On the workstation, so that no download fails with a node out of service.
    pub(super) fn fetch_kubelets<'a>(
        &mut self,
        after: &After,
        hosts: impl Iterator<Item = ListedHost<'a>>,
    ) -> After {
        let mut steps = Vec::new();
        let version = &self.orders.cluster.kubernetes_version;
        let wanted = self
            .apply
            .bundle
            .as_ref()
            .map_or_else(|| Program::versions_for(version), bundle::Index::versions);
        for ListedHost { report, .. } in hosts.filter(|it| it.report.owns_kubelet()) {
            let Some(architecture) = report.architecture else { continue };
            for (&program, version) in &wanted {
                let step = PrepareStep::Fetch(Content::Program(Build {
                    program,
                    version: version.clone(),
                    architecture,
                }));
                let is_behind =
                    report.programs.get(&program).is_some_and(|own| own.as_ref() < Some(version));
                if is_behind && !steps.contains(&step) {
                    steps.push(step);
                }
            }
        }
        self.plan.then(after, steps.into_iter().map(|step| Task::new(super::PHASE, step)))
    }
}
