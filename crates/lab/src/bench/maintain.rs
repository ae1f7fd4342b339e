//! What the timer's duties cost.

use std::time::Instant;

use anyhow::Result;

use super::prepare::peaks;
use super::{runs, summarise};
use crate::cluster::{CONFIG, TIMEOUT};
use crate::fixtures::KubeadmConfig;
use crate::maintenance::{self, ETCDCTL};
use crate::workstation::{ANNOUNCED, APPLY, Workstation};
use crate::{Lab, Traffic, wait_for};

const RENEWALS: usize = 3;

/// Three control planes whose certificates last three minutes, under a client that writes.
pub fn renewals(lab: &Lab) -> Result<()> {
    let workstation = Workstation::new(lab)?;
    let hosts = lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13)])?;
    let (hosts, cp1) = (hosts.each_ref(), &hosts[0]);
    workstation.trust(&hosts)?;
    workstation.describe(&hosts, ANNOUNCED, "certificateValidityPeriod: 3m\n")?;
    workstation.0.sh(&format!("{APPLY} --yes"))?;
    let kubeconfig = cp1.sh(
        "kubetide kubeconfig user --client-name client --org system:masters --validity-period 24h",
    )?;
    let (mut client, started) = (Traffic::writes_as(lab, kubeconfig)?, Instant::now());
    hosts.into_iter().try_for_each(maintenance::release_timer)?;
    for round in 1..=RENEWALS {
        let done = format!(
            "(( $(journalctl -u kubetide-maintain | grep -c '] restart kube-apiserver$') >= {round} )) && grep -F '\"renewing\": []' /var/lib/kubetide/maintenance.json"
        );
        for host in hosts {
            wait_for("a renewal", 2 * TIMEOUT, || host.sh(&done).map(Some))?;
        }
        println!(
            "  after renewal {round}, at {:.0?}: the longest gap is {:.2?}",
            started.elapsed(),
            client.longest_gap(started)?
        );
    }
    println!("{} writes, and none is lost", client.assert_no_write_lost(cp1)?);
    Ok(())
}

/// With values that zstd shrinks to about a half, which is less than it does for a real cluster's.
pub fn large_backup(lab: &Lab) -> Result<()> {
    let host = &lab.host("cp1", 11)?;
    let quota = "  local:\n    extraArgs: [{name: quota-backend-bytes, value: '8000000000'}]\n";
    host.write(CONFIG, KubeadmConfig::default().yaml().replace("  local:\n", quota), 0o600)?;
    maintenance::install_stock_tools(host)?;
    host.sh(&format!(
        "kubetide init --config {CONFIG}; age-keygen -o /root/key 2>&1; mkdir /var/bench"
    ))?;
    host.sh(&format!(
        "for n in {{1..1430}}; do openssl rand -hex 700000 | {ETCDCTL} put /lab/$n >/dev/null; done"
    ))?;
    let recipient = "\"$(age-keygen -y /root/key)\"";
    let ours = format!("kubetide backup /var/bench/b.tar.zst.age --recipient {recipient}");
    // etcdctl writes only to a file.
    let stock = format!(
        "cd /var/bench; {ETCDCTL} snapshot save db 2>&1; zstd <db | age -r {recipient} >db.zst.age; sync db.zst.age"
    );
    let (mut times, mut peak) = ([Vec::new(), Vec::new()], 0);
    for _ in 0..runs()? {
        for (command, times) in [&stock, &ours].into_iter().zip(&mut times) {
            host.sh("rm -f /var/bench/*; sync")?;
            let started = Instant::now();
            host.sh(command)?;
            times.push(started.elapsed());
        }
    }
    let [stock, own] = times;
    let (stock, own) =
        (summarise("etcdctl, zstd and age", stock), summarise("kubetide backup", own));
    println!(
        "it takes {:.2} times as long, for {}",
        own.div_duration_f64(stock),
        host.sh("du -sh /var/lib/etcd/member/snap/db")?.trim()
    );
    for command in [&ours, "kubetide restore /var/bench/b.tar.zst.age --identity /root/key --yes"] {
        peak = peak.max(peaks([host], command)?[0]);
    }
    println!("backup and restore take at most {peak} MB");
    Ok(())
}
