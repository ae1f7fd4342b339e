//! `status` and `doctor` with 5,000 Nodes in a real API server.

use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kubetide_core::Secret;
use kubetide_core::kube::ApiAccess;
use kubetide_drivers::api::Api;
use serde_json::{Value, json};

use super::report;
use crate::Host;
use crate::Lab;
use crate::cluster::{self, Tool};
use crate::fixtures::KubeadmConfig;

const NODES: usize = 5000;
const WRITERS: usize = 8;

pub fn status_and_doctor(lab: &Lab) -> Result<()> {
    let host = lab.host("cp1", 11)?;
    // No kubelet stands behind these Nodes, and the controllers would rewrite every one of them.
    let extra = "proxy: {disabled: true}\ncontrollerManager: {extraArgs: [{name: controllers, value: 'csrapproving,csrsigning'}]}\n";
    cluster::init(Tool::Kubetide, &host, &KubeadmConfig { extra, ..Default::default() })?;
    create_nodes(lab, &host, 0..NODES)?;

    for command in ["status", "doctor"] {
        let mut peak: f64 = 0.0;
        report(&format!("{command}, {NODES} Nodes"), || {
            let output = host.run(["busybox", "time", "-f", "%e %M", "kubetide", command])?;
            let figures = output.stderr.lines().last().and_then(|line| line.split_once(' '));
            let (seconds, kibibytes) = figures.with_context(|| output.to_string())?;
            peak = peak.max(kibibytes.parse()?);
            Ok(Duration::from_secs_f64(seconds.parse()?))
        })?;
        println!(
            "at most {:.0} MB resident\n{}",
            peak * 1024.0 / 1e6,
            host.run(["kubetide", command])?.stdout
        );
    }
    Ok(())
}

pub(super) fn create_nodes(lab: &Lab, host: &Host, numbers: std::ops::Range<usize>) -> Result<()> {
    let (access, (done, created)) =
        (ApiAccess::text(Secret::new(host.read("/etc/kubernetes/admin.conf")?)), mpsc::channel());
    for writer in 0..WRITERS {
        let (access, done, numbers) = (access.clone(), done.clone(), numbers.clone());
        lab.on_network(move || {
            kubetide_drivers::crypto::install();
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                let api = Api::connect(&access).await?;
                for number in numbers.skip(writer).step_by(WRITERS) {
                    api.post("/api/v1/nodes", &node(number)).await?;
                }
                Ok(done.send(())?)
            })
        })?;
    }
    drop(done);
    ensure!(created.iter().count() == WRITERS, "some Nodes were not created");
    Ok(())
}

pub(super) fn address(number: usize) -> String {
    format!("198.19.{}.{}", number / 250, number % 250 + 1)
}

/// With the 50 images that a kubelet lists at most, which make up most of a Node's 10 kB.
fn node(number: usize) -> Value {
    let image = |index| {
        let name = format!("registry.example.com/team/service-{index}");
        json!({"names": [format!("{name}@sha256:{index:064}"), format!("{name}:v1.2.3")], "sizeBytes": 123_456_789})
    };
    let condition = |kind, status| json!({"type": kind, "status": status, "reason": "KubeletReports", "message": "Kubelet stopped posting node status."});
    let ready = if number.is_multiple_of(1000) { "Unknown" } else { "True" };
    json!({
        "metadata": {"name": format!("worker-{number:04}"), "labels": {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}},
        "status": {
            "addresses": [{"type": "InternalIP", "address": address(number)}],
            "conditions": [condition("MemoryPressure", "False"), condition("DiskPressure", "False"), condition("PIDPressure", "False"), condition("Ready", ready)],
            "nodeInfo": {"kubeletVersion": "v1.34.3"},
            "images": Vec::from_iter((0..50).map(image)),
        },
    })
}
