//! Steps that a workstation runs on other hosts.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Summary, changes, destroys, waits};
use crate::Secret;
use crate::base::words::{count, list, some_of};
use crate::codec::duration;
use crate::config::FloatingAddress;
use crate::config::Taint;
use crate::config::applied::Applied;
use crate::config::encryption::EncryptionConfig;
use crate::config::hosts::{Labels, Role, Target};
use crate::config::maintenance::Maintenance;
use crate::config::{AgentConfig, LiveConfig, ManifestEdits};
use crate::etcd::MemberId;
use crate::fleet::HostFile;
use crate::fleet::HostSettings;
use crate::fleet::objects::Manifest;
use crate::fleet::rotation::{Rotated, RotationOrder, RotationStage};
use crate::fleet::{Preparation, Script};
use crate::kube::Addon;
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
pub enum ClusterOrder {
    /// While hosts have yet to join, an object may be waiting for one of them, such as for a
    /// webhook to run on. Then it only warns, and is planned again in the next round.
    ApplyObjects {
        objects: Vec<Manifest>,
        may_fail: bool,
    },
    StoreConfig(Box<Change>),
    StoreMaintenance(Box<Maintenance>),
    /// Tells a restored Node where its host is now.
    Readdress {
        name: NodeName,
        address: IpAddr,
    },
    Label {
        name: NodeName,
        labels: Labels,
    },
    Taint {
        name: NodeName,
        added: Vec<Taint>,
        removed: Vec<Taint>,
    },
    /// `what` is the whole of the step's text.
    Annotate {
        what: String,
        key: String,
        values: BTreeMap<NodeName, Option<String>>,
    },
    NoteApplied(Applied),
    /// `proxy` is the KubeProxyConfiguration.
    CreateAddon {
        addon: Addon,
        config: LiveConfig,
        proxy: Value,
    },
    DeleteAddon(Addon),
    /// Without a tag, it keeps the one that it has.
    SetImage {
        addon: Addon,
        repository: String,
        tag: Option<String>,
    },
    /// Tries it on one node first, and stores the old one again if that fails.
    ConfigureProxy {
        old: Value,
        new: Value,
    },
    RestartProxy {
        name: NodeName,
    },
    /// What the cluster says of its keys comes to match this control plane's files.
    PublishKeys {
        rotated: Rotated,
        is_final: bool,
    },
    /// Writes every object of these kinds again, under the key that is in use.
    Rewrite(EncryptionConfig),
    /// Checks once.
    CheckBoot {
        name: NodeName,
        boot_id: Option<String>,
        must_be_ready: bool,
    },
    /// Without an address, it removes the note.
    NoteDeparture {
        name: NodeName,
        address: Option<IpAddr>,
    },
    /// Until every control plane but this one has a healthy member, API server and kubelet.
    AwaitOthers {
        except: NodeName,
    },
    AwaitReady {
        name: NodeName,
    },
    /// Cordons and drains them, with a mark if it is for an upgrade. If one fails, all that it marked are restored.
    Drain {
        names: Vec<NodeName>,
        to: Option<KubernetesVersion>,
        overrides: Overrides,
    },
    /// Keeps the floating address away from it, if another agent can hold that.
    HandOver {
        name: NodeName,
    },
    AwaitKubelet {
        name: NodeName,
        to: KubernetesVersion,
        must_be_ready: bool,
    },
    /// Until all of them are healthy, now that this one has a new kubelet.
    AwaitControlPlanes {
        after: NodeName,
    },
    /// Undoes `Drain` and `HandOver`. A cordon that is someone else's stays.
    PutBack {
        name: NodeName,
    },
    /// `word` is a name, or a member's ID.
    Remove {
        name: NodeName,
        word: String,
        keep_node: bool,
        overrides: Overrides,
    },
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

impl ClusterOrder {
    fn summary(&self) -> Summary {
        match self {
            Self::ApplyObjects { objects, .. } => changes(
                "apply-objects",
                format!("apply {} of the manifests", count(objects.len(), "object")),
            ),
            Self::StoreConfig(_) => changes("store-config", "store the new configuration"),
            Self::StoreMaintenance(_) => {
                changes("store-maintenance", "store the settings for maintenance and backups")
            }
            Self::Readdress { name, address } => {
                changes("readdress", format!("{name}: give its Node the address {address}"))
            }
            Self::Label { name, labels } => {
                let show = |(key, value): (&String, &Option<String>)| {
                    value.as_ref().map_or(format!("{key}-"), |value| format!("{key}={value}"))
                };
                changes("label", format!("{name}: label {}", list(labels.iter().map(show))))
            }
            Self::Taint { name, added, removed } => {
                let shown = added
                    .iter()
                    .map(Taint::to_string)
                    .chain(removed.iter().map(|it| format!("{it}-")));
                changes("taint", format!("{name}: taint {}", list(shown)))
            }
            Self::Annotate { what, .. } => changes("annotate", what),
            Self::NoteApplied(_) => changes("note-applied", "record what the file sets"),
            Self::CreateAddon { addon, .. } => changes("create-addon", format!("create {addon}")),
            Self::DeleteAddon(addon) => destroys("delete-addon", addon, format!("delete {addon}")),
            Self::SetImage { addon, repository, .. } => {
                changes("set-image", format!("move {addon} to {repository}"))
            }
            Self::ConfigureProxy { .. } => {
                changes("configure-proxy", "restart kube-proxy with its new configuration")
            }
            Self::RestartProxy { name } => {
                changes("restart-proxy", format!("{name}: end the pod of kube-proxy"))
            }
            Self::PublishKeys { rotated: Rotated::Ca, .. } => changes(
                "publish-keys",
                "publish the CAs in the cluster, and delete any uploaded keys",
            ),
            Self::PublishKeys { .. } => changes("publish-keys", "delete any uploaded keys"),
            Self::Rewrite(config) => {
                changes("rewrite", format!("write every {} again", list(config.kinds())))
            }
            Self::CheckBoot { name, .. } => waits("await-boot", format!("{name}: check its Node")),
            Self::NoteDeparture { name, address } => {
                let state = if address.is_some() { "is leaving" } else { "has left" };
                changes("note-departure", format!("{name}: note that it {state}"))
            }
            Self::AwaitOthers { except } => waits(
                "await-others",
                format!("{except}: check that the other control planes are healthy"),
            ),
            Self::AwaitReady { name } => {
                waits("await-ready", format!("{name}: wait until it can run all pods"))
            }
            Self::Drain { names, .. } => destroys(
                "drain",
                "the pods of the nodes that are drained",
                format!("{}: cordon and drain", some_of(names)),
            ),
            Self::HandOver { name } => {
                changes("hand-over", format!("{name}: hand the floating address over"))
            }
            Self::AwaitKubelet { name, to, must_be_ready } => {
                let ready = if *must_be_ready { " and is Ready" } else { "" };
                let text = format!("{name}: wait until its Node reports {to}{ready}");
                waits("await-kubelet", text)
            }
            Self::AwaitControlPlanes { after } => waits(
                "await-control-planes",
                format!("{after}: wait until every control plane is healthy"),
            ),
            Self::PutBack { name } => {
                changes("put-back", format!("{name}: uncordon, unless it was cordoned before"))
            }
            Self::Remove { name, keep_node: true, .. } => {
                destroys("remove", name, format!("{name}: remove its old etcd member"))
            }
            Self::Remove { name, .. } => {
                destroys("remove", name, format!("{name}: take it out of the cluster"))
            }
        }
    }
}
