//! The hosts of a cluster file, and how each is reached.

use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use super::{Arg, Taint};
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
    pub taints: Vec<Taint>,
    pub kubelet_args: Vec<Arg>,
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

/// The hosts that these names and roles stand for.
pub fn select(hosts: &[Listed], words: &[String]) -> Result<BTreeSet<NodeName>, Problem> {
    let is_meant = |host: &Listed, word: &String| {
        [host.target.name.as_str(), host.role.name()].contains(&word.as_str())
    };
    let is_unknown = |word: &&String| {
        word.parse::<Role>().is_err() && !hosts.iter().any(|host| is_meant(host, word))
    };
    if let Some(word) = words.iter().find(is_unknown) {
        return Err(problem!(Usage, "{word:?} is neither a host of the file nor a role"));
    }
    let meant = hosts.iter().filter(|host| words.iter().any(|word| is_meant(host, word)));
    Ok(meant.map(|host| host.target.name.clone()).collect())
}
