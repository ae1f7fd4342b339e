//! One phase of `init`, `join` or `reset`, run by itself.
//!
//! A phase leaves no record and keeps its journal in memory, so the host is afterwards as kubeadm's
//! phase would have left it. It may be repeated, on a live node too.

use std::collections::BTreeSet;
use std::fmt;

use jiff::Timestamp;

use crate::plan::is_within;
use crate::state::{Intent, Journal, Once, Stored};

/// The phase of the steps on kubetide's own record.
pub const RECORD: &str = "record";
pub const PREFLIGHT: &str = "preflight";

/// Such as `certs/ca`, or `certs` for all below it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Phase(pub &'static str);

impl Phase {
    /// Whether it writes keys and credentials, and needs nothing else of the host.
    pub fn only_makes_keys(self) -> bool {
        ["certs", "kubeconfig"].contains(&self.group())
    }

    pub fn group(self) -> &'static str {
        self.0.split('/').next().unwrap_or_default()
    }

    pub fn includes(self, phase: &str) -> bool {
        is_within(phase, self.0)
    }

    /// What to skip so that only this phase runs, and with it `also`.
    pub fn others(self, all: &[&str], also: &[&str]) -> Vec<String> {
        let others = all.iter().filter(|phase| !self.includes(phase) && !also.contains(phase));
        others.chain(&[RECORD]).map(ToString::to_string).collect()
    }

    /// What stands in for the host's record and journal. Preflight judges a host on which nothing
    /// has begun, for as long as it has done nothing itself.
    pub fn stored(self, done: BTreeSet<Once>, has_acted: bool) -> Stored {
        // From so far back, any report of the kubelet's counts.
        let journal = Journal { done, ..Journal::new(Timestamp::UNIX_EPOCH, Intent::Join) };
        Stored { record: None, journal: (self.0 != PREFLIGHT || has_acted).then_some(journal) }
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0)
    }
}
