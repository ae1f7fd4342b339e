//! A cluster that kubeadm made loses control planes, and gets new ones.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::{Host, Lab};

use super::{
    ENDPOINT, assert_no_trace, first_control_plane, join_together, reset, stop_static_pod,
};
use crate::operator::{assert_has, refused, succeed};
use crate::scenario;

const BOOT_SCRIPT: &str = include_str!("../../../../../docs/examples/control-plane-boot.sh");
const SECRETS: &str =
    "ca.crt ca.key sa.key sa.pub front-proxy-ca.crt front-proxy-ca.key etcd/ca.crt etcd/ca.key";
const WRITTEN: &str = "find /etc/kubernetes /var/lib/kubetide -printf '%p %T@\n' | sort; pgrep -x 'kubelet|etcd|kube-apiserver'";
const DATABASE: &str = r#"
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      nodeSelector: {kubernetes.io/hostname: cp3}
      tolerations: [{operator: Exists}]
      containers: [{name: sleep, image: "lab.local/busybox:1", command: [sleep, "86400"]}]"#;

#[test]
#[ignore = "needs the lab"]
fn an_operator_removes_and_resets_them() -> Result<()> {
    scenario("dead-by-hand", |lab| {
        // One address is the start of the other.
        let [cp1, cp2, cp3, cp4] =
            &lab.hosts([("cp1", 11), ("cp2", 2), ("cp3", 21), ("cp4", 14)])?;
        let join = first_control_plane(Tool::Kubeadm, cp1)?;
        join_together(&[cp2, cp3], &join)?;
        let status = "{\"data\": {\"ClusterStatus\": \"apiEndpoints: {cp1: {bindPort: 6443}, cp2: {bindPort: 6443}}\"}}";
        cp1.kubectl(["patch", "-nkube-system", "cm/kubeadm-config", "--patch", status])?;

        cp2.power_off()?;
        let lost_power = Instant::now();
        sleep(Duration::from_secs(1));
        a_healthy_member_stays(cp1, cp3)?;
        refused(cp4, &join, &["the etcd member cp2 is down", "kubetide remove cp2"])?;
        bad_credentials_remove_nobody(cp1, cp4, &join)?;
        // etcd's own view of a silent peer changes after a minute.
        sleep(Duration::from_secs(61).saturating_sub(lost_power.elapsed()));
        a_healthy_member_stays(cp1, cp3)?;

        succeed(cp1, "kubetide remove 198.18.0.2 --yes")?;
        assert_no_trace(cp1, "cp2")?;
        assert_eq!(cluster::members(cp1)?, "cp1 cp3");
        assert_eq!(cluster::nodes(cp1)?, "cp1 cp3");
        let status = cp1.kubectl([
            "get",
            "-nkube-system",
            "cm/kubeadm-config",
            "-ojsonpath={.data.ClusterStatus}",
        ])?;
        assert!(status.contains("cp1") && !status.contains("cp2"), "{status}");
        cp1.sh("etcdutl snapshot status /var/lib/kubetide/etcd-snapshot.db")?;
        assert_has(&succeed(cp1, "kubetide remove cp2 --yes")?, &["Nothing was changed"]);

        succeed(cp4, &join.replacen("kubetide", "kubeadm", 1))?;
        cp2.boot()?;
        reset(cp2, "")?;
        assert_eq!(cluster::members(cp1)?, "cp1 cp3 cp4");

        cp1.kubectl(["delete", "node", "cp4"])?;
        reset(cp4, "")?;
        assert_eq!(cluster::members(cp1)?, "cp1 cp3");
        succeed(cp4, &join)?;
        assert_eq!(cluster::members(cp1)?, "cp1 cp3 cp4");

        stop_static_pod(cp4, "kube-apiserver")?;
        stop_static_pod(cp4, "etcd")?;
        reset(cp4, "")?;
        assert_eq!(cluster::members(cp1)?, "cp1 cp3");
        Ok(())
    })
}

fn a_healthy_member_stays(cp1: &Host, cp3: &Host) -> Result<()> {
    let cordoned = || cp1.kubectl(["get", "nodes", "-ojsonpath={.items[*].spec.unschedulable}"]);
    let before = cp3.sh(WRITTEN)?;
    let arithmetic = ["would cost etcd its quorum", "2 voters would remain, 1 of them healthy"];
    std::thread::scope(|threads| {
        let reset = threads.spawn(|| refused(cp3, "kubetide reset -f", &arithmetic));
        refused(cp1, "kubetide remove cp3 --yes", &arithmetic)?;
        reset.join().ok().context("an assertion failed")?
    })?;
    assert_eq!(cp3.sh(WRITTEN)?, before);
    assert_eq!(cordoned()?, "");
    assert_eq!(cluster::members(cp1)?, "cp1 cp2 cp3");
    Ok(())
}

