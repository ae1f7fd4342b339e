//! Puts an attempt's manifests in place, one component after another, or puts the old ones back.
//!
//! A component is judged by its running container and its own health endpoint. Its mirror pod is
//! seconds to a minute behind, and needs the very API server that is restarting.

use std::time::Duration;

use super::manifests::tag_of;
use super::{CONTROL_PLANE, Upgrade, UpgradeFacts, etcd};
use crate::Problem;
use crate::etcd::LockState;
use crate::plan::{After, Plan, Task};
use crate::planner::reconfigure::{DELAY_FLAG, grace, has_heir};
use crate::planner::renew;
use crate::render::manifests::{CONTROLLERS, Component, StaticPod};
use crate::state::SavedFile;
use crate::state::upgrade::{Attempt, Swap};
use crate::step::{
    ClusterStep, EtcdStep, HealthWait, KeyPolicy, NodeStep, RolloutStep, Step, UpgradeStep,
};

const BACK: &str = "roll-back";

/// So that no two control planes restart together, and none joins or leaves meanwhile.
pub fn lock(plan: &mut Plan, after: &After, facts: &UpgradeFacts, attempt: &Attempt) {
    let lock = facts.etcd.as_ref().and_then(|member| {
        // Without quorum there is no lock to take, and this member's restart may be what mends it.
        member.survey.known().filter(|it| it.confirmed && it.lock != LockState::Ours)?;
        Some(member.access.lock(facts.name.as_str(), format!("upgrade to {}", attempt.version)))
    });
    plan.then(after, lock.map(|step| Task::new(CONTROL_PLANE, step)));
}

/// For an attempt that has been saved, by this run or by one that was killed.
pub fn carry_out(
    plan: &mut Plan,
    upgrade: &Upgrade,
    facts: &UpgradeFacts,
    attempt: &Attempt,
) -> Result<(), Problem> {
    lock(plan, &After::START, facts, attempt);
    plan.look_again();
    forward(plan, upgrade, facts, attempt)
}

pub fn forward(
    plan: &mut Plan,
    upgrade: &Upgrade,
    facts: &UpgradeFacts,
    attempt: &Attempt,
) -> Result<(), Problem> {
    let node = Node { upgrade, facts, attempt };
    let is_due = |component| attempt.swap(component).is_some_and(|it| !node.runs(component, it));
    let agents = facts.cluster.known().and_then(|live| live.agents.as_ref());
    let stops_api = is_due(Component::Etcd) || is_due(Component::ApiServer);
    let steps_aside = stops_api && has_heir(agents, &facts.name);
    let mut steps = Vec::new();
    if steps_aside {
        steps.extend([NodeStep::AskAgentAside, NodeStep::AwaitHandOver].map(|it| node.on_node(it)));
    }
    if let Some(member) = facts.etcd.as_ref().filter(|_| is_due(Component::Etcd))
        && facts.pods.contains_key(&Component::Etcd)
    {
        etcd::check(member, true)?;
        let has_peers = member.survey.known().is_some_and(|survey| survey.voters().count() > 1);
        let from = member.own.filter(|_| has_peers);
        steps.extend(from.map(|from| member.access.step(EtcdStep::MoveLeadership { from })));
    }
    steps.extend(node.upgrade(Component::Etcd));
    if attempt.swap(Component::Etcd).is_some() {
        let mut rest = attempt.clone();
        rest.swaps.remove(&Component::Etcd.manifest_path());
        steps.push(UpgradeStep::KeepEtcd(Box::new(rest)).into());
    }
    if is_due(Component::ApiServer) {
        // These need no restart, and follow the API server's so that all expire together.
        steps.extend(node.renewals(None));
        if attempt.swap(Component::Etcd).is_none() && upgrade.config.upgrades_etcd {
            steps.extend(node.renewals(Some(Component::Etcd)));
        }
    }
    steps.extend(node.upgrade(Component::ApiServer));
    steps.push(node.await_api());
    let served = in_turn(plan, &plan.end(), CONTROL_PLANE, steps);
    for component in CONTROLLERS {
        in_turn(plan, &served, CONTROL_PLANE, node.upgrade(component));
    }
    // A run that was killed may have asked the agent aside.
    let recall = (agents.is_some() || !facts.cluster.is_known()).then(|| node.recall());
    let unlock = facts.etcd.as_ref().map(|member| member.access.step(EtcdStep::Unlock));
    let closing = recall.into_iter().chain([UpgradeStep::End.into()]).chain(unlock);
    in_turn(plan, &plan.end(), CONTROL_PLANE, closing);
    Ok(())
}

