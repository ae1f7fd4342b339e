//! Facts about the machine.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use super::StaticPod;
use crate::kube::{Component, KubernetesVersion};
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
    /// The processes that listen, where they were looked for.
    pub port_owners: BTreeMap<u16, Process>,
    pub has_cgroup_v1: bool,
    /// Those that are enabled, in either version.
    pub cgroup_controllers: Fact<BTreeSet<String>>,
    pub addresses: Fact<Vec<IpAddr>>,
    pub kubelet_version: Fact<KubernetesVersion>,
}

impl Machine {
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.addresses.known().is_some_and(|addresses| addresses.contains(&address))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub id: u32,
    /// As the kernel has it: at most 15 bytes.
    pub name: String,
}

/// What a kubelet runs with, or will.
#[derive(Clone, Debug, Default)]
pub struct KubeletSettings {
    pub document: serde_json::Value,
    pub args: Vec<String>,
}

impl KubeletSettings {
    pub fn flag(&self, name: &str) -> Option<&str> {
        super::flag_value(&self.args, name)
    }

    /// A flag beats the document.
    pub fn get(&self, flag: &str, field: &str) -> Option<String> {
        let value = &self.document[field];
        let written = value.as_str().map(String::from).or(value.as_bool().map(|it| it.to_string()));
        self.flag(flag).map(String::from).or(written).filter(|text| !text.is_empty())
    }
}

/// A systemd unit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unit {
    /// Running, or about to be started again.
    pub active: bool,
    pub enabled: bool,
}

/// The contents of the requested files that exist.
#[derive(Clone, Debug, Default)]
pub struct Files(pub BTreeMap<PathBuf, Secret>);

impl Files {
    pub fn get(&self, path: impl AsRef<Path>) -> Option<&str> {
        self.0.get(path.as_ref()).map(Secret::expose)
    }

    /// `None` if it is missing or damaged.
    pub fn manifest(&self, component: Component) -> Option<StaticPod> {
        StaticPod::parse(self.get(component.manifest_path())?).ok()
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.0.contains_key(path.as_ref())
    }
}

/// The host's own users and groups, each with its ID.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Accounts {
    pub users: BTreeMap<String, u32>,
    pub groups: BTreeMap<String, u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub user: u32,
    pub group: u32,
    pub mode: u32,
}
