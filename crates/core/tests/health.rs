//! What `doctor` finds and fixes in states that lab hosts cannot be put in, or only slowly.
#![cfg(test)]

#[expect(dead_code, reason = "the other tests use the rest")]
mod support;
#[path = "support/view.rs"]
mod view;

use std::time::Duration;

use jiff::SignedDuration;
use kubetide_core::config::KeyAlgorithm;
use kubetide_core::etcd::split_brain::{Relation, SplitBrain};
use kubetide_core::etcd::{Health, LockState, MemberId, Port};
use kubetide_core::facts::{Machine, PairPaths, Runs, Runtime};
use kubetide_core::health::status::Status;
use kubetide_core::health::{self, ClusterView, EtcdView, HostView, KubeletAccess, MemberStats};
use kubetide_core::kube::CriSocket;
use kubetide_core::plan::{After, Plan};
use kubetide_core::planner::doctor::{self, DoctorFacts};
use kubetide_core::step::{
    FileStep, KeyPolicy, KubeletStep, RecoveryStep, RenewalStep, Step, Store,
};
use kubetide_core::{Code, Fact};
use view::{cluster, etcd};

fn fix_steps(view: &ClusterView) -> Vec<&'static str> {
    let plan =
        doctor::plan(&DoctorFacts { cluster: Fact::Known(view.clone()), ..DoctorFacts::default() });
    plan.tasks().iter().map(|task| task.step.summary().kind).collect()
}

#[test]
fn only_a_dead_voter_that_surely_has_no_node_is_removed() {
    let steps =
        ["watch-member", "lock", "save-snapshot", "remove-member", "unlock", "remove-api-endpoint"];
    assert_eq!(fix_steps(&cluster("VVv", 2)), steps);
    let blind = ClusterView { api: Fact::Unknown("down".into()), ..cluster("VVv", 2) };
    let (mut renamed, mut busy) = (cluster("VVv", 3), cluster("VVv", 2));
    etcd(&mut renamed).status.members[2].member.name = "other".into();
    etcd(&mut busy).status.lock = support::taken_lock();
    for view in [cluster("VVv", 3), cluster("VVV", 2), blind, renamed, busy] {
        assert_eq!(fix_steps(&view), [""; 0]);
    }
}

#[test]
fn a_learner_that_may_be_kubeadms_is_given_a_minute() {
    let mut view = cluster("VVVl", 3);
    assert_eq!(fix_steps(&view), ["watch-member", "lock", "remove-learner", "unlock"]);
    etcd(&mut view).watched.insert(MemberId(4), Duration::from_secs(61));
    etcd(&mut view).status.lock = LockState::Ours;
    assert_eq!(fix_steps(&view), ["remove-learner", "unlock"]);
}

/// Those members that are down have timed out, and connecting to them gave this.
fn timed_out(members: &str, confirmed: bool, port: &Port) -> ClusterView {
    let mut view = cluster(members, members.len() as u8);
    let EtcdView { status, ports, .. } = etcd(&mut view);
    status.confirmed = confirmed;
    for probed in status.members.iter_mut().filter(|probed| probed.health != Health::Healthy) {
        probed.health = Health::timed_out(Duration::from_secs(10));
        ports.insert(probed.member.id, port.clone());
    }
    view
}

fn without_api(view: ClusterView) -> ClusterView {
    ClusterView { api: Fact::Unknown("timed out".into()), ..view }
}

/// Each finding about etcd, with its fix. `host` is the node that `doctor` runs on.
fn advice(view: ClusterView, host: &str) -> Vec<String> {
    let host = Fact::Known(HostView { name: host.parse().ok(), ..HostView::default() });
    let mut found = doctor::examine(&Fact::Known(view.allowing_for_timeouts()), &host);
    found.retain(|it| it.problem.summary.contains("etcd") && it.id != Code::ApiDown);
    found.retain(|it| it.id != Code::EvenVoters);
    let line =
        |it: health::Finding| format!("{}: {}", it.id.name(), it.problem.next.unwrap_or_default());
    found.into_iter().map(line).collect()
}

