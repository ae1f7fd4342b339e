//! Steps on the record of an upgrade that is under way.

use super::Summary;
use crate::state::upgrade::Attempt;

#[derive(Clone, Debug, PartialEq)]
pub enum UpgradeStep {
    Begin(Box<Attempt>),
    /// The same attempt without etcd, which from now on stays as it is.
    KeepEtcd(Box<Attempt>),
    End,
}

impl UpgradeStep {
    pub(super) fn summary(&self) -> Summary {
        let (kind, text) = match self {
            Self::Begin(_) => ("begin-upgrade", "save the manifests, for a rollback"),
            Self::KeepEtcd(_) => ("keep-etcd", "record that etcd is upgraded"),
            Self::End => ("end-upgrade", "record that the control plane is healthy"),
        };
        Summary::changes(kind, text)
    }
}
