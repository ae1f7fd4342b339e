//! The hosts of a soak, and the things on them that are not the cluster's.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::story::{Role, Roles, SLOTS, Slot, with_role};
use crate::cluster::{self, Tool};
use crate::fixtures::{self, KubeadmConfig, PodNetwork};
use crate::floating::ADDRESS;
use crate::local_endpoint;
use crate::{Host, Lab, wait_for, witness};

/// Each lies beside something that a reset deletes.
const FOREIGN_FILES: [&str; 6] = [
    "/etc/kubernetes/audit-policy.yaml",
    "/etc/kubernetes/pki/oidc-ca.crt",
    "/etc/cni/net.d/shop.conf.disabled",
    "/var/lib/cni/networks/shop/10.88.0.2",
    "/var/lib/kubelet/seccomp/shop.json",
    "/srv/volume/data",
];
/// A reset may delete it, but never what it leads to.
const LINK_TO_VOLUME: &str = "/var/lib/kubelet/plugins/volume";

pub struct Site<'a> {
    lab: &'a Lab,
    hosts: Vec<Host>,
    made: usize,
}

impl<'a> Site<'a> {
    /// The cluster that a story starts from. Each node has a pod on the pod network.
    pub fn found(lab: &'a Lab, roles: &Roles) -> Result<Self> {
        let mut site = Self { lab, hosts: Vec::new(), made: 0 };
        for slot in 0..SLOTS {
            let host = site.new_host(slot)?;
            site.hosts.push(host);
        }
        let initial_member = with_role(roles, Role::ControlPlane)[0];
        let first = site.host(initial_member);
        let settings =
            KubeadmConfig::floating(ADDRESS) + local_endpoint::SETTING + "encryptSecrets: true\n";
        let config = KubeadmConfig { extra: &settings, ..Default::default() };
        cluster::init(Tool::Kubetide, first, &config)?;
        cluster::add_pod_network(first, &PodNetwork::default())?;
        first.apply(&fixtures::busybox_daemon_set("everywhere"))?;
        first.kubectl(["create", "secret", "generic", "till", "--from-literal=pin=1234"])?;
        for slot in (0..SLOTS).filter(|&slot| slot != initial_member && roles[slot] != Role::Blank)
        {
            site.host(slot).sh(&join_command(first, roles[slot])?)?;
        }
        Ok(site)
    }

    pub fn host(&self, slot: Slot) -> &Host {
        &self.hosts[slot]
    }

    pub fn with_role(&self, roles: &Roles, role: Role) -> Vec<&Host> {
        with_role(roles, role).into_iter().map(|slot| self.host(slot)).collect()
    }

    /// Destroys a host. A blank one with a new name takes its address.
    pub fn rebuild(&mut self, slot: Slot) -> Result<()> {
        self.hosts[slot].remove()?;
        self.hosts[slot] = self.new_host(slot)?;
        Ok(())
    }

    fn new_host(&mut self, slot: Slot) -> Result<Host> {
        let name = format!("slot{slot}-host{}", self.made);
        self.made += 1;
        let host = self.lab.host_with_small_disk(&name, 11 + u8::try_from(slot)?)?;
        FOREIGN_FILES.iter().try_for_each(|path| host.write(path, path, 0o644))?;
        host.sh(&format!("mkdir /var/lib/kubelet/plugins; ln -s /srv/volume {LINK_TO_VOLUME}"))?;
        Ok(host)
    }

    pub fn assert_foreign_files_intact(&self) -> Result<()> {
        self.hosts.iter().try_for_each(|host| {
            let found = host.run([&["cat"], &FOREIGN_FILES[..]].concat())?;
            ensure!(found.stdout == FOREIGN_FILES.concat(), "on {}: {found}", host.name());
            Ok(())
        })
    }
}

/// Every API server still has the key of a Secret from the first day.
pub fn assert_secret_is_readable(control_plane: &Host) -> Result<()> {
    let server = format!("--server=https://{}:6443", control_plane.address());
    let read = || control_plane.kubectl([&server, "get", "secret/till", "-ojsonpath={.data.pin}"]);
    let pin = wait_for("the Secret", cluster::TIMEOUT, || read().map(Some))?;
    ensure!(pin == "MTIzNA==", "{} reads the Secret as {pin}", control_plane.name());
    Ok(())
}

/// The node's balancer answers, and at a boot would know every control plane and no other.
pub fn assert_balancer_knows(node: &Host, control_planes: &[&Host]) -> Result<()> {
    let planned = BTreeSet::from_iter(control_planes.iter().map(|it| it.address().to_string()));
    let script = "curl -sSfkm 3 https://127.0.0.1:7445/readyz >/dev/null
        grep -oE '198[0-9.]+' /var/lib/kubetide-balancer/api-servers.json";
    wait_for(&format!("the balancer on {}", node.name()), cluster::TIMEOUT, || {
        let saved = BTreeSet::from_iter(node.sh(script)?.lines().map(String::from));
        ensure!(saved == planned, "it has saved {saved:?}");
        Ok(Some(()))
    })
}

pub fn assert_clean(host: &Host) -> Result<()> {
    let foreign = [&FOREIGN_FILES[..], &[LINK_TO_VOLUME]].concat();
    // After a boot systemd keeps starting the kubelet, which ends at once for want of a config.
    let is_clean = || witness::assert_clean_but_for(host, &foreign).map(Some);
    wait_for("a clean host", Duration::from_secs(5), is_clean)
}

pub fn join_command(control_plane: &Host, role: Role) -> Result<String> {
    match role {
        Role::ControlPlane => cluster::control_plane_join_command(control_plane),
        Role::Worker | Role::Blank => {
            Ok(cluster::join_command(Tool::Kubetide, control_plane)?.join(" "))
        }
    }
}
