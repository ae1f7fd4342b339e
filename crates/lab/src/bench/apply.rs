//! A whole cluster from one file.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::nodes::{ENDPOINT, control_plane_join_command, init_command};
use super::{Comparison, report, runs, summarise};
use crate::cluster::{self, Tool};
use crate::fixtures::PodNetwork;
use crate::reboots;
use crate::workstation::FILE;
use crate::workstation::{ANNOUNCED, APPLY, Workstation};
use crate::{Host, Lab, OutageWatch, Traffic};

/// Both end with five Ready Nodes and three ready API servers. Only kubetide pays for SSH.
pub fn beside_kubeadm(lab: &Lab) -> Result<()> {
    Comparison::of(|tool, results| {
        let workstation = Workstation::new(lab)?;
        let hosts = lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21), ("w2", 22)])?;
        let hosts @ [cp1, cp2, cp3, ..] = hosts.each_ref();
        workstation.trust(&hosts)?;
        workstation.describe(&hosts, "", &format!("controlPlaneEndpoint: {ENDPOINT}\n"))?;
        let started = Instant::now();
        match tool {
            Tool::Kubetide => workstation.0.sh(&format!("{APPLY} --yes")).map(drop)?,
            Tool::Kubeadm => host_by_host(hosts)?,
        }
        [cp1, cp2, cp3].into_iter().try_for_each(cluster::await_api)?;
        cp1.kubectl(["wait", "nodes", "--all", "--for=condition=Ready", "--timeout=4m"])?;
        results.add_time("three control planes and two workers", tool, started.elapsed());
        hosts.into_iter().chain([&workstation.0]).try_for_each(Host::remove)
    })
}

fn host_by_host([first, cp2, cp3, w1, w2]: [&Host; 5]) -> Result<()> {
    first.run(init_command(Tool::Kubeadm, first)?)?.ok()?;
    cluster::add_pod_network(first, &PodNetwork::default())?;
    for host in [cp2, cp3] {
        host.run(control_plane_join_command(Tool::Kubeadm, first)?)?.ok()?;
    }
    [w1, w2].into_iter().try_for_each(|host| cluster::join(Tool::Kubeadm, first, host))
}

pub fn create_and_replace(lab: &Lab) -> Result<()> {
    let workstation = Workstation::new(lab)?;
    let [cp1, cp2, cp3, w1, w2] =
        &lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21), ("w2", 22)])?;
    let [cp4, cp5, cp6] = &lab.hosts([("cp4", 14), ("cp5", 15), ("cp6", 16)])?;
    workstation.trust(&[cp1, cp2, cp3, cp4, cp5, cp6, w1, w2])?;
    let apply = |hosts: &[&Host]| -> Result<Duration> {
        workstation.describe(hosts, ANNOUNCED, "")?;
        let started = Instant::now();
        workstation.0.sh(&format!("{APPLY} --prune --yes"))?;
        Ok(started.elapsed())
    };
    let mut sets = [[cp1, cp2, cp3, w1, w2], [cp4, cp5, cp6, w1, w2]];
    apply(&sets[0])?;
    report("an apply that changes nothing", || apply(&sets[0]))?;

    let mut client = Traffic::writes(lab, cp1)?;
    report("longest gap while all three are replaced", || {
        let started = Instant::now();
        sets.reverse();
        println!("replaced in {:.1?}", apply(&sets[0])?);
        client.longest_gap(started)
    })?;
    println!("{} acknowledged writes, none lost", client.assert_no_write_lost(sets[0][0])?);
    Ok(())
}

/// Each run changes an argument of etcd on three control planes.
pub fn roll_etcd(lab: &Lab) -> Result<()> {
    let workstation = Workstation::new(lab)?;
    let hosts = lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13)])?;
    let hosts = hosts.each_ref();
    workstation.trust(&hosts)?;
    workstation.describe(&hosts, ANNOUNCED, "")?;
    workstation.0.sh(&format!("{APPLY} --yes"))?;
    let (mut client, mut lengths, mut gaps) =
        (Traffic::writes(lab, hosts[0])?, Vec::new(), Vec::new());
    for run in 0..runs()? {
        workstation.describe_with_etcd_argument(
            &hosts,
            "snapshot-count",
            &(10_001 + run).to_string(),
        )?;
        let (watch, started) = (OutageWatch::start(&hosts)?, Instant::now());
        workstation.0.sh(&format!("{APPLY} --yes"))?;
        for outage in watch.finish()? {
            lengths.push(outage.length().context("a member did not come back")?);
        }
        gaps.push(client.longest_gap(started)?);
    }
    summarise("a member is down", lengths);
    summarise("longest gap in writes", gaps);
    client.assert_no_write_lost(hosts[0]).map(drop)
}

/// Each reboot is a power cut, once kubetide has asked for it.
pub fn reboot(lab: &Lab) -> Result<()> {
    let workstation = Workstation::new(lab)?;
    let hosts = lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21), ("w2", 22)])?;
    let (hosts, cp1) = (hosts.each_ref(), &hosts[0]);
    workstation.create(&hosts, ANNOUNCED)?;
    reboots::start_service(cp1)?;
    let (mut client, started) = (Traffic::writes(lab, cp1)?, Instant::now());
    let ws = workstation.0.with_deadline(Duration::from_mins(20));
    let (rebooted, [failed, asked]) =
        reboots::serve(&hosts, || ws.sh(&format!("kubetide reboot -f {FILE} --yes")).map(drop))?;
    println!(
        "{} in {:.0?}: the longest gap in the API is {:.2?}",
        rebooted.join(", "),
        started.elapsed(),
        client.longest_gap(started)?
    );
    println!(
        "the Service failed {failed} of {asked} requests; {} writes, and none is lost",
        client.assert_no_write_lost(cp1)?
    );
    Ok(())
}
