//! Steps that a workstation runs on other hosts.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ClusterOrder;
use super::{Summary, waits};
use crate::Secret;
use crate::base::words::some_of;
use crate::codec::duration;
use crate::config::FloatingAddress;
use crate::config::hosts::{Role, Target};
use crate::config::{AgentConfig, LiveConfig, ManifestEdits};
use crate::etcd::MemberId;
use crate::fleet::HostFile;
use crate::fleet::HostSettings;
use crate::fleet::rotation::{Rotated, RotationOrder, RotationStage};
use crate::fleet::{Preparation, Script};
use crate::kube::{HostPort, KubernetesVersion, NodeName};

#[derive(Clone, Debug, PartialEq)]
pub enum RemoteStep {
    On(Target, HostOrder),
    /// If this fails, the run goes on without that worker, and names it at the end.
    Try(Target, HostOrder),
    /// Through any control plane that works at the time.
    InCluster(ClusterOrder),
}

#[derive(Clone, Debug, PartialEq)]
pub enum HostOrder {
    CopyProgram,
    Prepare(Box<Preparation>),
    /// Those of this upgrade, ahead of it.
    PullImages(NodeUpgrade),
    Init {
        file: Secret,
    },
    /// The archive that the workstation has, of which these are the members.
    Restore {
        lost: Vec<MemberId>,
        floating: Option<FloatingAddress>,
    },
    /// Unless it `replaces`, only those that it lacks.
    AddFiles {
        files: Vec<HostFile>,
        replaces: bool,
    },
    InstallTimer,
    /// The configuration lacks its discovery, whose secrets are made when they are needed.
    Join {
        role: Role,
        config: Value,
    },
    InstallAgent(AgentConfig),
    AddName(HostPort),
    SetEndpoint(HostPort),
    Reconfigure(Box<Change>),
    /// To this configuration, from a change that was neither finished nor rolled back.
    RollBack(Box<LiveConfig>),
    Upgrade(NodeUpgrade),
    InstallKubelet(KubeletInstall),
    /// One of kubetide's commands, by its words.
    Command {
        kind: &'static str,
        text: String,
        words: Vec<String>,
    },
    Rotate(Role, Box<RotationOrder>),
    RunScript(Script),
    /// Ends when the host answers with another boot ID.
    Reboot {
        if_required: bool,
    },
    /// Until its Node shows the boot ID that the host has now.
    AwaitBoot {
        must_be_ready: bool,
    },
    /// Both halves of `remove`.
    Leave(Overrides),
    Reset,
    Destroy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub stored: LiveConfig,
    pub wanted: LiveConfig,
    /// Unset to leave what this host has of its own.
    pub host: Option<HostSettings>,
}

/// One run of `upgrade apply` or `upgrade node`.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeUpgrade {
    pub to: KubernetesVersion,
    pub reach: UpgradeScope,
    /// An UpgradeConfiguration.
    pub file: Secret,
    pub manifest_edits: Option<ManifestEdits>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpgradeScope {
    /// The first control plane, and the version that the cluster stores.
    Cluster,
    ControlPlane,
    Worker,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KubeletInstall {
    /// Unset where `prepare` has installed it already.
    pub script: Option<Script>,
    pub to: KubernetesVersion,
    /// Not on a host that has yet to join the cluster.
    pub restarts: bool,
}

/// What the operator allows a drain or a removal to do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Overrides {
    /// For the drain.
    pub timeout: Duration,
    pub delete_unmanaged_pods: bool,
    pub ignore_disruption_budgets: bool,
    pub powered_off: bool,
}

impl Overrides {
    /// As `remove` takes them.
    pub fn flags(&self) -> Vec<String> {
        let switches = [
            (self.delete_unmanaged_pods, "--delete-unmanaged-pods"),
            (self.ignore_disruption_budgets, "--ignore-disruption-budgets"),
            (self.powered_off, "--powered-off"),
        ];
        let given = switches.into_iter().filter(|(is_on, _)| *is_on).map(|(_, flag)| flag.into());
        given.chain([format!("--timeout={}", duration::format(self.timeout))]).collect()
    }
}

impl RemoteStep {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::On(target, order) | Self::Try(target, order) => order.summary(&target.name),
            Self::InCluster(order) => order.summary(),
        }
    }
}

