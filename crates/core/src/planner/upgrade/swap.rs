//! Puts an attempt's manifests in place, one component after another, or puts the old ones back.
//!
//! A component is judged by its running container and its own health endpoint. Its mirror pod is
//! seconds to a minute behind, and needs the very API server that is restarting.

use std::time::Duration;

use super::manifests::{tag_of, version_of};
use super::{CONTROL_PLANE, Upgrade, UpgradeFacts, etcd, skew};
use crate::etcd::LockState;
use crate::plan::{After, Plan, Task};
use crate::planner::renew;
use crate::planner::restart::{DELAY_FLAG, grace, has_heir};
use crate::render::manifests::{CONTROLLERS, Component, StaticPod};
use crate::state::SavedFile;
use crate::state::upgrade::{Attempt, Swap};
use crate::step::{
    ClusterStep, EtcdStep, HealthWait, KeyPolicy, NodeStep, PARKED_LABEL, RolloutStep, Step,
    UpgradeStep,
};
use crate::{Problem, Secret, yaml};

const BACK: &str = "roll-back";
/// They restart together, so that the API is away only once.
const STORE_AND_SERVER: [Component; 2] = [Component::Etcd, Component::ApiServer];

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
pub fn resume(
    mut plan: Plan,
    upgrade: &Upgrade,
    facts: &UpgradeFacts,
    attempt: &Attempt,
) -> Result<Plan, Problem> {
    let (node, version) = (Node { upgrade, facts, attempt }, &attempt.version);
    if plan.skips(CONTROL_PLANE) {
        return Err(Problem::new(format!("an upgrade to {version} did not finish"))
            .next("finish it first: run that command again"));
    }
    if node.is_overtaken() {
        plan.warnings.push(format!(
            "an upgrade to {version} did not finish, and is forgotten: the images have changed since"
        ));
        let steps = node.recall().into_iter().chain([UpgradeStep::End.into()]);
        plan.in_turn(&After::START, CONTROL_PLANE, steps);
        return Ok(plan);
    }
    lock(&mut plan, &After::START, facts, attempt);
    plan.look_again();
    let swaps = Component::ALL.into_iter().filter_map(|it| Some((it, attempt.swap(it)?)));
    let is_in_place = swaps.into_iter().all(|(component, swap)| node.runs(component, swap));
    let Some(other) = upgrade.config.version.as_ref().filter(|other| *other != version) else {
        return forward(&mut plan, upgrade, facts, attempt).map(|()| plan);
    };
    let old = attempt.swap(Component::ApiServer).and_then(|swap| version_of(&swap.before));
    let from = old.as_ref().filter(|_| !is_in_place).unwrap_or(version);
    skew::check(from, other)?;
    let fate = if is_in_place { "finished" } else { "taken back" };
    plan.warnings.push(format!(
        "an upgrade to {version} did not finish; it is {fate}, and then this node goes to {other}"
    ));
    match is_in_place {
        true => forward(&mut plan, upgrade, facts, attempt)?,
        false => {
            let steps = node.make_way(|component| node.is_touched(component))?;
            let end = plan.end();
            plan.in_turn(&end, BACK, steps);
            node.go_back(&mut plan)?;
        }
    }
    Ok(plan)
}

pub fn forward(
    plan: &mut Plan,
    upgrade: &Upgrade,
    facts: &UpgradeFacts,
    attempt: &Attempt,
) -> Result<(), Problem> {
    let node = Node { upgrade, facts, attempt };
    let is_due = |component| attempt.swap(component).is_some_and(|it| !node.runs(component, it));
    let stops_api = STORE_AND_SERVER.into_iter().any(is_due);
    let mut steps = node.make_way(is_due)?;
    // Certificates that need no restart follow the API server's, so that all expire together.
    let renews_etcd = upgrade.config.upgrades_etcd;
    let users = [None, Some(Component::ApiServer), Some(Component::Etcd)];
    if stops_api {
        let users = users.into_iter().filter(|user| renews_etcd || *user != Some(Component::Etcd));
        steps.extend(users.flat_map(|user| node.renewals(user)));
    }
    let due = Vec::from_iter(STORE_AND_SERVER.into_iter().filter(|it| is_due(*it)));
    steps.extend(node.restart(&due, |component, swap| node.next_manifest(component, swap)));
    steps.extend(node.await_next(Component::Etcd));
    if attempt.swap(Component::Etcd).is_some() {
        let mut rest = attempt.clone();
        rest.swaps.remove(&Component::Etcd.manifest_path());
        steps.push(UpgradeStep::KeepEtcd(Box::new(rest)).into());
    }
    steps.extend(node.await_next(Component::ApiServer));
    steps.push(node.await_api());
    let begun = plan.end();
    let served = plan.in_turn(&begun, CONTROL_PLANE, steps);
    for component in CONTROLLERS {
        let mut steps = Vec::new();
        if is_due(component) {
            steps.extend(node.renewals(Some(component)));
            steps.extend(node.restart(&[component], |it, swap| node.next_manifest(it, swap)));
        }
        steps.extend(node.await_next(component));
        plan.in_turn(&served, CONTROL_PLANE, steps);
    }
    let unlock = facts.etcd.as_ref().map(|member| member.access.step(EtcdStep::Unlock));
    let closing = node.recall().into_iter().chain([UpgradeStep::End.into()]).chain(unlock);
    let well = plan.end();
    plan.in_turn(&well, CONTROL_PLANE, closing);
    Ok(())
}

