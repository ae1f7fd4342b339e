//! minikube: its own directories and CA, a restart by phases, and a join command that a shell runs.

use anyhow::{Context, Result};
use kubetide_lab::fixtures::etcd_tag;
use kubetide_lab::{DEFAULT_RELEASE, Host, cluster};

use super::{
    CRI_SOCKET, assert_reset, await_workload, component_configs, copy, hosts, start_workload,
};
use crate::operator::succeed;
use crate::scenario;

const CONFIG: &str = "/var/tmp/minikube/kubeadm.yaml";
const CERTS: &str = "/var/lib/minikube/certs";
const KUBEADM: &str = "/var/lib/minikube/binaries/kubeadm";
const IGNORED: &str = "DirAvailable--etc-kubernetes-manifests,DirAvailable--var-lib-minikube,\
    DirAvailable--var-lib-minikube-etcd,\
    FileAvailable--etc-kubernetes-manifests-kube-scheduler.yaml,\
    FileAvailable--etc-kubernetes-manifests-kube-apiserver.yaml,\
    FileAvailable--etc-kubernetes-manifests-kube-controller-manager.yaml,\
    FileAvailable--etc-kubernetes-manifests-etcd.yaml,Port-10250,Swap,NumCPU,Mem,\
    SystemVerification,FileContent--proc-sys-net-bridge-bridge-nf-call-iptables";
/// What a restart must leave as it is.
const LASTING: &str =
    "find /var/lib/minikube/certs /etc/kubernetes -type f | sort | xargs sha256sum
    pgrep -x 'etcd|kube-apiserver'";

#[test]
#[ignore = "needs the lab"]
fn start_restart_add_a_node_and_delete() -> Result<()> {
    scenario("minikube", |lab| {
        let [first, second] = &hosts(lab, [("minikube", 11), ("minikube-m02", 21)])?;
        [first, second].into_iter().try_for_each(prepare)?;
        start(first)?;
        start_workload(first, second)?;

        let before = first.sh(LASTING)?;
        restart(first, "addon all")?;
        restart(first, "addon coredns")?;
        add_node(first, second)?;
        await_workload(first, second)?;
        assert_eq!(first.sh(LASTING)?, before);
        let taints = first.kubectl(["get", "node/minikube", "-ojsonpath={.spec.taints}"])?;
        assert!(!taints.contains("control-plane"), "{taints}");
        renew_certificates(first)?;

        let all = "--ignore-preflight-errors=all";
        succeed(second, &format!("{KUBEADM} reset --force {all} --cri-socket={CRI_SOCKET}"))?;
        succeed(first, &format!("{KUBEADM} reset --cri-socket {CRI_SOCKET} --force"))?;
        first.sh("test ! -e /var/lib/minikube/etcd/member")?;
        [first, second].into_iter().try_for_each(assert_reset)
    })
}

fn prepare(host: &Host) -> Result<()> {
    host.sh(&format!(
        "echo 198.18.0.11 control-plane.minikube.internal >>/etc/hosts
        mkdir -p {CERTS} $(dirname {KUBEADM})
        ln -s /usr/bin/kubeadm {KUBEADM}"
    ))
    .map(drop)
}

fn start(host: &Host) -> Result<()> {
    let ca = host.sh(&format!(
        "cd {CERTS}
        openssl genrsa -traditional -out ca.key 2048
        openssl req -x509 -key ca.key -subj /CN=minikubeCA -days 3650 | tee ca.crt"
    ))?;
    host.write(CONFIG, config(), 0o640)?;
    let init = format!("{KUBEADM} init --config {CONFIG} --ignore-preflight-errors={IGNORED}");
    let printed = succeed(host, &init)?;
    let mut lines = printed.lines();
    for stage in ["[certs]", "[control-plane]", "[bootstrap-token]"] {
        assert!(lines.any(|line| line.starts_with(stage)), "{stage} is out of order:\n{printed}");
    }
    assert_eq!(host.read(&format!("{CERTS}/ca.crt"))?, ca);
    host.sh("test -s /var/lib/minikube/etcd/member/snap/db")?;
    let tokens =
        ["secrets", "-nkube-system", "--field-selector=type=bootstrap.kubernetes.io/token"];
    assert_eq!(cluster::items(host, &tokens)?.len(), 1);
    Ok(())
}

