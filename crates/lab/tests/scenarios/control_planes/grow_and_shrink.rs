//! One, two, three, two and one control planes, under a client that writes throughout.

use anyhow::{Context, Result, ensure};
use kubetide_lab::cluster::{self, TIMEOUT, Tool};
use kubetide_lab::{Host, Lab, Traffic, binary_under_test, fixtures, lockstep};
use kubetide_lab::{wait_for, witness};

use super::{assert_no_trace, first_control_plane, join_together, reset};
use crate::operator::{assert_has, refused, run, succeed};
use crate::scenario;

const UNMANAGED: &str = r#"
apiVersion: v1
kind: Pod
metadata: {name: lone, labels: {app: lone}}
spec:
  nodeName: cp3
  terminationGracePeriodSeconds: 1
  containers: [{name: sleep, image: "lab.local/busybox:1", command: [sleep, "86400"]}]"#;

#[test]
#[ignore = "needs the lab"]
fn no_write_is_lost_and_no_pod_is_stranded() -> Result<()> {
    scenario("grow-and-shrink", |lab| {
        let [cp1, cp2, cp3] = &lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13)])?;
        let join = first_control_plane(Tool::Kubetide, cp1)?;
        let mut client = Traffic::writes(lab, cp1)?;
        refused(cp1, "kubetide remove cp1 --yes", &["last working control plane"])?;

        a_join_that_fails_takes_its_learner_back(cp1, cp3, &join)?;
        kill_after_adding_a_learner(cp1, cp3, &join, "? cp1")?;
        join_together(&[cp2], &join)?;
        assert_eq!(cluster::members(cp1)?, "cp1 cp2");
        client.await_answer()?;
        kill_after_adding_a_learner(cp1, cp3, &join, "? cp1 cp2")?;
        succeed(cp3, &join)?;
        assert_eq!(cluster::members(cp1)?, "cp1 cp2 cp3");
        client.await_answer()?;

        [cp1, cp2, cp3].into_iter().try_for_each(|host| run_pods(cp1, host))?;
        refused(cp2, "kubetide remove cp1 --yes", &["endpoint", "is the address of cp1"])?;
        blockers_are_named_and_a_failed_drain_is_undone(cp1)?;

        cluster::make_leader(cp3, &[cp1, cp2, cp3])?;
        let overrides = ["--delete-unmanaged-pods", "--ignore-disruption-budgets"];
        remove_from_a_workstation(lab, cp1, &[&["cp3", "--yes"], &overrides[..]].concat())?;
        assert_eq!(cluster::members(cp1)?, "cp1 cp2");
        reset(cp3, "")?;
        assert_no_trace(cp1, "cp3")?;
        client.await_answer()?;

        cluster::make_leader(cp2, &[cp1, cp2])?;
        succeed(cp2, "kubetide remove cp2 --yes")?;
        witness::assert_clean(cp2)?;
        assert_no_trace(cp1, "cp2")?;

        println!("{} writes were acknowledged", client.assert_no_write_lost(cp1)?);
        wait_for("no pod to be Terminating", TIMEOUT, || {
            Ok((!cp1.kubectl(["get", "pods", "-A"])?.contains("Terminating")).then_some(()))
        })?;
        for host in [cp2, cp3] {
            let (released, failed) = witness::cni_deletions(host)?;
            ensure!(released >= 2 && failed == 0, "CNI DEL: {released} ok, {failed} failed");
        }
        Ok(())
    })
}

/// The others cannot reach this host's member, so it never catches up.
fn a_join_that_fails_takes_its_learner_back(cp1: &Host, host: &Host, join: &str) -> Result<()> {
    let words: Vec<_> = join.split(' ').collect();
    let [_, _, endpoint, _, token, _, pin, _, _, key] = words[..] else { anyhow::bail!("{join}") };
    let config = format!(
        "apiVersion: kubeadm.k8s.io/v1beta4\nkind: JoinConfiguration\n\
         discovery: {{bootstrapToken: {{apiServerEndpoint: '{endpoint}', token: {token}, caCertHashes: ['{pin}']}}}}\n\
         controlPlane: {{certificateKey: '{key}'}}\ntimeouts: {{etcdAPICall: 6s}}\n"
    );
    host.write("/root/join.yaml", config, 0o600)?;
    let rule = "OUTPUT -p tcp --dport 2380 -j REJECT";
    host.sh(&format!("iptables -A {rule}"))?;
    let output = run(host, "kubetide join --config /root/join.yaml")?;
    assert_eq!(output.code, 1, "{output}");
    assert_has(&output.stderr, &["promote this learner to a voter", "remove the etcd learner"]);
    assert_eq!(cluster::members(cp1)?, "cp1");
    host.sh(&format!("iptables -D {rule}"))?;
    reset(host, "")
}

