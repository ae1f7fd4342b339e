//! What `backup` promises of its archives, judged by tar and etcdutl.
//!
//! It has no cluster of its own: the restore scenario calls [`check`] on a healthy control plane.
//! That changes nothing in the cluster, and leaves one archive in `/var/backups/kubetide`.

use anyhow::{Context, Result};
use kubetide_lab::Host;
use serde_json::Value;

use crate::operator::{assert_has, refused, succeed};

const DIR: &str = "/root/archives";
const SERVICE: &str = include_str!("../../../../../packaging/kubetide-backup.service");
const TIMER: &str = include_str!("../../../../../packaging/kubetide-backup.timer");

/// `named` are files on the host that the manifests' flags name, such as an encryption config.
pub fn check(host: &Host, named: &[&str]) -> Result<()> {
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

    host.write("/etc/systemd/system/kubetide-backup.service", SERVICE, 0o644)?;
    host.write("/etc/systemd/system/kubetide-backup.timer", TIMER, 0o644)?;
    let shown = host.sh("systemctl daemon-reload
        systemctl start kubetide-backup.service
        systemctl start kubetide-backup.timer
        systemctl list-timers kubetide-backup.timer
        systemctl stop kubetide-backup.timer
        stat -c '%a %n' /var/backups/kubetide /var/backups/kubetide/*")?;
    let archive = "600 /var/backups/kubetide/kubetide-backup-";
    assert_has(&shown, &["1 timers listed", "700 /var/backups/kubetide", archive]);
    Ok(())
}

fn backup(host: &Host) -> Result<Value> {
    Ok(serde_json::from_str(&succeed(host, &format!("kubetide backup {DIR}/ --keep 1 -o json"))?)?)
}
