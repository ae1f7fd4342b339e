//! What observers find out, for planners to read.

mod cluster;
mod host;
mod pki;
mod runtime;
mod workload;

pub use cluster::{Node, Runs};
pub use host::{Accounts, Files, KubeletSettings, Machine, Owner, Process, Unit, flag_value};
pub use pki::{Certificate, KeyState, KubeconfigFile, Pair, PairPaths, Pki};
pub use runtime::{Container, ContainerId, Runtime, Sandbox, SandboxId};
pub use workload::{Budget, Pod, Selector};
