//! Steps that renew certificates.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{KeyPolicy, Summary, changes, waits};
use crate::Secret;
use crate::base::words::some_of;
use crate::facts::PairPaths;
use crate::kube::ApiAccess;
use crate::kube::NodeName;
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
    /// With a new key, and the subject, names and uses that it has.
    Sign {
        store: Store,
        issuer: PairPaths,
        policy: KeyPolicy,
    },
    /// Has the cluster sign the kubelet's credential, as it does for a kubelet that joins.
    Request {
        token: BootstrapToken,
        limit: Duration,
    },
    /// Signs these expired certificates of kubelets again, for the keys that they have, and puts
    /// them where those kubelets can fetch them. One without a certificate is taken away from there.
    Offer {
        api: ApiAccess,
        issuer: PairPaths,
        certificates: BTreeMap<NodeName, Option<String>>,
    },
    /// Fetches what a control plane has so signed for this node's kubelet.
    Collect {
        node: NodeName,
    },
    /// The file keeps its owner and mode.
    Install {
        path: PathBuf,
        contents: Secret,
    },
    InstallPair {
        store: Store,
        public: String,
        key: Secret,
    },
    /// Waits until `server` presents the certificate that is in this file.
    AwaitServed {
        server: SocketAddr,
        certificate: PathBuf,
        limit: Duration,
    },
}

impl RenewalStep {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::Sign { store, .. } => {
                changes("renew-certificate", format!("renew {}", store.path().display()))
            }
            Self::Install { path, .. } => {
                changes("write-file", format!("write {}", path.display()))
            }
            Self::InstallPair { store, .. } => {
                changes("replace-pair", format!("replace {} and its key", store.path().display()))
            }
            Self::Request { .. } => changes(
                "request-certificate",
                format!("have the cluster renew {}", paths::KUBELET_CONF),
            ),
            Self::Offer { certificates, .. } => {
                let names = some_of(certificates.keys());
                changes(
                    "offer-certificates",
                    format!("update the certificates that wait for the kubelets of {names}"),
                )
            }
            Self::Collect { .. } => {
                changes("collect-certificate", "fetch the kubelet's renewed certificate")
            }
            Self::AwaitServed { server, certificate, .. } => waits(
                "await-served",
                format!("wait for {server} to serve the new {}", certificate.display()),
            ),
        }
    }
}
