//! A lab host as the machine from which an operator runs `apply`.

use anyhow::Result;

use crate::fixtures::{self, KubeadmConfig, PodNetwork};
use crate::{Host, Lab, wait_for};

pub const APPLY: &str = "kubetide apply -f /root/cluster.yaml";
pub const FILE: &str = "/root/cluster.yaml";
/// For [`Workstation::describe`].
pub const ANNOUNCED: &str = "floatingAddress: {address: 198.18.0.100}\n";

pub struct Workstation(pub Host);

impl Workstation {
    /// It has the lab's SSH key and the pod network's manifests, and knows no host yet.
    pub fn new(lab: &Lab) -> Result<Self> {
        let host = lab.host("ws", 2)?;
        host.write("/root/key", std::fs::read(host.ssh_identity())?, 0o600)?;
        host.write("/root/dns.yaml", fixtures::coredns_fix(), 0o644)?;
        host.write("/root/network.yaml", PodNetwork::default().yaml(), 0o644)?;
        host.sh("systemctl disable --now kubelet containerd 2>&1")?;
        Ok(Self(host))
    }

    /// A cluster of these hosts, by one `apply`.
    pub fn create(&self, hosts: &[&Host], own: &str) -> Result<()> {
        self.trust(hosts)?;
        self.describe(hosts, own, "")?;
        self.0.sh(&format!("{APPLY} --yes")).map(drop)
    }

    pub fn trust(&self, hosts: &[&Host]) -> Result<()> {
        hosts.iter().try_for_each(|host| {
            let scan =
                format!("ssh-keyscan -t ed25519 {} | grep ssh-ed >>/root/known", host.address());
            wait_for("sshd", crate::cluster::TIMEOUT, || self.0.sh(&scan).map(Some)).map(drop)
        })
    }

    /// Writes the cluster's file. A host whose name starts with `cp` is a control plane. `own` is
    /// more of the `Cluster` document, and `extra` more of the ClusterConfiguration.
    pub fn describe(&self, hosts: &[&Host], own: &str, extra: &str) -> Result<()> {
        self.0.write(FILE, Self::file(hosts, own, extra), 0o600)
    }

    /// The file of a cluster with a floating address, whose etcd has this argument.
    pub fn describe_with_etcd_argument(
        &self,
        hosts: &[&Host],
        name: &str,
        value: &str,
    ) -> Result<()> {
        let argument = format!("  local:\n    extraArgs: [{{name: {name}, value: '{value}'}}]\n");
        self.0.write(FILE, Self::file(hosts, ANNOUNCED, "").replace("  local:\n", &argument), 0o600)
    }

    pub fn file(hosts: &[&Host], own: &str, extra: &str) -> String {
        let line = |host: &&Host| {
            let role = if host.name().starts_with("cp") { "control-plane" } else { "worker" };
            format!("- {{name: {}, address: {}, role: {role}}}\n", host.name(), host.address())
        };
        format!(
            "apiVersion: kubetide.dev/v1alpha1\nkind: Cluster\n{own}\
             ssh: {{identityFile: key, knownHostsFile: known}}\n\
             manifests: [dns.yaml, network.yaml]\nhosts:\n{}---\n{}",
            hosts.iter().map(line).collect::<String>(),
            KubeadmConfig { extra, ..Default::default() }.yaml(),
        )
    }
}
