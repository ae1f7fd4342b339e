//! One control plane takes a changed configuration.

use std::collections::BTreeMap;
use std::path::PathBuf;

use insta::assert_snapshot;
use jiff::Timestamp;
use kubetide_core::codec::yaml;
use kubetide_core::facts::{Certificate, Node};
use kubetide_core::fleet::HostReport;
use kubetide_core::fleet::HostSettings;
use kubetide_core::kube::{CaPin, Component, CriSocket, paths};
use kubetide_core::node::NodeFacts;
use kubetide_core::planner::apply::reconfigure::{self, ReconfigureFacts};
use kubetide_core::render::{ControlPlaneNode, HostProfile, manifests};
use kubetide_core::state::SavedFile;
use kubetide_core::step::{ApiClient, Change, PkiStep, RolloutStep, Step};
use kubetide_core::{Fact, Secret};
use serde_json::json;

use crate::site::{VIP, read, show, text};

const BEFORE: &str = "kubernetesVersion: v1.34.3\napiServer: {certSANs: [old.test]}";
const AFTER: &str = "apiServer: {certSANs: [new.test], extraArgs: [{name: event-ttl, value: 2h}]}
etcd: {local: {extraArgs: [{name: snapshot-count, value: '5000'}]}}
---
{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, maxPods: 77}";
const CERTIFICATE: &str = "/etc/kubernetes/pki/apiserver.crt";

fn story() -> (Change, ReconfigureFacts) {
    let file = read(&text("cp1", VIP, BEFORE)).unwrap();
    let stored = file.created_by(&HostReport::default());
    let wanted = read(&text("cp1", VIP, AFTER))
        .unwrap()
        .lay_over(&stored, 6443, &Default::default())
        .unwrap();
    let (config, host) = (&file.fresh, &HostProfile::default());
    let (cluster, timeouts) = (&config.cluster, &config.timeouts);
    let node = ControlPlaneNode { cluster, node: &config.node, api: config.api, timeouts, host };
    let saved = |text: String| SavedFile { mode: 0o600, contents: Secret::new(text) };
    let mut files = BTreeMap::from(Component::ALL.map(|component| {
        let file = manifests::control_plane(&node, component, false);
        (file.path, saved(file.contents.replace("--allow-privileged=true", "--by-hand=true")))
    }));
    files.insert(paths::KUBELET_CONFIG.into(), saved(yaml::to_string(&stored.kubelet)));
    files.insert(CERTIFICATE.into(), saved("PEM".into()));
    let leaf = kubetide_core::render::certs::leaves(&node).remove(0).spec;
    let certificate = Certificate {
        organizations: Default::default(),
        pin: CaPin::from_spki_der(b"key"),
        common_name: leaf.common_name,
        is_ca: false,
        algorithm: None,
        not_before: Timestamp::MIN,
        not_after: Timestamp::MAX,
        dns_names: [leaf.dns_names, vec!["by-hand.test".into()]].concat(),
        ips: leaf.ips,
    };
    let facts = ReconfigureFacts {
        node: NodeFacts {
            files,
            object: Fact::Known(Node::from_object(&json!({"metadata": {"name": "any"}})).unwrap()),
            ..NodeFacts::new(config.node.name.clone(), CriSocket::containerd(), Some(config.api))
        },
        rollout: None,
        certificates: [(CERTIFICATE.into(), certificate)].into(),
        ca_keys: [PathBuf::from("/etc/kubernetes/pki/ca.key")].into(),
    };
    (Change { stored, wanted, host: None }, facts)
}

#[test]
fn edits_by_hand_stay_and_a_failure_puts_every_file_back() {
    let (change, mut facts) = story();
    let forward = reconfigure::plan(&change, &facts).unwrap();
    let (last, steps) = forward.tasks().split_last().unwrap();
    for task in steps {
        match &task.step {
            Step::Rollout(RolloutStep::Save(rollout)) => facts.rollout = Some(*rollout.clone()),
            Step::Rollout(RolloutStep::ReplacePod { permit, manifest, .. }) => {
                facts.node.files.insert(permit.component().manifest_path(), manifest.clone());
            }
            Step::Pki(PkiStep::Certificate { spec, .. }) => {
                let names = spec.dns_names.iter().filter(|name| name.ends_with(".test"));
                assert_eq!(Vec::from_iter(names), ["by-hand.test", "new.test"]);
                facts.node.files.remove(&PathBuf::from(CERTIFICATE));
            }
            _ => {}
        }
    }
    let manifest = facts.node.files[&Component::ApiServer.manifest_path()].contents.expose();
    assert!(manifest.contains("--by-hand=true") && manifest.contains("--event-ttl=2h"));
    assert!(!manifest.contains("--allow-privileged"));

    let back = reconfigure::rollback(&facts);
    assert_eq!(reconfigure::plan(&change, &facts).unwrap(), back, "a killed run goes back first");
    let Step::Rollout(RolloutStep::Save(done)) = &last.step else { panic!("it notes nothing") };
    facts.rollout = Some(*done.clone());
    assert!(reconfigure::plan(&change, &facts).unwrap().is_empty());

    let (change, mut keyless) = story();
    keyless.ca_keys.clear();
    assert_snapshot!(
        [Ok(forward), Ok(back), reconfigure::plan(&change, &keyless)].map(show).join("\n")
    );
}

#[test]
fn a_new_api_server_must_accept_the_clients_that_the_old_one_did() {
    let (change, mut facts) = story();
    let check = "check that the API server accepts the kubelet, kube-scheduler\n";
    assert!(!show(reconfigure::plan(&change, &facts)).contains("accepts"));
    facts.node.working_clients = vec![ApiClient::Kubelet, ApiClient::Scheduler];
    assert!(show(reconfigure::plan(&change, &facts)).contains(check));
}

#[test]
fn a_changed_file_restarts_only_what_reads_it_and_is_rolled_back_with_that() {
    let (Change { stored, .. }, mut facts) = story();
    let (path, file) = (
        PathBuf::from("/etc/kubernetes/pki/oidc.pem"),
        SavedFile { mode: 0o600, contents: Secret::new("new") },
    );
    let server = facts.node.files.get_mut(&Component::ApiServer.manifest_path()).unwrap();
    *server = server.with_text(
        server
            .contents
            .expose()
            .replace("--by-hand=true", "--oidc-ca-file=/etc/kubernetes/pki/oidc.pem"),
    );
    facts.node.files.insert(path.clone(), file.with_text("old".into()));
    let host = Some(HostSettings {
        files: [(path.clone(), file.clone())].into(),
        ..HostSettings::default()
    });
    let forward =
        reconfigure::plan(&Change { wanted: stored.clone(), stored, host }, &facts).unwrap();
    let Step::Rollout(RolloutStep::Save(begun)) = &forward.tasks()[0].step else {
        panic!("it saves nothing")
    };
    facts.rollout = Some(*begun.clone());
    facts.node.files.insert(path, file);
    assert_snapshot!([Ok(forward), Ok(reconfigure::rollback(&facts))].map(show).join("\n"));
}
