//! What each step does to the world. Only the real guard stands between a step and etcd.

use kubetide_core::etcd::Survey;
use kubetide_core::etcd::guard::{self, Verdict};
use kubetide_core::step::{
    CORDONED_ANNOTATION, ClusterStep, EtcdStep, FileStep, KubeletStep, MEMBER_ANNOTATION, NodeStep,
    PodStep, StateStep, Step,
};

use crate::etcd::Lock;
use crate::host::Worth;
use crate::story::Story;
use crate::world::World;

pub fn perform(world: &mut World, story: &Story, step: &Step) -> Result<(), String> {
    let host = &mut world.host;
    match step {
        Step::Etcd(_, step) => on_etcd(world, story, step)?,
        Step::Node(_, name, step) => on_node(world, name.as_str(), step)?,
        Step::Cluster(_, ClusterStep::RemoveEndpoints(removal)) => {
            if !world.ready_apis().is_empty() {
                world.endpoints.retain(|address| !removal.addresses.contains(address));
            }
        }
        Step::State(StateStep::WriteJournal(journal)) => host.journal = Some(*journal.clone()),
        Step::State(StateStep::Forget) => host.journal = None,
        Step::Kubelet(KubeletStep::Stop) => host.kubelet_runs = false,
        Step::Kubelet(KubeletStep::Restart) => host.kubelet_runs = true,
        Step::Pods(PodStep::Remove { pods, .. }) => host.pods.retain(|pod| !pods.contains(pod)),
        Step::File(FileStep::CreateDir { .. }) => {}
        Step::File(FileStep::Write { path, contents, .. }) => {
            host.files.insert(path.clone(), (Worth::Replaceable, contents.expose().into()));
        }
        Step::File(FileStep::Discard { path }) => drop(host.take(path)),
        Step::File(FileStep::Delete { dir, entries, .. }) => {
            entries.iter().for_each(|entry| drop(host.take(&dir.join(entry))));
        }
        Step::File(FileStep::SetAside { dir, entries, to, .. }) => {
            for entry in entries {
                for (path, file) in host.take(&dir.join(entry)) {
                    host.files.insert(to.join(path.strip_prefix(dir).expect("it is below")), file);
                }
            }
        }
        other => panic!("the simulator does not know the step {other:?}"),
    }
    world.settle();
    Ok(())
}

fn on_etcd(world: &mut World, story: &Story, step: &EtcdStep) -> Result<(), String> {
    let etcd = &mut world.etcd;
    match step {
        EtcdStep::Lock { .. } | EtcdStep::SaveSnapshot if !etcd.has_quorum() => {
            return Err("etcd has no quorum".into());
        }
        EtcdStep::SaveSnapshot => {}
        EtcdStep::Lock { .. } => {
            if etcd.lock == Lock::Rival {
                world.let_rival_finish(story.machine);
            }
            world.etcd.lock = Lock::Ours;
        }
        EtcdStep::Unlock => etcd.lock = Lock::Free,
        EtcdStep::MoveLeadership { from } => {
            let successor = etcd.voters().find(|peer| peer.running && peer.id != *from);
            if etcd.leader == Some(*from) {
                etcd.leader = successor.map(|peer| peer.id);
            }
        }
        EtcdStep::Watch { limit, .. } => world.now += *limit,
        EtcdStep::RemoveMember { id, only_if, .. } => {
            if is_cleared(world, |survey| guard::remove(survey, *id, *only_if))? {
                world.etcd.remove(*id);
            }
        }
        EtcdStep::AddLearner { peer_url } => {
            if is_cleared(world, |survey| guard::add_learner(survey, peer_url))? {
                world.etcd.joining = Some(peer_url.clone());
                world.etcd.add(story.machine);
            }
        }
        EtcdStep::Promote { peer_url } => {
            if is_cleared(world, |survey| guard::promote(survey, peer_url))? {
                let peers = world.etcd.peers.iter_mut();
                peers
                    .filter(|peer| peer.machine == story.machine)
                    .for_each(|it| it.learner = false);
                world.etcd.joining = None;
            }
        }
    }
    Ok(())
}

/// Whether the change is still to be made. Nothing moves during a step, so a wait runs out.
fn is_cleared(world: &World, judge: impl Fn(&Survey) -> Verdict) -> Result<bool, String> {
    let survey = world.etcd.survey();
    match judge(survey.known().filter(|survey| survey.confirmed).ok_or("etcd has no quorum")?) {
        Verdict::Done => Ok(false),
        Verdict::Wait(reason) => Err(reason),
        Verdict::Refuse(problem) => Err(problem.summary),
        Verdict::Go { through } => {
            let is_fit = world.etcd.voters().any(|peer| peer.id == through && peer.running);
            assert!(is_fit, "the change is sent to {through}, which cannot take it");
            Ok(true)
        }
    }
}

fn on_node(world: &mut World, name: &str, step: &NodeStep) -> Result<(), String> {
    if world.ready_apis().is_empty() {
        return Err("no API server is ready".into());
    }
    let it = world.nodes.get_mut(name).expect("the cluster has had that name");
    match (step, &mut it.node) {
        (NodeStep::Cordon, Some(node)) => {
            node.unschedulable = true;
            node.annotations.insert(CORDONED_ANNOTATION.into(), "true".into());
        }
        (NodeStep::Uncordon, Some(node)) => {
            node.unschedulable = false;
            node.annotations.remove(CORDONED_ANNOTATION);
        }
        (NodeStep::NoteMember(id), Some(node)) => {
            node.annotations.insert(MEMBER_ANNOTATION.into(), id.to_string());
        }
        (NodeStep::Cordon | NodeStep::Uncordon | NodeStep::NoteMember(_), None) => {}
        (NodeStep::Drain { .. }, _) if world.off_since.contains_key(&it.machine) => {
            return Err("its kubelet does not finish the evictions".into());
        }
        (NodeStep::Drain { pods, .. }, _) => it.traces.pods.retain(|pod| !pods.contains(pod)),
        (NodeStep::DeleteStatusEntry, _) => it.traces.has_status_entry = false,
        (NodeStep::Delete, node) => *node = None,
        (
            NodeStep::AskAgentAside
            | NodeStep::RecallAgent
            | NodeStep::AwaitHandOver
            | NodeStep::DeleteAgentEntry,
            _,
        ) => {
            panic!("the simulated cluster has no agents")
        }
        (NodeStep::DeleteRemains, _) => {
            it.traces.pods.clear();
            it.traces.has_lease = false;
        }
    }
    Ok(())
}
