//! How the timer's work shows: as findings, and as metrics.

use std::collections::BTreeMap;
use std::fmt::Write;

use jiff::Timestamp;
use serde::Serialize;

use super::view::MemberStats;
use crate::config::maintenance::Duty;
use crate::facts::Node;
use crate::kube::FAILURES_ANNOTATION;
use crate::kube::NodeName;
use crate::state::maintenance::MaintenanceRecord;
use crate::{Problem, problem};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FailedDuty {
    pub node: NodeName,
    pub duty: Duty,
    pub cause: String,
}

impl FailedDuty {
    pub fn of_node(node: &Node) -> impl Iterator<Item = Self> {
        let causes =
            node.annotations.get(FAILURES_ANNOTATION).and_then(|it| serde_json::from_str(it).ok());
        let causes: BTreeMap<Duty, String> = causes.unwrap_or_default();
        causes.into_iter().map(|(duty, cause)| Self {
            node: node.name.clone(),
            duty,
            cause: cause.replace(char::is_control, " "),
        })
    }

    pub fn problem(&self) -> Problem {
        let Self { node, duty, cause } = self;
        problem!(MaintenanceFailed, "the duty {duty} has failed on {node}")
            .detail(cause)
            .next(format!("fix that, then run on {node}: kubetide maintain"))
    }
}

/// The value of [`FAILURES_ANNOTATION`].
pub fn annotation(record: &MaintenanceRecord) -> Option<String> {
    let causes = BTreeMap::from_iter(
        record.failures.iter().map(|(duty, it)| (duty, format!("{:.600}", it.problem.summary))),
    );
    (!causes.is_empty()).then(|| serde_json::json!(causes).to_string())
}

pub struct Metrics<'a> {
    pub now: Timestamp,
    pub record: &'a MaintenanceRecord,
    /// Those that this host has, and that are on.
    pub duties: &'a [Duty],
    pub expiries: BTreeMap<&'static str, Timestamp>,
    /// This host's member, with its quota.
    pub etcd: Option<(MemberStats, u64)>,
}

impl Metrics<'_> {
    /// In Prometheus's text format. They are served without authentication, so they name nothing.
    pub fn text(&self) -> String {
        let Self { now, record, duties, expiries, etcd } = self;
        let mut text = String::new();
        let mut gauge = |name: &str, help: &str, samples: Vec<(String, i128)>| {
            let _ = writeln!(text, "# HELP kubetide_{name} {help}\n# TYPE kubetide_{name} gauge");
            samples
                .iter()
                .for_each(|(labels, value)| _ = writeln!(text, "kubetide_{name}{labels} {value}"));
        };
        let plain = |value: Option<i128>| Vec::from_iter(value.map(|value| (String::new(), value)));
        let by_duty = |value: &dyn Fn(&Duty) -> i128| {
            Vec::from_iter(duties.iter().map(|it| (format!("{{duty=\"{it}\"}}"), value(it))))
        };
        let seconds = |time: &Timestamp| time.as_second().into();
        let of_etcd = |value: fn(&MemberStats) -> u64| {
            plain(etcd.as_ref().map(|(stats, _)| value(stats).into()))
        };

        gauge(
            "maintenance_last_run_timestamp_seconds",
            "When maintain last ran.",
            plain(Some(seconds(now))),
        );
        let successes = by_duty(&|duty| record.last_success.get(duty).map_or(0, seconds));
        gauge(
            "maintenance_last_success_timestamp_seconds",
            "When the duty was last done, or found not due.",
            successes,
        );
        gauge(
            "maintenance_failed",
            "The duty failed when it was last tried.",
            by_duty(&|it| record.failures.contains_key(it).into()),
        );
        let interval =
            duties.contains(&Duty::Backup).then(|| record.settings.backup.every.as_secs().into());
        gauge(
            "backup_interval_seconds",
            "How often the cluster is to be backed up.",
            plain(interval),
        );
        let expiries = expiries
            .iter()
            .map(|(name, time)| (format!("{{certificate=\"{name}\"}}"), seconds(time)));
        gauge(
            "certificate_expiration_timestamp_seconds",
            "When the certificate expires.",
            expiries.collect(),
        );
        gauge(
            "etcd_size_bytes",
            "The size of this member's database.",
            of_etcd(|it| it.database_bytes),
        );
        gauge("etcd_used_bytes", "How much of it is in use.", of_etcd(|it| it.used_bytes));
        gauge(
            "etcd_quota_bytes",
            "The size at which etcd rejects writes.",
            plain(etcd.as_ref().map(|(_, quota)| (*quota).into())),
        );
        gauge(
            "etcd_alarms",
            "How many alarms etcd has raised.",
            of_etcd(|it| it.alarms.len() as u64),
        );
        text
    }
}
