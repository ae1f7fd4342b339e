//! The cgroups that a kubelet makes for its pods, and which of them may be deleted.
//!
//! A path is relative to the top of a hierarchy, and stands for that directory in all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

pub const MOUNT: &str = "/sys/fs/cgroup";
pub const KUBEPODS: &str = "kubepods";
const SLICE: &str = ".slice";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cgroups {
    /// Each cgroup at or below one of [`tops`], with the processes that are directly in it.
    pub processes: BTreeMap<PathBuf, BTreeSet<u32>>,
    /// The active slices with `kubepods` in their name. One may have no directory.
    pub slices: BTreeSet<String>,
}

/// Where either driver puts the pods, under the kubelet's `cgroupRoot` and under the default one.
/// A nested cluster's lie below its container's cgroup or its own `cgroupRoot`, and so elsewhere.
pub fn tops(cgroup_root: Option<&Path>) -> BTreeSet<PathBuf> {
    let mut tops = BTreeSet::new();
    for root in cgroup_root.into_iter().chain([Path::new("/")]) {
        let names = root.components().filter(|part| matches!(part, Component::Normal(_)));
        let plain = PathBuf::from_iter(names).join(KUBEPODS);
        let escaped = Vec::from_iter(plain.iter().map(|it| it.to_string_lossy().replace('-', "_")));
        tops.extend([path_of_slice(&(escaped.join("-") + SLICE)), plain]);
    }
    tops
}

/// `a-b.slice` is at `a.slice/a-b.slice`.
fn path_of_slice(name: &str) -> PathBuf {
    let parents = name.match_indices('-').map(|(end, _)| format!("{}{SLICE}", &name[..end]));
    parents.chain([name.to_owned()]).collect()
}

/// What becomes of the cgroups.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    /// Each is deleted with its descendants.
    pub empty: Vec<PathBuf>,
    /// Each stays, and so do the cgroups above it.
    pub in_use: Vec<(PathBuf, BTreeSet<u32>)>,
}

impl Cgroups {
    /// Those of `tops` that exist, if only in systemd.
    pub fn present(&self, tops: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
        Vec::from_iter(self.paths().intersection(tops).cloned())
    }

    pub fn judge(&self, tops: &BTreeSet<PathBuf>) -> Verdict {
        let (paths, mut verdict) = (self.paths(), Verdict::default());
        let mut pending = self.present(tops);
        while let Some(path) = pending.pop() {
            let below = self.processes.iter().filter(|(other, _)| other.starts_with(&path));
            let processes = BTreeSet::from_iter(below.flat_map(|(_, ids)| ids.iter().copied()));
            let is_shared = tops.contains(&path) || is_qos_class(&path);
            if processes.is_empty() {
                verdict.empty.extend((is_shared || is_pod(&path)).then_some(path));
            } else if is_shared {
                // One pod's or another client's cgroup is kept whole, but these hold many pods.
                pending.extend(paths.iter().filter(|it| it.parent() == Some(&path)).cloned());
                let own = self.processes.get(&path).filter(|own| !own.is_empty()).cloned();
                verdict.in_use.extend(own.map(|own| (path, own)));
            } else {
                verdict.in_use.push((path, processes));
            }
        }
        verdict.empty.sort();
        verdict.in_use.sort();
        verdict
    }

    /// Forgets the processes of the pods with these UIDs, and returns the cgroups that had any.
    pub fn take_processes_of(&mut self, uids: &BTreeSet<&String>) -> Vec<PathBuf> {
        let is_theirs = |path: &Path| {
            let uid = own_name(path).strip_prefix("pod");
            uid.is_some_and(|uid| uids.contains(&uid.replace('_', "-")))
        };
        let mut taken = Vec::new();
        for (path, ids) in &mut self.processes {
            if !ids.is_empty() && path.ancestors().any(is_theirs) {
                ids.clear();
                taken.push(path.clone());
            }
        }
        taken
    }

    /// The active slices at or below any of `paths`.
    pub fn slices_in(&self, paths: &[PathBuf]) -> Vec<String> {
        let is_in = |name: &&String| paths.iter().any(|it| path_of_slice(name).starts_with(it));
        self.slices.iter().filter(is_in).cloned().collect()
    }

    fn paths(&self) -> BTreeSet<PathBuf> {
        let of_slices = self.slices.iter().map(|name| path_of_slice(name));
        self.processes.keys().cloned().chain(of_slices).collect()
    }
}

/// A cgroup's name as the cgroupfs driver would have it.
fn own_name(path: &Path) -> &str {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    name.strip_suffix(SLICE).and_then(|slice| slice.rsplit('-').next()).unwrap_or(name)
}

fn is_qos_class(path: &Path) -> bool {
    ["besteffort", "burstable"].contains(&own_name(path))
}

fn is_pod(path: &Path) -> bool {
    let uid = own_name(path).strip_prefix("pod");
    uid.is_some_and(|uid| uid.chars().all(|it| it.is_ascii_hexdigit() || "-_".contains(it)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::words::list;

    fn shown(paths: impl IntoIterator<Item = PathBuf>) -> String {
        list(paths.into_iter().map(|path| path.display().to_string()))
    }

    #[test]
    fn the_tops_are_named_as_the_kubelet_names_them() {
        let under = |root| shown(tops(Some(Path::new(root))));
        assert_eq!(shown(tops(None)), "kubepods, kubepods.slice");
        assert_eq!(under("/../"), "kubepods, kubepods.slice");
        assert_eq!(
            under("/a/b-c"),
            "a/b-c/kubepods, a.slice/a-b_c.slice/a-b_c-kubepods.slice, kubepods, kubepods.slice"
        );
    }

    #[test]
    fn only_what_holds_no_process_goes() {
        let mut cgroups = Cgroups::default();
        for path in [
            "kubepods",
            "kubepods/besteffort",
            "kubepods/besteffort/pod0a-1b",
            "kubepods/burstable",
            "kubepods/burstable/pod2c",
            "kubepods/burstable/pod3d",
            "kubepods/burstable/pod3d/idle",
            "kubepods/burstable/pod3d/busy",
            "kubepods/podman",
        ] {
            cgroups
                .processes
                .insert(path.into(), path.ends_with("busy").then_some(7).into_iter().collect());
        }
        let own = ["kubepods-burstable.slice", "kubepods.slice"];
        cgroups.slices.extend(own.into_iter().chain(["kind-kubepods.slice"]).map(String::from));
        let verdict = cgroups.judge(&tops(None));
        assert_eq!(verdict.in_use, [("kubepods/burstable/pod3d".into(), [7].into())]);
        assert_eq!(cgroups.slices_in(&verdict.empty), own);
        assert_eq!(
            shown(verdict.empty),
            "kubepods/besteffort, kubepods/burstable/pod2c, kubepods.slice"
        );
    }
}
