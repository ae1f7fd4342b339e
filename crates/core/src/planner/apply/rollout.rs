//! A changed agent, endpoint or configuration, carried to the nodes one at a time.
//!
//! The cluster's stored configuration changes last. Until then it is what a joining host gets, and
//! what tells a second run that the rollout is unfinished.

use super::census::Stranger;
use super::{Apply, Course, in_cluster, names};
use crate::Problem;
use crate::config::{AgentConfig, LiveConfig};
use crate::fleet::{ClusterReport, HostReport, Stage, Target};
use crate::names::HostPort;
use crate::plan::After;
use crate::planner::endpoint;
use crate::state::Rollout;
use crate::step::{Change, ClusterOrder, HostOrder};

/// What the cluster is to be.
pub(super) struct Aim {
    agent: AgentConfig,
    /// Set if it is not the cluster's yet.
    new_endpoint: Option<HostPort>,
    /// From what will be stored once the endpoint is set.
    pub change: Change,
}

impl Aim {
    pub fn of(apply: &Apply, cluster: &ClusterReport) -> Result<Self, Problem> {
        let (file, mut stored) = (&apply.file, cluster.stored.clone());
        let agent = file.lay_over_agent(&cluster.agent)?;
        check_agent(&cluster.agent, &agent)?;
        let wanted_endpoint = file.lay_over(&stored, cluster.port)?.endpoint();
        let new_endpoint = wanted_endpoint.filter(|new| stored.endpoint().as_ref() != Some(new));
        if let Some(new) = &new_endpoint {
            endpoint::redirect(&mut stored.cluster, new);
        }
        let mut wanted = file.lay_over(&stored, cluster.port)?;
        stored.check_changes_to(&wanted)?;
        if stored.changes_to(&wanted).is_empty() {
            wanted = stored.clone();
        }
        let proxy = file.proxy_differences(&cluster.proxy);
        if !proxy.is_empty() {
            return Err(Problem::new(
                "apply does not change the configuration of a running kube-proxy",
            )
            .details(proxy)
            .next(
                "edit the ConfigMap kube-system/kube-proxy to match, and restart its DaemonSet",
            ));
        }
        Ok(Self { agent, new_endpoint, change: Change { stored, wanted } })
    }
}

/// Nodes reach the API through the address, so they would be cut off half way.
fn check_agent(old: &AgentConfig, new: &AgentConfig) -> Result<(), Problem> {
    let what = |config: &AgentConfig| config.floating.as_ref().map(|it| (it.address, it.mode));
    match what(old) {
        Some((address, mode)) if what(old) != what(new) => Err(Problem::new(format!(
            "the cluster has the floating address {address} in the mode {mode}, and apply cannot change either"
        ))
        .next("change it on the control planes with kubetide agent install, then make the file match")),
        _ if old.is_wanted() && !new.is_wanted() => {
            Err(Problem::new("apply does not take the agents away")
                .next("on each control plane, run: kubetide agent uninstall"))
        }
        _ => Ok(()),
    }
}

type Member<'a> = (&'a Target, &'a HostReport);

