//! Control planes come and go, and nobody touches etcdctl but to check.

mod at_once;
mod dead;
mod external_etcd;
mod failed_join;
mod grow_and_shrink;
mod quorum;

use anyhow::{Result, ensure};
use kubetide_lab::cluster::{self, TIMEOUT, Tool};
use kubetide_lab::fixtures::{KubeadmConfig, PodNetwork};
use kubetide_lab::{Host, wait_for, witness};

use crate::operator::{succeed, together};

const ENDPOINT: &str = "198.18.0.11:6443";

/// A cluster whose endpoint is its first host. Returns the command that joins a control plane.
fn first_control_plane(tool: Tool, host: &Host) -> Result<String> {
    let config = KubeadmConfig { endpoint: Some(ENDPOINT), ..KubeadmConfig::default() };
    cluster::init(tool, host, &config)?;
    cluster::add_pod_network(host, &PodNetwork::default())?;
    join_command(host)
}

pub fn join_command(control_plane: &Host) -> Result<String> {
    let line =
        succeed(control_plane, "kubetide token create --print-join-command --control-plane")?;
    ensure!(line.lines().count() == 1, "it is not one line: {line}");
    Ok(line.trim().to_owned())
}

pub fn join_together(hosts: &[&Host], join: &str) -> Result<()> {
    together(hosts, |host| {
        // Reset leaves the logs of an earlier cluster.
        host.sh("rm -rf /var/log/pods/*")?;
        succeed(host, join)?;
        let starts = host.sh("ls /var/log/pods/*_kube-apiserver-*/kube-apiserver")?;
        ensure!(starts == "0.log\n", "the API server of {} crashed: {starts}", host.name());
        Ok(())
    })
}

pub fn reset(host: &Host, flags: &str) -> Result<()> {
    succeed(host, &format!("kubetide reset -f {flags}"))?;
    witness::assert_clean(host)
}

/// Stops a static pod, as operators do.
pub fn stop_static_pod(host: &Host, program: &str) -> Result<()> {
    host.sh(&format!("mv /etc/kubernetes/manifests/{program}.yaml /root"))?;
    // An API server would else serve its open watches for another minute.
    let stopped = format!("pkill -KILL -x {program} || true; sleep 1; ! pgrep -x {program}");
    wait_for("the pod to stop", TIMEOUT, || host.sh(&stopped).map(Some)).map(drop)
}

/// The kubelet is frozen meanwhile, since it would stop the pod when the copy goes.
pub fn with_stray_copy(host: &Host, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let manifest = "/etc/kubernetes/manifests/kube-scheduler.yaml";
    host.sh(&format!("pkill -STOP -x kubelet; cp {manifest} {manifest}.bak"))?;
    work()?;
    host.sh(&format!("rm {manifest}.bak; pkill -CONT -x kubelet")).map(drop)
}

pub fn assert_no_trace(survivor: &Host, name: &str) -> Result<()> {
    let pods = format!("pods -A --field-selector=spec.nodeName={name}");
    let named = format!("nodes,leases -nkube-node-lease --field-selector=metadata.name={name}");
    for query in [pods, named] {
        let left = cluster::items(survivor, &Vec::from_iter(query.split(' ')))?;
        ensure!(left.is_empty(), "{name} has left {left:?}");
    }
    ensure!(!cluster::members(survivor)?.contains(name), "{name} is still a member");
    cluster::assert_service_has_only_nodes(survivor)
}
