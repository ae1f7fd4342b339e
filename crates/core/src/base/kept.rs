//! What an operation leaves alone.

use serde::{Deserialize, Serialize};

/// Something that an operation leaves alone, and the reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Kept {
    pub what: String,
    pub why: String,
    /// It may be the cluster's after all, so the operator should look.
    pub in_doubt: bool,
}

impl Kept {
    pub fn new(what: impl ToString, why: impl Into<String>) -> Self {
        Self { what: what.to_string(), why: why.into(), in_doubt: false }
    }

    pub fn in_doubt(what: impl ToString, why: impl Into<String>) -> Self {
        Self { in_doubt: true, ..Self::new(what, why) }
    }
}
