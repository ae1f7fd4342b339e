//! Many hosts, seen from a workstation: what each reports, and the files that each is given.

mod documents;
mod file;
pub mod objects;
pub mod pod_network;
mod preparation;
mod report;
pub mod rotation;
mod script;
pub mod template;

pub use file::{HostFile, HostSettings};
pub use preparation::{Needs, Preparation};
pub use report::{ClusterReport, HostReport, JoinCredentials, MemberReport, NodeReport, Stage};
pub use script::Script;
