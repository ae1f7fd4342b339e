//! `kubetide reset` leaves nothing of the cluster and touches nothing else.

mod foreign;
mod teardown;
mod troubles;
mod two_clusters;
mod volumes;

use std::time::Instant;

use anyhow::{Result, ensure};
use kubetide_lab::cluster::{self, TIMEOUT, Tool};
use kubetide_lab::fixtures::PodNetwork;
use kubetide_lab::{Host, Output, wait_for, witness};

use crate::operator::{assert_has, signal};

const SET_ASIDE: &str = "/var/lib/kubetide/set-aside";

/// Runs `kubetide reset`, and prints what an operator would see.
fn run_reset(host: &Host, arguments: &[&str], answer: &str) -> Result<Output> {
    let started = Instant::now();
    let output = host.run_with_stdin([&["kubetide", "reset"], arguments].concat(), answer)?;
    println!("{}: reset {arguments:?} took {:.1?}, {output}\n", host.name(), started.elapsed());
    Ok(output)
}

/// A reset that must succeed and leave the host clean.
fn reset(host: &Host, arguments: &[&str]) -> Result<Output> {
    let output = run_reset(host, arguments, "")?;
    output.clone().ok()?;
    witness::assert_clean(host)?;
    Ok(output)
}

/// Joins, and waits for the pod network's config, so that no pod starts on another one.
fn join(tool: Tool, control_plane: &Host, worker: &Host, network: &PodNetwork) -> Result<()> {
    cluster::join(tool, control_plane, worker)?;
    let has_config = format!("test -s /etc/cni/net.d/10-{}.conflist", network.name);
    wait_for("the pod network's config", TIMEOUT, || worker.sh(&has_config).map(Some)).map(drop)
}

/// Runs pods on a node, named after it, and returns their addresses.
fn run_pods(control_plane: &Host, node: &Host, replicas: u32) -> Result<Vec<String>> {
    cluster::start_pods(control_plane, node.name(), node, replicas)?;
    cluster::await_pods(control_plane, node.name(), replicas as usize)
}

/// The one set-aside copy of a cluster's data and keys, which only root can enter.
fn only_copy(host: &Host) -> Result<String> {
    let copies = host.sh(&format!("ls -d {SET_ASIDE}/cluster-*"))?;
    ensure!(copies.lines().count() == 1, "there is more than one copy:\n{copies}");
    let copy = copies.trim();
    assert_eq!(host.sh(&format!("stat -c %a {copy}"))?, "700\n");
    host.sh(&format!("cd {copy}; ls pki/ca.key pki/sa.key pki/etcd/ca.key etcd/member/snap/db"))?;
    host.sh("test ! -e /var/lib/etcd/member")?;
    Ok(copy.to_owned())
}
