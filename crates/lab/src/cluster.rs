//! Clusters on lab hosts, made by either tool.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::fixtures::{self, KubeadmConfig, PodNetwork};
use crate::{Host, wait_for};

/// For every wait. It only bounds a failure, so it is generous.
pub const TIMEOUT: Duration = Duration::from_mins(4);
/// Where [`init`] puts the config.
pub const CONFIG: &str = "/root/kubeadm.yaml";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    Kubeadm,
    Kubetide,
}

impl Tool {
    pub fn program(self) -> &'static str {
        match self {
            Self::Kubeadm => "kubeadm",
            Self::Kubetide => "kubetide",
        }
    }
}

/// Runs `init --upload-certs`, and returns what it printed.
pub fn init(tool: Tool, host: &Host, config: &KubeadmConfig) -> Result<String> {
    host.write(CONFIG, config.yaml(), 0o600)?;
    host.run([tool.program(), "init", "--config", CONFIG, "--upload-certs"])?.ok()
}

/// The line that joins a control plane, with a new token and the CAs uploaded.
pub fn control_plane_join_command(control_plane: &Host) -> Result<String> {
    Ok(control_plane
        .sh("kubetide token create --print-join-command --control-plane")?
        .trim()
        .into())
}

/// Waits until this host's own API server is ready.
pub fn await_api(host: &Host) -> Result<()> {
    let probe = "curl -sfk --max-time 2 https://127.0.0.1:6443/readyz";
    wait_for(&format!("the API server of {}", host.name()), TIMEOUT, || host.sh(probe).map(Some))
        .map(drop)
}

pub fn add_pod_network(control_plane: &Host, network: &PodNetwork) -> Result<()> {
    control_plane.apply(fixtures::coredns_fix())?;
    control_plane.apply(&network.yaml())
}

/// A worker's join command for `tool`, with a new token from real kubeadm.
pub fn join_command(tool: Tool, control_plane: &Host) -> Result<Vec<String>> {
    let line = control_plane.sh("kubeadm token create --print-join-command")?;
    let arguments = line.split_whitespace().skip(1);
    Ok([tool.program()].into_iter().chain(arguments).map(String::from).collect())
}

pub fn join(tool: Tool, control_plane: &Host, worker: &Host) -> Result<()> {
    worker.run(join_command(tool, control_plane)?)?.ok().map(drop)
}

/// Starts busybox pods labelled `app=NAME` on a node.
pub fn start_pods(control_plane: &Host, name: &str, node: &Host, replicas: u32) -> Result<()> {
    control_plane.apply(&fixtures::busybox_deployment(name, node.name(), replicas))
}

/// Waits until exactly `replicas` pods labelled `app=NAME` exist and run, and returns their addresses.
pub fn await_pods(control_plane: &Host, name: &str, replicas: usize) -> Result<Vec<String>> {
    wait_for(&format!("{replicas} running pods of {name}"), TIMEOUT, || {
        let pods = items(control_plane, &["pods", "-l", &format!("app={name}")])?;
        let running = pods.iter().filter(|pod| pod["status"]["phase"] == "Running");
        let addresses: Vec<_> =
            running.filter_map(|pod| Some(pod["status"]["podIP"].as_str()?.to_owned())).collect();
        Ok((pods.len() == replicas && addresses.len() == replicas).then_some(addresses))
    })
}

/// The objects that `kubectl get` lists.
pub fn items(control_plane: &Host, what: &[&str]) -> Result<Vec<Value>> {
    let list: Value =
        serde_json::from_str(&control_plane.kubectl([&["get", "-ojson"], what].concat())?)?;
    list["items"].as_array().cloned().context("kubectl printed no list")
}

/// The Nodes' names, in order and with spaces between.
pub fn nodes(control_plane: &Host) -> Result<String> {
    control_plane.kubectl(["get", "nodes", "-ojsonpath={.items[*].metadata.name}"])
}

/// Fails if the `kubernetes` Service leads to anything but a Node. Pods would then
/// lose a share of their requests to the API.
pub fn assert_service_has_only_nodes(control_plane: &Host) -> Result<()> {
    let get = |what: &str, path: &str| {
        control_plane.kubectl(["get", what, &format!("-ojsonpath={path}")])
    };
    let nodes = get("nodes", "{.items[*].status.addresses[*].address}")?;
    for (object, path) in [
        ("endpoints/kubernetes", "{.subsets[*].addresses[*].ip}"),
        ("endpointslice/kubernetes", "{.endpoints[*].addresses[*]}"),
    ] {
        let listed = get(object, path)?;
        let is_sound =
            listed.split(' ').all(|address| nodes.split(' ').any(|node| node == address));
        ensure!(is_sound, "{object} has [{listed}], and the Nodes [{nodes}]");
    }
    Ok(())
}

/// etcd's members in the same form, by etcdctl. A learner's name has a `?` after it.
pub fn members(control_plane: &Host) -> Result<String> {
    let list = control_plane.etcdctl(["member", "list"])?;
    let name = |line: &str| {
        let learner = if line.ends_with("true") { "?" } else { "" };
        format!("{}{learner}", line.split(", ").nth(2).unwrap_or_default())
    };
    let mut names: Vec<_> = list.lines().map(name).collect();
    names.sort();
    Ok(names.join(" "))
}

pub fn member_id(control_plane: &Host) -> Result<String> {
    let status = control_plane.etcdctl(["endpoint", "status"])?;
    Ok(status.split(", ").nth(1).context("etcdctl printed no ID")?.to_owned())
}

/// Makes this host's member etcd's leader.
pub fn make_leader(host: &Host, control_planes: &[&Host]) -> Result<()> {
    let id = member_id(host)?;
    wait_for("the leadership to move", TIMEOUT, || {
        // Only the leader accepts it.
        Ok(control_planes.iter().find_map(|any| any.etcdctl(["move-leader", &id]).ok()))
    })
    .map(drop)
}
