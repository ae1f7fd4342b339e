//! What a control plane does in the cluster for a workstation.

use super::{Change, Overrides};
use super::{Summary, changes, destroys, waits};
use crate::base::words::{count, list, some_of};
use crate::config::LiveConfig;
use crate::config::Taint;
use crate::config::applied::Applied;
use crate::config::encryption::EncryptionConfig;
use crate::config::hosts::Labels;
use crate::config::maintenance::Maintenance;
use crate::fleet::objects::Manifest;
use crate::fleet::rotation::Rotated;
use crate::kube::Addon;
use crate::kube::{KubernetesVersion, NodeName};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use std::net::IpAddr;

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

impl ClusterOrder {
    pub(super) fn summary(&self) -> Summary {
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
                changes("hand-over", format!("{name}: move API clients to the others"))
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
