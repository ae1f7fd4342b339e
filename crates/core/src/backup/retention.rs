//! Which of a directory's archives may be deleted, and which one to restore.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::time::Duration;

use jiff::Timestamp;

use super::{Completeness, Kind, Metadata, Series};
use crate::etcd::ClusterId;
use crate::kube::CaPin;
use crate::{Fact, Kept, Problem, problem};

/// A directory's files by name. One is unknown if it is no sound archive.
pub type Listing = BTreeMap<String, Fact<Metadata>>;

#[derive(Clone, Debug, PartialEq)]
pub struct Retention {
    pub series: Series,
    pub ca: CaPin,
    /// It counts as one of those that are kept, even if the clock has gone back.
    pub newest: String,
    pub created: Timestamp,
    pub keep: NonZeroUsize,
    pub keep_for: Duration,
}

impl Retention {
    /// Sorts a directory's files into those to delete and those that only look as if they could be.
    /// A name alone is no evidence: the host may once have been in another cluster, of which that
    /// archive is the last copy. `newest` and `etcd` are of the new archive.
    pub fn judge(
        &self,
        found: &Listing,
        newest: &Completeness,
        etcd: Option<ClusterId>,
    ) -> (Vec<String>, Vec<Kept>) {
        let (mut ours, mut others) = (Vec::new(), Vec::new());
        let is_shared = self.series.kind == Kind::Scheduled;
        for (name, metadata) in
            found.iter().filter(|(name, _)| **name != self.newest && self.series.names(name))
        {
            let why = match metadata {
                Fact::Known(it) if it.ca != self.ca => Some("it is another cluster's".into()),
                Fact::Known(it) if it.node != self.series.node && !is_shared => {
                    Some("it is another node's".into())
                }
                // A restored copy has the same CA and the same bucket as its original.
                Fact::Known(it) if it.etcd_cluster != etcd && is_shared => {
                    Some("it is of a copy of this cluster, or from before a recovery".into())
                }
                Fact::Known(it) => {
                    let why = newest.shortfall(&it.completeness);
                    let is_as_whole = it.completeness.shortfall(newest).is_none();
                    ours.extend(why.is_none().then_some((is_as_whole, it.created, name)));
                    why
                }
                Fact::Unknown(reason) => Some(reason.clone()),
                Fact::Absent => None,
            };
            others.extend(why.map(|why| Kept::new(self.series.dir.join(name), why)));
        }
        // Those that hold less than the newest go first, whatever their age.
        ours.sort();
        ours.truncate(ours.len().saturating_sub(self.keep.get() - 1));
        ours.retain(|(_, created, _)| {
            created.duration_until(self.created).unsigned_abs() >= self.keep_for
        });
        (ours.into_iter().map(|(.., name)| name.clone()).collect(), others)
    }
}

/// The name of the archive that a directory stands for in a restore.
pub fn newest(found: &Listing) -> Result<&String, Problem> {
    let known = found.iter().filter_map(|(name, it)| Some((name, it.known()?)));
    let whole = Vec::from_iter(known.filter(|(_, it)| it.revision.is_some()));
    let Some((name, latest)) = whole.iter().max_by_key(|(_, it)| it.created) else {
        return Err(problem!(NotFound, "it has no archive to restore"));
    };
    // A recovery or a new CA starts a new series after the old one.
    // A copy's runs beside its original's.
    let origin = |it: &Metadata| (it.ca.clone(), it.etcd_cluster);
    let (own, others): (Vec<_>, Vec<_>) =
        whole.iter().partition(|(_, it)| origin(it) == origin(latest));
    let first = own.iter().map(|(_, it): &&(&String, &Metadata)| it.created).min();
    let rivals = others.into_iter().filter(|(_, it)| {
        it.ca != latest.ca && it.etcd_cluster != latest.etcd_cluster || Some(it.created) > first
    });
    if let Some((rival, _)) = rivals.max_by_key(|(_, it)| it.created) {
        return Err(problem!(Conflict, "it has archives of several clusters")
            .detail(format!("the newest of one is {name}, and of another {rival}"))
            .next("name the archive"));
    }
    Ok(name)
}
