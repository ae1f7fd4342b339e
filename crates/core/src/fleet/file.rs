//! Files and settings that the workstation has for a host.

use std::collections::BTreeMap;
use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use crate::Secret;
use crate::backup::FileOwner;
use crate::config::Arg;
use crate::state::{Placed, SavedFile};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostFile {
    pub path: PathBuf,
    pub mode: u32,
    pub owner: Option<FileOwner>,
    base64: Secret,
}

impl HostFile {
    pub fn new(path: PathBuf, mode: u32, bytes: &[u8]) -> Self {
        Self { path, mode, owner: None, base64: Secret::new(BASE64_STANDARD.encode(bytes)) }
    }

    pub fn bytes(&self) -> Vec<u8> {
        BASE64_STANDARD.decode(self.base64.expose()).unwrap_or_default()
    }
}

/// What the cluster file has for one host alone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostSettings {
    pub files: BTreeMap<PathBuf, SavedFile>,
    pub kubelet_args: Vec<Arg>,
    /// Of its role. They count again once the host has none of their names.
    pub inherited_args: Vec<Arg>,
}

impl HostSettings {
    pub fn as_placed(&self) -> Placed {
        let files = self.files.iter().map(|(path, file)| (path.clone(), file.stamp())).collect();
        Placed { files, kubelet_args: self.kubelet_args.clone() }
    }
}
