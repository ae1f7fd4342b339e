//! A cluster that kubeadm made reaches the next release.

use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::fixtures::{CERTIFICATE_KEY, KubeadmConfig, PodNetwork};
use kubetide_lab::floating::{ADDRESS, AddressLog};
use kubetide_lab::workstation::{ANNOUNCED, APPLY, Workstation};
use kubetide_lab::{DEFAULT_RELEASE, Host, Release, Running, Traffic};

use super::{apply, changes_nothing, interrupt};
use crate::operator::{assert_has, refused, run, succeed};
use crate::scenario;

const OLD: &str = kubetide_lab::EARLIER_RELEASE;
const SCRIPT: &str = "/root/install-kubelet.sh";
const INSTALL: &str =
    "#!/bin/sh -e\nln -sb -S .old /opt/k8s/${KUBERNETES_VERSION#v}/kubelet /usr/bin/kubelet\n";
const SCHEDULER: &str = "/etc/kubernetes/manifests/kube-scheduler.yaml";
const NODES: &str = r#"-ojsonpath={range .items[*]}{.metadata.name} {.status.nodeInfo.kubeletVersion} {.status.conditions[?(@.type=="Ready")].status} {.spec.unschedulable};{end}"#;

#[test]
#[ignore = "needs the lab"]
fn a_kubeadm_cluster_is_upgraded_under_a_writing_client() -> Result<()> {
    scenario("apply-upgrade", |lab| {
        let (workstation, started) = (&Workstation::new(lab)?, Instant::now());
        let ws = &workstation.0;
        let names = [("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21)];
        let hosts = lab.hosts_with(&Release::build(OLD)?, &names)?;
        let hosts = &Vec::from_iter(&hosts)[..];
        let &[cp1, _, cp3, w1] = hosts else { unreachable!("there are four") };
        thread::scope(|threads| {
            let loading =
                threads.spawn(|| hosts.iter().try_for_each(|it| it.load(DEFAULT_RELEASE)));
            make_with_kubeadm(hosts)?;
            loading.join().ok().context("loading the images panicked")?
        })?;
        println!("the cluster is up after {:.0?}", started.elapsed());
        workstation.trust(hosts)?;
        cp3.sh(&format!("sed -i '/- kube-scheduler$/a\\    - --v=1' {SCHEDULER}"))?;
        cp1.kubectl(["cordon", "cp3"])?;
        let pod = || cp1.kubectl(["get", "pods", "-lapp=web", "-oname"]);
        let old_pod = pod()?;

        ws.write(SCRIPT, INSTALL, 0o644)?;
        let own = format!("{ANNOUNCED}installKubelet: install-kubelet.sh\n");
        workstation.describe(hosts, &own, "")?;
        refused(ws, &format!("{APPLY} --yes"), &["cp3: ", "--v=1", "--manifest-edits"])?;

        let (mut client, mut log) = (Traffic::writes(lab, cp1)?, AddressLog::start(lab, ADDRESS)?);
        let since = Instant::now();
        apply(ws, "--manifest-edits keep -v=1 --kubeconfig-out /root/admin.conf")?;
        println!("the longest gap was {:.2?}", client.longest_gap(since)?);
        println!("{} writes, none lost", client.assert_no_write_lost(cp1)?);
        log.assert_one_holder_at_a_time(2)?;

        let upgraded =
            "cp1 v1.34.3 True ;cp2 v1.34.3 True ;cp3 v1.34.3 True true;w1 v1.34.3 True ;";
        assert_eq!(cp1.kubectl(["get", "nodes", NODES])?, upgraded);
        for host in &hosts[..3] {
            assert_has(&host.sh("curl -sfk https://127.0.0.1:6443/version")?, &["v1.34.3"]);
        }
        cp3.sh("pgrep -ax kube-scheduler | grep -e --v=1")?;
        assert_has(
            &cp1.kubectl(["-nkube-system", "get", "ds/kube-proxy", "-owide"])?,
            &["v1.34.3"],
        );
        ensure!(!pod()?.contains(&old_pod), "w1 was not drained");
        succeed(ws, "kubetide verify --kubeconfig /root/admin.conf --image lab.local/busybox:1")?;
        changes_nothing(ws)?;

        a_turn_that_failed_is_finished(ws, cp1, w1)?;
        assert_eq!(cp1.kubectl(["get", "nodes", NODES])?, upgraded);
        let nodes = cp1.kubectl(["get", "nodes", "-oyaml"])?;
        ensure!(!nodes.contains("kubetide.dev/"), "a mark is left: {nodes}");
        Ok(())
    })
}

/// The endpoint is bound by hand, and `apply` gives it to the agents.
fn make_with_kubeadm(hosts: &[&Host]) -> Result<()> {
    let (first, worker, endpoint) = (hosts[0], hosts[3], format!("{ADDRESS}:6443"));
    first.sh(&format!("ip address add {ADDRESS}/32 dev eth0"))?;
    let config = KubeadmConfig { version: OLD, endpoint: Some(&endpoint), ..Default::default() };
    cluster::init(Tool::Kubeadm, first, &config)?;
    cluster::add_pod_network(first, &PodNetwork::default())?;
    cluster::start_pods(first, "web", worker, 1)?;
    let join = cluster::join_command(Tool::Kubeadm, first)?.join(" ");
    succeed(worker, &join)?;
    for plane in &hosts[1..3] {
        succeed(plane, &format!("{join} --control-plane --certificate-key {CERTIFICATE_KEY}"))?;
    }
    first.kubectl(["wait", "nodes", "--all", "--for=condition=Ready", "--timeout=4m"])?;
    cluster::await_pods(first, "web", 1).map(drop)
}

/// A host comes back from repair with its old kubelet, the script is broken, and the next run is killed.
fn a_turn_that_failed_is_finished(ws: &Host, cp1: &Host, w1: &Host) -> Result<()> {
    w1.sh("mv /usr/bin/kubelet.old /usr/bin/kubelet; systemctl restart kubelet")?;
    let is_old = format!("--for=jsonpath={{.status.nodeInfo.kubeletVersion}}=v{OLD}");
    cp1.kubectl(["wait", "node/w1", &is_old, "--timeout=4m"])?;
    cp1.kubectl(["wait", "node/w1", "--for=condition=Ready", "--timeout=4m"])?;
    ws.write(SCRIPT, "#!/bin/sh\necho no such package >&2; exit 100\n", 0o644)?;
    let output = run(ws, &format!("{APPLY} --yes"))?;
    ensure!(output.code == 1, "{output}");
    assert_has(&output.stderr, &["installKubelet failed", "no such package", "stays cordoned"]);
    assert_has(&cp1.kubectl(["get", "node/w1"])?, &["SchedulingDisabled"]);
    ws.write(SCRIPT, INSTALL, 0o644)?;
    interrupt(ws, &["w1: install the kubelet"], Running::kill)?;
    apply(ws, "").map(drop)
}
