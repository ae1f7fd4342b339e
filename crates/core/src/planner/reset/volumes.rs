//! Volumes are released while whatever serves them still runs: a storage pod, or the pod network.

use std::path::{Path, PathBuf};

use super::{CLEAN, ResetFacts, Steps};
use crate::facts::Sandbox;
use crate::plan::{After, Plan, Task};
use crate::step::PodStep;

/// The kubelet's volume plugins whose data needs no server.
const LOCAL_PLUGINS: [&str; 6] =
    ["configmap", "downward-api", "empty-dir", "local-volume", "projected", "secret"];

/// A mount of a volume that something else may serve.
struct Volume<'a> {
    point: &'a PathBuf,
    /// The UID of its pod. The mount that a volume's pods share has none.
    pod: Option<String>,
}

impl ResetFacts {
    fn volume_at<'a>(&self, point: &'a PathBuf) -> Option<Volume<'a>> {
        let below = self.kubelet_roots.iter().find_map(|root| point.strip_prefix(root).ok())?;
        let parts = Vec::from_iter(below.iter().map(|part| part.to_str().unwrap_or_default()));
        let is_local = |plugin: &str| LOCAL_PLUGINS.iter().any(|it| plugin.ends_with(it));
        let pod = match parts[..] {
            ["pods", uid, "volumes", plugin, ..] if !is_local(plugin) => Some(uid),
            ["plugins", _, "volumeDevices", "publish", _, uid] => Some(uid),
            ["plugins", plugin, _, ..] if !is_local(plugin) => None,
            _ => return None,
        };
        Some(Volume { point, pod: pod.map(String::from) })
    }
}

impl Steps<'_> {
    /// Network file systems go first, since their server may be a pod with a block volume.
    pub(super) fn release_volumes(&self, plan: &mut Plan, after: &After) -> After {
        let facts = self.facts;
        let volumes = facts.mount_points.iter().filter_map(|point| facts.volume_at(point));
        let (remote, block): (Vec<_>, _) =
            volumes.partition(|it| facts.remote_mounts.contains(it.point));
        let steps =
            [remote, block].into_iter().filter(|it| !it.is_empty()).map(|it| self.release(&it));
        let tasks = Vec::from_iter(
            steps.map(|step| Task::new(CLEAN, step).because("a pod on this host may serve them")),
        );
        tasks.into_iter().fold(after.clone(), |done, task| plan.then(&done, [task]))
    }

    fn release(&self, volumes: &[Volume]) -> PodStep {
        let is_user = |uid: &str| volumes.iter().any(|it| it.pod.as_deref() == Some(uid));
        let uses = |pod: &&Sandbox| pod.is_kubelets() && pod.uid().is_some_and(|uid| is_user(uid));
        // A subPath is another mount of the same volume, and would keep it alive.
        let is_subpath = |point: &&PathBuf| {
            let of_pod = |dir: &Path| dir.parent()?.file_name()?.to_str().map(is_user);
            point
                .ancestors()
                .any(|dir| dir.ends_with("volume-subpaths") && of_pod(dir) == Some(true))
        };
        let subpaths = self.facts.mount_points.iter().filter(is_subpath);
        PodStep::ReleaseVolumes {
            socket: self.facts.layout.socket(),
            pods: self.facts.listed().filter(uses).cloned().collect(),
            grace_cap: self.reset.grace_period,
            mounts: volumes.iter().map(|it| it.point).chain(subpaths).cloned().collect(),
            flags: self.reset.config.unmount_flags.clone(),
        }
    }
}