fn kill_after_adding_a_learner(cp1: &Host, host: &Host, join: &str, members: &str) -> Result<()> {
    let argv: Vec<_> = join.split(' ').collect();
    lockstep::kill_after(host, &argv, |step| step.kind == "add-learner")?.context("no learner")?;
    assert_eq!(cluster::members(cp1)?, members);
    Ok(())
}

/// They do not tolerate a cordon, so a drain is rid of them for good.
fn run_pods(cp1: &Host, node: &Host) -> Result<()> {
    let tolerant = fixtures::busybox_deployment(node.name(), node.name(), 2);
    let role = "{key: node-role.kubernetes.io/control-plane, operator: Exists}";
    cp1.apply(&tolerant.replace("{operator: Exists}", role))?;
    cluster::await_pods(cp1, node.name(), 2).map(drop)
}

fn blockers_are_named_and_a_failed_drain_is_undone(cp1: &Host) -> Result<()> {
    let is_cordoned = || cp1.kubectl(["get", "node/cp3", "-ojsonpath={.spec.unschedulable}"]);
    let budget = |at_least: u32| {
        cp1.kubectl(["delete", "pdb/keep", "--ignore-not-found"])?;
        cp1.kubectl(
            format!("create pdb keep --selector=app=cp3 --min-available={at_least}").split(' '),
        )?;
        cp1.kubectl([
            "wait",
            "pdb/keep",
            "--for=jsonpath={.status.currentHealthy}=2",
            "--timeout=4m",
        ])
    };
    cp1.apply(UNMANAGED)?;
    cluster::await_pods(cp1, "lone", 1)?;
    budget(2)?;
    let blockers = ["default/lone", "--delete-unmanaged-pods"];
    refused(cp1, "kubetide remove cp3 --yes", &blockers)?;
    assert_eq!(is_cordoned()?, "");

    // A budget may be lifted once the node is cordoned, so the drain is tried.
    let output = run(cp1, "kubetide remove cp3 --yes --delete-unmanaged-pods --timeout 3s")?;
    assert_has(
        &output.stderr,
        &["default/keep allows no eviction", "] cordon cp3", "--ignore-disruption-budgets"],
    );
    assert_eq!((output.code, is_cordoned()?.as_str()), (1, ""));

    // One pod may go, and its successor has nowhere to start.
    budget(1)?;
    let output = run(cp1, "kubetide remove cp3 --yes --delete-unmanaged-pods --timeout 3s")?;
    assert_eq!(output.code, 1, "{output}");
    assert_has(&output.stderr, &["disruption budget", "uncordon cp3"]);
    assert_eq!(is_cordoned()?, "");
    assert_eq!(cluster::members(cp1)?, "cp1 cp2 cp3");
    cluster::await_pods(cp1, "cp3", 2).map(drop)
}

/// With an admin's kubeconfig, and no key of etcd's.
fn remove_from_a_workstation(lab: &Lab, cp1: &Host, arguments: &[&str]) -> Result<()> {
    let kubeconfig = tempfile::NamedTempFile::new()?;
    std::fs::write(&kubeconfig, cp1.read("/etc/kubernetes/admin.conf")?)?;
    let program = binary_under_test()?.context("no program is under test")?;
    let (program, kubeconfig) = (program.to_string_lossy(), kubeconfig.path().to_string_lossy());
    let output =
        lab.outside([&[&program, "remove", "--kubeconfig", &kubeconfig], arguments].concat())?;
    println!("workstation# kubetide remove {arguments:?}\n{output}\n");
    assert_has(&output.ok()?, &["may register again"]);
    Ok(())
}
