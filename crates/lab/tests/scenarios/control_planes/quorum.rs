//! Commands that restart etcd meet each other, a dead member, and a full database.

use std::thread;

use anyhow::{Context, Result, ensure};
use kubetide_lab::workstation::{ANNOUNCED, APPLY, Workstation};
use kubetide_lab::{Host, OutageWatch, cluster};

use super::stop_static_pod;
use crate::operator::{assert_has, eventually, refused, run, succeed, together};
use crate::scenario;

const ETCD_PHASE: &str = "kubetide init phase etcd local --config /root/phase.yaml";
const RENEW: &str = "kubetide certs renew etcd-server --restart";
const SMALL_QUOTA: &str = "20000000";

#[test]
#[ignore = "needs the lab"]
fn no_command_costs_etcd_its_quorum() -> Result<()> {
    scenario("quorum", |lab| {
        let workstation = &Workstation::new(lab)?;
        let hosts = lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13)])?;
        let hosts = hosts.each_ref();
        workstation.trust(&hosts)?;
        workstation.describe(&hosts, ANNOUNCED, "")?;
        succeed(&workstation.0, &format!("{APPLY} --yes"))?;

        a_rollout_and_renewals_take_turns(workstation, hosts)?;
        phases_take_turns_while_the_database_is_full(hosts)?;
        a_phase_keeps_the_data_and_a_copy(hosts[0])?;
        with_a_member_down_no_other_stops(hosts)?;
        a_removal_ends_a_rollout(workstation, hosts)
    })
}

fn a_rollout_and_renewals_take_turns(workstation: &Workstation, hosts: [&Host; 3]) -> Result<()> {
    workstation.describe_with_etcd_argument(&hosts, "quota-backend-bytes", SMALL_QUOTA)?;
    let watch = OutageWatch::start(&hosts)?;
    let mut apply = workstation.0.spawn(format!("{APPLY} --yes").split(' '))?;
    while !apply.next_line()?.context("apply restarted nothing")?.contains("apply the new") {}
    // A host that is busy with a renewal would refuse its part of the rollout.
    eventually(hosts[0], "test -e /var/lib/kubetide/rollout.json")?;
    let renewal = run(hosts[2], RENEW)?;
    ensure!(renewal.code == 0, "{renewal}");
    apply.wait()?.ok()?;
    let outages = watch.finish()?;
    println!("{:?}", Vec::from_iter(outages.iter().map(|it| (&it.host, it.length()))));
    assert_eq!(outages.len(), 4, "{outages:?}");
    Ok(())
}

fn phases_take_turns_while_the_database_is_full(hosts @ [cp1, ..]: [&Host; 3]) -> Result<()> {
    together(&hosts, |host| write_phase_config(host, &format!("s/{SMALL_QUOTA}/900000000/")))?;
    let value = "x".repeat(100_000);
    let is_full = (0..1000).any(|_| cp1.etcdctl(["put", "/lab/filler", &value]).is_err());
    ensure!(is_full && cp1.etcdctl(["alarm", "list"])?.contains("NOSPACE"), "etcd has room");

    let watch = OutageWatch::start(&hosts)?;
    together(&hosts, |host| succeed(host, ETCD_PHASE).map(drop))?;
    assert_eq!(watch.finish()?.len(), 3);
    assert_eq!(cp1.etcdctl(["role", "list"])?.trim(), "");
    cp1.etcdctl(["alarm", "disarm"])?;
    eventually(cp1, "kubectl --kubeconfig /etc/kubernetes/admin.conf create configmap precious")?;
    Ok(())
}

