//! Where two portraits differ, apart from where they are meant to.

use std::collections::BTreeSet;

use super::portrait::Portrait;

/// The end of a trait's name, kubeadm's value and kubetide's.
pub type Deliberate = (&'static str, &'static str, &'static str);
pub const ABSENT: &str = "<absent>";

pub struct Judge {
    deliberate: &'static [Deliberate],
    seen: BTreeSet<Deliberate>,
}

impl Judge {
    pub fn new(deliberate: &'static [Deliberate]) -> Self {
        Self { deliberate, seen: BTreeSet::new() }
    }

    /// A paragraph for each difference that is not listed.
    pub fn unexpected(&mut self, theirs: &Portrait, ours: &Portrait) -> String {
        let mut unexpected = String::new();
        for name in theirs.keys().chain(ours.keys()).collect::<BTreeSet<_>>() {
            let [left, right] =
                [theirs, ours].map(|portrait| portrait.get(name).map_or(ABSENT, String::as_str));
            let listed =
                |(end, was, is): &&Deliberate| name.ends_with(end) && (*was, *is) == (left, right);
            if let Some(difference) = self.deliberate.iter().find(listed) {
                self.seen.insert(*difference);
            } else if left != right {
                unexpected += &format!("{name}\n  kubeadm:  {left}\n  kubetide: {right}\n");
            }
        }
        unexpected
    }

    /// The listed differences that no comparison has shown.
    pub fn unseen(&self) -> Vec<Deliberate> {
        self.deliberate.iter().filter(|listed| !self.seen.contains(listed)).copied().collect()
    }
}
