//! Kubespray: external etcd, its own certificate directory, patches, an upgrade, and phases on a live
//! cluster.

use std::thread;

use anyhow::{Context, Result};
use kubetide_lab::fixtures::{CERTIFICATE_KEY, TOKEN};
use kubetide_lab::{DEFAULT_RELEASE, Host, cluster, drop_in};
use serde_json::Value;

use super::{
    CRI_SOCKET, NEW_KEY, await_argument, await_workload, component_configs, config_map, hosts_of,
    start_workload,
};
use crate::operator::{assert_has, eventually, succeed};
use crate::scenario;

const OLD: &str = kubetide_lab::EARLIER_RELEASE;
const CONFIG: &str = "/etc/kubernetes/kubeadm-config.yaml";
const JOIN_CONFIG: &str = "/etc/kubernetes/kubeadm-controlplane.yaml";
const DISCOVERY: &str = "/etc/kubernetes/cluster-info-discovery-kubeconfig.yaml";
const ADMIN: &str = "/etc/kubernetes/admin.conf";
const SSL: &str = "/etc/kubernetes/ssl";
pub(super) const ETCD_SSL: &str = "/etc/ssl/etcd/ssl";
pub(super) const ETCD: &str = "https://198.18.0.11:2379";

#[test]
#[ignore = "needs the lab"]
fn two_control_planes_on_external_etcd() -> Result<()> {
    scenario("kubespray", |lab| {
        let [cp1, cp2] = &hosts_of(OLD, lab, [("cp1", 11), ("cp2", 12)])?;
        start_etcd(cp1)?;
        [cp1, cp2].into_iter().try_for_each(prepare)?;
        thread::scope(|threads| {
            let download = || [cp1, cp2].into_iter().try_for_each(|it| it.load(DEFAULT_RELEASE));
            let download = threads.spawn(download);
            init(cp1)?;
            start_workload(cp1, cp2)?;
            join(cp1, cp2)?;
            download.join().ok().context("loading the images panicked")?
        })?;
        add_a_name_to_the_certificate(cp1)?;
        make_a_users_kubeconfig(cp1)?;
        await_workload(cp1, cp2)?;
        for pod in ["kube-apiserver-cp1", "kube-apiserver-cp2"] {
            let get = format!("{} -nkube-system get pod {pod} -oyaml", super::KUBECTL);
            assert_has(&eventually(cp1, &get)?, &["example.test/patched: by-kubespray"]);
        }
        upgrade(cp1, cp2)?;
        change_settings_after_the_upgrade(cp1)?;
        renew_certificates(cp1)
    })
}

pub(super) fn start_etcd(host: &Host) -> Result<()> {
    host.sh(&format!(
        "mkdir -p {ETCD_SSL}; cd {ETCD_SSL}
        openssl req -x509 {NEW_KEY} -subj /CN=etcd-ca -keyout ca-key.pem -out ca.pem
        for name in member node; do
            openssl req -x509 {NEW_KEY} -subj /CN=etcd-$name -CA ca.pem -CAkey ca-key.pem \
                -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:198.18.0.11 \
                -keyout $name-key.pem -out $name.pem
        done
        systemd-run --unit=store etcd --name=etcd1 --data-dir=/var/lib/etcd \
            --listen-client-urls={ETCD} --advertise-client-urls={ETCD} --client-cert-auth \
            --trusted-ca-file=$PWD/ca.pem --cert-file=$PWD/member.pem --key-file=$PWD/member-key.pem"
    ))?;
    let client = "--cacert=ca.pem --cert=node.pem --key=node-key.pem";
    eventually(host, &format!("cd {ETCD_SSL}; etcdctl --endpoints={ETCD} {client} member list"))
        .map(drop)
}

fn prepare(host: &Host) -> Result<()> {
    host.sh(&format!("mkdir {SSL}; ln -s {SSL} /etc/kubernetes/pki"))?;
    let patch = "metadata:\n  annotations:\n    example.test/patched: by-kubespray\n";
    host.write("/etc/kubernetes/patches/kube-apiserver0001+strategic.yaml", patch, 0o644)
}

