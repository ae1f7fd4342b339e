//! Steps on etcd's membership. Each looks at the member list again just before it acts.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use super::{Step, Summary};
use crate::Secret;
use crate::etcd::{EtcdUrl, LockHolder, MemberId};
use crate::facts::PairPaths;

/// How to reach etcd.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdAccess {
    pub credential: EtcdCredential,
    /// Where to start asking. The member list, once read, is what counts.
    pub hints: BTreeSet<EtcdUrl>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EtcdCredential {
    Files { ca: PathBuf, client: PairPaths },
    Text { ca: String, certificate: String, key: Secret },
}

impl EtcdAccess {
    pub fn step(&self, step: EtcdStep) -> Step {
        Step::Etcd(self.clone(), step)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum EtcdStep {
    Lock {
        holder: LockHolder,
        limit: Duration,
    },
    Unlock,
    /// Does nothing unless this member leads.
    MoveLeadership {
        from: MemberId,
    },
    RemoveMember {
        id: MemberId,
        name: String,
    },
}

impl EtcdStep {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::Lock { .. } => Summary::coordinates("lock", "take etcd's membership lock"),
            Self::Unlock => Summary::coordinates("unlock", "release etcd's membership lock"),
            Self::MoveLeadership { .. } => {
                Summary::changes("move-leader", "hand etcd's leadership to another member")
            }
            Self::RemoveMember { id, name } => Summary::destroys(
                "remove-member",
                format!("etcd member {id}"),
                format!("remove the etcd member {name} ({id})"),
            ),
        }
    }
}
