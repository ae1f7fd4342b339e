//! `restore`.

use std::time::Instant;

use anyhow::{Result, ensure};
use kubetide_lab::floating::{self, ADDRESS};
use kubetide_lab::{Host, cluster, witness};

use super::{assert_whole, revision};
use crate::control_planes::reset;
use crate::operator::{assert_has, refused, succeed};

const FILE: &str = "/root/backup.tar";
const OFF: &str = "--yes --powered-off cp1,cp4,cp5";
/// Those that nothing makes or deletes by itself, each with its UID.
const OBJECTS: &str = "get -A namespaces,configmaps,services,serviceaccounts,deployments,daemonsets,\
    clusterroles,roles --no-headers -ocustom-columns=:.metadata.name,:.metadata.uid";
const SPOIL: &str = "cd /root
    head -c -3000 backup.tar >short.tar
    cp backup.tar corrupt.tar
    printf spoilt | dd of=corrupt.tar bs=1 seek=$(($(stat -c %s backup.tar) / 2)) conv=notrunc 2>&1
    mkdir parts; tar xf backup.tar -C parts; tar tf backup.tar >names; cd parts
    sed -i 's|\"/etc/encryption/keys.yaml\"|\"/etc/kubernetes/../../opt/escaped\"|' index.json
    sha256sum index.json >index.sha256
    tar cf ../escaping.tar --format=ustar -T ../names";

pub struct Backup {
    archive: Vec<u8>,
    objects: String,
    revision: u64,
}

impl Backup {
    pub fn take(host: &Host) -> Result<Self> {
        // An edit by hand, which no configuration has. The scheduler is restarted for it.
        host.sh("sed -i 's/^    - kube-scheduler$/&\\n    - --v=1/' /etc/kubernetes/manifests/kube-scheduler.yaml")?;
        let (objects, revision) = (host.kubectl(OBJECTS.split(' '))?, revision(host)?);
        succeed(host, &format!("kubetide backup {FILE}"))?;
        Ok(Self { archive: host.read_bytes(FILE)?, objects, revision })
    }

    pub fn is_refused_when_spoilt(&self, host: &Host) -> Result<()> {
        host.write(FILE, &self.archive, 0o600)?;
        host.sh(SPOIL)?;
        let before = witness::snapshot(host)?;
        for (name, cause) in
            [("short", "is truncated"), ("corrupt", "is corrupt"), ("escaping", "opt/escaped")]
        {
            refused(host, &format!("kubetide restore /root/{name}.tar {OFF}"), &[cause])?;
        }
        let half_sure = format!("kubetide restore {FILE} --yes --powered-off cp1,cp4");
        refused(host, &half_sure, &["cp5 cannot be reached"])?;
        assert_eq!(witness::snapshot(host)?, before);
        Ok(())
    }

    pub fn comes_back_on(&self, host: &Host) -> Result<()> {
        let (started, line) = (Instant::now(), format!("kubetide restore {FILE} {OFF}"));
        witness::kill_after(host, &Vec::from_iter(line.split(' ')), "extract-files")?;
        succeed(host, &line)?;
        println!("restore took {:.1?}, a kill included", started.elapsed());
        ensure!(floating::has(host, ADDRESS)?, "{} lacks the floating address", host.name());
        host.sh("pgrep -ax kube-scheduler | grep -e --v=1")?;
        self.assert_is_on(host)
    }

    /// Over the control plane that runs there, whose clients have seen later revisions.
    pub fn comes_back_again_on(&self, host: &Host) -> Result<()> {
        let seen = revision(host)?;
        succeed(host, &format!("kubetide restore {FILE} {OFF}"))?;
        ensure!(revision(host)? > seen, "the revision has gone back from {seen}");
        host.sh("ls /var/lib/kubetide/set-aside/restore-*/etcd/member/wal/*.wal")?;
        self.assert_is_on(host)
    }

    fn assert_is_on(&self, host: &Host) -> Result<()> {
        assert_eq!(host.kubectl(OBJECTS.split(' '))?, self.objects);
        assert_whole(host, self.revision)
    }
}

pub fn other_commands_understand(host: &Host) -> Result<()> {
    assert_has(&succeed(host, "kubetide status")?, &["1 of 1 voter healthy"]);
    ensure!(!succeed(host, "kubeadm certs check-expiration")?.contains("MISSING"));
    host.sh("kubeadm upgrade node --dry-run")?;
    cluster::control_plane_join_command(host)?;
    reset(host, "--cleanup-tmp-dir")?;
    host.sh("ls /var/lib/kubetide/set-aside/restore-*/etcd/member").map(drop)
}
