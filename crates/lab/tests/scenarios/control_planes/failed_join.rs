//! Joins that cannot work are refused, or leave the cluster as it was.

use anyhow::{Result, ensure};
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::{Host, witness};

use super::{first_control_plane, reset};
use crate::diagnosis::{await_health, finds};
use crate::operator::{assert_has, eventually, refused, run, succeed};
use crate::scenario;

const KUBECTL: &str = "kubectl --kubeconfig /etc/kubernetes/admin.conf";

#[test]
#[ignore = "needs the lab"]
fn it_is_refused_or_leaves_etcd_again() -> Result<()> {
    scenario("failed-join", |lab| {
        let [cp1, cp2, cp3] = &lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13)])?;
        let join = first_control_plane(Tool::Kubetide, cp1)?;
        let patched = &format!("{join} --patches /root/patches");

        refused(cp2, &format!("{join} --node-name {}", "a".repeat(64)), &["over 63 characters"])?;
        for (component, flag, phrase) in [
            ("kube-apiserver", "--audit-policy-file=/root/policy", "its pod would not see"),
            ("etcd", "--advertise-client-urls=https://198.18.0.11:2379", "not this host's address"),
        ] {
            add_flag(cp2, component, flag)?;
            refused(cp2, patched, &[phrase, "[Arguments]"])?;
        }
        witness::assert_clean(cp2)?;

        add_flag(cp2, "kube-apiserver", "--no-such-flag")?;
        let output = run(cp2, patched)?;
        ensure!(output.code == 1, "{output}");
        assert_has(&output.stderr, &["unknown flag: --no-such-flag"]);
        ensure!(!output.stderr.contains("warning:"), "{output}");
        assert_eq!(cluster::members(cp1)?, "cp1");
        reset(cp2, "")?;
        assert_eq!(cp2.sh("find /var/lib /etc/kubernetes -name ca.key")?, "");

        a_node_that_a_killed_removal_left_stops_no_join(cp1, cp2, cp3, &join)?;
        a_worker_that_the_api_rejects_is_found(cp1, cp2)?;
        anonymous_requests_are_off(cp1, cp2)
    })
}

fn add_flag(host: &Host, component: &str, flag: &str) -> Result<()> {
    host.sh("rm -rf /root/patches")?;
    let patch = format!("[{{op: add, path: /spec/containers/0/command/-, value: '{flag}'}}]");
    host.write(&format!("/root/patches/{component}+json.yaml"), patch, 0o644)
}

fn a_node_that_a_killed_removal_left_stops_no_join(
    cp1: &Host,
    gone: &Host,
    new: &Host,
    join: &str,
) -> Result<()> {
    for host in [gone, new] {
        succeed(host, join)?;
    }
    gone.power_off()?;
    kill_removal(cp1, gone)?;
    reset(new, "")?;
    succeed(new, join)?;
    assert_eq!(cluster::members(cp1)?, "cp1 cp3");
    gone.boot()?;
    reset(gone, "--abandon-etcd")
}

/// The removal is killed between the member and the Node.
fn kill_removal(survivor: &Host, gone: &Host) -> Result<()> {
    let name = gone.name();
    eventually(survivor, &format!("{KUBECTL} get node/{name} | grep NotReady"))?;
    witness::kill_after(
        survivor,
        &["kubetide", "remove", name, "--yes", "--powered-off"],
        "remove-member",
    )
}

fn a_worker_that_the_api_rejects_is_found(cp1: &Host, worker: &Host) -> Result<()> {
    cluster::join(Tool::Kubetide, cp1, worker)?;
    await_health(worker)?;
    cp1.kubectl(["delete", "node", worker.name()])?;
    finds(worker, "node-missing")?;
    worker.sh("openssl req -x509 -newkey ed25519 -nodes -subj /O=system:nodes/CN=system:node:cp2 -out /root/crt -keyout /root/key 2>&1
        cat /root/crt /root/key >/var/lib/kubelet/pki/kubelet-client-current.pem")?;
    finds(worker, "credential-rejected")?;
    reset(worker, "")
}

fn anonymous_requests_are_off(cp1: &Host, host: &Host) -> Result<()> {
    let join = cluster::join_command(Tool::Kubetide, cp1)?.join(" ");
    cp1.sh(r"sed 's/^    - kube-apiserver$/&\n    - --anonymous-auth=false/' \
        /etc/kubernetes/manifests/kube-apiserver.yaml >/root/edited
        mv /root/edited /etc/kubernetes/manifests/kube-apiserver.yaml; pkill -KILL -x kube-apiserver")?;
    eventually(cp1, "curl -sk https://127.0.0.1:6443/readyz | grep Unauthorized")?;
    refused(host, &join, &["takes no anonymous requests", "--discovery-file"])
}
