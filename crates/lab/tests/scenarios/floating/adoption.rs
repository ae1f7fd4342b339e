//! Clusters that kubeadm made get the agent.

use anyhow::{Result, ensure};
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::fixtures::KubeadmConfig;
use kubetide_lab::floating::{self, ADDRESS, AddressLog, holder};
use kubetide_lab::{Host, witness};

use crate::control_planes::{join_command, join_together};
use crate::operator::{assert_has, eventually, refused, run, succeed};
use crate::scenario;

const KUBECTL: &str = "kubectl --kubeconfig /etc/kubernetes/admin.conf";
const CALICO_SETTING: &str = "create configmap -nkube-system kubernetes-services-endpoint --from-literal=KUBERNETES_SERVICE_HOST=198.18.0.11";

#[test]
#[ignore = "needs the lab"]
fn a_lone_control_plane_becomes_highly_available() -> Result<()> {
    scenario("endpoint-set", |lab| {
        let [cp1, cp2, cp3, w1] =
            &lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21)])?;
        cluster::init(Tool::Kubeadm, cp1, &KubeadmConfig::default())?;
        cluster::join(Tool::Kubeadm, cp1, w1)?;
        cp1.kubectl(CALICO_SETTING.split(' '))?;
        cp1.sh("cp /etc/kubernetes/admin.conf /root/old.conf; cp /usr/bin/kubetide /root")?;
        let (set, install) =
            (format!("kubetide endpoint set {ADDRESS}"), format!("agent install --vip {ADDRESS}"));

        refused(cp1, &set, &["does not reach this cluster", &install])?;
        refused(w1, &format!("kubetide {install}"), &["not a control plane"])?;
        succeed(cp1, &format!("/root/kubetide {install}"))?;
        assert_has(&succeed(cp1, &format!("/root/kubetide {install}"))?, &["Nothing was changed"]);
        cp1.sh("rm /root/kubetide; systemctl restart kubetide-agent; pgrep -ax kubelet | grep node-ip=198.18.0.11")?;
        holder(&[cp1], ADDRESS)?;
        refused(w1, &set, &["on the control planes first"])?;
        assert_has(&succeed(cp1, &set)?, &["\n  w1\n", "kube-system/kubernetes-services-endpoint"]);
        succeed(w1, &set)?;
        let again = succeed(cp1, &set)?;
        ensure!(again.contains("Nothing was changed") && !again.contains("w1"), "{again}");
        cp1.sh("kubectl --kubeconfig /root/old.conf get nodes")?;

        let join = join_command(cp1)?;
        assert_has(&join, &["198.18.0.100:6443"]);
        join_together(&[cp2], &join)?;
        succeed(cp3, &join.replacen("kubetide", "kubeadm", 1))?;
        cluster::await_api(cp3)?;
        succeed(cp3, "kubetide agent install")?;
        cp1.kubectl(["rollout", "status", "-nkube-system", "ds/kube-proxy", "--timeout=4m"])?;

        cp1.power_off()?;
        eventually(cp2, &format!("{KUBECTL} get nodes"))?;
        succeed(cp2, "kubetide remove cp1 --yes")?;
        // It takes the worker's kubelet to start the pod, and its kube-proxy to add the rule.
        cp2.kubectl("run web --image=lab.local/busybox:1 --overrides={\"spec\":{\"hostNetwork\":true,\"nodeName\":\"w1\"}} -- sleep 999".split(' '))?;
        cp2.kubectl("expose pod web --port=80".split(' '))?;
        cp2.kubectl(["wait", "pod/web", "--for=condition=Ready", "--timeout=4m"])?;
        eventually(w1, "iptables-save | grep default/web")?;

        let leaving = holder(&[cp2, cp3], ADDRESS)?;
        succeed(leaving, "kubetide agent uninstall --yes")?;
        ensure!(!floating::has(leaving, ADDRESS)?, "uninstall has left the address");
        eventually(w1, "kubectl --kubeconfig /etc/kubernetes/kubelet.conf get node w1").map(drop)
    })
}

#[test]
#[ignore = "needs the lab"]
fn from_keepalived_to_the_agent_and_back() -> Result<()> {
    scenario("keepalived", |lab| {
        let [cp1, cp2] = &lab.hosts([("cp1", 11), ("cp2", 12)])?;
        let mut log = AddressLog::start(lab, ADDRESS)?;
        for host in [cp1, cp2] {
            host.sh(&format!("echo {ADDRESS} api.lab.test >>/etc/hosts"))?;
        }
        floating::start_keepalived(cp1, true)?;
        cluster::init(
            Tool::Kubeadm,
            cp1,
            &KubeadmConfig { endpoint: Some("api.lab.test:6443"), ..Default::default() },
        )?;
        join_together(&[cp2], &join_command(cp1)?)?;
        floating::start_keepalived(cp2, false)?;
        let before = [cp1, cp2].map(parts);
        let install = format!("kubetide agent install --vip {ADDRESS}");

        let unchanged = witness::snapshot(cp2)?;
        refused(
            cp2,
            &install,
            &["keepalived manages 198.18.0.100", "--standby", "systemctl disable"],
        )?;
        let in_etc = |snapshot: &str| {
            snapshot.lines().filter(|line| line.starts_with("/etc")).collect::<String>()
        };
        assert_eq!(in_etc(&witness::snapshot(cp2)?), in_etc(&unchanged));
        for host in [cp1, cp2] {
            succeed(host, &format!("{install} --standby"))?;
        }
        cp2.sh("systemctl disable --now keepalived 2>&1")?;
        refused(cp2, &install, &["a host that runs no agent already has"])?;
        cp1.sh(&format!(
            "ip address show to {ADDRESS} | grep forever; systemctl disable --now keepalived 2>&1"
        ))?;
        for host in [cp1, cp2] {
            let output = run(host, &install)?;
            ensure!(!output.stderr.contains("warning"), "{output}");
            output.ok()?;
        }
        assert_eq!(cluster::nodes(cp2)?, "cp1 cp2");

        let first = holder(&[cp1, cp2], ADDRESS)?;
        let last = floating::without(&[cp1, cp2], first)[0];
        assert_has(&succeed(first, "kubetide agent uninstall --yes")?, &["Stays", last.name()]);
        ensure!(floating::has(last, ADDRESS)?, "uninstall did not hand the address over");
        refused(last, "kubetide agent uninstall", &["nothing will answer at", "not confirmed"])?;
        succeed(last, "kubetide agent uninstall --yes")?;
        floating::start_keepalived(cp1, true)?;
        eventually(cp2, &format!("{KUBECTL} get nodes"))?;
        for (host, before) in [cp1, cp2].into_iter().zip(before) {
            assert_eq!(parts(host)?, before?);
        }
        log.assert_one_holder_at_a_time(4)
    })
}

/// Whatever the agent may have left on a host, or in the cluster.
fn parts(host: &Host) -> Result<String> {
    let kinds = "clusterroles,clusterrolebindings,roles,rolebindings,serviceaccounts,leases,configmaps,flowschemas";
    host.sh(&format!(
        "find /etc /opt -name '*kubetide*'; {KUBECTL} get -A {kinds} -oname | sed -n /kubetide/p"
    ))
}
