//! A file that the workstation has for a host.

use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use crate::Secret;
use crate::backup::FileOwner;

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
