//! The agents and the nodes' balancers follow the file.

use std::net::SocketAddr;

use super::PlanBuilder;
use super::inventory;
use super::rollout::Member;
use crate::config::AgentConfig;
use crate::fleet::ClusterReport;
use crate::plan::After;
use crate::planner::agent::local_endpoint::check_can_end;
use crate::step::HostOrder;
use crate::{Problem, problem};

/// Nodes reach the API through the address, so they would be cut off half way.
pub(super) fn check(cluster: &ClusterReport, new: &AgentConfig) -> Result<(), Problem> {
    let old = &cluster.agent;
    if old.local_endpoint && !new.local_endpoint {
        check_can_end(cluster.stored.endpoint().as_ref())?;
    }
    let what = |config: &AgentConfig| config.floating.as_ref().map(|it| (it.address, it.mode));
    match what(old) {
        Some((address, mode)) if what(old) != what(new) => Err(problem!(Unsupported, "the cluster has the floating address {address} in {mode} mode, and apply cannot change either")
            .next("change it on the control planes with kubetide agent install, then make the file match")),
        _ if old.remove_dead_after.is_some() && !new.is_wanted() => {
            Err(problem!(Unsupported, "apply does not uninstall the agents").next("on each control plane, run: kubetide agent uninstall"))
        }
        _ => Ok(()),
    }
}

impl PlanBuilder<'_> {
    /// A standby agent is part of a manual cutover, and is left alone.
    pub(super) fn install_agents(
        &mut self,
        after: &After,
        members: &[Member],
        wanted: &AgentConfig,
    ) -> After {
        let (planes, workers): (Vec<&Member>, Vec<_>) =
            members.iter().partition(|(_, report)| report.is_control_plane);
        let mut done = after.clone();
        for member @ (target, report) in &planes {
            let lacks = report
                .agent
                .as_ref()
                .map_or(wanted.is_wanted(), |it| !it.standby && it.cluster != *wanted);
            let is_staying = self.is_listed(&target.name);
            let is_managed = wanted.is_wanted() || self.cluster.agent.is_wanted();
            if (lacks && is_managed || self.is_balancer_due(member, wanted))
                && (is_staying || self.cluster.agent != *wanted)
            {
                done = self.order(&done, target, HostOrder::InstallAgent(wanted.clone()), None);
            }
        }
        // A worker may know only addresses that the control planes no longer have.
        let (mut servers, port) =
            (inventory::reached(&self.apply.file, self.facts), self.cluster.port);
        servers.retain(|it| it.report.can_serve_api());
        let servers = servers
            .iter()
            .map(|it| format!("--api-server={}", SocketAddr::new(it.host.target.address, port)));
        let words = [
            "agent".into(),
            "install".into(),
            format!("--local-endpoint={}", wanted.local_endpoint),
        ];
        let text = if wanted.local_endpoint {
            "switch to the local endpoint"
        } else {
            "switch back from the local endpoint"
        };
        let order = HostOrder::command("install-agent", text, words.into_iter().chain(servers));
        let due = Vec::from_iter(workers.into_iter().filter(|it| self.is_balancer_due(it, wanted)));
        let switched = Vec::from_iter(
            due.iter().map(|(target, _)| self.order(&done, target, order.clone(), None)),
        );
        done = switched.iter().fold(done, |all, one| all.and(one));

        let is_everywhere = self.cluster.nodes.iter().all(|node| {
            node.uses_local_endpoint || members.iter().any(|(it, _)| it.name == node.name)
        });
        let is_proxy_due = wanted.local_endpoint
            && self.cluster.proxy_uses_local_endpoint == Some(false)
            && is_everywhere;
        match planes.first().filter(|_| is_proxy_due) {
            Some((target, _)) => self.order(
                &done,
                target,
                HostOrder::InstallAgent(wanted.clone()),
                Some("it switches kube-proxy, once every node has the local endpoint"),
            ),
            None => done,
        }
    }

    fn is_balancer_due(&self, (target, report): &Member, wanted: &AgentConfig) -> bool {
        if !wanted.local_endpoint {
            return report.balancer.is_some();
        }
        let is_marked =
            self.cluster.node(&target.name).is_some_and(|node| node.uses_local_endpoint);
        report.balancer != Some(true) || !report.has_binary || !is_marked
    }
}
