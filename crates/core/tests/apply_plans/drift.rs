//! Control planes that differ from each other or from the configuration, and edits that `apply` cannot carry.

use kubetide_core::config::{ClusterConfig, InitConfig, Taint};
use kubetide_core::facts::{Machine, Manifests, StaticPod};
use kubetide_core::health::arguments;
use kubetide_core::health::drift::{self, ControlPlanes};
use kubetide_core::kube::Component;
use kubetide_core::render::{ControlPlaneNode, HostProfile, manifests};
use kubetide_core::{Code, Fact, Problem};

use crate::site::{Site, VIP, address, read, text};

const ENCRYPTED: &str = "apiServer:
  extraArgs: [{name: encryption-provider-config, value: /keys/all.yaml}]
  extraVolumes: [{name: keys, hostPath: /etc/keys, mountPath: /keys, readOnly: true}]";

fn config(more: &str) -> InitConfig {
    read(&text("cp1", VIP, &format!("kubernetesVersion: v1.34.3\n{more}"))).unwrap().fresh
}

fn stored() -> ClusterConfig {
    config("").cluster
}

fn rendered(name: &str, more: &str) -> Manifests {
    let InitConfig { cluster, mut node, timeouts, .. } = config(more);
    node.name = name.parse().unwrap();
    let (api, host) = ((address(name), 6443).into(), &HostProfile::default());
    let plane = ControlPlaneNode { cluster: &cluster, node: &node, api, timeouts: &timeouts, host };
    let pod = |it| StaticPod::parse(&manifests::control_plane(&plane, it, false).contents).unwrap();
    Component::ALL.map(|it| (it, pod(it))).into()
}

fn planes(configs: &[&str]) -> ControlPlanes {
    let names = ["cp1", "cp2", "cp3"].into_iter().zip(configs);
    names.map(|(name, more)| (name.parse().unwrap(), rendered(name, more))).collect()
}

#[test]
fn hosts_that_follow_the_configuration_do_not_differ() {
    let hosts = planes(&["", "", ""]);
    assert_eq!(drift::between(&hosts), [None, None]);
    assert_eq!(drift::manual_edits(&hosts, &stored()), []);
    let mut exported = stored();
    assert_eq!((drift::adopt(&mut exported, &hosts), exported), (Vec::new(), stored()));
}

#[test]
fn a_flag_added_by_hand_is_exported_and_no_host_joins_without_it() {
    let (hosts, mut exported) = (planes(&[ENCRYPTED, ENCRYPTED]), stored());
    drift::adopt(&mut exported, &hosts);
    assert_eq!(exported, config(ENCRYPTED).cluster);
    for hosts in [hosts, planes(&[ENCRYPTED, ""])] {
        let edits = drift::manual_edits(&hosts, &stored());
        assert_eq!(drift::unstored(&edits).unwrap().code, Code::ArgumentsNotStored);
        assert_eq!(drift::missed_by(&rendered("cp3", ""), &edits).len(), 1);
        assert_eq!(drift::missed_by(&rendered("cp3", ENCRYPTED), &edits), []);
    }
}

#[test]
fn only_a_difference_in_storage_or_access_is_an_error() {
    let verbose = "scheduler: {extraArgs: [{name: v, value: '4'}]}";
    let details = drift::between(&planes(&[ENCRYPTED, verbose, ""])).map(|it| it.unwrap().details);
    assert_eq!(
        details,
        [
            ["--encryption-provider-config of kube-apiserver: unset on cp2, cp3; one value on cp1"],
            ["--v of kube-scheduler: unset on cp1, cp3; one value on cp2"],
        ]
    );
}

#[test]
fn apply_is_no_success_while_the_control_planes_differ() {
    let mut site = Site::running("cp1 cp2 cp3");
    for name in ["cp1", "cp2", "cp3"] {
        site.host(name).manifests = rendered(name, ENCRYPTED);
    }
    assert!(
        site.apply("cp1 cp2 cp3", "", "").starts_with("warning: the control planes have arguments")
    );
    assert!(!site.apply("cp1 cp2 cp3", "", ENCRYPTED).contains("warning"));
    site.host("cp3").manifests = rendered("cp3", "");
    for (name, digest) in [("cp1", "a"), ("cp2", "b")] {
        site.host(name).shared_files.insert("encryption configuration".into(), digest.into());
    }
    let shown = site.apply("cp1 cp2 cp3", "", "");
    assert!(shown.contains("fails: the API servers differ"), "{shown}");
    assert!(shown.contains("fails: the control planes do not have the same encryption"), "{shown}");
}

