//! Many hosts, seen from a workstation: what each reports, and the files that each is given.

mod documents;
mod file;
pub mod objects;
pub mod pod_network;
mod preparation;
mod report;
mod script;
pub mod template;

pub use file::HostFile;
pub use preparation::{Needs, Preparation};
pub use report::{ClusterReport, HostReport, JoinCredentials, MemberReport, NodeReport, Stage};
pub use script::Script;
