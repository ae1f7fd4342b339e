//! The same config through real kubeadm and through kubetide, on hosts of the same name and address.

mod config_fields;
mod configs;
mod differences;
mod help;
mod portrait;
mod samples;
mod transcript;

use anyhow::{Result, ensure};
use differences::{ABSENT, Deliberate, Judge};
use kubetide_lab::cluster::{self, CONFIG, TIMEOUT, Tool};
use kubetide_lab::fixtures::KubeadmConfig;
use kubetide_lab::{Lab, wait_for};
use portrait::Portrait;

use crate::scenario;

const CLUSTER_EXTRAS: &str = r#"clusterName: compared
apiServer:
  certSANs: [api.example.test, "*.apps.example.test", 198.18.0.100]
  extraArgs:
  - {name: audit-log-path, value: /var/log/audit/api.log}
  - {name: enable-admission-plugins, value: "NodeRestriction,AlwaysPullImages"}
  extraEnvs: [{name: GOGC, value: "90"}]
  extraVolumes:
  - {name: audit, hostPath: /var/log/audit, mountPath: /var/log/audit, pathType: DirectoryOrCreate}
controllerManager:
  extraArgs: [{name: terminated-pod-gc-threshold, value: "100"}]
scheduler:
  extraArgs: [{name: secure-port, value: "10269"}]
"#;
const ETCD_EXTRAS: &str = r#"  local:
    serverCertSANs: [etcd.example.test]
    peerCertSANs: [198.18.0.101]
    extraArgs: [{name: quota-backend-bytes, value: "4294967296"}]
"#;
const INIT_EXTRAS: &str = r#"kind: InitConfiguration
nodeRegistration:
  kubeletExtraArgs: [{name: node-labels, value: "rack=7"}]
"#;
const KUBELET_EXTRAS: &str = "kind: KubeletConfiguration
maxPods: 50
podsPerCore: 0
fieldOfALaterRelease: 0
";

/// docs/kubeadm.md gives the reasons.
const DELIBERATE: &[Deliberate] = &[
    ("kube-scheduler.yaml.spec.containers[0].ports[0].containerPort", "10259", "10269"),
    ("X509v3 Subject Key Identifier", ABSENT, ""),
    (
        "bootstrap-token-random.data.description",
        "Proxy for managing TTL for the kubeadm-certs secret",
        "Its expiry deletes the Secret kubeadm-certs",
    ),
    ("fieldOfALaterRelease", ABSENT, "0"),
    ("podsPerCore", ABSENT, "0"),
    ("w1:/etc/kubernetes/manifests mode", ABSENT, "d 700 root:root"),
];

#[test]
#[ignore = "needs the lab"]
fn files_certificates_and_objects_differ_only_on_purpose() -> Result<()> {
    scenario("same-as-kubeadm", |lab| {
        let (theirs, ours) = (made_by(Tool::Kubeadm, lab)?, made_by(Tool::Kubetide, lab)?);
        let mut judge = Judge::new(DELIBERATE);
        let unexpected = judge.unexpected(&theirs, &ours);
        let unseen = judge.unseen();
        println!("compared {} traits", theirs.len());
        ensure!(
            unexpected.is_empty() && unseen.is_empty(),
            "not listed:\n{unexpected}listed, but not seen: {unseen:?}"
        );
        Ok(())
    })
}

fn made_by(tool: Tool, lab: &Lab) -> Result<Portrait> {
    let [cp1, w1] = lab.hosts([("cp1", 11), ("w1", 21)])?;
    // So that the modes of these directories are the tool's, and not the kubelet package's.
    [&cp1, &w1]
        .iter()
        .try_for_each(|host| host.sh("rmdir /etc/kubernetes{/manifests,}").map(drop))?;
    let config = KubeadmConfig {
        endpoint: Some("198.18.0.11"),
        extra: CLUSTER_EXTRAS,
        ..KubeadmConfig::default()
    };
    let config = config
        .yaml()
        .replace("  local:\n", ETCD_EXTRAS)
        .replace("kind: InitConfiguration\n", INIT_EXTRAS)
        .replace("kind: KubeletConfiguration\n", KUBELET_EXTRAS);
    cp1.write(CONFIG, config, 0o600)?;
    cp1.run([tool.program(), "init", "--config", CONFIG, "--upload-certs"])?.ok()?;
    let mut portrait = portrait::of_objects(&cp1)?;
    cluster::join(tool, &cp1, &w1)?;
    // kubeadm's join may return before the Node exists.
    wait_for("w1's Node", TIMEOUT, || cp1.kubectl(["get", "node/w1"]).map(Some))?;
    portrait.extend(portrait::of_nodes(&cp1)?);
    for host in [w1, cp1] {
        portrait.extend(portrait::of_files(&host)?);
        host.remove()?;
    }
    Ok(portrait)
}
