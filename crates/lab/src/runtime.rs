//! What differs between the hosts' container runtimes.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Host;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Runtime {
    Containerd1,
    Containerd2,
    CriO,
}

/// Without its `modprobe`, and without an OOM score that needs CAP_SYS_RESOURCE.
const CONTAINERD_UNIT: (&str, &str) = (
    "etc/systemd/system/containerd.service.d/lab.conf",
    "[Service]\nExecStartPre=\nOOMScoreAdjust=0\n",
);
const CONTAINERD_CONFIG: &str = "etc/containerd/config.toml";

impl Runtime {
    pub(crate) fn unit(self) -> &'static str {
        match self {
            Self::Containerd1 | Self::Containerd2 => "containerd.service",
            Self::CriO => "crio.service",
        }
    }

    /// Files for a host, by their paths.
    pub(crate) fn settings(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Containerd1 => {
                &[(CONTAINERD_CONFIG, include_str!("../files/containerd-1.toml")), CONTAINERD_UNIT]
            }
            Self::Containerd2 => {
                &[(CONTAINERD_CONFIG, include_str!("../files/containerd-2.toml")), CONTAINERD_UNIT]
            }
            Self::CriO => &[
                ("etc/crio/crio.conf", include_str!("../files/crio.toml")),
                ("etc/systemd/system/crio.service", include_str!("../files/crio.service")),
                ("usr/local/bin/crio-runc", include_str!("../files/crio-runc")),
                // An empty unit is a masked one.
                ("etc/systemd/system/containerd.service", ""),
            ],
        }
    }

    /// A script that prints the ID of each container of a pod.
    pub(crate) fn list_containers(self) -> &'static str {
        match self {
            Self::Containerd1 | Self::Containerd2 => {
                r#"ctr -n k8s.io containers ls -q 'labels."io.kubernetes.pod.uid"'"#
            }
            Self::CriO => {
                "find /var/lib/containers/storage/overlay-containers -mindepth 1 -maxdepth 1 -type d -printf '%f\n'"
            }
        }
    }

    pub(crate) fn import(self, host: &Host, archive: &Path) -> Result<()> {
        let (script, tags) = match self {
            Self::Containerd1 | Self::Containerd2 => ("ctr -n k8s.io images import -", Vec::new()),
            Self::CriO => (
                r#"cat >/run/image.tar
                for tag; do skopeo copy -q docker-archive:/run/image.tar "containers-storage:$tag"; done
                rm /run/image.tar"#,
                tags_of(archive)?,
            ),
        };
        let tags = Vec::from_iter(tags.iter().map(String::as_str));
        host.script(script, &tags, &fs::read(archive)?).map(drop)
    }
}

fn tags_of(archive: &Path) -> Result<Vec<String>> {
    let mut tar = tar::Archive::new(File::open(archive)?);
    let mut entries = tar.entries_with_seek()?.flatten();
    let manifest = entries.find(|entry| &*entry.path_bytes() == b"manifest.json");
    let manifest = manifest.with_context(|| format!("{} has no manifest", archive.display()))?;
    let mut manifest: Value = serde_json::from_reader(manifest)?;
    Ok(serde_json::from_value(manifest[0]["RepoTags"].take())?)
}
