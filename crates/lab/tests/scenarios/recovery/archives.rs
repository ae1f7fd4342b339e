//! What `backup` promises of its archives, judged by tar and etcdutl.
//!
//! It has no cluster of its own: the restore scenario calls [`check`] on a healthy control plane.
//! That changes nothing in the cluster, and leaves one archive in `/var/backups/kubetide`.

use anyhow::{Context, Result};
use kubetide_lab::Host;
use kubetide_lab::extras;
use serde_json::Value;

use crate::operator::{refused, succeed};

const DIR: &str = "/root/archives";

/// `named` are files on the host that the manifests' flags name, such as an encryption config.
pub fn check(host: &Host, named: &[&str]) -> Result<()> {
    extras::install_from_debian(host, "zstd", "usr/bin/zstd")?;
    succeed(host, &format!("kubetide backup {DIR}/ --keep 1 --dry-run"))?;
    host.sh(&format!("test ! -e {DIR}"))?;

    let first = backup(host)?;
    let file = first["file"].as_str().context("the result names no file")?;
    assert_eq!(host.sh(&format!("stat -c %a {DIR} {file}"))?, "700\n600\n");
    let status = host.sh(&format!(
        "cd $(mktemp -d); tar xf {file}; sha256sum --check --quiet index.sha256
        for path in /etc/kubernetes/{{admin.conf,pki/etcd/ca.key,manifests/etcd.yaml}} {}; do
            cmp $path files$path
        done
        grep -q kubernetesVersion config/ClusterConfiguration.yaml
        etcdutl snapshot status -w json etcd/snapshot.db | tail -1; rm -r $PWD",
        named.join(" ")
    ))?;
    assert_eq!(serde_json::from_str::<Value>(&status)?["revision"], first["revision"]);

    let lookalike = format!("{DIR}/kubetide-backup-{}-20200101T000000.000Z.tar", host.name());
    host.write(&lookalike, "somebody's notes", 0o644)?;
    refused(host, &format!("kubetide backup {lookalike}"), &["will not be replaced"])?;
    let second = backup(host)?;
    assert_eq!(second["deleted"][0], first["file"]);
    assert_eq!(host.sh(&format!("ls -A {DIR} | wc -l"))?, "2\n");
    assert_eq!(host.read(&lookalike)?, "somebody's notes");

    succeed(host, "kubetide backup").map(drop)
}

fn backup(host: &Host) -> Result<Value> {
    Ok(serde_json::from_str(&succeed(host, &format!("kubetide backup {DIR}/ --keep 1 -o json"))?)?)
}
