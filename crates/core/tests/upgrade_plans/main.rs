//! The upgrade of one node: facts in, plans out.
#![cfg(test)]

mod next_release;
mod site;
#[allow(dead_code, reason = "it is shared with tests that use the rest")]
#[path = "../support/mod.rs"]
mod support;

use insta::assert_snapshot;
use kubetide_core::Fact;
use kubetide_core::codec::patch::Patches;
use kubetide_core::config::ManifestEdits;
use kubetide_core::etcd::{Health, LockState};
use kubetide_core::facts::Runs;
use kubetide_core::kube::{Component, Kind, ObjectRef, paths};
use kubetide_core::planner::upgrade::{UpgradeFacts, plan, rollback};
use kubetide_core::step::{Effect, FileStep, RolloutStep, StateStep, Step};
use site::{control_plane, edit, intent, live, manifest, perform, run, show, version};

const ALL: usize = usize::MAX;
const PINNED: &str = "etcd: {local: {imageTag: 3.5.21-0}}";

fn single() -> UpgradeFacts {
    control_plane("v1.33.4", &["3.5.21"], PINNED)
}

fn manifests(facts: &UpgradeFacts) -> [String; 4] {
    Component::ALL.map(|component| manifest(facts, component).to_owned())
}

#[test]
fn one_control_plane() {
    let (apply, mut facts) = (intent(Some("v1.34.8"), ""), single());
    assert_snapshot!(show(plan(&apply, &facts)));
    run(&apply, &mut facts, ALL);
    let fresh = control_plane("v1.34.8", &["3.5.21"], PINNED);
    assert_eq!(manifests(&facts), manifests(&fresh));
    for path in [paths::KUBELET_CONFIG, paths::KUBELET_INSTANCE_CONFIG] {
        assert_eq!(facts.node.text(path), fresh.node.text(path));
    }
    let flags = "KUBELET_KUBEADM_ARGS=\"--pod-infra-container-image=registry.k8s.io/pause:3.10\"\n";
    assert_eq!(facts.node.text(paths::KUBELET_FLAGS), Some(flags));
    run(&intent(Some("v1.35.1"), ""), &mut facts, ALL);
    assert_eq!(facts.node.text(paths::KUBELET_FLAGS), Some("KUBELET_KUBEADM_ARGS=\"\"\n"));
}

#[test]
fn a_run_that_is_killed_after_any_step_is_finished_or_undone() {
    let (apply, start) = (intent(Some("v1.34.3"), ""), single());
    let mut whole = start.clone();
    let (all, mut midway) = (run(&apply, &mut whole, ALL), start.clone());
    for (steps, step) in (1..).zip(&all) {
        perform(&mut midway, step);
        // The others leave nothing that the planner reads.
        let is_telling = match step {
            Step::File(FileStep::Write { path, .. }) => !path.starts_with(paths::TMP_DIR),
            Step::Pods(_) | Step::Backup(_) => false,
            other => other.summary().effect == Effect::Changes,
        };
        if !is_telling {
            continue;
        }
        let (mut killed, done) = (midway.clone(), &all[..steps]);
        site::set_lock(&mut killed, LockState::Free);
        killed.has_begun = false;

        let mut back = killed.clone();
        back.cluster = Fact::Unknown("connection refused".into());
        rollback(&apply, &back).tasks().iter().for_each(|task| perform(&mut back, &task.step));
        if killed.attempt.is_some() {
            let keeps = done.iter().any(|it| matches!(it, Step::State(StateStep::KeepEtcd(_))));
            assert_eq!(manifests(&back)[1..], manifests(&start)[1..], "after {steps}");
            assert_eq!(manifests(&back)[0], manifests(if keeps { &whole } else { &start })[0]);
            assert_eq!(back.attempt, None);
        }
        run(&apply, &mut killed, ALL);
        assert_eq!(manifests(&killed), manifests(&whole), "after {steps}");
        assert_eq!(live(&mut killed).objects, live(&mut whole).objects);
    }
}

#[test]
fn another_version_first_takes_a_killed_attempt_back() {
    let mut facts = single();
    let restarts = |it: &Step| matches!(it, Step::Rollout(RolloutStep::ReplacePod { .. }));
    let steps = run(&intent(Some("v1.34.9"), ""), &mut facts.clone(), ALL);
    run(&intent(Some("v1.34.9"), ""), &mut facts, steps.iter().rposition(restarts).unwrap());
    let other = intent(Some("v1.34.3"), "");
    assert_snapshot!(show(plan(&other, &facts)));
    run(&other, &mut facts, ALL);
    assert!(manifest(&facts, Component::ControllerManager).contains(":v1.34.3"));
}

