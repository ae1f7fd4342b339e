//! This agent's entry in the Lease, and the list of API servers that the holder derives from all.

use std::time::Duration;

use kubetide_core::agent::Settings;
use kubetide_core::agent::balancer::ApiServers;
use kubetide_core::agent::lease::{Entry, State};
use tokio::time::Instant;

use super::Agent;

const REPEAT_ENTRY: Duration = Duration::from_millis(500);
/// The agent does not read the list back, and a write that changes nothing costs etcd nothing.
const REPEAT_LIST: Duration = Duration::from_secs(2);

/// What was last sent, and when. A request may be lost, so each is repeated.
#[derive(Default)]
pub(super) struct Reports {
    entry: Option<(State, Instant)>,
    list: Option<(ApiServers, Instant)>,
}

/// Also notes `value` as sent.
fn is_due<T: PartialEq>(last: &mut Option<(T, Instant)>, value: T, repeat: Duration) -> bool {
    let is_due =
        last.as_ref().is_none_or(|(sent, time)| *sent != value || time.elapsed() >= repeat);
    if is_due {
        *last = Some((value, Instant::now()));
    }
    is_due
}

impl Agent {
    /// `None` once `remove` has removed this node.
    pub(super) fn entry(&self, state: State) -> Option<Entry> {
        let Settings { node, api, cluster, .. } = &self.settings;
        let lease = self.election.lease().filter(|_| state.is_candidate());
        (self.has_node || state != State::Aside).then(|| Entry {
            node: node.clone(),
            api: *api,
            address: cluster.address(),
            state,
            heartbeat: lease.and_then(|lease| lease.heartbeat_for(node)),
        })
    }

    /// Whether the Lease has this agent's entry, with whatever heartbeat.
    pub(super) fn is_listed(&self) -> bool {
        let plain = |entry: Entry| Entry { heartbeat: None, ..entry };
        let listed = self.election.lease().and_then(|lease| lease.entry(&self.settings.node));
        listed.cloned().map(plain) == self.entry(self.election.state()).map(plain)
    }

    pub(super) fn keep_entry(&mut self) {
        let state = self.election.state();
        let (entry, lease) = (self.entry(state), self.election.lease());
        if state != State::Stopped
            && lease.is_some_and(|lease| lease.entry(&self.settings.node) != entry.as_ref())
            && self.election.is_ready(self.now())
            && is_due(&mut self.reports.entry, state, REPEAT_ENTRY)
        {
            self.cluster.enrol(entry);
        }
    }

    pub(super) fn publish_api_servers(&mut self) {
        let is_mine = self.settings.cluster.local_endpoint && self.election.term().is_some();
        let servers = self.election.lease().filter(|_| is_mine).map(ApiServers::of_roster);
        if let Some(servers) = servers.filter(|it| !it.is_empty())
            && is_due(&mut self.reports.list, servers.clone(), REPEAT_LIST)
        {
            self.cluster.publish(&servers);
        }
    }
}
