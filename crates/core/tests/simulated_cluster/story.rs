//! Makes up a cluster, and a command to run on it.

use std::time::Duration;

use fastrand::Rng;
use kubetide_core::etcd::EtcdUrl;
use kubetide_core::planner::remove::{Remove, Traces};
use kubetide_core::step::Overrides;

use crate::etcd::Lock;
use crate::host::Host;
use crate::support;
use crate::world::{Registration, World};

const WORKER: u8 = 21;
const SPARE: u8 = 30;

#[derive(Clone, Debug)]
pub enum Command {
    /// `here` is on the departing host.
    Remove {
        word: String,
        flags: Remove,
        here: bool,
    },
    Reset {
        abandon_etcd: bool,
        destroy_cluster: bool,
    },
    Join {
        replace_dead: bool,
    },
}

#[derive(Clone, Debug)]
pub struct Story {
    pub command: Command,
    /// The machine that is to come or go, and its name.
    pub machine: u8,
    pub name: String,
}

pub fn invent(random: &mut Rng) -> (World, Story) {
    let mut world = cluster(random);
    let peer = random.choice(&world.etcd.peers).expect("there is a member").clone();
    let (mut machine, mut name) = (peer.machine, format!("cp{}", peer.machine));
    let is_worker = peer.name.is_empty() || random.u8(..8) == 0;
    let command = match random.u8(..7) {
        0 | 1 => {
            let mut words = vec![support::address(machine).to_string(), peer.id.to_string()];
            words.extend((!peer.name.is_empty()).then_some(peer.name));
            if random.u8(..8) == 0 {
                (machine, name, words) = (WORKER, "w1".into(), vec!["w1".into()]);
            }
            let powered_off = world.off_since.contains_key(&machine) && random.bool();
            let flags = Remove {
                overrides: Overrides { powered_off, ..Overrides::default() },
                keep_node: machine != WORKER && random.u8(..6) == 0,
            };
            world.host = Host::blank("workstation", SPARE);
            let word = random.choice(words).expect("there is a word");
            Command::Remove { word, flags, here: false }
        }
        2..=4 if is_worker => {
            (machine, name) = (WORKER, "w1".into());
            world.host = Host::worker(&name, machine);
            Command::Reset { abandon_etcd: false, destroy_cluster: false }
        }
        kind @ 2..=4 => {
            world.host = Host::control_plane(&name, machine, peer.id);
            world.host.etcd_crashes = !peer.running;
            world.host.known_members = world.etcd.peers.iter().map(|it| it.member()).collect();
            world.off_since.remove(&machine);
            let flag = random.u8(..8);
            if kind == 2 {
                Command::Remove { word: name.clone(), flags: Remove::default(), here: true }
            } else {
                Command::Reset { abandon_etcd: flag == 0, destroy_cluster: flag == 1 }
            }
        }
        _ => {
            if peer.running {
                machine = SPARE;
            }
            if peer.running || random.bool() {
                name = "new".into();
            }
            world.host = Host::blank(&name, machine);
            Command::Join { replace_dead: random.bool() }
        }
    };
    world.settle();
    (world, Story { command, machine, name })
}

fn cluster(random: &mut Rng) -> World {
    let mut world = World { now: Duration::from_secs(1000), ..World::default() };
    let mortality = random.u8(..6);
    for machine in 1..=random.u8(1..=7) {
        let peer = world.etcd.add(machine);
        peer.learner = machine > 1 && random.u8(..8) == 0;
        peer.running = random.u8(..10) >= mortality;
        let has_started = peer.running || !peer.learner || random.bool();
        if has_started {
            peer.name = format!("cp{machine}");
        }
        let peer = peer.clone();
        if peer.learner && random.bool() {
            world.etcd.joining = Some(EtcdUrl::peer(support::address(machine)));
        }
        // Now and then only the member is down, and its kubelet goes on reporting.
        if !peer.running && random.u8(..5) > 0 {
            world.off_since.insert(machine, world.now - Duration::from_secs(random.u64(..120)));
        }
        world.endpoints.extend((!peer.learner).then(|| support::address(machine)));
        if has_started {
            register(&mut world, random, &peer.name, machine);
        }
    }
    register(&mut world, random, "w1", WORKER);
    world.etcd.leader = random.choice(&world.etcd.peers).map(|peer| peer.id);
    world.etcd.lock = if random.u8(..5) == 0 { Lock::Rival } else { Lock::Free };
    world
}

/// Some Nodes have been deleted with kubectl.
fn register(world: &mut World, random: &mut Rng, name: &str, machine: u8) {
    let node = (random.u8(..8) > 0).then(|| support::node(name, machine, machine != WORKER));
    let controller = if random.u8(..4) == 0 { "StatefulSet" } else { "ReplicaSet" };
    let traces = Traces {
        pods: vec![support::pod("web", Some(controller)), support::pod("cni", Some("DaemonSet"))],
        has_lease: true,
        has_status_entry: machine != WORKER && random.bool(),
        has_agent_entry: false,
    };
    world.nodes.insert(name.into(), Registration { machine, node, traces });
}
