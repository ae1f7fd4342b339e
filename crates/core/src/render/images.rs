//! The images that a cluster runs.

use crate::config::{ClusterConfig, DEFAULT_IMAGE_REPOSITORY, LocalEtcd};
use crate::kube::ImageRef;

/// What a control plane pulls, except `pause`, which is the runtime's choice.
pub fn control_plane(cluster: &ClusterConfig) -> Vec<ImageRef> {
    let core = ["kube-apiserver", "kube-controller-manager", "kube-scheduler"];
    (core.into_iter().map(|name| kubernetes(cluster, name)))
        .chain((!cluster.proxy_disabled).then(|| kubernetes(cluster, "kube-proxy")))
        .chain((!cluster.dns.disabled).then(|| coredns(cluster)))
        .chain(cluster.etcd.local().map(|local| etcd(cluster, local)))
        .collect()
}

/// With `pause`, in kubeadm's order.
pub fn all(cluster: &ClusterConfig) -> Vec<ImageRef> {
    let mut images = control_plane(cluster);
    images.insert(images.len() - usize::from(cluster.etcd.local().is_some()), pause(cluster));
    images
}

pub fn pause(cluster: &ClusterConfig) -> ImageRef {
    ImageRef::from_parts(&cluster.image_repository, "pause", cluster.release().pause)
}

pub fn kubernetes(cluster: &ClusterConfig, name: &str) -> ImageRef {
    ImageRef::from_parts(&cluster.image_repository, name, &cluster.kubernetes_version.image_tag())
}

pub fn etcd(cluster: &ClusterConfig, local: &LocalEtcd) -> ImageRef {
    let repository = local.image.repository.as_ref().unwrap_or(&cluster.image_repository);
    let tag = local.image.tag.as_deref().unwrap_or(cluster.release().etcd);
    ImageRef::from_parts(repository, "etcd", tag)
}

pub fn coredns(cluster: &ClusterConfig) -> ImageRef {
    let image = &cluster.dns.image;
    let repository = image.repository.as_ref().unwrap_or(&cluster.image_repository);
    // Only the official registry keeps it in a directory of its own.
    let name = if repository == DEFAULT_IMAGE_REPOSITORY { "coredns/coredns" } else { "coredns" };
    ImageRef::from_parts(
        repository,
        name,
        image.tag.as_deref().unwrap_or(cluster.release().coredns),
    )
}
