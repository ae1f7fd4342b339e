//! Makes up a cluster, and the commands to run on it.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use fastrand::Rng;
use kubetide_core::etcd::{EtcdUrl, TwoVoters};
use kubetide_core::planner::remove::{Remove, Traces};
use kubetide_core::step::Overrides;

use crate::etcd::Peer;
use crate::host::Host;
use crate::lock::Holder;
use crate::world::{Registration, World};
use crate::{fixtures, support};

const MOST_MEMBERS: u8 = 7;
const WORKER: u8 = MOST_MEMBERS + 1;
const SPARE: u8 = 30;

#[derive(Clone, Debug)]
pub struct Operation {
    pub kind: Kind,
    pub command: Command,
    /// Where it runs, among the world's hosts.
    pub host: usize,
    /// The machine that is to come, go or restart, and its name.
    pub machine: u8,
    pub name: String,
    /// In ticks, before its first run.
    pub delay: u32,
}

#[derive(Clone, Debug)]
pub enum Command {
    /// `here` is on the departing host.
    Remove {
        word: String,
        flags: Remove,
        here: bool,
    },
    Reset(Option<ResetFlag>),
    Join {
        replace_dead: bool,
    },
    Restart(Restart),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ResetFlag {
    AbandonEtcd,
    DestroyCluster,
    /// `--skip-phases=remove-etcd-member`.
    SkipEtcd,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Restart {
    /// One that `is_resumed` finds its attempt saved, which spares the rendering of manifests.
    Upgrade {
        two_voters: TwoVoters,
        is_resumed: bool,
    },
    Renew,
    Reconfigure,
    EtcdPhase,
    InstallKubelet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Remove,
    Reset,
    ResetSkippingEtcd,
    Join,
    UpgradeByApply,
    UpgradeByHand,
    Renew,
    Reconfigure,
    EtcdPhase,
    InstallKubelet,
}

/// The slower an operation's planner is in an unoptimised build, the rarer the operation.
pub const WEIGHTS: [(Kind, u32); 10] = [
    (Kind::Remove, 300),
    (Kind::Reset, 6),
    (Kind::ResetSkippingEtcd, 6),
    (Kind::Join, 240),
    (Kind::UpgradeByApply, 5),
    (Kind::UpgradeByHand, 5),
    (Kind::Renew, 180),
    (Kind::Reconfigure, 1),
    (Kind::EtcdPhase, 1),
    (Kind::InstallKubelet, 256),
];

impl Operation {
    pub fn has(&self, flag: ResetFlag) -> bool {
        matches!(self.command, Command::Reset(Some(own)) if own == flag)
    }
}

impl Restart {
    pub fn accepts_pause(self) -> bool {
        matches!(self, Self::EtcdPhase | Self::Upgrade { two_voters: TwoVoters::AcceptPause, .. })
    }
}

/// One change of membership, in a cluster that may be in any state.
pub fn single(random: &mut Rng) -> (World, Vec<Operation>) {
    let (size, mortality) = (random.u8(1..=MOST_MEMBERS), random.u8(..6));
    let mut world = cluster(random, size, 1, mortality, 8);
    world.etcd.lock.holders.extend((random.u8(..5) == 0).then_some(Holder::Rival));
    let peer = random.choice(&world.etcd.peers).expect("there is a member").clone();
    let is_worker = peer.name.is_empty() || random.u8(..8) == 0;
    let operation = match random.u8(..7) {
        0 | 1 => remove(&mut world, random, &peer),
        2..=4 if is_worker => {
            let host = Host::worker("w1", WORKER);
            on_host(&mut world, host, Kind::Reset, Command::Reset(None))
        }
        2 => remove_here(&mut world, &peer),
        3 | 4 => reset(&mut world, random, &peer),
        _ if peer.running => join(&mut world, random, "new", SPARE),
        _ => {
            let name = if random.bool() { "new".into() } else { format!("cp{}", peer.machine) };
            join(&mut world, random, &name, peer.machine)
        }
    };
    world.settle();
    (world, vec![operation])
}

/// Two operations on different machines. The first seeds go through every pair of kinds and start
/// both at once, since chance would seldom bring the rare ones together.
pub fn pair(random: &mut Rng, seed: u64) -> (World, Vec<Operation>) {
    let (seed, count) = (seed as usize, WEIGHTS.len());
    let is_listed = seed < count * count;
    let kinds = match WEIGHTS.get(seed / count) {
        Some((first, _)) => [*first, WEIGHTS[seed % count].0],
        None => [any_kind(random), any_kind(random)],
    };
    let voters = kinds.iter().filter(|kind| **kind != Kind::Join).count().max(1) as u8;
    let size = random.choice([1, 2, 3, 3, 3, 4, 5, MOST_MEMBERS]).expect("there are sizes");
    let mortality = random.choice([0, 0, 1, 3]).expect("there are rates");
    let mut world = cluster(random, size.max(voters), voters, mortality, 24);
    let mut peers = world.etcd.peers.clone().into_iter();
    let mut operations = kinds.map(|kind| {
        let world = &mut world;
        if kind == Kind::Join {
            let machine = SPARE + world.hosts.len() as u8;
            return join(world, random, &format!("new{machine}"), machine);
        }
        let peer = &peers.next().expect("each operation has a voter");
        let is_resumed =
            if is_listed { !kinds.contains(&Kind::Renew) } else { random.u8(..50) > 0 };
        let restart = match kind {
            Kind::Remove if random.u8(..50) == 0 => return remove_here(world, peer),
            Kind::Remove => return remove(world, random, peer),
            Kind::Reset => return reset(world, random, peer),
            Kind::ResetSkippingEtcd => {
                let command = Command::Reset(Some(ResetFlag::SkipEtcd));
                return on_member(world, control_plane(peer), peer, kind, command);
            }
            Kind::UpgradeByApply => Restart::Upgrade { two_voters: TwoVoters::Refuse, is_resumed },
            Kind::UpgradeByHand => {
                Restart::Upgrade { two_voters: TwoVoters::AcceptPause, is_resumed }
            }
            Kind::Renew => Restart::Renew,
            Kind::Reconfigure => Restart::Reconfigure,
            Kind::EtcdPhase => Restart::EtcdPhase,
            Kind::InstallKubelet => Restart::InstallKubelet,
            Kind::Join => unreachable!("it has no member yet"),
        };
        on_member(world, fixtures::host_for(restart), peer, kind, Command::Restart(restart))
    });
    if !is_listed {
        operations.iter_mut().for_each(|it| it.delay = random.u32(..=6));
    }
    world.settle();
    (world, operations.into())
}

fn any_kind(random: &mut Rng) -> Kind {
    let mut point = random.u32(..WEIGHTS.iter().map(|(_, weight)| weight).sum::<u32>());
    for (kind, weight) in WEIGHTS {
        let Some(rest) = point.checked_sub(weight) else { return kind };
        point = rest;
    }
    unreachable!("the point is less than the sum")
}

fn remove(world: &mut World, random: &mut Rng, peer: &Peer) -> Operation {
    let (mut machine, mut name) = (peer.machine, format!("cp{}", peer.machine));
    let mut words = vec![support::address(machine).to_string(), peer.id.to_string()];
    words.extend((!peer.name.is_empty()).then(|| peer.name.clone()));
    // Only the first operation, so that two never have the same target.
    if world.hosts.is_empty() && random.u8(..8) == 0 {
        (machine, name, words) = (WORKER, "w1".into(), vec!["w1".into()]);
    }
    let powered_off = world.off_since.contains_key(&machine) && random.bool();
    let flags = Remove {
        overrides: Overrides { powered_off, ..Overrides::default() },
        keep_node: machine != WORKER && random.u8(..6) == 0,
    };
    let word = random.choice(words).expect("there is a word");
    let host = Host::blank("workstation", SPARE + world.hosts.len() as u8);
    let command = Command::Remove { word, flags, here: false };
    Operation { machine, name, ..on_host(world, host, Kind::Remove, command) }
}

fn remove_here(world: &mut World, peer: &Peer) -> Operation {
    let command = Command::Remove { word: peer.name.clone(), flags: Remove::default(), here: true };
    on_member(world, control_plane(peer), peer, Kind::Remove, command)
}

fn reset(world: &mut World, random: &mut Rng, peer: &Peer) -> Operation {
    let flag = [ResetFlag::AbandonEtcd, ResetFlag::DestroyCluster].get(random.usize(..8)).copied();
    on_member(world, control_plane(peer), peer, Kind::Reset, Command::Reset(flag))
}

fn join(world: &mut World, random: &mut Rng, name: &str, machine: u8) -> Operation {
    let command = Command::Join { replace_dead: random.bool() };
    on_host(world, Host::blank(name, machine), Kind::Join, command)
}

fn control_plane(peer: &Peer) -> Host {
    static HOSTS: LazyLock<Vec<Host>> =
        LazyLock::new(|| (1..=MOST_MEMBERS).map(|it| Host::control_plane("", it)).collect());
    HOSTS[usize::from(peer.machine) - 1].clone()
}

/// A machine on which a command runs has power, so if its member is down, that is crashing.
fn on_member(
    world: &mut World,
    host: Host,
    peer: &Peer,
    kind: Kind,
    command: Command,
) -> Operation {
    let (name, known_members) = (peer.name.clone(), world.etcd.peers.clone().into());
    let mut host =
        Host { name, machine: peer.machine, member: Some(peer.id), known_members, ..host };
    host.kubelet.etcd_crashes = !peer.running;
    host.kubelet.sync_all();
    world.off_since.remove(&peer.machine);
    on_host(world, host, kind, command)
}

fn on_host(world: &mut World, host: Host, kind: Kind, command: Command) -> Operation {
    let (machine, name) = (host.machine, host.name.clone());
    world.hosts.push(host);
    Operation { kind, command, host: world.hosts.len() - 1, machine, name, delay: 0 }
}

/// The first `voters` members vote, and of the rest, one in `learner_rarity` does not. `mortality`
/// is out of 10.
fn cluster(random: &mut Rng, size: u8, voters: u8, mortality: u8, learner_rarity: u8) -> World {
    let mut world = World { now: Duration::from_secs(1000), ..World::default() };
    for machine in 1..=size {
        let peer = world.etcd.add(machine);
        peer.learner = machine > voters && random.u8(..learner_rarity) == 0;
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
            register(&mut world, random, machine);
        }
    }
    register(&mut world, random, WORKER);
    world.etcd.leader = random.choice(&world.etcd.peers).map(|peer| peer.id);
    world
}

fn register(world: &mut World, random: &mut Rng, machine: u8) {
    static ALL: LazyLock<Vec<Vec<Arc<Registration>>>> = LazyLock::new(|| {
        let variants = |machine| (0..64).map(|it| registration(machine, it).into()).collect();
        (1..=WORKER).map(variants).collect()
    });
    let chosen = random.choice(&ALL[usize::from(machine) - 1]).expect("there are variants");
    Arc::make_mut(&mut world.nodes).insert(name_of(machine), chosen.clone());
}

/// One Node in eight has been deleted with kubectl, and one in four has a StatefulSet's pod.
fn registration(machine: u8, variant: u8) -> Registration {
    let is_control_plane = machine != WORKER;
    let node = (variant >= 8).then(|| support::node(&name_of(machine), machine, is_control_plane));
    let controller = if variant % 8 < 2 { "StatefulSet" } else { "ReplicaSet" };
    let traces = Traces {
        pods: vec![support::pod("web", Some(controller)), support::pod("cni", Some("DaemonSet"))],
        has_lease: true,
        has_status_entry: is_control_plane && variant % 2 == 1,
        has_agent_entry: false,
    };
    Registration { machine, node, traces }
}

fn name_of(machine: u8) -> String {
    if machine == WORKER { "w1".into() } else { format!("cp{machine}") }
}
