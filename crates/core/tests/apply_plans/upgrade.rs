//! A file with a newer version.

use insta::assert_snapshot;
use kubetide_core::codec::yaml;
use kubetide_core::config::hosts::Role;
use kubetide_core::fleet::Script;
use kubetide_core::planner::apply::install_kubelet::check_installed;
use kubetide_core::state::unfinished::Unfinished;
use kubetide_core::{Fact, Problem};

use crate::FLAG;
use crate::site::{Site, read, text};

const ALL: &str = "cp1 cp2 cp3 w1 w2";
const NEW: &str = "v1.35.1";
const TO_NEW: &str = "kubernetesVersion: v1.35.1";

fn with_script(names: &str) -> Site {
    let mut site = Site::running(names);
    site.script = Script::parse(b"#!/bin/sh\n").ok();
    site
}

/// As it is once `upgrade` has run on these control planes.
fn begun(planes: &str) -> Site {
    let mut site = with_script(ALL);
    site.cluster().stored.cluster["kubernetesVersion"] = NEW.into();
    planes.split(' ').for_each(|name| site.host(name).api_version = NEW.parse().ok());
    site
}

#[test]
fn all_api_servers_come_before_any_kubelet() {
    assert_snapshot!(with_script(ALL).apply(ALL, "", TO_NEW));
}

#[test]
fn workers_go_in_batches() {
    let (mut site, all) = (with_script("cp1 w1 w2 w3"), "cp1 w1 w2 w3");
    site.batch_size = 2.try_into().ok();
    let batches = site.apply(all, "", TO_NEW);
    site.cluster().nodes.iter_mut().for_each(|node| node.ready = false);
    assert_snapshot!([batches, site.apply("cp1 w1", "", TO_NEW)].join("\n"));
}

#[test]
fn a_second_run_does_what_is_left() {
    let mut site = with_script(ALL);
    site.host("cp2").api_version = NEW.parse().ok();
    let unstored = site.apply(ALL, "", TO_NEW);
    let first = unstored.lines().find(|line| line.contains("upgrade its")).unwrap();
    assert!(first.contains("cp2: upgrade its control plane to v1.35.1, and store that"), "{first}");
    assert!(begun("cp1").apply(ALL, "", TO_NEW).contains("cp3: upgrade its control plane"));

    // The new kubelet of cp3 has taken its etcd member down with it.
    let mut site = begun("cp1 cp2 cp3");
    site.node("cp1").version = NEW.parse().ok();
    site.node("cp3").upgrading_to = NEW.parse().ok();
    site.node("cp3").is_silent = true;
    site.cluster().members[2].is_healthy = false;
    let broken = site.apply(ALL, "", TO_NEW);

    let mut site = begun("cp1 cp2 cp3");
    ALL.split(' ').for_each(|name| site.node(name).version = "v1.35.1-vendor.2".parse().ok());
    assert_eq!(site.apply(ALL, "", TO_NEW), "");
    site.node("w2").upgrading_to = NEW.parse().ok();
    assert_snapshot!([broken, site.apply(ALL, "", TO_NEW)].join("\n"));
}

#[test]
fn a_command_that_was_killed_on_its_host_is_finished_before_anything_is_judged() {
    let mut site = begun("cp1 cp3");
    site.script = None;
    site.host("cp3").unfinished = NEW.parse().ok().map(Unfinished::Upgrade);
    site.cluster().members[2].is_healthy = false;
    site.facts.dry_runs.insert(
        "cp2".parse().unwrap(),
        vec![Problem::new(kubetide_core::Code::Unhealthy, "etcd is unhealthy")],
    );
    let finished = site.apply(ALL, "", TO_NEW);

    let mut site = with_script("cp1");
    site.host("cp1").unfinished = NEW.parse().ok().map(Unfinished::Upgrade);
    let put_back = site.apply("cp1", "", "");
    site.facts.cluster = Fact::Unknown("cp1: the API does not answer".into());
    assert_snapshot!([finished, put_back, site.apply("cp1", "", TO_NEW)].join("\n"));
}

#[test]
fn old_kubelets_stay_if_the_version_does_and_there_is_no_script() {
    let mut site = begun("cp1 cp2");
    site.script = None;
    let finished = site.apply(ALL, "", TO_NEW);
    site.node("w1").upgrading_to = NEW.parse().ok();
    assert_snapshot!([finished, site.apply(ALL, "", TO_NEW)].join("\n"));
}

