//! The orders and refusals of `apply` and `destroy`, and one node's reconfiguration.
#![cfg(test)]

mod day_two;
mod drift;
mod file;
mod node;
mod site;
mod upgrade;

use insta::assert_snapshot;
use kubetide_core::fleet::Stage;
use kubetide_core::kube::CaPin;
use kubetide_core::state::{Rollout, SavedFile};
use kubetide_core::{Code, Fact, Problem, Secret};
use site::{Site, VIP};

const FLAG: &str = "apiServer: {extraArgs: [{name: event-ttl, value: 2h}]}";

#[test]
fn creating() {
    let mut site = Site::blank();
    let fresh = site.apply("cp1 cp2 cp3 w1 w2", VIP, "");
    site.host("cp2").stage = Stage::Initializing;
    site.host("cp2").is_control_plane = true;
    site.host("w1").stage = Stage::Resetting;
    site.facts.unfit.insert(
        "w2".parse().unwrap(),
        vec![Problem::new(kubetide_core::Code::Unhealthy, "swap is on")],
    );
    let resumed = site.apply("cp1 cp2 cp3 w1 w2", VIP, "");
    assert_snapshot!([fresh, resumed, Site::blank().apply("cp1 cp2 cp3", "", "")].join("\n"));
}

#[test]
fn a_file_that_matches_has_no_steps() {
    let mut site = Site::running("cp1 cp2 cp3 w1");
    let kubelet = "---\n{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, \
        readOnlyPort: 0, syncFrequency: 0m, rotateCertificates: true}";
    for (own, more) in [("", ""), (VIP, "networking: {dnsDomain: cluster.local}"), ("", kubelet)] {
        assert_eq!(site.apply("cp1 cp2 cp3 w1", own, more), "");
    }
    let exported = kubetide_core::config::ClusterFile::export(site.cluster());
    assert_eq!(site.apply_text(&exported), "");
}

#[test]
fn replacing() {
    let mut site = Site::running("cp1 cp2 cp3 w1");
    let kept = site.apply("cp1 cp2 cp3 w2", "", "");
    site.prune = true;
    let all = site.apply("cp4 cp5 cp6 w2", "", "");
    site.kill("cp3");
    let dead_first = site.apply("cp1 cp4 cp5 w1", "", "");
    site.prune = false;
    assert_snapshot!([kept, all, dead_first, site.apply("cp1 cp2 cp4 w1", "", "")].join("\n"));
}

#[test]
fn a_host_that_was_installed_again_joins_and_founds_nothing() {
    let mut site = Site::running("cp1 cp2 cp3");
    site.kill("cp1");
    site.wipe("cp1");
    let rejoined = site.apply("cp1 cp2 cp3", "", "");
    site.facts.cluster = Fact::Unknown("cp2: etcd has no quorum".into());
    assert_snapshot!([rejoined, site.apply("cp1 cp2 cp3", VIP, "")].join("\n"));
}

#[test]
fn a_host_is_reset_only_if_it_is_the_one_that_left() {
    let mut site = Site::running("cp1 w1 w2 w3");
    site.prune = true;
    site.host("w1").ca = vec![CaPin::from_spki_der(b"another")];
    site.host("w2").name = "w9".parse().ok();
    site.cluster().nodes.retain(|node| node.name.as_str() != "w3");
    site.cluster().departures.insert("w3".parse().unwrap(), site::address("w3"));
    assert_snapshot!(site.apply("cp1", "", ""));
}

#[test]
fn hosts_that_are_not_what_the_file_says() {
    let mut site = Site::running("cp1 cp2 cp3 w1 w2");
    site.host("cp2").ca = vec![CaPin::from_spki_der(b"another")];
    site.host("w1").name = "w9".parse().ok();
    site.host("w2").is_control_plane = true;
    assert_snapshot!(site.apply("cp1 cp2 cp3 w1 w2", "", ""));
}

#[test]
fn rolling() {
    let (mut site, all) = (Site::running("cp1 cp2 cp3 w1"), "cp1 cp2 cp3 w1");
    let flag = site.apply(all, "", FLAG);
    let endpoint = site.apply(all, "", "controlPlaneEndpoint: api.example.com");

    let stored = site.cluster().stored.clone();
    let applied = site::read(&site::text(all, "", FLAG))
        .unwrap()
        .lay_over(&stored, 6443, &Default::default())
        .unwrap();
    let (based_on, before) = (stored.digest(), Default::default());
    site.host("cp1").rollout = Some(Rollout {
        kubelet_keys_created: None,
        based_on,
        applied,
        before,
        created: Default::default(),
        placed: Default::default(),
    });
    let (resumed, taken_back) = (site.apply(all, "", FLAG), site.apply(all, "", ""));
    assert_snapshot!([flag, endpoint, resumed, taken_back].join("\n"));
}

