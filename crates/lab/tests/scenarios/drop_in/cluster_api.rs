//! Cluster API: CAs made beforehand, two commands, and a contract on what the cluster then holds.

use anyhow::{Context, Result};
use kubetide_lab::fixtures::{TOKEN, etcd_tag};
use kubetide_lab::{DEFAULT_RELEASE, Host, cluster};
use serde_json::{Value, json};

use super::{
    CRI_SOCKET, KUBECTL, NEW_KEY, await_argument, await_workload, component_configs, config_map,
    copy, hosts, start_workload,
};
use crate::operator::{assert_has, eventually, succeed};
use crate::scenario;

const CONFIG: &str = "/run/kubeadm/kubeadm.yaml";
const JOIN_CONFIG: &str = "/run/kubeadm/kubeadm-join-config.yaml";
const SUPPLIED: &str = "/etc/kubernetes/pki/{{ca,front-proxy-ca,etcd/ca}.{crt,key},sa.{key,pub}}";
const IGNORED: &str = "--ignore-preflight-errors=SystemVerification,Swap,\
    FileContent--proc-sys-net-bridge-bridge-nf-call-iptables";

#[test]
#[ignore = "needs the lab"]
fn supplied_cas_and_an_edited_cluster_configuration() -> Result<()> {
    scenario("cluster-api", |lab| {
        let [cp1, cp2] = &hosts(lab, [("cp1", 11), ("cp2", 12)])?;
        let pin = make_cas(cp1)?;
        copy(cp1, cp2, SUPPLIED)?;
        let checksums = format!("sha256sum {SUPPLIED}");
        let supplied = cp1.sh(&checksums)?;

        cp1.write(CONFIG, config(), 0o640)?;
        succeed(cp1, &format!("kubeadm init --config {CONFIG} --v 2 {IGNORED}"))?;
        start_workload(cp1, cp2)?;
        create_token(cp1)?;
        edit_cluster_configuration(cp1)?;
        cp2.write(JOIN_CONFIG, join_config(&pin), 0o640)?;
        succeed(cp2, &format!("kubeadm join --config {JOIN_CONFIG} {IGNORED}"))?;

        await_argument(cp2, "kube-apiserver", "--event-ttl=17m")?;
        assert_eq!(cluster::members(cp1)?, "cp1 cp2");
        assert_eq!(cluster::nodes(cp1)?, "cp1 cp2");
        let labelled = ["nodes", "-lnode-role.kubernetes.io/control-plane,pool=first"];
        assert_eq!(cluster::items(cp1, &labelled)?.len(), 2);
        cp1.kubectl(["-nkube-system", "get", "daemonset/kube-proxy", "deployment/coredns"])?;
        for host in [cp1, cp2] {
            assert_eq!(host.sh(&checksums)?, supplied);
            let own_server = format!("server: https://{}:6443", host.address());
            assert_has(&host.read("/etc/kubernetes/kubelet.conf")?, &[&own_server]);
        }
        await_workload(cp1, cp2)?;
        let pods = "{etcd,kube-apiserver,kube-controller-manager,kube-scheduler}-{cp1,cp2}";
        eventually(cp1, &format!("{KUBECTL} -nkube-system get pods {pods}")).map(drop)
    })
}

