//! A directory of binaries that replace the lab's own: what no package has, or a build from source.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::home;
use crate::platform::COMPONENTS_VARIABLE;

/// What a release is made of.
pub(crate) const KUBERNETES: [&str; 7] = [
    "kubeadm",
    "kubectl",
    "kubelet",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kube-proxy",
];
pub(crate) const COREDNS: &str = "coredns";

/// What the root file system has, by directory.
const SYSTEM: [(&str, &[&str]); 3] = [
    ("usr/bin", &["etcd", "etcdctl", "etcdutl", "crio", "pinns", "conmon"]),
    ("usr/bin", &["containerd", "containerd-shim-runc-v2", "ctr"]),
    ("usr/sbin", &["runc"]),
];
/// One of these is of no use with the packaged versions of the others.
const TOGETHER: [&[&str]; 3] = [
    &["etcd", "etcdctl", "etcdutl"],
    &["crio", "pinns"],
    &["containerd", "containerd-shim-runc-v2", "ctr"],
];
/// Every file in this subdirectory is a CNI plugin.
const CNI: &str = "cni";

/// The binaries by their names, such as `etcd` and `cni/bridge`.
#[derive(Debug, Default)]
pub(crate) struct Components(BTreeMap<String, PathBuf>);

impl Components {
    /// Refuses a file that the lab would not use, since a run would then pass without it.
    pub fn read(directory: &Path) -> Result<Self> {
        Self::list(directory)
            .with_context(|| format!("{COMPONENTS_VARIABLE} is {}", directory.display()))
    }

    fn list(directory: &Path) -> Result<Self> {
        let directory = directory.canonicalize()?;
        let mut binaries = BTreeMap::new();
        for path in home::entries(&directory) {
            let name = home::file_name(&path);
            if name == CNI && path.is_dir() {
                let named =
                    |plugin: PathBuf| (format!("{CNI}/{}", home::file_name(&plugin)), plugin);
                binaries.extend(home::entries(&path).into_iter().map(named));
            } else if Self::known().any(|known| known == name) && path.is_file() {
                binaries.insert(name, path);
            } else {
                let known = Vec::from_iter(Self::known()).join(", ");
                bail!("the lab has no use for {name}; it takes {known} and {CNI}/*");
            }
        }
        ensure!(!binaries.is_empty(), "it has no binary");
        if let Some(kubeadm) = binaries.get("kubeadm") {
            let is_executable = fs::metadata(kubeadm)?.mode() & 0o100 != 0;
            ensure!(
                is_executable,
                "kubeadm must tell its version; run: chmod +x {}",
                kubeadm.display()
            );
        }
        for group in TOGETHER {
            let (given, missing): (Vec<&str>, Vec<&str>) =
                group.iter().partition(|name| binaries.contains_key(**name));
            ensure!(
                given.is_empty() || missing.is_empty(),
                "it has {}, which also needs {}",
                given.join(" and "),
                missing.join(" and ")
            );
        }
        Ok(Self(binaries))
    }

    fn known() -> impl Iterator<Item = &'static str> {
        let system = SYSTEM.into_iter().flat_map(|(_, names)| names.iter().copied());
        system.chain(KUBERNETES).chain([COREDNS])
    }

    pub fn get(&self, name: &str) -> Option<&Path> {
        self.0.get(name).map(PathBuf::as_path)
    }

    /// Those for the root file system, by their paths in it.
    pub fn of_system(&self) -> Replacements {
        let place = |name: &str| match name.strip_prefix(&format!("{CNI}/")) {
            Some(plugin) => Some(format!("usr/lib/cni/{plugin}")),
            None => (SYSTEM.iter().find(|(_, names)| names.contains(&name)))
                .map(|(directory, _)| format!("{directory}/{name}")),
        };
        Replacements(
            self.0.iter().filter_map(|(name, it)| Some((place(name)?, it.clone()))).collect(),
        )
    }

    /// Those for a release, by their names.
    pub fn of_release(&self) -> Replacements {
        let given = |name: &str| Some((name.to_owned(), self.get(name)?.to_owned()));
        Replacements(KUBERNETES.into_iter().chain([COREDNS]).filter_map(given).collect())
    }
}

/// Relative paths, and the user's files that go there.
#[derive(Debug, Default)]
pub(crate) struct Replacements(Vec<(String, PathBuf)>);

impl Replacements {
    /// Changes when a binary is built again.
    pub fn recipe(&self) -> Result<String> {
        let describe = |(place, source): &(String, PathBuf)| {
            let file = fs::metadata(source)?;
            Ok(format!(
                "{place} {source:?} {} {}.{}\n",
                file.len(),
                file.ctime(),
                file.ctime_nsec()
            ))
        };
        self.0.iter().map(describe).collect()
    }

    pub fn has(&self, place: &str) -> bool {
        self.0.iter().any(|(own, _)| own == place)
    }

    pub fn copy_into(&self, root: &Path) -> Result<()> {
        for (place, source) in &self.0 {
            let target = root.join(place);
            // What is there may be a hard link into another entry of the cache.
            home::remove_tree(&target)?;
            fs::copy(source, &target)
                .with_context(|| format!("cannot copy {}", source.display()))?;
            // A download has no execute bit.
            fs::set_permissions(&target, Permissions::from_mode(0o755))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn directory(names: &str) -> tempfile::TempDir {
        let directory = tempfile::tempdir().unwrap();
        for name in names.split_whitespace() {
            home::write(&directory.path().join(name), name).unwrap();
        }
        directory
    }

    #[test]
    fn each_binary_replaces_its_namesake_and_spares_the_cache() {
        let given = directory("runc kubelet cni/bridge");
        let (cached, root) = (directory("runc"), directory("usr/sbin/other usr/lib/cni/other"));
        fs::hard_link(cached.path().join("runc"), root.path().join("usr/sbin/runc")).unwrap();
        home::write(&given.path().join("runc"), "newer").unwrap();

        let components = Components::read(given.path()).unwrap();
        components.of_system().copy_into(root.path()).unwrap();
        let read = |path: &str| home::read(&root.path().join(path)).unwrap();
        assert_eq!([read("usr/sbin/runc"), read("usr/lib/cni/bridge")], ["newer", "cni/bridge"]);
        assert_eq!(home::read(&cached.path().join("runc")).unwrap(), "runc");
        assert!(components.of_release().has("kubelet") && !components.of_release().has("runc"));

        let before = components.of_system().recipe().unwrap();
        home::write(&given.path().join("runc"), "the newest").unwrap();
        assert_ne!(components.of_system().recipe().unwrap(), before);
    }

    #[test]
    fn a_directory_that_would_not_be_used_whole_is_refused() {
        for (names, cause) in [
            ("", "it has no binary"),
            ("etcd-v3.6.5/etcd", "the lab has no use for etcd-v3.6.5"),
            ("etcd etcdctl", "it has etcd and etcdctl, which also needs etcdutl"),
            ("kubeadm", "kubeadm must tell its version; run: chmod +x /"),
            ("crio", "it has crio, which also needs pinns"),
        ] {
            let error = Components::read(directory(names).path()).unwrap_err();
            assert!(format!("{error:#}").contains(cause), "{error:#}");
        }
        let error = Components::read(Path::new("/no/such")).unwrap_err();
        assert!(format!("{error:#}").contains("is /no/such: No such file"), "{error:#}");
    }
}
