//! A rolling reboot of hosts that have no kernel of their own, under a Service that has to answer.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::{Host, cluster, fixtures, wait_for};

/// It comes first on `PATH`, so that nothing asks this machine's kernel for a reboot.
const SYSTEMCTL_PATH: &str = "/usr/local/sbin/systemctl";
const SYSTEMCTL: &str = "#!/bin/sh\n[ \"$1\" = reboot ] && exec touch /run/wants-reboot\nexec /usr/bin/systemctl \"$@\"\n";
/// The lab's pod network adds these only with a pod, and a control plane has none.
const POD_ROUTES: &str =
    "for n in 21 22; do ip route add 10.244.$n.0/24 via 198.18.0.$n metric 100 || true; done";

const ASK: &str = "curl -sSfm 2 10.96.0.80:8080";
const SERVICE: &str = "
{apiVersion: v1, kind: Service, metadata: {name: shop}, spec: {clusterIP: 10.96.0.80, selector: {app: shop}, ports: [{port: 8080}]}}
---
{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: shop}, spec: {minAvailable: 1, selector: {matchLabels: {app: shop}}}}
";

/// Two replicas on any workers, with a budget. Each serves on for a moment once it is told to end.
pub fn start_service(control_plane: &Host) -> Result<()> {
    let pods = fixtures::busybox_deployment("shop", "any", 2)
        .replace("kubernetes.io/hostname: any", "")
        .replace("{operator: Exists}", "")
        .replace("trap 'exit 0'", "trap 'sleep 5; exit 0'")
        .replace("          command:", "          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}\n          command:");
    control_plane.apply(&format!("{pods}---{SERVICE}"))?;
    cluster::await_pods(control_plane, "shop", 2)?;
    control_plane.kubectl(["rollout", "status", "deployment/shop"]).map(drop)
}

/// Cuts the power of each host that asks for a reboot during `work`, and boots it again. `watch`
/// runs a few times a second, and is told which hosts have just come back.
pub fn grant<T>(
    hosts: &[&Host],
    mut watch: impl FnMut(&[&Host]) -> Result<()> + Send,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    hosts.iter().try_for_each(|host| host.write(SYSTEMCTL_PATH, SYSTEMCTL, 0o755))?;
    let is_over = AtomicBool::new(false);
    let answer = || {
        while !is_over.load(Ordering::Relaxed) {
            let mut asking = hosts.to_vec();
            asking.retain(|host| host.sh("test -e /run/wants-reboot").is_ok());
            asking.iter().try_for_each(|host| host.power_off().and_then(|()| host.boot()))?;
            watch(&asking)?;
            thread::sleep(Duration::from_millis(300));
        }
        anyhow::Ok(())
    };
    thread::scope(|threads| {
        let watcher = threads.spawn(answer);
        let worked = work();
        is_over.store(true, Ordering::Relaxed);
        watcher.join().ok().context("the watcher has failed")?.and(worked)
    })
}

/// The same, and returns the rebooted hosts' names in order, and how often of how many times the
/// Service did not answer on another host.
pub fn serve(
    hosts: &[&Host],
    work: impl FnOnce() -> Result<()>,
) -> Result<(Vec<String>, [usize; 2])> {
    hosts.iter().try_for_each(|host| host.sh(POD_ROUTES).map(drop))?;
    // kube-proxy may not have heard of a new Service yet.
    for host in hosts {
        wait_for("the Service", cluster::TIMEOUT, || host.sh(ASK).map(Some))?;
    }
    let (mut rebooted, mut asked) = (Vec::new(), [0, 0]);
    let watch = |back: &[&Host]| {
        for host in back {
            host.sh(POD_ROUTES)?;
            rebooted.push(host.name().to_owned());
        }
        let client = hosts[usize::from(rebooted.len() < 2) * 2];
        if let Err(error) = client.sh(ASK) {
            let pods = client.kubectl(["get", "pods,endpointslices", "-owide"]).unwrap_or_default();
            println!("after the reboots of {rebooted:?}: {error:#}\n{pods}");
            asked[0] += 1;
        }
        asked[1] += 1;
        Ok(())
    };
    grant(hosts, watch, work)?;
    Ok((rebooted, asked))
}