/// Each CA's key is in another encoding. Returns the hash of the cluster CA's public key.
fn make_cas(host: &Host) -> Result<String> {
    let pin = host.sh(&format!(
        "mkdir -p /etc/kubernetes/pki/etcd; cd /etc/kubernetes/pki
        certify() {{ openssl req -x509 -days 3650 -key $1.key -out $1.crt -subj \"${{@:2}}\"; }}
        openssl req -x509 {NEW_KEY} -days 3650 -subj '/DC=com/DC=example/CN=Example Root' \
            -keyout /root/root.key -out /root/root.crt
        openssl genrsa -traditional -out ca.key 2048
        certify ca '/DC=com/DC=example/CN=Example Clusters' -CA /root/root.crt -CAkey /root/root.key
        openssl ecparam -name prime256v1 -genkey -noout -out etcd/ca.key
        certify etcd/ca /CN=kubernetes
        openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out front-proxy-ca.key
        certify front-proxy-ca /CN=kubernetes
        openssl genrsa -traditional -out sa.key 2048
        openssl pkey -in sa.key -pubout -out sa.pub
        openssl pkey -in ca.key -pubout -outform DER | sha256sum | cut -d' ' -f1"
    ))?;
    let encodings = host.sh("cd /etc/kubernetes/pki; head -qn1 {ca,etcd/ca,front-proxy-ca}.key")?;
    assert_has(&encodings, &["BEGIN RSA PRIVATE", "BEGIN EC PRIVATE", "BEGIN PRIVATE"]);
    Ok(pin.trim().into())
}

/// Cluster API writes the Secret itself.
fn create_token(host: &Host) -> Result<()> {
    let (id, secret) = TOKEN.split_once('.').context("the token has no dot")?;
    let object = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": format!("bootstrap-token-{id}"), "namespace": "kube-system"},
        "type": "bootstrap.kubernetes.io/token",
        "stringData": {
            "token-id": id,
            "token-secret": secret,
            "usage-bootstrap-signing": "true",
            "usage-bootstrap-authentication": "true",
            "auth-extra-groups": "system:bootstrappers:kubeadm:default-node-token",
        },
    });
    host.apply(&object.to_string())?;
    // A machine boots for longer than the controller manager takes to sign.
    let info = format!("{KUBECTL} -nkube-public get configmap/cluster-info -oyaml");
    eventually(host, &format!("{info} | grep jws-kubeconfig-{id}")).map(drop)
}

fn edit_cluster_configuration(host: &Host) -> Result<()> {
    let stored = config_map(host, "kubeadm-config", "ClusterConfiguration")?;
    let mut config: Value = serde_saphyr::from_str(&stored)?;
    assert_eq!(config["apiVersion"], "kubeadm.k8s.io/v1beta4");
    assert_eq!(config["featureGates"]["ControlPlaneKubeletLocalMode"], true);
    config["apiServer"]["extraArgs"] = json!([{"name": "event-ttl", "value": "17m"}]);
    let patch = json!({"data": {"ClusterConfiguration": serde_saphyr::to_string(&config)?}});
    host.kubectl(["-nkube-system", "patch", "configmap/kubeadm-config", "-p", &patch.to_string()])
        .map(drop)
}

fn node_registration() -> String {
    format!(
        "nodeRegistration:
  criSocket: {CRI_SOCKET}
  imagePullPolicy: IfNotPresent
  kubeletExtraArgs: [{{name: node-labels, value: pool=first}}]
  taints: null"
    )
}

fn config() -> String {
    let node = node_registration();
    let etcd_tag = etcd_tag();
    format!(
        "---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
apiServer: {{}}
clusterName: workload
controlPlaneEndpoint: 198.18.0.11:6443
controllerManager: {{}}
dns: {{}}
encryptionAlgorithm: ECDSA-P256
etcd: {{local: {{imageTag: {etcd_tag}}}}}
featureGates: {{ControlPlaneKubeletLocalMode: true}}
kubernetesVersion: v{DEFAULT_RELEASE}
networking: {{podSubnet: 10.244.0.0/16}}
proxy: {{}}
scheduler: {{}}

---
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {{}}
{node}
"
    ) + &component_configs("", "")
}

fn join_config(pin: &str) -> String {
    let node = node_registration();
    format!(
        r#"apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
controlPlane: {{localAPIEndpoint: {{}}}}
discovery:
  bootstrapToken:
    apiServerEndpoint: 198.18.0.11:6443
    caCertHashes: ["sha256:{pin}"]
    token: {TOKEN}
{node}
"#
    )
}
