//! The cluster's lock: a leased key in etcd.

use kubetide_core::etcd::LockState;

use crate::support;

/// In ticks: the real lease's ten seconds, less the two since its last renewal.
const LIFETIME: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holder {
    /// The run on this host.
    Run(usize),
    /// Nobody renews its lease.
    Stale { ticks_left: u8 },
    /// A control plane that is leaving, and is not simulated.
    Rival,
}

#[derive(Clone, Debug, Default)]
pub struct Lock {
    pub holders: Vec<Holder>,
    /// Everybody who asks is told that it holds the lock.
    pub is_broken: bool,
}

impl Lock {
    pub fn try_take(&mut self, host: usize) -> bool {
        let is_free = self.is_broken || self.holders.is_empty();
        self.holders.extend(is_free.then_some(Holder::Run(host)));
        is_free
    }

    pub fn release(&mut self, host: usize) {
        self.holders.retain(|holder| *holder != Holder::Run(host));
    }

    pub fn stop_renewing(&mut self, host: usize) {
        for holder in self.holders.iter_mut().filter(|holder| **holder == Holder::Run(host)) {
            *holder = Holder::Stale { ticks_left: LIFETIME };
        }
    }

    pub fn tick(&mut self) {
        self.holders.retain_mut(|holder| {
            let Holder::Stale { ticks_left } = holder else { return true };
            *ticks_left -= 1;
            *ticks_left > 0
        });
    }

    pub fn state_for(&self, host: usize) -> LockState {
        if self.holders.contains(&Holder::Run(host)) {
            LockState::Ours
        } else if self.is_broken || self.holders.is_empty() {
            LockState::Free
        } else {
            support::taken_lock()
        }
    }
}
