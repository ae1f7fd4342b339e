//! The slow, cached parts of a host: its root file system, and a release's binaries and images.

mod cache;
mod download;
mod images;
mod rootfs;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::command::checked;
use crate::{home, tools};
use download::Source;
pub(crate) use images::{BUSYBOX_IMAGE, ETCD_TAG};

pub const DEFAULT_RELEASE: &str = "1.34.3";

/// A Kubernetes release that is built and ready for hosts.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Release {
    version: String,
    pub(crate) rootfs: PathBuf,
    pub(crate) ssh_identity: PathBuf,
    folder: PathBuf,
}

impl Release {
    /// Builds whatever the cache lacks for a version such as `1.34.3`.
    pub fn build(version: &str) -> Result<Self> {
        home::require_root()?;
        let version = version.strip_prefix('v').unwrap_or(version);
        ensure!(
            version.split('.').count() == 3 && version.split('.').all(|n| n.parse::<u16>().is_ok()),
            "{version:?} is not a Kubernetes version such as {DEFAULT_RELEASE}"
        );
        tools::install(tools::FOR_HOSTS)?;
        let cache = home::folder("cache")?;
        let base = cache::entry(&cache, "rootfs", &rootfs::recipe(), rootfs::build)?;
        let rootfs = base.join("root");

        let source = Source::for_this_machine();
        let name = format!("binaries-{version}");
        let binaries = cache::entry(&cache, &name, &source.recipe(), |out| {
            tools::install(tools::FOR_BUILDING)?;
            source.fetch(version, out)
        })?;

        let code = [include_str!("images.rs"), include_str!("../inside/unpack.rs")].concat();
        let recipe = format!("{base:?} {binaries:?} {HOST_BINARIES:?} {code}");
        let folder = cache::entry(&cache, &format!("release-{version}"), &recipe, |out| {
            tools::install(tools::FOR_BUILDING)?;
            assemble(&rootfs, &binaries, version, out)
        })?;
        Ok(Self { version: version.into(), rootfs, ssh_identity: base.join("id_ed25519"), folder })
    }

    /// Such as `1.34.3`.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// Its kubeadm, on this machine.
    pub fn kubeadm(&self) -> PathBuf {
        self.layer().join("usr/bin/kubeadm")
    }

    /// Lies over the root file system, and adds the kubelet, kubeadm and kubectl.
    pub(crate) fn layer(&self) -> PathBuf {
        self.folder.join("layer")
    }

    pub(crate) fn images(&self) -> Vec<PathBuf> {
        home::entries(&self.folder.join("images"))
    }

    /// A `/var/lib/containerd` with every image unpacked.
    pub(crate) fn containerd_store(&self) -> PathBuf {
        self.folder.join("containerd")
    }
}

const HOST_BINARIES: [&str; 3] = ["kubeadm", "kubectl", "kubelet"];

fn assemble(rootfs: &Path, binaries: &Path, version: &str, out: &Path) -> Result<()> {
    for folder in ["layer/usr/bin", "images", "containerd"] {
        fs::create_dir_all(out.join(folder))?;
    }
    for name in HOST_BINARIES {
        fs::hard_link(binaries.join(name), out.join("layer/usr/bin").join(name))?;
    }
    images::pack_all(rootfs, binaries, version, &out.join("images"))?;
    let mut unpack = Command::new("unshare");
    unpack.args(["--mount", "--net", "--pid", "--kill-child"]).arg(home::lab_program()?);
    checked(unpack.args(["inside", "unpack"]).arg(rootfs).arg(out)).map(drop)
}
