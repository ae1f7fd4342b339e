//! kubeadm's configuration: files and flags in, checked and defaulted values out.

mod agent;
pub mod applied;
mod cluster;
mod cluster_file;
mod cluster_model;
mod component;
mod component_fields;
pub mod defaults;
pub(crate) mod document;
pub mod encryption;
pub(crate) mod file;
mod flags;
pub mod host_files;
pub mod hosts;
mod init;
mod join;
pub mod json_schema;
mod live;
pub mod location;
pub mod maintenance;
mod migrate;
mod model;
mod node;
mod overlay;
mod reset;
mod schema;
pub mod settings;
pub mod sources;
#[cfg(test)]
pub(crate) mod tests;
mod upgrade;
mod validate;
mod verdict;
#[cfg(test)]
mod whole_file_tests;
pub mod window;

pub use agent::{
    AgentConfig, AgentFlags, DEFAULT_LEASE, FloatingAddress, FloatingMode, SHORTEST_LEASE,
};
pub(crate) use cluster::{compact, subnet_list};
pub use cluster_file::ClusterFile;
pub use cluster_model::*;
pub use file::ConfigFile;
pub use flags::{HostDefaults, InitFlags, JoinFlags, ResetFlags, parse_bool};
pub use live::LiveConfig;
pub use model::*;
pub(crate) use settings::differences;
pub use upgrade::{ManifestEdits, UpgradeCommand, UpgradeConfig, UpgradeFlags};
