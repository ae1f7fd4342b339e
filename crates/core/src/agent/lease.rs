//! The Lease that decides who holds the address. Its annotations also list the agents.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{NAME, Settings};
use crate::codec::text::keywords;
use crate::config::DEFAULT_LEASE;
use crate::kube::{Kind, NodeName, Object, ObjectRef};

const TERM: &str = "kubetide.dev/term";
const TERM_POINTER: &str = "/metadata/annotations/kubetide.dev~1term";
/// The Lease's own field has only whole seconds.
const MILLISECONDS: &str = "kubetide.dev/lease-milliseconds";
const ENTRY_PREFIX: &str = "agent.kubetide.dev/";
const HEARTBEAT: Duration = Duration::from_secs(1);
/// An agent whose heartbeat is this far behind counts as stopped, whatever it last reported.
const SILENCE: Duration = Duration::from_secs(4);

/// Identifies one unbroken period as holder, so that a request from an earlier one can change
/// nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Term(pub u64);

/// The node's name and address: two hosts may claim one name, but not one address too.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity(pub String);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lease {
    pub version: String,
    pub holder: Option<Holder>,
    pub roster: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub identity: Identity,
    pub term: Term,
    /// Changes with every renewal. It is never compared with a clock.
    pub renew_time: String,
    /// The holder's own setting, which is what its address's lifetime follows.
    pub duration: Duration,
}

/// An agent's own report, in an annotation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub node: NodeName,
    pub api: SocketAddr,
    pub address: Option<IpAddr>,
    pub state: State,
    /// The Lease's `renewTime` as this agent last saw it, so that only the holder's clock counts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heartbeat: Option<Timestamp>,
}

keywords!(State {
    /// It has the Lease, and the address leads to it.
    Holding = "holding",
    /// It would take over.
    Active = "active",
    /// Its Node is leaving.
    Aside = "aside",
    Standby = "standby",
    Stopped = "stopped",
});

impl State {
    pub fn is_candidate(self) -> bool {
        matches!(self, Self::Holding | Self::Active)
    }
}

impl Identity {
    pub fn of(settings: &Settings) -> Self {
        Self(format!("{}_{}", settings.node, settings.api.ip()))
    }

    pub fn node(&self) -> Option<NodeName> {
        self.0.split_once('_')?.0.parse().ok()
    }
}

impl Lease {
    pub fn reference() -> ObjectRef {
        ObjectRef::system(Kind::Lease, NAME)
    }

    pub fn from_object(object: &Value) -> Self {
        let (spec, notes) = (&object["spec"], &object["metadata"]["annotations"]);
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let (identity, term) = (text(&spec["holderIdentity"]), text(&notes[TERM]));
        let exact = text(&notes[MILLISECONDS]).parse::<u32>().ok().map(u64::from);
        let whole = spec["leaseDurationSeconds"].as_u64().map(Duration::from_secs);
        // Only a holder that has released the address removes the term. Someone who clears the
        // identity by hand has not.
        let holder = (!identity.is_empty() || !term.is_empty()).then(|| Holder {
            identity: Identity(identity),
            term: Term(term.parse().unwrap_or_default()),
            renew_time: text(&spec["renewTime"]),
            duration: exact.map(Duration::from_millis).or(whole).unwrap_or(DEFAULT_LEASE),
        });
        let entries = notes.as_object().into_iter().flatten();
        let entries = entries.filter(|(key, _)| key.starts_with(ENTRY_PREFIX));
        let mut roster: Vec<Entry> =
            entries.filter_map(|(_, entry)| serde_json::from_str(entry.as_str()?).ok()).collect();
        roster.sort_by(|one, other| one.node.cmp(&other.node));
        let renewed = text(&spec["renewTime"]).parse::<Timestamp>().ok();
        let holding = holder.as_ref().and_then(|it| it.identity.node());
        for entry in roster
            .iter_mut()
            .filter(|it| it.state.is_candidate() && Some(&it.node) != holding.as_ref())
        {
            if entry
                .heartbeat
                .zip(renewed)
                .is_some_and(|(beat, renewed)| apart(beat, renewed) >= SILENCE)
            {
                entry.state = State::Stopped;
            }
        }
        Self { version: text(&object["metadata"]["resourceVersion"]), holder, roster }
    }

    pub fn holding_node(&self) -> Option<NodeName> {
        self.holder.as_ref()?.identity.node()
    }

    pub fn entry(&self, node: &NodeName) -> Option<&Entry> {
        self.roster.iter().find(|entry| entry.node == *node)
    }

    /// The holder, once it has reported that the address leads to it.
    pub fn serving_node(&self) -> Option<&NodeName> {
        let entry = self.entry(&self.holding_node()?)?;
        (entry.state == State::Holding).then_some(&entry.node)
    }

    pub fn others<'a>(&'a self, node: &'a NodeName) -> impl Iterator<Item = &'a Entry> {
        self.roster.iter().filter(move |entry| entry.node != *node)
    }

    /// What this node's entry should have now. The holder's renewals are its heartbeat.
    pub fn heartbeat_for(&self, node: &NodeName) -> Option<Timestamp> {
        let last =
            self.entry(node).filter(|it| it.state.is_candidate()).and_then(|it| it.heartbeat);
        let Some(renewed) = self.holder.as_ref().and_then(|it| it.renew_time.parse().ok()) else {
            return last;
        };
        let holds = self.holding_node().as_ref() == Some(node);
        Some(last.filter(|last| holds || apart(*last, renewed) < HEARTBEAT).unwrap_or(renewed))
    }

    /// Whether another node's agent could hold the address in this one's place.
    pub fn has_successor(&self, node: &NodeName) -> bool {
        self.others(node).any(|other| other.state.is_candidate())
    }
}

