//! How a node's files change for what the cluster file has for it alone, and what reads those.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::facts::StaticPod;
use crate::fleet::HostSettings;
use crate::kube::{Component, paths};
use crate::node::NodeFacts;
use crate::render::kubelet;
use crate::state::{Placed, SavedFile, set_aside_file};
use crate::step::{FileStep, Step};
use crate::{Problem, problem};

/// A file that is to be deleted is unset.
#[derive(Default)]
pub(super) struct Edits(pub BTreeMap<PathBuf, Option<SavedFile>>);

/// The static pods as they will be.
pub(super) type Pods = BTreeMap<Component, StaticPod>;

impl Edits {
    pub fn of(
        wanted: &HostSettings,
        placed: &Placed,
        node: &NodeFacts,
        pods: &Pods,
    ) -> Result<Self, Problem> {
        let differing =
            wanted.files.iter().filter(|(path, file)| node.files.get(*path) != Some(file));
        let mut edits =
            BTreeMap::from_iter(differing.map(|(path, file)| (path.clone(), Some(file.clone()))));
        for (path, stamp) in
            placed.files.iter().filter(|(path, _)| !wanted.files.contains_key(*path))
        {
            let is_ours = node.files.get(path).is_some_and(|file| file.stamp() == *stamp);
            let is_needed = pods.values().any(|pod| names(pod, path)) || is_kubelets(node, path);
            let original = node.files.get(&set_aside_file(path));
            edits.extend(
                (is_ours && !is_needed && original != node.files.get(path))
                    .then(|| (path.clone(), original.cloned())),
            );
        }
        if wanted.kubelet_args != placed.kubelet_args {
            let mut args = wanted.inherited_args.clone();
            args.retain(|arg| {
                placed.kubelet_args.iter().any(|it| it.name == arg.name)
                    && wanted.kubelet_args.iter().all(|it| it.name != arg.name)
            });
            args.extend(wanted.kubelet_args.clone());
            let file = node.files.get(Path::new(paths::KUBELET_FLAGS));
            let edited = file.and_then(|it| {
                Some(it.with_text(kubelet::with_args(
                    it.contents.expose(),
                    &placed.kubelet_args,
                    &args,
                )?))
            });
            let edited = edited.ok_or_else(|| {
                problem!(
                    InvalidFile,
                    "{} does not set KUBELET_KUBEADM_ARGS in quotes",
                    paths::KUBELET_FLAGS
                )
            })?;
            edits.extend(
                (Some(&edited) != file).then(|| (paths::KUBELET_FLAGS.into(), Some(edited))),
            );
        }
        Ok(Self(edits))
    }

    /// A file that no flag names may be named in another, so then every pod that sees it counts.
    pub fn readers(&self, pods: &Pods) -> Vec<Component> {
        let reads = |pod: &StaticPod, path: &Path| match pods.values().any(|it| names(it, path)) {
            true => names(pod, path),
            false => {
                pod.container_spec().mounts.iter().any(|mount| path.starts_with(&mount.host_path))
            }
        };
        pods.iter()
            .filter(|(_, pod)| self.0.keys().any(|path| reads(pod, path)))
            .map(|(component, _)| *component)
            .collect()
    }

    pub fn restart_kubelet(&self, node: &NodeFacts) -> bool {
        self.0.keys().any(|path| path == paths::KUBELET_FLAGS || is_kubelets(node, path))
    }

    /// The copies of the files that are back in their places.
    pub fn used_copies(&self, node: &NodeFacts, now: &Placed) -> Vec<Step> {
        let copies = self
            .0
            .keys()
            .filter(|path| !now.files.contains_key(*path))
            .map(|path| set_aside_file(path));
        copies
            .filter(|it| node.files.contains_key(it))
            .map(|path| FileStep::Discard { path }.into())
            .collect()
    }

    pub fn steps(&self) -> impl Iterator<Item = Step> {
        let step = |(path, file): (&PathBuf, &Option<SavedFile>)| {
            file.as_ref().map_or_else(
                || FileStep::Discard { path: path.clone() },
                |it| FileStep::write(path, it),
            )
        };
        self.0.iter().map(step).map(Step::from)
    }
}

/// A file that was there before the cluster file had it is copied, to be put back when it no longer
/// does.
pub(super) fn originals(was: &Placed, now: &Placed, node: &NodeFacts) -> Vec<Step> {
    let copy = |path: &PathBuf| {
        let copy = Some(set_aside_file(path)).filter(|it| !node.files.contains_key(it))?;
        Some(FileStep::write(copy, node.files.get(path)?).into())
    };
    now.files.keys().filter(|path| !was.files.contains_key(*path)).filter_map(copy).collect()
}

fn names(pod: &StaticPod, path: &Path) -> bool {
    let container = pod.container_spec();
    let mut values = container.flags.iter().flat_map(|flag| flag.value.split([',', ':']));
    values.any(|value| {
        value.starts_with('/') && container.on_host(value.as_ref()).as_deref() == Some(path)
    })
}

fn is_kubelets(node: &NodeFacts, path: &Path) -> bool {
    let mut texts =
        [node.text(paths::KUBELET_FLAGS), node.text(&node.kubelet_config)].into_iter().flatten();
    texts.any(|text| text.contains(&*path.to_string_lossy()))
}
