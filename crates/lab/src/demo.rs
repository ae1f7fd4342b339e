//! The demo's story: a cluster goes up, works, and comes down. Every claim is checked.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::cluster::{self, CONFIG, PATIENCE};
use crate::fixtures::{KubeadmConfig, PodNetwork};
use crate::{Host, Lab, wait_for, witness};

pub struct Cluster {
    control_plane: Host,
    worker: Host,
}

pub fn bring_up(lab: &Lab) -> Result<Cluster> {
    say(
        "Booting two hosts, each with systemd, containerd and a kubelet. The first run builds their disks.",
    );
    let [cp1, w1] = lab.hosts([("cp1", 11), ("w1", 21)])?;

    say("cp1 becomes the control plane, from an ordinary kubeadm config file.");
    let printed = init(&cp1)?;
    let ready = r#"-ojsonpath={.status.conditions[?(@.type=="Ready")].status}"#;
    ensure!(cp1.kubectl(["get", "node/cp1", ready])? == "False", "cp1 is Ready with no network");
    checked("init returned without waiting for a Ready node, which takes a pod network");

    say("Now the pod network. Like Calico's, its plugin fails without the API server.");
    cluster::add_pod_network(&cp1, &PodNetwork::default())?;

    say("w1 joins, with the command that init printed.");
    show(&w1, &worker_join_command(&printed)?)?;

    say("A pod on cp1 asks a pod on w1 for its name, through a Service and the cluster's DNS.");
    cluster::start_pods(&cp1, "client", &cp1, 1)?;
    cluster::start_pods(&cp1, "web", &w1, 1)?;
    cp1.kubectl(["expose", "deployment", "web", "--port=8080"])?;
    let fetch = "exec deploy/client -- wget -qO- -T2 http://web.default.svc.cluster.local:8080";
    let page = wait_for("a pod to reach the other node's pod by name", PATIENCE, || {
        cp1.kubectl(fetch.split(' ')).map(Some)
    })?;
    print!("{}", cp1.kubectl(["get", "nodes"])?);
    println!("\ncp1# kubectl {fetch}\n{}", page.trim_end());
    let node = cp1.kubectl(["get", "pod", page.trim(), "-ojsonpath={.spec.nodeName}"])?;
    ensure!(node == w1.name(), "the answer came from {node}");
    checked("the answer came from the pod on w1");
    Ok(Cluster { control_plane: cp1, worker: w1 })
}

impl Cluster {
    pub fn take_down(self) -> Result<()> {
        say("w1 is reset while its pods still run.");
        reset(&self.worker)?;
        say("So is cp1. Its pods go before the API server, which their network plugin needs.");
        reset(&self.control_plane)?;

        say("Nothing is in the way of a new cluster on the same host.");
        init(&self.control_plane)?;
        let nodes = self.control_plane.kubectl(["get", "nodes", "-oname"])?;
        ensure!(nodes == "node/cp1\n", "the new cluster's Nodes are {nodes}");
        checked("the new cluster answers, and knows nothing of the old one's worker");
        Ok(())
    }
}

/// Picks the command that adds a worker out of what `kubetide init` printed.
pub fn worker_join_command(printed: &str) -> Result<Vec<String>> {
    let is_it = |line: &&str| line.contains("kubetide join ") && !line.contains("--control-plane");
    let line =
        printed.lines().find(is_it).with_context(|| format!("no join command: {printed}"))?;
    Ok(line.split_whitespace().map(String::from).collect())
}

fn init(host: &Host) -> Result<String> {
    host.write(CONFIG, KubeadmConfig::default().yaml(), 0o600)?;
    show(host, &["kubetide", "init", "--config", CONFIG].map(String::from))
}

fn reset(host: &Host) -> Result<()> {
    let name = host.name();
    show(host, &["kubetide", "reset", "--yes"].map(String::from))?;
    let (succeeded, failed) = witness::cni_deletions(host)?;
    ensure!(succeeded > 0 && failed == 0, "CNI DEL on {name}: {succeeded} ok, {failed} failed");
    checked(&format!("the network plugin's log has no failed DEL, and {succeeded} that succeeded"));
    witness::assert_clean(host)?;
    checked(&format!("{name} has no container, pod namespace, kubelet mount or KUBE- rule left"));
    Ok(())
}

/// Runs a command with its output on show, and returns its standard output.
fn show(host: &Host, argv: &[String]) -> Result<String> {
    println!("{}# {}", host.name(), argv.join(" "));
    let started = Instant::now();
    let mut running = host.spawn(argv)?;
    while let Some(line) = running.next_line()? {
        println!("{line}");
    }
    let printed = running.wait()?.ok()?;
    println!("{printed}\n(took {:.1} s)", started.elapsed().as_secs_f64());
    Ok(printed)
}

fn say(commentary: &str) {
    println!("\n== {commentary}\n");
}

fn checked(claim: &str) {
    println!("Checked: {claim}.");
}
