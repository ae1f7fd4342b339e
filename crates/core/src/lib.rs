//! kubetide's rules. Nothing here does I/O or reads the clock: facts, intent and the time come in
//! as arguments, and plans, files and cluster objects go out as plain data.

pub mod agent;
pub mod api_endpoints;
pub mod backup;
pub mod cgroups;
pub mod checks;
pub mod config;
pub mod engine;
pub mod etcd;
pub mod fact;
pub mod facts;
pub mod fleet;
pub mod health;
mod json;
pub mod jsonpath;
pub mod kubeconfig;
pub mod merge;
pub mod mount_table;
pub mod names;
pub mod network;
pub mod node;
pub mod patch;
pub mod paths;
pub mod plan;
pub mod planner;
pub mod preflight;
pub mod problem;
pub mod releases;
pub mod render;
pub mod secret;
pub mod state;
pub mod step;
pub mod token;
pub mod version;
pub mod words;
pub mod yaml;

pub use fact::Fact;
pub use problem::{Code, Problem};
pub use secret::Secret;
