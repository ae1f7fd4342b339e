//! Whether a step cost etcd its quorum, and whether it was allowed to.

use crate::scenario::{Command, Operation, ResetFlag};
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Loss {
    SoleVoter,
    /// One of two healthy voters stopped, for a command that accepts the pause.
    AcceptedPause,
    /// By `--abandon-etcd` or `--destroy-cluster`, which take no lock, on this host or the other.
    Overridden,
    /// The quorum would have held, but for a machine that died after the last check.
    DeathAfterCheck,
    /// A known gap. A permit that finds no quorum lets its member stop, without the lock, and the
    /// quorum may come back before it does.
    QuorumAfterCheck,
    Forbidden,
}

/// The last time that a permit let a host's member stop.
#[derive(Clone, Copy)]
pub struct Check {
    deaths: usize,
    had_quorum: bool,
}

impl Check {
    pub fn of(world: &World) -> Self {
        Self { deaths: world.deaths.len(), had_quorum: world.etcd.has_quorum() }
    }
}

/// Of a change that `operation`, one of `all`, has made.
pub fn loss(
    operation: &Operation,
    all: &[Operation],
    check: Option<Check>,
    before: &World,
    after: &World,
) -> Option<Loss> {
    if !before.etcd.has_quorum() || after.etcd.has_quorum() {
        return None;
    }
    let voters = before.etcd.voters().count();
    let would_hold_with = |machines: &[u8]| {
        let mut etcd = after.etcd.clone();
        etcd.peers.iter_mut().for_each(|peer| peer.running |= machines.contains(&peer.machine));
        etcd.has_quorum()
    };
    let overrides =
        |it: &&Operation| it.has(ResetFlag::AbandonEtcd) || it.has(ResetFlag::DestroyCluster);
    let overridden = Vec::from_iter(all.iter().filter(overrides).map(|it| it.machine));
    let accepts_pause = matches!(operation.command, Command::Restart(it) if it.accepts_pause());
    Some(if voters != after.etcd.voters().count() {
        Loss::Forbidden
    } else if voters == 1 {
        Loss::SoleVoter
    } else if voters == 2 && accepts_pause {
        Loss::AcceptedPause
    } else if would_hold_with(&overridden) {
        Loss::Overridden
    } else if check.is_some_and(|check| would_hold_with(&after.deaths[check.deaths..])) {
        Loss::DeathAfterCheck
    } else if check.is_some_and(|check| !check.had_quorum) {
        Loss::QuorumAfterCheck
    } else {
        Loss::Forbidden
    })
}
