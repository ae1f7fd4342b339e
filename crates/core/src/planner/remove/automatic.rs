//! `removeDeadAfter`: the removals that the agent makes by itself.

use std::time::Duration;

use super::{Remove, RemoveFacts};
use crate::etcd::{Health, MemberStatus, Probed};
use crate::node::drain::pinned_work;
use crate::plan::Plan;
use crate::{Code, Problem, Refusal, problem};

/// Going from three voters to two gains nothing: either way, one more failure ends the quorum.
const FEWEST_VOTERS: usize = 3;

/// The voters that are unreachable, and whose removal would improve fault tolerance.
pub fn suspects(status: &MemberStatus) -> impl Iterator<Item = &Probed> {
    let is_worthwhile = status.confirmed && status.voters().count() > FEWEST_VOTERS;
    status
        .voters()
        .filter(move |probed| is_worthwhile && matches!(probed.health, Health::Unreachable(_)))
}

/// `unreachable_for` is how long this agent has seen the member so, and `silent_for` how long its
/// node Lease has not been renewed, if it has one.
pub fn is_dead(unreachable_for: Duration, silent_for: Option<Duration>, after: Duration) -> bool {
    unreachable_for >= after && silent_for.is_none_or(|silent_for| silent_for >= after)
}

pub fn plan(facts: &RemoveFacts) -> Result<Plan, Refusal> {
    let name = facts.label();
    if let Some((_, status, probed)) = facts.member()
        && !suspects(status).any(|suspect| suspect == probed)
    {
        let text = format!(
            "{name} stays: it answers again, or fewer than {FEWEST_VOTERS} voters would remain"
        );
        return Err(Problem::new(Code::Changed, text).into());
    }
    if facts.is_live() {
        return Err(problem!(Changed, "{name} stays: its kubelet reports again").into());
    }
    let keep_node = facts
        .node()
        .is_some_and(|(cluster, node)| !pinned_work(node, &cluster.traces.pods).is_empty());
    super::plan(&Remove { keep_node, ..Remove::default() }, facts)
}
