//! The cluster and the host as they really are, and what happens to them without any command.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use fastrand::Rng;
use kubetide_core::facts::Node;
use kubetide_core::planner::remove::Traces;

use crate::etcd::{Etcd, Lock, Peer};
use crate::host::{self, API_SERVER, ETCD, Host, Worth};
use crate::support;

/// What the API holds under one name.
#[derive(Clone, Debug, PartialEq)]
pub struct Registration {
    pub machine: u8,
    pub node: Option<Node>,
    pub traces: Traces,
}

#[derive(Clone, Debug, Default)]
pub struct World {
    pub etcd: Etcd,
    pub nodes: BTreeMap<String, Registration>,
    /// What the `kubernetes` Service lists. Nothing lapses here.
    pub endpoints: BTreeSet<IpAddr>,
    pub host: Host,
    pub now: Duration,
    /// When each machine that is off lost power.
    pub off_since: BTreeMap<u8, Duration>,
    /// A quorum has existed at a moment when the host's member was no voter.
    pub has_left: bool,
}

impl World {
    /// Lets the kubelet, the host's etcd and the election catch up with a change.
    pub fn settle(&mut self) {
        let Self { etcd, host, .. } = self;
        host.start_static_pods();
        let runs = host.runs(ETCD) && !host.etcd_crashes;
        // A new member starts only if it was told of exactly the members that there are.
        let told = host.files.get(&host::manifest(ETCD)).map(|(_, text)| text.lines().collect());
        let urls = etcd.peers.iter().map(|peer| peer.member().peer_urls[0].to_string());
        let urls = Vec::from_iter(urls);
        let is_told = told == Some(BTreeSet::from_iter(urls.iter().map(String::as_str)));
        let may_start = runs && host.data().is_none() && is_told && etcd.has_quorum();
        if let Some(peer) = etcd.peers.iter_mut().find(|peer| peer.machine == host.machine) {
            if may_start && peer.name.is_empty() {
                peer.name = host.name.clone();
                host.member = Some(peer.id);
                host.put(Worth::Precious, "/var/lib/etcd", "member");
            }
            peer.running = runs && host.data() == Some(peer.id);
        }
        etcd.elect();
        let own = host.member.and_then(|id| etcd.peer(id));
        if own.is_some_and(|peer| peer.running) {
            host.known_members = etcd.peers.iter().map(Peer::member).collect();
        }
        self.has_left = own.is_none_or(|peer| peer.learner) && (self.has_left || etcd.has_quorum());
    }

    pub fn ready_apis(&self) -> BTreeSet<IpAddr> {
        let serves = |peer: &&Peer| {
            peer.running && (peer.machine != self.host.machine || self.host.runs(API_SERVER))
        };
        let ready = self.etcd.voters().filter(serves).filter(|_| self.etcd.has_quorum());
        ready.map(|peer| support::address(peer.machine)).collect()
    }

    pub fn silence_of(&self, machine: u8) -> Duration {
        self.off_since.get(&machine).map_or(Duration::ZERO, |since| self.now - *since)
    }

    /// Something that no command asked for.
    pub fn surprise(&mut self, random: &mut Rng) -> String {
        let others = self.etcd.peers.iter().filter(|peer| peer.machine != self.host.machine);
        let others = Vec::from_iter(others.map(|peer| (peer.machine, peer.running)));
        match random.choice(others).filter(|_| random.u8(..5) > 0) {
            Some((machine, was_running)) => {
                self.switch(machine, !was_running);
                format!("machine {machine} {}", if was_running { "dies" } else { "comes back" })
            }
            None => {
                self.etcd.lock = Lock::Free;
                "the lock lapses".into()
            }
        }
    }

    pub fn switch(&mut self, machine: u8, on: bool) {
        if on {
            self.off_since.remove(&machine);
        } else {
            self.off_since.insert(machine, self.now);
        }
        for peer in self.etcd.peers.iter_mut().filter(|peer| peer.machine == machine) {
            peer.running = on && !peer.name.is_empty();
        }
        self.settle();
    }

    pub fn reboot_host(&mut self) {
        self.host.kubelet_runs = true;
        self.settle();
    }

    /// The rival goes, if the others can do without it, and gives up the lock.
    pub fn let_rival_finish(&mut self, target: u8) {
        let is_bystander = |peer: &&Peer| ![target, self.host.machine].contains(&peer.machine);
        let rival = self.etcd.voters().filter(is_bystander).find(|peer| peer.running);
        let mut without = self.etcd.clone();
        rival.into_iter().for_each(|rival| without.remove(rival.id));
        if without.has_quorum() {
            self.etcd = without;
        }
    }

    /// What an operator does about a refusal: brings back all that can come back, and clears
    /// away other machines' learners.
    pub fn mend(&mut self, target: u8) {
        self.etcd.peers.retain(|peer| !peer.learner || peer.machine == target);
        let own = self.host.machine;
        let machines = self.nodes.values().map(|it| it.machine).filter(|machine| *machine != own);
        for machine in Vec::from_iter(machines) {
            self.switch(machine, true);
        }
        self.host.etcd_crashes = false;
        self.reboot_host();
    }

    /// All that a command could change, but for the lock.
    pub fn state(&self) -> impl PartialEq + std::fmt::Debug + use<> {
        (self.etcd.peers.clone(), self.etcd.leader, self.nodes.clone(), self.host.clone())
    }
}
