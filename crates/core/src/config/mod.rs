//! kubeadm's configuration: files and flags in, checked and defaulted values out.

pub mod duration;
mod flags;
mod model;

pub use flags::{HostDefaults, InitFlags, JoinFlags, ResetFlags};
pub use model::*;
