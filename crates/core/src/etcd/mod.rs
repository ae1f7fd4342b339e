//! etcd's membership as its members report it.

mod access;
pub mod guard;
mod permit;
pub mod quorum;
pub mod split_brain;
pub mod storage;

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

pub use access::{EtcdAccess, EtcdCredential, EtcdPod};
pub use permit::{Clearance, LocalMember, Permit, TwoVoters};
use serde::{Deserialize, Serialize};

use crate::codec::text::keywords;
use crate::codec::text::serde_as_text;
use crate::kube::{CLIENT_PORT, Host, HostPort, PEER_PORT};
use crate::{Problem, problem};

/// Declares a 64-bit ID that is written in hexadecimal, as etcdctl writes it.
macro_rules! hex_id {
    ($type:ident) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type(pub u64);

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::LowerHex::fmt(&self.0, f)
            }
        }

        impl FromStr for $type {
            type Err = Problem;

            fn from_str(text: &str) -> Result<Self, Problem> {
                u64::from_str_radix(text, 16)
                    .map(Self)
                    .map_err(|_| problem!(Usage, "{text:?} is not a hexadecimal ID"))
            }
        }

        serde_as_text!($type);
    };
}

hex_id!(MemberId);
hex_id!(ClusterId);

/// Which member of which cluster a data directory belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub member: MemberId,
    pub cluster: ClusterId,
}

/// A peer or client URL. etcd compares these as text, so the text is kept as it came.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct EtcdUrl(pub String);

impl EtcdUrl {
    pub fn client(address: IpAddr) -> Self {
        Self(format!("https://{}", SocketAddr::new(address, CLIENT_PORT)))
    }

    pub fn peer(address: IpAddr) -> Self {
        Self(format!("https://{}", SocketAddr::new(address, PEER_PORT)))
    }

    /// The URLs in the value of one of etcd's flags.
    pub fn list(text: &str) -> impl Iterator<Item = Self> {
        text.split(',').filter(|url| !url.is_empty()).map(|url| Self(url.to_owned()))
    }

    pub fn server(&self) -> Option<HostPort> {
        self.0.split_once("://")?.1.trim_end_matches('/').parse().ok()
    }

    pub fn address(&self) -> Option<IpAddr> {
        match self.server()?.host {
            Host::Ip(address) => Some(address),
            Host::Dns(_) => None,
        }
    }
}

impl fmt::Display for EtcdUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    pub id: MemberId,
    /// Empty until the member has started for the first time.
    pub name: String,
    pub peer_urls: Vec<EtcdUrl>,
    pub client_urls: Vec<EtcdUrl>,
    pub learner: bool,
}

impl Member {
    pub fn address(&self) -> Option<IpAddr> {
        self.peer_urls.iter().find_map(EtcdUrl::address)
    }

    /// A member has no client URL until it has started; kubeadm's is then at its peer address.
    pub fn likely_client_urls(&self) -> Vec<EtcdUrl> {
        if self.client_urls.is_empty() {
            return self.address().map(EtcdUrl::client).into_iter().collect();
        }
        self.client_urls.clone()
    }

    /// Its name, or its peer URL while it has none.
    pub fn label(&self) -> String {
        match (self.name.as_str(), self.peer_urls.first()) {
            ("", Some(url)) => url.to_string(),
            (name, _) => name.to_owned(),
        }
    }

    /// What an operator calls it. One that is not running may be known only by its address.
    pub fn display_name(&self) -> String {
        match self.address() {
            Some(address) if self.name.is_empty() => address.to_string(),
            _ => self.name_or_id(),
        }
    }

    /// As `kubetide remove` and etcd's `--initial-cluster` take it.
    pub fn name_or_id(&self) -> String {
        if self.name.is_empty() { self.id.to_string() } else { self.name.clone() }
    }
}

/// A member, and the result of probing it directly.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probed {
    pub member: Member,
    pub health: Health,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    /// A voter served a linearizable read; a learner has a leader.
    Healthy,
    /// It runs, but cannot do that. Holds the reason.
    Failing(String),
    Unreachable(NoAnswer),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoAnswer {
    /// Unlike a refused connection or a rejected certificate, this may only mean a slow host.
    #[error("no answer within {0:.0?}")]
    TimedOut(Duration),
    #[error("{0}")]
    Failed(String),
}

impl From<&str> for NoAnswer {
    fn from(reason: &str) -> Self {
        Self::Failed(reason.into())
    }
}

impl Health {
    pub fn timed_out(limit: Duration) -> Self {
        Self::Unreachable(NoAnswer::TimedOut(limit))
    }

    pub fn has_timed_out(&self) -> bool {
        matches!(self, Self::Unreachable(NoAnswer::TimedOut(_)))
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Healthy => f.write_str("healthy"),
            Self::Failing(reason) => write!(f, "failing: {reason}"),
            Self::Unreachable(reason) => write!(f, "unreachable: {reason}"),
        }
    }
}

impl Probed {
    pub fn is_healthy_voter(&self) -> bool {
        !self.member.learner && self.health == Health::Healthy
    }
}

/// The result of connecting to a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Port {
    Open,
    /// The host answered that nothing listens there.
    Closed,
    /// Holds the reason.
    Silent(String),
}

keywords!(AlarmKind { NoSpace = "NOSPACE", Corrupt = "CORRUPT" });

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alarm {
    pub member: MemberId,
    pub kind: AlarmKind,
}

impl Alarm {
    /// From a line of a member's status: `memberID:NUMBER alarm:KIND`.
    pub fn parse(line: &str) -> Option<Self> {
        let field = |name| line.split_whitespace().find_map(|word| word.strip_prefix(name));
        let member = field("memberID:").map_or(Ok(0), str::parse).ok()?;
        Some(Self { member: MemberId(member), kind: field("alarm:")?.parse().ok()? })
    }
}

/// Who holds the membership lock, as stored in it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LockHolder {
    pub host: String,
    pub doing: String,
}

impl fmt::Display for LockHolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.host, self.doing)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LockState {
    Free,
    Ours,
    Taken(LockHolder),
}

/// One observation of an etcd cluster's members.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberStatus {
    pub cluster: ClusterId,
    pub members: Vec<Probed>,
    /// A quorum confirmed the list. Otherwise it is one member's local, possibly stale, view.
    pub confirmed: bool,
    pub leader: Option<MemberId>,
    pub lock: LockState,
    /// The peer URL of the learner that a kubetide join last added. Such a join holds the lock
    /// until its learner is promoted, so under our own lock that learner is an abandoned one.
    pub joining: Option<EtcdUrl>,
}

impl MemberStatus {
    pub fn member(&self, id: MemberId) -> Option<&Probed> {
        self.members.iter().find(|probed| probed.member.id == id)
    }

    pub fn with_peer_url(&self, url: &EtcdUrl) -> Option<&Probed> {
        self.members.iter().find(|probed| probed.member.peer_urls.contains(url))
    }

    pub fn voters(&self) -> impl Iterator<Item = &Probed> {
        self.members.iter().filter(|probed| !probed.member.learner)
    }

    pub fn healthy_voter_other_than(&self, id: Option<MemberId>) -> Option<MemberId> {
        let healthy = self.members.iter().filter(|probed| probed.is_healthy_voter());
        healthy.map(|probed| probed.member.id).find(|other| Some(*other) != id)
    }

    pub fn client_urls(&self) -> BTreeSet<EtcdUrl> {
        self.members.iter().flat_map(|probed| probed.member.client_urls.clone()).collect()
    }
}