/// What the nodes need some agent for, in order to reach the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    Address(IpAddr),
    ApiServers,
}

impl Entry {
    pub fn duty(&self, has_local_endpoint: bool) -> Option<Duty> {
        self.address.map(Duty::Address).or(has_local_endpoint.then_some(Duty::ApiServers))
    }
}

impl fmt::Display for Duty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::ApiServers => f.write_str("over the balancers' list of API servers"),
        }
    }
}

/// For the first agent, which may take it at once.
pub fn vacant() -> Object {
    Object::new(Lease::reference(), json!({"spec": {}}))
}

/// In place of a Lease that was deleted, whose holder may still have the address.
pub fn held_by_unknown(duration: Duration) -> Object {
    let spec =
        json!({"holderIdentity": "unknown", "leaseDurationSeconds": whole_seconds(duration)});
    Object::new(Lease::reference(), json!({"spec": spec}))
}

/// A merge patch, which fails if the Lease has changed since `version`.
pub fn claim(
    version: &str,
    by: &Identity,
    term: Term,
    duration: Duration,
    now: Timestamp,
) -> Value {
    let notes = json!({TERM: term.0.to_string(), MILLISECONDS: duration.as_millis().to_string()});
    json!({
        "metadata": {"resourceVersion": version, "annotations": notes},
        "spec": {
            "holderIdentity": by.0,
            "leaseDurationSeconds": whole_seconds(duration),
            "acquireTime": micro_time(now),
            "renewTime": micro_time(now),
        },
    })
}

/// A JSON patch. It names no version, so that it can overtake one that hangs.
pub fn renewal(by: &Identity, term: Term, now: Timestamp) -> Value {
    within(by, term, [json!({"op": "add", "path": "/spec/renewTime", "value": micro_time(now)})])
}

/// A JSON patch.
pub fn release(by: &Identity, term: Term) -> Value {
    let remove = |path| json!({"op": "remove", "path": path});
    within(by, term, [remove("/spec/holderIdentity"), remove(TERM_POINTER)])
}

fn within(by: &Identity, term: Term, changes: impl IntoIterator<Item = Value>) -> Value {
    let test = |path, value| json!({"op": "test", "path": path, "value": value});
    let tests =
        [test("/spec/holderIdentity", by.0.clone()), test(TERM_POINTER, term.0.to_string())];
    tests.into_iter().chain(changes).collect()
}

/// A merge patch that sets a node's entry, or removes it. A name may be too long for a key.
pub fn entry_patch(node: &NodeName, entry: Option<&Entry>) -> Value {
    let key = format!("{ENTRY_PREFIX}{}", hex::encode(&Sha256::digest(node.as_str())[..8]));
    json!({"metadata": {"annotations": {key: entry.map(|entry| json!(entry).to_string())}}})
}

/// Either may be the later, once a holder with another clock has taken over.
fn apart(one: Timestamp, other: Timestamp) -> Duration {
    one.duration_since(other).unsigned_abs()
}

fn whole_seconds(duration: Duration) -> u128 {
    duration.as_millis().div_ceil(1000)
}

fn micro_time(time: Timestamp) -> String {
    format!("{time:.6}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_reads_back_and_only_a_release_vacates_it() {
        let (by, duration) = (Identity("cp1_fd00::1".into()), Duration::from_millis(3400));
        let mut object = claim("7", &by, Term(u64::MAX), duration, Timestamp::UNIX_EPOCH);
        let lease = Lease::from_object(&object);
        let renew_time = "1970-01-01T00:00:00.000000Z".into();
        assert_eq!(
            lease.holder,
            Some(Holder { identity: by, term: Term(u64::MAX), renew_time, duration })
        );
        assert_eq!(lease.holding_node(), "cp1".parse().ok());

        object["spec"]["holderIdentity"] = json!("");
        assert!(Lease::from_object(&object).holder.is_some());
        assert_eq!(Lease::from_object(vacant().value()).holder, None);
        let unknown = Lease::from_object(held_by_unknown(duration).value()).holder.unwrap();
        assert_eq!(unknown.duration, Duration::from_secs(4));
    }

    #[test]
    fn an_agent_without_a_heartbeat_is_no_successor() {
        let time = |second: i64| Timestamp::from_second(1_000_000 + second).unwrap();
        let [holder, other] = ["cp1", "cp2"].map(|name| name.parse::<NodeName>().unwrap());
        let lease = |heartbeat: Option<i64>, renewed| {
            let mut object =
                claim("1", &Identity("cp1_10.0.0.1".into()), Term(1), DEFAULT_LEASE, time(renewed));
            for (node, state, heartbeat) in
                [(&holder, State::Holding, Some(0)), (&other, State::Active, heartbeat)]
            {
                let entry = Entry {
                    node: node.clone(),
                    api: "10.0.0.1:6443".parse().unwrap(),
                    address: None,
                    state,
                    heartbeat: heartbeat.map(time),
                };
                crate::codec::merge::lay_over(&mut object, &entry_patch(node, Some(&entry)));
            }
            Lease::from_object(&object)
        };
        assert!(lease(Some(100), 103).has_successor(&holder));
        assert!(!lease(Some(100), 104).has_successor(&holder));
        assert!(!lease(Some(100), 50).has_successor(&holder), "the next holder's clock is behind");
        assert!(lease(None, 104).has_successor(&holder), "an entry of format 1 has none");
        assert_eq!(lease(Some(100), 104).serving_node(), Some(&holder));

        assert_eq!(lease(Some(100), 100).heartbeat_for(&other), Some(time(100)));
        assert_eq!(lease(Some(100), 101).heartbeat_for(&other), Some(time(101)));
        assert_eq!(lease(Some(100), 101).heartbeat_for(&holder), Some(time(0)));
    }
}
