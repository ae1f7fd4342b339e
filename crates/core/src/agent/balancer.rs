//! The balancer behind the local endpoint: which API servers there are, and which it prefers.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::lease::{Lease, State};
use crate::config::DEFAULT_BIND_PORT;
use crate::kube::{Kind, ObjectRef};

pub const NAME: &str = "kubetide-balancer";
pub const SERVICE: &str = "kubetide-balancer.service";
pub const SOCKET: &str = "kubetide-balancer.socket";
pub const SERVICE_FILE: &str = "/etc/systemd/system/kubetide-balancer.service";
pub const SOCKET_FILE: &str = "/etc/systemd/system/kubetide-balancer.socket";
pub const BINARY_COPY: &str = "/opt/kubetide/bin/kubetide-balancer";
pub const STATE_DIR: &str = "/var/lib/kubetide-balancer";
/// For a boot at which the cluster cannot be asked before one of them is found.
pub const API_SERVERS: &str = "/var/lib/kubetide-balancer/api-servers.json";

/// The Lease's holder copies this from the roster. The Lease itself changes several times a second,
/// which is too often for every node to watch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApiServers {
    pub serving: Vec<SocketAddr>,
    /// Those that are about to be restarted or removed.
    pub leaving: Vec<SocketAddr>,
}

impl ApiServers {
    pub fn reference() -> ObjectRef {
        ObjectRef::system(Kind::ConfigMap, "kubetide-api-servers")
    }

    pub fn of_roster(lease: &Lease) -> Self {
        let with = |is_leaving| {
            let entries = lease.roster.iter().filter(|it| (it.state == State::Aside) == is_leaving);
            entries.map(|entry| entry.api).collect()
        };
        Self { serving: with(false), leaving: with(true) }
    }

    pub fn from_object(map: &Value) -> Self {
        let read = |key| {
            let words = map["data"][key].as_str().unwrap_or_default().split_whitespace();
            words.filter_map(|word| word.parse().ok()).collect()
        };
        Self { serving: read("serving"), leaving: read("leaving") }
    }

    /// The ConfigMap's body, and so a merge patch for it.
    pub fn to_object(&self) -> Value {
        let words =
            |all: &[SocketAddr]| Vec::from_iter(all.iter().map(SocketAddr::to_string)).join(" ");
        json!({"data": {"serving": words(&self.serving), "leaving": words(&self.leaving)}})
    }

    pub fn is_empty(&self) -> bool {
        self.serving.is_empty() && self.leaving.is_empty()
    }

    /// For an endpoint that names none.
    pub fn port(&self, own: Option<SocketAddr>) -> u16 {
        self.in_order(own, 0).first().map_or(DEFAULT_BIND_PORT, SocketAddr::port)
    }

    /// The best first. A kubelet must not be newer than its API server, so a control plane prefers
    /// its `own`. Each node has a random `turn`, which spreads the nodes over the others.
    pub fn in_order(&self, own: Option<SocketAddr>, turn: usize) -> Vec<SocketAddr> {
        let mut serving = self.serving.clone();
        serving.rotate_left(turn.checked_rem(self.serving.len()).unwrap_or_default());
        let others = serving.into_iter().chain(self.leaving.clone()).filter(|it| Some(*it) != own);
        own.into_iter().chain(others).collect()
    }

    /// Those that are worth closing the connections to `current` for, although that works.
    pub fn better_than(
        &self,
        current: SocketAddr,
        own: Option<SocketAddr>,
        turn: usize,
    ) -> Vec<SocketAddr> {
        let is_better = |server: &SocketAddr| {
            Some(*server) == own
                || self.serving.contains(server) && !self.serving.contains(&current)
        };
        let mut better = self.in_order(own, turn);
        better.retain(|server| Some(current) != own && is_better(server));
        better
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(host: u8) -> SocketAddr {
        ([10, 0, 0, host], 6443).into()
    }

    #[test]
    fn nodes_spread_out_and_move_only_for_a_reason() {
        let servers = ApiServers { serving: vec![at(1), at(2)], leaving: vec![at(3)] };
        assert_eq!(ApiServers::from_object(&servers.to_object()), servers);
        assert_eq!(servers.in_order(None, 0), [at(1), at(2), at(3)]);
        assert_eq!(servers.in_order(None, 7), [at(2), at(1), at(3)]);
        assert_eq!(servers.in_order(Some(at(3)), 0), [at(3), at(1), at(2)]);
        assert_eq!(ApiServers::default().in_order(Some(at(4)), 5), [at(4)]);

        assert_eq!(servers.better_than(at(2), None, 0), []);
        assert_eq!(servers.better_than(at(3), None, 0), [at(1), at(2)], "it is leaving");
        assert_eq!(servers.better_than(at(9), None, 0), [at(1), at(2)], "it was removed");
        assert_eq!(servers.better_than(at(1), Some(at(2)), 0), [at(2)]);
        assert_eq!(servers.better_than(at(3), Some(at(3)), 0), []);
    }
}
