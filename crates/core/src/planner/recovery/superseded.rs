//! A control plane whose cluster a recovery has replaced stops serving, and keeps its data.

use std::collections::BTreeSet;

use crate::kube::{Component, CriSocket};
use crate::plan::{After, Plan};
use crate::step::{KubeletStep, RecoveryStep, Step};

pub fn plan(socket: &CriSocket, is_kubelet_active: bool, running: &BTreeSet<Component>) -> Plan {
    let serves = running.iter().any(|component| *component != Component::Etcd);
    let steps = [
        is_kubelet_active.then(|| Step::from(KubeletStep::Stop)),
        serves.then(|| RecoveryStep::StopServing(socket.clone()).into()),
    ];
    let mut plan = Plan::default();
    plan.in_sequence(&After::START, "superseded", steps.into_iter().flatten());
    plan
}
