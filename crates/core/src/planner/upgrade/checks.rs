//! The reasons not to begin an upgrade.

use std::collections::BTreeMap;

use super::manifests::Changes;
use super::{Goal, addons, etcd, kubelet, skew};
use crate::base::words::{list, some_of};
use crate::config::{ClusterConfig, DEFAULT_BIND_PORT, ManifestEdits, PullPolicy};
use crate::facts::{Machine, Runs};
use crate::health::checks::{cgroup_version, is_ignored, proxy, version_skew};
use crate::kube::{Component, Host};
use crate::node::edits;
use crate::render::images;
use crate::{Fact, Problem, problem};

pub const IMAGE_PULL: &str = "ImagePull";

#[derive(Default)]
struct Findings {
    errors: Vec<Problem>,
    warnings: Vec<String>,
}

/// The warnings, or every error at once. Skipping preflight leaves out only the checks that have a
/// name, which can be ignored too.
pub fn run(
    goal: &Goal,
    changes: &Changes,
    skips_preflight: bool,
) -> Result<Vec<String>, Vec<Problem>> {
    let mut found = Findings { warnings: changes.warnings.clone(), ..Findings::default() };
    found.versions(goal, changes);
    if found.errors.is_empty() && changes.any() {
        found.edits(goal, changes);
        found.errors.extend(goal.facts.node.etcd.as_ref().and_then(|it| etcd::check(it).err()));
    }
    let is_new = goal.cluster.kubernetes_version != goal.live.config.kubernetes_version;
    if !skips_preflight && !goal.facts.has_begun {
        if changes.any() || is_new {
            found.preflight(goal, changes);
        }
        found.named(goal, cgroup_v1(goal).map(|problem| ("SystemVerification", problem)));
    }
    if found.errors.is_empty() { Ok(found.warnings) } else { Err(found.errors) }
}

impl Findings {
    fn versions(&mut self, goal: &Goal, changes: &Changes) {
        let (to, stored) = (&goal.cluster.kubernetes_version, &goal.live.config.kubernetes_version);
        let config = &goal.upgrade.config;
        let from = changes.version.as_ref().unwrap_or(stored);
        let servers = goal.live.servers.values().filter_map(|version| version.known());
        // The oldest first, since the advice is then the next step.
        let mut all = Vec::from_iter(servers.chain([from, stored]));
        all.sort();
        self.errors.extend(all.into_iter().find_map(|any| skew::check(any, to).err()));
        if config.version.is_none() && from.release() > stored.release() {
            let problem = problem!(
                VersionSkew,
                "this node runs {from}, and the cluster's version is {stored}"
            );
            self.errors.push(problem.next(format!(
                "kubetide upgrade apply {from}; or to roll back: kubetide upgrade apply {stored}"
            )));
        }
        if self.errors.is_empty() && goal.upgrade.leads && !goal.facts.has_begun {
            let mut risks = skew::risks(from, to, config);
            risks.extend(kubelets(goal).filter(|_| from != to));
            match config.force {
                true => self.warnings.extend(risks.into_iter().map(|risk| risk.summary)),
                false => self.errors.extend(risks),
            }
        }
    }

    fn edits(&mut self, goal: &Goal, changes: &Changes) {
        for change in changes.edited() {
            let path = change.component.manifest_path();
            let lines = change.edits.iter().map(ToString::to_string);
            let problem = problem!(
                DataAtRisk,
                "{} differs from what the cluster's configuration gives, and the upgrade would undo that",
                path.display()
            );
            let moves_data = change.edits.iter().any(|edit| edit.places_data());
            match goal.upgrade.edits {
                Some(ManifestEdits::Keep) => {}
                _ if moves_data => self.errors.push(
                    (problem.details(lines).detail("without this, the cluster would start empty"))
                        .next("pass --manifest-edits=keep"),
                ),
                None => {
                    self.errors.push(problem.details(lines).next(
                        "pass --manifest-edits=keep or =drop; or give the patches that made it",
                    ))
                }
                Some(ManifestEdits::Drop) => self.warnings.push(format!(
                    "{} loses its edits ({}); a copy stays in {}",
                    path.display(),
                    some_of(lines),
                    edits::copies_dir(edits::MANIFEST_COPIES, goal.upgrade.started).display()
                )),
            }
        }
    }

