//! Many hosts, seen from a workstation: what each reports, and the files that each is given.

mod documents;
pub mod objects;
mod report;
mod script;

pub use report::{ClusterReport, HostReport, JoinCredentials, MemberReport, NodeReport, Stage};
pub use script::Script;
