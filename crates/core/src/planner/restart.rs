//! What a reconfiguration, a renewal and an upgrade share as they restart a running control plane.

use std::path::Path;
use std::time::Duration;

use crate::agent::lease::Lease;
use crate::config::duration;
use crate::names::NodeName;
use crate::render::manifests::Component;
use crate::state::SavedFile;
use crate::step::{FileStep, Step};

/// An API server with open watches takes a minute to exit, although it has stopped serving at once.
const GRACE: Duration = Duration::from_secs(5);

/// With it an operator asks for more time, for a load balancer to notice.
pub(super) const DELAY_FLAG: &str = "shutdown-delay-duration";

/// Whether this node's agent takes part, and another could hold the address in its place.
pub(super) fn has_heir(agents: Option<&Lease>, name: &NodeName) -> bool {
    agents.is_some_and(|lease| {
        lease.entry(name).is_some_and(|own| own.state.takes_part()) && lease.has_successor(name)
    })
}

/// How long a component may take to stop. `delay` is the API server's [`DELAY_FLAG`].
pub(super) fn grace(component: Component, delay: Option<&str>) -> Duration {
    let delay = delay.and_then(|text| duration::parse(text).ok()).unwrap_or_default();
    if component == Component::ApiServer { GRACE + delay } else { 6 * GRACE }
}

pub(super) fn write(path: &Path, SavedFile { mode, contents }: &SavedFile) -> Step {
    FileStep::Write { path: path.into(), mode: *mode, contents: contents.clone() }.into()
}