#[test]
fn an_argument_that_cannot_work_on_this_host_is_named() {
    let machine = Machine { addresses: Fact::Known(vec![address("cp2")]), ..Machine::default() };
    let summaries = |more: &str| {
        let (own, api) = (rendered("cp2", more), address("cp2"));
        let found = [
            arguments::cannot_listen(&own, &machine, api),
            arguments::cannot_join(&own, &machine, api),
        ];
        Vec::from_iter(found.concat().into_iter().map(|it: Problem| it.summary))
    };
    assert_eq!(summaries(""), [""; 0]);
    for (more, expected) in [
        (
            "apiServer: {extraArgs: [{name: bind-address, value: 198.18.0.11}]}",
            "--bind-address of kube-apiserver has 198.18.0.11",
        ),
        (
            "etcd: {local: {extraArgs: [{name: advertise-client-urls, value: 'https://198.18.0.11:2379'}]}}",
            "--advertise-client-urls of etcd has",
        ),
        (
            "etcd: {local: {extraArgs: [{name: name, value: first}]}}",
            "etcd's --name or --initial-cluster is fixed",
        ),
    ] {
        assert!(summaries(more).concat().starts_with(expected), "{:?}", summaries(more));
    }
    let files = |more: &str| {
        let all = rendered("cp2", more)
            .into_iter()
            .flat_map(|(it, pod)| arguments::input_files(it, &pod));
        Vec::from_iter(all.map(|file| file.as_missing().summary))
    };
    assert_eq!(files(""), [""; 0]);
    assert!(files(ENCRYPTED).concat().ends_with("needs /etc/keys/all.yaml, which this host lacks"));
    let own_ca = files(
        "apiServer: {extraArgs: [{name: oidc-ca-file, value: /etc/kubernetes/pki/oidc/ca.crt}]}",
    );
    assert!(own_ca.concat().ends_with("oidc/ca.crt, which this host lacks"));
    let unmounted =
        files("apiServer: {extraArgs: [{name: audit-policy-file, value: /srv/a.yaml}]}");
    assert!(unmounted.concat().ends_with("names /srv/a.yaml, which its pod would not see"));
}

#[test]
fn an_edit_that_only_a_join_would_carry_is_refused_by_name() {
    let mut site = Site::running("cp1 w1");
    let joins = |fields: &str| {
        format!(
            "---\n{{apiVersion: kubeadm.k8s.io/v1beta4, kind: JoinConfiguration, nodeRegistration: {{{fields}}}}}"
        )
    };
    let (taint, arg) =
        ("taints: [{key: gpu, effect: NoSchedule}]", "kubeletExtraArgs: [{name: v, value: '2'}]");
    for (fields, expected) in
        [(taint, "w1: the Node lacks the taint gpu"), (arg, "w1: the kubelet lacks the file's --v")]
    {
        let shown = site.apply("cp1 w1", "", &joins(fields));
        assert!(shown.starts_with("refused") && shown.contains(expected), "{shown}");
        let for_new_hosts = format!("{fields}, ignorePreflightErrors: [NodeRegistration]");
        assert_eq!(site.apply("cp1 w1", "", &joins(&for_new_hosts)), "");
    }
    site.host("w1").kubelet_args.push("--v=2".into());
    let gpu = Taint { key: "gpu".into(), ..Taint::control_plane() };
    site.host("w1").registered_with = Some(
        [("taints".into(), gpu.to_string()), ("kubeletExtraArgs.v".into(), "2".into())].into(),
    );
    assert_eq!(
        site.apply("cp1 w1", "", &joins(&format!("{taint}, {arg}"))),
        "",
        "a startup taint may go"
    );
    site.node("w1").taints.push(gpu);
    let shown = site.apply("cp1 w1", "", &joins("taints: [], kubeletExtraArgs: []"));
    assert!(
        shown.contains("the Node has the taint gpu") && shown.contains("the kubelet has --v"),
        "{shown}"
    );
}