fn init(host: &Host) -> Result<()> {
    host.write(CONFIG, config(), 0o640)?;
    succeed(host, &format!("kubeadm config validate --config {CONFIG}"))?;
    let images = succeed(host, &format!("kubeadm config images list --config={CONFIG}"))?;
    let expected = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"]
        .map(|name| format!("registry.k8s.io/{name}:v{OLD}\n"));
    assert_eq!(images, expected.concat() + "registry.k8s.io/pause:3.10\n");

    let printed = succeed(
        host,
        &format!(
            "kubeadm init --config={CONFIG} --ignore-preflight-errors=ExternalEtcdVersion \
             --skip-phases=addon/coredns --upload-certs"
        ),
    )?;
    let key = format!("--certificate-key {CERTIFICATE_KEY}");
    assert!(printed.lines().any(|line| line.contains(&key)), "{printed}");
    assert!(cluster::items(host, &["deployments", "-nkube-system"])?.is_empty());
    Ok(())
}

fn join(first: &Host, host: &Host) -> Result<()> {
    let create = format!("kubeadm --kubeconfig {ADMIN} token create {TOKEN}");
    assert_eq!(succeed(first, &create)?, format!("{TOKEN}\n"));
    succeed(first, &format!("kubeadm --kubeconfig {ADMIN} token delete {TOKEN}"))?;
    assert!(first.kubectl(["-nkube-system", "get", "secret/bootstrap-token-abcdef"]).is_err());
    let token = succeed(first, "kubeadm token create")?;
    let token = token.trim_end();
    assert_eq!(Vec::from_iter(token.split('.').map(str::len)), [6, 16], "{token}");

    let upload = format!("kubeadm init phase --config {CONFIG} upload-certs --upload-certs");
    let uploaded = succeed(first, &upload)?;
    let key = uploaded.lines().last().context("upload-certs printed nothing")?;
    assert_eq!(key, CERTIFICATE_KEY);

    let info = ["-nkube-public", "get", "configmap/cluster-info", "-ojsonpath={.data.kubeconfig}"];
    host.write(DISCOVERY, first.kubectl(info)?, 0o644)?;
    host.write(JOIN_CONFIG, join_config(token, key), 0o640)?;
    succeed(host, &format!("kubeadm config validate --config {JOIN_CONFIG}"))?;
    for phase in ["download-certs", "certs"] {
        let phase = format!("kubeadm join phase control-plane-prepare {phase}");
        succeed(host, &format!("{phase} --config {JOIN_CONFIG}"))?;
    }
    for path in [format!("{SSL}/ca.key"), format!("{ETCD_SSL}/node-key.pem")] {
        assert_eq!(host.read(&path)?, first.read(&path)?);
    }
    host.sh(&format!(
        "openssl verify -CAfile {SSL}/ca.crt -verify_ip 198.18.0.12 {SSL}/apiserver.crt"
    ))?;

    succeed(host, &format!("kubeadm reset -f --cert-dir {SSL}"))?;
    assert_eq!(host.sh(&format!("ls -A {SSL}"))?, "");
    // The join needs the other files that Kubespray keeps in /etc/kubernetes.
    let empty_lists = "--ignore-preflight-errors= --skip-phases=";
    succeed(host, &format!("kubeadm join --config {JOIN_CONFIG} {empty_lists}"))?;
    // Kubespray edits this line as text.
    host.sh("grep -E '^ +server: https://' /etc/kubernetes/kubelet.conf")?;
    let proxy = config_map(first, "kube-proxy", "kubeconfig.conf")?;
    assert!(proxy.lines().any(|line| line.trim() == "server: https://198.18.0.11:6443"), "{proxy}");
    cluster::await_api(host)
}

fn add_a_name_to_the_certificate(host: &Host) -> Result<()> {
    host.write(CONFIG, config().replace("certSANs: [", "certSANs: [added.example.test, "), 0o640)?;
    host.sh(&format!("rm {SSL}/apiserver.{{crt,key}}"))?;
    succeed(host, &format!("kubeadm init phase certs apiserver --config={CONFIG}"))?;
    let by_name = "--resolve added.example.test:6443:198.18.0.11 https://added.example.test:6443";
    eventually(host, &format!("curl -sf --cacert {SSL}/ca.crt {by_name}/version")).map(drop)
}