fn rotation_text(order: &RotationOrder) -> String {
    let what = if order.rotation.rotated() == Rotated::Ca { "CAs" } else { "key" };
    match order.stage {
        _ if order.is_at_once => format!("replace the {what}, and every certificate"),
        RotationStage::Trust => format!("trust the new {what} too"),
        RotationStage::Issue => format!("switch to the new {what}"),
        RotationStage::Serve if order.rotation.rotated() == Rotated::Ca => {
            "serve the API with a new certificate".into()
        }
        RotationStage::Serve => "record that nothing needs the old key".into(),
        RotationStage::Drop => format!("drop the old {what}"),
    }
}

impl HostOrder {
    pub fn command(
        kind: &'static str,
        text: impl Into<String>,
        words: impl IntoIterator<Item: ToString>,
    ) -> Self {
        Self::Command {
            kind,
            text: text.into(),
            words: words.into_iter().map(|it| it.to_string()).collect(),
        }
    }

    fn summary(&self, name: &NodeName) -> Summary {
        let changes = |kind, text: &str| super::changes(kind, format!("{name}: {text}"));
        let destroys = |kind, text| super::destroys(kind, name, format!("{name}: {text}"));
        match self {
            Self::CopyProgram => changes("copy-program", "install this kubetide"),
            Self::Prepare(order) if order.upgrades => {
                changes("prepare", &format!("install the programs for {}", order.version))
            }
            Self::Prepare(_) => changes("prepare", "prepare it to be a node"),
            Self::PullImages(upgrade) => {
                changes("pull-images", &format!("pull the images for {}", upgrade.to))
            }
            Self::Init { .. } => changes("init", "become the first control plane"),
            Self::Restore { .. } => {
                changes("restore", "restore the backup, as the first control plane")
            }
            Self::AddFiles { files, .. } => changes(
                "add-files",
                &format!("add {}", some_of(files.iter().map(|it| it.path.display()))),
            ),
            Self::InstallTimer => changes("install-timer", "install the timer for maintenance"),
            Self::Join { role: Role::Worker, .. } => changes("join", "join as a worker"),
            Self::Join { .. } => changes("join", "join as a control plane"),
            Self::InstallAgent(_) => changes("install-agent", "install the agent"),
            Self::AddName(endpoint) => {
                changes("add-name", &format!("add {} to its certificate", endpoint.host))
            }
            Self::SetEndpoint(endpoint) => {
                changes("set-endpoint", &format!("switch to {endpoint}"))
            }
            Self::Reconfigure(_) => changes("reconfigure", "apply the new configuration"),
            Self::RollBack(_) => changes("roll-back", "roll back an unfinished change"),
            Self::Upgrade(NodeUpgrade { to, reach, .. }) => {
                let text = match reach {
                    UpgradeScope::Cluster => format!(
                        "upgrade its control plane to {to}, and store that as the cluster's version"
                    ),
                    UpgradeScope::ControlPlane => format!("upgrade its control plane to {to}"),
                    UpgradeScope::Worker => format!("write the kubelet's files for {to}"),
                };
                changes("upgrade", &text)
            }
            Self::InstallKubelet(KubeletInstall { to, script: None, .. }) => {
                changes("install-kubelet", &format!("restart the kubelet as {to}"))
            }
            Self::InstallKubelet(KubeletInstall { to, restarts, .. }) => {
                let restart = if *restarts { ", and restart it" } else { "" };
                changes("install-kubelet", &format!("install the kubelet {to}{restart}"))
            }
            Self::Command { kind, text, .. } => changes(kind, text),
            Self::Rotate(_, order) => changes("rotate", &rotation_text(order)),
            Self::RunScript(_) => changes("run-script", "run the script"),
            Self::Reboot { if_required: false } => changes("reboot", "reboot"),
            Self::Reboot { if_required: true } => changes("reboot", "reboot, if that is required"),
            Self::AwaitBoot { .. } => {
                waits("await-boot", format!("{name}: wait until its Node is back"))
            }
            Self::Leave(_) => destroys("leave", "drain, leave the cluster, and reset"),
            Self::Reset => destroys("reset", "reset"),
            Self::Destroy => destroys("destroy", "reset, and delete the cluster's data and keys"),
        }
    }
}
