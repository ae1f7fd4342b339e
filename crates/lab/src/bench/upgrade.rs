//! `upgrade apply` on one node, beside real kubeadm's.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::Comparison;
use super::nodes::settle;
use crate::cluster::{self, Tool};
use crate::fixtures::{KubeadmConfig, PodNetwork};
use crate::{DEFAULT_RELEASE, EARLIER_RELEASE, Lab, Release};

pub fn beside_kubeadm(lab: &Lab) -> Result<()> {
    Comparison::of(|tool, results| {
        let program = match tool {
            Tool::Kubetide => tool.program().into(),
            Tool::Kubeadm => format!("/opt/k8s/{DEFAULT_RELEASE}/kubeadm"),
        };
        upgrade(lab, &program).map(|took| results.add_time("upgrade apply", tool, took))
    })
}

/// On a new host, which real kubeadm has set up and which has the new images.
fn upgrade(lab: &Lab, program: &str) -> Result<Duration> {
    let host = lab.hosts_with(&Release::build(EARLIER_RELEASE)?, &[("cp1", 11)])?.remove(0);
    cluster::init(
        Tool::Kubeadm,
        &host,
        &KubeadmConfig { version: EARLIER_RELEASE, ..Default::default() },
    )?;
    cluster::add_pod_network(&host, &PodNetwork::default())?;
    host.load(DEFAULT_RELEASE)?;
    settle(&host)?;

    let (version, started) = (format!("v{DEFAULT_RELEASE}"), Instant::now());
    host.run([program, "upgrade", "apply", &version, "--yes"])?.ok()?;
    let took = started.elapsed();
    cluster::await_api(&host)?;
    let served = host.kubectl(["get", "--raw=/version"])?;
    ensure!(served.contains(&version), "{program} left the API server at {served}");
    host.remove().map(|()| took)
}
