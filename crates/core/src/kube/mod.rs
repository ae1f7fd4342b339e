//! The names, paths, ports and objects of Kubernetes and kubeadm.

mod access;
mod annotations;
mod component;
mod names;
mod object;
pub mod paths;
mod ports;
pub mod programs;
pub mod releases;
pub mod token;
mod version;
mod web;

pub use access::{ApiAccess, ApiCredential};
pub use annotations::*;
pub use component::{Addon, CONTROLLERS, Component};
pub use names::*;
pub use object::{KUBE_PUBLIC, KUBE_SYSTEM, Kind, Object, ObjectRef, percent_encode};
pub use ports::*;
pub use version::KubernetesVersion;
pub use web::{Checksum, Url};
