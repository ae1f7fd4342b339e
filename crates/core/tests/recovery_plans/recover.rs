use insta::assert_snapshot;
use kubetide_core::Secret;
use kubetide_core::etcd::Port;
use kubetide_core::facts::Pod;
use kubetide_core::kube::CriSocket;
use kubetide_core::planner::recovery::recover::{self, RecoverFacts};
use kubetide_core::planner::recovery::{Disk, LocalState, RecoveredCluster, Room, superseded};
use kubetide_core::planner::remove::Traces;
use kubetide_core::state::recovery::HostState;
use kubetide_core::step::ClusterStep;

use super::*;

/// cp1, whose two peers do not answer.
fn survivor() -> RecoverFacts {
    let local = LocalState {
        now: now(),
        disk: Disk { member: data(OLD), ..Disk::default() },
        is_kubelet_active: true,
        running: Component::ALL.into(),
        others: vec![silent(2), silent(3)],
        ..LocalState::default()
    };
    RecoverFacts {
        local,
        node: config().node.name,
        api: config().api,
        socket: CriSocket::containerd(),
        endpoint: None,
        manifest: Secret::new(manifest(Component::Etcd)),
        is_parked: false,
        own: Some(member(1)),
        committed: Some(500),
        has_quorum: false,
        agent: None,
    }
}

fn first_plan() -> Plan {
    recover::plan(&words("cp2,cp3"), &survivor()).unwrap()
}

/// Stopped, with the new data waiting.
fn halfway() -> RecoverFacts {
    let mut facts = RecoverFacts { is_parked: true, committed: None, ..survivor() };
    let local = &mut facts.local;
    (local.is_kubelet_active, local.progress) = (false, rebuilt(&first_plan()));
    (local.disk.has_staging, local.disk.waiting) = (true, Some(NEW));
    local.running.clear();
    local.holds_peer_port = true;
    facts
}

fn back() -> RecoverFacts {
    let mut facts = survivor();
    let local = &mut facts.local;
    (local.progress, local.disk.member) = (rebuilt(&first_plan()), data(NEW));
    local.recovered_cluster = Some(RecoveredCluster {
        nodes: vec![node(1), node(2), node(3)],
        ..RecoveredCluster::default()
    });
    facts
}

fn run(mut facts: RecoverFacts, off: &str, change: impl FnOnce(&mut RecoverFacts)) -> String {
    change(&mut facts);
    show(recover::plan(&words(off), &facts), false)
}

#[test]
fn the_whole_plan() {
    let facts = RecoverFacts { endpoint: "198.18.0.2:6443".parse().ok(), ..survivor() };
    assert_snapshot!(show(recover::plan(&words("198.18.0.2,e3"), &facts), true));
}

#[test]
fn refusals() {
    let seen = |seen| run(survivor(), "cp3", |facts| facts.local.others[0].seen = seen);
    assert_snapshot!(cases([
        ("with quorum", run(survivor(), "cp2,cp3", |facts| facts.has_quorum = true)),
        ("cut off", run(survivor(), "", |_| ())),
        ("one named, one mistyped", run(survivor(), "cp2,cp33", |_| ())),
        ("a survivor that is ahead", seen(Reachability::Running(Some(501)))),
        ("a survivor that is level", seen(Reachability::Running(Some(500)))),
        ("one between two crashes", seen(Reachability::MayRestart)),
        (
            "named, yet running",
            run(survivor(), "cp2,cp3", |facts| facts.local.others[0].seen =
                Reachability::Running(None))
        ),
        (
            "nothing to compare with",
            run(survivor(), "cp3", |facts| {
                (facts.committed, facts.local.others[0].seen) =
                    (None, Reachability::Running(Some(1)));
            })
        ),
        ("no data", run(survivor(), "cp2,cp3", |facts| facts.local.disk.member = None)),
        (
            "a learner",
            run(survivor(), "cp2,cp3", |it| it.own = Some(Member { learner: true, ..member(1) }))
        ),
        ("the only member", run(survivor(), "", |facts| facts.local.others.clear())),
        ("the others are back before the swap", run(halfway(), "", |it| it.has_quorum = true)),
    ]));
}

#[test]
fn refused_connections_prove_nothing_of_members_that_could_have_a_quorum() {
    let with = |refusing: &[u8], off| {
        run(survivor(), off, |facts| {
            let seen = |it| {
                if refusing.contains(&it) { other(it, Reachability::Stopped) } else { silent(it) }
            };
            facts.local.others = Vec::from_iter((2..=5).map(seen));
        })
    };
    let refusal = with(&[2, 3, 4], "cp5");
    assert!(refusal.contains("cp4: it refuses every connection, but so may a firewall"));
    assert!(refusal.contains("something answers at cp2, cp3, cp4"), "{refusal}");
    assert!(!refusal.contains("--powered-off"), "{refusal}");
    assert!(with(&[2], "cp5").contains("--powered-off cp3,cp4,cp5"));
    assert!(!with(&[2], "cp2").contains("--powered-off"));
    for shown in [with(&[2, 3], "cp4,cp5"), with(&[2, 3, 4, 5], "cp2,cp3,cp4,cp5")] {
        assert!(shown.starts_with("record which members are lost"), "{shown}");
    }
    let pair = run(survivor(), "", |it| it.local.others = vec![other(2, Reachability::Stopped)]);
    assert!(pair.starts_with("refused: cp2 cannot be reached"), "{pair}");
}

