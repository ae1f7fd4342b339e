//! Reverts, limits, moves, rotations and reboots, as a workstation plans them.

use std::time::Duration;

use insta::assert_snapshot;
use jiff::Timestamp;
use kubetide_core::Fact;
use kubetide_core::config::applied::Applied;
use kubetide_core::config::{KeyAlgorithm, Taint};
use kubetide_core::fleet::rotation::{
    Authorities, Keys, Rotated, Rotation, RotationRecord, RotationStage,
};
use kubetide_core::kube::CaPin;
use kubetide_core::planner::reboot::{self, Reboot, RebootFacts};
use kubetide_core::planner::rotate::{self, Rotate, RotateFacts, users};
use kubetide_core::problem;
use serde_json::json;

use crate::site::{Site, VIP, address, read, show, text};

const ALL: &str = "cp1 cp2 cp3 w1 w2";
const KUBELET: &str =
    "---\n{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, maxPods: 77}";

/// A cluster to which this file has been applied.
fn after(file: &str) -> Site {
    let (mut site, file) = (Site::running(ALL), read(file).unwrap());
    let cluster = site.cluster();
    (cluster.stored, cluster.applied) = (cluster.wanted(&file).unwrap(), Applied::of(&file));
    site.remembers = true;
    site
}

#[test]
fn what_an_earlier_file_set_is_reverted_and_nothing_else() {
    let more = "networking: {podSubnet: 10.244.0.0/16}\nscheduler: {extraArgs: [{name: v, value: '4'}]}\n---\n\
        {apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, healthzPort: 1, evictionHard: {memory.available: 1Gi}}";
    let file = text(ALL, VIP, more).replace(
        "name: w1,",
        "name: w1, labels: {disk: ssd}, taints: [{key: gpu, effect: NoSchedule}],",
    );
    let mut site = after(&file);
    site.cluster().stored.kubelet["maxPods"] = 50.into();
    site.node("w1").labels = [("disk".into(), "ssd".into()), ("by".into(), "hand".into())].into();
    site.node("w1").taints =
        ["gpu", "by-hand"].map(|key| Taint { key: key.into(), ..Taint::control_plane() }).into();
    assert_eq!(site.apply_text(&file), "");
    assert_snapshot!(site.apply(ALL, VIP, ""));

    site.cluster().applied = Applied::of(&read(&text(ALL, VIP, KUBELET)).unwrap());
    assert!(!site.apply(ALL, VIP, "").contains("maxPods"), "77 never reached the cluster");
}

#[test]
fn a_worker_that_is_left_out_is_neither_pruned_nor_taken_to_have_the_change() {
    let mut site = Site::running(ALL);
    site.facts
        .left_out
        .insert("w1".parse().unwrap(), Some(problem!(HostUnreachable, "w1 cannot be reached")));
    site.prune = true;
    let shown = site.apply(ALL, "", KUBELET);
    assert!(
        shown.contains("w2: apply the new") && shown.ends_with("fails: w1 cannot be reached\n"),
        "{shown}"
    );
    assert!(!shown.contains("w1: ") && !shown.contains("store the new"), "{shown}");
    assert!(
        site.apply("cp1 cp2 cp3 w1", "", "")
            .starts_with("stays: the node w2: a worker of the file has failed")
    );
}

#[test]
fn encryption_is_never_turned_off() {
    let mut site = after(&text(
        ALL,
        "encryptSecrets: true",
        "apiServer: {extraArgs: [{name: v, value: '2'}]}",
    ));
    assert!(!site.apply(ALL, "", "apiServer: {extraArgs: []}").contains("encryption"));
    assert!(site.apply(ALL, "encryptSecrets: false", "").contains("cannot be turned off"));
}

#[test]
fn a_file_is_refused_where_it_could_do_harm() {
    for (entry, expected) in [
        ("path: /etc/kubernetes/pki/etcd/ca.key", "kubetide writes itself"),
        ("path: /etc/kubernetes/audit/../admin.conf", "absolute path"),
        ("path: /etc/a, mode: 644", "in quotes"),
        ("path: /etc/a, mode: '4755'", "0644"),
        ("path: /etc/a, hosts: [workers]", "neither a host of the file nor a role"),
    ] {
        let problem =
            read(&text(ALL, &format!("files: [{{source: a, {entry}}}]"), "")).err().unwrap();
        assert!(problem.summary.contains(expected), "{problem}");
    }
}

#[test]
fn a_worker_at_another_address_is_moved() {
    let mut site = Site::running(ALL);
    site.host("w1").addresses = [address("w9")].into();
    assert_eq!(
        site.apply_text(&text(ALL, "", "").replace("198.18.0.21", "198.18.0.29")),
        " 0 after [] w1: move to 198.18.0.29\n"
    );
}

fn rotation(expiry: Timestamp) -> Rotation {
    let [old_pin, new_pin] = [b"ours", b"next"].map(|it| CaPin::from_spki_der(it));
    let (all, algorithm, validity) = (Default::default(), KeyAlgorithm::Rsa2048, Duration::MAX);
    Rotation {
        started: Timestamp::UNIX_EPOCH,
        keys: Keys::Authorities(Authorities { all, old_pin, new_pin, expiry, algorithm, validity }),
    }
}