#[test]
fn the_other_nodes_follow_and_the_last_takes_the_addons_along() {
    let mut facts = control_plane("v1.33.4", &["3.5.21"; 3], PINNED);
    let mentions_addons = |text: String| text.contains("[addon/");
    assert!(!mentions_addons(show(plan(&intent(Some("v1.34.3"), ""), &facts))));
    live(&mut facts).config.kubernetes_version = version("v1.34.3");
    for said in live(&mut facts).servers.values_mut().skip(1) {
        *said = Fact::Known(version("v1.34.3"));
    }
    assert!(mentions_addons(show(plan(&intent(None, ""), &facts))));

    let mut worker = facts.clone();
    (worker.node.api, worker.node.etcd) = (None, None);
    live(&mut worker).servers.clear();
    live(&mut worker).objects.clear();
    edit(
        &mut worker,
        paths::KUBELET_CONFIG,
        "cgroupDriver: systemd",
        "cgroupDriver: cgroupfs\nmaxPods: 7",
    );
    assert_snapshot!(show(plan(&intent(None, ""), &worker)));
    run(&intent(None, ""), &mut worker, ALL);
    assert!(worker.node.text(paths::KUBELET_CONFIG).unwrap().contains("cgroupDriver: cgroupfs"));

    *live(&mut facts).servers.values_mut().last().unwrap() = Fact::Unknown("no answer".into());
    assert!(!mentions_addons(show(plan(&intent(None, ""), &facts))));
}

#[test]
fn refusals() {
    type Fault = fn(&mut UpgradeFacts);
    let cases: [(&str, Fault); 11] = [
        ("v1.35.0", |_| {}),
        ("v1.38.0", |_| {}),
        ("v1.32.9", |_| {}),
        ("v1.34.0-rc.1", |_| {}),
        ("v1.34.3", |it| live(it).nodes[1].version = Some(version("v1.30.2"))),
        ("v1.34.3", |it| live(it).nodes[2].runs = Runs::None),
        ("v1.34.3", |it| {
            *live(it).servers.values_mut().last().unwrap() = Fact::Known(version("v1.32.5"));
        }),
        ("v1.34.3", |it| {
            let Fact::Known(status) = &mut it.node.etcd.as_mut().unwrap().status else { return };
            status.members[2].health = Health::Unreachable("no route".into());
        }),
        ("v1.34.3", |it| it.cluster = Fact::Unknown("connection refused".into())),
        ("v1.34.3", |it| it.backup = Fact::Unknown("a file cannot be read".into())),
        ("v1.34.3", |it| it.node.api = None),
    ];
    let refusal = |(to, fault): (&str, Fault)| {
        let mut facts = control_plane("v1.33.4", &["3.5.21"; 3], PINNED);
        fault(&mut facts);
        show(plan(&intent(Some(to), ""), &facts))
    };
    assert_snapshot!(cases.map(refusal).concat());
    for (to, is_allowed) in [("v1.32.9", false), ("v1.34.0-rc.1", true), ("v1.35.0", false)] {
        let planned = plan(&intent(Some(to), "allowRCUpgrades: true"), &single());
        assert_eq!(planned.is_ok(), is_allowed, "{to}");
        let forced = plan(&intent(Some(to), "forceUpgrade: true"), &single());
        assert_eq!(forced.is_ok(), to != "v1.35.0", "{to}");
    }
}

#[test]
fn edits_by_hand_are_shown_and_then_kept_or_dropped() {
    let (mut apply, mut facts) = (intent(Some("v1.34.3"), ""), single());
    for (old, new) in [
        ("--allow-privileged=true", "--audit-log-path\n    - /var/log/audit"),
        ("--authorization-mode=Node,RBAC", "--oidc-client-secret=hunter2"),
        ("cpu: 250m", "cpu: 1"),
        ("registry.k8s.io/", "mirror.test:5000/"),
        ("  volumes:\n", "  volumes:\n  - {name: scratch, emptyDir: {}}\n"),
        // None of these is an edit.
        ("metadata:\n", "metadata:\n  creationTimestamp: null\n"),
        ("failureThreshold: 24", "failureThreshold: 30"),
        ("    image:", "    env: [{name: HTTPS_PROXY, value: 'http://proxy.test'}]\n    image:"),
    ] {
        edit(&mut facts, Component::ApiServer.manifest_path(), old, new);
    }
    let added = kubetide_core::config::Arg::new("event-ttl", "2h");
    live(&mut facts).config.api_server.extra_args.push(added);
    assert_snapshot!(show(plan(&apply, &facts)));

    for (edits, is_kept) in [(ManifestEdits::Keep, true), (ManifestEdits::Drop, false)] {
        let mut facts = facts.clone();
        apply.edits = Some(edits);
        run(&apply, &mut facts, ALL);
        let text = manifest(&facts, Component::ApiServer);
        for own in ["--audit-log-path=/var/log/audit", "emptyDir", "mirror.test:5000/"] {
            assert_eq!(text.contains(own), is_kept, "{own} in {text}");
        }
        assert_eq!(text.contains("--allow-privileged"), !is_kept);
        for always in ["kube-apiserver:v1.34.3", "--event-ttl=2h", "proxy.test", "probe-port"] {
            assert!(text.contains(always), "no {always} in {text}");
        }
    }
}

