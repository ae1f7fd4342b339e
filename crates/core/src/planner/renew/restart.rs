//! Restarts, one at a time, what ran with the old certificates.

use super::{AgentFacts, ContainerState, PodFacts, RenewFacts, Renewable, Renewal, Running};
use crate::agent::LEAVING_ANNOTATION;
use crate::agent::lease::Entry;
use crate::etcd::{LockState, MemberId, Survey, quorum};
use crate::plan::{After, Kept, Plan, Task};
use crate::planner::restart::{DELAY_FLAG, grace};
use crate::render::certs::Authority;
use crate::render::manifests::Component;
use crate::step::{
    AgentStep, ApiAccess, CORDONED_ANNOTATION, ClusterStep, EtcdAccess, EtcdStep, HealthWait,
    NodeGate, NodeStep, RenewalStep, RolloutStep, Step,
};
use crate::{Fact, Problem, paths};

const PHASE: &str = "restart";

pub(super) fn extend(
    plan: &mut Plan,
    after: After,
    renewal: &Renewal,
    facts: &RenewFacts,
) -> Result<(), Problem> {
    let Fact::Known(host) = &facts.running else {
        let why = facts.running.why_unknown().unwrap_or("it is no node");
        return Err(Problem::new(format!("cannot see what runs on this host: {why}"))
            .next("mend that, or leave out --restart"));
    };
    let kubelets = facts.inventory.certificate(Renewable::KUBELET);
    if kubelets.is_some_and(|it| it.not_after < facts.now) && !renewal.renews_kubelets() {
        return Err(Problem::new("the kubelet's credential has expired, so it may start no pod")
            .next("renew that first, or leave out --restart: kubetide certs renew kubelet.conf"));
    }
    let mut restarts = Restarts { plan, after, renewal, facts, host };
    restarts.wake_kubelet();
    restarts.pods();
    if restarts.awaits_peers() {
        let problem = Problem::new("the certificates are renewed, but etcd has no quorum")
            .detail("the API cannot come up before most members run with valid certificates")
            .next("run this on the other control planes, then here again; if they are lost for good: kubetide recover");
        restarts.plan.unchecked.push(problem);
    } else {
        restarts.clients();
    }
    Ok(())
}

struct Restarts<'a> {
    plan: &'a mut Plan,
    after: After,
    renewal: &'a Renewal,
    facts: &'a RenewFacts,
    host: &'a Running,
}

impl<'a> Restarts<'a> {
    fn add(&mut self, steps: impl IntoIterator<Item = Step>) {
        for step in steps {
            self.after = self.plan.then(&self.after, [Task::new(PHASE, step)]);
        }
    }

    fn users(&self) -> Vec<(Component, &'a PodFacts)> {
        let with_pod = |component| Some((component, self.host.pods.get(&component)?));
        self.renewal.users().into_iter().filter_map(with_pod).collect()
    }

    /// A kubelet waits up to five minutes before it starts a container that has kept crashing,
    /// unless it has just started itself.
    fn wake_kubelet(&mut self) {
        let is_ailing = |pod: &PodFacts| {
            pod.container == ContainerState::Down
                || pod.container == ContainerState::Outdated && pod.is_healthy == Some(false)
        };
        let kubelet = &self.host.kubelet;
        let is_needed = self.users().iter().any(|(_, pod)| kubelet.is_down || is_ailing(pod));
        if is_needed && !kubelet.was_restarted {
            self.add([self.restart_kubelet(None)]);
            self.plan.look_again();
        }
    }

