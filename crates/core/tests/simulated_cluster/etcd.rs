//! An etcd that accepts any change while it has quorum, as the real one does for a minute after a
//! voter loses power. It shares no arithmetic with the planners.

use kubetide_core::Fact;
use kubetide_core::etcd::{EtcdUrl, Health, LockState, Member, MemberId, MemberStatus, Probed};

use crate::lock::Lock;
use crate::support;

#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    pub id: MemberId,
    /// Empty until it has started.
    pub name: String,
    pub machine: u8,
    pub learner: bool,
    pub running: bool,
}

impl Peer {
    pub fn member(&self) -> Member {
        support::member(self.id, &self.name, self.machine, self.learner)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Etcd {
    pub peers: Vec<Peer>,
    pub leader: Option<MemberId>,
    pub lock: Lock,
    pub joining: Option<EtcdUrl>,
    last_id: u64,
}

impl Etcd {
    pub fn add(&mut self, machine: u8) -> &mut Peer {
        self.last_id += 1;
        let (id, index) = (MemberId(0xe0 + self.last_id), self.peers.len());
        self.peers.push(Peer { id, name: String::new(), machine, learner: true, running: false });
        &mut self.peers[index]
    }

    pub fn remove(&mut self, id: MemberId) {
        self.peers.retain(|peer| peer.id != id);
    }

    pub fn peer(&self, id: MemberId) -> Option<&Peer> {
        self.peers.iter().find(|peer| peer.id == id)
    }

    pub fn at(&self, machine: u8) -> Option<&Peer> {
        self.peers.iter().find(|peer| peer.machine == machine)
    }

    pub fn voters(&self) -> impl Iterator<Item = &Peer> {
        self.peers.iter().filter(|peer| !peer.learner)
    }

    pub fn has_quorum(&self) -> bool {
        self.voters().map(|peer| if peer.running { 1 } else { -1 }).sum::<i32>() > 0
    }

    /// A leader stays for as long as it can.
    pub fn elect(&mut self) {
        let fit = Vec::from_iter(self.voters().filter(|peer| peer.running).map(|peer| peer.id));
        let leader = self.leader.filter(|id| fit.contains(id)).or(fit.first().copied());
        self.leader = leader.filter(|_| self.has_quorum());
    }

    /// As the run on this host is told.
    pub fn status(&self, host: usize) -> Fact<MemberStatus> {
        if !self.peers.iter().any(|peer| peer.running) {
            return Fact::Unknown("no etcd member answers".into());
        }
        let confirmed = self.has_quorum();
        let probe = |peer: &Peer| {
            let health = match (peer.running, confirmed) {
                (true, true) => Health::Healthy,
                (true, false) => Health::Failing("it cannot reach a quorum".into()),
                (false, _) => Health::Unreachable("no answer".into()),
            };
            Probed { member: peer.member(), health }
        };
        let lock = if confirmed { self.lock.state_for(host) } else { LockState::Free };
        Fact::Known(MemberStatus {
            confirmed,
            lock,
            leader: self.leader,
            joining: self.joining.clone().filter(|_| confirmed),
            ..support::status(self.peers.iter().map(probe).collect())
        })
    }
}