#[test]
fn a_slow_member_is_not_dead() {
    let (open, off) = (&Port::Open, &Port::Silent("no answer".into()));
    for view in [timed_out("v", false, open), without_api(timed_out("v", true, off))] {
        let status = Status::of(&view.clone().allowing_for_timeouts());
        assert_eq!((status.etcd.healthy, status.etcd.total), (1, 1));
        assert_eq!(advice(view, "cp1"), [""; 0]);
    }
    for members in ["v", "Vvv"] {
        assert_eq!(advice(without_api(timed_out(members, false, open)), "cp1"), ["unchecked: "]);
    }
    assert!(advice(without_api(timed_out("Vvv", false, off)), "cp1")[0].starts_with("quorum-lost"));
    let mut hung = without_api(timed_out("Vvv", false, open));
    etcd(&mut hung).status.members[0].health = Health::Failing("cannot reach a quorum".into());
    assert!(advice(hung, "cp1")[0].starts_with("quorum-lost"));

    let mut one_of_three = timed_out("VVv", true, open);
    assert!(Status::of(&one_of_three).nodes[2].etcd.as_ref().unwrap().reachable);
    assert!(advice(one_of_three.clone(), "cp1")[0].starts_with("unchecked: see whether its host"));
    let Fact::Known(api) = &mut one_of_three.api else { unreachable!() };
    api.nodes.pop();
    assert_eq!(fix_steps(&one_of_three), [""; 0]);
}

#[test]
fn only_members_that_run_and_could_have_a_quorum_get_more_time() {
    let (open, off) = (&Port::Open, &Port::Silent("no answer".into()));
    for (members, confirmed, port, expected) in [
        ("v", true, open, true),
        ("v", false, open, true),
        ("VVv", true, open, true),
        ("VVv", true, off, false),
        ("Vv", false, off, false),
        ("VVV", true, open, false),
    ] {
        let mut view = timed_out(members, confirmed, port);
        let EtcdView { status, ports, .. } = etcd(&mut view);
        assert_eq!(health::deserves_longer_timeout(status, ports), expected, "{members} {port:?}");
    }
}

#[test]
fn a_removal_is_advised_only_if_remove_would_do_it_from_here() {
    const DEAD: &str = "dead-voter: bring it back; or, if it is gone for good: kubetide remove cp3";
    let dead = |members| timed_out(members, true, &Port::Silent("no answer".into()));
    assert_eq!(advice(dead("VVv"), "cp1"), [DEAD]);
    assert_eq!(advice(without_api(dead("VVv")), "cp1"), [format!("{DEAD} --keep-node")]);

    let endpoint = Some(("198.18.0.3:6443".parse().unwrap(), None));
    for (view, host) in [
        (dead("VVv"), "cp3"),
        (dead("Vvv"), "cp1"),
        (cluster("V", 0), "w1"),
        (cluster("VVv", 2), "cp3"),
        (cluster("VVl", 2), "cp3"),
        (ClusterView { endpoint, ..cluster("VVv", 3) }, "cp1"),
    ] {
        let advice = advice(view, host);
        assert!(!advice.is_empty() && !advice.concat().contains("kubetide remove"), "{advice:?}");
    }
}

#[test]
fn how_many_failures_are_survived() {
    for (members, expected) in [
        ("V", 0),
        ("VV", 0),
        ("VVV", 1),
        ("VVv", 0),
        ("VVVl", 1),
        ("VVVV", 1),
        ("VVVVV", 2),
        ("VVVVv", 1),
    ] {
        assert_eq!(
            Status::of(&cluster(members, members.len() as u8)).survives,
            Some(expected),
            "{members}"
        );
    }
}

#[test]
fn a_small_host_with_a_wrong_clock_and_no_sandbox_image() {
    let host = HostView {
        name: "cp1".parse().ok(),
        machine: Machine { cpus: 1, forwards_ipv4: Fact::Known(true), ..Machine::default() },
        runtime: Fact::Known(Runtime {
            sandbox_image: "pause:1".parse().ok(),
            ..Runtime::default()
        }),
        has_sandbox_image: Some(false),
        api: Some(((support::address(1), 6443).into(), true)),
        clock_ahead: Some(SignedDuration::from_secs(-45)),
        ..HostView::default()
    };
    let found = DoctorFacts { host: Fact::Known(host), ..DoctorFacts::default() }.findings();
    let ids = Vec::from_iter(found.iter().map(|finding| finding.id.name()));
    assert_eq!(ids, ["cni-config-missing", "sandbox-image-missing", "clock-skew", "small-host"]);
}

