//! The agent on each control plane, which holds the floating address (VIP).

pub mod balancer;
pub mod election;
pub mod lease;
mod status;

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
pub use status::{Counters, Status};

use crate::config::AgentConfig;
use crate::kube::NodeName;

/// The name of its Lease, its ServiceAccount and its other cluster objects.
pub const NAME: &str = "kubetide-agent";
pub const UNIT: &str = "kubetide-agent.service";
pub const UNIT_FILE: &str = "/etc/systemd/system/kubetide-agent.service";
pub const SETTINGS_DIR: &str = "/etc/kubetide";
pub const SETTINGS: &str = "/etc/kubetide/agent.json";
pub const CREDENTIAL: &str = "/etc/kubetide/agent.conf";
/// What the agent has learned, so that a reboot does not bring a replaced cluster back.
pub const SUPERSEDED: &str = "/etc/kubetide/superseded.json";
/// Where the binary is copied if it runs from a place that may not last. It is deleted with
/// the agent, so its name is not one that an operator's own installation would have.
pub const BINARY_COPY: &str = "/opt/kubetide/bin/kubetide-agent";
pub const STATUS_ADDRESS: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 10280);

/// What one host's agent runs with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub node: NodeName,
    /// This host's API server, at its own address.
    pub api: SocketAddr,
    /// It runs, but never touches the address.
    pub standby: bool,
    pub cluster: AgentConfig,
}
