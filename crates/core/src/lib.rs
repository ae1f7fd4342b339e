//! kubetide's rules. Nothing here does I/O or reads the clock: facts, intent and the time come in
//! as arguments, and plans, files and cluster objects go out as plain data.

pub mod config;
pub mod fact;
pub mod kubeconfig;
pub mod names;
pub mod paths;
pub mod network;
pub mod problem;
pub mod releases;
pub mod render;
pub mod secret;
pub mod token;
pub mod version;
pub mod yaml;

pub use fact::Fact;
pub use problem::Problem;
pub use secret::Secret;