#[test]
fn every_id_is_documented_with_its_severity() {
    let manual = include_str!("../../../docs/diagnosis.md");
    let (findings, others): (Vec<Code>, Vec<Code>) =
        Code::ALL.iter().partition(|it| **it <= Code::Unchecked);
    for code in others {
        let row = format!("| `{}` |", code.name());
        assert!(include_str!("../../../docs/commands.md").contains(&row), "{row}");
    }
    for id in findings {
        let is_its_row = |row: &str| {
            row.contains(&format!("`{}`", id.name()))
                && row.contains(&format!("| {} |", id.severity()))
        };
        assert!(manual.lines().any(is_its_row), "{}", id.name());
    }
}

#[test]
fn a_control_plane_may_be_disturbed_only_while_the_others_are_well() {
    let ready = |members| {
        let mut view = cluster(members, 3);
        let Fact::Known(api) = &mut view.api else { unreachable!() };
        api.nodes.iter_mut().for_each(|node| node.runs = Runs::HostNetwork);
        view
    };
    let (view, dead) = (ready("VVv"), "cp3".parse().unwrap());
    assert_eq!(ready("VVV").health_problem(None), None);
    assert_eq!(cluster("VVV", 3).health_problem(None).unwrap(), "the Node cp1 is not Ready");
    assert_eq!(view.health_problem(None).unwrap(), "the etcd member cp3 is unreachable: no answer");
    assert_eq!(view.health_problem(Some(&dead)), None);
    let blind = ClusterView { api: Fact::Unknown("down".into()), ..view };
    assert_eq!(blind.health_problem(Some(&dead)).unwrap(), "down");
}

#[test]
fn only_a_new_learner_of_another_tools_is_waited_for() {
    let mut view = cluster("VVVl", 3);
    etcd(&mut view).watched.insert(MemberId(4), Duration::ZERO);
    assert!(doctor::may_be_promoting(&view));
    let (mut old, mut ours) = (view.clone(), view);
    etcd(&mut old).watched.insert(MemberId(4), doctor::LEARNER_GRACE);
    let status = &mut etcd(&mut ours).status;
    status.joining = status.members[3].member.peer_urls.first().cloned();
    assert!(!doctor::may_be_promoting(&old) && !doctor::may_be_promoting(&ours));
}

#[test]
fn a_restart_is_refused_for_what_doctor_would_find_in_its_way() {
    let mut host = HostView { name: "cp1".parse().ok(), ..HostView::default() };
    host.machine.swap_on = Fact::Known(true);
    for (file, pod) in
        [("etcd.yaml", "etcd"), ("etcd.yaml.bak", "etcd"), ("a.yaml", "a"), ("a.old", "a")]
    {
        let text =
            format!("{{kind: Pod, metadata: {{name: {pod}}}, spec: {{containers: [{{}}]}}}}");
        host.manifests.0.insert(file.into(), kubetide_core::Secret::new(text));
    }
    let obstacles = |steps: Vec<Step>| {
        let mut plan = Plan::default();
        plan.in_sequence(&After::START, "any", steps);
        let found = health::Restarts::of(&plan).obstacles(&plan, host.clone());
        Vec::from_iter(found.iter().map(|finding| finding.id.name()))
    };
    let (path, contents) = (
        kubetide_core::kube::paths::KUBELET_CONFIG.into(),
        kubetide_core::Secret::new("failSwapOn: false"),
    );
    let fix = Step::from(FileStep::Write { path, mode: 0o600, contents });
    assert_eq!(obstacles(vec![fix.clone()]), [""; 0]);
    assert_eq!(obstacles(vec![KubeletStep::Restart.into()]), ["swap", "static-pod-shadowed"]);
    assert_eq!(obstacles(vec![fix, KubeletStep::Restart.into()]), ["static-pod-shadowed"]);
}

#[test]
fn either_side_names_a_split_brain_and_a_stale_host_advises_no_removal() {
    let split = |other| {
        let addresses = [support::address(3)].into();
        let split_brain = Some(SplitBrain { cluster: support::CLUSTER, other, addresses });
        ClusterView { split_brain, ..timed_out("VVv", true, &Port::Silent("no answer".into())) }
    };
    for other in [Relation::Successor, Relation::Unknown, Relation::Predecessor] {
        let found = doctor::examine(&Fact::Known(split(other)), &Fact::Absent);
        assert_eq!(found[0].id, Code::SplitBrain);
        assert_eq!(found.len() == 1, other != Relation::Predecessor);
        assert_eq!(Status::of(&split(other)).split_brain.as_ref(), Some(&found[0].problem));
    }
}

