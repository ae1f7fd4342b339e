//! What passes between the workstation and `kubetide host serve`: a line of JSON each way on the
//! standard streams, and progress events on standard error. An empty line, either way, is a
//! heartbeat.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use kubetide_core::bundle::Located;
use kubetide_core::config::LiveConfig;
use kubetide_core::fleet::HostFile;
use kubetide_core::fleet::Preparation;
use kubetide_core::fleet::objects::Manifest;
use kubetide_core::fleet::rotation::Rotated;
use kubetide_core::health::drift::ManualEdit;
use kubetide_core::kube::{HostPort, NodeName};
use kubetide_core::step::{ClusterOrder, Overrides};
use kubetide_core::{Kept, Problem, Secret};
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
    /// What preparing the host would take.
    Needs(Box<Preparation>),
    /// The part's bytes follow the line. The reply says where the host has put them.
    Receive(Located),
    /// Preflight, given a file for `join` and what the cluster will store by then.
    Check {
        file: Secret,
        config: LiveConfig,
        peers: Peers,
    },
    /// The addresses of the API servers behind this endpoint.
    Trace(HostPort),
    /// Whether anything accepts a connection there.
    Probe(HostPort),
    DescribeCluster(Vec<Manifest>),
    /// The pods that would block the removal or drain of these nodes.
    Blockers(Vec<(NodeName, Overrides)>),
    JoinCredentials {
        for_control_plane: bool,
    },
    AdminConf,
    Install,
    /// A command of kubetide's. Secrets go into `input`.
    Run {
        args: Vec<String>,
        input: Secret,
    },
    /// One that reports. The reply is what it has printed, whatever its exit code.
    Capture(Vec<String>),
    Perform(ClusterOrder),
    AddFiles {
        files: Vec<HostFile>,
        replaces: bool,
    },
    /// Of those of these files that the host has.
    Stamps(Vec<PathBuf>),
    NewKeys(Rotated),
    /// What may still need the key that was in use until then.
    OldUsers(Rotated, Timestamp),
    NeedsReboot,
    BootId,
    /// Deletes what has been received.
    Discard,
    /// `backup` with these flags, into a file of this name or else a new one. The reply is its name.
    TakeBackup {
        name: Option<String>,
        flags: Vec<String>,
    },
    /// The next bytes of that backup, in base64. None are left once the reply is empty.
    ReadBackup,
}

/// What a new control plane must have in common with those that there are.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Peers {
    pub manual_edits: Vec<ManualEdit>,
    pub encryption_digests: BTreeSet<String>,
}

/// The part of a command's JSON result that is passed on to the operator.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Leftovers {
    pub kept: Vec<Kept>,
    pub reboot_reasons: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Reply {
    pub result: Result<Value, Vec<Problem>>,
    pub warnings: Vec<String>,
}

/// The input of `host prepare`.
#[derive(Serialize, Deserialize)]
pub struct Delivery {
    pub order: Preparation,
    pub parts: Vec<Located>,
}
