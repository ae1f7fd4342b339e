//! What state a cluster and a host are in: the facts, the rows of `status`, the findings on a host,
//! and the causes that end a wait.

pub mod arguments;
pub mod checks;
pub mod drift;
pub mod duties;
mod finding;
pub(crate) mod host;
mod restart;
mod slow;
pub mod status;
mod view;
pub mod vitals;

pub(crate) use finding::unchecked;
pub use finding::{Finding, Remedy};
pub use restart::Restarts;
pub use slow::deserves_longer_timeout;
pub use view::{ApiView, ClusterView, EtcdView, HostView, KubeletAccess, MemberStats, ServerView};
