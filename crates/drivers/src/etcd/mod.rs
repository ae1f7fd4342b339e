//! etcd, reached by each member's own address and without the API server.

mod client;
mod direct;
mod disk;
mod etcdctl;
mod lock;
mod probe_port;
mod role_lock;
mod status;

use std::collections::BTreeSet;
use std::time::Duration;

pub use client::Client;
pub use disk::{place_member, read_cluster_version, read_data_dir, sync_tree};
use kubetide_core::etcd::{EtcdAccess, EtcdCredential, EtcdPod, EtcdUrl};
pub use lock::{JOINING_KEY, LeaseId, MembershipLock};
pub use probe_port::{probe_port, probe_port_within};
pub use role_lock::RoleWatch;

/// For a compaction or a defragmentation of gigabytes on a slow disk.
const REWRITE_LIMIT: Duration = Duration::from_mins(30);
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use self::direct::Direct;
use self::etcdctl::Etcdctl;
use crate::api::{Api, ApiError};
use crate::files::{self, FileError};

#[derive(Debug, thiserror::Error)]
pub enum EtcdError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("etcd at {url} cannot {action}: {reason}")]
    Call { url: EtcdUrl, action: &'static str, reason: String },
    #[error("no etcd member answers ({0})")]
    NoAnswer(String),
    #[error("etcd is not steady: {0}")]
    Changing(&'static str),
    #[error("etcd has no quorum")]
    NoQuorum,
}

impl EtcdError {
    fn call(url: &EtcdUrl, action: &'static str, reason: impl ToString) -> Self {
        Self::Call { url: url.clone(), action, reason: reason.to_string() }
    }

    /// The cause, without the member that it came from.
    pub fn reason(&self) -> String {
        match self {
            Self::Call { reason, .. } => reason.clone(),
            other => other.to_string(),
        }
    }

    pub fn is_no_space(&self) -> bool {
        self.reason().contains("database space exceeded")
    }
}

/// A cluster: how to connect, and the addresses to try first.
#[derive(Clone)]
pub struct Etcd {
    route: Route,
    hints: BTreeSet<EtcdUrl>,
    /// For each direct call.
    limit: Duration,
}

#[derive(Clone)]
enum Route {
    Direct(Box<ClientTlsConfig>),
    ThroughPod(Api, Box<EtcdPod>),
}

impl Etcd {
    pub async fn new(access: &EtcdAccess) -> Result<Self, EtcdError> {
        let direct = |ca: &str, certificate: &str, key: &str| {
            let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca));
            Route::Direct(Box::new(tls.identity(Identity::from_pem(certificate, key))))
        };
        let route = match &access.credential {
            EtcdCredential::Files { ca, client } => direct(
                &files::read(ca)?,
                &files::read(&client.certificate)?,
                &files::read(&client.key)?,
            ),
            EtcdCredential::Text { ca, certificate, key } => direct(ca, certificate, key.expose()),
            EtcdCredential::Pod(pod) => {
                Route::ThroughPod(Api::connect(&pod.api).await?, pod.clone())
            }
        };
        Ok(Self { route, hints: access.hints.clone(), limit: direct::CALL })
    }

    /// The same cluster, with another deadline for each direct call.
    #[must_use]
    pub fn within(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Connects at the first call.
    pub fn client(&self, url: &EtcdUrl) -> Result<Client, EtcdError> {
        Ok(match &self.route {
            Route::Direct(tls) => Client::Direct(Direct::new(url, tls, self.limit)?),
            Route::ThroughPod(api, pod) => {
                Client::Etcdctl(Etcdctl { api: api.clone(), pod: pod.clone(), url: url.clone() })
            }
        })
    }

    /// Each call through a pod starts a process, so a member is given longer to answer.
    fn allowing_for_route(&self, call_timeout: Duration) -> Duration {
        match self.route {
            Route::Direct(_) => call_timeout,
            Route::ThroughPod(..) => call_timeout * 3,
        }
    }
}
