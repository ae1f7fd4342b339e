//! The etcd that a joining member runs. The stored configuration only says what a new cluster
//! would get: the members may have been made by an older kubeadm, or left out of an upgrade.

use crate::config::{ClusterConfig, Etcd};
use crate::kube::{ImageRef, KubernetesVersion};
use crate::render::images;

/// Whether the members have to be asked. `mirrors` are the images of their mirror pods.
pub fn is_in_doubt(cluster: &ClusterConfig, mirrors: &[ImageRef]) -> bool {
    let wanted = cluster.etcd.local().map(|local| images::etcd(cluster, local));
    wanted.is_some_and(|wanted| {
        mirrors.is_empty() || mirrors.iter().any(|it| series(it) != series(&wanted))
    })
}

fn series(image: &ImageRef) -> Option<(u32, u32)> {
    image.version().as_ref().map(KubernetesVersion::series)
}

/// Sets the tag to the oldest version that a member runs, and says so. The configuration's stays
/// if it is of that minor release, since that is the image which a host has been given.
pub fn follow(
    cluster: &mut ClusterConfig,
    running: &[KubernetesVersion],
    mirrors: &[ImageRef],
) -> Option<String> {
    let wanted = images::etcd(cluster, cluster.etcd.local()?);
    let oldest = running.iter().min()?.release();
    if series(&wanted)? == oldest.series() {
        return None;
    }
    let is_it = |image: &&ImageRef| {
        image.repository() == wanted.repository()
            && image.version().is_some_and(|it| it.release() == oldest)
    };
    let image = mirrors.iter().find(is_it).cloned().unwrap_or_else(|| wanted.with_version(&oldest));
    if let Etcd::Local(local) = &mut cluster.etcd {
        local.image.tag = image.tag().map(String::from);
    }
    Some(format!("this member gets {image}, as the others run, instead of {wanted}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_joining_member_runs_what_the_oldest_member_runs() {
        let tag = |fields: &str, running: &[&str], mirrors: &[&str]| {
            let text = format!(
                "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nkubernetesVersion: v1.34.3\n{fields}"
            );
            let mut cluster = ClusterConfig::from_stored(&text, 6443).unwrap().0;
            let running = Vec::from_iter(running.iter().map(|it| it.parse().unwrap()));
            let image = |tag| format!("registry.k8s.io/etcd:{tag}").parse().unwrap();
            follow(&mut cluster, &running, &Vec::from_iter(mirrors.iter().map(image)));
            images::etcd(&cluster, cluster.etcd.local().unwrap()).tag().unwrap().to_owned()
        };
        assert_eq!(tag("", &["3.6.4"], &[]), "3.6.5-0");
        assert_eq!(tag("", &["3.5.24", "3.5.21"], &["3.5.24-0", "3.5.21-1"]), "3.5.21-1");
        assert_eq!(tag("", &["3.7.0"], &["3.5.9-0"]), "3.7.0-0", "a mirror pod may be a leftover");

        let chosen = "etcd: {local: {imageRepository: quay.io/coreos, imageTag: v3.6.9}}";
        assert_eq!(tag(chosen, &["3.6.4"], &[]), "v3.6.9");
        assert_eq!(tag(chosen, &["3.5.21"], &[]), "v3.5.21");
    }
}