#[test]
fn what_would_fail_later_is_refused() {
    let attempt = |hosts: &str, more: &str, harm: fn(&mut Site)| {
        let mut site = with_script(ALL);
        harm(&mut site);
        site.apply(hosts, "", more)
    };
    assert_snapshot!(
        [
            attempt(ALL, "kubernetesVersion: v1.36.0", |_| ()),
            attempt(ALL, "kubernetesVersion: v1.34.1", |_| ()),
            attempt(ALL, TO_NEW, |site| site.host("cp3").api_version = "v1.33.4".parse().ok()),
            attempt(ALL, TO_NEW, |site| site.script = None),
            attempt("cp1 cp2 cp3", TO_NEW, |site| site.node("w2").version = "v1.31.9".parse().ok()),
            attempt("cp1 w1 w2", TO_NEW, |_| ()),
            attempt(ALL, TO_NEW, |site| {
                site.cluster().members[1].is_healthy = false;
                site.node("w1").is_silent = true;
                site.node("w2").ready = false;
            }),
            attempt(ALL, TO_NEW, |site| {
                let edits = vec![Problem::new(
                    kubetide_core::Code::Unhealthy,
                    "a manifest was edited by hand",
                )];
                site.facts.dry_runs.insert("cp3".parse().unwrap(), edits);
            }),
            with_script("cp1 cp2").apply("cp1 cp2", "", TO_NEW),
            attempt(ALL, &format!("{TO_NEW}\n{FLAG}"), |_| ()),
            attempt("cp1 cp2 cp3 w1 w3", TO_NEW, |site| site.prune = true),
        ]
        .join("\n")
    );
}

#[test]
fn a_control_plane_that_died_half_way_is_replaced_before_the_rest() {
    let mut site = begun("cp1 cp2");
    site.prune = true;
    site.kill("cp3");
    site.host("cp4").kubelet_version = "v1.34.3".parse().ok();
    site.cluster().nodes.retain(|node| node.role == Role::ControlPlane);
    site.node("cp1").version = NEW.parse().ok();
    assert_snapshot!(site.apply("cp1 cp2 cp4", "", TO_NEW));
}

#[test]
fn a_script_must_install_the_minor_that_was_asked_for() {
    let passes = |has: &str| check_installed(&has.parse().unwrap(), &NEW.parse().unwrap()).is_ok();
    let verdicts = ["v1.34.9", "v1.35.0", "v1.35.1-vendor", "v1.35.2", "v1.36.0"].map(passes);
    assert_eq!(verdicts, [false, false, true, true, false]);
}

#[test]
fn a_host_is_upgraded_with_the_patches_of_its_role() {
    let document = |kind: &str, fields: &str| {
        format!(
            "---\n{{apiVersion: kubeadm.k8s.io/v1beta4, kind: {kind}Configuration, {fields}}}\n"
        )
    };
    let more = document("Init", "patches: {directory: /planes}")
        + &document("Join", "patches: {directory: /workers}")
        + &document("Upgrade", "apply: {patches: {directory: /own}}, node: {etcdUpgrade: false}");
    let file = read(&text("cp1 w1", "", &more)).unwrap();
    let [plane, worker] = [Role::ControlPlane, Role::Worker]
        .map(|role| yaml::parse(file.for_upgrade(role).expose()).unwrap());
    let parts = [&plane["apply"], &plane["node"], &worker["node"]];
    assert_eq!(parts.map(|part| &part["patches"]["directory"]), ["/own", "/planes", "/workers"]);
    assert_eq!(plane["node"]["etcdUpgrade"], false);
}

#[test]
fn control_planes_whose_etcd_is_left_behind_get_a_second_turn() {
    let mut site = begun("cp1 cp2 cp3");
    ALL.split(' ').for_each(|name| site.node(name).version = NEW.parse().ok());
    for name in ["cp1", "cp2", "cp3"] {
        site.host(name).etcd_version = "3.5.26-0".parse().ok();
    }
    assert_eq!(site.apply(ALL, "", TO_NEW), "", "no member has begun the step");
    site.host("cp3").etcd_version = "3.6.6-0".parse().ok();
    let plan = site.apply(ALL, "", TO_NEW);
    let has_turn = |name| plan.contains(&format!("{name}: upgrade its control plane"));
    assert_eq!(["cp1", "cp2", "cp3"].map(has_turn), [true, true, false], "{plan}");
    let told_not_to = "---\n{apiVersion: kubeadm.k8s.io/v1beta4, kind: UpgradeConfiguration, \
                       node: {etcdUpgrade: false}}";
    assert_eq!(site.apply(ALL, "", &format!("{TO_NEW}\n{told_not_to}")), "");
}
