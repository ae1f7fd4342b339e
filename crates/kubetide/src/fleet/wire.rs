//! What passes between the workstation and `kubetide host serve`: a line of JSON each way on the
//! standard streams, and progress events on standard error. An empty line, either way, says
//! "still here".

use std::time::Duration;

use kubetide_core::config::LiveConfig;
use kubetide_core::fleet::objects::Manifest;
use kubetide_core::names::{HostPort, NodeName};
use kubetide_core::plan::Kept;
use kubetide_core::step::{ClusterOrder, Overrides};
use kubetide_core::{Problem, Secret};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The host's first line.
pub const HELLO: &str = concat!("kubetide ", env!("CARGO_PKG_VERSION"));
pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// After this long without a heartbeat, the other end counts as gone.
pub const SILENCE: Duration = Duration::from_secs(15);

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Until the connection ends.
    Lock {
        holder: String,
    },
    Describe,
    /// Preflight, given a file for `join` and what the cluster will store by then.
    Check {
        file: Secret,
        config: LiveConfig,
    },
    /// Where the API servers are that answer at this endpoint.
    Trace(HostPort),
    Survey(Vec<Manifest>),
    /// What the pods of these nodes would have their removal or their drain refuse.
    Blockers(Vec<(NodeName, Overrides)>),
    Ticket {
        for_control_plane: bool,
    },
    AdminConf,
    Install,
    /// A command of kubetide's. Secrets go into `input`.
    Run {
        args: Vec<String>,
        input: Secret,
    },
    Perform(ClusterOrder),
}

/// The part of a command's JSON result that the operator must hear of.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Remains {
    pub kept: Vec<Kept>,
    pub reboot_reasons: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Reply {
    pub result: Result<Value, Vec<Problem>>,
    pub warnings: Vec<String>,
}
