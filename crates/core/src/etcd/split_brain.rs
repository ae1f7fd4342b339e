//! Two etcd clusters with the same keys: a recovered one, and the one that it replaced.
//!
//! Only a recovery's own record says which is which. Revisions and ages do not, since someone may
//! have restored etcd by hand, and stopping the wrong cluster would be an outage.

use std::collections::BTreeSet;
use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::ClusterId;
use crate::base::words::some_of;
use crate::{Problem, problem};

/// What `recover` and `restore` leave in the new etcd.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RecoveryRecord {
    pub format_version: u32,
    pub cluster: ClusterId,
    pub at: Timestamp,
    /// Every earlier cluster that its data has been in.
    pub replaces: BTreeSet<ClusterId>,
    /// The hosts that may still have one of those.
    pub lost: BTreeSet<IpAddr>,
    /// When the archive was taken, if this was a restore.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub archive: Option<Timestamp>,
}

impl RecoveryRecord {
    pub const KEY: &str = "/kubetide/recovery";

    /// With what the record of the recovery before it, which came with the data, adds.
    #[must_use]
    pub fn after(mut self, earlier: Option<Self>) -> Self {
        if let Some(Self { cluster, replaces, lost, .. }) = earlier {
            self.replaces.extend(replaces.into_iter().chain([cluster]));
            self.lost.extend(lost);
        }
        self.replaces.remove(&self.cluster);
        self
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdCluster {
    pub id: ClusterId,
    pub record: Option<RecoveryRecord>,
}

impl EtcdCluster {
    /// A snapshot that is restored by hand brings along a record that is not about it.
    pub fn own_record(&self) -> Option<&RecoveryRecord> {
        self.record.as_ref().filter(|record| record.cluster == self.id)
    }

    pub fn supersedes(&self, other: &Self) -> bool {
        let Some(own) = self.own_record() else { return false };
        // Of two recoveries of one cluster, the later was told that the earlier's host was off.
        let is_later = |theirs: &RecoveryRecord| {
            !theirs.replaces.is_disjoint(&own.replaces)
                && !theirs.replaces.contains(&self.id)
                && (own.at, self.id) > (theirs.at, other.id)
        };
        own.replaces.contains(&other.id) || other.own_record().is_some_and(is_later)
    }
}

/// What another cluster is to this host's. The most serious comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Relation {
    Successor,
    Unknown,
    Predecessor,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SplitBrain {
    /// This host's cluster.
    pub cluster: ClusterId,
    pub other: Relation,
    /// Where the other cluster was seen.
    pub addresses: BTreeSet<IpAddr>,
}

impl SplitBrain {
    /// `seen` is what answers at each address where a member of `own` is, or once was.
    pub fn find(own: &EtcdCluster, seen: &[(IpAddr, EtcdCluster)]) -> Option<Self> {
        let was_lost = |at| own.own_record().is_some_and(|record| record.lost.contains(at));
        let related = seen.iter().filter(|(_, it)| it.id != own.id).filter_map(|(at, other)| {
            let relation = match (other.supersedes(own), own.supersedes(other)) {
                (true, _) => Relation::Successor,
                (_, true) => Relation::Predecessor,
                // A lost host may have gone to an unrelated cluster under the same CA.
                _ if was_lost(at) => return None,
                _ => Relation::Unknown,
            };
            Some((relation, *at))
        });
        let related = Vec::from_iter(related);
        let (other, _) = *related.iter().min()?;
        let addresses = related.iter().filter(|(it, _)| *it == other).map(|(_, at)| *at).collect();
        Some(Self { cluster: own.id, other, addresses })
    }

    pub fn is_superseded(&self) -> bool {
        self.other == Relation::Successor
    }

    /// Whether this host's cluster is known to be the one that goes on.
    pub fn is_current(&self) -> bool {
        self.other == Relation::Predecessor
    }

    pub fn problem(&self) -> Problem {
        const RESET: &str = "kubetide reset --abandon-etcd";
        let there = some_of(&self.addresses);
        match self.other {
            Relation::Successor => problem!(
                SplitBrain,
                "split brain: this host is in the old cluster, which a recovery on {there} has replaced"
            )
            .detail("nothing that is written here reaches the recovered cluster")
            .next(format!("take this host out, with its data set aside: {RESET}")),
            Relation::Predecessor => problem!(
                SplitBrain,
                "split brain: the old cluster, which this one has replaced, still has etcd on {there}"
            )
            .detail("an agent there stops its API server; without one it may serve stale data")
            .next(format!("on each of those hosts, run: {RESET}")),
            Relation::Unknown => {
                problem!(SplitBrain, "split brain: the etcd on {there} is of another cluster than this host's")
                    .detail("it has the same keys, and nothing shows which of the two is the newer")
                    .next(format!("choose one to keep; on each host of the other, run: {RESET}"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(machine: u8) -> IpAddr {
        [198, 18, 0, machine].into()
    }

    fn plain(id: u64) -> EtcdCluster {
        EtcdCluster { id: ClusterId(id), record: None }
    }

    fn recovered(id: u64, from: &EtcdCluster, second: i64) -> EtcdCluster {
        let record = RecoveryRecord {
            archive: None,
            format_version: 1,
            cluster: ClusterId(id),
            at: Timestamp::from_second(second).unwrap(),
            replaces: [from.id].into(),
            lost: [address(2)].into(),
        };
        EtcdCluster { id: ClusterId(id), record: Some(record.after(from.record.clone())) }
    }

    fn relation(own: &EtcdCluster, other: &EtcdCluster, at: u8) -> Option<Relation> {
        SplitBrain::find(own, &[(address(at), other.clone())]).map(|split| split.other)
    }

    #[test]
    fn both_sides_agree_on_which_cluster_goes_on() {
        let old = plain(1);
        let (first, rival) = (recovered(2, &old, 100), recovered(3, &old, 101));
        let with_a_slow_clock = recovered(4, &first, 50);
        for (stale, current) in [
            (&old, &first),
            (&first, &rival),
            (&first, &with_a_slow_clock),
            (&old, &with_a_slow_clock),
        ] {
            assert_eq!(relation(stale, current, 2), Some(Relation::Successor));
            assert_eq!(relation(current, stale, 2), Some(Relation::Predecessor));
        }
        assert_eq!(relation(&first, &first, 2), None);
    }

    #[test]
    fn no_cluster_is_superseded_without_a_record_that_says_so() {
        let first = recovered(2, &plain(1), 100);
        let by_hand = EtcdCluster { id: ClusterId(5), ..first.clone() };
        let unrelated = recovered(7, &plain(6), 200);
        for (one, other) in [(&plain(1), &plain(5)), (&by_hand, &first), (&first, &unrelated)] {
            assert_eq!(relation(one, other, 9), Some(Relation::Unknown));
            assert_eq!(relation(other, one, 9), Some(Relation::Unknown));
        }
        assert_eq!(relation(&first, &unrelated, 2), None, "a lost host has been reused");
    }
}