fn rotate(
    expiry: Timestamp,
    reached: [Option<RotationStage>; 5],
    change: fn(&mut RotateFacts),
) -> String {
    let mut site = Site::running(ALL);
    for (name, reached) in ALL.split(' ').zip(reached).filter(|(_, reached)| reached.is_some()) {
        site.host(name).rotation = Some(RotationRecord {
            kubelet_keys_created: None,
            rotation: rotation(expiry),
            reached,
            at: None,
        });
    }
    site.look();
    site.facts.fresh_keys = Some(rotation(expiry));
    let mut facts = RotateFacts { fleet: site.facts, ..RotateFacts::default() };
    change(&mut facts);
    show(rotate::plan(
        &Rotate {
            file: read(&text(ALL, "", "")).unwrap(),
            rotated: Rotated::Ca,
            ignores_old_pods: false,
        },
        &facts,
    ))
}

#[test]
fn the_old_ca_stays_for_as_long_as_a_node_or_a_pod_needs_it() {
    let (issued, valid) = (Some(RotationStage::Issue), Timestamp::MAX);
    let down: fn(&mut RotateFacts) = |it| {
        drop(
            it.fleet
                .left_out
                .insert("w2".parse().unwrap(), Some(problem!(HostUnreachable, "no route"))),
        )
    };
    let plans = [
        rotate(valid, [issued; 5], |it| it.old_users = vec!["shop/cart".into()]),
        rotate(valid, [issued, issued, Some(RotationStage::Trust), issued, None], down),
        rotate(valid, [issued, issued, issued, issued, None], |_| ()),
        rotate(Timestamp::MIN, [None; 5], down),
        rotate(valid, [issued; 5], |it| it.fleet.cluster = Fact::Unknown("no answer".into())),
    ];
    let without_needs =
        |line: &str| line.split_once("] ").map_or(line, |(_, text)| text).to_owned() + "\n";
    assert_snapshot!(
        plans.map(|plan| plan.lines().map(without_needs).collect::<String>()).join("\n")
    );
}

#[test]
fn a_pod_is_old_until_it_has_read_the_new_ca_or_got_a_new_token() {
    let at = |time: &str| format!("2026-01-01T{time}:00Z").parse::<Timestamp>().unwrap();
    let sources = json!([{"configMap": {"name": "kube-root-ca.crt"}}, {"serviceAccountToken": {"expirationSeconds": 3607}}]);
    let status = json!({"phase": "Running", "startTime": at("01:00"), "containerStatuses": [{"state": {"running": {"startedAt": at("03:00")}}}]});
    let pod = json!({"spec": {"volumes": [{"projected": {"sources": sources}}]}, "status": status});
    let is_old =
        |rotated, switched, now| users::old_pod(&pod, rotated, at(switched), at(now)).is_some();
    assert_eq!(
        [is_old(Rotated::Ca, "02:00", "09:00"), is_old(Rotated::Ca, "04:00", "09:00")],
        [false, true]
    );
    assert_eq!(
        ["02:30", "03:30"].map(|now| is_old(Rotated::ServiceAccountKey, "02:00", now)),
        [true, false]
    );
}

#[test]
fn a_reboot_goes_on_where_it_stopped() {
    let mut site = Site::running(ALL);
    for (name, mark) in [("cp2", "pending"), ("cp3", "an earlier boot"), ("w2", "pending")] {
        site.node(name).reboot = Some(mark.into());
    }
    site.look();
    let intent = Reboot {
        file: read(&text(ALL, "", "")).unwrap(),
        script: None,
        if_required: false,
        batch_size: None,
        overrides: Default::default(),
    };
    let mut facts = RebootFacts { fleet: site.facts, ..RebootFacts::default() };
    assert_snapshot!(show(reboot::plan(&intent, &facts)));
    facts.fleet.left_out.insert("w2".parse().unwrap(), Some(problem!(HostUnreachable, "no route")));
    assert!(reboot::plan(&intent, &facts).is_err());
}

#[test]
fn the_local_endpoint_reaches_kube_proxy_last() {
    let (mut site, hosts) = (Site::running("cp1 cp2 cp3 w1 w2"), "cp1 cp2 cp3 w1 w2");
    site.cluster().proxy_uses_local_endpoint = Some(false);
    let on = site.apply(hosts, &format!("{VIP}\nlocalEndpoint: true"), "");
    site.cluster().agent.local_endpoint = true;
    for name in hosts.split(' ') {
        let report = site.host(name);
        report.balancer = Some(true);
        report.agent.iter_mut().for_each(|it| it.cluster.local_endpoint = true);
        site.node(name).uses_local_endpoint = true;
    }
    site.cluster().proxy_uses_local_endpoint = Some(true);
    site.host("w2").balancer = Some(false);
    let repaired = site.apply(hosts, &format!("{VIP}\nlocalEndpoint: true"), "");
    let off = site.apply(hosts, &format!("{VIP}\nlocalEndpoint: false"), "");
    assert_snapshot!(format!("== on\n{on}== w2 is cut off\n{repaired}== off\n{off}"));
}
