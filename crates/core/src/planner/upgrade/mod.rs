//! `upgrade`: one node moves to another Kubernetes version, and is rolled back if it does not come
//! up healthy.

mod addons;
mod checks;
mod corefile;
pub mod etcd;
mod facts;
mod kubelet;
pub mod manifests;
pub mod overview;
pub mod skew;
mod swap;

pub use addons::objects_of_interest;
pub use facts::{UpgradeCluster, UpgradeFacts};
pub use swap::rollback;

use self::swap::Swapping;
use super::{backup, setup};
use crate::config::{ClusterConfig, ManifestEdits, NodeRegistration, PullPolicy, UpgradeConfig};
use crate::etcd::TwoVoters;
use crate::health::checks::is_ignored;
use crate::kube::{ImageRef, Object};
use crate::node::edits;
use crate::plan::{After, Plan, Task};
use crate::planner::setup::phase::{PREFLIGHT, Phase};
use crate::render::{images, objects};
use crate::step::{BackupStep, StateStep, Step};
use crate::{Problem, Refusal, problem};

const BACKUP: &str = "backup";
const CONTROL_PLANE: &str = "control-plane";

pub const APPLY_PHASES: &[&str] = &[
    PREFLIGHT,
    BACKUP,
    CONTROL_PLANE,
    "upload-config/kubeadm",
    "upload-config/kubelet",
    "kubeconfig",
    "kubelet-config",
    "bootstrap-token",
    "addon/coredns",
    "addon/kube-proxy",
    "post-upgrade",
];
pub const NODE_PHASES: &[&str] = &[
    PREFLIGHT,
    BACKUP,
    CONTROL_PLANE,
    "kubeconfig",
    "kubelet-config",
    "addon/coredns",
    "addon/kube-proxy",
    "post-upgrade",
];

#[derive(Clone, Debug)]
pub struct Upgrade {
    pub config: UpgradeConfig,
    /// It also changes what the cluster stores, which the other nodes then follow.
    pub leads: bool,
    /// For the phase `preflight` by itself.
    pub only_checks: bool,
    /// What becomes of edits by hand. Unless told, they are a reason to refuse.
    pub edits: Option<ManifestEdits>,
    pub two_voters: TwoVoters,
    /// Names the directories of the copies that it keeps.
    pub started: jiff::Timestamp,
}

impl Upgrade {
    /// Leaves only this phase to run.
    pub fn select(&mut self, phase: Phase) {
        let also = if phase.0 == CONTROL_PLANE { &[BACKUP][..] } else { &[] };
        self.config.skip_phases = phase.others(APPLY_PHASES, also);
        self.only_checks = phase.0 == PREFLIGHT;
    }
}

/// One node, and the configuration that it is to follow.
pub struct Goal<'a> {
    upgrade: &'a Upgrade,
    facts: &'a UpgradeFacts,
    live: &'a UpgradeCluster,
    pub cluster: ClusterConfig,
}

pub fn plan(upgrade: &Upgrade, facts: &UpgradeFacts) -> Result<Plan, Refusal> {
    let mut plan = Plan::skipping(&upgrade.config.skip_phases);
    if let Some(attempt) = &facts.attempt {
        Swapping::new(upgrade, facts, attempt).resume(&mut plan)?;
        return Ok(plan);
    }
    let goal = Goal::of(upgrade, facts)?;
    let changes = goal.changes()?;
    plan.warnings.extend(checks::run(&goal, &changes, plan.skips(PREFLIGHT))?);
    // etcd's second upgrade must not hold up what the upgraded control plane is waiting for.
    let is_etcd_last = facts.has_begun && changes.is_only_etcd();
    if !is_etcd_last {
        goal.replace_control_plane(&mut plan, &changes)?;
    }
    let upgraded = plan.end();
    let stored = goal.store(&mut plan, &upgraded);
    kubelet::follow(&mut plan, &stored, &goal)?;
    addons::follow(&mut plan, &stored, &goal, &changes)?;
    if is_etcd_last && plan.is_empty() {
        goal.replace_control_plane(&mut plan, &changes)?;
    }
    Ok(plan)
}

/// The images of which the planner has to know whether the runtime has them.
pub fn needed_images(upgrade: &Upgrade, facts: &UpgradeFacts) -> Vec<ImageRef> {
    let images = |goal: Goal| Ok::<_, Problem>(goal.images(&goal.changes()?));
    Goal::of(upgrade, facts).and_then(images).unwrap_or_default()
}

impl<'a> Goal<'a> {
    pub fn of(upgrade: &'a Upgrade, facts: &'a UpgradeFacts) -> Result<Self, Problem> {
        let Some(live) = facts.cluster.known() else {
            let why = facts.cluster.why_unknown().unwrap_or("it has no stored configuration");
            return Err(problem!(ApiDown, "the cluster cannot be read: {why}")
                .next("an upgrade needs a healthy cluster; see what is wrong: kubetide doctor"));
        };
        if upgrade.leads && facts.node.api.is_none() {
            return Err(problem!(WrongRole, "{} is not a control plane", facts.node.name)
                .next("run this on a control plane, and then here: kubetide upgrade node"));
        }
        let mut cluster = live.config.clone();
        cluster.kubernetes_version =
            upgrade.config.version.clone().unwrap_or(cluster.kubernetes_version);
        Ok(Self { upgrade, facts, live, cluster })
    }

    fn skips(&self, phase: &str) -> bool {
        Plan::skipping(&self.upgrade.config.skip_phases).skips(phase)
    }

