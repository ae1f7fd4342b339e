//! One cluster from blank hosts to blank hosts.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kubetide_lab::workstation::{ANNOUNCED, APPLY, FILE, Workstation};
use kubetide_lab::{Host, Lab, Running, Traffic, cluster, wait_for, witness};

use super::{apply, changes_nothing, destroy, interrupt};
use crate::operator::{assert_has, eventually, refused, run, succeed};
use crate::scenario;

const CHANGED: &str = "apiServer:
  certSANs: [api.lab.test]
  extraArgs: [{name: event-ttl, value: 2h}]
";
const API_FLAGS: &str = "pgrep -ax kube-apiserver";

#[test]
#[ignore = "needs the lab"]
fn a_cluster_is_created_reconfigured_replaced_and_destroyed() -> Result<()> {
    scenario("apply", |lab| {
        let workstation = &Workstation::new(lab)?;
        let ws = &workstation.0;
        let [cp1, cp2, cp3, w1, w2] =
            &lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21), ("w2", 22)])?;
        let hosts = &[cp1, cp2, cp3, w1, w2];
        w2.sh("useradd -m -p '*' ops; cp -r /root/.ssh /home/ops; chown -R ops /home/ops/.ssh; echo 'ops ALL=NOPASSWD: ALL' >/etc/sudoers.d/ops")?;
        [cp2, w2].iter().try_for_each(|host| host.sh("rm /usr/bin/kubetide").map(drop))?;
        let file = Workstation::file(hosts, ANNOUNCED, "")
            .replace("name: w2,", "name: w2, ssh: {user: ops}, labels: {disk: ssd},");
        nothing_changes_before_all_is_checked(workstation, hosts, &file)?;

        apply(ws, "--kubeconfig-out /root/admin.conf")?;
        assert_eq!(ws.sh("stat -c %a /root/admin.conf")?.trim(), "600");
        succeed(ws, "kubetide verify --kubeconfig /root/admin.conf --image lab.local/busybox:1")?;
        assert_eq!(cluster::members(cp1)?, "cp1 cp2 cp3");
        assert_eq!(cp1.kubectl(["get", "nodes", "-ldisk=ssd", "-oname"])?.trim(), "node/w2");
        w2.sh("/usr/local/bin/kubetide --version")?;
        changes_nothing(ws)?;
        a_second_apply_is_told_who_is_at_work(ws, &file)?;

        let mut client = Traffic::writes(lab, cp1)?;
        a_change_reaches_all_or_none(workstation, hosts)?;
        client.await_answer()?;
        let new = all_control_planes_are_replaced(lab, workstation, hosts)?;
        client.assert_no_write_lost(&new[0])?;

        refused(ws, "kubetide destroy -f /root/cluster.yaml", &["The plan:", "not confirmed"])?;
        destroy(ws, &[&new[0], &new[1], &new[2], w1, w2])
    })
}

fn nothing_changes_before_all_is_checked(
    workstation: &Workstation,
    hosts: &[&Host],
    file: &str,
) -> Result<()> {
    let state = || {
        let of =
            |host: &&Host| Ok(witness::snapshot(host)? + &host.sh("ls /usr/local/bin /dev/shm")?);
        hosts.iter().map(of).collect::<Result<Vec<_>>>()
    };
    let (ws, before) = (&workstation.0, state()?);
    workstation.trust(&hosts[1..])?;
    for (text, code, phrases) in [
        (file.into(), 3, &["cp1 (198.18.0.11): its SSH host key is not known", "ssh-keyscan"][..]),
        (file.replace(".0.21", ".0.59"), 3, &["w1 (198.18.0.59): cannot be reached"]),
        (
            file.replace(".0.21", ".0.12"),
            2,
            &["hosts[3].address: 198.18.0.12 is also the address of cp2"],
        ),
        (file.replace("name: w1", "name: 'w1;$(reboot)'"), 2, &["is not a valid node name"]),
    ] {
        ws.write(FILE, text, 0o600)?;
        let output = run(ws, &format!("{APPLY} --yes"))?;
        ensure!(output.code == code, "{output}");
        assert_has(&output.stderr, phrases);
    }
    workstation.trust(&hosts[..1])?;
    ws.write(FILE, file, 0o600)?;
    hosts[2].sh("sysctl -q net.ipv4.ip_forward=0")?;

    let plan = succeed(ws, &format!("{APPLY} --dry-run"))?;
    assert_has(
        &plan,
        &["cp2: install this kubetide", "cp3: prepare", "cp1: become the first control plane"],
    );
    assert_eq!(state()?, before);
    Ok(())
}

