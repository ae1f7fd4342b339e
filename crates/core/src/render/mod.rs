//! From a configuration to the files, certificates and cluster objects that kubeadm would make.

pub mod agent;
pub mod balancer;
pub mod certs;
pub mod host;
pub mod images;
pub mod kubeconfig;
pub mod kubelet;
pub mod manifests;
pub mod objects;
mod pod;
pub mod rootless;
#[cfg(test)]
mod tests;
pub mod timer;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use crate::config::{Arg, ClusterConfig, EnvVar, NodeRegistration, Timeouts};
use crate::kube::paths;

/// Directories that the symlinks in `/etc/ssl/certs` may lead to, depending on the distribution.
pub const CA_DIR_CANDIDATES: [&str; 5] = [
    "/etc/ca-certificates",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
    "/usr/local/share/ca-certificates",
    "/usr/share/ca-certificates",
];

/// What the rendering depends on about the host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostProfile {
    pub hostname: String,
    /// The variables of this process whose names end in `_proxy`, in any case.
    pub proxy_env: Vec<(String, String)>,
    /// Those of [`CA_DIR_CANDIDATES`] that exist.
    pub ca_dirs: Vec<PathBuf>,
    pub systemd_resolved: bool,
    /// `/usr` is read-only, so a pod that mounts their usual directory would never start.
    pub cannot_have_flex_volumes: bool,
}

impl HostProfile {
    fn proxy_variables(&self) -> Vec<EnvVar> {
        let mut set: Vec<_> =
            self.proxy_env.iter().filter(|(_, value)| !value.is_empty()).collect();
        set.sort();
        let variable = |(name, value)| EnvVar { name, value, value_from: None };
        set.into_iter().cloned().map(variable).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RenderedFile {
    pub path: PathBuf,
    pub mode: u32,
    pub contents: String,
}

/// The mode for a directory that has to be made to hold a rendered file.
pub fn dir_mode(directory: &Path) -> u32 {
    let is_private = [paths::KUBELET_DIR, paths::MANIFESTS_DIR].map(Path::new).contains(&directory);
    if is_private { 0o700 } else { 0o755 }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ControlPlaneNode<'a> {
    pub cluster: &'a ClusterConfig,
    pub node: &'a NodeRegistration,
    pub api: SocketAddr,
    pub timeouts: &'a Timeouts,
    pub host: &'a HostProfile,
}

/// Each as `--name=value`. An extra argument replaces every default of its name.
fn command_line(cluster: &ClusterConfig, mut args: Vec<Arg>, extra: &[Arg]) -> Vec<String> {
    args.retain(|default| Arg::last(extra, &default.name).is_none());
    args.sort();
    args.extend_from_slice(extra);
    if !cluster.release().extra_args_keep_order {
        args.sort();
    }
    args.iter().map(|arg| format!("--{}={}", arg.name, arg.value)).collect()
}
