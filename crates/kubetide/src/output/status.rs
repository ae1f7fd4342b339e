//! `status` as text, for 80 columns and without colour.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kubetide_core::Problem;
use kubetide_core::base::words::{bytes, count, list};
use kubetide_core::etcd::quorum;
use kubetide_core::facts::Runs;
use kubetide_core::health::duties::FailedDuty;
use kubetide_core::health::status::{MemberRow, Part, PartState, Row, Status};

use super::report::{table, wrap};

/// With more workers than this, those that are fine are counted instead of listed.
const MOST_WORKERS: usize = 20;

pub fn text(status: &Status, now: Timestamp, shows_all: bool) -> String {
    let (planes, mut workers): (Vec<_>, Vec<_>) =
        status.nodes.iter().partition(|row| row.control_plane);
    let mut counted = BTreeMap::<_, usize>::new();
    if !shows_all && workers.len() > MOST_WORKERS {
        workers.sort_by_key(|row| row.pods);
        let shown =
            workers.iter().take(MOST_WORKERS).filter(|row| row.pods != Some(Runs::All)).count();
        workers
            .drain(shown..)
            .for_each(|row| *counted.entry((row.pods, row.version.as_ref())).or_default() += 1);
    }
    let mut rows =
        vec![["NAME", "ROLE", "VERSION", "API", "ETCD", "VIP", "CERT", "PODS"].map(String::from)];
    rows.extend(planes.into_iter().chain(workers).map(|row| cells(row, now)));
    for ((pods, version), number) in &counted {
        let (name, version) = (format!("({number} more)"), or_dash(*version));
        let dash = || "-".to_owned();
        rows.push([name, "worker".into(), version, dash(), dash(), dash(), dash(), grade(*pods)]);
    }
    let mut text = if status.nodes.is_empty() { String::new() } else { table(&rows, "  ") + "\n" };
    if !counted.is_empty() {
        text += "To list every node, add --all.\n";
    }
    text += &(wrap("", &api(status)) + &wrap("", &etcd(&status.etcd)));
    if !status.alarms.is_empty() {
        let alarms = list(status.alarms.iter().map(|alarm| alarm.trim()));
        text += &wrap("", &format!("etcd has an alarm, and rejects writes: {alarms}."));
    }
    for FailedDuty { node, duty, cause } in status.failed_duties.iter().take(MOST_WORKERS) {
        text += &wrap("", &format!("The duty {duty} has failed on {node}: {cause}."));
    }
    text + &wrap("", &survival(status))
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

fn grade(pods: Option<Runs>) -> String {
    or_dash(pods.map(|runs| match runs {
        Runs::None => "none",
        Runs::HostNetwork => "host-network",
        Runs::All => "all",
    }))
}

fn cells(row: &Row, now: Timestamp) -> [String; 8] {
    let left = |expiry: Timestamp| match now.duration_until(expiry) {
        left if left.is_negative() => "expired".into(),
        left => format!("{}d", left.as_hours() / 24),
    };
    [
        row.name.clone(),
        if row.control_plane { "control" } else { "worker" }.into(),
        or_dash(row.version.as_ref()),
        or_dash(row.api_ready.map(|is_ready| if is_ready { "ready" } else { "down" })),
        or_dash(row.etcd.as_ref().map(member)),
        or_dash(row.holds_address.then_some("yes")),
        or_dash(row.certificate_expires.map(left)),
        grade(row.pods),
    ]
}

fn member(member: &MemberRow) -> String {
    let role = match member {
        MemberRow { learner: true, .. } => "learner",
        MemberRow { leader: true, .. } => "leader",
        _ => "voter",
    };
    let state = match member {
        MemberRow { reachable: false, .. } => "down".into(),
        MemberRow { healthy: false, .. } => "stalled".into(),
        _ => or_dash(member.database_bytes.map(bytes)),
    };
    format!("{role} {state}")
}

fn api(Status { api, endpoint, .. }: &Status) -> String {
    match (&api.reason, endpoint) {
        (Some(reason), _) if api.state == PartState::Unknown => {
            format!("The API rejects this kubeconfig: {reason}.")
        }
        (Some(reason), _) => format!("The API is down: {reason}."),
        (None, endpoint) => format!(
            "API servers: {} of {} ready. Endpoint: {}.",
            api.healthy,
            api.total,
            or_dash(endpoint.as_ref())
        ),
    }
}

fn etcd(Part { state, healthy, total, reason }: &Part) -> String {
    let (voters, needed) = (count(*total, "voter"), quorum::majority(*total));
    match state {
        PartState::Up => {
            format!("etcd has its quorum: {healthy} of {voters} healthy, {needed} needed.")
        }
        PartState::NoQuorum => {
            format!("etcd has lost its quorum: {healthy} of {voters} running, {needed} needed.")
        }
        PartState::External => "etcd is external, and was not checked.".into(),
        PartState::Down | PartState::Unknown => {
            format!("etcd cannot be seen: {}.", reason.as_deref().unwrap_or_default())
        }
    }
}

fn survival(status: &Status) -> String {
    let why = status.weak_spot.as_ref().map(|text| format!(": {text}")).unwrap_or_default();
    if let Some(Problem { summary, next, .. }) = &status.split_brain {
        return format!("There is a {summary}. To end it, {}", next.as_deref().unwrap_or_default());
    }
    match status.survives {
        _ if status.etcd.state == PartState::NoQuorum => {
            "Bring the voters back. If they are lost, run on a survivor: kubetide recover".into()
        }
        _ if status.api.state == PartState::Down || !status.alarms.is_empty() => {
            "For the cause, run: kubetide doctor".into()
        }
        Some(0) => format!("The cluster survives no further control-plane failure{why}."),
        Some(spare) => {
            format!("The cluster survives {}{why}.", count(spare, "more control-plane failure"))
        }
        None => "How many failures the cluster survives cannot be determined from here.".into(),
    }
}
