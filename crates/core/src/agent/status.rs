//! What an agent serves on its loopback port.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

use super::Settings;
use super::lease::State;
use crate::kube::NodeName;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    pub settings: Settings,
    pub state: State,
    pub api_ready: bool,
    pub sees_lease: bool,
    /// The Lease's list of agents is up to date for this one.
    pub listed: bool,
    pub bound: bool,
    /// The node that the address leads to.
    pub holder: Option<NodeName>,
    /// The last error, until that operation succeeds again.
    pub trouble: Option<String>,
    pub counters: Counters,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Counters {
    pub terms: u64,
    pub renewals: u64,
    pub failed_renewals: u64,
    pub unbinds: u64,
    pub failed_hooks: u64,
}

impl Status {
    /// Why this agent could not take over now.
    pub fn unhealthy(&self) -> Option<String> {
        let symptom = if !self.api_ready {
            "this host's API server is not ready"
        } else if !self.sees_lease {
            "the agent cannot read its Lease"
        } else {
            return None;
        };
        Some(self.explain(symptom))
    }

    /// Why an installation is not done yet.
    pub fn unsettled(&self) -> Option<String> {
        let symptom = if self.holder.is_none() && !self.settings.standby {
            Some("no agent holds the address")
        } else {
            (!self.listed).then_some("the agent has not listed itself in the Lease")
        };
        self.unhealthy().or_else(|| symptom.map(|symptom| self.explain(symptom)))
    }

    fn explain(&self, symptom: &str) -> String {
        self.trouble.as_ref().map_or(symptom.into(), |trouble| format!("{symptom}: {trouble}"))
    }

    /// In Prometheus's text format.
    pub fn metrics(&self) -> String {
        let Counters { terms, renewals, failed_renewals, unbinds, failed_hooks } = self.counters;
        let mut text = String::new();
        for (name, value, help) in [
            ("holding", (self.state == State::Holding).into(), "The address leads to this node."),
            ("address_bound", self.bound.into(), "This host has the address."),
            ("api_ready", self.api_ready.into(), "This host's API server is ready."),
            ("healthy", self.unhealthy().is_none().into(), "This agent could take over."),
            ("terms_total", terms, "Times that this agent took the Lease."),
            ("renewals_total", renewals, "Renewals of the Lease that were confirmed."),
            ("failed_renewals_total", failed_renewals, "Renewals that failed or timed out."),
            ("unbinds_total", unbinds, "Times that this host gave up the address."),
            ("failed_hooks_total", failed_hooks, "Runs of the hook that failed."),
        ] {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let name = format!("kubetide_agent_{name}");
            let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {value}");
        }
        text
    }
}
