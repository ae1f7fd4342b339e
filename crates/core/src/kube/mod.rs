//! The names, paths, ports and objects of Kubernetes and kubeadm.

pub mod access;
pub mod annotations;
pub mod component;
pub mod names;
pub mod object;
pub mod paths;
pub mod ports;
pub mod releases;
pub mod token;
pub mod version;
