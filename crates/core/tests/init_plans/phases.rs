//! Single phases, on a new host and on a running node.

use super::*;

#[test]
fn a_single_phase_does_its_own_work_and_no_other() {
    let expired_ca =
        || Case::fresh("").with_pair("ca", |pair| pair.certificate.not_after -= 9 * HOUR);
    let rootless = || {
        Case::fresh("")
            .with(|case| case.init = intent("", "featureGates: {RootlessControlPlane: true}"))
    };
    let mut text = String::new();
    for (phase, host, case) in [
        ("certs/apiserver", "no CA", Case::fresh("")),
        ("certs/apiserver", "an expired CA", expired_ca()),
        ("certs/front-proxy-ca", "an expired CA", expired_ca()),
        ("kubeconfig/admin", "a CA", Case::fresh("").with_pair("ca", |_| {})),
        ("control-plane", "an expired CA", expired_ca()),
        ("etcd", "the gate RootlessControlPlane", rootless()),
        ("kubelet-start", "nothing", Case::fresh("")),
        ("kubelet-finalize", "nothing", Case::fresh("")),
        ("certs", "everything", Case::finished()),
        ("control-plane", "everything", Case::finished()),
        ("kubelet-start", "everything", Case::finished()),
    ] {
        let outcome = case.phase(phase, None);
        let outcome =
            outcome.map_or_else(|refusal| format!("{}\n", refusal.0[0]), |plan| shown(&plan));
        writeln!(text, "# {phase}, on a host with {host}\n{outcome}").unwrap();
    }
    insta::assert_snapshot!(text);
}

#[test]
fn the_etcd_phase_never_turns_a_member_that_joined_into_a_new_cluster() {
    let mut case = Case::finished();
    let manifest =
        case.facts.setup.files.0.get_mut(Path::new("/etc/kubernetes/manifests/etcd.yaml")).unwrap();
    let joined =
        "--initial-cluster-state=existing\n    - --initial-cluster=cp0=https://192.0.2.10:2380,";
    *manifest = Secret::new(manifest.expose().replace("--initial-cluster=", joined));
    let plan = case.phase("etcd", None).unwrap();
    let Step::Rollout(RolloutStep::WriteManifest { manifest: SavedFile { contents, .. }, .. }) =
        &plan.tasks()[0].step
    else {
        panic!("{plan:?}")
    };
    assert!(
        ["state=existing", "cp0=https://192.0.2.10:2380,cp1="]
            .iter()
            .all(|it| contents.expose().contains(it))
    );
}

#[test]
fn the_kubelet_phase_keeps_the_address_that_was_pinned_for_the_agent() {
    let mut case = Case::finished();
    let flags = case.facts.setup.files.0.get_mut(Path::new(paths::KUBELET_FLAGS)).unwrap();
    *flags = Secret::new(flags.expose().replace("=\"", "=\"--node-ip=192.0.2.11 "));
    assert!(shown(&case.phase("kubelet-start", None).unwrap()).contains("kubeadm-flags.env"));
    case.facts.setup.has_agent = true;
    assert_eq!(
        shown(&case.phase("kubelet-start", None).unwrap()),
        " 0 [kubelet-start] start the kubelet\n"
    );
}

#[test]
fn the_addon_phase_updates_what_differs_and_keeps_the_users_choices() {
    let mut case = Case::finished();
    let groups = case.init.objects(&case.facts.setup.profile, "").unwrap();
    let objects = groups.iter().flat_map(|(.., objects)| objects);
    let mut live = LiveCluster {
        api: ApiAccess::file(paths::ADMIN_CONF),
        server: "192.0.2.100:6443".parse().unwrap(),
        ca_pem: String::new(),
        binder: None,
        objects: objects.map(|it| (it.reference(), it.value().clone())).collect(),
    };
    let [map, deployment] =
        [Kind::ConfigMap, Kind::Deployment].map(|kind| ObjectRef::system(kind, "coredns"));
    live.objects.get_mut(&map).unwrap()["data"]["Corefile"] = ".:53 { kubernetes mine }".into();
    live.objects.get_mut(&deployment).unwrap()["spec"]["replicas"] = 7.into();
    assert_eq!(shown(&case.phase("addon", Some(live.clone())).unwrap()), "");

    case.init = intent("", "dns: {imageTag: v9}");
    let plan = case.phase("addon", Some(live)).unwrap();
    let [task] = plan.tasks() else { panic!("{plan:?}") };
    let Step::Cluster(_, ClusterStep::Create { objects, update: true, .. }) = &task.step else {
        panic!("{plan:?}")
    };
    let [only] = &objects[..] else { panic!("{objects:?}") };
    assert_eq!((only.reference(), &only.value()["spec"]["replicas"]), (deployment, &7.into()));
}

