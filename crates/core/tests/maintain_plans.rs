//! What `maintain` finds due, and what it leaves alone.
#![cfg(test)]

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kubetide_core::Fact;
use kubetide_core::config::maintenance::{BackupSettings, Maintenance};
use kubetide_core::facts::{Certificate, KeyState, Node, Pair};
use kubetide_core::kube::{ApiAccess, CaPin, NodeName};
use kubetide_core::planner::certs::renew::Renewable;
use kubetide_core::planner::maintain::certificates::{self, CertificateFacts, Published};
use kubetide_core::planner::maintain::clock::Clock;
use kubetide_core::planner::maintain::serving::{self, Asked, SIGNER, ServingFacts};
use kubetide_core::planner::maintain::turn::{Success, Turn};
use kubetide_core::render::certs::Authority;
use kubetide_core::state::maintenance::Boot;
use kubetide_core::step::{RenewalStep, Step};
use serde_json::{Value, json};

fn day(number: i64) -> Timestamp {
    "2026-03-02T12:00:00Z".parse::<Timestamp>().unwrap() + SignedDuration::from_hours(24 * number)
}

fn name(text: &str) -> NodeName {
    text.parse().unwrap()
}

fn pair(common_name: &str, from: i64, to: i64) -> Pair {
    let certificate = Certificate {
        pin: CaPin::from_spki_der(common_name.as_bytes()),
        common_name: common_name.into(),
        organizations: vec!["system:nodes".into()],
        is_ca: false,
        algorithm: None,
        not_before: day(from),
        not_after: day(to),
        dns_names: vec!["kubernetes.default".into()],
        ips: vec!["10.96.0.1".parse().unwrap()],
    };
    Pair { certificate, key: KeyState::Matches, chains: true }
}

/// A control plane whose certificates are of day 0, and last 360 days.
fn plane_on(today: i64) -> CertificateFacts {
    let mut facts = CertificateFacts { now: day(today), ..CertificateFacts::default() };
    let authorities = [Authority::Cluster, Authority::Etcd, Authority::FrontProxy];
    facts.inventory.authorities =
        authorities.map(|ca| (ca, Fact::Known(pair("ca", 0, 3600)))).into();
    facts.inventory.leaves =
        Renewable::all().map(|it| (it, Fact::Known(pair(it.name, 0, 360)))).collect();
    facts
}

fn due(settings: &Maintenance, facts: &CertificateFacts) -> usize {
    certificates::due(settings, facts, &BTreeSet::new()).leaves.len()
}

#[test]
fn certificates_are_due_at_two_thirds_and_wait_for_the_window_while_they_can() {
    let windowed = Maintenance { window: "02:00-04:00".parse().ok(), ..Maintenance::default() };
    let days = [239, 241, 329, 331, 900].map(plane_on);
    assert_eq!(
        days.each_ref().map(|facts| due(&Maintenance::default(), facts)),
        [0, 11, 11, 12, 12]
    );
    assert_eq!(days.each_ref().map(|facts| due(&windowed, facts)), [0, 0, 0, 12, 12]);
    let killed = certificates::due(&windowed, &plane_on(1), &["apiserver".into()].into());
    assert_eq!(killed.leaves.len(), 11);
}

#[test]
fn a_certificate_that_starts_with_its_ca_is_not_taken_for_an_old_one() {
    let mut facts = plane_on(1500);
    facts.inventory.leaves.values_mut().for_each(|it| *it = Fact::Known(pair("", 0, 1800)));
    assert_eq!(due(&Maintenance::default(), &facts), 11);
    facts.validity = Some(Duration::from_hours(360 * 24));
    assert_eq!(due(&Maintenance::default(), &facts), 0);
}

#[test]
fn what_another_ca_has_signed_is_left_alone() {
    let mut facts = plane_on(300);
    facts
        .inventory
        .leaves
        .insert(Renewable::API_SERVER, Fact::Known(Pair { chains: false, ..pair("", 0, 360) }));
    assert_eq!(due(&Maintenance::default(), &facts), 10);
    facts
        .inventory
        .authorities
        .values_mut()
        .for_each(|it| *it = Fact::Known(Pair { key: KeyState::Missing, ..pair("ca", 0, 3600) }));
    assert_eq!(due(&Maintenance::default(), &facts), 0);
    facts.now = day(361);
    assert!(certificates::due(&Maintenance::default(), &facts, &BTreeSet::new()).collects);
}

#[test]
fn a_clock_that_is_plainly_wrong_renews_nothing() {
    let boot = |id: &str, at| Some(Boot { id: id.into(), at: day(at) });
    let (first, hours) = (boot("one", 10), SignedDuration::from_hours);
    let after_power_off = Clock { now: day(900), boot: boot("two", 900), ..Clock::default() };
    let is_trusted = |clock: &Clock| clock.check(first.as_ref(), &plane_on(0).inventory).is_ok();
    assert!(is_trusted(&after_power_off));
    assert!(is_trusted(&Clock { ahead: vec![hours(0), hours(9000)], ..after_power_off.clone() }));
    for wrong in [
        Clock { now: day(-20_000), ..after_power_off.clone() },
        Clock { boot: boot("one", 900), ..after_power_off.clone() },
        Clock { ahead: vec![hours(9000); 2], ..after_power_off },
    ] {
        assert!(!is_trusted(&wrong), "{wrong:?}");
        assert!(is_trusted(&Clock { is_synchronized: true, ..wrong }));
    }
}