#[test]
fn what_the_same_patches_made_is_no_edit() {
    let (mut apply, mut facts) = (intent(Some("v1.34.3"), ""), single());
    edit(&mut facts, Component::Scheduler.manifest_path(), "cpu: 100m", "cpu: 300m");
    assert!(plan(&apply, &facts).is_err());
    let patch = "spec: {containers: [{name: kube-scheduler, resources: {requests: {cpu: 300m}}}]}";
    let files = vec![("/p/kube-scheduler.yaml".into(), patch.into())];
    apply.config.patches.contents = Patches::read(files).unwrap().0;
    run(&apply, &mut facts, ALL);
    assert!(manifest(&facts, Component::Scheduler).contains("cpu: 300m"));
}

#[test]
fn the_place_of_etcds_data_is_never_dropped() {
    let (mut apply, mut facts) = (intent(Some("v1.34.3"), ""), single());
    edit(&mut facts, Component::Etcd.manifest_path(), "path: /var/lib/etcd", "path: /mnt/restored");
    apply.edits = Some(ManifestEdits::Drop);
    assert_snapshot!(show(plan(&apply, &facts)));
}

/// The etcd images that an upgrade to 1.34 starts on this host, in order, and its last warnings.
fn etcd_hops(etcds: &[&str], own: &str) -> (Vec<String>, Vec<String>) {
    let (apply, mut facts) = (intent(Some("v1.34.3"), own), control_plane("v1.33.4", etcds, ""));
    let tag = |step: &Step| match step {
        Step::Rollout(RolloutStep::ReplacePod { permit, manifest, .. })
            if permit.component() == Component::Etcd =>
        {
            let text = manifest.contents.expose();
            assert_eq!(text.contains("--experimental-"), text.contains("etcd:3.5"));
            Some(text.split_once("etcd:")?.1.lines().next()?.to_owned())
        }
        _ => None,
    };
    let steps = run(&apply, &mut facts, ALL);
    let hops: Vec<_> = steps.iter().filter_map(tag).collect();
    if hops.len() == 2 {
        let stored = steps.iter().position(|it| it.summary().text.starts_with("store v1.34.3"));
        assert!(stored.is_some() && stored < steps.iter().rposition(|it| tag(it).is_some()));
        assert_eq!(steps.iter().filter(|it| it.summary().kind == "prune-backups").count(), 1);
    }
    (hops, plan(&apply, &facts).unwrap().warnings)
}

#[test]
fn every_member_has_3_5_32_before_any_has_3_6() {
    for (etcds, expected, warning) in [
        (&["3.5.21"][..], &["3.5.32-0", "3.6.5-0"][..], None),
        (&["3.5.21", "3.5.21", "3.5.33"], &["3.5.32-0"], Some("upgrade cp2, and then")),
        (&["3.5.33", "3.5.32", "3.5.25"], &["3.5.33-0"], Some("upgrade cp3, and then")),
        (&["3.5.21", "3.5.32", "3.5.32"], &["3.5.32-0", "3.6.5-0"], Some("older on cp2, cp3")),
        (&["3.5.32", "3.6.5", "3.6.5"], &["3.6.5-0"], None),
        (&["3.6.9"], &["3.6.9-0"], None),
    ] {
        let (hops, warnings) = etcd_hops(etcds, "");
        assert_eq!(hops, expected, "{etcds:?}");
        assert_eq!(warnings.len(), usize::from(warning.is_some()), "{etcds:?}: {warnings:?}");
        assert!(warning.is_none_or(|it| warnings[0].contains(it)), "{warnings:?}");
    }
    assert_eq!(etcd_hops(&["3.5.21"], "etcdUpgrade: false").0, [""; 0]);

    let mut silent = control_plane("v1.33.4", &["3.5.32"; 3], "");
    silent.node.etcd.as_mut().unwrap().versions.pop_last();
    run(&intent(Some("v1.34.3"), ""), &mut silent, ALL);
    assert!(manifest(&silent, Component::Etcd).contains("etcd:3.5.32-0"));
}

