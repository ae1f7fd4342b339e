//! What `recover` and `restore` plan and refuse, from each state that a kill can leave.
#![cfg(test)]

mod recover;
mod restore;

use std::net::IpAddr;

use jiff::Timestamp;
use kubetide_core::Refusal;
use kubetide_core::config::{CONTROL_PLANE_ROLE, HostDefaults, InitConfig, InitFlags};
use kubetide_core::etcd::{ClusterId, EtcdUrl, Identity, Member, MemberId};
use kubetide_core::facts::Node;
use kubetide_core::kube::Component;
use kubetide_core::plan::Plan;
use kubetide_core::planner::recovery::{Other, Reachability};
use kubetide_core::render::{ControlPlaneNode, HostProfile, manifests};
use kubetide_core::state::layout::EtcdOnDisk;
use kubetide_core::state::recovery::Recovery;
use kubetide_core::step::{RecoveryStep, RolloutStep, Step};
use serde_json::json;

const OLD: Identity = Identity { member: MemberId(0xe1), cluster: ClusterId(7) };
const NEW: Identity = Identity { member: MemberId(0xf1), cluster: ClusterId(8) };

fn now() -> Timestamp {
    Timestamp::from_second(1_800_000_000).unwrap()
}

/// A machine is known by the last byte of its address.
fn address(machine: u8) -> IpAddr {
    IpAddr::from([198, 18, 0, machine])
}

fn member(machine: u8) -> Member {
    Member {
        id: MemberId(0xe0 + u64::from(machine)),
        name: format!("cp{machine}"),
        peer_urls: vec![EtcdUrl::peer(address(machine))],
        client_urls: vec![EtcdUrl::client(address(machine))],
        learner: false,
    }
}

fn other(machine: u8, seen: Reachability) -> Other {
    Other { member: member(machine), seen }
}

fn silent(machine: u8) -> Other {
    other(machine, Reachability::Unreachable("no answer".into()))
}

fn data(identity: Identity) -> Option<EtcdOnDisk> {
    Some(EtcdOnDisk { identity: Some(identity), members: None })
}

fn node(machine: u8) -> Node {
    let object = json!({
        "metadata": {"name": format!("cp{machine}"), "labels": {CONTROL_PLANE_ROLE: ""}},
        "status": {"addresses": [{"address": address(machine)}]},
    });
    Node::from_object(&object).unwrap()
}

/// With which cp1 was made.
fn config() -> InitConfig {
    let host = HostDefaults {
        hostname: "cp1".into(),
        default_address: Some(address(1)),
        kubelet_version: "v1.34.3".parse().ok(),
        ..HostDefaults::default()
    };
    InitConfig::resolve(None, &InitFlags::default(), &host).unwrap().0
}

fn manifest(component: Component) -> String {
    let (InitConfig { cluster, node, api, timeouts, .. }, host) =
        (&config(), &HostProfile::default());
    let plane = ControlPlaneNode { cluster, node, api: *api, timeouts, host };
    manifests::control_plane(&plane, component, false).contents
}

fn words(text: &str) -> Vec<String> {
    text.split_terminator(',').map(String::from).collect()
}

/// What the plan saves once it has made the new data.
fn rebuilt(plan: &Plan) -> Option<Recovery> {
    plan.tasks().iter().find_map(|task| match &task.step {
        Step::Recovery(RecoveryStep::Rebuild { progress, .. }) => {
            Some(Recovery { rebuilt: Some(NEW), ..*progress.clone() })
        }
        _ => None,
    })
}

fn written(plan: &Plan, component: Component) -> &str {
    let found = plan.tasks().iter().find_map(|task| match &task.step {
        Step::Rollout(RolloutStep::WriteManifest { component: of, manifest }) => {
            (*of == component).then(|| manifest.contents.expose())
        }
        _ => None,
    });
    found.unwrap()
}

/// Only the round that runs next, unless the forecast is wanted too.
fn show(plan: Result<Plan, Refusal>, with_forecast: bool) -> String {
    let plan = match plan {
        Ok(plan) => plan,
        Err(Refusal(problems)) => {
            return problems.iter().map(|problem| format!("refused: {problem}\n")).collect();
        }
    };
    let mut lines = Vec::new();
    for (id, task) in if with_forecast { plan.tasks() } else { plan.round() }.iter().enumerate() {
        if id == plan.round().len() {
            lines.push("-- look again; the rest is a forecast".into());
        }
        lines.push(task.step.summary().text);
    }
    let kept = plan.kept.iter().filter(|it| with_forecast || it.what.starts_with("the Node"));
    lines.extend(kept.map(|it| format!("stays: {}: {}", it.what, it.why)));
    let warnings = plan.warnings.iter().filter(|_| with_forecast);
    lines.extend(warnings.map(|warning| format!("warning: {warning}")));
    lines.iter().map(|line| format!("{line}\n")).collect()
}

fn cases<const N: usize>(cases: [(&str, String); N]) -> String {
    cases.map(|(title, shown)| format!("# {title}\n{shown}")).join("\n")
}
