//! What must hold, judged from the world itself and never from a plan.

use std::ffi::OsStr;
use std::sync::Arc;

use kubetide_core::kube::{Component, PARKED_LABEL};
use kubetide_core::planner::remove::Traces;
use kubetide_core::state::SET_ASIDE_DIR;

use crate::fixtures::{NEW_ETCD_ARGUMENT, NEW_ETCD_TAG};
use crate::host::{Host, Worth};
use crate::scenario::{Command, Operation, ResetFlag, Restart};
use crate::support::{self, DEAD_FOR};
use crate::world::World;

/// `is_calm`: since this run began, nothing has happened but its own steps. Quorum is judged
/// in [`crate::quorum`].
pub fn check_step(operation: &Operation, before: &World, after: &World, is_calm: bool) {
    check_members(operation, before, after, is_calm);
    let (old, new) = (&before.hosts[operation.host], &after.hosts[operation.host]);
    // Most steps leave most of the world alone, and comparing it would take most of the time.
    let is_removed = |it| old.kubelet.pod(it).has_sandbox && !new.kubelet.pod(it).has_sandbox;
    if !Arc::ptr_eq(&old.pods, &new.pods) || Component::ALL.into_iter().any(is_removed) {
        check_pods(operation, before, new);
    }
    if !Arc::ptr_eq(&old.files, &new.files) {
        check_files(operation, old, new);
    }
    if !Arc::ptr_eq(&before.nodes, &after.nodes) {
        check_nodes(operation, before, after, is_calm);
    }
    for gone in before.endpoints.difference(&after.endpoints) {
        assert!(!after.ready_apis().contains(gone), "a ready API server left the Service");
    }
}

/// After a single run that nothing disturbed, the Service has lost exactly the voters that have gone.
pub fn check_endpoints(before: &World, after: &World) {
    for machine in before.etcd.voters().map(|peer| peer.machine) {
        let is_listed = after.endpoints.contains(&support::address(machine));
        if after.etcd.at(machine).is_none() {
            assert!(!is_listed, "the API server of machine {machine} is still in the Service");
        } else if machine != after.hosts[0].machine
            || after.hosts[0].member == before.hosts[0].member
        {
            let is_reset = machine == after.hosts[0].machine;
            assert!(is_listed || is_reset, "machine {machine} has left the Service, and not etcd");
        } else {
            assert!(is_listed, "the address that the joining host takes over has left the Service");
        }
    }
}

fn may_stay_listed(operation: &Operation, world: &World) -> bool {
    let Command::Reset(flag) = operation.command else { return false };
    flag.is_some() || world.etcd.voters().all(|it| it.machine == operation.machine)
}

fn check_members(operation: &Operation, before: &World, after: &World, is_calm: bool) {
    assert!(after.etcd.voters().count() > 0, "the last voter was removed");
    for gone in before.etcd.peers.iter().filter(|peer| after.etcd.peer(peer.id).is_none()) {
        let Command::Join { replace_dead } = operation.command else {
            assert_eq!(gone.machine, operation.machine, "another machine's member was removed");
            continue;
        };
        assert!(gone.learner || !gone.running, "a join removed a healthy voter");
        if !gone.learner && gone.machine != operation.machine {
            assert!(replace_dead, "a voter was replaced without --replace-dead");
            let has_node = before.nodes.get(&gone.name).is_some_and(|it| it.node.is_some());
            let is_silent = before.silence_of(gone.machine) >= DEAD_FOR;
            assert!(is_silent || !has_node || !is_calm, "a voter was replaced before it was dead");
        }
    }
}

fn check_pods(operation: &Operation, before: &World, after: &Host) {
    let host = &before.hosts[operation.host];
    let (pods, left) = (host.sandboxes(), after.sandboxes());
    for gone in pods.iter().filter(|pod| !left.contains(pod)) {
        assert!(gone.source.is_some(), "{gone} was not the kubelet's");
        assert!(!host.kubelet.runs, "{gone} went while the kubelet could start it again");
        let has_networked = pods.iter().any(|pod| !pod.host_network);
        assert!(!(gone.host_network && has_networked), "{gone} went before the networked pods");
        if gone.name == Component::Etcd.name() {
            let has_api_server = host.kubelet.pod(Component::ApiServer).has_sandbox;
            assert!(!has_api_server, "etcd went before its API server");
            assert!(
                host.has_left || may_stay_listed(operation, before),
                "etcd stopped before it left"
            );
        }
    }
}

