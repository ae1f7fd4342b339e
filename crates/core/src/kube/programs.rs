//! The programs that a node needs, and where their projects publish them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{KubernetesVersion, Url};
use crate::codec::text::keywords;

pub const CNI_PLUGIN_DIR: &str = "/opt/cni/bin";

keywords!(Architecture { Amd64 = "amd64", Arm64 = "arm64" });

impl Architecture {
    /// From what `uname -m` prints.
    pub fn of_machine(name: &str) -> Option<Self> {
        match name {
            "x86_64" => Some(Self::Amd64),
            "aarch64" => Some(Self::Arm64),
            _ => None,
        }
    }
}

keywords!(Program {
    Containerd = "containerd",
    Runc = "runc",
    CniPlugins = "cni-plugins",
    Kubelet = "kubelet",
    Kubectl = "kubectl",
});

pub type Versions = BTreeMap<Program, KubernetesVersion>;

impl Program {
    /// containerd 2.3 has long-term support, and serves every supported Kubernetes.
    pub fn versions_for(kubernetes: &KubernetesVersion) -> Versions {
        let version = |program| match program {
            Self::Containerd => KubernetesVersion::new(2, 3, 4),
            Self::Runc => KubernetesVersion::new(1, 4, 3),
            Self::CniPlugins => KubernetesVersion::new(1, 9, 1),
            Self::Kubelet | Self::Kubectl => kubernetes.clone(),
        };
        Self::ALL.into_iter().map(|program| (program, version(program))).collect()
    }

    /// It comes as a gzipped tar archive, and not as one binary.
    pub fn is_archive(self) -> bool {
        matches!(self, Self::Containerd | Self::CniPlugins)
    }

    /// The file that shows it to be installed.
    pub fn binary(self) -> &'static str {
        if self == Self::CniPlugins { "loopback" } else { self.name() }
    }

    /// Whether an executable in its archive is installed.
    pub fn includes(self, file_name: &str) -> bool {
        file_name != "containerd-stress"
    }
}

/// A program's release for one architecture.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Build {
    pub program: Program,
    pub version: KubernetesVersion,
    pub architecture: Architecture,
}

impl Build {
    pub fn file_name(&self) -> String {
        let Self { program, version, architecture } = self;
        match program {
            // The other build needs a newer glibc than many servers have.
            Program::Containerd => format!(
                "containerd-static-{}-linux-{architecture}.tar.gz",
                &version.to_string()[1..]
            ),
            Program::Runc => format!("runc.{architecture}"),
            Program::CniPlugins => format!("cni-plugins-linux-{architecture}-{version}.tgz"),
            Program::Kubelet | Program::Kubectl => program.to_string(),
        }
    }

    /// The file's address, and that of its checksum.
    pub fn urls(&self, mirror: Option<&Url>) -> [Url; 2] {
        let (Self { version, architecture, .. }, name) = (self, self.file_name());
        let github = |project| format!("github.com/{project}/releases/download/{version}");
        let (directory, checksums) = match self.program {
            Program::Containerd => (github("containerd/containerd"), format!("{name}.sha256sum")),
            Program::Runc => (github("opencontainers/runc"), "runc.sha256sum".into()),
            Program::CniPlugins => {
                (github("containernetworking/plugins"), format!("{name}.sha256"))
            }
            Program::Kubelet | Program::Kubectl => (
                format!("dl.k8s.io/release/{version}/bin/linux/{architecture}"),
                format!("{name}.sha256"),
            ),
        };
        [name, checksums].map(|file| Url::of(mirror, &format!("{directory}/{file}")))
    }
}

impl fmt::Display for Build {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.program, self.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_addresses_are_the_projects_own() {
        let builds = Program::versions_for(&KubernetesVersion::new(1, 34, 3)).into_iter();
        let builds = builds.map(|(program, version)| Build {
            program,
            version,
            architecture: Architecture::Arm64,
        });
        insta::assert_snapshot!(String::from_iter(
            builds.flat_map(|it| it.urls(None)).map(|url| format!("{url}\n"))
        ));
    }
}
