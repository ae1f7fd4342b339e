//! Two hosts leave one cluster in a single run each, and a second one while being killed.

use anyhow::Result;
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::fixtures::{self, KubeadmConfig, PodNetwork, ProxyMode};
use kubetide_lab::lockstep::{self, Step};
use kubetide_lab::{Host, Lab, witness};

use super::foreign::Planted;
use super::{SET_ASIDE, assert_has, join, only_copy, reset, run_pods, run_reset, signal};
use crate::scenario;

const PODS: u32 = 20;
const WITH_EVENTS: &[&str] = &["--yes", "--progress=json"];

#[test]
#[ignore = "needs the lab"]
fn hosts_that_kubeadm_made() -> Result<()> {
    scenario("reset-kubeadm", |lab| story(lab, Tool::Kubeadm))
}

#[test]
#[ignore = "needs the lab"]
fn hosts_that_kubetide_made() -> Result<()> {
    scenario("reset-kubetide", |lab| story(lab, Tool::Kubetide))
}

fn story(lab: &Lab, tool: Tool) -> Result<()> {
    let [cp, worker] = &lab.hosts([("cp1", 11), ("w1", 21)])?;
    let before = Planted::on(worker, "before", 1, "INPUT")?;
    nothing_is_left_to_reset(cp)?;
    let network = PodNetwork::default();
    cluster::init(tool, cp, &KubeadmConfig::default())?;
    cluster::add_pod_network(cp, &network)?;
    run_pods(cp, cp, PODS)?;
    join(tool, cp, worker, &network)?;
    let after = Planted::on(worker, "after", 2, "FORWARD")?;
    run_pods(cp, worker, PODS)?;
    the_witness_sees_a_live_node(cp, tool);

    let control_plane_kinds = a_last_control_plane_releases_every_pod(cp)?;
    let first_copy = only_copy(cp)?;
    cp.power_off()?;
    looking_and_declining_change_nothing(worker)?;
    let worker_kinds = a_worker_does_without_its_cluster(worker)?;
    [&before, &after].into_iter().try_for_each(|planted| planted.assert_untouched(worker))?;
    nothing_is_left_to_reset(worker)?;
    cp.boot()?;
    nothing_is_left_to_reset(cp)?;

    // It sorts after the first network's config, and wants the same bridge.
    let network = PodNetwork { name: "newnet", prefix: "10.245", ..network };
    let (pod_subnet, proxy_mode) = ("10.245.0.0/16", Some(ProxyMode::Nftables));
    cluster::init(tool, cp, &KubeadmConfig { pod_subnet, proxy_mode, ..Default::default() })?;
    cluster::add_pod_network(cp, &network)?;
    run_pods(cp, cp, 1)?;
    join(tool, cp, worker, &network)?;
    for address in run_pods(cp, worker, 2)? {
        assert!(address.starts_with("10.245.21."), "{address}");
        let ask = format!("curl -sf --retry 20 --retry-all-errors http://{address}:8080");
        assert_has(&worker.sh(&ask)?, &["w1-"]);
    }

    let seen = witness::assert_clean(worker).expect_err("a live node is not clean").to_string();
    assert_has(&seen, &["\nnftables table ip kube-proxy"]);

    killed_after_every_step(cp, &control_plane_kinds)?;
    // Each is the last copy of another cluster, so both are there.
    cp.sh(&format!("ls {first_copy}/etcd/member/snap/db; mv {first_copy} /root"))?;
    only_copy(cp)?;
    cp.power_off()?;
    killed_after_every_step(worker, &worker_kinds)?;
    [&before, &after].into_iter().try_for_each(|planted| planted.assert_untouched(worker))
}

fn the_witness_sees_a_live_node(host: &Host, tool: Tool) {
    let seen = witness::assert_clean(host).expect_err("a live node is not clean").to_string();
    assert_has(&seen, &["\ncontainer ", "\nnamespace cni-", "\nlink veth", "\nlink cni0"]);
    assert_has(&seen, &["\nroute 10.244.21.0/24 via", "\nrule -A KUBE-", "\nmount ", " etcd\n"]);
    assert_has(&seen, &["/networks/labnet/10.244.11.", "/results/labnet-", "10-labnet.conflist"]);
    assert_has(&seen, &["\nfile /etc/kubernetes/pki/ca.key", "\nfile /var/lib/kubelet/config"]);
    assert_has(&seen, &["\ncgroup /sys/fs/cgroup/", "\nunit kubepods.slice"]);
    assert_eq!(seen.contains("\nstate /var/lib/kubetide/record.json"), tool == Tool::Kubetide);
}

