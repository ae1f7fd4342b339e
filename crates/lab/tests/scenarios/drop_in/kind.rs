//! kind: one v1beta3 file for every command, and CAs that it copies between control planes itself.

use anyhow::Result;
use kubetide_lab::fixtures::{TOKEN, etcd_tag};
use kubetide_lab::{DEFAULT_RELEASE, Host, cluster};

use super::{
    CRI_SOCKET, await_workload, component_configs, config_map, copy, hosts, start_workload,
};
use crate::operator::{assert_has, succeed};
use crate::scenario;

const CONFIG: &str = "/kind/kubeadm.conf";
const PKI: &str = "/etc/kubernetes/pki";

#[test]
#[ignore = "needs the lab"]
fn two_control_planes_from_one_v1beta3_file() -> Result<()> {
    scenario("kind", |lab| {
        let [cp1, cp2] = &hosts(lab, [("cp1", 11), ("cp2", 12)])?;
        [cp1, cp2].into_iter().try_for_each(|host| host.write(CONFIG, config(host), 0o644))?;
        list_images(cp1)?;

        let init = cp1.run([
            "kubeadm",
            "init",
            &format!("--config={CONFIG}"),
            "--skip-token-print",
            "--v=6",
        ])?;
        assert!(!init.to_string().contains(TOKEN), "{init}");
        init.ok()?;
        // Either fails if there is nothing to remove.
        cp1.kubectl(["taint", "nodes", "--all", "node-role.kubernetes.io/control-plane-"])?;
        let label = "node.kubernetes.io/exclude-from-external-load-balancers-";
        assert_has(&cp1.kubectl(["label", "nodes", "--all", label])?, &["unlabeled"]);
        start_workload(cp1, cp2)?;

        let shared =
            format!("{PKI}/{{ca,front-proxy-ca,etcd/ca}}.{{crt,key}} {PKI}/sa.{{key,pub}}");
        copy(cp1, cp2, &format!("/etc/kubernetes/admin.conf {shared}"))?;
        cp2.run(["kubeadm", "join", "--config", CONFIG, "--v=6"])?.ok()?;
        assert_eq!(cluster::members(cp1)?, "cp1 cp2");
        renew_the_serving_certificate(cp2)?;

        assert_has(&config_map(cp1, "kube-proxy", "config.conf")?, &["maxPerCore: 0"]);
        for host in [cp1, cp2] {
            let kubelet = host.read("/var/lib/kubelet/config.yaml")?;
            assert_has(&kubelet, &["failSwapOn: false", "imageGCHighThresholdPercent: 100"]);
            let flags =
                host.sh(". /var/lib/kubelet/kubeadm-flags.env; echo $KUBELET_KUBEADM_ARGS")?;
            assert_has(&flags, &[&format!("--provider-id=kind://lab/{}", host.name())]);
            host.sh(
                "grep -E -- '--runtime-config=.?$' /etc/kubernetes/manifests/kube-apiserver.yaml",
            )?;
        }
        await_workload(cp1, cp2)
    })
}

fn list_images(host: &Host) -> Result<()> {
    let list = format!("kubeadm config images list --kubernetes-version v{DEFAULT_RELEASE}");
    let images = succeed(host, &list)?;
    let names = images.lines().map(|line| line.strip_prefix("registry.k8s.io/")?.split(':').next());
    assert_eq!(
        names.collect::<Option<Vec<_>>>().unwrap_or_default().join(" "),
        "kube-apiserver kube-controller-manager kube-scheduler kube-proxy coredns/coredns pause etcd"
    );
    Ok(())
}

/// As a node's entrypoint does when its address has changed.
fn renew_the_serving_certificate(host: &Host) -> Result<()> {
    let old = host.sh(&format!("cat {PKI}/apiserver.crt; rm {PKI}/apiserver.{{crt,key}}"))?;
    succeed(host, &format!("kubeadm init phase certs apiserver --config {CONFIG}"))?;
    assert_ne!(host.read(&format!("{PKI}/apiserver.crt"))?, old);
    let address = host.address();
    host.sh(&format!("cd {PKI}; openssl verify -CAfile ca.crt -verify_ip {address} apiserver.crt"))
        .map(drop)
}

fn config(host: &Host) -> String {
    let (name, address) = (host.name(), host.address());
    let node = format!(
        r#"nodeRegistration:
  criSocket: "{CRI_SOCKET}"
  kubeletExtraArgs:
    node-ip: "{address}"
    node-labels: ""
    provider-id: "kind://lab/{name}"
skipPhases: ["preflight"]"#
    );
    let etcd_tag = etcd_tag();
    format!(
        r#"apiVersion: kubeadm.k8s.io/v1beta3
kind: ClusterConfiguration
kubernetesVersion: v{DEFAULT_RELEASE}
clusterName: "lab"
featureGates: {{PublicKeysECDSA: true}}
controlPlaneEndpoint: "198.18.0.11:6443"
apiServer:
  certSANs: [localhost, "127.0.0.1"]
  extraArgs: {{runtime-config: ""}}
controllerManager:
  extraArgs: {{enable-hostpath-provisioner: "true"}}
scheduler:
  extraArgs: null
etcd: {{local: {{imageTag: {etcd_tag}}}}}
networking: {{podSubnet: "10.244.0.0/16", serviceSubnet: "10.96.0.0/16"}}
---
apiVersion: kubeadm.k8s.io/v1beta3
kind: InitConfiguration
bootstrapTokens: [{{token: "{TOKEN}"}}]
localAPIEndpoint: {{advertiseAddress: "{address}", bindPort: 6443}}
{node}
---
apiVersion: kubeadm.k8s.io/v1beta3
kind: JoinConfiguration
controlPlane:
  localAPIEndpoint: {{advertiseAddress: "{address}", bindPort: 6443}}
discovery:
  bootstrapToken:
    apiServerEndpoint: "198.18.0.11:6443"
    token: "{TOKEN}"
    unsafeSkipCAVerification: true
{node}
"#
    ) + &component_configs(
        "cgroupDriver: systemd\nfailSwapOn: false",
        "mode: iptables\niptables: {minSyncPeriod: 1s}",
    )
}