fn restart(host: &Host, addons: &str) -> Result<()> {
    let phases =
        ["certs all", "kubeconfig all", "kubelet-start", "control-plane all", "etcd local"];
    phases.into_iter().chain([addons]).try_for_each(|phase| {
        succeed(host, &format!("{KUBEADM} init phase {phase} --config {CONFIG}")).map(drop)
    })
}

/// The file alone says where they are.
fn renew_certificates(host: &Host) -> Result<()> {
    let leaves = ["apiserver-kubelet-client", "front-proxy-client", "etcd/server"];
    let read = |name: &str| host.read(&format!("{CERTS}/{name}.crt"));
    let (ca, before) = (read("ca")?, leaves.map(read));
    succeed(host, &format!("{KUBEADM} certs renew all --config {CONFIG}"))?;
    for (name, before) in leaves.into_iter().zip(before) {
        assert_ne!(read(name)?, before?, "{name}");
    }
    assert_eq!(read("ca")?, ca);
    host.sh(&format!("cd {CERTS}; openssl verify -CAfile ca.crt apiserver-kubelet-client.crt"))?;
    host.kubectl(["get", "nodes"]).map(drop)
}

fn add_node(first: &Host, host: &Host) -> Result<()> {
    // As between two attempts to join.
    succeed(host, &format!("{KUBEADM} reset --force"))?;
    copy(first, host, &format!("{CERTS}/ca.crt"))?;
    let printed = succeed(first, &format!("{KUBEADM} token create --print-join-command --ttl=0"))?;
    let join = format!(
        "{} --ignore-preflight-errors=all --cri-socket {CRI_SOCKET} --node-name={}",
        printed.replacen("kubeadm", KUBEADM, 1).trim(),
        host.name()
    );
    assert!(join.starts_with(KUBEADM), "{join}");
    host.run(["bash", "-c", &join])?.ok().context(join).map(drop)
}

fn config() -> String {
    let etcd_tag = etcd_tag();
    format!(
        r#"apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {{advertiseAddress: 198.18.0.11, bindPort: 8443}}
bootstrapTokens:
- groups: ["system:bootstrappers:kubeadm:default-node-token"]
  ttl: 24h0m0s
  usages: [signing, authentication]
nodeRegistration:
  criSocket: {CRI_SOCKET}
  name: "minikube"
  kubeletExtraArgs: [{{name: "node-ip", value: "198.18.0.11"}}]
  taints: []
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
clusterName: mk
kubernetesVersion: v{DEFAULT_RELEASE}
controlPlaneEndpoint: control-plane.minikube.internal:8443
certificatesDir: {CERTS}
apiServer:
  certSANs: ["127.0.0.1", "localhost", "198.18.0.11"]
controllerManager:
  extraArgs: [{{name: "leader-elect", value: "false"}}]
scheduler:
  extraArgs: [{{name: "leader-elect", value: "false"}}]
etcd:
  local: {{dataDir: /var/lib/minikube/etcd, imageTag: {etcd_tag}}}
networking: {{dnsDomain: cluster.local, podSubnet: "10.244.0.0/16", serviceSubnet: 10.96.0.0/12}}
"#
    ) + &component_configs(
        &format!(
            "authentication: {{x509: {{clientCAFile: {CERTS}/ca.crt}}}}\n\
             containerRuntimeEndpoint: {CRI_SOCKET}\nfailSwapOn: false"
        ),
        "clusterCIDR: 10.244.0.0/16\nmetricsBindAddress: 0.0.0.0:10249",
    )
}
