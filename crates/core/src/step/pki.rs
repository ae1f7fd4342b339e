//! Steps that make keys, certificates and kubeconfigs. Each keeps a key that is already there.

use std::path::PathBuf;
use std::time::Duration;

use super::{Summary, changes};
use crate::config::{ClusterConfig, KeyAlgorithm};
use crate::facts::{Certificate, PairPaths};
use crate::kube::HostPort;
use crate::render::certs::{CertSpec, KubeconfigSpec};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyPolicy {
    pub algorithm: KeyAlgorithm,
    pub validity: Duration,
}

impl KeyPolicy {
    /// For every certificate but a CA's.
    pub fn of(cluster: &ClusterConfig) -> Self {
        Self { algorithm: cluster.encryption_algorithm, validity: cluster.certificate_validity }
    }

    /// For a certificate that is to be like this one.
    pub fn like(old: &Certificate) -> Self {
        Self { algorithm: old.algorithm.unwrap_or(KeyAlgorithm::Rsa2048), validity: old.validity() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum PkiStep {
    Authority { files: PairPaths, common_name: String, policy: KeyPolicy },
    Certificate { files: PairPaths, issuer: PairPaths, spec: CertSpec, policy: KeyPolicy },
    ServiceAccountKey { private: PathBuf, public: PathBuf, algorithm: KeyAlgorithm },
    EncryptionKey { path: PathBuf },
    Kubeconfig { spec: KubeconfigSpec, cluster_name: String, issuer: PairPaths, policy: KeyPolicy },
    Request { path: PathBuf, key: KeyPlace, spec: CertSpec, algorithm: KeyAlgorithm },
}

/// Where the key of a signing request is kept.
#[derive(Clone, Debug, PartialEq)]
pub enum KeyPlace {
    File(PathBuf),
    /// One that lacks only its certificates.
    Kubeconfig {
        path: PathBuf,
        server: HostPort,
        cluster_name: String,
    },
}

impl PkiStep {
    pub(super) fn summary(&self) -> Summary {
        let (kind, path) = match self {
            Self::Authority { files, .. } => ("create-ca", &files.certificate),
            Self::Certificate { files, .. } => ("create-certificate", &files.certificate),
            Self::ServiceAccountKey { private, .. } => ("create-signing-key", private),
            Self::EncryptionKey { path } => ("create-encryption-key", path),
            Self::Kubeconfig { spec, .. } => ("create-kubeconfig", &spec.path),
            Self::Request { path, .. } => ("create-request", path),
        };
        changes(kind, format!("create {}", path.display()))
    }
}
