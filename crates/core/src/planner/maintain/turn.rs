//! A Lease by which one control plane does a duty for all.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::maintenance::{BackupSettings, Duty};
use crate::kube::{Checksum, Kind, NodeName, ObjectRef};

const LAST_SUCCESS: &str = "kubetide.dev/last-success";
/// How long a host that died at its work keeps the others from it.
const LONGEST: SignedDuration = SignedDuration::from_hours(1);
/// Longer than the timer's period, so that the next backup lands on another disk.
const STEP_BACK: Duration = Duration::from_secs(90);

#[derive(Clone, Debug, Default)]
pub struct Turn {
    holder: Option<(NodeName, Timestamp)>,
    pub last: Option<Success>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Success {
    pub at: Timestamp,
    pub node: NodeName,
    /// A digest of where it went, and for whom.
    pub destination: Checksum,
}

impl Success {
    pub fn new(at: Timestamp, node: &NodeName, settings: &BackupSettings) -> Self {
        let destination = json!([
            settings.directory().to_string(),
            settings.server.endpoint,
            settings.recipients
        ]);
        Self { at, node: node.clone(), destination: Checksum::of(destination.to_string()) }
    }
}

impl Turn {
    pub fn reference(duty: Duty) -> ObjectRef {
        ObjectRef::system(Kind::Lease, format!("kubetide-{}", duty.name().to_lowercase()))
    }

    /// `lease` may be null.
    pub fn read(lease: &Value) -> Self {
        let holder = || {
            Some((
                lease["spec"]["holderIdentity"].as_str()?.parse().ok()?,
                lease["spec"]["acquireTime"].as_str()?.parse().ok()?,
            ))
        };
        let last = lease["metadata"]["annotations"][LAST_SUCCESS]
            .as_str()
            .and_then(|it| serde_json::from_str(it).ok());
        Self { holder: holder(), last }
    }

    pub fn other_holder(&self, own: &NodeName, now: Timestamp) -> Option<&NodeName> {
        let (holder, since) = self.holder.as_ref()?;
        (holder != own && since.duration_until(now).abs() < LONGEST).then_some(holder)
    }

    /// A new destination is tried at once, while whoever set it is still watching.
    pub fn is_backup_due(&self, settings: &BackupSettings, own: &NodeName, now: Timestamp) -> bool {
        let destination = Success::new(now, own, settings).destination;
        self.last.as_ref().filter(|last| last.destination == destination).is_none_or(|last| {
            last.at.duration_until(now).unsigned_abs()
                >= settings.every + if last.node == *own { STEP_BACK } else { Duration::ZERO }
        })
    }

    /// A patch that fails if the Lease is no longer as it was read.
    pub fn take(lease: &Value, own: &NodeName, now: Timestamp) -> Value {
        let spec = json!({"holderIdentity": own, "acquireTime": format!("{now:.6}"), "leaseDurationSeconds": LONGEST.as_secs()});
        json!({"metadata": {"resourceVersion": lease["metadata"]["resourceVersion"]}, "spec": spec})
    }

    pub fn give_back(success: Option<&Success>) -> Value {
        let annotations = Value::from_iter(success.map(|it| (LAST_SUCCESS, json!(it).to_string())));
        json!({"metadata": {"annotations": annotations}, "spec": {"holderIdentity": null}})
    }
}
