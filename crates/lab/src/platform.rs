//! Which runtime, etcd and Kubernetes the hosts get. The environment chooses, so that one scenario
//! runs on each platform unchanged.

use std::env;

use anyhow::{Result, anyhow};
use clap::ValueEnum;

use crate::components::Components;

/// Names a [`Platform`].
pub const PLATFORM_VARIABLE: &str = "KUBETIDE_LAB_PLATFORM";
/// Names a directory of binaries that replace the platform's own.
pub const COMPONENTS_VARIABLE: &str = "KUBETIDE_LAB_COMPONENTS";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Platform {
    /// containerd 2, runc, the CNI plugins and etcd from Debian's testing suite
    #[default]
    #[value(name = "containerd-2")]
    Containerd2,
    /// All of them from Debian 13
    #[value(name = "containerd-1.7")]
    Containerd1_7,
}

impl Platform {
    pub(crate) fn chosen() -> Result<(Self, Components)> {
        let platform = match env::var(PLATFORM_VARIABLE) {
            Ok(name) => Self::from_str(&name, false).map_err(|_| {
                let known = Vec::from_iter(Self::all().map(Self::name)).join(" or ");
                anyhow!("{PLATFORM_VARIABLE} is {name:?}, and must be {known}")
            })?,
            Err(_) => Self::default(),
        };
        let directory = env::var_os(COMPONENTS_VARIABLE).filter(|path| !path.is_empty());
        let components = directory.map(|path| Components::read(path.as_ref())).transpose()?;
        Ok((platform, components.unwrap_or_default()))
    }

    pub fn all() -> impl Iterator<Item = Self> {
        Self::value_variants().iter().copied()
    }

    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}
