//! Real Kubernetes hosts on one machine: systemd, containerd and the kubelet in namespaces.
//!
//! A test starts from [`scenario`]. `docs/lab.md` is the manual.

pub mod bench;
pub mod bgp;
mod build;
mod cgroups;
pub mod cluster;
mod command;
mod components;
pub mod demo;
mod disk;
pub mod drop_in;
mod evidence;
pub mod fixtures;
pub mod floating;
mod guest;
mod home;
mod host;
#[doc(hidden)]
pub mod inside;
mod lab;
pub mod local_endpoint;
pub mod lockstep;
pub mod maintenance;
pub mod mirror;
mod network;
mod outages;
mod platform;
mod power;
mod process;
pub mod reboots;
mod running;
mod runtime;
mod scenario;
pub mod soak;
pub mod suite;
mod sweep;
pub mod tools;
mod traffic;
mod wait;
pub mod witness;
pub mod workstation;

pub use build::{DEFAULT_RELEASE, EARLIER_RELEASE, Release, extras};
pub use command::Output;
pub use home::binary_under_test;
pub use host::Host;
pub use lab::Lab;
pub use outages::{Outage, OutageWatch};
pub use platform::{COMPONENTS_VARIABLE, PLATFORM_VARIABLE, Platform};
pub use running::Running;
pub use runtime::Runtime;
pub use scenario::{scenario, with_lab, with_lab_alone};
pub use traffic::Traffic;
pub use wait::wait_for;