/// As after a power cut: etcd does not answer, and its database has each member as it was added.
#[test]
fn members_that_the_disk_still_calls_learners_count_as_voters() {
    let stale = |machine| Member { name: String::new(), learner: true, ..member(machine) };
    let mut facts = RecoverFacts { own: Some(stale(1)), committed: None, ..survivor() };
    facts.local.others = Vec::from([2, 3].map(|it| Other { member: stale(it), ..silent(it) }));
    let plan = recover::plan(&words("198.18.0.2,198.18.0.3"), &facts).unwrap();
    assert!(plan.warnings.iter().any(|it| it.contains("whether its join finished")));
    assert!(run(facts, "cp2,cp3", |_| ()).contains("does not know every name"));
}

#[test]
fn a_second_run_goes_on_where_the_first_was_killed() {
    let after = |change: fn(&mut Disk)| run(halfway(), "cp2,cp3", |it| change(&mut it.local.disk));
    let unvouched = |facts: &mut RecoverFacts| {
        facts.local.progress.as_mut().unwrap().rebuilt = None;
    };
    assert_snapshot!(cases([
        ("while the new data was made", run(halfway(), "cp2,cp3", unvouched)),
        ("before the swap", after(|_| ())),
        (
            "the same, in a new run",
            run(halfway(), "cp2,cp3", |it| it.local.holds_peer_port = false)
        ),
        ("with the old data aside", after(|disk| (disk.member, disk.has_set_aside) = (None, true))),
        ("with the new data in place", after(|it| (it.member, it.waiting) = (data(NEW), None))),
        (
            "and someone has deleted the new data",
            after(|disk| *disk = Disk { has_set_aside: true, ..Disk::default() })
        ),
        ("before the API was back", run(back(), "", |facts| facts.local.recovered_cluster = None)),
        ("before the Nodes were deleted", run(back(), "", |_| ())),
        (
            "at the end",
            run(back(), "", |it| {
                it.local.recovered_cluster.as_mut().unwrap().nodes.truncate(1);
                (it.local.has_removed_endpoints, it.local.has_recorded) = (true, true);
            })
        ),
    ]));
}

#[test]
fn a_control_plane_that_has_joined_since_stays_in_the_service() {
    let mut facts = back();
    let nodes = &mut facts.local.recovered_cluster.as_mut().unwrap().nodes;
    let rejoined = nodes.iter_mut().find(|node| node.addresses.contains(&address(3))).unwrap();
    rejoined.created = Some(jiff::Timestamp::MAX);
    let plan = recover::plan(&[], &facts).unwrap();
    let Step::Cluster(_, ClusterStep::RemoveEndpoints(removal)) = &plan.round()[1].step else {
        panic!("it comes as soon as the API is back");
    };
    assert_eq!(removal.addresses, [address(2)].into());
}

#[test]
fn the_lost_api_servers_leases_are_deleted_in_the_new_etcd() {
    let plan = recover::plan(&[], &back()).unwrap();
    let Step::Cluster(_, ClusterStep::RemoveEndpoints(removal)) = &plan.round()[1].step else {
        panic!("it comes as soon as the API is back");
    };
    assert_eq!(removal.addresses, [address(2), address(3)].into());
    assert_eq!(removal.ready, [address(1)].into());
    assert_eq!(removal.etcd.as_ref().unwrap().hints, [EtcdUrl::client(address(1))].into());
}

#[test]
fn only_a_failure_before_the_new_etcd_serves_starts_the_old_member_again() {
    assert_snapshot!(show(Ok(recover::rollback(&halfway())), false));
    let mut moved = halfway();
    moved.local.disk.has_set_aside = true;
    let steps = |facts| show(Ok(recover::rollback(&facts)), false);
    let undone = steps(moved);
    assert!(
        undone.starts_with("put back the old data") && undone.ends_with(&steps(halfway())),
        "{undone}"
    );
    let mut served = back();
    served.local.disk.has_set_aside = true;
    assert_eq!(steps(served), "");
}

