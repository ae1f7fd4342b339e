//! `recover`.

use std::time::Instant;

use anyhow::Result;
use kubetide_lab::cluster::TIMEOUT;
use kubetide_lab::{Host, witness};

use super::{assert_whole, revision};
use crate::control_planes::{assert_no_trace, with_stray_copy};
use crate::operator::{assert_has, eventually, refused, succeed};

const RECOVER: &str = "kubetide recover --yes --powered-off cp2,cp3";
const RUNNING: &str = "pgrep -x 'kubelet|etcd'; ls -A /var/lib/etcd /var/lib/kubetide";

pub fn a_host_that_is_cut_off_is_refused(host: &Host) -> Result<()> {
    refused(host, "kubetide recover --yes", &["etcd has its quorum"])?;
    let before = host.sh(RUNNING)?;
    host.cut()?;
    let doctor = host.spawn(["kubetide", "doctor"])?;
    refused(host, "kubetide recover --yes", &["may still be running", "--powered-off"])?;
    assert_eq!(host.sh(RUNNING)?, before);
    assert_has(&doctor.wait()?.stdout, &["kubetide recover"]);
    Ok(())
}

/// The two reach each other again, but for etcd's own traffic, which would give them a quorum.
fn a_survivor_that_is_behind_is_refused(behind: &Host, ahead: &Host) -> Result<()> {
    behind.sh("for side in sport dport; do iptables -I INPUT -p tcp --$side 2380 -j DROP; done")?;
    behind.heal()?;
    eventually(behind, &format!(": </dev/tcp/{}/2379", ahead.address()))?;
    refused(behind, "kubetide recover --yes --powered-off cp2", &["cp1 has newer data than cp3"])
}

pub fn the_survivor_goes_on(survivor: &Host, lost: [&Host; 2]) -> Result<()> {
    // The host that is cut off may have led etcd, or held the address.
    eventually(survivor, "kubectl --kubeconfig /etc/kubernetes/admin.conf get secret/till")?;
    survivor.etcdctl(["snapshot", "save", "/root/early.db"])?;
    survivor.kubectl(["create", "configmap", "last-write"])?;
    let committed = revision(survivor)?;
    // A member's log notes that an entry is committed along with the next one.
    survivor.etcdctl(["put", "/lab/next", "entry"])?;
    let [up_to_date, cut_off] = lost;
    up_to_date.remove()?;
    a_survivor_that_is_behind_is_refused(cut_off, survivor)?;
    cut_off.remove()?;
    with_stray_copy(survivor, || refused(survivor, RECOVER, &["kube-scheduler.yaml.bak"]))?;

    let (started, argv) = (Instant::now(), Vec::from_iter(RECOVER.split(' ')));
    let first = survivor.spawn(&argv)?;
    // This kill leaves the one-off etcd running.
    survivor.with_deadline(TIMEOUT).sh("until pgrep -f '^etcd --force'; do sleep 0.02; done")?;
    first.kill()?;
    first.wait()?;
    // The database goes back to before the last write, which is then only in the log.
    survivor.sh("head -c -32 /root/early.db >/var/lib/etcd/member/snap/db")?;
    witness::kill_after(survivor, &argv, "place-data")?;
    let printed = succeed(survivor, RECOVER)?;
    println!("recover had the API back in {:.1?}, two kills included", started.elapsed());

    assert_has(&printed, &["kubetide reset --abandon-etcd", "--print-join-command"]);
    survivor.kubectl(["get", "configmap", "last-write"])?;
    assert_whole(survivor, committed)?;
    lost.into_iter().try_for_each(|host| assert_no_trace(survivor, host.name()))?;
    survivor.sh("ls /var/lib/kubetide/set-aside/recover-*/etcd/member/wal/*.wal")?;
    Ok(())
}