    fn named(&mut self, goal: &Goal, problems: impl IntoIterator<Item = (&'static str, Problem)>) {
        for (check, problem) in problems {
            let summary = format!("{} [{check}]", problem.summary);
            match is_ignored(&goal.upgrade.config.ignore_preflight_errors, check) {
                true => self.warnings.push(summary),
                false => self.errors.push(Problem { summary, ..problem }),
            }
        }
    }

    fn preflight(&mut self, goal: &Goal, changes: &Changes) {
        let (facts, config) = (goal.facts, &goal.upgrade.config);
        let mut named = Vec::new();
        let down =
            goal.live.nodes.iter().filter(|it| it.is_control_plane() && it.runs == Runs::None);
        let down = Vec::from_iter(down.map(|node| &node.name));
        if !down.is_empty() {
            let problem = problem!(NodeNotReady, "a control plane is not ready: {}", some_of(down));
            named.push(("ControlPlaneNodesReady", problem.next("kubetide doctor")));
        }
        if config.image_pull_policy == PullPolicy::Never {
            let missing = goal.images(changes).into_iter().filter(|it| !facts.images.contains(it));
            named.extend(missing.map(|image| {
                let problem =
                    problem!(ImageUnavailable, "{image} is missing, and imagePullPolicy is Never");
                (IMAGE_PULL, problem.next("load it into the runtime"))
            }));
        }
        named.extend(new_proxy(goal).map(|problem| ("HTTPProxy", problem)));
        named.extend(etcd_arguments(goal, changes).map(|problem| ("EtcdArguments", problem)));
        named.extend(
            addons::corefile_problem(goal).map(|problem| ("CoreDNSUnsupportedPlugins", problem)),
        );
        self.named(goal, named);
        // Such as a feature gate that the new release has dropped.
        let document = goal.cluster.to_document().to_string();
        let read = ClusterConfig::from_stored(&document, DEFAULT_BIND_PORT);
        self.warnings.extend(read.map(|(_, warnings)| warnings).unwrap_or_default());
    }
}

/// This shell's proxy variables go into the new manifests, over those that they have.
fn new_proxy(goal: &Goal) -> Option<Problem> {
    let node = &goal.facts.node;
    let old = node.manifest(Component::ApiServer)?.pod()?.environment();
    let new = BTreeMap::from_iter(old.iter().chain(&goal.facts.profile.proxy_env).cloned());
    let own = [Host::Ip(node.api?.ip())];
    proxy(&Vec::from_iter(new), &own, None).filter(|_| proxy(&old, &own, None).is_none())
}

fn kubelets(goal: &Goal) -> Option<Problem> {
    let to = &goal.cluster.kubernetes_version;
    let unfit = goal.live.nodes.iter().filter_map(|node| {
        let version = node.version.as_ref()?;
        version_skew(version, to).map(|_| format!("{} ({version})", node.name))
    });
    let unfit = Vec::from_iter(unfit);
    (!unfit.is_empty()).then(|| {
        problem!(VersionSkew, "these kubelets cannot work with {to}: {}", some_of(unfit))
            .detail("a kubelet may be up to three minors older than its cluster, never newer")
            .next(format!("install other kubelets there first; to go on regardless: kubetide upgrade apply {to} --force"))
    })
}

/// Against the last of etcd's versions, which may be two steps away.
fn etcd_arguments(goal: &Goal, changes: &Changes) -> Option<Problem> {
    let change = changes.changed().find(|it| it.component == Component::Etcd)?;
    let last = images::etcd(&goal.cluster, goal.cluster.etcd.local()?);
    let dropped = etcd::dropped_flags(&change.after.pod()?, &last.version()?);
    (!dropped.is_empty()).then(|| {
        problem!(InvalidConfig, "{last} no longer has {}", list(dropped))
            .next("take that out of etcd.local.extraArgs in kubeadm-config, the patches and the manifest; or pass --etcd-upgrade=false")
    })
}

/// On any node, and by the settings that the upgrade leaves it.
fn cgroup_v1(goal: &Goal) -> Option<Problem> {
    let to = &goal.cluster.kubernetes_version;

    let machine = Machine {
        has_cgroup_v1: goal.facts.has_cgroup_v1,
        kubelet_version: Fact::Known(to.clone()),
        ..Machine::default()
    };
    let problem = cgroup_version(&machine, &kubelet::next_settings(goal))?;
    Some(problem.next("boot with systemd.unified_cgroup_hierarchy=1; or set failCgroupV1: false in the ConfigMap kubelet-config, or by a patch"))
}
