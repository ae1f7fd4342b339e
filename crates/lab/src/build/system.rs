//! A platform's root file system: Debian's, with the platform's runtime and etcd over it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{cache, debian, rootfs};
use crate::command::checked;
use crate::components::Replacements;
use crate::{Platform, Runtime, home};

/// Only these come from it. Its systemd does not run on cgroup v1, which this machine may have.
const TESTING_SUITE: &str = "forky";
const FROM_TESTING: [&str; 5] =
    ["containerd", "runc", "containernetworking-plugins", "etcd-server", "etcd-client"];
/// skopeo puts images into CRI-O's store.
const FOR_CRI_O: [&str; 2] = ["conmon", "skopeo"];
const VERSIONS: &str = "versions.json";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct System {
    pub root: PathBuf,
    pub versions: Versions,
}

/// What the programs say that they are. A suite moves on, and a user's directory may have anything.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Versions {
    pub runtime: Runtime,
    /// Such as `containerd 2.1.9`.
    pub runtime_name: String,
    /// Such as `3.5.30`.
    pub etcd: String,
}

impl System {
    pub fn build(
        cache: &Path,
        base: &Path,
        platform: Platform,
        own: &Replacements,
    ) -> Result<Self> {
        let recipe = format!("{base:?} {} {}", own.recipe()?, include_str!("system.rs"));
        let entry = cache::entry(cache, &platform.name(), &recipe, |out| {
            let root = out.join("root");
            assemble(base, platform, own, &root)?;
            home::write(&out.join(VERSIONS), serde_json::to_vec(&Versions::of(&root)?)?)
        })?;
        let versions = serde_json::from_str(&home::read(&entry.join(VERSIONS))?)?;
        Ok(Self { root: entry.join("root"), versions })
    }

    /// The tag must be etcd's real version, because its flags are chosen by the tag.
    pub fn etcd_tag(&self) -> String {
        format!("{}-0", self.versions.etcd)
    }
}

fn assemble(base: &Path, platform: Platform, own: &Replacements, root: &Path) -> Result<()> {
    home::link_tree(base, root)?;
    if platform == Platform::Containerd2 {
        debian::unpack(base, TESTING_SUITE, &FROM_TESTING, root)?;
    }
    if own.has("usr/bin/crio") {
        debian::unpack(base, rootfs::SUITE, &FOR_CRI_O, root)?;
    }
    own.copy_into(root)?;
    for plugin in home::entries(&root.join("usr/lib/cni")) {
        fs::hard_link(&plugin, root.join("opt/cni/bin").join(home::file_name(&plugin)))?;
    }
    Ok(())
}

impl Versions {
    fn of(root: &Path) -> Result<Self> {
        // Each has its version as the third word.
        let version = |program: &str| -> Result<String> {
            let mut ask = Command::new("chroot");
            let said = checked(ask.arg(root).arg(format!("/usr/bin/{program}")).arg("--version"))?;
            let word = said.split_whitespace().nth(2);
            let word = word.with_context(|| format!("{program} names no version: {said}"))?;
            Ok(word.trim_start_matches('v').split(['+', '~']).take(1).collect())
        };
        let (runtime, runtime_name) = if root.join("usr/bin/crio").exists() {
            (Runtime::CriO, format!("CRI-O {}", version("crio")?))
        } else {
            let version = version("containerd")?;
            let is_1 = version.starts_with("1.");
            let runtime = if is_1 { Runtime::Containerd1 } else { Runtime::Containerd2 };
            (runtime, format!("containerd {version}"))
        };
        Ok(Self { runtime, runtime_name, etcd: version("etcd")? })
    }
}