#[test]
fn status_has_etcds_alarms() {
    let (mut view, alarms) = (cluster("VVV", 3), vec!["memberID:2 alarm:NOSPACE".to_owned()]);
    etcd(&mut view)
        .stats
        .insert(MemberId(2), MemberStats { alarms: alarms.clone(), ..Default::default() });
    assert_eq!(Status::of(&view).alarms, alarms);
}

#[test]
fn a_damaged_key_or_a_full_disk_is_found_and_blocks_a_restart_that_would_not_fix_it() {
    let pair = |name| PairPaths::new("/pki".as_ref(), name);
    let place = Step::from(RecoveryStep::StopControlPlane(CriSocket::containerd()));
    let (store, issuer, policy) = (
        Store::Files(pair("apiserver")),
        pair("ca"),
        KeyPolicy {
            algorithm: KeyAlgorithm::Rsa2048,
            validity: std::time::Duration::from_hours(8760),
        },
    );
    let renew = Step::from(RenewalStep::Sign { store, issuer, policy });
    let obstacles = |host: &HostView, steps: &[&Step]| {
        let mut plan = Plan::default();
        plan.in_sequence(&After::START, "any", steps.iter().copied().cloned());
        Vec::from_iter(
            health::Restarts::of(&plan).obstacles(&plan, host.clone()).iter().map(|it| it.id),
        )
    };
    let mut host = HostView { name: "cp1".parse().ok(), ..HostView::default() };
    host.damaged_keys.insert("/pki/etcd/ca.key".into(), "it is cut short".into());
    let found = doctor::examine(&Fact::Absent, &Fact::Known(host.clone()));
    assert_eq!((found[0].id, obstacles(&host, &[&place])), (Code::CertificateDamaged, vec![]));

    host.damaged_keys.insert(pair("apiserver").key, "it is cut short".into());
    assert_eq!(obstacles(&host, &[&place]), [Code::CertificateDamaged]);
    host.free_bytes.insert("/etc/kubernetes/manifests".into(), 4096);
    assert_eq!(obstacles(&host, &[&renew, &place]), [Code::DiskFull]);
}

#[test]
fn a_node_that_the_api_does_not_serve_is_found_on_that_node() {
    for (access, expected) in [
        (KubeletAccess::Rejected("401".into()), Code::CredentialRejected),
        (KubeletAccess::NoNode, Code::NodeMissing),
        (KubeletAccess::Unreachable("no route".into()), Code::ApiDown),
    ] {
        let host = HostView {
            name: "w1".parse().ok(),
            kubelet_access: Some(access),
            ..HostView::default()
        };
        assert_eq!(doctor::examine(&Fact::Absent, &Fact::Known(host))[0].id, expected);
    }
}

#[test]
fn etcd_that_is_half_way_to_another_minor_release_is_found() {
    let with = |versions: [&str; 3]| {
        let mut view = cluster("VVV", 3);
        let stats =
            versions.map(|it| MemberStats { version: it.parse().ok(), ..MemberStats::default() });
        etcd(&mut view).stats = (1..).map(MemberId).zip(stats).collect();
        advice(view, "cp1")
    };
    assert_eq!(with(["3.5.21", "3.5.26", "3.5.26"]), [""; 0]);
    let expected = "etcd-version-skew: on cp1, cp2, one at a time: kubetide upgrade node";
    assert_eq!(with(["3.5.26", "3.5.26", "3.6.5"]), [expected]);
}

#[test]
fn a_floating_address_that_calico_took_for_a_nodes_is_found() {
    let mut view = cluster("hhh", 3);
    view.endpoint = Some(("[fd00::100]:6443".parse().unwrap(), None));
    let is_found = |view: &ClusterView| {
        doctor::examine(&Fact::Known(view.clone()), &Fact::Absent)
            .iter()
            .any(|it| it.id == Code::CalicoAddress)
    };
    assert!(!is_found(&view));
    let Fact::Known(api) = &mut view.api else { panic!("the API is down") };
    api.nodes[0].annotations.insert("projectcalico.org/IPv6Address".into(), "fd00::100/128".into());
    assert!(is_found(&view));
}

#[test]
fn a_cgroup_controller_that_is_off_is_named() {
    let cgroup_controllers = Fact::Known(["cpu", "cpuset", "io", "pids"].map(String::from).into());
    let problem = kubetide_core::health::checks::cgroup_controllers(&Machine {
        cgroup_controllers,
        ..Machine::default()
    });
    assert!(problem.unwrap().summary.ends_with("that are off: memory"));
}