    fn pods(&mut self) {
        let needs_lock = self.users().iter().any(|(it, pod)| self.restarts(*it, pod));
        let is_ours = |survey: &Survey| survey.lock == LockState::Ours;
        let lock = self.quorum().filter(|(_, survey)| needs_lock || is_ours(survey));
        if let Some((access, _)) = lock.filter(|(_, survey)| !is_ours(survey)) {
            self.add([access.lock(self.host.name.as_str(), "certs renew".into())]);
            // Whoever had it may have stopped a member.
            self.plan.look_again();
        }
        let (servers, controllers): (Vec<_>, Vec<_>) =
            self.users().into_iter().partition(|(it, _)| *it <= Component::ApiServer);
        let stops_api = servers.iter().any(|(it, pod)| self.restarts(*it, pod));
        let steps_aside = stops_api && self.has_heir();
        if steps_aside {
            self.add([NodeStep::AskAgentAside, NodeStep::AwaitHandOver].map(|it| self.on_node(it)));
        }
        servers.into_iter().for_each(|(component, pod)| self.pod(component, pod));
        if steps_aside || self.was_left_aside() {
            self.recall_agent();
        }
        if stops_api {
            // A controller that lost its Lease meanwhile has restarted by itself.
            self.plan.look_again();
        }
        controllers.into_iter().for_each(|(component, pod)| self.pod(component, pod));
        self.add(lock.map(|(access, _)| access.step(EtcdStep::Unlock)));
    }

    fn restarts(&self, component: Component, pod: &PodFacts) -> bool {
        pod.container == ContainerState::Outdated
            && (component != Component::Etcd || self.why_etcd_stays().is_none())
    }

    fn pod(&mut self, component: Component, pod: &PodFacts) {
        let restarts = self.restarts(component, pod);
        if restarts {
            self.add(self.hand_over_leadership().filter(|_| component == Component::Etcd));
            self.add([self.replace(component, pod)]);
        } else if pod.container == ContainerState::Outdated {
            let why = self.why_etcd_stays().unwrap_or_default();
            let why = format!("{why}. It reads its certificates anew for each connection");
            self.plan.kept.push(Kept::new("etcd, which is not restarted", why));
        }
        if !self.awaits_peers() {
            self.await_pod(component, pod, restarts);
        }
    }

    fn await_pod(&mut self, component: Component, pod: &PodFacts, restarts: bool) {
        let limit = self.renewal.timeouts.control_plane_component_health_check;
        if restarts || pod.is_healthy == Some(false) {
            let probe = pod.manifest.probe_url();
            let probe =
                probe.map(|url| HealthWait { program: component.name(), url, limit }.into());
            let ready = self.admin().step(ClusterStep::AwaitReady { limit });
            self.add(probe.or((component == Component::ApiServer).then_some(ready)));
        }
        let (inventory, limit) = (&self.facts.inventory, self.renewal.timeouts.kubernetes_api_call);
        for which in self.renewal.targets().filter(|which| which.user == Some(component)) {
            let Some((server, key)) = self.host.served.get(&which) else { continue };
            if restarts || key.as_ref() != inventory.certificate(which).map(|it| &it.pin) {
                let (server, certificate) = (*server, inventory.path_of(which));
                self.add([RenewalStep::AwaitServed { server, certificate, limit }.into()]);
            }
        }
    }

    /// A restart of etcd alone leaves the API server unready for a moment.
    fn recall_agent(&mut self) {
        let limit = self.renewal.timeouts.control_plane_component_health_check;
        let ready = self.admin().step(ClusterStep::AwaitReady { limit });
        self.add([ready, self.on_node(NodeStep::RecallAgent)]);
    }

    /// Those that need the API. The kubelet may reach it through the agent's address.
    fn clients(&mut self) {
        self.plan.look_again();
        if let Some(server) = self.host.api.filter(|_| self.host.agent.is_turned_down) {
            let ca_file = self.facts.inventory.files_of(Authority::Cluster).certificate;
            let issue = AgentStep::IssueCredential { admin: self.admin(), ca_file, server };
            self.add([issue, AgentStep::Start].map(Step::Agent));
        }
        if self.renewal.renews_kubelets() && !self.host.kubelet.has_reported {
            let (api, name) = (ApiAccess::file(paths::KUBELET_CONF), self.host.name.clone());
            let must_be_ready = self.host.node.as_ref().is_some_and(|node| node.ready);
            self.add([self.restart_kubelet(Some(NodeGate { api, name, must_be_ready }))]);
        }
    }

