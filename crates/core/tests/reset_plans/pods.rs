//! Pods, their network and their cgroups, under each state of the runtime.

use super::*;

#[test]
fn a_worker_whose_plugin_did_not_release_its_pods() {
    let mut host = Host::worker();
    let first = host.plan().unwrap();
    let Step::State(StateStep::WriteJournal(journal)) = &first.tasks()[0].step else {
        panic!("the evidence must be saved first");
    };
    host.facts.stored.journal.insert(*journal.clone()).done.insert(Once::PodNetworkAsked);
    host.facts.kubelet = Fact::Known(Unit { active: false, enabled: true });
    assert_snapshot!(host.shown());
}

#[test]
fn only_containerd_is_known_to_call_the_plugin_again() {
    use Retry::{ProvesNothing, Releases};
    for (name, socket, expected) in [
        (Some("containerd"), "/run/k3s/cri.sock", Releases),
        (Some("cri-o"), "/run/crio/crio.sock", ProvesNothing),
        (None, "/run/containerd/containerd.sock", Releases),
        (None, "/run/crio/crio.sock", ProvesNothing),
    ] {
        let mut host = Host::worker();
        host.layout_facts.sockets = vec![format!("unix://{socket}").parse().unwrap()];
        let runtime = name.map(|name| Runtime { name: name.into(), ..Runtime::default() });
        host.facts.runtime = Fact::from_result(runtime.ok_or("no answer"));
        let plan = host.plan().unwrap();
        let retries = plan.tasks().iter().filter_map(|task| match task.step {
            Step::Pods(PodStep::Remove { retry, .. }) => Some(retry),
            _ => None,
        });
        assert_eq!(Vec::from_iter(retries), [expected, Releases], "{name:?} at {socket}");
    }
}

#[test]
fn a_teardown_that_a_killed_run_asked_for_is_reported_to_the_end() {
    let journal_of = |host: &Host| match host.plan().unwrap().tasks()[0].step.clone() {
        Step::State(StateStep::WriteJournal(journal)) => *journal,
        _ => panic!("the evidence must be saved first"),
    };
    let mut host = Host::worker();
    let mut journal = journal_of(&host);
    let Intent::Reset(evidence) = &mut journal.intent else { panic!("it is a reset's") };
    evidence.asked_sandboxes.extend(["web-1", "released-1"].map(|id| SandboxId(id.into())));
    host.facts.stored.journal = Some(journal);
    host.facts.stored.journal = Some(journal_of(&host));
    host.facts.sandboxes = Fact::Known(Vec::new());
    assert!(host.shown().contains("did not release 1 pod (ns/web)"), "{}", host.shown());
}

#[test]
fn a_worker_whose_runtime_is_down() {
    let mut host = Host::worker();
    host.facts.sandboxes = Fact::Unknown("connection refused".into());
    host.facts.kubelet = Fact::Known(Unit { active: false, enabled: true });
    assert_snapshot!(host.shown());
}

/// `busy` is the one of `paths` that holds a process.
fn cgroups(paths: &[&str], busy: &str) -> Fact<Cgroups> {
    let entry = |path: &&str| (path.into(), (*path == busy).then_some(7).into_iter().collect());
    let names = paths.iter().filter_map(|path| path.rsplit('/').next());
    let slices = names.filter(|name| name.ends_with(".slice")).map(String::from).collect();
    Fact::Known(Cgroups { processes: paths.iter().map(entry).collect(), slices })
}

