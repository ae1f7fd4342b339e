//! One node goes from 1.33 to 1.34, by either tool on the other's cluster, and by kubetide on its own.

use anyhow::{Context, Result};
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::fixtures::{KubeadmConfig, PodNetwork};
use kubetide_lab::{Host, Lab, Release, witness};
use serde_json::Value;

use crate::control_planes::with_stray_copy;
use crate::operator::{assert_has, eventually, refused, run, succeed};
use crate::scenario;

const OLD: &str = kubetide_lab::EARLIER_RELEASE;
const NEW: &str = "1.34.3";
const NEW_KUBEADM: &str = "/opt/k8s/1.34.3/kubeadm";
const MANIFESTS: &str = "cd /etc/kubernetes/manifests; sha256sum kube-*";

#[test]
#[ignore = "needs the lab"]
fn kubetide_upgrades_kubeadms_cluster() -> Result<()> {
    scenario("upgrade", |lab| by_kubetide(&old_host(lab)?))
}

#[test]
#[ignore = "needs the lab"]
fn kubeadm_upgrades_kubetides_cluster() -> Result<()> {
    scenario("upgrade-by-kubeadm", |lab| by_kubeadm(&old_host(lab)?))
}

#[test]
#[ignore = "needs the lab"]
fn the_runbooks_command_upgrades_kubetides_cluster() -> Result<()> {
    scenario("upgrade-own", |lab| {
        let host = &old_host(lab)?;
        old_cluster(Tool::Kubetide, host)?;
        let line = &format!("kubetide upgrade apply v{NEW} --yes");
        no_usable_backup_means_no_upgrade(host, line)?;
        let printed = succeed(host, line)?;
        assert_has(&printed, &["is upgraded to v1.34.3"]);
        assert_serves(host, NEW)
    })
}

fn no_usable_backup_means_no_upgrade(host: &Host, line: &str) -> Result<()> {
    let (key, dir) = ("/etc/kubernetes/pki/etcd/ca.key", "/var/backups/kubetide");
    host.sh(&format!("cp {key} /root/whole; truncate -s 500 {key}"))?;
    refused(host, line, &["etcd/ca.key cannot be used"])?;
    host.sh(&format!(
        "cp /root/whole {key}; mkdir -p {dir}; mount -t tmpfs -o size=1m small {dir}"
    ))?;
    refused(host, line, &["of disk space"])?;
    host.sh(&format!("umount {dir}")).map(drop)
}

fn old_host(lab: &Lab) -> Result<Host> {
    lab.hosts_with(&Release::build(OLD)?, &[("cp1", 11)])?.pop().context("the host is missing")
}

fn old_cluster(tool: Tool, host: &Host) -> Result<()> {
    cluster::init(tool, host, &KubeadmConfig { version: OLD, ..Default::default() })?;
    cluster::add_pod_network(host, &PodNetwork::default())?;
    host.load(NEW)?;
    host.kubectl(["wait", "nodes", "--all", "--for=condition=Ready", "--timeout=4m"]).map(drop)
}

fn by_kubeadm(host: &Host) -> Result<()> {
    old_cluster(Tool::Kubetide, host)?;
    succeed(host, &format!("{NEW_KUBEADM} upgrade apply v{NEW} --yes"))?;
    assert_serves(host, NEW)?;
    // What kubeadm leaves is what kubetide would have made.
    let again = succeed(host, &format!("kubetide upgrade apply v{NEW} --yes"))?;
    assert_has(&again, &["Nothing was changed"]);
    Ok(())
}

fn by_kubetide(host: &Host) -> Result<()> {
    old_cluster(Tool::Kubeadm, host)?;
    host.kubectl(["create", "configmap", "from-before"])?;
    an_edit_by_hand_is_shown(host)?;
    a_stray_copy_is_refused(host)?;
    a_broken_image_is_rolled_back(host)?;

    let serial = "openssl x509 -noout -serial -in /etc/kubernetes/pki/apiserver.crt";
    let old_serial = host.sh(serial)?;
    let line = format!("kubetide upgrade apply v{NEW} --yes --manifest-edits=keep");
    witness::kill_after(host, &Vec::from_iter(line.split(' ')), "replace-pod")?;
    for other in ["kubetide doctor", "kubetide status", "kubetide certs check-expiration"] {
        let output = run(host, other)?;
        assert_has(&(output.stdout + &output.stderr), &["upgrade to v1.34.3 did not finish"]);
    }
    assert_has(&succeed(host, &line)?, &["is upgraded to v1.34.3"]);
    assert_serves(host, NEW)?;
    assert_ne!(host.sh(serial)?, old_serial);
    assert_has(&succeed(host, &line)?, &["Nothing was changed"]);

    // Real kubeadm would change nothing but the edit.
    let diff = succeed(host, &format!("{NEW_KUBEADM} upgrade diff v{NEW}"))?;
    let changed = diff.lines().filter(|line| line.starts_with("- ") || line.starts_with("+ "));
    assert_eq!(Vec::from_iter(changed), ["-    - --v=1"], "{diff}");
    let images = "-ojsonpath={.items[*].spec.template.spec.containers[0].image}";
    let images = host.kubectl(["-nkube-system", "get", "deployments,daemonsets", images])?;
    assert_has(&images, &["coredns:v1.12.1", "kube-proxy:v1.34.3"]);
    assert_has(
        &host.kubectl(["-nkube-system", "get", "cm/kubeadm-config", "-oyaml"])?,
        &["v1.34.3"],
    );
    host.kubectl(["get", "configmap", "from-before"])?;
    assert_eq!(host.sh("ls /var/backups/kubetide | wc -l")?.trim(), "2");

    host.sh(&format!("install /opt/k8s/{NEW}/kubelet /usr/bin; systemctl restart kubelet"))?;
    let node = "kubectl --kubeconfig /etc/kubernetes/admin.conf get nodes";
    eventually(host, &format!("{node} | grep -E ' Ready .*v{NEW}'"))?;
    assert!(!host.read("/var/lib/kubelet/kubeadm-flags.env")?.contains("container-runtime"));
    Ok(())
}

