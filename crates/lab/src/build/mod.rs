//! The slow, cached parts of a host: its root file system, and a release's binaries and images.

mod cache;
mod debian;
pub(crate) mod download;
mod emulator;
pub mod extras;
mod images;
mod rootfs;
mod system;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fmt, thread};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::command::checked;
use crate::components::{COREDNS, Components, KUBERNETES, Replacements};
use crate::{Platform, Runtime, home, tools};
use download::Source;
pub(crate) use emulator::Emulator;
pub(crate) use images::BUSYBOX_IMAGE;
use system::System;

/// What hosts get, unless the user's components have another kubeadm.
pub const DEFAULT_RELEASE: &str = "1.34.3";
/// What upgrades start from.
pub const EARLIER_RELEASE: &str = "1.33.4";

/// A Kubernetes release that is built for the chosen platform, and ready for hosts.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Release {
    version: String,
    pub(crate) system: System,
    pub(crate) ssh_identity: PathBuf,
    directory: PathBuf,
}

impl Release {
    /// The one that hosts get when no version is asked for.
    pub fn standard() -> Result<Self> {
        Self::build(&standard_version(&Platform::chosen()?.1)?)
    }

    /// Builds whatever the cache lacks for a version such as `1.34.3`.
    pub fn build(version: &str) -> Result<Self> {
        home::require_root()?;
        let version = version.strip_prefix('v').unwrap_or(version);
        ensure!(
            version.split('.').count() == 3 && version.split('.').all(|n| n.parse::<u16>().is_ok()),
            "{version:?} is not a Kubernetes version such as {DEFAULT_RELEASE}"
        );
        let (platform, components) = Platform::chosen()?;
        let is_standard = version == standard_version(&components)?;
        let own = if is_standard { components.of_release() } else { Replacements::default() };
        tools::install(tools::FOR_HOSTS)?;
        let cache = home::directory("cache")?;

        // debootstrap keeps only one core busy.
        let (base, binaries) = thread::scope(|threads| {
            let binaries = threads.spawn(|| binaries(&cache, version, &own));
            (rootfs::entry(&cache), binaries.join())
        });
        let (base, binaries) = (base?, binaries.ok().context("a download panicked")??);
        let system = System::build(&cache, &base.join("root"), platform, &components.of_system())?;

        let code = [include_str!("images.rs"), include_str!("../inside/unpack.rs")].concat();
        let recipe = format!("{:?} {binaries:?} {HOST_BINARIES:?} {code}", system.root);
        let directory = cache::entry(&cache, &format!("release-{version}"), &recipe, |out| {
            tools::install(tools::FOR_BUILDING)?;
            assemble(&system, &binaries, version, out)
        })?;
        Ok(Self {
            version: version.into(),
            system,
            ssh_identity: base.join("id_ed25519"),
            directory,
        })
    }

    /// Such as `1.34.3`.
    pub fn version(&self) -> &str {
        &self.version
    }

    pub fn runtime(&self) -> Runtime {
        self.system.versions.runtime
    }

    /// Its entry in the cache.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Its kubeadm, on this machine.
    pub fn kubeadm(&self) -> PathBuf {
        self.layer().join("usr/bin/kubeadm")
    }

    /// Lies over the root file system, and adds the kubelet, kubeadm and kubectl.
    pub(crate) fn layer(&self) -> PathBuf {
        self.directory.join("layer")
    }

    pub(crate) fn images(&self) -> Vec<PathBuf> {
        home::entries(&self.directory.join("images"))
    }

    /// A `/var/lib/containerd` with every image unpacked.
    pub(crate) fn containerd_store(&self) -> PathBuf {
        self.directory.join("containerd")
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let versions = &self.system.versions;
        write!(f, "Kubernetes {}, {}, etcd {}", self.version, versions.runtime_name, versions.etcd)
    }
}

fn standard_version(components: &Components) -> Result<String> {
    let Some(kubeadm) = components.get("kubeadm") else { return Ok(DEFAULT_RELEASE.into()) };
    let said = checked(Command::new(kubeadm).args(["version", "--output=short"]))?;
    Ok(said.trim().trim_start_matches('v').into())
}

fn binaries(cache: &Path, version: &str, own: &Replacements) -> Result<PathBuf> {
    let source = Source::for_this_machine();
    let recipe = source.recipe() + &own.recipe()?;
    cache::entry(cache, &format!("binaries-{version}"), &recipe, |out| {
        tools::install(tools::FOR_BUILDING)?;
        // Whoever brings all of Kubernetes may have a version that cannot be downloaded.
        if !KUBERNETES.iter().all(|name| own.has(name)) {
            source.fetch(version, out)?;
        } else if !own.has(COREDNS) {
            let packaged = binaries(cache, DEFAULT_RELEASE, &Replacements::default())?;
            fs::hard_link(packaged.join(COREDNS), out.join(COREDNS))?;
        }
        own.copy_into(out)
    })
}

const HOST_BINARIES: [&str; 3] = ["kubeadm", "kubectl", "kubelet"];

fn assemble(system: &System, binaries: &Path, version: &str, out: &Path) -> Result<()> {
    for directory in ["layer/usr/bin", "images", "containerd"] {
        fs::create_dir_all(out.join(directory))?;
    }
    for name in HOST_BINARIES {
        fs::hard_link(binaries.join(name), out.join("layer/usr/bin").join(name))?;
    }
    images::pack_all(system, binaries, version, &out.join("images"))?;
    let mut unpack = Command::new("unshare");
    unpack.args(["--mount", "--net", "--pid", "--kill-child"]).arg(home::lab_program()?);
    checked(unpack.args(["inside", "unpack"]).arg(&system.root).arg(out)).map(drop)
}
