//! What changes between Kubernetes releases, as the kubeadm of each release has it.

use super::version::KubernetesVersion;
use crate::{Problem, problem};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Release {
    /// The minor and patch from which this row holds.
    since: (u32, u32),
    pub etcd: &'static str,
    pub coredns: &'static str,
    pub pause: &'static str,
    /// The CRI socket is in `instance-config.yaml`, not in a kubelet flag and a Node annotation.
    pub instance_config: bool,
    /// The kubelet is given `--pod-infra-container-image`.
    pub pod_infra_flag: bool,
    /// A control plane's kubelet talks to its own API server.
    pub kubelet_local_mode: bool,
    /// The controller manager mounts the flex-volume directory.
    pub flex_volume_mount: bool,
    /// Extra arguments follow the defaults as written, instead of being sorted among them.
    pub extra_args_keep_order: bool,
    /// The API server's kubelet client has a binding of its own instead of the admins' group.
    pub kubelet_client_binding: bool,
    /// Probes name a declared container port instead of giving a number.
    pub named_probe_port: bool,
    /// kube-proxy's mode is written out, even if it is the default.
    pub explicit_proxy_mode: bool,
}

const V1_32: Release = Release {
    since: (32, 0),
    etcd: "3.5.16-0",
    coredns: "v1.11.3",
    pause: "3.10",
    instance_config: false,
    pod_infra_flag: true,
    kubelet_local_mode: false,
    flex_volume_mount: true,
    extra_args_keep_order: false,
    kubelet_client_binding: false,
    named_probe_port: false,
    explicit_proxy_mode: false,
};
const V1_33: Release = Release {
    since: (33, 0),
    etcd: "3.5.21-0",
    coredns: "v1.12.0",
    kubelet_local_mode: true,
    ..V1_32
};
const V1_34: Release = Release {
    since: (34, 0),
    etcd: "3.6.4-0",
    coredns: "v1.12.1",
    pause: "3.10.1",
    instance_config: true,
    named_probe_port: true,
    ..V1_33
};
const V1_34_2: Release = Release { since: (34, 2), etcd: "3.6.5-0", ..V1_34 };
const V1_34_4: Release = Release { since: (34, 4), extra_args_keep_order: true, ..V1_34_2 };
const V1_35: Release =
    Release { since: (35, 0), etcd: "3.6.6-0", coredns: "v1.13.1", pod_infra_flag: false, ..V1_34 };
const V1_35_1: Release = Release { since: (35, 1), extra_args_keep_order: true, ..V1_35 };
const V1_35_5: Release = Release { since: (35, 5), kubelet_client_binding: true, ..V1_35_1 };
const V1_36: Release = Release {
    since: (36, 0),
    etcd: "3.6.8-0",
    coredns: "v1.14.2",
    pause: "3.10.2",
    flex_volume_mount: false,
    ..V1_35_1
};
const V1_36_1: Release = Release { since: (36, 1), kubelet_client_binding: true, ..V1_36 };
const V1_37: Release = Release {
    since: (37, 0),
    etcd: "3.7.0-0",
    coredns: "v1.14.6",
    explicit_proxy_mode: true,
    ..V1_36_1
};

const RELEASES: &[Release] = &[
    V1_32,
    Release { since: (32, 10), etcd: "3.5.24-0", ..V1_32 },
    V1_33,
    Release { since: (33, 6), etcd: "3.5.24-0", ..V1_33 },
    Release { since: (33, 12), etcd: "3.5.24-0", kubelet_client_binding: true, ..V1_33 },
    V1_34,
    V1_34_2,
    V1_34_4,
    Release { since: (34, 8), kubelet_client_binding: true, ..V1_34_4 },
    V1_35,
    V1_35_1,
    V1_35_5,
    V1_36,
    V1_36_1,
    V1_37,
];

pub const OLDEST_MINOR: u32 = V1_32.since.0;
pub const NEWEST_MINOR: u32 = RELEASES[RELEASES.len() - 1].since.0;

pub fn newest() -> KubernetesVersion {
    KubernetesVersion::new(1, NEWEST_MINOR, 0)
}

impl Release {
    /// The row for this version, or the nearest one.
    pub fn of(version: &KubernetesVersion) -> Self {
        let wanted = (version.minor(), version.patch());
        *RELEASES.iter().rfind(|release| release.since <= wanted).unwrap_or(&V1_32)
    }
}

/// The patch release that etcd asks every member to run before the next minor. Earlier ones of 3.5
/// can hold members that were removed long ago; 3.6 would count those, and lose its quorum.
pub fn etcd_stop_over(from: &KubernetesVersion) -> Option<KubernetesVersion> {
    let all = [KubernetesVersion::new(3, 5, 32), KubernetesVersion::new(3, 6, 11)];
    all.into_iter().find(|it| it.series() == from.series())
}

/// For `init` and `join`: refuses a version older than the table, and warns of a newer one.
pub fn check_supported(version: &KubernetesVersion) -> Result<Option<String>, Problem> {
    if version.major() != 1 || version.minor() < OLDEST_MINOR {
        return Err(problem!(Unsupported, "Kubernetes {version} is not supported")
            .detail(format!("kubetide sets up versions 1.{OLDEST_MINOR} to 1.{NEWEST_MINOR}"))
            .next("use a supported version, or the kubeadm of that release"));
    }
    Ok((version.minor() > NEWEST_MINOR).then(|| {
        format!("Kubernetes {version} is newer than this kubetide; treating it as 1.{NEWEST_MINOR}")
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_gets_the_last_row_at_or_before_it() {
        assert!(RELEASES.is_sorted_by_key(|release| release.since));
        for (minor, patch, etcd, warns) in [
            (30, 0, "3.5.16-0", None),
            (33, 5, "3.5.21-0", Some(false)),
            (33, 6, "3.5.24-0", Some(false)),
            (34, 3, "3.6.5-0", Some(false)),
            (40, 0, "3.7.0-0", Some(true)),
        ] {
            let version = KubernetesVersion::new(1, minor, patch);
            assert_eq!(Release::of(&version).etcd, etcd);
            assert_eq!(check_supported(&version).ok().map(|warning| warning.is_some()), warns);
        }
    }
}
