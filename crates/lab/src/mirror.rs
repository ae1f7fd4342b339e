//! Hosts with a bare operating system, and the servers that stand in for the internet.

use anyhow::Result;
use kubetide_core::bundle::images::VERIFY;
use kubetide_core::kube::programs::Program;

use crate::build::download::ARCHITECTURE;
use crate::build::{BUSYBOX_IMAGE, extras};
use crate::cluster::TIMEOUT;
use crate::{DEFAULT_RELEASE, Host, wait_for};

/// The release sites, as `prepare --mirror` takes them.
pub const URL: &str = "http://198.18.0.2:8000";

/// Where the workstation has their files.
pub const ROOT: &str = "/srv/mirror";

pub const REGISTRY: &str = "198.18.0.2:5443";

/// For the `Cluster` document.
pub const SOURCES: &str = "mirror: http://198.18.0.2:8000
registries:
- {name: registry.k8s.io, mirrors: ['https://198.18.0.2:5443']}
- {name: lab.local, mirrors: ['https://198.18.0.2:5443']}
- {name: '198.18.0.2:5443', caFile: registry-ca.crt, username: lab, passwordFile: registry-password}
";

/// Serves the workstation's own programs over HTTP, under the names of the releases that kubetide
/// asks for, and its images from a registry that has a private CA and wants a password.
pub fn start(workstation: &Host, other_releases: &[&str]) -> Result<()> {
    extras::install_from_debian(workstation, "docker-registry", "usr/bin/docker-registry")?;
    workstation.sh("systemctl start containerd")?;
    other_releases.iter().try_for_each(|version| workstation.load(version))?;

    let pinned = Program::versions_for(&DEFAULT_RELEASE.parse()?);
    let [containerd, runc, cni] =
        [Program::Containerd, Program::Runc, Program::CniPlugins].map(|it| pinned[&it].to_string());
    workstation.script(
        include_str!("../files/release-sites.sh"),
        &[ROOT, ARCHITECTURE, &containerd, &runc, &cni],
        b"",
    )?;
    workstation.script(include_str!("../files/registry.sh"), &[REGISTRY], b"")?;
    resume(workstation)?;

    let push = r#"export CONTAINERD_NAMESPACE=k8s.io
        ctr images tag "$2" "$3"
        for image in $(ctr images ls -q | grep -v -e ^sha256: -e @); do
            ctr images push --local --tlscacert /root/registry-ca.crt --user "lab:$(</root/registry-password)" "$1/${image#*/}" "$image"
        done >/dev/null
        systemctl stop containerd"#;
    workstation.script(push, &[REGISTRY, BUSYBOX_IMAGE, VERIFY], b"").map(drop)
}

pub fn stop(workstation: &Host) -> Result<()> {
    workstation.sh("systemctl stop release-sites registry").map(drop)
}

pub fn resume(workstation: &Host) -> Result<()> {
    workstation.sh(&format!(
        "systemd-run -q --collect -u release-sites busybox httpd -f -p 8000 -h {ROOT}
        systemd-run -q --collect -u registry docker-registry serve /srv/registry/config.yaml"
    ))?;
    let probe = format!("curl -s {URL} && curl -sk https://{REGISTRY}/v2/");
    wait_for("the mirror", TIMEOUT, || workstation.sh(&probe).map(Some)).map(drop)
}

/// Takes away the runtime with its images, the kubelet, kubeadm and all their settings.
pub fn make_bare(host: &Host) -> Result<()> {
    host.sh(include_str!("../files/make-bare.sh")).map(drop)
}
