//! Control groups, of either version.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use kubetide_core::facts::cgroups::MOUNT;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};

use crate::files::{FileError, failed};
use crate::mounts;

/// Where the hierarchies are mounted: one on v2, and several on v1 and in the hybrid layout.
pub struct Hierarchies(Vec<PathBuf>);

impl Hierarchies {
    pub fn mounted() -> Result<Self, FileError> {
        let top = Path::new(MOUNT);
        let mut mounts = mounts::table()?;
        mounts.retain(|mount| {
            ["cgroup", "cgroup2"].contains(&mount.file_system.as_str())
                && (mount.point == top || mount.point.parent() == Some(top))
        });
        Ok(Self(mounts.into_iter().map(|mount| mount.point).collect()))
    }

    /// Each cgroup at or below `paths`, with the processes that any hierarchy has directly in it.
    pub fn read(&self, paths: &[PathBuf]) -> Result<BTreeMap<PathBuf, BTreeSet<u32>>, FileError> {
        let mut found = BTreeMap::<_, BTreeSet<_>>::new();
        for hierarchy in &self.0 {
            for path in walk(hierarchy, paths)? {
                let ids = processes(&hierarchy.join(&path))?;
                found.entry(path).or_default().extend(ids);
            }
        }
        Ok(found)
    }

    /// Sends SIGKILL to every process at and below `paths`.
    pub fn kill(&self, paths: &[PathBuf]) -> Result<(), FileError> {
        let ids = self.read(paths)?.into_values().flatten();
        // A process of another PID namespace is listed as 0, which is no `Pid`.
        for process in ids.filter_map(|id| Pid::from_raw(id.try_into().ok()?)) {
            // It may have ended meanwhile.
            let _ = kill_process(process, Signal::KILL);
        }
        Ok(())
    }

    /// Deletes the cgroups at and below `paths`. The kernel refuses one that holds a process.
    pub fn delete(&self, paths: &[PathBuf]) -> Result<(), FileError> {
        for hierarchy in &self.0 {
            for dir in walk(hierarchy, paths)?.iter().rev().map(|path| hierarchy.join(path)) {
                unless_gone(fs::remove_dir(&dir)).map_err(failed("delete the cgroup", &dir))?;
            }
        }
        Ok(())
    }
}

/// Parents come before their children.
fn walk(hierarchy: &Path, paths: &[PathBuf]) -> Result<Vec<PathBuf>, FileError> {
    let (mut pending, mut found) = (paths.to_vec(), Vec::new());
    while let Some(path) = pending.pop() {
        let dir = hierarchy.join(&path);
        let entries = fs::read_dir(&dir).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let Some(entries) = unless_gone(entries).map_err(failed("list", &dir))? else { continue };
        let children = entries.iter().filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
        pending.extend(children.map(|child| path.join(child.file_name())));
        found.push(path);
    }
    Ok(found)
}

fn processes(dir: &Path) -> Result<BTreeSet<u32>, FileError> {
    let listed = match fs::read_to_string(dir.join("cgroup.procs")) {
        // A threaded cgroup lists only threads.
        Err(error) if Errno::from_io_error(&error) == Some(Errno::OPNOTSUPP) => {
            fs::read_to_string(dir.join("cgroup.threads"))
        }
        listed => listed,
    };
    let text = unless_gone(listed).map_err(failed("list the processes of", dir))?;
    Ok(text.unwrap_or_default().lines().filter_map(|id| id.parse().ok()).collect())
}

/// Cgroups come and go while pods run. The files of one that was just deleted return `ENODEV`.
fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::NODEV)) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plain directories stand in for cgroups: a file keeps one from going, as a process would.
    #[test]
    fn every_hierarchy_is_read_and_only_the_named_trees_go() {
        let temporary = tempfile::tempdir().unwrap();
        let at = |path: &str| temporary.path().join(path);
        for dir in ["cpu/kubepods/pod1/a", "cpu/docker/kubepods", "pids/kubepods/pod1"] {
            fs::create_dir_all(at(dir)).unwrap();
        }
        fs::write(at("pids/kubepods/pod1/cgroup.procs"), "7\n8\n").unwrap();
        let hierarchies = Hierarchies(vec![at("cpu"), at("pids"), at("memory")]);
        let tops = ["kubepods", "kubepods.slice"].map(PathBuf::from);
        let found = hierarchies.read(&tops).unwrap();
        assert_eq!((found.len(), &found[Path::new("kubepods/pod1")]), (3, &[7, 8].into()));
        assert!(hierarchies.delete(&tops).unwrap_err().to_string().contains("pids/kubepods/pod1"));

        fs::remove_file(at("pids/kubepods/pod1/cgroup.procs")).unwrap();
        hierarchies.delete(&tops).unwrap();
        assert!(hierarchies.read(&tops).unwrap().is_empty() && at("cpu/docker/kubepods").exists());
    }
}
