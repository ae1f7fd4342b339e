//! What other tools run, replayed through kubetide under the name `kubeadm`.

mod cluster_api;
mod external_ca;
mod ipv6_only;
mod kind;
mod kubespray;
mod minikube;
mod real_minikube;
mod scripts;
mod sprayed_hosts;

use anyhow::{Context, Result, ensure};
use kubetide_lab::fixtures::PodNetwork;
use kubetide_lab::{DEFAULT_RELEASE, Host, Lab, Release, cluster, drop_in, witness};

use crate::operator::eventually;

const CRI_SOCKET: &str = "unix:///run/containerd/containerd.sock";
const KUBECTL: &str = "kubectl --kubeconfig=/etc/kubernetes/admin.conf";
/// Options of `openssl req` for a key that is quick to make.
const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc";

fn hosts<const N: usize>(lab: &Lab, hosts: [(&str, u8); N]) -> Result<[Host; N]> {
    hosts_of(DEFAULT_RELEASE, lab, hosts)
}

fn hosts_of<const N: usize>(release: &str, lab: &Lab, hosts: [(&str, u8); N]) -> Result<[Host; N]> {
    let hosts = lab.hosts_with(&Release::build(release)?, &hosts)?;
    hosts.iter().try_for_each(drop_in::install)?;
    hosts.try_into().ok().context("a host is missing")
}

/// The kubelet's and kube-proxy's documents: what a lab host needs, and a caller's own lines.
/// The short status period lets a Node be Ready sooner.
fn component_configs(kubelet: &str, proxy: &str) -> String {
    format!(
        r#"---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
imageGCHighThresholdPercent: 100
nodeStatusUpdateFrequency: 1s
evictionHard: {{nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%"}}
{kubelet}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {{maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}}
{proxy}
"#
    )
}

/// Copies files, which the shell expands, to the same paths on another host.
fn copy(from: &Host, to: &Host, paths: &str) -> Result<()> {
    let archive = from.sh(&format!("tar -cP {paths} | base64"))?;
    to.sh_with_stdin("base64 -d | tar -xP", archive).map(drop)
}

/// Asks for the pod network and a pod, which then start while the replay goes on.
fn start_workload(control_plane: &Host, joining: &Host) -> Result<()> {
    cluster::add_pod_network(control_plane, &PodNetwork::default())?;
    cluster::start_pods(control_plane, "web", joining, 1)
}

/// Waits until both Nodes are Ready, and the pod of [`start_workload`] answers.
fn await_workload(control_plane: &Host, joined: &Host) -> Result<()> {
    let (first, second) = (control_plane.name(), joined.name());
    let ready = format!("{KUBECTL} wait --for=condition=Ready node/{first} node/{second}");
    eventually(control_plane, &ready)?;
    let address = cluster::await_pods(control_plane, "web", 1)?.concat();
    eventually(joined, &format!("curl -sf --max-time 2 http://{address}:8080 | grep ^web-"))
        .map(drop)
}

fn config_map(control_plane: &Host, name: &str, key: &str) -> Result<String> {
    let template = format!("-ogo-template={{{{index .data \"{key}\"}}}}");
    control_plane.kubectl(["-nkube-system", "get", "configmap", name, &template])
}

/// Waits until a component runs with this argument.
fn await_argument(host: &Host, component: &str, argument: &str) -> Result<()> {
    eventually(host, &format!("pgrep -f '^{component} .*{argument}( |$)'")).map(drop)
}

/// What every reset does, whoever calls it.
fn assert_reset(host: &Host) -> Result<()> {
    let left = host.sh("find /etc/kubernetes -name '*.conf' -o -path '*/manifests/*'")?;
    ensure!(left.is_empty(), "the reset of {} left:\n{left}", host.name());
    host.sh("! systemctl is-active kubelet").map(drop)
}

/// Real kubeadm does not promise a clean host.
fn assert_clean(host: &Host) -> Result<()> {
    assert_reset(host)?;
    if drop_in::is_real_kubeadm() { Ok(()) } else { witness::assert_clean(host) }
}
