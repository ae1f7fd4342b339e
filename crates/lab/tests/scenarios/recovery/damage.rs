//! Damaged files and full disks cost neither a good backup nor a running node.

use anyhow::{Result, ensure};
use kubetide_lab::Host;
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::fixtures::{KubeadmConfig, PodNetwork};

use crate::control_planes::stop_static_pod;
use crate::diagnosis::{await_health, finds};
use crate::operator::{assert_has, refused, run, succeed};
use crate::scenario;

const BACKUP: &str = "kubetide backup /root/archives/ --keep 1";
const RESTORE: &str = "kubetide restore /root/good.tar --yes";
const PROCESSES: &str = "pgrep -x 'kubelet|etcd|kube-apiserver'";
/// An archive whose checksums match, although its key is damaged.
const WITH_BAD_KEY: &str = "cd $(mktemp -d); tar xf /root/good.tar; tar tf /root/good.tar >../names
    key=files/etc/kubernetes/pki/ca.key; sum() { sha256sum <$key | cut -c-64; }; old=$(sum)
    dd if=/dev/zero of=$key bs=1 seek=100 count=1000 conv=notrunc 2>&1
    sed -i s/$old/$(sum)/ index.json; sha256sum index.json >index.sha256
    tar cf /root/bad.tar --format=ustar -T ../names";

#[test]
#[ignore = "needs the lab"]
fn a_good_backup_and_a_healthy_node_are_kept() -> Result<()> {
    scenario("damage", |lab| {
        let host = &lab.host("cp1", 11)?;
        cluster::init(Tool::Kubetide, host, &KubeadmConfig::default())?;
        cluster::add_pod_network(host, &PodNetwork::default())?;
        succeed(host, BACKUP)?;
        succeed(host, "kubetide backup /root/good.tar")?;
        host.kubectl(["create", "configmap", "after-backup"])?;

        a_damaged_record_stops_no_backup(host)?;
        a_restore_that_cannot_work_leaves_the_node_running(host)?;
        a_degraded_archive_displaces_no_whole_one(host)?;
        a_bad_key_is_not_backed_up(host)
    })
}

fn a_damaged_record_stops_no_backup(host: &Host) -> Result<()> {
    let record = "/var/lib/kubetide/record.json";
    host.sh(&format!("cp {record} /root/record; truncate -s 40 {record}"))?;
    let advice = finds(host, "state-damaged")?;
    ensure!(!advice.contains("kubetide reset"), "{advice}");
    succeed(host, BACKUP)?;
    host.sh(&format!("cp /root/record {record}")).map(drop)
}

fn a_restore_that_cannot_work_leaves_the_node_running(host: &Host) -> Result<()> {
    let before = host.sh(PROCESSES)?;
    host.sh(WITH_BAD_KEY)?;
    refused(host, "kubetide restore /root/bad.tar --yes", &["ca.key cannot be used"])?;
    let aside = "/var/lib/kubetide/set-aside";
    host.sh(&format!("mkdir -p {aside}; mount -t tmpfs -o size=1m small {aside}"))?;
    refused(host, RESTORE, &["of disk space, and its disk has 1"])?;
    host.sh(&format!("umount {aside}"))?;
    assert_eq!(host.sh(PROCESSES)?, before);

    // No check foresees this one, which comes once etcd's data has been set aside.
    let pinned = "/etc/kubernetes/scheduler.conf";
    host.sh(&format!("mount --bind {pinned} {pinned}"))?;
    let output = run(host, RESTORE)?;
    ensure!(output.code == 1, "{output}");
    assert_has(&output.stderr, &["it is rolled back"]);
    host.sh(&format!("umount {pinned}"))?;
    await_health(host)?;
    host.kubectl(["get", "configmap", "after-backup"]).map(drop)
}

fn a_degraded_archive_displaces_no_whole_one(host: &Host) -> Result<()> {
    let whole = host.sh("ls /root/archives")?;
    stop_static_pod(host, "kube-scheduler")?;
    assert_has(&succeed(host, BACKUP)?, &[whole.trim(), "kube-scheduler.yaml"]);
    assert_eq!(host.sh("ls /root/archives | wc -l")?, "2\n");
    host.sh("mv /root/kube-scheduler.yaml /etc/kubernetes/manifests").map(drop)
}

fn a_bad_key_is_not_backed_up(host: &Host) -> Result<()> {
    let archives = host.sh("ls /root/archives")?;
    host.sh("truncate -s 500 /etc/kubernetes/pki/ca.key")?;
    refused(host, BACKUP, &["could not be restored", "pki/ca.key"])?;
    assert_eq!(host.sh("ls -A /root/archives")?, archives);
    assert_has(&finds(host, "certificate-damaged")?, &["pki/ca.key"]);
    succeed(host, RESTORE)?;
    await_health(host)
}