fn check_files(operation: &Operation, before: &Host, after: &Host) {
    fn with(host: &Host, worth: Worth) -> Vec<&OsStr> {
        let files = host.files.iter().filter(|(_, (own, _))| *own == worth);
        files.map(|(path, _)| path.as_os_str()).collect()
    }
    assert_eq!(with(before, Worth::Foreign), with(after, Worth::Foreign), "others' files went");
    if with(after, Worth::Precious).len() < with(before, Worth::Precious).len() {
        let is_told = operation.has(ResetFlag::DestroyCluster);
        assert!(before.has_left || is_told, "what may be the last data or keys was deleted");
    }
    if before.data().is_some() && after.data().is_none() {
        let has_etcd = before.kubelet.pod(Component::Etcd).has_sandbox;
        assert!(!has_etcd, "the data was taken from under etcd");
    }
}

fn check_nodes(operation: &Operation, before: &World, after: &World, is_calm: bool) {
    let is_gone = |name: &String| after.nodes[name].node.is_none();
    for (name, it) in before.nodes.iter().filter(|(name, it)| it.node.is_some() && is_gone(name)) {
        let is_listed = before.etcd.peers.iter().any(|peer| peer.name == *name);
        assert!(!is_listed, "the Node {name} went before its member");
        let is_stateful = it.traces.pods.iter().any(|pod| pod.is_controlled_by("StatefulSet"));
        match &operation.command {
            Command::Remove { flags, .. } => {
                assert!(*name == operation.name && !flags.keep_node, "the Node {name} was to stay");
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
pub fn check_success(operation: &Operation, world: &World) {
    let (own, host) = (world.etcd.at(operation.machine), &world.hosts[operation.host]);
    if let Command::Restart(restart) = operation.command {
        return check_restarted(restart, host);
    }
    if let Command::Join { .. } = operation.command {
        let votes = own.is_some_and(|peer| !peer.learner && host.data() == Some(peer.id));
        return assert!(votes, "the host is no voter");
    }
    assert!(own.is_none() || may_stay_listed(operation, world), "the member is still listed");
    if let Command::Remove { word, flags, .. } = &operation.command
        && let Some(it) = world.nodes.get(&operation.name).filter(|_| !flags.keep_node)
    {
        assert_eq!(it.node, None);
        // Once its Node and its member are gone, only a machine's name leads to the rest.
        assert!(*word != operation.name || it.traces == Traces::default(), "traces are left");
    }
    if host.machine == operation.machine {
        let files = host.files.iter().filter(|(_, (worth, _))| *worth != Worth::Foreign);
        let left = Vec::from_iter(files.filter(|(path, _)| !path.starts_with(SET_ASIDE_DIR)));
        // A member that stays on the list keeps what it needs to come back.
        assert!(left.is_empty() || operation.has(ResetFlag::SkipEtcd), "files are left: {left:?}");
        assert!(host.sandboxes().iter().all(|pod| pod.source.is_none()), "pods are left");
        assert_eq!(host.journal, None);
    }
}

fn check_restarted(restart: Restart, host: &Host) {
    let manifest = |it| host.kubelet.pod(it).manifest.as_deref().unwrap_or_default();
    let is_parked = |it| manifest(it).contains(PARKED_LABEL);
    assert!(!Component::ALL.into_iter().any(is_parked), "a stand-in is left");
    let is_changed = match restart {
        Restart::Upgrade { .. } => manifest(Component::Etcd).contains(NEW_ETCD_TAG),
        Restart::Reconfigure | Restart::EtcdPhase => {
            manifest(Component::Etcd).contains(NEW_ETCD_ARGUMENT)
        }
        Restart::InstallKubelet => host.kubelet.is_new,
        // It leaves etcd running rather than cost the quorum.
        Restart::Renew => return,
    };
    assert!(is_changed, "the host is as it was");
}

/// Whether a change of membership may still be refused once the cluster has been repaired.
pub fn is_hopeless(operation: &Operation, world: &World) -> bool {
    match &operation.command {
        Command::Remove { flags, .. } => {
            flags.overrides.powered_off
                || world.etcd.voters().all(|peer| peer.machine == operation.machine)
        }
        Command::Reset(_) | Command::Restart(_) => false,
        // The voter whose address this host has can never come back.
        Command::Join { .. } => !world.etcd.has_quorum(),
    }
}