/// Puts back the manifests of an attempt that has not proved itself. Renewed certificates stay,
/// since the old programs can use them.
pub fn retreat(upgrade: &Upgrade, facts: &UpgradeFacts) -> Plan {
    let mut plan = Plan::default();
    let Some(attempt) = &facts.attempt else { return plan };
    if let Err(problem) = (Node { upgrade, facts, attempt }).go_back(&mut plan) {
        plan.unchecked.push(problem);
    }
    plan
}

struct Node<'a> {
    upgrade: &'a Upgrade,
    facts: &'a UpgradeFacts,
    attempt: &'a Attempt,
}

impl<'a> Node<'a> {
    /// Moves clients off this host, and refuses if etcd cannot spare it.
    fn make_way(&self, restarts: impl Fn(Component) -> bool) -> Result<Vec<Step>, Problem> {
        let (facts, mut steps) = (self.facts, Vec::new());
        let agents = facts.cluster.known().and_then(|live| live.agents.as_ref());
        if STORE_AND_SERVER.into_iter().any(&restarts) && has_heir(agents, &facts.name) {
            steps.extend(
                [NodeStep::AskAgentAside, NodeStep::AwaitHandOver].map(|it| self.on_node(it)),
            );
        }
        let Some(member) = facts.etcd.as_ref().filter(|_| restarts(Component::Etcd)) else {
            return Ok(steps);
        };
        // One that does not vote now costs nothing, and its restart may be what mends it.
        let own = member.survey.known().zip(member.own).and_then(|(survey, id)| survey.member(id));
        if let Some(own) = own.filter(|own| own.is_healthy_voter()) {
            etcd::check(member, true)?;
            let has_peers = member.survey.known().is_some_and(|survey| survey.voters().count() > 1);
            let hand_over = EtcdStep::MoveLeadership { from: own.member.id };
            steps.extend(has_peers.then(|| member.access.step(hand_over)));
        }
        Ok(steps)
    }

    fn go_back(&self, plan: &mut Plan) -> Result<(), Problem> {
        // If it cannot, the attempt stays on record, so that the next run goes on with it.
        self.check_way_back().map_err(|why| {
            Problem::new(format!("etcd is not rolled back: {why}"))
                .next("mend its manifest, and run this again; or: kubetide restore BACKUP")
        })?;
        // The controllers go first, since they may not be newer than their API server.
        let start = plan.end();
        for component in CONTROLLERS.into_iter().filter(|it| self.is_touched(*it)) {
            plan.in_turn(&start, BACK, self.restart(&[component], |_, swap| &swap.before));
        }
        let touched =
            Vec::from_iter(STORE_AND_SERVER.into_iter().filter(|it| self.is_touched(*it)));
        let mut steps = self.restart(&touched, |_, swap| &swap.before);
        let old =
            Component::ALL.into_iter().filter_map(|it| Some((it, &self.attempt.swap(it)?.before)));
        steps
            .extend(old.filter_map(|(component, manifest)| self.await_health(component, manifest)));
        steps.push(self.await_api());
        steps.extend(self.recall());
        steps.push(UpgradeStep::End.into());
        let controllers_are_back = plan.end();
        plan.in_turn(&controllers_are_back, BACK, steps);
        Ok(())
    }

    fn is_touched(&self, component: Component) -> bool {
        let on_disk = self.facts.files.get(&component.manifest_path());
        self.attempt.swap(component).is_some_and(|swap| on_disk != Some(&swap.before))
    }