fn a_stray_copy_is_refused(host: &Host) -> Result<()> {
    let line = format!("kubetide upgrade apply v{NEW} --yes --manifest-edits=keep");
    with_stray_copy(host, || {
        refused(host, &line, &["kube-scheduler.yaml.bak", "[static-pod-shadowed]"])
    })
}

fn an_edit_by_hand_is_shown(host: &Host) -> Result<()> {
    // Beside the directory, where the kubelet does not see the draft.
    host.sh(
        "cd /etc/kubernetes; sed '/--leader-elect=true/a\\    - --v=1' manifests/kube-scheduler.yaml >draft
         mv draft manifests/kube-scheduler.yaml",
    )?;
    eventually(host, "pgrep -f 'kube-scheduler .*--v=[1]'")?;
    let files =
        "find /etc/kubernetes /var/lib/kubelet/*.* -type f | sort | xargs sha256sum; ls /var/lib";
    let before = host.sh(files)?;
    refused(host, "kubetide upgrade apply v1.35.0 --force", &["more than one minor release"])?;
    let line = format!("kubetide upgrade apply v{NEW} --yes");
    refused(host, &line, &["kube-scheduler.yaml", "--v=1", "--manifest-edits=keep"])?;
    succeed(host, &format!("{line} --manifest-edits=drop --dry-run"))?;
    let diff = succeed(host, &format!("kubetide upgrade diff v{NEW}"))?;
    assert_has(&diff, &["-    - --v=1", "+    image: registry.k8s.io/kube-apiserver:v1.34.3"]);

    succeed(host, &format!("kubetide upgrade plan v{NEW}"))?;
    let plan: Value =
        serde_json::from_str(&succeed(host, &format!("kubetide upgrade plan v{NEW} -ojson"))?)?;
    let rows = plan["availableUpgrades"][0]["components"].as_array().context("no components")?;
    let api = rows.iter().find(|row| row["name"] == "kube-apiserver").context("no API server")?;
    assert_eq!([&api["currentVersion"], &api["newVersion"]], ["v1.33.4", "v1.34.3"]);
    assert_eq!(host.sh(files)?, before);
    Ok(())
}

/// The scheduler comes last, so the API server and the controller manager have to go back too.
fn a_broken_image_is_rolled_back(host: &Host) -> Result<()> {
    host.sh(&format!(
        "tag() {{ ctr -n k8s.io images tag $1 registry.k8s.io/$2:v1.34.7; }}
         for it in kube-apiserver kube-controller-manager kube-proxy; do tag registry.k8s.io/$it:v{NEW} $it; done
         tag lab.local/busybox:1 kube-scheduler"
    ))?;
    let before = host.sh(MANIFESTS)?;
    let output = run(host, "kubetide upgrade apply v1.34.7 --yes --manifest-edits=keep")?;
    assert_eq!(output.code, 1);
    assert_has(&output.stderr, &["kube-scheduler", "executable file not found", "is rolled back"]);
    assert_eq!(host.sh(MANIFESTS)?, before);
    assert_serves(host, OLD)?;
    host.sh(
        "curl -sfk https://127.0.0.1:10259/readyz && curl -sfk https://127.0.0.1:10257/healthz",
    )?;
    assert_has(
        &host.kubectl(["-nkube-system", "get", "cm/kubeadm-config", "-oyaml"])?,
        &["v1.33.4"],
    );
    Ok(())
}

fn assert_serves(host: &Host, version: &str) -> Result<()> {
    assert_has(&host.kubectl(["get", "--raw=/version"])?, &[&format!("v{version}")]);
    Ok(())
}
