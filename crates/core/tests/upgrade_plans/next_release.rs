//! What the next release would not start with, and the way that etcd takes to it.

use kubetide_core::kube::{Kind, ObjectRef, paths};
use kubetide_core::planner::upgrade::{UpgradeFacts, plan};
use kubetide_core::step::{FileStep, PodStep, Step};

use crate::site::{control_plane, intent, live};
use crate::{ALL, edit, run, show};

fn verdict(to: Option<&str>, facts: &UpgradeFacts) -> String {
    show(plan(&intent(to, ""), facts))
}

#[test]
fn a_stop_over_is_spelt_like_the_last_tag_and_each_manifest_is_kept() {
    let mut facts = control_plane("v1.36.3", &["3.6.8"], "");
    let steps = run(&intent(Some("v1.37.0"), ""), &mut facts, ALL);
    let etcds = steps.iter().filter_map(|step| match step {
        Step::Pods(PodStep::Pull { image, .. }) => {
            Some(image.as_str().strip_prefix("registry.k8s.io/etcd:")?.to_owned())
        }
        Step::File(FileStep::Write { path, .. }) if path.starts_with(paths::TMP_DIR) => {
            Some(path.file_name()?.to_str()?.to_owned()).filter(|name| name.starts_with("etcd"))
        }
        _ => None,
    });
    let mut etcds = Vec::from_iter(etcds);
    etcds.sort();
    etcds.dedup();
    assert_eq!(etcds, ["3.6.11-0", "3.7.0-0", "etcd-3.6.11-0.yaml", "etcd.yaml"]);

    let elsewhere = "etcd: {local: {imageRepository: quay.io/coreos, imageTag: v3.6.5}}";
    let text = verdict(Some("v1.34.3"), &control_plane("v1.33.4", &["3.5.21"], elsewhere));
    assert!(text.contains("quay.io/coreos/etcd:v3.5.32"), "{text}");
}

#[test]
fn a_flag_that_etcd_has_dropped_is_named_before_its_first_step() {
    let with = |flag| format!("etcd: {{local: {{extraArgs: [{{name: {flag}, value: 'true'}}]}}}}");
    let text = verdict(Some("v1.34.3"), &control_plane("v1.33.4", &["3.5.21"], &with("enable-v2")));
    assert!(text.contains("no longer has --enable-v2 [EtcdArguments]"), "{text}");
    let flag = with("experimental-compact-hash-check-enabled");
    assert!(
        !verdict(Some("v1.34.3"), &control_plane("v1.33.4", &["3.5.21"], &flag))
            .contains("refused")
    );
    let text = verdict(Some("v1.37.0"), &control_plane("v1.36.3", &["3.6.8"], &flag));
    assert!(text.contains("no longer has --experimental-compact-hash-check-enabled"), "{text}");
}

#[test]
fn a_corefile_that_the_next_coredns_cannot_read_is_refused() {
    let mut facts = control_plane("v1.33.4", &["3.5.32"], "");
    let map = live(&mut facts).objects.get_mut(&ObjectRef::system(Kind::ConfigMap, "coredns"));
    map.unwrap()["data"]["Corefile"] = ".:53 {\n  proxy . 10.0.0.1\n}\n".into();
    assert!(
        verdict(Some("v1.34.3"), &facts).contains("the plugin proxy [CoreDNSUnsupportedPlugins]")
    );
    assert!(plan(&intent(Some("v1.34.3"), "skipPhases: [addon/coredns]"), &facts).is_ok());
}

#[test]
fn cgroup_v1_is_judged_on_workers_too_and_by_the_file_that_they_will_have() {
    let mut worker = control_plane("v1.34.3", &["3.6.5"], "");
    (worker.node.api, worker.node.etcd, worker.has_cgroup_v1) = (None, None, true);
    live(&mut worker).config.kubernetes_version = "v1.35.1".parse().unwrap();
    edit(&mut worker, paths::KUBELET_CONFIG, "kind:", "failCgroupV1: false\nkind:");
    assert!(verdict(None, &worker).contains("refuse it [SystemVerification]"));

    let mut by_flag = worker.clone();
    by_flag.kubelet_args = vec!["--fail-cgroupv1=false".into()];
    live(&mut worker).kubelet.document["failCgroupV1"] = false.into();
    for facts in [worker, by_flag] {
        assert!(!verdict(None, &facts).contains("refused"));
    }
}
