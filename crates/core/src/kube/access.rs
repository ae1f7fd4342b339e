//! A credential for the API, and the server to use it with.

use std::path::PathBuf;

use super::names::HostPort;
use crate::Secret;

/// How to reach the API.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiAccess {
    pub credential: ApiCredential,
    /// In place of the server that the kubeconfig names.
    pub server: Option<HostPort>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ApiCredential {
    File(PathBuf),
    /// A kubeconfig that is only in memory.
    Text(Secret),
}

impl ApiAccess {
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self { credential: ApiCredential::File(path.into()), server: None }
    }

    pub fn text(kubeconfig: Secret) -> Self {
        Self { credential: ApiCredential::Text(kubeconfig), server: None }
    }

    #[must_use]
    pub fn at(self, server: impl Into<HostPort>) -> Self {
        Self { server: Some(server.into()), ..self }
    }
}
