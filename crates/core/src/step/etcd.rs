//! Steps on etcd's membership. Each reads the member list again just before it acts.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{ApiAccess, Step, Summary};
use crate::Secret;
use crate::etcd::{EtcdUrl, LockHolder, Member, MemberId};
use crate::facts::PairPaths;
use crate::state::SNAPSHOT;

/// How to reach etcd.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdAccess {
    pub credential: EtcdCredential,
    /// Where to start asking. The member list, once read, is what counts.
    pub hints: BTreeSet<EtcdUrl>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EtcdCredential {
    Files {
        ca: PathBuf,
        client: PairPaths,
    },
    Text {
        ca: String,
        certificate: String,
        key: Secret,
    },
    /// With no keys at hand: `etcdctl` in a member's pod, using the keys that the pod has.
    Pod(Box<EtcdPod>),
}

impl EtcdCredential {
    /// The one that every stacked member has for tools on its host.
    pub fn of_member(pki_dir: &Path) -> Self {
        Self::Files {
            ca: pki_dir.join("etcd/ca.crt"),
            client: PairPaths::new(pki_dir, "etcd/healthcheck-client"),
        }
    }

    pub fn pki_dir(&self) -> Option<&Path> {
        let Self::Files { ca, .. } = self else { return None };
        ca.ancestors().nth(2)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdPod {
    pub api: ApiAccess,
    /// In `kube-system`.
    pub name: String,
    pub ca: PathBuf,
    pub client: PairPaths,
    /// The one directory of the pod's that outlives it.
    pub data_dir: PathBuf,
}

impl EtcdPod {
    pub const SNAPSHOT: &str = "kubetide-snapshot.db";
}

impl EtcdAccess {
    pub fn step(&self, step: EtcdStep) -> Step {
        Step::Etcd(self.clone(), step)
    }

    pub fn lock(&self, host: &str, doing: String) -> Step {
        self.step(EtcdStep::Lock { holder: LockHolder { host: host.to_owned(), doing } })
    }

    pub fn remove(&self, member: &Member, only_if: Condition) -> Step {
        self.step(EtcdStep::RemoveMember { id: member.id, name: member.label(), only_if })
    }
}

/// What must still be true of a member at the moment of its removal, beside the quorum's safety.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Always,
    StillDown,
    StillLearner,
}

#[derive(Clone, Debug, PartialEq)]
pub enum EtcdStep {
    Lock {
        holder: LockHolder,
    },
    Unlock,
    /// Does nothing unless this member leads.
    MoveLeadership {
        from: MemberId,
    },
    SaveSnapshot,
    RemoveMember {
        id: MemberId,
        name: String,
        only_if: Condition,
    },
    /// Ends when the member is a healthy voter or gone, or else at `limit`, and never fails for
    /// it. `watched` is how long it has been waited for already.
    Watch {
        id: MemberId,
        name: String,
        watched: Duration,
        limit: Duration,
    },
    AddLearner {
        peer_url: EtcdUrl,
    },
    Promote {
        peer_url: EtcdUrl,
    },
}

impl EtcdStep {
    pub(super) fn summary(&self, access: &EtcdAccess) -> Summary {
        match self {
            Self::Lock { .. } => Summary::coordinates("lock", "take etcd's membership lock"),
            Self::Unlock => Summary::coordinates("unlock", "release etcd's membership lock"),
            Self::MoveLeadership { .. } => {
                Summary::changes("move-leader", "hand etcd's leadership to another member")
            }
            Self::SaveSnapshot => {
                let place = match &access.credential {
                    EtcdCredential::Pod(pod) => {
                        format!(
                            "{} in the pod {}",
                            pod.data_dir.join(EtcdPod::SNAPSHOT).display(),
                            pod.name
                        )
                    }
                    _ => SNAPSHOT.to_owned(),
                };
                Summary::changes("save-snapshot", format!("save a snapshot of etcd to {place}"))
            }
            // A learner has no vote, and no data that the voters lack.
            Self::RemoveMember { id, name, only_if: Condition::StillLearner } => {
                Summary::changes("remove-learner", format!("remove the etcd learner {name} ({id})"))
            }
            Self::RemoveMember { id, name, .. } => Summary::destroys(
                "remove-member",
                format!("etcd member {id}"),
                format!("remove the etcd member {name} ({id})"),
            ),
            Self::Watch { name, limit, .. } => {
                let text = format!(
                    "give the etcd member {name} {} s more to become a healthy voter",
                    limit.as_secs()
                );
                Summary::waits("watch-member", text)
            }
            Self::AddLearner { peer_url } => {
                Summary::changes("add-learner", format!("add {peer_url} to etcd as a learner"))
            }
            Self::Promote { .. } => Summary::changes(
                "promote-learner",
                "promote this learner to a voter, once it has caught up",
            ),
        }
    }
}
