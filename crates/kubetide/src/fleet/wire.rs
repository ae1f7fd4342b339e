//! What passes between the workstation and `kubetide host serve`: a line of JSON each way on the
//! standard streams, and progress events on standard error. An empty line says "still here".

use std::time::Duration;

use kubetide_core::config::LiveConfig;
use kubetide_core::fleet::objects::Manifest;
use kubetide_core::names::HostPort;
use kubetide_core::step::ClusterOrder;
use kubetide_core::{Problem, Secret};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The host's first line.
pub const HELLO: &str = concat!("kubetide ", env!("CARGO_PKG_VERSION"));
pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// After this long without a heartbeat, the host gives the lock up.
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
    /// Where the API server is that answers at this endpoint.
    Trace(HostPort),
    Survey(Vec<Manifest>),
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

#[derive(Serialize, Deserialize)]
pub struct Reply {
    pub result: Result<Value, Vec<Problem>>,
    pub warnings: Vec<String>,
}
