//! `init`, `join` and `reset`, beside real kubeadm's.

use anyhow::Result;

use super::timing::Timing;
use super::{Comparison, runs, summarise};
use crate::cluster::{self, CONFIG, TIMEOUT, Tool};
use crate::fixtures::{KubeadmConfig, PodNetwork};
use crate::{Host, Lab, wait_for, witness};

pub(super) const ENDPOINT: &str = "198.18.0.11:6443";
const PODS: u32 = 50;

pub fn beside_kubeadm(lab: &Lab) -> Result<()> {
    Comparison::of(|tool, results| {
        let [cp1, cp2, w1] = &lab.hosts([("cp1", 11), ("cp2", 12), ("w1", 21)])?;
        let mut measure = |work, host, argv: &[String], done: &dyn Fn() -> Result<()>| {
            let Timing { took, floor, peak } = Timing::of(tool, host, argv, done)?;
            results.add_time(work, tool, took);
            results.add_floor(work, floor);
            results.add_peak(work, tool, peak);
            anyhow::Ok(())
        };
        measure("init", cp1, &init_command(tool, cp1)?, &|| cluster::await_api(cp1))?;
        cluster::add_pod_network(cp1, &PodNetwork::default())?;
        settle(cp1)?;

        measure("worker join", w1, &cluster::join_command(tool, cp1)?, &|| await_node(cp1, w1))?;
        fill(cp1, w1, PODS)?;
        measure("reset with 50 pods", w1, &reset_command(tool), &|| Ok(()))?;
        // Nothing is to keep the controllers busy during the next measurement.
        cp1.kubectl(["delete", "deployment/web", "node/w1"])?;
        cp1.kubectl(["delete", "pods", "--all", "--force"])?;

        let join = control_plane_join_command(tool, cp1)?;
        measure("control-plane join", cp2, &join, &|| await_voting(cp2))?;
        [cp1, cp2, w1].into_iter().try_for_each(Host::remove)
    })
}

/// As a script does it, with no pause for the controller manager to start.
pub fn join_after_init(lab: &Lab) -> Result<()> {
    Comparison::of(|tool, results| {
        let [cp1, w1] = &lab.hosts([("cp1", 11), ("w1", 21)])?;
        let init = Timing::of(tool, cp1, &init_command(tool, cp1)?, &|| Ok(()))?.took;
        let join = cluster::join_command(tool, cp1)?;
        let join = Timing::of(tool, w1, &join, &|| await_node(cp1, w1))?.took;
        results.add_time("worker join right after init", tool, join);
        results.add_time("init and that join", tool, init + join);
        [cp1, w1].into_iter().try_for_each(Host::remove)
    })
}

/// kubetide alone, to show how its time grows.
pub fn reset_by_pods(lab: &Lab) -> Result<()> {
    let cp1 = &lab.host("cp1", 11)?;
    cp1.run(init_command(Tool::Kubetide, cp1)?)?.ok()?;
    cluster::add_pod_network(cp1, &PodNetwork::default())?;
    for pods in [10, 100] {
        let reset = |_| {
            let w1 = lab.host("w1", 21)?;
            cluster::join(Tool::Kubetide, cp1, &w1)?;
            fill(cp1, &w1, pods)?;
            let command = reset_command(Tool::Kubetide);
            let took = Timing::of(Tool::Kubetide, &w1, &command, &|| Ok(()))?.took;
            witness::assert_clean(&w1)?;
            cp1.kubectl(["delete", "deployment/web"])?;
            cp1.sh("kubetide remove w1 --yes --powered-off")?;
            w1.remove().map(|()| took)
        };
        let times = (0..runs()?).map(reset).collect::<Result<_>>()?;
        let median = summarise(&format!("reset with {pods} pods"), times);
        println!("{:.0?} for each pod", median / pods);
    }
    Ok(())
}

pub(super) fn init_command(tool: Tool, host: &Host) -> Result<Vec<String>> {
    let config = KubeadmConfig { endpoint: Some(ENDPOINT), ..KubeadmConfig::default() };
    host.write(CONFIG, config.yaml(), 0o600)?;
    Ok([tool.program(), "init", "--config", CONFIG, "--upload-certs"].map(String::from).into())
}

/// With the certificates that `init` uploaded.
pub(super) fn control_plane_join_command(tool: Tool, first: &Host) -> Result<Vec<String>> {
    let flags = ["--control-plane", "--certificate-key", crate::fixtures::CERTIFICATE_KEY];
    Ok([cluster::join_command(tool, first)?, flags.map(String::from).into()].concat())
}

fn reset_command(tool: Tool) -> Vec<String> {
    [tool.program(), "reset", "--force"].map(String::from).into()
}

fn await_node(control_plane: &Host, host: &Host) -> Result<()> {
    let is_registered = || control_plane.kubectl(["get", "node", host.name()]).map(Some);
    wait_for("the Node", TIMEOUT, is_registered).map(drop)
}

fn await_voting(host: &Host) -> Result<()> {
    cluster::await_api(host)?;
    let votes = || Ok((!cluster::members(host)?.contains('?')).then_some(()));
    wait_for("its member to vote", TIMEOUT, votes)
}

/// Waits until every Node is Ready and every pod of the system runs.
pub(super) fn settle(control_plane: &Host) -> Result<()> {
    control_plane.kubectl(["wait", "nodes", "--all", "--for=condition=Ready", "--timeout=4m"])?;
    let dns = ["-nkube-system", "rollout", "status", "deployment/coredns", "--timeout=4m"];
    control_plane.kubectl(dns).map(drop)
}

fn fill(control_plane: &Host, worker: &Host, pods: u32) -> Result<()> {
    settle(control_plane)?;
    cluster::start_pods(control_plane, "web", worker, pods)?;
    cluster::await_pods(control_plane, "web", pods as usize).map(drop)
}