impl Course<'_> {
    pub(super) fn roll(
        &mut self,
        after: &After,
        cluster: &ClusterReport,
        strangers: &[Stranger],
        aim: &Aim,
    ) -> After {
        let (facts, hosts) = (self.facts, self.hosts.clone());
        let (mut members, mut left_out): (Vec<Member>, Vec<_>) = Default::default();
        members.extend(hosts.iter().map(|seen| (&seen.host.target, seen.report)));
        for stranger in strangers.iter().filter(|it| !it.is_dead) {
            match stranger.host(facts).known().filter(|_| self.apply.prune) {
                Some(member) => members.push(*member),
                None => left_out.push(stranger),
            }
        }
        members.retain(|(_, report)| report.stage == Stage::Member);
        members.sort_by_key(|(_, report)| !report.is_control_plane);
        if !left_out.is_empty()
            && (aim.new_endpoint.is_some() || aim.change.stored != aim.change.wanted)
        {
            self.plan
                .warnings
                .push(format!("these nodes keep the old configuration: {}", names(left_out)));
        }
        let installed = self.install_agents(after, cluster, &members, &aim.agent);
        let switched = self.switch(&installed, cluster, &members, aim);
        self.reconfigure(&switched, cluster, &members, &aim.change)
    }

    /// An agent that stands by is in the middle of someone's cutover, and is left to them.
    fn install_agents(
        &mut self,
        after: &After,
        cluster: &ClusterReport,
        members: &[Member],
        wanted: &AgentConfig,
    ) -> After {
        let is_due = |(target, report): &&Member| {
            let is_staying = self.hosts.iter().any(|seen| *seen.name() == target.name);
            let lacks = report.agent.as_ref().is_none_or(|it| !it.standby && it.cluster != *wanted);
            wanted.is_wanted()
                && report.is_control_plane
                && lacks
                && (is_staying || cluster.agent != *wanted)
        };
        let due = Vec::from_iter(members.iter().filter(is_due));
        due.into_iter().fold(after.clone(), |done, (target, _)| {
            self.order(&done, target, HostOrder::InstallAgent(wanted.clone()), None)
        })
    }

    fn switch(
        &mut self,
        after: &After,
        cluster: &ClusterReport,
        members: &[Member],
        aim: &Aim,
    ) -> After {
        let (Some(endpoint), mut done) = (aim.change.stored.endpoint(), after.clone()) else {
            return after.clone();
        };
        let is_new = aim.new_endpoint.is_some();
        // The first to switch the cluster needs the name in every other server's certificate.
        for (target, _) in
            members.iter().filter(|(_, report)| is_new && report.is_control_plane).skip(1)
        {
            done = self.order(&done, target, HostOrder::AddName(endpoint.clone()), None);
        }
        for (target, _) in members {
            if is_new || cluster.node(&target.name).is_some_and(|node| node.is_switching) {
                done = self.order(&done, target, HostOrder::SetEndpoint(endpoint.clone()), None);
            }
        }
        done
    }

    fn reconfigure(
        &mut self,
        after: &After,
        cluster: &ClusterReport,
        members: &[Member],
        change: &Change,
    ) -> After {
        let planes = members.iter().filter(|(_, report)| report.is_control_plane).count();
        let (mut done, mut shown) = (after.clone(), String::new());
        for (target, report) in members {
            let applied = Rollout::in_force(report.rollout.as_ref(), &change.stored);
            let lines = changes_for(report, applied, &change.wanted);
            if lines.is_empty() && !report.rollout.as_ref().is_some_and(Rollout::is_on_trial) {
                continue;
            }
            self.warn_of_outage(cluster, planes, &lines);
            let gate = ClusterOrder::AwaitOthers { except: target.name.clone() };
            done = self
                .plan
                .then(&done, (report.is_control_plane && planes > 1).then(|| in_cluster(gate)));
            let why = lines.join("\n");
            let order = HostOrder::Reconfigure(Box::new(change.clone()));
            done = self.order(&done, target, order, Some(why.as_str()).filter(|why| *why != shown));
            shown = why;
        }
        let store = in_cluster(ClusterOrder::StoreConfig(Box::new(change.clone())));
        self.plan.then(&done, (change.stored != change.wanted).then_some(store))
    }

    fn warn_of_outage(&mut self, cluster: &ClusterReport, planes: usize, lines: &[String]) {
        let changes = |part: &str| {
            lines.iter().any(|line| line.starts_with(&format!("ClusterConfiguration.{part}.extra")))
        };
        let warning = if changes("etcd.local") && cluster.members.len() < 3 {
            "etcd has fewer than three members, so the API is down while one restarts"
        } else if changes("apiServer") && planes == 1 {
            "there is one API server, so the API is down while it restarts"
        } else {
            return;
        };
        self.plan.warnings.push(warning.into());
    }
}

fn changes_for(report: &HostReport, applied: &LiveConfig, wanted: &LiveConfig) -> Vec<String> {
    let mut changes = applied.changes_to(wanted);
    changes
        .retain(|field, _| report.is_control_plane || field.starts_with("KubeletConfiguration."));
    changes.into_values().collect()
}