    /// Whether kubeadm or a person has since put in an image that the attempt knows nothing of.
    fn is_overtaken(&self) -> bool {
        self.attempt.swaps.iter().any(|(path, swap)| {
            let on_disk = self.facts.files.get(path).and_then(tag_of);
            on_disk.is_some() && on_disk != tag_of(&swap.before) && on_disk != tag_of(&swap.after)
        })
    }

    /// Whether the kubelet has started a pod of the new manifest.
    fn runs(&self, component: Component, swap: &Swap) -> bool {
        self.written(component, swap).is_some()
            && self.facts.pods.get(&component).is_some_and(|uid| swap.old_pod.as_ref() != Some(uid))
    }

    /// The new manifest, if it is in place. Someone may have mended it since.
    fn written(&self, component: Component, swap: &Swap) -> Option<&'a SavedFile> {
        self.facts.files.get(&component.manifest_path()).filter(|file| {
            **file != swap.before
                && tag_of(file) == tag_of(&swap.after)
                && !file.contents.expose().contains(PARKED_LABEL)
        })
    }

    fn next_manifest(&self, component: Component, swap: &'a Swap) -> &'a SavedFile {
        self.written(component, swap).unwrap_or(&swap.after)
    }

    /// Stops these from the last to the first, and starts them in order.
    fn restart(
        &self,
        components: &[Component],
        manifest: impl Fn(Component, &'a Swap) -> &'a SavedFile,
    ) -> Vec<Step> {
        let swaps = components.iter().filter_map(|it| Some((*it, self.attempt.swap(*it)?)));
        let socket = || self.facts.socket.clone();
        let grace = |component, swap: &Swap| {
            let pod = StaticPod::parse(swap.before.contents.expose()).ok();
            grace(component, pod.as_ref().and_then(|pod| pod.flag(DELAY_FLAG)))
        };
        let parks = swaps.clone().rev().filter_map(|(component, swap)| {
            // etcd's data may no longer suit the old program.
            let like = self.written(component, swap).filter(|_| component == Component::Etcd);
            let (stand_in, grace) =
                (stand_in(like.unwrap_or(&swap.before))?, grace(component, swap));
            Some(RolloutStep::ParkPod { socket: socket(), component, stand_in, grace })
        });
        let starts = swaps.flat_map(|(component, swap)| {
            let uid = self.facts.pods.get(&component).or(swap.old_pod.as_ref()).cloned();
            let gone = uid.map(|uid| RolloutStep::AwaitPodGone { component, uid });
            gone.into_iter().chain([RolloutStep::ReplacePod {
                socket: socket(),
                component,
                manifest: manifest(component, swap).clone(),
                grace: grace(component, swap),
                must_differ: true,
                limit: self.upgrade.config.timeouts.upgrade_manifests,
            }])
        });
        parks.chain(starts).map(Step::from).collect()
    }

    fn await_next(&self, component: Component) -> Option<Step> {
        self.await_health(component, self.next_manifest(component, self.attempt.swap(component)?))
    }

    fn renewals(&self, user: Option<Component>) -> Vec<Step> {
        let steps = self.attempt.renewal.as_ref().map(|renewal| {
            let validity = Duration::from_secs(renewal.validity_seconds);
            let policy = KeyPolicy { algorithm: renewal.algorithm, validity };
            renew::for_upgrade(&self.facts.certificates, user, policy)
        });
        steps.unwrap_or_default()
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

    /// A run that was killed may have asked the agent aside.
    fn recall(&self) -> Option<Step> {
        self.facts.has_agent.then(|| self.on_node(NodeStep::RecallAgent))
    }

    fn check_way_back(&self) -> Result<(), String> {
        let swap = self.attempt.swap(Component::Etcd);
        let tags = swap.and_then(|swap| tag_of(&swap.before).zip(tag_of(&swap.after)));
        let on_disk = self.facts.files.get(&Component::Etcd.manifest_path()).and_then(tag_of);
        match (tags, &self.facts.etcd) {
            (Some((old, new)), Some(member)) if on_disk.as_ref() != Some(&old) => {
                etcd::check_way_back(&old, &new, member)
            }
            _ => Ok(()),
        }
    }
}

/// The same pod under another UID.
fn stand_in(like: &SavedFile) -> Option<SavedFile> {
    let stream = yaml::parse_stream("", like.contents.expose().as_bytes()).ok()?;
    let mut pod = stream.documents.into_iter().next()?.value;
    let labels = pod.pointer_mut("/metadata/labels")?.as_object_mut()?;
    labels.insert(PARKED_LABEL.into(), "true".into());
    Some(SavedFile { mode: like.mode, contents: Secret::new(yaml::to_string(&pod)) })
}