fn a_phase_keeps_the_data_and_a_copy(host: &Host) -> Result<()> {
    write_phase_config(host, "s|dataDir: .*|dataDir: /var/lib/elsewhere|")?;
    refused(host, ETCD_PHASE, &["would change from /var/lib/etcd", "would start empty"])?;

    host.sh("cd /etc/kubernetes; sed '/--leader-elect=true/a\\    - --v=1' manifests/kube-scheduler.yaml >draft
             mv draft manifests/kube-scheduler.yaml; echo 'maxPods: 222' >>/var/lib/kubelet/config.yaml")?;
    eventually(host, "pgrep -f 'kube-scheduler .*--v=[1]'")?;
    write_phase_config(host, "")?;
    for (phase, edit) in [("control-plane scheduler", "--v=1"), ("kubelet-start", "maxPods")] {
        let output = run(host, &format!("kubetide init phase {phase} --config /root/phase.yaml"))?;
        assert_has(&output.stderr, &[edit, "a copy stays in /etc/kubernetes/tmp/"]);
        output.ok()?;
        host.sh(&format!("grep -re {edit} /etc/kubernetes/tmp"))?;
    }
    host.sh("! pgrep -f 'kube-scheduler .*--v=[1]'").map(drop)
}

fn with_a_member_down_no_other_stops([cp1, cp2, cp3]: [&Host; 3]) -> Result<()> {
    write_phase_config(cp1, &format!("s/{SMALL_QUOTA}/800000000/"))?;
    stop_static_pod(cp3, "etcd")?;
    let watch = OutageWatch::start(&[cp1, cp2])?;
    eventually(cp1, "kubectl --kubeconfig /etc/kubernetes/admin.conf get configmap precious")?;
    together(&[cp1, cp2], |host| {
        assert_has(&succeed(host, RENEW)?, &["etcd, which is not restarted"]);
        Ok(())
    })?;
    let reason = ["would cost etcd its quorum", "bring cp3 back"];
    refused(cp1, ETCD_PHASE, &reason)?;
    refused(cp2, "kubetide reset --yes --skip-phases=remove-etcd-member", &reason)?;
    assert_eq!(watch.finish()?.len(), 0);
    cp3.sh("mv /root/etcd.yaml /etc/kubernetes/manifests")?;
    cluster::await_api(cp3)
}

fn a_removal_ends_a_rollout(
    workstation: &Workstation,
    hosts @ [cp1, cp2, cp3]: [&Host; 3],
) -> Result<()> {
    workstation.describe_with_etcd_argument(&hosts, "snapshot-count", "12345")?;
    let watch = OutageWatch::start(&[cp1, cp2])?;
    let apply = thread::scope(|threads| {
        let apply = threads.spawn(|| run(&workstation.0, &format!("{APPLY} --yes")));
        eventually(cp1, "grep -q kubetide.dev/stand-in /etc/kubernetes/manifests/*.yaml")?;
        succeed(cp3, "kubetide remove cp3 --yes")?;
        apply.join().ok().context("apply's thread failed")?
    })?;
    // cp2's restart may have come before the member left, but not after.
    let has_restarted = cp2.sh("pgrep -ax etcd")?.contains("12345");
    assert_eq!(watch.finish()?.len(), 1 + usize::from(has_restarted));
    assert_ne!(apply.code, 0);
    if !has_restarted {
        assert_has(&apply.stderr, &["would cost etcd its quorum"]);
    }
    assert_eq!(cluster::members(cp1)?, "cp1 cp2");
    Ok(())
}

/// The cluster's own configuration, edited by a sed script.
fn write_phase_config(host: &Host, edit: &str) -> Result<()> {
    let stored = "-ojsonpath={.data.ClusterConfiguration}";
    let stored = host.kubectl(["-nkube-system", "get", "configmap/kubeadm-config", stored])?;
    let kubelet = host.kubectl([
        "-nkube-system",
        "get",
        "configmap/kubelet-config",
        "-ojsonpath={.data.kubelet}",
    ])?;
    host.sh_with_stdin(
        &format!("sed '{edit}' >/root/phase.yaml"),
        format!("{stored}---\n{kubelet}"),
    )
    .map(drop)
}
