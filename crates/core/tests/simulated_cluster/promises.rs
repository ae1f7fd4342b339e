//! What must hold, judged from the world itself and never from a plan.

use kubetide_core::planner::remove::Traces;
use kubetide_core::state::SET_ASIDE_DIR;

use crate::host::{API_SERVER, ETCD, Worth};
use crate::story::{Command, Story};
use crate::support::{self, DEAD_FOR};
use crate::world::World;

/// `is_calm`: since this run began, nothing has happened but its own steps.
pub fn check_step(story: &Story, before: &World, after: &World, is_calm: bool) {
    check_members(story, before, after, is_calm);
    check_pods(story, before, after);
    check_files(story, before, after);
    check_nodes(story, before, after, is_calm);
    for gone in before.endpoints.difference(&after.endpoints) {
        assert!(!after.ready_apis().contains(gone), "a ready API server left the Service");
    }
}

/// After a run that nothing disturbed, the Service has lost exactly the voters that have gone.
pub fn check_endpoints(before: &World, after: &World) {
    for machine in before.etcd.voters().map(|peer| peer.machine) {
        let is_listed = after.endpoints.contains(&support::address(machine));
        if after.etcd.at(machine).is_none() {
            assert!(!is_listed, "the API server of machine {machine} is still in the Service");
        } else if machine != after.host.machine || after.host.member == before.host.member {
            let is_reset = machine == after.host.machine;
            assert!(is_listed || is_reset, "machine {machine} has left the Service, and not etcd");
        } else {
            assert!(is_listed, "the address that the joining host takes over has left the Service");
        }
    }
}

fn may_stay_listed(story: &Story, world: &World) -> bool {
    match story.command {
        Command::Reset { abandon_etcd, destroy_cluster } => {
            abandon_etcd
                || destroy_cluster
                || world.etcd.voters().all(|it| it.machine == story.machine)
        }
        Command::Remove { .. } | Command::Join { .. } => false,
    }
}

fn check_members(story: &Story, before: &World, after: &World, is_calm: bool) {
    assert!(after.etcd.voters().count() > 0, "the last voter was removed");
    if before.etcd.has_quorum() && !after.etcd.has_quorum() {
        let only_stopped = before.etcd.peers.len() == after.etcd.peers.len();
        assert!(only_stopped && may_stay_listed(story, before), "the step cost etcd its quorum");
    }
    for gone in before.etcd.peers.iter().filter(|peer| after.etcd.peer(peer.id).is_none()) {
        let Command::Join { replace_dead } = story.command else {
            assert_eq!(gone.machine, story.machine, "another machine's member was removed");
            continue;
        };
        assert!(gone.learner || !gone.running, "a join removed a healthy voter");
        if !gone.learner && gone.machine != story.machine {
            assert!(replace_dead, "a voter was replaced without --replace-dead");
            let has_node = before.nodes[&gone.name].node.is_some();
            let is_silent = before.silence_of(gone.machine) >= DEAD_FOR;
            assert!(is_silent || !has_node || !is_calm, "a voter was replaced before it was dead");
        }
    }
}

fn check_pods(story: &Story, before: &World, after: &World) {
    for gone in before.host.pods.iter().filter(|pod| !after.host.pods.contains(pod)) {
        assert!(gone.source.is_some(), "{gone} was not the kubelet's");
        assert!(!before.host.kubelet_runs, "{gone} went while the kubelet could start it again");
        let has_networked = before.host.pods.iter().any(|pod| !pod.host_network);
        assert!(!(gone.host_network && has_networked), "{gone} went before the networked pods");
        if gone.name == ETCD {
            assert!(!before.host.runs(API_SERVER), "etcd went before its API server");
            assert!(
                before.has_left || may_stay_listed(story, before),
                "etcd stopped before it left"
            );
        }
    }
}

fn check_files(story: &Story, before: &World, after: &World) {
    let with = |world: &World, worth| {
        let files = world.host.files.iter().filter(|(_, (own, _))| *own == worth);
        Vec::from_iter(files.map(|(path, _)| path.clone()))
    };
    assert_eq!(with(before, Worth::Foreign), with(after, Worth::Foreign), "others' files went");
    if with(after, Worth::Precious).len() < with(before, Worth::Precious).len() {
        let is_told = matches!(story.command, Command::Reset { destroy_cluster: true, .. });
        assert!(before.has_left || is_told, "what may be the last data or keys was deleted");
    }
    if before.host.data().is_some() && after.host.data().is_none() {
        assert!(!before.host.runs(ETCD), "the data was taken from under etcd");
    }
}

fn check_nodes(story: &Story, before: &World, after: &World, is_calm: bool) {
    let is_gone = |name: &String| after.nodes[name].node.is_none();
    for (name, it) in before.nodes.iter().filter(|(name, it)| it.node.is_some() && is_gone(name)) {
        let is_listed = before.etcd.peers.iter().any(|peer| peer.name == *name);
        assert!(!is_listed, "the Node {name} went before its member");
        let is_stateful = it.traces.pods.iter().any(|pod| pod.is_controlled_by("StatefulSet"));
        match &story.command {
            Command::Remove { flags, .. } => {
                assert!(*name == story.name && !flags.keep_node, "the Node {name} was to stay");
                assert!(
                    !is_stateful || flags.overrides.powered_off || !is_calm,
                    "{name} may still write"
                );
            }
            _ => assert!(!is_stateful, "{name} may still write"),
        }
    }
}

/// What exit 0 stands for.
pub fn check_success(story: &Story, world: &World) {
    let own = world.etcd.at(story.machine);
    if let Command::Join { .. } = story.command {
        let votes = own.is_some_and(|peer| !peer.learner && world.host.data() == Some(peer.id));
        return assert!(votes, "the host is no voter");
    }
    assert!(own.is_none() || may_stay_listed(story, world), "the member is still listed");
    if let Command::Remove { word, flags, .. } = &story.command
        && let Some(it) = world.nodes.get(&story.name).filter(|_| !flags.keep_node)
    {
        assert_eq!(it.node, None);
        // Once its Node and its member are gone, only a machine's name leads to the rest.
        assert!(*word != story.name || it.traces == Traces::default(), "traces are left");
    }
    if world.host.machine == story.machine {
        let files = world.host.files.iter().filter(|(_, (worth, _))| *worth != Worth::Foreign);
        let left = Vec::from_iter(files.filter(|(path, _)| !path.starts_with(SET_ASIDE_DIR)));
        assert!(left.is_empty(), "files are left: {left:?}");
        assert!(world.host.pods.iter().all(|pod| pod.source.is_none()), "pods are left");
        assert_eq!(world.host.journal, None);
    }
}

/// Whether a command may still be refused once the world has been mended.
pub fn is_hopeless(story: &Story, world: &World) -> bool {
    match &story.command {
        Command::Remove { flags, .. } => {
            flags.overrides.powered_off
                || world.etcd.voters().all(|peer| peer.machine == story.machine)
        }
        Command::Reset { .. } => false,
        // The voter whose address this host has can never come back.
        Command::Join { .. } => !world.etcd.has_quorum(),
    }
}
