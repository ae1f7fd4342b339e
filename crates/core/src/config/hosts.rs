//! The hosts of a cluster file, and how each is reached.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use crate::codec::text::{checked_text, keywords};
use crate::kube::NodeName;
use crate::{Problem, problem};

keywords!(Role { ControlPlane = "control-plane", Worker = "worker" });

/// A label that is to be deleted has no value.
pub type Labels = BTreeMap<String, Option<String>>;

/// A host in the cluster file.
#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    pub target: Target,
    pub role: Role,
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub name: NodeName,
    pub address: IpAddr,
    pub ssh: Ssh,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.address)
    }
}

/// What is unset is left to ssh's own configuration.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ssh {
    pub user: Option<User>,
    pub port: Option<u16>,
    pub identity_file: Option<PathBuf>,
    pub known_hosts_file: Option<PathBuf>,
}

checked_text!(
    /// An account's name, which ssh may put into the shell command of a proxy.
    User
);

impl FromStr for User {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-@".contains(c);
        if text.starts_with('-') || !text.chars().all(is_plain) {
            return Err(problem!(InvalidConfig, "{text:?} is not a valid user name"));
        }
        Ok(Self(text.to_owned()))
    }
}