    fn quorum(&self) -> Option<&'a (EtcdAccess, Survey)> {
        self.host.etcd.as_ref().filter(|(_, survey)| survey.confirmed)
    }

    /// A member that lacks a quorum may answer no client, but it fails its probe too.
    fn lacks_quorum(&self) -> bool {
        let etcd = self.host.pods.get(&Component::Etcd);
        let says_so = |pod: &PodFacts| pod.is_healthy == Some(false) || self.host.etcd.is_some();
        self.quorum().is_none() && etcd.is_some_and(says_so)
    }

    /// Nothing here can become healthy before other hosts have been renewed.
    fn awaits_peers(&self) -> bool {
        self.lacks_quorum() && !self.host.is_only_member
    }

    fn own_member(&self, survey: &Survey) -> Option<MemberId> {
        let mut urls = self.host.etcd_peer_urls.iter();
        urls.find_map(|url| survey.with_peer_url(url)).map(|probed| probed.member.id)
    }

    fn why_etcd_stays(&self) -> Option<String> {
        let Some((_, survey)) = self.quorum() else {
            let is_harmless = self.lacks_quorum() || self.host.is_only_member;
            return (!is_harmless).then(|| "its members cannot be asked, and may need it".into());
        };
        let voters = survey.voters().count();
        let own = self.own_member(survey).and_then(|id| survey.member(id));
        let healthy = survey.voters().filter(|probed| probed.is_healthy_voter()).count();
        let others = healthy.saturating_sub(own.is_none_or(|own| own.is_healthy_voter()).into());
        let needed = quorum::majority(voters);
        (voters > 1 && others < needed).then(|| {
            format!(
                "quorum needs {needed} healthy voters, and would have {others} without this one"
            )
        })
    }

    fn hand_over_leadership(&self) -> Option<Step> {
        let (access, survey) = self.quorum()?;
        let from = self.own_member(survey).filter(|own| survey.leader == Some(*own))?;
        survey.healthy_voter_other_than(Some(from))?;
        Some(access.step(EtcdStep::MoveLeadership { from }))
    }

    /// An agent whose API server is down cannot say so in the Lease, so that server is asked too.
    fn has_heir(&self) -> bool {
        let (name, AgentFacts { lease, ready_apis, .. }) = (&self.host.name, &self.host.agent);
        let is_heir = |other: &Entry| other.state.takes_part() && ready_apis.contains(&other.api);
        lease.as_ref().is_some_and(|lease| {
            lease.entry(name).is_some_and(|own| own.state.takes_part())
                && lease.others(name).any(is_heir)
        })
    }

    /// By a run that was killed, and not by `remove`.
    fn was_left_aside(&self) -> bool {
        let has = |key| self.host.node.as_ref().is_some_and(|it| it.annotations.contains_key(key));
        has(LEAVING_ANNOTATION) && !has(CORDONED_ANNOTATION) && self.host.api.is_some()
    }

    fn replace(&self, component: Component, pod: &PodFacts) -> Step {
        RolloutStep::ReplacePod {
            socket: self.host.socket.clone(),
            component,
            manifest: pod.file.clone(),
            grace: grace(component, pod.manifest.flag(DELAY_FLAG)),
            must_differ: false,
            limit: self.renewal.timeouts.upgrade_manifests,
        }
        .into()
    }

    fn restart_kubelet(&self, node: Option<NodeGate>) -> Step {
        let health_url = self.host.kubelet.health_url.clone();
        let limit = self.renewal.timeouts.kubelet_health_check;
        RolloutStep::RestartKubelet { health_url, node, limit }.into()
    }

    fn admin(&self) -> ApiAccess {
        ApiAccess { server: self.host.api.map(Into::into), ..ApiAccess::file(paths::ADMIN_CONF) }
    }

    fn on_node(&self, step: NodeStep) -> Step {
        self.admin().on_node(&self.host.name, step)
    }
}
