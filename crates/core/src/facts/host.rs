//! Facts about the machine.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use crate::version::KubernetesVersion;
use crate::{Fact, Secret};

#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub cpus: usize,
    pub memory_mib: Fact<u64>,
    pub swap_on: Fact<bool>,
    pub forwards_ipv4: Fact<bool>,
    pub forwards_ipv6: Fact<bool>,
    /// TCP ports on which something listens, and at which address.
    pub listeners: BTreeSet<(u16, IpAddr)>,
    pub addresses: Fact<Vec<IpAddr>>,
    pub kubelet_version: Fact<KubernetesVersion>,
}

impl Machine {
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.addresses.known().is_some_and(|addresses| addresses.contains(&address))
    }
}

/// A systemd unit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unit {
    /// Running, or about to be started again.
    pub active: bool,
    pub enabled: bool,
}

/// The contents of those files, of the ones asked for, that exist.
#[derive(Clone, Debug, Default)]
pub struct Files(pub BTreeMap<PathBuf, Secret>);

impl Files {
    pub fn get(&self, path: impl AsRef<Path>) -> Option<&str> {
        self.0.get(path.as_ref()).map(Secret::expose)
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.0.contains_key(path.as_ref())
    }
}