fn make_a_users_kubeconfig(host: &Host) -> Result<()> {
    let user = "--client-name=kubernetes-admin-sprayed --org=kubeadm:cluster-admins";
    let printed = succeed(host, &format!("kubeadm kubeconfig user {user} --config {CONFIG}"))?;
    let parsed: Value = serde_saphyr::from_str(&printed)?;
    assert!(parsed["clusters"][0]["cluster"]["certificate-authority-data"].is_string());
    assert!(parsed["users"][0]["user"]["client-key-data"].is_string());
    host.write("/root/user.conf", printed, 0o600)?;
    let answers = host.sh("export KUBECONFIG=/root/user.conf
        kubectl auth whoami -ojsonpath='{.status.userInfo.username} '
        kubectl auth can-i '*' '*'")?;
    assert_eq!(answers, "kubernetes-admin-sprayed yes\n");
    Ok(())
}

fn upgrade(first: &Host, second: &Host) -> Result<()> {
    let config = first.read(CONFIG)?.replace(OLD, DEFAULT_RELEASE);
    let apply = format!("apply -y v{DEFAULT_RELEASE}");
    for (host, command) in [(first, apply.as_str()), (second, "node")] {
        if drop_in::is_real_kubeadm() {
            host.sh(&format!("ln -sf /opt/k8s/{DEFAULT_RELEASE}/kubeadm /usr/bin/kubeadm"))?;
        }
        let own = format!("advertiseAddress: \"{}\"", host.address());
        let config = config.replace("advertiseAddress: \"198.18.0.11\"", &own);
        host.write(CONFIG, config.replace("name: cp1", &format!("name: {}", host.name())), 0o640)?;
        succeed(host, &format!("kubeadm upgrade {command} --config={CONFIG}"))?;
        let served = eventually(host, "curl -sfk --max-time 2 https://127.0.0.1:6443/version")?;
        assert_has(&served, &[DEFAULT_RELEASE]);
        assert_has(&host.read("/etc/kubernetes/manifests/kube-apiserver.yaml")?, &["by-kubespray"]);
    }
    assert_has(&config_map(first, "kubeadm-config", "ClusterConfiguration")?, &[DEFAULT_RELEASE]);
    let proxy = first.kubectl(["-nkube-system", "get", "daemonset/kube-proxy", "-owide"])?;
    assert_has(&proxy, &[&format!("kube-proxy:v{DEFAULT_RELEASE}")]);
    Ok(())
}

/// What its timer runs. It renews only if a certificate has less than so many seconds left.
fn renew_certificates(host: &Host) -> Result<()> {
    const DAY: f64 = 86400.0;
    let check = |form: &str| host.sh(&format!("kubeadm certs check-expiration {form}"));
    let ending_within = |seconds: f64| {
        check(&format!("-o jsonpath='{{.certificates[?(@.residualTime<{seconds:.1})].name}}'"))
    };
    assert_has(&check("")?, &["RESIDUAL TIME", "apiserver-kubelet-client", "front-proxy-ca"]);
    assert_eq!(ending_within(30.0 * DAY)?.trim(), "");
    assert_has(&ending_within(400.0 * DAY)?, &["admin.conf", "apiserver-kubelet-client"]);

    let serial = || host.sh(&format!("openssl x509 -noout -serial -in {SSL}/apiserver.crt"));
    let before = serial()?;
    succeed(host, "kubeadm certs renew all")?;
    assert_ne!(serial()?, before);
    let verify = format!("openssl verify -CAfile {SSL}/ca.crt -verify_hostname added.example.test");
    host.sh(&format!("{verify} {SSL}/apiserver.crt"))?;
    host.kubectl(["get", "nodes"]).map(drop)
}

fn change_settings_after_the_upgrade(host: &Host) -> Result<()> {
    let changed = host
        .read(CONFIG)?
        .replace(r#"value: "12500""#, r#"value: "777""#)
        .replace("maxPods: 110", "maxPods: 77")
        .replace("syncPeriod: 30s", "syncPeriod: 17s");
    host.write(CONFIG, changed, 0o640)?;
    for phase in ["upload-config all", "addon kube-proxy", "control-plane all"] {
        succeed(host, &format!("kubeadm init phase {phase} --config={CONFIG}"))?;
    }
    await_argument(host, "kube-controller-manager", "--terminated-pod-gc-threshold=777")?;
    cluster::await_api(host)?;
    let stored = config_map(host, "kubeadm-config", "ClusterConfiguration")?;
    assert_has(&stored, &["777", "added.example.test"]);
    assert_has(&config_map(host, "kubelet-config", "kubelet")?, &["maxPods: 77"]);
    assert_has(&config_map(host, "kube-proxy", "config.conf")?, &["syncPeriod: 17s"]);
    assert_has(&host.read("/etc/kubernetes/manifests/kube-apiserver.yaml")?, &["by-kubespray"]);
    Ok(())
}

fn config() -> String {
    format!(
        r#"apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {{advertiseAddress: "198.18.0.11", bindPort: 6443}}
certificateKey: {CERTIFICATE_KEY}
nodeRegistration:
  name: cp1
  taints: [{{effect: NoSchedule, key: node-role.kubernetes.io/control-plane}}]
  criSocket: {CRI_SOCKET}
  imagePullPolicy: IfNotPresent
  imagePullSerial: false
patches: {{directory: /etc/kubernetes/patches}}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
clusterName: sprayed
kubernetesVersion: v{OLD}
controlPlaneEndpoint: "198.18.0.11:6443"
certificatesDir: {SSL}
imageRepository: registry.k8s.io
encryptionAlgorithm: ECDSA-P256
certificateValidityPeriod: 8760h
caCertificateValidityPeriod: 87600h
etcd:
  external:
    endpoints: ["{ETCD}"]
    caFile: {ETCD_SSL}/ca.pem
    certFile: {ETCD_SSL}/node.pem
    keyFile: {ETCD_SSL}/node-key.pem
dns: {{disabled: true}}
networking: {{dnsDomain: cluster.local, serviceSubnet: 10.96.0.0/18, podSubnet: 10.244.0.0/16}}
apiServer:
  certSANs: [localhost, 127.0.0.1, "::1", cp1, cp2]
  extraArgs:
  - {{name: authorization-mode, value: "Node,RBAC"}}
  - {{name: bind-address, value: "::"}}
  extraVolumes:
  - {{name: etcd-tls, hostPath: /etc/ssl/etcd, mountPath: /etc/ssl/etcd, readOnly: true}}
controllerManager:
  extraArgs: [{{name: terminated-pod-gc-threshold, value: "12500"}}]
scheduler:
  extraArgs: [{{name: profiling, value: "false"}}]
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: UpgradeConfiguration
apply:
  kubernetesVersion: v{OLD}
  certificateRenewal: true
  etcdUpgrade: false
  patches: {{directory: /etc/kubernetes/patches}}
node:
  certificateRenewal: true
  etcdUpgrade: false
  patches: {{directory: /etc/kubernetes/patches}}
"#
    ) + &component_configs("clusterDNS: [10.96.0.3]\nmaxPods: 110", "iptables: {syncPeriod: 30s}")
}

fn join_config(token: &str, key: &str) -> String {
    format!(
        r#"apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
discovery:
  file: {{kubeConfigPath: {DISCOVERY}}}
  tlsBootstrapToken: {token}
timeouts: {{discovery: 5m0s}}
caCertPath: {SSL}/ca.crt
controlPlane:
  localAPIEndpoint: {{advertiseAddress: "198.18.0.12", bindPort: 6443}}
  certificateKey: {key}
nodeRegistration: {{name: cp2, criSocket: "{CRI_SOCKET}", taints: []}}
patches: {{directory: /etc/kubernetes/patches}}
"#
    )
}