fn nothing_is_left_to_reset(host: &Host) -> Result<()> {
    let before = witness::snapshot(host)?;
    assert_has(&run_reset(host, &[], "")?.ok()?, &["Nothing was changed."]);
    assert_eq!(witness::snapshot(host)?, before);
    Ok(())
}

/// Returns the kinds of step that it took.
fn a_last_control_plane_releases_every_pod(cp: &Host) -> Result<Vec<String>> {
    let (released_before, failed_before) = witness::cni_deletions(cp)?;
    let output = reset(cp, WITH_EVENTS)?;
    let (released, failed) = witness::cni_deletions(cp)?;
    assert!(released >= released_before + PODS as usize, "only {released} were released");
    assert_eq!(failed, failed_before, "the plugin lost the API server");
    assert_has(&output.stdout, &[&only_copy(cp)?, "it is the last copy"]);
    Ok(witness::finished_kinds(&output.stderr))
}

fn looking_and_declining_change_nothing(worker: &Host) -> Result<()> {
    // A running kubelet touches its own files.
    signal(worker, "kubelet", "STOP")?;
    let before = witness::snapshot(worker)?;
    let forecast = run_reset(worker, &["--dry-run"], "")?.ok()?;
    assert_has(
        &forecast,
        &[
            "remove 20 pods on the pod network",
            "10-labnet.conflist aside\n      only the cluster's pods used this network",
            "87-podman-before.conf\n      package podman-before owns it",
            "90-shop-after.conf\n      nothing shows that the cluster made or used it",
            "/var/lib/etcd\n      nothing shows that it belongs to this node's etcd member",
        ],
    );
    for answer in ["", "n\n"] {
        let output = worker.run_with_stdin(["kubetide", "reset"], answer)?;
        assert_eq!(output.code, 3, "{output}");
        assert_has(&output.stderr, &["remove 20 pods", "Go ahead?", "Nothing was changed."]);
    }
    assert_eq!(witness::snapshot(worker)?, before);
    signal(worker, "kubelet", "CONT")
}

/// Returns the kinds of step that it took.
fn a_worker_does_without_its_cluster(worker: &Host) -> Result<Vec<String>> {
    let others_rules = "iptables-save | grep -v -e KUBE- -e '^#' | sed 's/ \\[.*\\]$//'";
    let rules = worker.sh(others_rules)?;
    fixtures::hung_mount(worker, "/var/lib/kubelet/plugins/hung")?;
    let output = run_reset(worker, &["--progress=json"], "y\n")?;
    output.clone().ok()?;
    witness::assert_clean(worker)?;
    assert_has(&output.stderr, &["did not release 20 pods", "plugins/busy-after"]);
    assert_eq!(worker.sh(others_rules)?, rules);
    worker.sh(&format!("ls {SET_ASIDE}/cni-*/etc/cni/net.d/10-labnet.conflist"))?;
    Ok(witness::finished_kinds(&output.stderr))
}

/// Each run is killed after the first step that no earlier run was killed after.
fn killed_after_every_step(host: &Host, kinds: &[String]) -> Result<()> {
    let mut killed: Vec<Step> = Vec::new();
    let has = |killed: &[Step], kind: &str| killed.iter().any(|step| step.kind == kind);
    loop {
        if !has(&killed, "unmount") {
            // Unmounting runs beside other steps, so a kill after one of those may find it done.
            host.sh("mount --mkdir -t tmpfs tmpfs /var/lib/kubelet/plugins/spare")?;
        }
        if !has(&killed, "delete-cgroups") {
            // The same goes for these. This one has the cgroupfs driver's name.
            host.sh("cd /sys/fs/cgroup; [[ -e cgroup.procs ]] || cd pids; mkdir -p kubepods")?;
        }
        let is_new = |step: &Step| !killed.contains(step);
        match lockstep::kill_after(host, &["kubetide", "reset", "--yes"], is_new)? {
            Some(step) => killed.push(step),
            None => break,
        }
    }
    println!("{}: killed after each of {killed:#?}", host.name());
    for kind in kinds {
        assert!(has(&killed, kind), "no run was killed after {kind}");
    }
    witness::assert_clean(host)
}
