//! One module for each external system. Drivers observe and act; they never decide what to do.

pub mod accounts;
pub mod api;
pub mod archive;
mod bucket;
pub mod bundle;
pub mod cgroups;
pub mod cri;
pub mod crypto;
pub mod delete;
pub mod download;
pub mod encryption;
pub mod etcd;
pub mod files;
mod grpc;
pub mod host_lock;
pub mod install;
pub mod kernel;
pub mod machine;
pub mod mounts;
pub mod network;
pub mod packages;
pub mod pki;
mod problem;
pub mod processes;
pub mod program;
pub mod registry;
pub mod ssh;
pub mod state;
pub mod systemd;

/// The innermost cause. The layers above it, in HTTP and gRPC stacks, only say that they failed.
fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let innermost = std::iter::successors(Some(error), |error| error.source()).last();
    innermost.unwrap_or(error).to_string()
}
