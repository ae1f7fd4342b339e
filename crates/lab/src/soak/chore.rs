//! The operations that leave the cluster's members as they are.

use std::net::Ipv4Addr;

use anyhow::Result;
use fastrand::Rng;

use super::site::Site;
use super::story::{Role, Roles, SLOTS, Slot, with_role};
use crate::floating::ADDRESS;
use crate::{DEFAULT_RELEASE, Host};

const FILE: &str = "/root/cluster.yaml";
pub(super) const ARCHIVE: &str = "/root/soak.tar.zst";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chore {
    RenewCertificates,
    RestartEtcd,
    RestartApiServer,
    RestartKubelet,
    Backup,
    Defragment,
    Maintain,
    InstallAgent,
    SetEndpoint,
    Upgrade,
    Apply,
    RotateServiceAccountKey,
    RotateEncryptionKey,
    RotateCa,
    /// Of the next node, since the command cannot reboot the host that runs it.
    Reboot,
    SetAddress,
}

impl Chore {
    /// `None` if the one drawn is not possible with these roles, which are those before and after.
    pub(super) fn draw(dice: &mut Rng, roles: [&Roles; 2]) -> Option<Self> {
        use Chore::*;
        let chore = dice.choice([
            RenewCertificates,
            RestartEtcd,
            RestartApiServer,
            RestartKubelet,
            Backup,
            Defragment,
            Maintain,
            InstallAgent,
            SetEndpoint,
            Upgrade,
            Apply,
            RotateServiceAccountKey,
            RotateEncryptionKey,
            RotateCa,
            Reboot,
            SetAddress,
        ])?;
        let has_two_voters = roles.iter().any(|it| with_role(it, Role::ControlPlane).len() == 2);
        let is_alone = with_role(roles[0], Role::Blank).len() == SLOTS - 1;
        // A rotation takes as long as five other rounds.
        let is_too_often = chore.is_rotation() && dice.u8(..3) > 0;
        let is_impossible = chore.stops_etcd() && has_two_voters || chore == Reboot && is_alone;
        (!is_too_often && !is_impossible).then_some(chore)
    }

    fn is_rotation(self) -> bool {
        matches!(self, Self::RotateServiceAccountKey | Self::RotateEncryptionKey | Self::RotateCa)
    }

    /// One member at a time, which two voters cannot spare.
    pub(super) fn stops_etcd(self) -> bool {
        matches!(self, Self::RestartEtcd | Self::RotateCa | Self::Reboot | Self::SetAddress)
    }

    /// It needs a file that lists the hosts, and so cannot run beside a join or a removal.
    pub(super) fn has_file(self) -> bool {
        matches!(self, Self::Apply | Self::Reboot) || self.is_rotation()
    }

    /// About as many as the command has.
    pub(super) fn steps(self) -> usize {
        match self {
            _ if self.is_rotation() => 24,
            Self::RenewCertificates | Self::SetAddress => 24,
            Self::RestartEtcd | Self::RestartApiServer | Self::Apply | Self::Reboot => 8,
            _ => 3,
        }
    }

    /// Also puts the files that it needs on the host. `round` makes each change a new one.
    pub(super) fn command(
        self,
        site: &Site,
        slot: Slot,
        roles: &Roles,
        round: usize,
    ) -> Result<String> {
        let host = site.host(slot);
        if self.has_file() {
            write_file(site, host, roles, round)?;
        }
        let rotate = |what| format!("rotate {what} -f {FILE} --yes");
        let words = match self {
            Self::RenewCertificates => "certs renew all --restart".into(),
            Self::RestartEtcd => "restart etcd".into(),
            Self::RestartApiServer => "restart kube-apiserver".into(),
            Self::RestartKubelet => "restart kubelet".into(),
            Self::Backup => return backup_command(host),
            Self::Defragment => "etcd defrag".into(),
            Self::Maintain => "maintain".into(),
            Self::InstallAgent => format!("agent install --vip-lease-duration {}ms", 3400 + round),
            Self::SetEndpoint => format!("endpoint set {ADDRESS}"),
            Self::Upgrade => format!("upgrade apply v{DEFAULT_RELEASE} --yes"),
            Self::Apply => format!("apply -f {FILE} --yes"),
            Self::RotateServiceAccountKey => rotate("service-account-key --ignore-old-pods"),
            Self::RotateEncryptionKey => rotate("encryption-key"),
            Self::RotateCa => rotate("ca --ignore-old-pods"),
            Self::Reboot => {
                format!(
                    "reboot -f {FILE} --yes --limit {}",
                    site.host(next_node(roles, slot)).name()
                )
            }
            Self::SetAddress => {
                move_away_and_back(host)?;
                format!("address set {}", host.address())
            }
        };
        Ok(format!("kubetide {words}"))
    }

    /// What the manual asks of the operator once the command has succeeded.
    pub(super) fn follow_up(self, host: &Host) -> Result<()> {
        if matches!(self, Self::RotateServiceAccountKey | Self::RotateCa) {
            // So many pods start at once that the lab's two cores may let the VIP lapse.
            let server = format!("--server=https://{}:6443", host.address());
            host.kubectl([&server, "delete", "pods", "-A", "-l", "!tier", "--wait=false"])?;
        }
        Ok(())
    }
}

pub(super) fn backup_command(host: &Host) -> Result<String> {
    host.sh(&format!("rm -f {ARCHIVE}"))?;
    Ok(format!("kubetide backup {ARCHIVE}"))
}

pub(super) fn next_node(roles: &Roles, slot: Slot) -> Slot {
    let mut later = (1..SLOTS).map(|distance| (slot + distance) % SLOTS);
    later.find(|&it| roles[it] != Role::Blank).unwrap_or(slot)
}

/// Leaves the node set up for an address that it no longer has. It ends on the slot's own, which
/// is the one that a host boots with.
fn move_away_and_back(host: &Host) -> Result<()> {
    let own = host.address();
    let other = Ipv4Addr::from_bits(own.to_bits() + 20);
    host.renumber(own, other)?;
    super::succeed(host, &format!("kubetide address set {other}"))?;
    host.renumber(other, own)
}

/// The host is the workstation, and the file gives the schedulers a new argument.
fn write_file(site: &Site, host: &Host, roles: &Roles, round: usize) -> Result<()> {
    let mut file = "apiVersion: kubetide.dev/v1alpha1\nkind: Cluster\nssh: {identityFile: key, knownHostsFile: known}\nhosts:\n".to_owned();
    let mut addresses = String::new();
    for (role, word) in [(Role::ControlPlane, "control-plane"), (Role::Worker, "worker")] {
        for listed in site.with_role(roles, role) {
            file += &format!(
                "- {{name: {}, address: {}, role: {word}}}\n",
                listed.name(),
                listed.address()
            );
            addresses += &format!(" {}", listed.address());
        }
    }
    file += &format!(
        "---\napiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nscheduler: {{extraArgs: [{{name: kube-api-burst, value: '{}'}}]}}\n",
        100 + round
    );
    host.write("/root/key", std::fs::read(host.ssh_identity())?, 0o600)?;
    host.sh(&format!("ssh-keyscan -t ed25519{addresses} >/root/known"))?;
    host.write(FILE, file, 0o600)
}
