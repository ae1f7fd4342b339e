//! `upgrade apply` on one node, beside real kubeadm's.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::{runs, summarise};
use crate::cluster::{self, Tool};
use crate::fixtures::{KubeadmConfig, PodNetwork};
use crate::{DEFAULT_RELEASE, Lab, Release};

const FROM: &str = "1.33.4";

/// They take turns, so that a slow spell of the machine falls on both.
pub fn beside_kubeadm(lab: &Lab) -> Result<()> {
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..runs()? {
        ours.push(upgrade(lab, "kubetide")?);
        theirs.push(upgrade(lab, &format!("/opt/k8s/{DEFAULT_RELEASE}/kubeadm"))?);
    }
    let [ours, theirs] = [("kubetide", ours), ("kubeadm", theirs)].map(|(tool, times)| {
        summarise(&format!("{tool} upgrade apply, {FROM} to {DEFAULT_RELEASE}"), times)
    });
    println!("kubetide takes {:.2} of kubeadm's time", ours.div_duration_f64(theirs));
    Ok(())
}

/// On a new host, which real kubeadm has set up and which has the new images.
fn upgrade(lab: &Lab, program: &str) -> Result<Duration> {
    let host = lab.hosts_with(&Release::build(FROM)?, &[("cp1", 11)])?.remove(0);
    cluster::init(Tool::Kubeadm, &host, &KubeadmConfig { version: FROM, ..Default::default() })?;
    cluster::add_pod_network(&host, &PodNetwork::default())?;
    host.load(DEFAULT_RELEASE)?;
    host.kubectl(["wait", "node/cp1", "--for=condition=Ready", "--timeout=4m"])?;
    host.kubectl(["-nkube-system", "rollout", "status", "deployment/coredns", "--timeout=4m"])?;

    let (version, started) = (format!("v{DEFAULT_RELEASE}"), Instant::now());
    host.run([program, "upgrade", "apply", &version, "--yes"])?.ok()?;
    let took = started.elapsed();
    println!("{program}: {took:.1?}");
    cluster::await_api(&host)?;
    let served = host.kubectl(["get", "--raw=/version"])?;
    ensure!(served.contains(&version), "{program} left the API server at {served}");
    host.remove().map(|()| took)
}