#[test]
fn a_node_stays_while_its_work_may_be_running() {
    let with = |host| {
        run(back(), "", |facts| {
            facts.local.progress.as_mut().unwrap().lost[0].host = host;
            let (name, controller) = ("db-0".into(), Some("StatefulSet".into()));
            let pods = vec![Pod { namespace: "shop".into(), name, controller, ..Pod::default() }];
            let traces = &mut facts.local.recovered_cluster.as_mut().unwrap().traces;
            traces.insert(node(2).name, Traces { pods, ..Traces::default() });
        })
    };
    assert_snapshot!(cases([
        ("off", with(HostState::Off)),
        ("only stopped", with(HostState::KubeletStopped)),
        ("with a kubelet", with(HostState::KubeletRunning)),
    ]));
}

#[test]
fn only_a_host_that_answers_at_every_port_is_seen_stopped() {
    let (closed, silent) = (|| Port::Closed, || Port::Silent("lost".into()));
    for (etcd, kubelet, expected) in [
        ([closed(), closed()], closed(), Reachability::Stopped),
        ([closed(), silent()], closed(), Reachability::Unreachable("lost".into())),
        ([closed(), closed()], silent(), Reachability::Unreachable("lost".into())),
        ([closed(), closed()], Port::Open, Reachability::MayRestart),
        ([silent(), Port::Open], closed(), Reachability::Running(None)),
    ] {
        assert_eq!(Reachability::from_ports(&etcd, &kubelet), expected);
    }
}

#[test]
fn progress_lapses_once_the_host_is_reset_or_the_cluster_has_grown() {
    let mut local = back().local;
    let progress = Recovery { kubelet_keys_created: Some(now()), ..local.progress.unwrap() };
    assert!(!local.disk.has_outlived(&progress, Some(now())));
    assert!(local.disk.has_outlived(&progress, None));
    local.disk.member.as_mut().unwrap().members = Some(vec![member(1), member(4)]);
    assert!(local.disk.has_outlived(&progress, Some(now())));
}

#[test]
fn the_new_manifest_neither_forces_nor_founds_a_cluster() {
    let by_hand = "- etcd\n    - --force-new-cluster\n    - --initial-cluster\n    - cp9=x\n";
    let text = manifest(Component::Etcd).replacen("- etcd\n", by_hand, 1);
    assert!(text.contains("cp9"));
    let facts = RecoverFacts { manifest: Secret::new(text), ..survivor() };
    let plan = recover::plan(&words("cp2,cp3"), &facts).unwrap();
    let text = written(&plan, Component::Etcd);
    assert!(!text.contains("force-new") && !text.contains("cp9"), "{text}");
    assert_eq!(text.matches("--initial-cluster=cp1=https://198.18.0.1:2380").count(), 1);
    assert!(text.contains("--initial-cluster-state=existing"));
}

#[test]
fn stored_progress_opens_whole() {
    let text = include_str!("../stored/recovery-1.json");
    let progress: Recovery = kubetide_core::state::decode("recovery-1.json", text).unwrap();
    let replaces = [OLD.cluster].into();
    assert_eq!(Some(Recovery { replaces, ..progress }), rebuilt(&first_plan()));
}

#[test]
fn the_new_etcd_says_which_cluster_it_replaces() {
    let plan = recover::plan(&[], &back()).unwrap();
    let Step::Recovery(RecoveryStep::Record(_, Some(record))) = &plan.round()[0].step else {
        panic!("it comes as soon as the API is back");
    };
    let stored = serde_json::from_str(include_str!("../stored/etcd-recovery-1.json")).unwrap();
    assert_eq!(*record, stored);
    assert_eq!((record.cluster, &record.replaces), (NEW.cluster, &[OLD.cluster].into()));
}

#[test]
fn a_superseded_control_plane_stops_all_but_etcd() {
    let stop = |is_active, running: &[Component]| {
        let running = running.iter().copied().collect();
        show(Ok(superseded::plan(&CriSocket::containerd(), is_active, &running)), false)
    };
    assert_eq!(
        stop(true, &Component::ALL),
        "stop the kubelet\nstop the API server and the controllers\n"
    );
    assert_eq!(stop(false, &[Component::Etcd]), "");
}

#[test]
fn a_disk_without_room_is_refused_before_the_member_stops() {
    let with = |free: u64, is_set_aside_elsewhere| {
        run(survivor(), "cp2,cp3", |facts| {
            facts.local.room = Room {
                free_for_data: Some(free * 1_000_000),
                free_for_set_aside: Some(1_000_000),
                free_for_files: None,
                is_set_aside_elsewhere,
                old_data_bytes: 300_000_000,
                old_database_bytes: 100_000_000,
            };
        })
    };
    assert!(with(528, false).starts_with("record which members are lost"));
    assert!(with(527, false).starts_with("refused: /var/lib/etcd needs 528 MB"));
    assert!(with(528, true).starts_with("refused: /var/lib/kubetide/set-aside needs 30"));
}