fn bad_credentials_remove_nobody(cp1: &Host, host: &Host, join: &str) -> Result<()> {
    let replace = "--replace-dead --dead-for 1s";
    let wrong_key = format!("{}{}", &join[..join.len() - 64], "0".repeat(64));
    refused(host, &format!("{wrong_key} {replace}"), &["the certificate key is not the one"])?;
    for (name, stand_in, cause) in [
        ("sa.key", "apiserver.key", "sa.key is not this cluster's"),
        ("front-proxy-ca.crt", "ca.crt", "front-proxy-ca.crt is not this cluster's"),
        ("etcd/ca.key", "ca.key", "etcd"),
    ] {
        provision(cp1, host)?;
        host.write(
            &format!("/srv/secrets/{name}"),
            cp1.read(&format!("/etc/kubernetes/pki/{stand_in}"))?,
            0o600,
        )?;
        refused(host, &format!("boot {ENDPOINT} --dead-for 1s"), &[cause])?;
        host.sh("rm -r /etc/kubernetes/pki")?;
    }
    assert_eq!(cluster::members(cp1)?, "cp1 cp2 cp3");
    Ok(())
}

/// Gives a host the documented boot script, as `boot`, and a secret store.
fn provision(cp1: &Host, host: &Host) -> Result<()> {
    for name in SECRETS.split(' ') {
        let secret = cp1.read(&format!("/etc/kubernetes/pki/{name}"))?;
        host.write(&format!("/srv/secrets/{name}"), secret, 0o600)?;
    }
    host.write("/usr/local/bin/fetch-secret", "#!/bin/sh\nexec cat \"/srv/secrets/$1\"\n", 0o755)?;
    host.write("/usr/local/bin/boot", BOOT_SCRIPT, 0o755)
}

#[test]
#[ignore = "needs the lab"]
fn an_autoscaling_group_replaces_them() -> Result<()> {
    scenario("dead-replaced", |lab| {
        let [cp1, cp2, cp3] = &lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13)])?;
        let join = first_control_plane(Tool::Kubeadm, cp1)?;
        join_together(&[cp2, cp3], &join)?;
        cp1.apply(DATABASE)?;
        cluster::await_pods(cp1, "db", 1)?;
        // As a month after init: no token, and no uploaded certificates.
        cp1.kubectl(["delete", "secrets", "-nkube-system", "--all"])?;

        cp3.remove()?;
        let cp4 = &new_instance(lab, cp1, "cp4", 14)?;
        succeed(cp4, &format!("boot {ENDPOINT} --dead-for 15s"))?;
        assert_eq!(cluster::members(cp1)?, "cp1 cp2 cp4");
        assert_has(&succeed(cp4, &format!("boot {ENDPOINT}"))?, &["Nothing was changed"]);
        assert_eq!(cluster::nodes(cp1)?, "cp1 cp2 cp3 cp4", "its StatefulSet pod may still run");
        refused(cp1, "kubetide remove cp3 --yes", &["default/db-0", "--powered-off"])?;
        succeed(cp1, "kubetide remove cp3 --yes --powered-off")?;
        assert_no_trace(cp1, "cp3")?;

        cp2.remove()?;
        let cp5 = &new_instance(lab, cp1, "cp5", 12)?;
        cp5.sh("cp -r /srv/secrets /etc/kubernetes/pki")?;
        succeed(cp5, &format!("kubetide join {ENDPOINT} --control-plane"))?;
        assert_eq!(cluster::members(cp1)?, "cp1 cp4 cp5");
        assert_no_trace(cp1, "cp2")?;

        let cp6 = &new_instance(lab, cp1, "cp6", 16)?;
        a_member_that_comes_back_stays(cp4, cp6)?;
        assert_eq!(cluster::members(cp1)?, "cp1 cp4 cp5 cp6");

        cp6.cut()?;
        refused(cp6, "kubetide reset -f", &["--abandon-etcd"])?;
        let warned = crate::operator::run(cp6, "kubetide reset -f --abandon-etcd")?;
        let (_, command) = warned.stderr.split_once("control plane, run: ").context("no advice")?;
        succeed(cp1, &format!("{} --yes", command.lines().next().unwrap_or_default()))?;
        warned.ok()?;
        cp6.sh("ls /var/lib/kubetide/set-aside/cluster-*/etcd/member")?;
        assert_no_trace(cp1, "cp6")
    })
}

fn new_instance(lab: &Lab, cp1: &Host, name: &str, number: u8) -> Result<Host> {
    let host = lab.host(name, number)?;
    provision(cp1, &host).map(|()| host)
}

fn a_member_that_comes_back_stays(member: &Host, newcomer: &Host) -> Result<()> {
    member.cut()?;
    let mut boot = newcomer.spawn(["boot", ENDPOINT, "--dead-for", "3m"])?;
    let waits = format!("give the etcd member {}", member.name());
    while !boot.next_line()?.context("the join did not wait")?.contains(&waits) {}
    member.heal()?;
    boot.wait()?.ok().map(drop)
}