fn a_second_apply_is_told_who_is_at_work(ws: &Host, file: &str) -> Result<()> {
    ws.write(FILE, file.replace("disk: ssd", "disk: nvme"), 0o600)?;
    let asking = format!("mkfifo /root/answer; exec {APPLY} <>/root/answer");
    let mut first = ws.spawn(["sh", "-c", &asking])?;
    while !first.next_line()?.context("it did not ask")?.contains("label disk=nvme") {}
    refused(
        ws,
        &format!("{APPLY} --yes"),
        &["another run holds the lock: kubetide apply", " on ws "],
    )?;
    ws.sh("echo y >/root/answer")?;
    first.wait()?.ok().map(drop)
}

fn a_change_reaches_all_or_none(workstation: &Workstation, hosts: &[&Host]) -> Result<()> {
    let (ws, planes) = (&workstation.0, &hosts[..3]);
    workstation.describe(hosts, ANNOUNCED, CHANGED)?;
    apply(ws, "")?;
    let before = planes.iter().map(|host| host.sh(API_FLAGS)).collect::<Result<Vec<_>>>()?;
    for (host, flags) in planes.iter().zip(&before) {
        assert_has(flags, &["--event-ttl=2h"]);
        host.sh("curl -sf --cacert /etc/kubernetes/pki/ca.crt --resolve api.lab.test:6443:127.0.0.1 https://api.lab.test:6443/livez")?;
    }

    workstation.describe(hosts, ANNOUNCED, &CHANGED.replace("event-ttl", "event-tll"))?;
    let output = run(ws, &format!("{APPLY} --yes"))?;
    ensure!(output.code == 1, "{output}");
    assert_has(&output.stderr, &["cp1: ", "unknown flag: --event-tll", "is rolled back"]);
    assert_has(&planes[0].sh(API_FLAGS)?, &["--event-ttl=2h"]);
    for (host, flags) in planes.iter().zip(&before).skip(1) {
        assert_eq!(host.sh(API_FLAGS)?, *flags, "it went on to {}", host.name());
    }

    // Its kubelet has no other API server, so after a slow rollback its Node is not yet Ready again.
    planes[1].kubectl(["wait", "nodes", "--all", "--for=condition=Ready", "--timeout=4m"])?;

    let elsewhere = Workstation::file(hosts, ANNOUNCED, "").replace("10.244.0.0", "10.245.0.0");
    ws.write(FILE, elsewhere, 0o600)?;
    refused(ws, APPLY, &["cannot change in a running cluster", "podSubnet"])?;
    workstation.describe(hosts, ANNOUNCED, CHANGED)?;
    changes_nothing(ws)
}

fn all_control_planes_are_replaced(
    lab: &Lab,
    workstation: &Workstation,
    hosts: &[&Host],
) -> Result<[Host; 3]> {
    let (ws, new) = (&workstation.0, lab.hosts([("cp4", 14), ("cp5", 15), ("cp6", 16)])?);
    let [cp4, cp5, cp6] = &new;
    workstation.trust(&[cp4, cp5, cp6])?;
    workstation.describe(&[cp4, cp5, cp6, hosts[3], hosts[4]], ANNOUNCED, CHANGED)?;

    // An order must have reached its host for a kill to fall in the middle of it.
    let kill_while = |host: &Host, command: &str| {
        let (host, probe) = (host.clone(), format!("pgrep -f '^kubetide {command}'"));
        move |apply: &Running| eventually(&host, &probe).and_then(|_| apply.kill())
    };
    interrupt(ws, &["cp4: join as a control plane"], kill_while(cp4, "join"))?;
    interrupt(ws, &["cp1: note that it is leaving"], Running::kill)?;
    interrupt(ws, &[": drain, leave"], |_| {
        let is_leaving = |host: &&Host| host.sh("pgrep -f '^kubetide remove'").is_ok();
        wait_for("a removal to begin", cluster::TIMEOUT, || {
            Ok(hosts.iter().copied().find(is_leaving))
        })?;
        ws.cut()
    })?;
    ws.heal()?;
    interrupt(ws, &[": drain, leave"], Running::kill)?;
    apply(&ws.with_deadline(Duration::from_mins(20)), "--prune")?;

    assert_eq!(cluster::members(cp4)?, "cp4 cp5 cp6");
    assert_eq!(cluster::nodes(cp4)?, "cp4 cp5 cp6 w1 w2");
    assert_has(&cp6.sh(API_FLAGS)?, &["--event-ttl=2h"]);
    hosts[..3].iter().try_for_each(|host| witness::assert_clean(host))?;
    changes_nothing(ws)?;
    Ok(new)
}