#[test]
fn what_can_and_cannot_change_in_place() {
    let mut site = Site::running("cp1");
    let refusals = [
        ("", "networking: {serviceSubnet: 10.32.0.0/16}\ncaCertificateValidityPeriod: 9000h"),
        ("", "etcd: {local: {extraArgs: [{name: force-new-cluster, value: 'true'}]}}"),
        ("", "dns: {imageTag: v1.13.1}"),
        (
            "",
            "---\n{apiVersion: kubeproxy.config.k8s.io/v1alpha1, kind: KubeProxyConfiguration, mode: ipvs}",
        ),
        ("floatingAddress: {address: 198.18.0.101}", ""),
    ];
    assert_snapshot!(refusals.map(|(own, more)| site.apply("cp1", own, more)).join("\n"));
}

#[test]
fn an_old_node_stays_until_the_new_one_is_ready_even_across_runs() {
    let mut site = Site::running("cp1 cp2 cp3 cp4 w1 w2");
    site.prune = true;
    let is_new = |name: &str| ["cp4", "w2"].contains(&name);
    site.cluster().nodes.iter_mut().for_each(|node| node.ready = !is_new(node.name.as_str()));
    assert_snapshot!(site.apply("cp3 cp4 cp5 w2", "", ""));
}

#[test]
fn no_host_that_stays_may_be_called_powered_off() {
    let mut site = Site::running("cp1 cp2 cp3");
    site.prune = true;
    site.powered_off = ["cp0", "cp2"].map(|name| name.parse().unwrap()).into();
    let shown = site.apply("cp1 cp2 cp3", "", "");
    assert!(shown.starts_with("refused: --powered-off names cp2"), "{shown}");
}

#[test]
fn a_broken_node_is_no_success() {
    let mut site = Site::running("cp1 cp2 cp3 w1");
    site.cluster().members[1].is_healthy = false;
    site.cluster().nodes[3].is_silent = true;
    assert_snapshot!(site.apply("cp1 cp2 cp3 w1", "", ""));
}

#[test]
fn an_unfinished_change_is_taken_back_first_even_with_the_api_down() {
    let mut site = Site::running("cp1 cp2 cp3");
    let applied = site.cluster().stored.clone();
    let file = SavedFile { mode: 0o600, contents: Secret::new("") };
    let (based_on, before) = (applied.digest(), [("/any".into(), file)].into());
    site.host("cp2").rollout = Some(Rollout {
        kubelet_keys_created: None,
        based_on,
        applied,
        before,
        created: Default::default(),
        placed: Default::default(),
    });
    let with_api = site.apply("cp1 cp2 cp3", "", FLAG);
    site.facts.cluster = Fact::Unknown("it is down".into());
    assert_snapshot!([with_api, site.apply("cp1 cp2 cp3", "", FLAG)].join("\n"));
}

#[test]
fn a_change_may_miss_no_node_and_cost_no_quorum() {
    let mut site = Site::running("cp1 cp2 cp3");
    let missed = site.apply("cp1", "", FLAG);
    site.prune = true;
    site.kill("cp3");
    let etcd = "etcd: {local: {extraArgs: [{name: snapshot-count, value: '5000'}]}}";
    assert_snapshot!([missed, site.apply("cp1 cp2 cp4", "", etcd)].join("\n"));
}

#[test]
fn destroying() {
    let mut site = Site::running("cp1 cp2 cp3 w1 w2");
    assert_snapshot!([site.destroy("cp1 cp2 cp3 w1"), site.destroy("cp1 cp2 w1")].join("\n"));
}

#[test]
fn a_cluster_that_may_only_be_stalled_gets_no_second_beside_it() {
    let mut site = Site::blank();
    site.prune = true;
    assert!(site.apply("cp4", VIP, "").starts_with("refused: no cluster was found, and --prune"));
    (site.prune, site.facts.open_endpoint) = (false, "198.18.0.100:6443".parse().ok());
    assert!(site.apply("cp4", VIP, "").starts_with("refused: something accepts connections at"));
    site.create = true;
    assert_eq!(site.apply("cp4", VIP, ""), Site::blank().apply("cp4", VIP, ""));
}

#[test]
fn a_node_that_is_down_gets_a_change_first_and_waits_for_no_other() {
    let (mut site, all) = (Site::running("cp1 cp2 cp3"), "cp1 cp2 cp3");
    let healthy = site.apply(all, "", FLAG);
    site.node("cp2").is_down = true;
    site.node("cp3").is_down = true;
    assert_snapshot!(site.apply(all, "", FLAG));
    assert!(healthy.lines().next().unwrap().contains("check that the other"), "{healthy}");
}

#[test]
fn a_file_that_the_last_host_lacks_stops_the_change_on_the_first() {
    let (mut site, all) = (Site::running("cp1 cp2 cp3"), "cp1 cp2 cp3");
    let mut with = |code| {
        site.facts.reconfigure_checks =
            [("cp3".parse().unwrap(), vec![Problem::new(code, "no")])].into();
        site.apply(all, "", FLAG)
    };
    assert!(with(Code::MissingFile).starts_with("refused: cp3: no"));
    assert!(with(Code::QuorumAtRisk).contains("apply the new configuration"));
}
