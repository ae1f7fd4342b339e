//! What observers find out, for planners to read.

pub mod cgroups;
mod cluster;
pub mod container_spec;
mod flags;
mod host;
pub mod mount_table;
mod pki;
mod runtime;
mod static_pod;
mod workload;

pub use cluster::{Node, Runs};
pub(crate) use flags::command_line;
pub use flags::{flag_value, flags};
pub use host::{Accounts, Files, KubeletSettings, Machine, Owner, Process, Unit};
pub use pki::{Certificate, Damage, KeyState, KubeconfigFile, Pair, PairPaths, Pki, is_shared_key};
pub use runtime::{Container, ContainerId, Runtime, Sandbox, SandboxId, Tier};
pub use static_pod::{Manifests, StaticPod};
pub use workload::{Budget, Pod, Selector};
