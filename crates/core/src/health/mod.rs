//! What state a cluster and a host are in: the facts, the rows of `status`, the findings of `doctor`,
//! and the causes that end a wait.

mod cluster;
mod finding;
mod host;
mod restart;
mod slow;
pub mod status;
mod view;
pub mod vitals;

pub use finding::{Finding, Remedy};
pub use restart::Restarts;
pub use slow::deserves_longer_timeout;
pub use view::{ApiView, ClusterView, EtcdView, HostView, MemberStats, ServerView};

use crate::Fact;
pub use crate::problem::{Code, Severity};

/// Every finding, the most severe first. A view is absent where there is nothing of its kind.
pub fn examine(cluster: &Fact<ClusterView>, host: &Fact<HostView>) -> Vec<Finding> {
    let mut findings = Vec::new();
    findings.extend(cluster.why_unknown().map(|why| Finding::unchecked("the cluster", why)));
    findings.extend(host.why_unknown().map(|why| Finding::unchecked("this host", why)));
    let own = host.known().filter(|host| host.name.is_some());
    findings.extend(cluster.known().into_iter().flat_map(|view| cluster::examine(view, own)));
    findings.extend(host.known().into_iter().flat_map(host::examine));
    findings.sort_by_key(|finding| (finding.severity, finding.id));
    findings
}
