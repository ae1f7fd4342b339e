//! Steps on this host's agent.

use std::path::PathBuf;

use super::{Summary, changes, destroys, waits};
use crate::agent::{BINARY_COPY, CREDENTIAL, Settings, UNIT};
use crate::kube::ApiAccess;

#[derive(Clone, Debug, PartialEq)]
pub enum AgentStep {
    CopyProgram,
    IssueCredential {
        admin: ApiAccess,
        ca_file: PathBuf,
        server: std::net::SocketAddr,
    },
    Start,
    /// Until it runs with these settings, and some agent holds the address.
    Await(Box<Settings>),
    /// Stops it, which hands the address over, and deletes its files.
    Remove,
}

impl AgentStep {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::CopyProgram => {
                changes("copy-program", format!("copy this binary to {BINARY_COPY}"))
            }
            Self::IssueCredential { .. } => {
                changes("create-agent-credential", format!("create {CREDENTIAL}"))
            }
            Self::Start => changes("start-agent", format!("enable and start {UNIT}")),
            Self::Await(settings) => {
                let address = settings.cluster.address().filter(|_| !settings.standby);
                let text = address.map_or("wait for the agent".into(), |address| {
                    format!("wait for the agent, and for {address} to have a holder")
                });
                waits("await-agent", text)
            }
            Self::Remove => {
                destroys("remove-agent", "the agent", format!("stop {UNIT}, and delete its files"))
            }
        }
    }
}
