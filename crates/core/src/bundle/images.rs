//! Which images go into a bundle.

use std::collections::BTreeMap;

use super::Purpose;
use crate::config::ClusterConfig;
use crate::kube::releases::{self, Release};
use crate::kube::{ImageRef, KubernetesVersion};
use crate::render::images;

/// What `verify` runs by default.
pub const VERIFY: &str = "registry.k8s.io/e2e-test-images/busybox:1.36.1-1";

/// By the names under which a runtime stores them. `more` may run on any node.
pub fn of(
    cluster: &ClusterConfig,
    more: impl IntoIterator<Item = ImageRef>,
) -> BTreeMap<ImageRef, Purpose> {
    let everywhere = [
        images::pause(cluster),
        images::kubernetes(cluster, "kube-proxy"),
        images::coredns(cluster),
    ];
    let purpose = |image: &ImageRef| {
        if everywhere.contains(image) { Purpose::AnyNode } else { Purpose::ControlPlane }
    };
    let own = images::all(cluster).into_iter().map(|image| (purpose(&image), image));
    let more = more.into_iter().map(|image| (Purpose::AnyNode, image));
    let all = stop_over(cluster)
        .map(|image| (Purpose::Upgrade, image))
        .into_iter()
        .chain(own)
        .chain(more);
    all.map(|(purpose, image)| (image.as_stored(), purpose)).collect()
}

/// The etcd that a member passes through, where this release has another minor than the last.
fn stop_over(cluster: &ClusterConfig) -> Option<ImageRef> {
    let etcd = images::etcd(cluster, cluster.etcd.local()?);
    let before = KubernetesVersion::new(1, cluster.kubernetes_version.minor().checked_sub(1)?, 0);
    let earlier: KubernetesVersion = Release::of(&before).etcd.parse().ok()?;
    let version = releases::etcd_stop_over(&earlier)?;
    (earlier.series() < etcd.version()?.series()).then(|| etcd.with_version(&version))
}