#[test]
fn only_a_nodes_own_expired_certificate_is_signed_again() {
    let published = |node: &str, pair| Published { node: name(node), pem: "pem".into(), pair };
    let all = [
        published("lapsed", pair("system:node:lapsed", 0, 360)),
        published("waiting", pair("system:node:waiting", 0, 360)),
        published("valid", pair("system:node:valid", 300, 660)),
        published("thief", pair("kubernetes-admin", 0, 360)),
        published("forger", Pair { chains: false, ..pair("system:node:forger", 0, 360) }),
    ];
    let offered = ["waiting", "valid"]
        .map(|it| (name(it), pair(&format!("system:node:{it}"), 400, 401).certificate));
    let plan = certificates::for_workers(
        &ApiAccess::file("admin.conf"),
        &plane_on(400),
        &all,
        &offered.into(),
    );
    let Step::Renewal(RenewalStep::Offer { certificates, .. }) = &plan.tasks()[0].step else {
        panic!()
    };
    assert_eq!(
        *certificates,
        BTreeMap::from([(name("lapsed"), Some("pem".into())), (name("valid"), None)])
    );
}

#[test]
fn a_serving_request_is_approved_only_for_what_is_the_nodes_alone() {
    let node = |name: &str, addresses: &[&str]| {
        let addresses = Value::from_iter(addresses.iter().map(|it| json!({"address": it})));
        Node::from_object(&json!({"metadata": {"name": name}, "status": {"addresses": addresses}}))
            .unwrap()
    };
    let claimed = [
        "w1",
        "10.0.0.1",
        "10.0.0.2",
        "10.96.0.1",
        "kubernetes.default",
        "hook.ops.svc",
        "hook.ops",
        "10.96.0.10",
    ];
    let is_approved = |change: fn(&mut Value, &mut Asked)| {
        let mut spec = json!({"username": "system:node:w1", "signerName": SIGNER, "usages": ["digital signature", "server auth"]});
        let mut asked = Asked {
            common_name: "system:node:w1".into(),
            organizations: vec!["system:nodes".into()],
            dns_names: vec!["w1".into()],
            ips: vec!["10.0.0.1".parse().unwrap()],
            has_other_names: false,
        };
        change(&mut spec, &mut asked);
        let facts = ServingFacts {
            pending: vec![(json!({"metadata": {"name": "csr"}, "spec": spec}), Some(asked))],
            nodes: vec![node("w1", &claimed), node("w2", &["10.0.0.2"])],
            service_subnets: vec!["10.96.0.0/12".parse().unwrap()],
            service_names: ["hook.ops".into(), "w1".into()].into(),
            api_certificate: Some(pair("api", 0, 1).certificate),
        };
        let plan = serving::plan(&ApiAccess::file("admin.conf"), &facts);
        assert_eq!(plan.tasks().len() + plan.kept.len(), 1);
        !plan.is_empty()
    };
    assert!(is_approved(|_, _| ()));
    let wrongs: [fn(&mut Value, &mut Asked); 11] = [
        |spec, _| spec["username"] = "system:node:w2".into(),
        |spec, _| spec["usages"][0] = "client auth".into(),
        |_, asked| asked.organizations.push("system:masters".into()),
        |_, asked| asked.has_other_names = true,
        |_, asked| asked.dns_names.push("hook.ops".into()),
        |_, asked| asked.ips.push("10.96.0.10".parse().unwrap()),
        |_, asked| asked.dns_names.push("example.com".into()),
        |_, asked| asked.dns_names.push("kubernetes.default".into()),
        |_, asked| asked.dns_names.push("hook.ops.svc".into()),
        |_, asked| asked.ips.push("10.96.0.1".parse().unwrap()),
        |_, asked| asked.ips.push("10.0.0.2".parse().unwrap()),
    ];
    assert_eq!(wrongs.map(is_approved), [false; 11]);
}

#[test]
fn one_control_plane_takes_each_backup() {
    let (settings, cp1, cp2) = (BackupSettings::default(), &name("cp1"), &name("cp2"));
    let taken = Turn::read(&Turn::take(&Value::Null, cp1, day(0)));
    assert!(taken.is_backup_due(&settings, cp2, day(0)));
    assert_eq!([day(0), day(1)].map(|now| taken.other_holder(cp2, now)), [Some(cp1), None]);

    let done = Turn::read(&Turn::give_back(Some(&Success::new(day(0), cp1, &settings))));
    let is_due = |node, now| done.is_backup_due(&settings, node, now);
    assert_eq!(
        [is_due(cp2, day(0)), is_due(cp1, day(1)), is_due(cp2, day(1)), is_due(cp1, day(2))],
        [false, false, true, true]
    );
    let mut encrypted = settings.clone();
    encrypted.recipients.push("age1x".parse().unwrap());
    assert!(done.is_backup_due(&encrypted, cp1, day(0)));
}
