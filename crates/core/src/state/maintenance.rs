//! What `maintain` remembers from one run to the next.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::config::maintenance::{Duty, Maintenance};
use crate::{Code, Problem};

pub const RECORD: &str = "/var/lib/kubetide/maintenance.json";
/// A duty that restarts things or moves gigabytes must not fail once a minute.
const PAUSE: SignedDuration = SignedDuration::from_mins(10);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MaintenanceRecord {
    /// Tells a host that was reset and joined again apart, as in the record.
    pub kubelet_keys_created: Option<Timestamp>,
    /// As last read, for when the API is down.
    pub settings: Maintenance,
    pub last_success: BTreeMap<Duty, Timestamp>,
    pub failures: BTreeMap<Duty, DutyFailure>,
    /// Certificates that may be new on the disk, and not yet in use.
    pub renewing: BTreeSet<String>,
    /// When the first attempt to renew those began.
    pub renewing_since: Option<Timestamp>,
    /// A run may have kept a node from the floating address.
    pub is_defragmenting: bool,
    pub boot: Option<Boot>,
    /// A digest of the annotations that the Node was last given.
    pub published: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DutyFailure {
    pub at: Timestamp,
    pub problem: Problem,
}

/// When this boot began, by the clock. That stays the same unless the clock is set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Boot {
    pub id: String,
    pub at: Timestamp,
}

impl MaintenanceRecord {
    /// Whether the timer leaves a duty alone for now. One that waits for other hosts is not left.
    pub fn is_pausing(&self, duty: Duty, now: Timestamp) -> bool {
        self.failures.get(&duty).is_some_and(|DutyFailure { at, problem }| {
            at.duration_until(now).abs() < PAUSE
                && !matches!(
                    problem.code,
                    Code::QuorumLost | Code::CertificateExpired | Code::ClockSkew
                )
        })
    }
}
