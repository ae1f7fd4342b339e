//! kubetide's rules. Nothing here does I/O or reads the clock: facts, intent and the time come in
//! as arguments, and plans, files and cluster objects go out as plain data.

pub mod agent;
pub mod backup;
pub mod base;
pub mod bundle;
pub mod codec;
pub mod config;
pub mod engine;
pub mod etcd;
pub mod facts;
pub mod fleet;
pub mod health;
pub mod kube;
pub mod network;
pub mod node;
pub mod plan;
pub mod planner;
pub mod render;
pub mod state;
pub mod step;

pub use base::fact::Fact;
pub use base::kept::Kept;
pub use base::problem::{Code, Problem, Refusal, Severity, abridged};
pub use base::secret::Secret;
