//! What observers find out, for planners to read.

mod cluster;
mod flags;
mod host;
mod pki;
mod runtime;
mod workload;

pub use cluster::{Node, Runs};
pub(crate) use flags::command_line;
pub use flags::{flag_value, flags};
pub use host::{Accounts, Files, KubeletSettings, Machine, Owner, Process, Unit};
pub use pki::{Certificate, KeyState, KubeconfigFile, Pair, PairPaths, Pki};
pub use runtime::{Container, ContainerId, Runtime, Sandbox, SandboxId};
pub use workload::{Budget, Pod, Selector};