/// Puts back the manifests of an attempt that has not proved itself, in the reverse of their order.
/// Renewed certificates stay, since the old programs can use them.
pub fn retreat(upgrade: &Upgrade, facts: &UpgradeFacts) -> Plan {
    let mut plan = Plan::default();
    let Some(attempt) = &facts.attempt else { return plan };
    let node = Node { upgrade, facts, attempt };
    let (mut steps, mut waits) = (Vec::new(), Vec::new());
    for component in Component::ALL.into_iter().rev() {
        let Some(swap) = attempt.swap(component) else { continue };
        if node.is_replaced(component, swap) {
            if let Err(why) = node.check_way_back(component, swap) {
                // The attempt stays on record, so that the next run goes on with it.
                plan.unchecked
                    .push(Problem::new(format!("etcd is not rolled back: {why}")).next(
                        "mend its manifest, and run this again; or: kubetide restore BACKUP",
                    ));
                return plan;
            }
            steps.push(node.replace(component, swap.before.clone(), false));
        }
        waits.splice(..0, node.await_health(component, &swap.before));
    }
    let closing = [node.await_api(), node.recall(), UpgradeStep::End.into()];
    in_turn(&mut plan, &After::START, BACK, steps.into_iter().chain(waits).chain(closing));
    plan
}

fn in_turn(
    plan: &mut Plan,
    after: &After,
    phase: &'static str,
    steps: impl IntoIterator<Item = Step>,
) -> After {
    steps.into_iter().fold(after.clone(), |done, step| plan.then(&done, [Task::new(phase, step)]))
}

struct Node<'a> {
    upgrade: &'a Upgrade,
    facts: &'a UpgradeFacts,
    attempt: &'a Attempt,
}

impl Node<'_> {
    /// Whether the kubelet has started a pod of another manifest than the old one. That may be the
    /// new one with a mend by hand.
    fn runs(&self, component: Component, swap: &Swap) -> bool {
        self.is_replaced(component, swap)
            && self.facts.pods.get(&component).is_some_and(|uid| swap.old_pod.as_ref() != Some(uid))
    }

    fn is_replaced(&self, component: Component, swap: &Swap) -> bool {
        let on_disk = self.facts.files.get(&component.manifest_path());
        on_disk.is_some_and(|file| *file != swap.before && tag_of(file) == tag_of(&swap.after))
    }

    fn upgrade(&self, component: Component) -> Vec<Step> {
        let Some(swap) = self.attempt.swap(component) else { return Vec::new() };
        let on_disk = self.facts.files.get(&component.manifest_path());
        let written = on_disk.filter(|_| self.is_replaced(component, swap));
        let manifest = written.unwrap_or(&swap.after);
        let mut steps = Vec::new();
        if written.is_none() {
            steps.extend(self.renewals(Some(component)));
        }
        if !self.runs(component, swap) {
            steps.push(self.replace(component, manifest.clone(), true));
        }
        steps.extend(self.await_health(component, manifest));
        steps
    }

    fn renewals(&self, user: Option<Component>) -> Vec<Step> {
        let steps = self.attempt.renewal.as_ref().map(|renewal| {
            let validity = Duration::from_secs(renewal.validity_seconds);
            let policy = KeyPolicy { algorithm: renewal.algorithm, validity };
            renew::for_upgrade(&self.facts.certificates, user, policy)
        });
        steps.unwrap_or_default()
    }

    fn replace(&self, component: Component, manifest: SavedFile, must_differ: bool) -> Step {
        let running = self.facts.text(component.manifest_path()).map(StaticPod::parse);
        let running = running.and_then(Result::ok);
        let grace = grace(component, running.as_ref().and_then(|pod| pod.flag(DELAY_FLAG)));
        let socket = self.facts.socket.clone();
        let limit = self.upgrade.config.timeouts.upgrade_manifests;
        RolloutStep::ReplacePod { socket, component, manifest, grace, must_differ, limit }.into()
    }

    /// It is asked as the kubelet will ask it, and kill it if it says no.
    fn await_health(&self, component: Component, manifest: &SavedFile) -> Option<Step> {
        let url = StaticPod::parse(manifest.contents.expose()).ok()?.probe_url()?;
        let limit = self.upgrade.config.timeouts.control_plane_component_health_check;
        Some(HealthWait { program: component.name(), url, limit }.into())
    }

    fn await_api(&self) -> Step {
        let limit = self.upgrade.config.timeouts.control_plane_component_health_check;
        self.facts.access.step(ClusterStep::AwaitReady { limit })
    }

    fn on_node(&self, step: NodeStep) -> Step {
        self.facts.access.on_node(&self.facts.name, step)
    }

    fn recall(&self) -> Step {
        self.on_node(NodeStep::RecallAgent)
    }

    fn check_way_back(&self, component: Component, swap: &Swap) -> Result<(), String> {
        let member = self.facts.etcd.as_ref().filter(|_| component == Component::Etcd);
        match (member, tag_of(&swap.before), tag_of(&swap.after)) {
            (Some(member), Some(old), Some(new)) => etcd::check_way_back(&old, &new, member),
            _ => Ok(()),
        }
    }
}
