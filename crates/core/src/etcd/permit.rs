//! The quorum rule for restarts.
//!
//! A step that stops a control-plane component holds a [`Permit`], and [`Permit::request`] is the
//! only way to get one. The executor checks it again just before the stop, under the cluster's
//! lock.

use std::collections::BTreeMap;

use super::{EtcdAccess, LockHolder, LockState, MemberId, MemberStatus, quorum};
use crate::kube::{Component, KubernetesVersion};
use crate::{Fact, Problem, problem};

/// This host's etcd member, and its cluster.
#[derive(Clone, Debug)]
pub struct LocalMember {
    pub access: EtcdAccess,
    /// Unset if it has no data yet.
    pub own: Option<MemberId>,
    pub status: Fact<MemberStatus>,
    /// Its own health endpoint reports a failure, or does not answer.
    pub fails_probe: bool,
    /// Read from its data directory, so it is known even when etcd is down.
    pub is_only_member: bool,
    /// As when the database is full. etcd then takes no writes.
    pub has_alarm: bool,
    /// Of the members that answered. Observed only for an upgrade, like `cluster_version`.
    pub versions: BTreeMap<MemberId, KubernetesVersion>,
    /// The version that the members have agreed on, and that their data is in.
    pub cluster_version: Option<KubernetesVersion>,
}

impl LocalMember {
    pub fn new(access: EtcdAccess, own: Option<MemberId>, status: Fact<MemberStatus>) -> Self {
        let (fails_probe, is_only_member, has_alarm, versions, cluster_version) =
            Default::default();
        Self {
            access,
            own,
            status,
            fails_probe,
            is_only_member,
            has_alarm,
            versions,
            cluster_version,
        }
    }

    /// The members, if a quorum of them answers.
    pub fn quorum(&self) -> Option<&MemberStatus> {
        self.status.known().filter(|status| status.confirmed)
    }

    /// A member that lacks a quorum may answer no client, but it fails its probe too.
    pub fn lacks_quorum(&self) -> bool {
        self.quorum().is_none() && (self.fails_probe || self.status.is_known())
    }

    pub fn holds_lock(&self) -> bool {
        self.quorum().is_some_and(|status| status.lock == LockState::Ours)
    }
}

/// Two voters need each other, so etcd takes no writes while either restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TwoVoters {
    Refuse,
    /// For kubeadm's commands, without which such a cluster could never change.
    AcceptPause,
}

/// Permission to stop one component of this host.
#[derive(Clone, Debug, PartialEq)]
pub struct Permit {
    component: Component,
    /// Unset where there is neither a lock to take nor a voter to stop.
    terms: Option<Box<Terms>>,
}

#[derive(Clone, Debug, PartialEq)]
struct Terms {
    access: EtcdAccess,
    holder: LockHolder,
    own: Option<MemberId>,
    two_voters: TwoVoters,
    had_quorum: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Clearance {
    Go,
    /// And then ask again.
    TakeLock,
    Wait(String),
    Refuse(Problem),
}

impl Permit {
    /// `member` is unset where etcd is external.
    pub fn request(
        component: Component,
        member: Option<&LocalMember>,
        holder: LockHolder,
        two_voters: TwoVoters,
    ) -> Result<Self, Problem> {
        let is_etcd = component == Component::Etcd;
        let Some(member) = member.filter(|member| is_etcd || member.quorum().is_some()) else {
            return Ok(Self { component, terms: None });
        };
        match member.quorum() {
            // Whoever holds the lock is changing the member count that a refusal would rest on.
            Some(status) if !is_etcd || matches!(status.lock, LockState::Taken(_)) => {}
            Some(status) => quorum::check_stop(status, member.own, two_voters)?,
            // There is no quorum to lose, and this restart may be what brings it back.
            None if member.lacks_quorum() || member.is_only_member => {}
            None => {
                let problem = problem!(
                    EtcdUnreachable,
                    "cannot reach etcd's members, and their quorum may need this one"
                );
                let why = member.status.why_unknown().map(String::from);
                return Err(problem.details(why).next("see what is wrong: kubetide doctor"));
            }
        }
        let (access, had_quorum) = (member.access.clone(), member.quorum().is_some());
        let terms = Terms { access, holder, own: member.own, two_voters, had_quorum };
        Ok(Self { component, terms: Some(Box::new(terms)) })
    }

    pub fn component(&self) -> Component {
        self.component
    }

    /// The etcd to ask, and the name in which to take its lock.
    pub fn etcd(&self) -> Option<(&EtcdAccess, &LockHolder)> {
        self.terms.as_ref().map(|terms| (&terms.access, &terms.holder))
    }

    /// `status` was read just now, and is unset if no member answers.
    pub fn judge(&self, status: Option<&MemberStatus>) -> Clearance {
        let Some(terms) = &self.terms else { return Clearance::Go };
        let is_etcd = self.component == Component::Etcd;
        match status.filter(|status| status.confirmed) {
            Some(status) if status.lock != LockState::Ours => Clearance::TakeLock,
            Some(status) if is_etcd => quorum::check_stop(status, terms.own, terms.two_voters)
                .map_or_else(Clearance::Refuse, |()| Clearance::Go),
            None if is_etcd && terms.had_quorum => Clearance::Wait("etcd has no quorum".into()),
            _ => Clearance::Go,
        }
    }
}
