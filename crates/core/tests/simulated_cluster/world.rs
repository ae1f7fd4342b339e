//! The cluster and the hosts as they really are, and what happens to them without any command.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use kubetide_core::facts::Node;
use kubetide_core::kube::Component;
use kubetide_core::planner::remove::Traces;

use crate::etcd::{Etcd, Peer};
use crate::host::{Host, Worth};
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
    pub nodes: Arc<BTreeMap<String, Arc<Registration>>>,
    /// What the `kubernetes` Service lists. Nothing lapses here.
    pub endpoints: BTreeSet<IpAddr>,
    /// One for each operation. Any other machine is only a member and a Node.
    pub hosts: Vec<Host>,
    pub now: Duration,
    /// When each machine that is off lost power.
    pub off_since: BTreeMap<u8, Duration>,
    /// The machines that have died by themselves, in order.
    pub deaths: Vec<u8>,
}

impl World {
    /// Lets the hosts' members and the election catch up with a change.
    pub fn settle(&mut self) {
        let Self { etcd, hosts, .. } = self;
        for host in hosts.iter_mut() {
            let own = etcd.peers.iter().position(|peer| peer.machine == host.machine);
            let Some(own) = own else { continue };
            let container = host.kubelet.pod(Component::Etcd).container.clone();
            let is_new = etcd.peers[own].name.is_empty() && host.data().is_none();
            if is_new && container.as_ref().is_some_and(|it| admits(etcd, &it.manifest)) {
                etcd.peers[own].name = host.name.clone();
                host.member = Some(etcd.peers[own].id);
                host.put(Worth::Precious, "/var/lib/etcd", "member");
            }
            let peer = &mut etcd.peers[own];
            peer.running = container.is_some() && host.data() == Some(peer.id);
        }
        etcd.elect();
        for host in hosts {
            let own = host.member.and_then(|id| etcd.peer(id));
            if own.is_some_and(|peer| peer.running) && *host.known_members != etcd.peers {
                host.known_members = etcd.peers.clone().into();
            }
            host.has_left =
                own.is_none_or(|peer| peer.learner) && (host.has_left || etcd.has_quorum());
        }
    }

    pub fn ready_apis(&self) -> BTreeSet<IpAddr> {
        let ready = self.etcd.voters().filter(|peer| self.has_ready_api(peer.machine));
        ready.map(|peer| support::address(peer.machine)).collect()
    }

    /// Whether the component passes its probe.
    pub fn is_healthy(&self, host: usize, component: Component) -> bool {
        let host = &self.hosts[host];
        match component {
            Component::Etcd => self.serves(host.machine),
            Component::ApiServer => self.has_ready_api(host.machine),
            _ => host.kubelet.pod(component).container.is_some(),
        }
    }

    pub fn silence_of(&self, machine: u8) -> Duration {
        self.off_since.get(&machine).map_or(Duration::ZERO, |since| self.now - *since)
    }

    /// A machine dies or comes back, or the lock lapses under its holder.
    pub fn disturb(&mut self, random: &mut Rng) -> Option<String> {
        // With a second run to take it, a lapse between the check and the stop defeats any lease.
        if self.hosts.len() == 1 && random.u8(..5) == 0 {
            self.etcd.lock.holders.clear();
            return Some("the lock lapses".into());
        }
        let others = self.etcd.peers.iter().filter(|peer| self.host_at(peer.machine).is_none());
        let others = Vec::from_iter(others.map(|peer| (peer.machine, peer.running)));
        let (machine, was_running) = random.choice(others)?;
        self.switch(machine, !was_running);
        Some(format!("machine {machine} {}", if was_running { "dies" } else { "comes back" }))
    }

    pub fn reboot(&mut self, host: usize) {
        self.hosts[host].kubelet.restart();
        self.hosts[host].kubelet.sync_all();
        self.settle();
    }

    /// The rival goes, if the others can do without it, and gives up the lock.
    pub fn let_rival_finish(&mut self, target: u8) {
        let is_bystander =
            |peer: &&Peer| peer.machine != target && self.host_at(peer.machine).is_none();
        let rival = self.etcd.voters().filter(is_bystander).find(|peer| peer.running);
        let mut without = self.etcd.clone();
        rival.into_iter().for_each(|rival| without.remove(rival.id));
        if without.has_quorum() {
            self.etcd = without;
        }
        self.etcd.lock.holders.clear();
        self.settle();
    }

    /// What an operator does about a refusal: brings back all that can come back, and clears
    /// away other machines' learners.
    pub fn repair(&mut self, target: u8) {
        self.etcd.peers.retain(|peer| !peer.learner || peer.machine == target);
        let machines = self.nodes.values().map(|it| it.machine);
        for machine in Vec::from_iter(machines.filter(|it| self.host_at(*it).is_none())) {
            self.switch(machine, true);
        }
        for host in 0..self.hosts.len() {
            self.hosts[host].kubelet.etcd_crashes = false;
            self.reboot(host);
        }
    }

    /// All that a command could change, but for the lock.
    pub fn state(&self) -> impl PartialEq + std::fmt::Debug + use<> {
        (self.etcd.peers.clone(), self.etcd.leader, self.nodes.clone(), self.hosts.clone())
    }

    fn switch(&mut self, machine: u8, on: bool) {
        if on {
            self.off_since.remove(&machine);
        } else {
            self.off_since.insert(machine, self.now);
            self.deaths.push(machine);
        }
        for peer in self.etcd.peers.iter_mut().filter(|peer| peer.machine == machine) {
            peer.running = on && !peer.name.is_empty();
        }
        self.settle();
    }

    fn host_at(&self, machine: u8) -> Option<&Host> {
        self.hosts.iter().find(|host| host.machine == machine)
    }

    fn serves(&self, machine: u8) -> bool {
        self.etcd.at(machine).is_some_and(|peer| peer.running) && self.etcd.has_quorum()
    }

    fn has_ready_api(&self, machine: u8) -> bool {
        let runs = |host: &Host| host.kubelet.pod(Component::ApiServer).container.is_some();
        self.host_at(machine).is_none_or(runs) && self.serves(machine)
    }
}

/// A new member starts only if it was told of exactly the members that there are.
fn admits(etcd: &Etcd, manifest: &str) -> bool {
    let urls = etcd.peers.iter().map(|peer| peer.member().peer_urls[0].to_string());
    etcd.has_quorum() && BTreeSet::from_iter(urls) == manifest.lines().map(String::from).collect()
}
