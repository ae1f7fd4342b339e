//! Hosts with no IPv4 address on their link. They are brought up by phases, to spare CI a cluster.

use anyhow::{Context, Result};
use kubetide_lab::cluster::CONFIG;
use kubetide_lab::fixtures::{CERTIFICATE_KEY, KubeadmConfig, TOKEN};
use kubetide_lab::{DEFAULT_RELEASE, Host, drop_in};

use super::{KUBECTL, assert_clean, assert_reset, hosts};
use crate::operator::{assert_has, eventually, run, succeed};
use crate::scenario;

const ENDPOINT: &str = "[fd00:18::11]:6443";
const HOST_PHASES: [&str; 6] = [
    "preflight",
    "certs all",
    "kubeconfig all",
    "etcd local",
    "control-plane all",
    "kubelet-start",
];
const CLUSTER_PHASES: [&str; 6] = [
    "upload-config all",
    "upload-certs --upload-certs",
    "mark-control-plane",
    "bootstrap-token",
    "kubelet-finalize all",
    "addon all",
];

#[test]
#[ignore = "needs the lab"]
fn phases_alone_then_two_control_planes_and_a_clean_reset() -> Result<()> {
    scenario("ipv6-only", |lab| {
        let [cp1, cp2] = &hosts(lab, [("cp1", 11), ("cp2", 12)])?;
        [cp1, cp2].into_iter().try_for_each(remove_ipv4)?;
        let discovery = init_by_phases(cp1)?;
        be_a_worker_by_phases(cp1, cp2, &discovery)?;
        be_a_control_plane_by_phases(cp1, cp2, &discovery)?;

        let control_plane = format!("--control-plane --certificate-key {CERTIFICATE_KEY}");
        succeed(cp2, &format!("kubeadm join {discovery} {control_plane}"))?;
        assert_eq!(members(cp1)?, "https://[fd00:18::11]:2380\nhttps://[fd00:18::12]:2380\n");
        for host in [cp1, cp2] {
            let own = format!("https://[{}]:6443", host.address_v6());
            eventually(host, &format!("{KUBECTL} --server='{own}' get --raw=/readyz"))?;
            let node = format!("{KUBECTL} get node {} -owide", host.name());
            eventually(host, &format!("{node} | grep 'control-plane.* {} '", host.address_v6()))?;
        }
        let service = "--cacert /etc/kubernetes/pki/ca.crt 'https://[fd00:96::1]/version'";
        eventually(cp2, &format!("curl -sf --max-time 2 {service}"))?;

        succeed(cp2, "kubeadm reset --force")?;
        assert_eq!(members(cp1)?, "https://[fd00:18::11]:2380\n");
        succeed(cp1, "kubeadm reset --force")?;
        succeed(cp1, &format!("kubeadm init --config {CONFIG}"))?;
        succeed(cp1, "kubeadm reset --force")?;
        [cp1, cp2].into_iter().try_for_each(assert_clean)
    })
}

fn remove_ipv4(host: &Host) -> Result<()> {
    let (old, new) = (host.address(), host.address_v6());
    host.sh(&format!(
        "ip -4 address flush dev eth0
        ip -6 route add default via fd00:18::1
        sed -i 's/^{old} /{new} /' /etc/hosts
        echo nameserver fd00:18::1 >/etc/resolv.conf"
    ))
    .map(drop)
}

/// Returns the arguments with which another host finds the cluster.
fn init_by_phases(host: &Host) -> Result<String> {
    let config = KubeadmConfig {
        version: DEFAULT_RELEASE,
        endpoint: Some(ENDPOINT),
        pod_subnet: "fd00:244::/56",
        extra: "  serviceSubnet: fd00:96::/112\nencryptionAlgorithm: ECDSA-P256\n",
        ..KubeadmConfig::default()
    };
    host.write(CONFIG, config.yaml(), 0o600)?;
    let phase =
        |name| succeed(host, &format!("kubeadm init phase {name} --config {CONFIG}")).map(drop);
    HOST_PHASES.into_iter().try_for_each(phase)?;
    // kubeadm's `wait-control-plane` takes no `--config`, so scripts wait by themselves.
    eventually(host, &format!("curl -sfk --max-time 2 'https://{ENDPOINT}/readyz'"))?;
    CLUSTER_PHASES.into_iter().try_for_each(phase)?;
    let shown = succeed(host, "kubeadm token create --print-join-command")?;
    let discovery = shown.trim().strip_prefix("kubeadm join ").context("no join command")?;
    assert!(discovery.starts_with(&format!("{ENDPOINT} --token ")), "{shown}");
    // The token that the phase made, in place of the new one.
    let pin = discovery.split_whitespace().last().context("no hash")?;
    Ok(format!("{ENDPOINT} --token {TOKEN} --discovery-token-ca-cert-hash {pin}"))
}

fn be_a_worker_by_phases(control_plane: &Host, host: &Host, discovery: &str) -> Result<()> {
    for phase in ["preflight", "kubelet-start"] {
        succeed(host, &format!("kubeadm join phase {phase} {discovery}"))?;
    }
    eventually(control_plane, &format!("{KUBECTL} get node {}", host.name()))?;
    for phase in ["preflight --force", "remove-etcd-member", "cleanup-node"] {
        succeed(host, &format!("kubeadm reset phase {phase}"))?;
    }
    assert_reset(host)?;
    control_plane.kubectl(["delete", "node", "--ignore-not-found", host.name()]).map(drop)
}

fn be_a_control_plane_by_phases(first: &Host, host: &Host, discovery: &str) -> Result<()> {
    let pin = discovery.split_whitespace().last().context("no hash")?;
    let config = format!(
        "apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
discovery: {{bootstrapToken: {{apiServerEndpoint: '{ENDPOINT}', token: {TOKEN}, caCertHashes: ['{pin}']}}}}
controlPlane: {{certificateKey: {CERTIFICATE_KEY}}}"
    );
    host.write(CONFIG, config, 0o600)?;
    let phases =
        ["control-plane-prepare all", "kubelet-start", "etcd-join", "control-plane-join all"];
    // The second time, on a live node.
    for phase in ["preflight"].into_iter().chain(phases).chain(phases) {
        succeed(host, &format!("kubeadm join phase {phase} --config {CONFIG}"))?;
    }
    assert_eq!(members(first)?.lines().count(), 2);
    first.sh(&format!("{KUBECTL} get node {} | grep control-plane", host.name()))?;
    if !drop_in::is_real_kubeadm() {
        succeed(host, "kubeadm join phase wait-control-plane --control-plane")?;
        host.sh("grep kubelet-client-current.pem /etc/kubernetes/kubelet.conf")?;
        let early = run(host, "kubeadm reset phase cleanup-node")?;
        assert_has(
            &early.stderr,
            &["still a member of etcd", "kubeadm reset phase remove-etcd-member"],
        );
    }
    for phase in ["remove-etcd-member", "cleanup-node"] {
        succeed(host, &format!("kubeadm reset phase {phase}"))?;
        assert_eq!(members(first)?.lines().count(), 1);
    }
    assert_clean(host)?;
    first.kubectl(["delete", "node", host.name()]).map(drop)
}

/// The peer URLs of etcd's voting members.
fn members(host: &Host) -> Result<String> {
    host.sh("cd /etc/kubernetes/pki/etcd
        etcdctl --endpoints='https://[::1]:2379' --cacert=ca.crt --cert=peer.crt --key=peer.key \
            member list | awk -F', ' '$6 == \"false\" { print $4 }' | sort")
}
