//! Steps that renew certificates. Each makes a new key.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{KeyPolicy, Summary, changes, waits};
use crate::facts::PairPaths;
use crate::kube::paths;
use crate::kube::token::BootstrapToken;

/// Where a certificate and its key are kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Store {
    Files(PairPaths),
    /// In it, or in the files that it names.
    Kubeconfig(PathBuf),
}

impl Store {
    pub fn path(&self) -> &Path {
        match self {
            Self::Files(files) => &files.certificate,
            Self::Kubeconfig(path) => path,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum RenewalStep {
    /// With the subject, names and uses that it has.
    Sign { store: Store, issuer: PairPaths, policy: KeyPolicy },
    /// Has the cluster sign the kubelet's credential, as it does for a kubelet that joins.
    Request { token: BootstrapToken, limit: Duration },
    /// Waits until `server` presents the certificate that is in this file.
    AwaitServed { server: SocketAddr, certificate: PathBuf, limit: Duration },
}

impl RenewalStep {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::Sign { store, .. } => {
                changes("renew-certificate", format!("renew {}", store.path().display()))
            }
            Self::Request { .. } => changes(
                "request-certificate",
                format!("have the cluster renew {}", paths::KUBELET_CONF),
            ),
            Self::AwaitServed { server, certificate, .. } => waits(
                "await-served",
                format!("wait for {server} to serve the new {}", certificate.display()),
            ),
        }
    }
}
