//! A bundle: one tar archive with all that a cluster's hosts need. docs/formats.md describes it.

pub mod images;

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::kube::programs::{Architecture, Build, Versions};
use crate::kube::{Checksum, ImageRef, KubernetesVersion};
use crate::{Problem, problem};

/// The last entry, since it has the checksums of the others.
pub const INDEX: &str = "kubetide-bundle.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Index {
    pub kubernetes_version: KubernetesVersion,
    pub architecture: Architecture,
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub content: Content,
    pub size: u64,
    pub sha256: Checksum,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Content {
    /// The file as its project publishes it.
    Program(Build),
    /// An OCI archive.
    Image(Image),
    /// The objects of a URL or a chart, by that entry's key.
    Manifests(Checksum),
    /// For a restore. It is never in a bundle.
    Backup,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// As a runtime stores it.
    pub name: ImageRef,
    /// Of its configuration, which is what a runtime reports as its ID.
    pub id: Checksum,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Purpose {
    AnyNode,
    ControlPlane,
    /// Only for a control plane that comes from the minor release before.
    Upgrade,
}

/// A part, and where on this machine its bytes are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Located {
    pub part: Part,
    pub path: PathBuf,
    pub offset: u64,
}

impl Content {
    /// Its place in the archive. An image's own name may be too long for one.
    pub fn entry_name(&self) -> String {
        match self {
            Self::Program(build) => format!("programs/{}", build.file_name()),
            Self::Image(image) => format!("images/{}.tar", Checksum::of(image.name.as_str())),
            Self::Manifests(key) => format!("manifests/{key}.yaml"),
            Self::Backup => "backup".into(),
        }
    }
}

impl fmt::Display for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Program(build) => build.fmt(f),
            Self::Image(image) => image.name.fmt(f),
            Self::Manifests(_) => f.write_str("an entry of manifests"),
            Self::Backup => f.write_str("the backup"),
        }
    }
}

impl Index {
    pub fn versions(&self) -> Versions {
        let version = |part: &Part| match &part.content {
            Content::Program(build) => Some((build.program, build.version.clone())),
            _ => None,
        };
        self.parts.iter().filter_map(version).collect()
    }

    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.parts.iter().filter_map(|part| match &part.content {
            Content::Image(image) => Some(image),
            _ => None,
        })
    }

    pub fn check_version(&self, wanted: &KubernetesVersion) -> Result<(), Problem> {
        let own = &self.kubernetes_version;
        if own == wanted {
            return Ok(());
        }
        Err(problem!(VersionSkew, "the bundle is for Kubernetes {own}, not {wanted}")
            .next(format!("make one for {wanted} with kubetide bundle create; or ask for {own}")))
    }
}