    fn registration(&self) -> NodeRegistration {
        let (config, node) = (&self.upgrade.config, &self.facts.node);
        NodeRegistration {
            ignore_preflight_errors: config.ignore_preflight_errors.clone(),
            image_pull_policy: config.image_pull_policy,
            image_pull_serial: config.image_pull_serial,
            ..NodeRegistration::plain(node.name.clone(), node.socket.clone())
        }
    }

    fn replace_control_plane(
        &self,
        plan: &mut Plan,
        changes: &manifests::Changes,
    ) -> Result<(), Problem> {
        self.pull_images(plan, changes);
        let Some(attempt) = self.attempt(changes) else { return Ok(()) };
        let swapping = Swapping::new(self.upgrade, self.facts, &attempt);
        swapping.restart.lock(plan);
        plan.replan();
        self.back_up(plan, changes)?;
        let begin = StateStep::BeginUpgrade(Box::new(attempt.clone()));
        plan.then(&plan.end(), [Task::new(CONTROL_PLANE, begin)]);
        plan.replan();
        swapping.forward(plan)
    }

    fn images(&self, changes: &manifests::Changes) -> Vec<ImageRef> {
        let mut images = changes.images();
        if !images.is_empty() {
            images.extend(addons::images(self));
        }
        // A worker's kubelet would pull it only once the DaemonSet has changed.
        let is_ahead_of_time = self.facts.node.api.is_none()
            && self.upgrade.only_checks
            && !self.cluster.proxy_disabled;
        images.extend(is_ahead_of_time.then(|| images::kubernetes(&self.cluster, "kube-proxy")));
        images
    }

    fn pull_images(&self, plan: &mut Plan, changes: &manifests::Changes) -> After {
        let (config, facts) = (&self.upgrade.config, self.facts);
        let mut wanted = self.images(changes);
        wanted.retain(|image| {
            !facts.pulled.contains(image)
                && match config.image_pull_policy {
                    PullPolicy::Always => true,
                    PullPolicy::IfNotPresent => !facts.images.contains(image),
                    PullPolicy::Never => false,
                }
        });
        // A worker cannot see whether the cluster has kube-proxy at all.
        let required = facts.node.api.is_some()
            && !is_ignored(&config.ignore_preflight_errors, checks::IMAGE_PULL);
        setup::pull(plan, PREFLIGHT, &self.registration(), wanted, required)
    }

    /// The archive, and the manifests where kubeadm's users know to look for them.
    fn back_up(&self, plan: &mut Plan, changes: &manifests::Changes) -> Result<(), Problem> {
        if !plan.skips(BACKUP) {
            let Some(sources) = self.facts.backup.known() else {
                let why = self.facts.backup.why_unknown().unwrap_or("there is nothing to save");
                return Err(problem!(Io, "no backup can be taken: {why}")
                    .next(format!("fix that, or skip the phase {BACKUP}")));
            };
            // Retries of etcd alone must not prune the backup from before the Kubernetes upgrade.
            let is_wanted = |step: &Step| {
                !(changes.is_only_etcd() && matches!(step, Step::Backup(BackupStep::Prune(_))))
            };
            let steps = backup::before_upgrade(sources, self.facts.now);
            plan.in_sequence(&plan.end(), BACKUP, steps.into_iter().filter(is_wanted));
        }
        let copies = changes.changed().map(|change| {
            let (mut path, time) = (change.component.manifest_path(), self.upgrade.started);
            // By etcd's second step, the usual name holds the manifest from before the upgrade.
            if let Some(tag) = manifests::tag_of(&change.before).filter(|_| self.facts.has_begun) {
                path.set_file_name(format!("{}-{tag}.yaml", change.component));
            }
            let (_, step) = edits::keep_copy(edits::MANIFEST_COPIES, time, &path, &change.before);
            Task::new(CONTROL_PLANE, step)
        });
        plan.then(&plan.end(), copies);
        Ok(())
    }

    /// The stored version, and the rules that this release needs. Rules that exist stay as they are.
    fn store(&self, plan: &mut Plan, after: &After) -> After {
        if !self.upgrade.leads {
            return after.clone();
        }
        let mut tasks = Vec::new();
        for (phase, what, mut objects) in self.stored_objects() {
            objects.retain(|object| !self.live.objects.contains_key(&object.reference()));
            let create = self.live.api.create(what, objects, false);
            tasks.extend(create.map(|step| Task::new(phase, step)));
        }
        let version = &self.cluster.kubernetes_version;
        if *version != self.live.config.kubernetes_version {
            let map = objects::kubeadm_config(&self.cluster).swap_remove(0);
            let what = format!("store {version} as the cluster's version");
            let patch = self.live.api.patch(what, map.reference(), map.value().clone());
            tasks.push(Task::new("upload-config/kubeadm", patch));
        }
        plan.then(after, tasks)
    }

    fn stored_objects(&self) -> [(&'static str, &'static str, Vec<Object>); 3] {
        [
            (
                "upload-config/kubeadm",
                "the rules for reading kubeadm-config",
                objects::kubeadm_config(&self.cluster),
            ),
            (
                "upload-config/kubelet",
                "the rules for reading kubelet-config",
                objects::kubelet_config(&self.live.kubelet),
            ),
            (
                "bootstrap-token",
                "the rules that let nodes join",
                objects::bootstrap_rbac(&self.cluster),
            ),
        ]
    }
}
