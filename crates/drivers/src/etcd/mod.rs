//! etcd, reached by each member's own address and without the API server.

mod client;
mod disk;
mod lock;
mod survey;

use std::collections::BTreeSet;

pub use client::Client;
pub use disk::read_data_dir;
use kubetide_core::etcd::EtcdUrl;
use kubetide_core::step::{EtcdAccess, EtcdCredential};
pub use lock::{LeaseId, MembershipLock};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use crate::files::{self, FileError};

#[derive(Debug, thiserror::Error)]
pub enum EtcdError {
    #[error(transparent)]
    Credential(#[from] FileError),
    #[error("etcd at {url} cannot {action}: {reason}")]
    Call { url: EtcdUrl, action: &'static str, reason: String },
    #[error("no etcd member answers ({0})")]
    NoAnswer(String),
}

impl EtcdError {
    /// The cause, without the member that it came from.
    pub fn reason(&self) -> String {
        match self {
            Self::Call { reason, .. } => reason.clone(),
            other => other.to_string(),
        }
    }
}

/// A cluster: a credential, and the addresses at which to start asking.
#[derive(Clone)]
pub struct Etcd {
    tls: ClientTlsConfig,
    hints: BTreeSet<EtcdUrl>,
}

impl Etcd {
    pub fn new(access: &EtcdAccess) -> Result<Self, EtcdError> {
        let (ca, certificate, key) = match &access.credential {
            EtcdCredential::Files { ca, client } => {
                (files::read(ca)?, files::read(&client.certificate)?, files::read(&client.key)?)
            }
            EtcdCredential::Text { ca, certificate, key } => {
                (ca.clone(), certificate.clone(), key.expose().to_owned())
            }
        };
        let tls = ClientTlsConfig::new()
            .ca_certificate(Certificate::from_pem(ca))
            .identity(Identity::from_pem(certificate, key));
        Ok(Self { tls, hints: access.hints.clone() })
    }

    /// Connects at the first call.
    pub fn client(&self, url: &EtcdUrl) -> Result<Client, EtcdError> {
        Client::new(url, &self.tls)
    }
}
