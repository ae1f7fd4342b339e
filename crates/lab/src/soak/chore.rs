//! The operations that leave the cluster's members as they are.

use anyhow::Result;
use fastrand::Rng;

use super::site::Site;
use super::story::{Role, Roles, Slot, with_role};
use crate::floating::ADDRESS;
use crate::{DEFAULT_RELEASE, Host};

const FILE: &str = "/root/cluster.yaml";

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
    RotateKey,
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
            RotateKey,
        ])?;
        let is_possible = match chore {
            RestartEtcd => roles.iter().all(|it| with_role(it, Role::ControlPlane).len() != 2),
            // It takes as long as five other rounds.
            RotateKey => dice.u8(..3) == 0,
            _ => true,
        };
        is_possible.then_some(chore)
    }

    /// It needs a file that lists the hosts, and so cannot run beside a join or a removal.
    pub(super) fn has_file(self) -> bool {
        matches!(self, Self::Apply | Self::RotateKey)
    }

    /// About as many as the command has.
    pub(super) fn steps(self) -> usize {
        match self {
            Self::RenewCertificates | Self::RotateKey => 24,
            Self::RestartEtcd | Self::RestartApiServer | Self::Apply => 8,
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
        if self.has_file() {
            write_file(site, site.host(slot), roles, round)?;
        }
        site.host(slot).sh("rm -f /root/soak.tar.zst")?;
        let words = match self {
            Self::RenewCertificates => "certs renew all --restart".into(),
            Self::RestartEtcd => "restart etcd".into(),
            Self::RestartApiServer => "restart kube-apiserver".into(),
            Self::RestartKubelet => "restart kubelet".into(),
            Self::Backup => "backup /root/soak.tar.zst".into(),
            Self::Defragment => "etcd defrag".into(),
            Self::Maintain => "maintain".into(),
            Self::InstallAgent => format!("agent install --vip-lease-duration {}ms", 3400 + round),
            Self::SetEndpoint => format!("endpoint set {ADDRESS}"),
            Self::Upgrade => format!("upgrade apply v{DEFAULT_RELEASE} --yes"),
            Self::Apply => format!("apply -f {FILE} --yes"),
            Self::RotateKey => {
                format!("rotate service-account-key -f {FILE} --yes --ignore-old-pods")
            }
        };
        Ok(format!("kubetide {words}"))
    }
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
