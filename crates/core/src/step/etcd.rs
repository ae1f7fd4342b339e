//! Steps on etcd's membership. Each reads the member list again just before it acts.

use std::net::SocketAddr;
use std::time::Duration;

use super::{Step, Summary, changes, coordinates, destroys, waits};
use crate::etcd::AlarmKind;
use crate::etcd::guard::Condition;
use crate::etcd::{EtcdAccess, EtcdCredential, EtcdPod, EtcdUrl, LockHolder, Member, MemberId};
use crate::state::SNAPSHOT;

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
    /// Gives this host's member its new URL. Members that have all moved know only each other's
    /// old ones, so meanwhile what this one sends to the first of each pair goes to the second.
    SetPeerUrl {
        id: MemberId,
        url: EtcdUrl,
        forwarded: Vec<(SocketAddr, SocketAddr)>,
    },
    /// Up to the current revision.
    Compact,
    /// The member serves nothing meanwhile. If it leads, it hands over first.
    Defragment {
        id: MemberId,
        name: String,
    },
    Disarm(AlarmKind),
}

impl EtcdStep {
    pub(super) fn summary(&self, access: &EtcdAccess) -> Summary {
        match self {
            Self::Lock { .. } => coordinates("lock", "take etcd's membership lock"),
            Self::Unlock => coordinates("unlock", "release etcd's membership lock"),
            Self::MoveLeadership { .. } => {
                changes("move-leader", "hand etcd's leadership to another member")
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
                changes("save-snapshot", format!("save a snapshot of etcd to {place}"))
            }
            // A learner has no vote, and no data that the voters lack.
            Self::RemoveMember { id, name, only_if: Condition::StillLearner } => {
                changes("remove-learner", format!("remove the etcd learner {name} ({id})"))
            }
            Self::RemoveMember { id, name, .. } => destroys(
                "remove-member",
                format!("etcd member {id}"),
                format!("remove the etcd member {name} ({id})"),
            ),
            Self::Watch { name, limit, .. } => {
                let text = format!(
                    "give the etcd member {name} {} s more to become a healthy voter",
                    limit.as_secs()
                );
                waits("watch-member", text)
            }
            Self::AddLearner { peer_url } => {
                changes("add-learner", format!("add {peer_url} to etcd as a learner"))
            }
            Self::SetPeerUrl { url, .. } => {
                changes("update-member", format!("tell etcd that this member is at {url}"))
            }
            Self::Compact => changes("compact", "compact etcd's history"),
            Self::Defragment { name, .. } => {
                changes("defragment", format!("defragment the etcd member {name}"))
            }
            Self::Disarm(kind) => changes("disarm", format!("disarm etcd's {kind} alarm")),
            Self::Promote { .. } => {
                changes("promote-learner", "promote this learner to a voter, once it has caught up")
            }
        }
    }
}
