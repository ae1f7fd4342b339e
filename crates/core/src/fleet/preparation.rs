//! What `prepare` is to make of a host.

use serde::{Deserialize, Serialize};

use crate::bundle::{Content, Image, Index, Purpose};
use crate::config::ClusterConfig;
use crate::config::sources::Registry;
use crate::kube::programs::{Architecture, Program, Versions};
use crate::kube::{CriSocket, ImageRef, KubernetesVersion};
use crate::render::images;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preparation {
    pub version: KubernetesVersion,
    pub programs: Versions,
    /// Set if the programs come from a bundle.
    pub architecture: Option<Architecture>,
    pub sandbox_image: ImageRef,
    /// Those of the bundle that this host is to have.
    pub images: Vec<Image>,
    /// Only if the user named one.
    pub socket: Option<CriSocket>,
    /// Unset, the host keeps what it has.
    pub registries: Option<Vec<Registry>>,
    pub forwards_ipv6: bool,
    pub allows_swap: bool,
    /// It was asked for by name. Otherwise a host with a runtime and a kubelet of its own gets
    /// only what it cannot be a node without.
    pub is_explicit: bool,
    /// A node that is in a cluster gets newer programs too.
    pub upgrades: bool,
}

impl Preparation {
    /// `most` is the last purpose for which the host takes images.
    pub fn new(cluster: &ClusterConfig, bundle: Option<&Index>, most: Purpose) -> Self {
        let version = cluster.kubernetes_version.clone();
        let images =
            bundle.into_iter().flat_map(Index::images).filter(|image| image.purpose <= most);
        let images = Vec::from_iter(images.cloned());
        // A bundle may have been made for another imageRepository than the default one.
        let bundled = images.iter().find(|image| {
            image.name.repository().ends_with("/pause")
                && image.name.tag() == Some(cluster.release().pause)
        });
        Self {
            programs: bundle.map_or_else(|| Program::versions_for(&version), Index::versions),
            architecture: bundle.map(|index| index.architecture),
            sandbox_image: bundled
                .map_or_else(|| images::pause(cluster), |image| image.name.clone()),
            forwards_ipv6: cluster.networking.service_subnets.iter().any(|it| it.addr().is_ipv6()),
            version,
            images,
            socket: None,
            registries: None,
            allows_swap: false,
            is_explicit: false,
            upgrades: false,
        }
    }
}

/// What a host's plan for that comes to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Needs {
    /// In a few words each. Empty if there is nothing to do.
    pub changes: Vec<String>,
    /// What it has to be sent.
    pub contents: Vec<Content>,
}
