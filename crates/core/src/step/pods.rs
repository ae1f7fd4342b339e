//! Steps that go through the container runtime.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use super::{PODS, Summary, changes, destroys};
use crate::base::words::{count, some_of};
use crate::config::UnmountFlag;
use crate::facts::{Sandbox, SandboxId, Tier};
use crate::kube::{CriSocket, ImageRef};

/// What it proves when stopping a sandbox fails at first, and then succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// The pod is released: the runtime calls the network plugin until that succeeds.
    Releases,
    /// CRI-O marks a sandbox's network as stopped even when the plugin fails, and never calls it
    /// again. Such a pod is left stopped, like one whose every attempt has failed.
    ProvesNothing,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PodStep {
    /// With `required` off, a failure only warns.
    Pull { socket: CriSocket, image: ImageRef, required: bool },
    /// Pulls it, unless the host has it.
    Fetch { socket: CriSocket, image: ImageRef },
    /// Stops each container, with its own grace period up to `grace_cap`, and removes the pod.
    /// A pod whose network plugin fails or hangs is left stopped, for `AbandonNetwork`.
    Remove { socket: CriSocket, tier: Tier, pods: Vec<Sandbox>, grace_cap: Duration, retry: Retry },
    /// Stops the containers of `pods`, and then syncs and unmounts their volumes. A mount that stays
    /// only warns, and is the later unmount's to report.
    ReleaseVolumes {
        socket: CriSocket,
        pods: Vec<Sandbox>,
        grace_cap: Duration,
        mounts: Vec<PathBuf>,
        flags: Vec<UnmountFlag>,
    },
    /// Removes pods without their network plugin, by giving the runtime one that does nothing.
    AbandonNetwork {
        socket: CriSocket,
        pods: Vec<Sandbox>,
        config_dir: PathBuf,
        plugin_dirs: Vec<PathBuf>,
    },
    /// Waits for a runtime that did not answer, since only it can say which pods run.
    AwaitRuntime { socket: CriSocket },
    /// Waits until the runtime has made these sandboxes or given them up, and ends a plugin that
    /// hangs on one. Until then it does not list them, but keeps their directories in `dir`.
    AwaitUnlisted { socket: CriSocket, sandboxes: BTreeSet<SandboxId>, dir: Option<PathBuf> },
}

/// A pod gets a new sandbox at each reboot, and the old one lingers.
fn names(sandboxes: &[Sandbox]) -> BTreeSet<String> {
    sandboxes.iter().map(Sandbox::to_string).collect()
}

impl PodStep {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::Pull { image, .. } | Self::Fetch { image, .. } => {
                changes("pull-image", format!("pull {image}"))
            }
            Self::Remove { tier, pods, .. } => {
                let (number, names) = (count(names(pods).len(), "pod"), some_of(names(pods)));
                let (kind, text) = match tier {
                    Tier::OwnNetwork => {
                        ("remove-pods", format!("remove {number} on the pod network: {names}"))
                    }
                    Tier::HostNetwork => (
                        "remove-host-pods",
                        format!("remove {number} on the host's network: {names}"),
                    ),
                    Tier::ApiServer => ("remove-api-server", format!("remove the pod {names}")),
                    Tier::Etcd => ("remove-etcd", format!("remove the pod {names}")),
                };
                destroys(kind, PODS, text)
            }
            Self::ReleaseVolumes { pods, mounts, .. } => {
                let unmount = format!("sync and unmount {}", count(mounts.len(), "volume mount"));
                match pods.is_empty() {
                    true => changes("release-volumes", unmount),
                    false => destroys(
                        "release-volumes",
                        PODS,
                        format!("stop {}, then {unmount}", some_of(names(pods))),
                    ),
                }
            }
            Self::AbandonNetwork { pods, .. } => destroys(
                "abandon-pod-network",
                PODS,
                format!(
                    "remove {} without the network plugin",
                    count(names(pods).len(), "stopped pod")
                ),
            ),
            Self::AwaitUnlisted { sandboxes, .. } => {
                let text = format!(
                    "wait for {} that the runtime is still starting",
                    count(sandboxes.len(), "pod")
                );
                destroys("await-starting-pods", PODS, text)
            }
            Self::AwaitRuntime { .. } => {
                destroys("await-runtime", PODS, "wait for the runtime, to remove its pods")
            }
        }
    }
}