/// The first of some control planes, whose manifests have been edited. `h` is a healthy member.
fn running(members: &str, old: &str, new: &str) -> Case {
    let mut case = Case::finished();
    let edited = |component: Component| {
        let text = case.facts.setup.files.get(component.manifest_path()).unwrap().replace(old, new);
        (component, SavedFile { mode: 0o600, contents: Secret::new(text) })
    };
    let manifests = Component::ALL.map(edited);
    let probed = members.chars().zip(1u8..).map(|(letter, machine)| Probed {
        member: support::member(MemberId(machine.into()), &format!("cp{machine}"), machine, false),
        health: if letter == 'h' { Health::Healthy } else { Health::Unreachable("off".into()) },
    });
    let status = Fact::Known(support::status(probed.collect()));
    let pod =
        RunningPod { container: ContainerId("c".into()), uid: "u".into(), is_stand_in: false };
    let node = NodeFacts {
        kubelet: case.facts.setup.kubelet.clone(),
        files: manifests.clone().map(|(component, file)| (component.manifest_path(), file)).into(),
        pods: Fact::Known(Component::ALL.map(|component| (component, pod.clone())).into()),
        etcd: Some(LocalMember::new(support::etcd_access(), Some(MemberId(1)), status)),
        ..NodeFacts::new(
            "cp1".parse().unwrap(),
            CriSocket::containerd(),
            Some(case.init.config.api),
        )
    };
    let (since, manifests) = (case.facts.setup.now, manifests.into());
    case.facts.setup.existing =
        Some(Existing { node, since, manifests, has_restarted: false, has_data: true });
    case
}

#[test]
fn a_phase_on_a_running_node_restarts_under_the_quorum_rule_and_keeps_a_copy() {
    let (count, moved) = ("--snapshot-count=10000", "path: /var/lib/etcd\n");
    let cases = [
        ("etcd/local", running("hhh", count, "--snapshot-count=7")),
        ("etcd/local", running("hh-", count, "--snapshot-count=7")),
        ("etcd/local", running("hh", count, "--snapshot-count=7")),
        ("etcd/local", running("h", moved, "path: /mnt/restored\n")),
        ("etcd/local", running("hh-", "metadata:\n", "metadata:\n  creationTimestamp: null\n")),
        ("control-plane", running("hh-", "--allow-privileged=true", "--audit-log-maxage=7")),
    ];
    let shown = cases.map(|(phase, case)| match case.phase(phase, None) {
        Ok(plan) => format!("# {phase}\n{}", shown(&plan)),
        Err(Refusal(problems)) => format!("# {phase}\nrefused: {}\n", problems[0]),
    });
    insta::assert_snapshot!(shown.join("\n"));
}

#[test]
fn a_phase_only_writes_on_a_stopped_node_and_never_takes_etcd_back_a_release() {
    let mut case = running("h", "--snapshot-count=10000", "--snapshot-count=7");
    let node = &mut case.facts.setup.existing.as_mut().unwrap().node;
    (node.kubelet, node.pods, node.has_agent) = (Fact::Absent, Fact::Absent, true);
    let plan = case.phase("etcd/local", None).unwrap();
    assert!(plan.tasks().iter().all(|it| it.step.summary().kind == "write-file"), "{plan:?}");

    let mut existing = running("h", "etcd:3.6.", "etcd:3.5.").facts.setup.existing.unwrap();
    existing.node.files = running("h", "", "").facts.setup.existing.unwrap().node.files;
    existing.has_restarted = true;
    let plan = existing.rollback();
    assert_eq!((plan.tasks().len(), plan.unchecked.len()), (0, 1));
}

#[test]
fn a_stale_member_id_does_not_count_this_member_among_the_others() {
    let mut case = running("hh-", "--snapshot-count=10000", "--snapshot-count=7");
    let node = &mut case.facts.setup.existing.as_mut().unwrap().node;
    node.etcd.as_mut().unwrap().own = Some(MemberId(99));
    assert_eq!(
        case.phase("etcd/local", None).unwrap_err().0[0].code,
        kubetide_core::Code::QuorumAtRisk
    );
}

#[test]
fn a_phase_names_the_kubelets_settings_that_go() {
    let mut case = Case::finished();
    case.facts.setup.membership.kubelet_keys_created = Some(Timestamp::UNIX_EPOCH);
    let file = case.facts.setup.files.0.get_mut(Path::new(paths::KUBELET_CONFIG)).unwrap();
    *file = Secret::new(format!("{}maxPods: 222\n", file.expose()));
    insta::assert_snapshot!(shown(&case.phase("kubelet-start", None).unwrap()));
}
