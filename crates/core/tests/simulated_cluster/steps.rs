//! What the steps that take no time do to the world.

use std::sync::Arc;

use kubetide_core::kube::{CORDONED_ANNOTATION, MEMBER_ANNOTATION};
use kubetide_core::step::{
    ClusterStep, EtcdStep, FileStep, KubeletStep, NodeStep, PodStep, RenewalStep, RolloutStep,
    StateStep, Step,
};

use crate::host::Host;
use crate::world::World;

pub fn apply(world: &mut World, host: usize, step: &Step) -> Result<(), String> {
    match step {
        Step::Node(_, name, step) => on_node(world, name.as_str(), step)?,
        Step::Cluster(_, ClusterStep::RemoveEndpoints(removal)) => {
            if !world.ready_apis().is_empty() {
                world.endpoints.retain(|address| !removal.addresses.contains(address));
            }
        }
        Step::Etcd(_, EtcdStep::SaveSnapshot) if !world.etcd.has_quorum() => {
            return Err("etcd has no quorum".into());
        }
        Step::Etcd(_, EtcdStep::SaveSnapshot) => {}
        Step::Etcd(_, EtcdStep::Watch { limit, .. }) => world.now += *limit,
        Step::Etcd(_, EtcdStep::MoveLeadership { from }) => {
            let etcd = &mut world.etcd;
            let successor = etcd.voters().find(|peer| peer.running && peer.id != *from);
            if etcd.leader == Some(*from) {
                etcd.leader = successor.map(|peer| peer.id);
            }
        }
        _ => on_host(&mut world.hosts[host], step),
    }
    Ok(())
}

fn on_host(host: &mut Host, step: &Step) {
    match step {
        Step::State(StateStep::WriteJournal(journal)) => {
            host.journal = Some(journal.clone().into())
        }
        Step::State(StateStep::Forget) => host.journal = None,
        Step::State(StateStep::BeginUpgrade(attempt) | StateStep::KeepEtcd(attempt)) => {
            host.attempt = Some(attempt.clone().into());
        }
        Step::State(StateStep::EndUpgrade) => host.attempt = None,
        Step::Rollout(RolloutStep::Save(rollout)) => host.rollout = Some(rollout.clone().into()),
        Step::Kubelet(KubeletStep::Stop) => host.kubelet.runs = false,
        Step::Kubelet(KubeletStep::Install(_)) => host.kubelet.has_new_binary = true,
        Step::Kubelet(KubeletStep::Restart) | Step::Rollout(RolloutStep::RestartKubelet { .. }) => {
            host.kubelet.restart();
        }
        Step::Pods(PodStep::Remove { pods, .. }) => host.remove_sandboxes(pods),
        Step::File(FileStep::CreateDir { .. }) | Step::Renewal(RenewalStep::Sign { .. }) => {}
        Step::File(FileStep::Write { path, contents, .. }) => host.write(path, contents.expose()),
        Step::File(FileStep::Discard { path }) => drop(host.take(path)),
        Step::File(FileStep::Delete { dir, entries, .. }) => {
            entries.iter().for_each(|entry| drop(host.take(&dir.join(entry))));
        }
        Step::File(FileStep::SetAside { dir, entries, to, .. }) => {
            for entry in entries {
                for (path, file) in host.take(&dir.join(entry)) {
                    let path = to.join(path.strip_prefix(dir).expect("it is below"));
                    Arc::make_mut(&mut host.files).insert(path, file);
                }
            }
        }
        other => panic!("the simulator does not know the step {other:?}"),
    }
}

fn on_node(world: &mut World, name: &str, step: &NodeStep) -> Result<(), String> {
    if world.ready_apis().is_empty() {
        return Err("no API server is ready".into());
    }
    let it = Arc::make_mut(&mut world.nodes)
        .get_mut(name)
        .map(Arc::make_mut)
        .expect("the cluster has had that name");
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
            NodeStep::ReleaseVip
            | NodeStep::AllowVip
            | NodeStep::AwaitHandOver
            | NodeStep::DeleteAgentEntry,
            _,
        ) => {
            panic!("the simulated cluster has no agents")
        }
        (NodeStep::DeleteLeftovers, _) => {
            it.traces.pods.clear();
            it.traces.has_lease = false;
        }
    }
    Ok(())
}
