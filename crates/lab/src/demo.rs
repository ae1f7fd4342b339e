//! The demo's story: a cluster goes up, works, and comes down. Every claim is checked.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::cluster::{self, CONFIG, TIMEOUT};
use crate::fixtures::{KubeadmConfig, PodNetwork, ProxyMode};
use crate::floating::{self, ADDRESS};
use crate::{Host, Lab, Traffic, wait_for, witness};

pub struct Cluster {
    control_planes: [Host; 3],
    worker: Host,
}

pub fn bring_up(lab: &Lab) -> Result<Cluster> {
    say(
        "Booting four hosts, each with systemd, containerd and a kubelet. The first run builds their disks.",
    );
    let [cp1, cp2, cp3, w1] = lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21)])?;

    say(
        "cp1 starts the cluster, from an ordinary kubeadm config file and one flag for high availability.",
    );
    let printed = init(&cp1)?;
    let ready = r#"-ojsonpath={.status.conditions[?(@.type=="Ready")].status}"#;
    ensure!(cp1.kubectl(["get", "node/cp1", ready])? == "False", "cp1 is Ready with no network");
    checked("init returned without waiting for a Ready node, which takes a pod network");

    say("Now the pod network. Like Calico's, its plugin fails without the API server.");
    cluster::add_pod_network(&cp1, &PodNetwork::default())?;

    say(
        "Two more control planes and a worker join through the floating address, with the commands that init printed.",
    );
    for host in [&cp2, &cp3] {
        show(host, &join_command(&printed, true)?)?;
    }
    show(&w1, &worker_join_command(&printed)?)?;

    say("A pod on cp2 asks a pod on w1 for its name, through a Service and the cluster's DNS.");
    cluster::start_pods(&cp2, "client", &cp2, 1)?;
    cluster::start_pods(&cp2, "web", &w1, 1)?;
    cp2.kubectl(["expose", "deployment", "web", "--port=8080"])?;
    let fetch = "exec deploy/client -- wget -qO- -T2 http://web.default.svc.cluster.local:8080";
    let page = wait_for("a pod to reach the other node's pod by name", TIMEOUT, || {
        cp2.kubectl(fetch.split(' ')).map(Some)
    })?;
    print!("{}", cp2.kubectl(["get", "nodes"])?);
    println!("\ncp2# kubectl {fetch}\n{}", page.trim_end());
    let node = cp2.kubectl(["get", "pod", page.trim(), "-ojsonpath={.spec.nodeName}"])?;
    ensure!(node == w1.name(), "the answer came from {node}");
    checked("the answer came from the pod on w1");

    let control_planes = replace_the_holder(lab, [cp1, cp2, cp3], &join_command(&printed, true)?)?;
    Ok(Cluster { control_planes, worker: w1 })
}

fn replace_the_holder(lab: &Lab, mut hosts: [Host; 3], join: &[String]) -> Result<[Host; 3]> {
    let holder = floating::holder(&hosts.each_ref(), ADDRESS)?.clone();
    say(&format!(
        "{} holds {ADDRESS}. It loses power, while a client writes through that address.",
        holder.name()
    ));
    let (mut client, since) = (Traffic::writes(lab, &holder)?, Instant::now());
    holder.power_off()?;
    let gap = client.longest_gap(since)?.as_secs_f64();
    let successor = floating::holder(&hosts.each_ref(), ADDRESS)?.clone();
    checked(&format!("{} has the address now, and writes paused for {gap:.1} s", successor.name()));

    say("A new host replaces the dead one. Nobody touches etcdctl.");
    let cp4 = lab.host("cp4", 14)?;
    show(&cp4, &[join, &["--replace-dead", "--dead-for=10s"].map(String::from)].concat())?;
    let members = cluster::members(&successor)?;
    ensure!(
        members.contains("cp4") && !members.contains(holder.name()),
        "the members are {members}"
    );
    let writes = client.assert_no_write_lost(&successor)?;
    checked(&format!(
        "etcd's members are {members}, and all {writes} acknowledged writes are there"
    ));
    cluster::assert_service_has_only_nodes(&successor)?;
    checked(&format!("the kubernetes Service sends no pod to {}", holder.name()));
    hosts.iter_mut().filter(|host| !host.is_running()).for_each(|dead| dead.clone_from(&cp4));
    Ok(hosts)
}

impl Cluster {
    pub fn take_down(self) -> Result<()> {
        say("w1 is reset while its pods still run.");
        reset(&self.worker)?;
        say(
            "So are the control planes. Pods go before the API server, which their network plugin needs.",
        );
        self.control_planes.iter().try_for_each(reset)?;

        say("Nothing is in the way of a new cluster on the same host.");
        let [.., last] = &self.control_planes;
        init(last)?;
        ensure!(cluster::nodes(last)? == last.name(), "the new cluster has old Nodes");
        checked("the new cluster answers, and knows nothing of the old one's nodes");
        Ok(())
    }
}

/// Picks the command that adds a worker out of what `kubetide init` printed.
pub fn worker_join_command(printed: &str) -> Result<Vec<String>> {
    join_command(printed, false)
}

fn join_command(printed: &str, of_control_plane: bool) -> Result<Vec<String>> {
    let is_it = |line: &&str| {
        line.contains("kubetide join ") && line.contains("--control-plane") == of_control_plane
    };
    let line =
        printed.lines().find(is_it).with_context(|| format!("no join command: {printed}"))?;
    Ok(line.split_whitespace().map(String::from).collect())
}

fn init(host: &Host) -> Result<String> {
    let config = KubeadmConfig { proxy_mode: Some(ProxyMode::Nftables), ..Default::default() };
    host.write(CONFIG, config.yaml(), 0o600)?;
    show(
        host,
        &["kubetide", "init", "--config", CONFIG, "--upload-certs", "--vip", &ADDRESS.to_string()]
            .map(String::from),
    )
}

fn reset(host: &Host) -> Result<()> {
    let name = host.name();
    let has_pods = host.sh("ip -br link show master cni0").is_ok_and(|ports| !ports.is_empty());
    show(host, &["kubetide", "reset", "--yes"].map(String::from))?;
    if has_pods {
        let (succeeded, failed) = witness::cni_deletions(host)?;
        ensure!(succeeded > 0 && failed == 0, "CNI DEL on {name}: {succeeded} ok, {failed} failed");
        checked(&format!(
            "the network plugin's log has no failed DEL, and {succeeded} that succeeded"
        ));
    }
    witness::assert_clean(host)?;
    checked(&format!(
        "{name} has no container, pod namespace, kubelet mount or kube-proxy rule left"
    ));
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
