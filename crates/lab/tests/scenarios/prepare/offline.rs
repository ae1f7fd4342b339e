//! From bare hosts to a cluster and its next release, with no network but SSH.

use anyhow::{Result, ensure};
use kubetide_lab::workstation::{ANNOUNCED, APPLY, Workstation};
use kubetide_lab::{DEFAULT_RELEASE, EARLIER_RELEASE, Host, Traffic, cluster, mirror};

use super::{describe_and_bundle, strip};
use crate::operator::{assert_has, run, succeed};
use crate::scenario;

const VERIFY: &str = "kubetide verify --kubeconfig /root/admin.conf";

#[test]
#[ignore = "needs the lab"]
fn bare_hosts_become_a_cluster_and_are_upgraded() -> Result<()> {
    scenario("offline", |lab| {
        let workstation = &Workstation::new(lab)?;
        let ws = &workstation.0;
        let [cp1, cp2, cp3, w1] =
            &lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21)])?;
        let hosts = &[cp1, cp2, cp3, w1];
        strip(workstation, hosts)?;
        mirror::start(ws, &[EARLIER_RELEASE])?;

        describe_and_bundle(ws, hosts, ANNOUNCED, EARLIER_RELEASE)?;
        mirror::stop(ws)?;
        let printed = succeed(ws, &format!("{APPLY} --yes --kubeconfig-out /root/admin.conf"))?;
        assert_has(&printed, &["Every node is Ready.", "export KUBECONFIG=/root/admin.conf"]);
        // A kubelet watches it only if it is there at its start.
        w1.sh("test -d /etc/kubernetes/manifests")?;
        succeed(ws, VERIFY)?;
        assert_has(&succeed(ws, APPLY)?, &["Nothing was changed."]);
        assert_has(&pinned(w1)?, &[&format!("kube-proxy:v{EARLIER_RELEASE}"), "busybox"]);
        ensure!(!pinned(w1)?.contains("kube-apiserver"), "a worker got a control plane's image");

        mirror::resume(ws)?;
        describe_and_bundle(ws, hosts, ANNOUNCED, DEFAULT_RELEASE)?;
        the_hosts_pull_through_the_mirror(ws, cp1)?;
        mirror::stop(ws)?;
        let client = Traffic::writes(lab, cp1)?;
        let output = run(ws, &format!("{APPLY} --yes"))?;
        let (before, _) = output.stderr.split_once(": upgrade").unwrap_or_default();
        hosts.iter().for_each(|host| assert_has(before, &[&format!("{}: prepare", host.name())]));
        output.ok()?;
        client.assert_no_write_lost(cp1)?;

        let versions =
            cp1.kubectl(["get", "nodes", "-ojsonpath={.items[*].status.nodeInfo.kubeletVersion}"])?;
        assert_eq!(versions, vec![format!("v{DEFAULT_RELEASE}"); 4].join(" "));
        assert_has(&cp3.sh("curl -sfk https://127.0.0.1:6443/version")?, &[DEFAULT_RELEASE]);
        succeed(ws, VERIFY)?;
        ensure!(!pinned(w1)?.contains(EARLIER_RELEASE), "the old images can never be collected");
        assert_has(&succeed(ws, APPLY)?, &["Nothing was changed."]);
        Ok(())
    })
}

fn pinned(host: &Host) -> Result<String> {
    host.sh(r#"ctr -n k8s.io images ls -q 'labels."io.cri-containerd.pinned"==pinned'"#)
}

/// The image is in no bundle that the worker has, so it takes the mirror, its CA and its password.
fn the_hosts_pull_through_the_mirror(ws: &Host, cp1: &Host) -> Result<()> {
    let image = format!("--image=registry.k8s.io/kube-scheduler:v{DEFAULT_RELEASE}");
    cp1.kubectl(["run", "pulled", &image, "--restart=Never", "--", "kube-scheduler", "--version"])?;
    let timeout = format!("--timeout={}s", cluster::TIMEOUT.as_secs());
    cp1.kubectl(["wait", "pod/pulled", "--for=jsonpath={.status.phase}=Succeeded", &timeout])?;
    cp1.kubectl(["delete", "pod/pulled"])?;
    let password = ws.read("/root/registry-password")?;
    let readable = cp1.run([
        "find",
        "/etc",
        "/var/lib/kubetide",
        "-type",
        "f",
        "-perm",
        "-o=r",
        "-exec",
        "grep",
        "-l",
        "et #1",
        "{}",
        "+",
    ])?;
    ensure!(
        password.contains("et #1") && readable.stdout.is_empty(),
        "anyone may read the password: {readable}"
    );
    Ok(())
}
