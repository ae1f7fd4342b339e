//! Edits of the cluster file, and their reverts.

use anyhow::{Result, ensure};
use kubetide_lab::Host;
use kubetide_lab::workstation::{APPLY, FILE, Workstation};

use super::fails;
use crate::operator::{assert_has, eventually, refused, succeed};
use crate::scenario;

const API_FLAGS: &str = "pgrep -ax kube-apiserver";
const FILES: &str = "files: [{source: audit.yaml, path: /etc/kubernetes/audit/policy.yaml}]\n";
const AUDIT: &str = "apiServer:
  extraArgs: [{name: audit-policy-file, value: /audit/policy.yaml}, {name: audit-log-path, value: /var/log/audit/log}]
  extraVolumes:
  - {name: audit, hostPath: /etc/kubernetes/audit, mountPath: /audit}
  - {name: log, hostPath: /var/log/audit, mountPath: /var/log/audit, pathType: DirectoryOrCreate}
";

fn apply(ws: &Host, file: &str) -> Result<String> {
    ws.write(FILE, file, 0o600)?;
    succeed(ws, &format!("{APPLY} --yes"))
}

#[test]
#[ignore = "needs the lab"]
fn what_the_file_adds_it_takes_away() -> Result<()> {
    scenario("revert", |lab| {
        let workstation = &Workstation::new(lab)?;
        let (ws, [cp1, w1]) = (&workstation.0, &lab.hosts([("cp1", 11), ("w1", 21)])?);
        workstation.create(&[cp1, w1], "")?;
        let plain = &Workstation::file(&[cp1, w1], "", "");
        cp1.kubectl("label node/w1 by=hand".split(' '))?;
        ws.write("/root/audit.yaml", policy("Metadata", "configmaps"), 0o644)?;

        let unseen = Workstation::file(
            &[cp1, w1],
            FILES,
            &AUDIT.replace("value: /audit", "value: /etc/kubernetes/audit"),
        );
        ws.write(FILE, unseen, 0o600)?;
        refused(ws, &format!("{APPLY} --yes"), &["which its pod would not see"])?;

        let own = "name: w1, labels: {disk: ssd}, taints: [{key: gpu, effect: NoSchedule}], kubeletExtraArgs: [{name: max-pods, value: '77'}],";
        let edited = &Workstation::file(&[cp1, w1], FILES, AUDIT).replace("name: w1,", own);
        ws.write(FILE, edited, 0o600)?;
        assert_has(
            &succeed(ws, &format!("{APPLY} --dry-run"))?,
            &[
                "+ ClusterConfiguration.apiServer.extraArgs.audit-policy-file: /audit/policy.yaml",
                "+ file /etc",
            ],
        );
        succeed(ws, &format!("{APPLY} --yes --limit worker"))?;
        ensure!(!cp1.sh(API_FLAGS)?.contains("audit"), "it went beyond the limit");
        let node = || {
            cp1.kubectl([
                "get",
                "node/w1",
                "-ojsonpath={.metadata.labels} {.spec.taints} {.status.capacity.pods}",
            ])
        };
        assert_has(&node()?, &["ssd", "gpu", " 77"]);
        apply(ws, edited)?;
        assert_has(&succeed(cp1, "kubetide apply --export")?, &["key: gpu", "name: max-pods"]);
        a_policy_is_changed_and_broken(ws, cp1)?;

        w1.cut()?;
        ws.write(FILE, plain, 0o600)?;
        fails(ws, &format!("{APPLY} --yes"), &["w1 (198.18.0.21): cannot be reached"])?;
        ensure!(!cp1.sh(API_FLAGS)?.contains("audit"), "the worker has held up the control plane");
        cp1.sh("test ! -e /etc/kubernetes/audit/policy.yaml")?;
        w1.heal()?;
        apply(ws, plain)?;
        let node = node()?;
        ensure!(
            node.contains("hand")
                && node.ends_with(" 110")
                && !node.contains("ssd")
                && !node.contains("gpu"),
            "{node}"
        );
        assert_has(&apply(ws, plain)?, &["Nothing was changed."]);
        Ok(())
    })
}

fn policy(level: &str, resource: &str) -> String {
    format!(
        "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{{level: {level}, resources: [{{group: '', resources: [{resource}]}}]}}]\n"
    )
}

fn a_policy_is_changed_and_broken(ws: &Host, cp1: &Host) -> Result<()> {
    let is_logged = |kind: &str, name: &str| {
        cp1.kubectl(["create", kind, name])?;
        eventually(cp1, &format!("grep {name} /var/log/audit/log"))
    };
    is_logged("configmap", "first-policy")?;
    ws.write("/root/audit.yaml", policy("Metadata", "serviceaccounts"), 0o644)?;
    succeed(ws, &format!("{APPLY} --yes"))?;
    is_logged("serviceaccount", "second-policy")?;
    ws.write("/root/audit.yaml", policy("Everything", "pods"), 0o644)?;
    fails(ws, &format!("{APPLY} --yes"), &["cp1: ", "Everything", "is rolled back"])?;
    is_logged("serviceaccount", "rolled-back").map(drop)
}

#[test]
#[ignore = "needs the lab"]
fn the_add_ons_and_the_images_follow() -> Result<()> {
    scenario("addons", |lab| {
        let workstation = &Workstation::new(lab)?;
        let (ws, cp1) = (&workstation.0, &lab.host("cp1", 11)?);
        workstation.create(&[cp1], "")?;
        let with = |extra: &str, proxy: &str| {
            let proxy = format!(
                "---\n{{apiVersion: kubeproxy.config.k8s.io/v1alpha1, kind: KubeProxyConfiguration, {proxy}}}\n"
            );
            let file = Workstation::file(&[cp1], "", extra);
            let others =
                file.split("---\n").filter(|document| !document.contains("KubeProxyConfiguration"));
            Vec::from_iter(others).join("---\n") + &proxy
        };
        let (iptables, nftables) =
            ("iptables-save | grep KUBE-SVC-", "nft list table ip kube-proxy | grep 10.96.0.1");
        let conntrack = "conntrack: {maxPerCore: 0}";
        apply(ws, &with("", &format!("{conntrack}, mode: nftables")))?;
        eventually(cp1, &format!("{nftables} && ! {iptables}"))?;
        ws.write(
            FILE,
            with("", &format!("{conntrack}, mode: nftables, nftables: {{masqueradeBit: 99}}")),
            0o600,
        )?;
        fails(
            ws,
            &format!("{APPLY} --yes"),
            &["kube-proxy keeps exiting", "its old configuration again"],
        )?;

        let copy = "for image in $(ctr -n k8s.io images ls -q | grep ^registry.k8s.io/ | grep -v @); do ctr -n k8s.io images tag $image mirror.test/${image##*/}; done";
        cp1.sh(copy)?;
        apply(ws, &with("imageRepository: mirror.test\n", conntrack))?;
        eventually(cp1, &format!("{iptables} && ! {nftables}"))?;
        let images = "kubectl --kubeconfig /etc/kubernetes/admin.conf get pods -A -ojsonpath='{..spec.containers[*].image}'";
        eventually(
            cp1,
            &format!("{images} | grep mirror.test/coredns && ! {images} | grep registry.k8s.io"),
        )?;

        apply(ws, &with("imageRepository: mirror.test\nproxy: {disabled: true}\n", conntrack))?;
        cp1.sh(&format!("! pgrep -x kube-proxy && ! {iptables}"))?;
        apply(ws, &with("imageRepository: mirror.test\n", conntrack))?;
        eventually(cp1, iptables).map(drop)
    })
}