#[test]
fn etcd_goes_back_only_while_its_data_is_of_the_old_release() {
    let apply = intent(Some("v1.34.3"), "");
    let start = control_plane("v1.33.4", &["3.5.32", "3.6.5", "3.6.5"], "");
    let keeps = |it: &Step| matches!(it, Step::State(StateStep::KeepEtcd(_)));
    let unproved = run(&apply, &mut start.clone(), ALL).iter().position(keeps).unwrap();
    let fate = |agreed: Option<&str>| {
        let mut facts = start.clone();
        run(&apply, &mut facts, unproved);
        facts.node.etcd.as_mut().unwrap().cluster_version = agreed.map(version);
        show(Ok(rollback(&apply, &facts)))
    };
    assert_snapshot!([Some("3.5.0"), Some("3.6.0"), None].map(fate).join("\n"));
}

/// Three members, killed once this one's stand-in is in place.
fn parked(to: &str) -> UpgradeFacts {
    let (apply, mut facts) = (intent(Some(to), ""), control_plane("v1.33.4", &["3.5.21"; 3], ""));
    let stops_etcd = |it: &Step| it.summary().text == "stop etcd";
    let steps = run(&apply, &mut facts.clone(), ALL).iter().position(stops_etcd).unwrap();
    run(&apply, &mut facts, steps + 1);
    site::set_lock(&mut facts, LockState::Free);
    facts
}

#[test]
fn a_second_run_checks_again_before_it_restarts_anything() {
    let mut facts = parked("v1.34.3");
    let refusal = |to, facts: &UpgradeFacts| show(plan(&intent(Some(to), ""), facts));
    assert!(refusal("v1.43.3", &facts).starts_with("refused: this kubetide does not know"));
    assert!(refusal("v1.35.0", &facts).starts_with("refused: v1.35.0 is more than one minor"));
    let Fact::Known(status) = &mut facts.node.etcd.as_mut().unwrap().status else { panic!() };
    status.members[2].health = Health::Unreachable("no route".into());
    for to in ["v1.34.3", "v1.34.4"] {
        assert!(refusal(to, &facts).starts_with("refused: stopping this member would cost"));
    }
}

#[test]
fn an_attempt_that_kubeadm_has_finished_is_never_taken_back() {
    for etcd in ["3.6.5", "3.5.32"] {
        let mut facts = control_plane("v1.34.3", &[etcd; 3], "");
        facts.attempt = parked("v1.34.3").attempt;
        let steps = run(&intent(Some("v1.35.1"), "etcdUpgrade: false"), &mut facts, ALL);
        for step in steps {
            if let Step::Rollout(RolloutStep::ReplacePod { manifest, .. }) = step {
                assert!(manifest.contents.expose().contains(":v1.35.1"), "with etcd {etcd}");
            }
        }
    }
}

#[test]
fn patches_reach_a_kept_kubelet_and_a_coredns_that_is_ahead() {
    let (mut apply, mut facts) = (intent(Some("v1.33.5"), ""), single());
    edit(&mut facts, paths::KUBELET_CONFIG, "kind:", "maxPods: 7\nkind:");
    live(&mut facts).kubelet.document["failCgroupV1"] = false.into();
    let dns = ObjectRef::system(Kind::Deployment, "coredns");
    let pod =
        |facts: &mut UpgradeFacts| live(facts).objects[&dns]["spec"]["template"]["spec"].clone();
    let image = "registry.k8s.io/coredns/coredns:v1.99.0";
    let deployment = live(&mut facts).objects.get_mut(&dns).unwrap();
    deployment["spec"]["template"]["spec"]["containers"][0]["image"] = image.into();
    let patches = [
        ("/p/kubeletconfiguration.yaml", "podPidsLimit: 9"),
        ("/p/corednsdeployment.yaml", "spec: {template: {spec: {priorityClassName: own}}}"),
    ];
    let files = patches.map(|(path, text)| (path.into(), text.into())).into();
    (apply.config.patches.contents, apply.edits) =
        (Patches::read(files).unwrap().0, Some(ManifestEdits::Keep));
    run(&apply, &mut facts, ALL);
    for line in ["maxPods: 7", "podPidsLimit: 9", "failCgroupV1: false"] {
        assert!(facts.node.text(paths::KUBELET_CONFIG).unwrap().contains(line), "{line}");
    }
    let pod = pod(&mut facts);
    assert_eq!([&pod["priorityClassName"], &pod["containers"][0]["image"]], ["own", image]);
}

#[test]
fn a_shells_proxy_may_not_capture_the_controllers() {
    let (apply, mut facts) = (intent(Some("v1.34.3"), ""), single());
    facts.profile.proxy_env.push(("https_proxy".into(), "http://proxy.test".into()));
    assert!(show(plan(&apply, &facts)).contains("to the proxy [HTTPProxy]"));
    facts.profile.proxy_env.push(("no_proxy".into(), "198.18.0.0/16".into()));
    assert!(plan(&apply, &facts).is_ok());
}