#[test]
fn the_pods_cgroups_go_after_the_pods_unless_they_hold_a_process() {
    let paths @ [top, idle, busy] = [
        "kubepods.slice",
        "kubepods.slice/kubepods-besteffort.slice",
        "kubepods.slice/kubepods-pod1.slice",
    ];
    let deletion = |tasks: &[kubetide_core::plan::Task]| {
        tasks.iter().find_map(|task| match &task.step {
            Step::Kubelet(KubeletStep::DeleteCgroups { paths, slices, .. }) => {
                Some((list(paths.iter().map(|path| path.display())), list(slices)))
            }
            _ => None,
        })
    };
    let (mut host, mut rounds) = (Host::worker(), Rounds::default());
    host.facts.kubelet = Fact::Known(Unit { active: false, enabled: true });
    host.facts.cgroups = cgroups(&paths, busy);
    let first = host.plan().unwrap();
    assert_eq!((deletion(first.round()), deletion(first.tasks()).unwrap().0), (None, top.into()));
    rounds.admit(&first).unwrap();

    host.facts.sandboxes = Fact::Known(Vec::new());
    let second = host.plan().unwrap();
    rounds.admit(&second).unwrap();
    assert_eq!(deletion(second.round()), Some((idle.into(), "kubepods-besteffort.slice".into())));

    let mut again = Host::clean();
    again.facts.cgroups = cgroups(&[top, busy], busy);
    assert!(again.plan().unwrap().is_empty());
    assert!(again.shown().starts_with(&format!("stays: the cgroup /{busy}, and those above it")));
    again.facts.cgroups = cgroups(&[top, busy], "");
    assert_eq!(deletion(again.plan().unwrap().tasks()).unwrap().0, top);
}

#[test]
fn a_process_that_outlives_its_removed_pod_is_killed_and_no_other() {
    let lost = "kubepods.slice/kubepods-pod0a_1b.slice/cri-containerd-2c.scope";
    let foreign = "kubepods.slice/kubepods-pod3d.slice";
    for (busy, expected) in [(lost, lost), (foreign, "")] {
        let mut host = Host::worker();
        host.facts.kubelet = Fact::Known(Unit { active: false, enabled: true });
        let Fact::Known(pods) = &mut host.facts.sandboxes else { panic!("it has no pods") };
        pods.retain(|pod| pod.is_kubelets());
        pods[0].labels.insert("io.kubernetes.pod.uid".into(), "0a-1b".into());
        let Step::State(StateStep::WriteJournal(journal)) =
            host.plan().unwrap().tasks()[0].step.clone()
        else {
            panic!("the evidence must be saved first");
        };
        (host.facts.stored.journal, host.facts.sandboxes) =
            (Some(*journal), Fact::Known(Vec::new()));
        let paths = ["kubepods.slice", "kubepods.slice/kubepods-pod0a_1b.slice", lost, foreign];
        host.facts.cgroups = cgroups(&paths, busy);
        let plan = host.plan().unwrap();
        let killed = plan.tasks().iter().find_map(|task| match &task.step {
            Step::Kubelet(KubeletStep::DeleteCgroups { kill, .. }) => {
                Some(list(kill.iter().map(|it| it.display())))
            }
            _ => None,
        });
        assert_eq!(killed.unwrap(), expected);
        assert_eq!(host.shown().contains("still holds a process"), busy == foreign);
    }
}

#[test]
fn the_cgroup_root_outlasts_the_kubelets_configuration() {
    let mut host = Host::clean();
    host.facts.cgroups = cgroups(&["site.slice/site-kubepods.slice"], "");
    assert_eq!(host.shown(), "", "it may be a nested cluster's");
    host.layout_facts.kubelet_config = serde_json::json!({"cgroupRoot": "/site"});
    let Step::State(StateStep::WriteJournal(journal)) =
        host.plan().unwrap().tasks()[0].step.clone()
    else {
        panic!("the evidence must be saved first");
    };
    (host.facts.stored.journal, host.layout_facts.kubelet_config) =
        (Some(*journal), Default::default());
    assert!(host.shown().contains("delete the pods' cgroups: /site.slice/site-kubepods.slice"));
}

#[test]
fn a_host_with_two_runtimes() {
    let mut host = Host::worker();
    host.layout_facts.sockets.push("unix:///var/run/crio/crio.sock".parse().unwrap());
    assert_snapshot!(host.shown());
}

#[test]
fn a_runtime_that_is_not_the_kubelets() {
    let mut host = Host::worker();
    let flag = "--container-runtime-endpoint=unix:///run/containerd/containerd.sock";
    host.layout_facts.kubelet_args.push(flag.into());
    host.reset.config.cri_socket = Some(CriSocket::containerd());
    assert!(host.plan().is_ok(), "/var/run is /run");
    host.reset.config.cri_socket = Some("unix:///var/run/crio/crio.sock".parse().unwrap());
    assert_snapshot!(host.shown());
}
