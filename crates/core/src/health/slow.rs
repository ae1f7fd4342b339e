//! Telling a slow etcd member from a dead one. "Could not ask in time" is unknown, and not down.

use std::collections::BTreeMap;

use super::{ClusterView, EtcdView};
use crate::Fact;
use crate::base::words::list;
use crate::etcd::{Health, MemberId, MemberStatus, Port, Probed, quorum};

/// It has answered, or at least its host has accepted the connection.
fn is_running(probed: &Probed, ports: &BTreeMap<MemberId, Port>) -> bool {
    !matches!(probed.health, Health::Unreachable(_))
        || ports.get(&probed.member.id) == Some(&Port::Open)
}

/// Whether more time could change this observation of etcd. It cannot for a host that is off, nor
/// for survivors that are too few for a quorum.
pub fn deserves_longer_timeout(status: &MemberStatus, ports: &BTreeMap<MemberId, Port>) -> bool {
    let running = Vec::from_iter(status.voters().filter(|probed| is_running(probed, ports)));
    if status.confirmed {
        return running.iter().any(|probed| !probed.is_healthy_voter());
    }
    running.len() >= quorum::majority(status.voters().count())
}

impl ClusterView {
    /// Whether the member did not answer in time, although there is a sign that it runs.
    pub fn is_slow(&self, probed: &Probed) -> bool {
        let port = self.etcd.known().and_then(|etcd| etcd.ports.get(&probed.member.id));
        let has_ready_api =
            || probed.member.address().is_some_and(|it| self.ready_apis().contains(&it));
        probed.health.has_timed_out() && port.map_or_else(has_ready_api, |it| *it == Port::Open)
    }

    /// Uses the other observations to correct etcd's status where probes only timed out.
    #[must_use]
    pub fn allowing_for_timeouts(mut self) -> Self {
        let Some(EtcdView { status, ports, .. }) = self.etcd.known() else { return self };
        // An API server is ready only while it can read from etcd.
        let has_api = self.api.is_known();
        let voters = status.voters().count();
        let has_served = status.confirmed || has_api && status.members.len() == 1;
        let running = status.voters().filter(|it| is_running(it, ports) || self.is_slow(it));
        let running = Vec::from_iter(running);
        // A voter that answers, and says that it has no quorum, settles the question.
        let is_only_slow = running.iter().any(|it| self.is_slow(it))
            && !running.iter().any(|it| matches!(it.health, Health::Failing(_)));
        let may_have_quorum =
            running.len() >= quorum::majority(voters) && (has_api || voters == 1 || is_only_slow);
        if voters == 1 && has_served {
            if let Fact::Known(etcd) = &mut self.etcd {
                etcd.status.confirmed = true;
                for probed in etcd.status.members.iter_mut().filter(|it| !it.member.learner) {
                    probed.health = Health::Healthy;
                }
            }
        } else if !status.confirmed && may_have_quorum {
            let names = list(running.iter().map(|probed| probed.member.label()));
            self.etcd = Fact::Unknown(format!("it runs on {names}, but did not answer in time"));
        }
        self
    }
}
