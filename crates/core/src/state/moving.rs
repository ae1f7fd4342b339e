//! What `address set` remembers while the host's files no longer say where it was.

use std::collections::BTreeSet;
use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Move {
    /// Tells a host that was reset and joined again apart, as in the record.
    pub kubelet_keys_created: Option<Timestamp>,
    pub from: BTreeSet<IpAddr>,
    /// The cluster's clients used the old address.
    pub was_endpoint: bool,
}
