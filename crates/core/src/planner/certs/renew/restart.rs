//! Restarts, one at a time, what ran with the old certificates.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::{RenewFacts, Renewable, Renewal};
use crate::facts::ContainerId;
use crate::kube::{CaPin, Component};
use crate::node::NodeFacts;
use crate::node::restart::{Action, Restart, Target};
use crate::plan::Plan;
use crate::render::certs::Authority;
use crate::step::{AgentStep, RenewalStep, Step};
use crate::{Fact, Kept, Problem, problem};

const PHASE: &str = "restart";

/// What runs with a host's certificates.
#[derive(Clone, Debug)]
pub struct CertificateUsers {
    pub node: NodeFacts,
    /// The containers that started before the renewal.
    pub outdated: Vec<ContainerId>,
    /// Where a certificate is served, and for which key if the server answers.
    pub served: BTreeMap<Renewable, (SocketAddr, Option<CaPin>)>,
    pub is_kubelet_down: bool,
    /// By this command.
    pub was_kubelet_restarted: bool,
    /// After a restart by this command.
    pub has_kubelet_reported: bool,
    /// Its token expires if the cluster is off for a year, as the certificates do.
    pub is_agent_rejected: bool,
}

pub(super) fn extend(
    plan: &mut Plan,
    renewal: &Renewal,
    facts: &RenewFacts,
) -> Result<(), Problem> {
    let Fact::Known(host) = &facts.running else {
        let why = facts.running.why_unknown().unwrap_or("it is not a node");
        return Err(problem!(Unchecked, "cannot see what runs on this host: {why}")
            .next("fix that, or leave out --restart"));
    };
    let kubelets = facts.inventory.certificate(Renewable::KUBELET);
    if kubelets.is_some_and(|it| it.not_after < facts.now) && !renewal.renews_kubelets() {
        return Err(problem!(
            CertificateExpired,
            "the kubelet's credential has expired, so it may start no pod"
        )
        .next("renew that first, or leave out --restart: kubetide certs renew kubelet.conf"));
    }
    let mut restart = Restart::new(&host.node, PHASE, "certs renew");
    (restart.timeouts, restart.verifies) = (renewal.timeouts.clone(), !restart.awaits_peers());
    let users = Users { restart, renewal, facts, host };
    users.wake_kubelet(plan);
    users.restart_pods(plan)?;
    if users.restart.verifies {
        users.restart_clients(plan);
    } else {
        let problem = problem!(QuorumLost, "the certificates are renewed, but etcd has no quorum")
            .detail("the API cannot come up before most members run with valid certificates")
            .next("run this on the other control planes, then here again; if they are lost for good: kubetide recover");
        plan.unchecked.push(problem);
    }
    Ok(())
}

/// The components that use the renewed certificates.
struct Users<'a> {
    restart: Restart<'a>,
    renewal: &'a Renewal,
    facts: &'a RenewFacts,
    host: &'a CertificateUsers,
}

impl Users<'_> {
    fn components(&self) -> impl Iterator<Item = Component> {
        self.renewal.users().into_iter().filter(|it| self.host.node.manifest(*it).is_some())
    }

    fn is_outdated(&self, component: Component) -> bool {
        self.host.node.pod(component).is_some_and(|pod| self.host.outdated.contains(&pod.container))
    }

    fn is_failing(&self, component: Component) -> bool {
        self.host.node.healthy.get(&component) == Some(&false)
    }

    /// A kubelet waits up to five minutes before it starts a container that has kept crashing,
    /// unless it has just started itself.
    fn wake_kubelet(&self, plan: &mut Plan) {
        let needs_it = |component| {
            self.host.is_kubelet_down
                || self.host.node.pod(component).is_none()
                || self.is_outdated(component) && self.is_failing(component)
        };
        if self.components().any(needs_it) && !self.host.was_kubelet_restarted {
            self.restart.add(plan, [self.restart.kubelet(false)]);
            plan.replan();
        }
    }

    fn restart_pods(&self, plan: &mut Plan) -> Result<(), Problem> {
        let targets = self.components().filter_map(|it| self.target(it, &mut plan.kept));
        let (servers, controllers): (Vec<_>, _) =
            targets.partition(|target| target.component <= Component::ApiServer);
        let stops_api = servers.iter().any(|target| target.action == Action::Restart);
        self.restart.run(plan, servers)?;
        if stops_api {
            // A controller that lost its Lease meanwhile has restarted by itself.
            plan.replan();
        }
        self.restart.run(plan, controllers)?;
        self.restart.finish(plan, None);
        Ok(())
    }

    fn target(&self, component: Component, kept: &mut Vec<Kept>) -> Option<Target> {
        let permit = self.is_outdated(component).then(|| self.restart.permit(component));
        if let Some(Err(problem)) = &permit {
            let why =
                format!("{}. It reads its certificates anew for each connection", problem.summary);
            kept.push(Kept::new("etcd, which is not restarted", why));
        }
        let restarts = permit.is_some_and(|permit| permit.is_ok());
        let (inventory, limit) = (&self.facts.inventory, self.renewal.timeouts.kubernetes_api_call);
        let own = self.renewal.targets().filter(|which| which.user == Some(component));
        let after = Vec::from_iter(own.filter_map(|which| {
            let (server, key) = self.host.served.get(&which)?;
            let is_served = key.as_ref() == inventory.certificate(which).map(|it| &it.pin);
            let (server, certificate) = (*server, inventory.path_of(which));
            (restarts || !is_served)
                .then(|| RenewalStep::AwaitServed { server, certificate, limit }.into())
        }));
        let action = if restarts { Action::Restart } else { Action::Verify };
        let manifest = self.host.node.manifest(component)?;
        (restarts || self.is_failing(component) || !after.is_empty())
            .then(|| Target { after, ..Target::new(component, manifest, action) })
    }

    /// Those that need the API. The kubelet may reach it through the agent's address.
    fn restart_clients(&self, plan: &mut Plan) {
        let node = &self.host.node;
        plan.replan();
        if let Some(server) = node.api.filter(|_| self.host.is_agent_rejected) {
            let ca_file = self.facts.inventory.files_of(Authority::Cluster).certificate;
            let issue = AgentStep::IssueCredential { admin: node.access.clone(), ca_file, server };
            self.restart.add(plan, [issue, AgentStep::Start].map(Step::Agent));
        }
        if self.renewal.renews_kubelets() && !self.host.has_kubelet_reported {
            self.restart.add(plan, [self.restart.kubelet(true)]);
        }
    }
}
