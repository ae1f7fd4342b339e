//! One module for each outside thing. Drivers look and act; they never decide what should happen.

pub mod accounts;
pub mod api;
pub mod archive;
pub mod cgroups;
pub mod cri;
pub mod crypto;
pub mod delete;
pub mod etcd;
pub mod files;
mod grpc;
pub mod host_lock;
pub mod machine;
pub mod mounts;
pub mod network;
pub mod packages;
pub mod pki;
pub mod processes;
pub mod program;
pub mod ssh;
pub mod state;
pub mod systemd;

/// The innermost cause. The layers above it, in HTTP and gRPC stacks, only say that they failed.
fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let innermost = std::iter::successors(Some(error), |error| error.source()).last();
    innermost.unwrap_or(error).to_string()
}

/// A driver's error says all that there is to say, so it passes up as it is.
macro_rules! into_problem {
    ($($error:ty),+) => {$(
        impl From<$error> for kubetide_core::Problem {
            fn from(error: $error) -> Self {
                Self::new(error.to_string())
            }
        }
    )+};
}

into_problem!(
    api::ApiError,
    cri::CriError,
    etcd::EtcdError,
    files::FileError,
    mounts::MountError,
    network::NetworkError,
    pki::PkiError,
    program::ProgramError
);
