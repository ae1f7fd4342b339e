//! Everything that kubetide can do, as data. Planners choose steps; the executor carries them out.

mod accounts;
mod agent;
pub mod api_endpoints;
mod backup;
mod balancer;
mod cluster;
mod cluster_order;
mod etcd;
mod host;
mod node;
mod pki;
mod pods;
mod prepare;
mod reboot;
mod recovery;
mod remote;
mod renewal;
mod rollout;
mod timer;

pub use accounts::AccountStep;
pub use agent::AgentStep;
pub use backup::*;
pub use balancer::BalancerStep;
pub use cluster::{ClusterStep, HealthWait, NodeMarks};
pub use cluster_order::ClusterOrder;
pub use etcd::EtcdStep;
pub use host::{FileStep, KubeletStep, StateStep};
pub use node::NodeStep;
pub use pki::*;
pub use pods::{PodStep, Retry};
pub use prepare::{INSTALLED, PrepareStep};
pub use reboot::RebootStep;
pub use recovery::*;
pub use remote::*;
pub use renewal::*;
pub use rollout::{ApiClient, NodeGate, RolloutStep};
pub use timer::TimerStep;

use crate::etcd::EtcdAccess;
use crate::kube::{ApiAccess, Component, NodeName};
use crate::network::Removal;

/// Subjects of consent that several steps share.
pub const PODS: &str = "pods";
pub const KUBELET_FILES: &str = "the kubelet's files";

/// Takes the variants that hold nothing but a step, which converts into them.
macro_rules! steps {
    ($($variant:ident($type:ty),)+) => {
        #[derive(Clone, Debug, PartialEq)]
        pub enum Step {
            $($variant($type),)+
            Cluster(ApiAccess, ClusterStep),
            Node(ApiAccess, NodeName, NodeStep),
            Etcd(EtcdAccess, EtcdStep),
            /// `aside` is where this reset keeps the configs that it moves away.
            Network {
                removal: Removal,
                aside: std::path::PathBuf,
            },
        }

        $(impl From<$type> for Step {
            fn from(step: $type) -> Self {
                Self::$variant(step)
            }
        })+

        impl Step {
            pub fn summary(&self) -> Summary {
                match self {
                    $(Self::$variant(step) => step.summary(),)+
                    Self::Cluster(_, step) => step.summary(),
                    Self::Node(_, name, step) => step.summary(name),
                    Self::Etcd(access, step) => step.summary(access),
                    Self::Network { removal, .. } => {
                        destroys("clean-network", &removal.owner, removal.describe())
                    }
                }
            }
        }
    };
}

steps! {
    State(StateStep),
    File(FileStep),
    Pki(PkiStep),
    Accounts(AccountStep),
    Kubelet(KubeletStep),
    Pods(PodStep),
    Health(HealthWait),
    Agent(AgentStep),
    Balancer(BalancerStep),
    Rollout(RolloutStep),
    Backup(BackupStep),
    Recovery(RecoveryStep),
    Renewal(RenewalStep),
    Remote(RemoteStep),
    Prepare(PrepareStep),
    Timer(TimerStep),
    Reboot(RebootStep),
}

/// How a step is shown and accounted for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    /// A stable name, for programs that read the progress stream.
    pub kind: &'static str,
    pub text: String,
    pub effect: Effect,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    Waits,
    /// Takes or releases a lock, which lapses by itself and so counts as no change.
    Coordinates,
    Changes,
    /// Names what is destroyed, in words that stay the same from one round to the next.
    Destroys(String),
}

fn waits(kind: &'static str, text: impl Into<String>) -> Summary {
    Summary { kind, text: text.into(), effect: Effect::Waits }
}

fn coordinates(kind: &'static str, text: impl Into<String>) -> Summary {
    Summary { kind, text: text.into(), effect: Effect::Coordinates }
}

fn changes(kind: &'static str, text: impl Into<String>) -> Summary {
    Summary { kind, text: text.into(), effect: Effect::Changes }
}

fn destroys(kind: &'static str, subject: impl ToString, text: impl Into<String>) -> Summary {
    Summary { kind, text: text.into(), effect: Effect::Destroys(subject.to_string()) }
}

impl Step {
    /// What it destroys, in the terms that the user consents to.
    pub fn destroys(&self) -> Option<String> {
        match self.summary().effect {
            Effect::Destroys(subject) => Some(subject),
            Effect::Waits | Effect::Coordinates | Effect::Changes => None,
        }
    }

    /// Whether it waits for something that the kubelet or the control plane's pods must do.
    pub fn waits_on_node(&self) -> bool {
        matches!(
            self,
            Self::Health(_)
                | Self::Kubelet(KubeletStep::AwaitCredential { .. })
                | Self::Cluster(_, ClusterStep::AwaitReady { .. } | ClusterStep::AwaitNode { .. })
                | Self::Etcd(_, EtcdStep::Promote { .. })
                | Self::Rollout(
                    RolloutStep::ReplacePod { .. } | RolloutStep::RestartKubelet { .. }
                )
        )
    }

    /// A new manifest restarts its component, so only a [`RolloutStep`] may write one.
    pub fn is_plain_manifest_write(&self) -> bool {
        matches!(self, Self::File(FileStep::Write { path, .. })
            if Component::ALL.iter().any(|component| component.manifest_path() == *path))
    }

    pub fn removes_endpoints(&self) -> bool {
        matches!(self, Self::Cluster(_, ClusterStep::RemoveEndpoints(_)))
    }

    /// A pull is also the check that an image can be had, and one that fails leaves nothing.
    pub fn is_trial(&self) -> bool {
        matches!(
            self,
            Self::Pods(PodStep::Pull { .. } | PodStep::Fetch { .. })
                | Self::Remote(RemoteStep::On(_, HostOrder::PullImages(_)))
        )
    }

    /// Whether it removes what a kubelet and its pods go on making for as long as they run.
    pub fn clears_up_after_pods(&self) -> bool {
        matches!(
            self,
            Self::Network { .. }
                | Self::File(FileStep::Delete { what: KUBELET_FILES, .. })
                | Self::Kubelet(KubeletStep::DeleteCgroups { .. })
        )
    }
}
