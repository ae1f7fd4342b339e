//! What `prepare` and `reset --uninstall` plan from.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::Fact;
use crate::facts::{KubeletSettings, Runtime, Unit};
use crate::kube::programs::{Architecture, CNI_PLUGIN_DIR, Program};
use crate::kube::{Checksum, CriSocket, ImageRef, KubernetesVersion};
use crate::state::prepared::Prepared;
use crate::step::PrepareStep;

#[derive(Clone, Debug, Default)]
pub struct PrepareFacts {
    pub record: Prepared,
    /// The record is on disk.
    pub has_record: bool,
    /// It is in a cluster, or on its way into one.
    pub is_member: bool,
    pub architecture: Option<Architecture>,
    /// Where binaries go: some systems keep all of `/usr` read-only.
    pub bin_dir: PathBuf,
    /// Each program's binary that the host would run.
    pub found: BTreeMap<Program, PathBuf>,
    /// Of the runtimes' and the kubelet's, those that exist.
    pub units: BTreeMap<&'static str, Unit>,
    /// Of the paths of interest and the recorded ones, those that exist.
    pub files: BTreeMap<PathBuf, FileState>,

    /// Unset if the host has no runtime's socket.
    pub socket: Option<CriSocket>,
    pub runtime: Fact<Runtime>,
    /// containerd answers, without its CRI plugin.
    pub is_cri_disabled: bool,
    /// containerd started before its binary or its configuration last changed.
    pub is_runtime_outdated: bool,
    /// containerd's namespaces, other than the kubelet's, in which something runs.
    pub foreign_namespaces: Vec<String>,
    /// Of the bundle's images, those that the runtime has, by ID and whether they are pinned.
    pub images: BTreeMap<ImageRef, (Option<Checksum>, bool)>,

    pub kubelet_version: Fact<KubernetesVersion>,
    pub kubelet: KubeletSettings,

    /// Of this process.
    pub proxy_env: Vec<(String, String)>,
    pub missing_modules: Vec<&'static str>,
    /// By their paths below `/proc/sys`.
    pub sysctls: BTreeMap<String, String>,
    /// Those with an IPv6 default route.
    pub ipv6_uplinks: BTreeSet<String>,
    pub is_swap_on: bool,
    pub has_swap_in_fstab: bool,

    /// What this run has carried out.
    pub done: Vec<PrepareStep>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileState {
    pub is_ours: bool,
    /// Unset for a binary, unless it is about to be deleted.
    pub sha256: Option<Checksum>,
}

impl PrepareFacts {
    pub fn dir_of(&self, program: Program) -> PathBuf {
        if program == Program::CniPlugins { CNI_PLUGIN_DIR.into() } else { self.bin_dir.clone() }
    }

    /// kubetide installed it, and nobody has put another in its place or ahead of it.
    pub fn owns(&self, program: Program) -> bool {
        let is_ours = |path| self.files.get(path).is_some_and(|file| file.is_ours);
        self.record.programs.contains_key(&program) && self.found.get(&program).is_none_or(is_ours)
    }
}
