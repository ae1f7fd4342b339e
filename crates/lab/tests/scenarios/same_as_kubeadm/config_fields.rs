//! The lab's configs leave out no field, feature gate, key algorithm or kind of patch.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::portrait;
use super::samples::{self, Sample};

const SCHEMA: &str = include_str!("../../../../../docs/cluster.schema.json");
const TIMEOUTS: &str = "controlPlaneComponentHealthCheck kubeletHealthCheck kubernetesAPICall \
    etcdAPICall tlsBootstrap discovery upgradeManifests";
/// What the schema does not list: parents in v1beta4, and the fields under each.
const BEYOND_THE_SCHEMA: &[(&str, &str)] = &[
    (
        "ClusterConfiguration.featureGates",
        "ControlPlaneKubeletLocalMode EtcdLearnerMode NodeLocalCRISocket PublicKeysECDSA \
         RootlessControlPlane WaitForAllControlPlaneComponents",
    ),
    (
        "ClusterConfiguration.encryptionAlgorithm",
        "RSA-2048 RSA-3072 RSA-4096 ECDSA-P256 ECDSA-P384",
    ),
    (
        "ResetConfiguration",
        "cleanupTmpDir certificatesDir criSocket dryRun force ignorePreflightErrors skipPhases \
         unmountFlags",
    ),
    ("ResetConfiguration.timeouts", TIMEOUTS),
    (
        "UpgradeConfiguration.apply",
        "kubernetesVersion allowExperimentalUpgrades allowRCUpgrades certificateRenewal dryRun \
         etcdUpgrade forceUpgrade ignorePreflightErrors patches.directory printConfig skipPhases \
         imagePullPolicy imagePullSerial",
    ),
    ("UpgradeConfiguration.diff", "kubernetesVersion contextLines"),
    (
        "UpgradeConfiguration.node",
        "certificateRenewal dryRun etcdUpgrade ignorePreflightErrors skipPhases patches.directory \
         imagePullPolicy imagePullSerial",
    ),
    (
        "UpgradeConfiguration.plan",
        "kubernetesVersion allowExperimentalUpgrades allowRCUpgrades dryRun etcdUpgrade \
         ignorePreflightErrors printConfig",
    ),
    ("UpgradeConfiguration.timeouts", TIMEOUTS),
];
/// Each has a field that no valid config for the lab's releases can have.
const NEVER_VALID: [&str; 4] = [
    "invalid-field-of-a-later-release.yaml",
    "invalid-removed-gate.yaml",
    "invalid-v1beta3-token-expiry.yaml",
    "invalid-v1beta4-token-expiry.yaml",
];
const PATCH_TARGETS: &str = "etcd kube-apiserver kube-controller-manager kube-scheduler \
    kubeletconfiguration corednsdeployment";

#[test]
fn every_field_is_in_some_config() -> Result<()> {
    let mut wanted = BTreeSet::new();
    let schema: Value = serde_json::from_str(SCHEMA)?;
    for case in schema["allOf"].as_array().into_iter().flatten() {
        let header = &case["if"]["properties"];
        let root = root(&header["apiVersion"]["const"], &header["kind"]["const"]);
        if root.starts_with("kubeadm.k8s.io/") {
            add_declared(&mut wanted, &root, &case["then"]);
        }
    }
    assert!(
        wanted.contains("kubeadm.k8s.io/v1beta3 JoinConfiguration.nodeRegistration.taints.key")
    );
    for (parent, fields) in BEYOND_THE_SCHEMA {
        let path = |field| format!("kubeadm.k8s.io/v1beta4 {parent}.{field}");
        wanted.extend(fields.split_whitespace().map(path));
    }

    let mut used = BTreeSet::new();
    for Sample { name, text } in Sample::all_in(Path::new(samples::OWN))? {
        if !name.starts_with("invalid-") || NEVER_VALID.contains(&name.as_str()) {
            for document in portrait::documents(&text)? {
                add_used(&mut used, &root(&document["apiVersion"], &document["kind"]), &document);
            }
        }
    }
    let unused = Vec::from_iter(wanted.difference(&used));
    assert!(unused.is_empty(), "no config has {unused:#?}");
    Ok(())
}

#[test]
fn every_target_has_a_patch_of_each_type() -> Result<()> {
    for kind in ["strategic", "merge", "json"] {
        let files = samples::files_under(&Path::new(samples::OWN).join("patches").join(kind))?;
        let stems: Vec<_> = files.iter().filter_map(|file| file.file_stem()?.to_str()).collect();
        for target in PATCH_TARGETS.split_whitespace() {
            let is_it =
                |stem: &&str| stem.split_once('+').unwrap_or((stem, "strategic")) == (target, kind);
            assert!(stems.iter().any(is_it), "{target} has no {kind} patch");
        }
    }
    Ok(())
}

fn root(api_version: &Value, kind: &Value) -> String {
    [api_version, kind].map(|text| text.as_str().unwrap_or_default()).join(" ")
}

fn add_declared(paths: &mut BTreeSet<String>, path: &str, schema: &Value) {
    paths.insert(path.into());
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        add_declared(paths, &format!("{path}.{name}"), field);
    }
    if let Some(item) = schema.get("items") {
        add_declared(paths, path, item);
    }
}

/// A text counts as a field of its own, so that a list can ask for a value.
fn add_used(paths: &mut BTreeSet<String>, path: &str, value: &Value) {
    paths.insert(path.into());
    match value {
        Value::Object(fields) => {
            fields
                .iter()
                .for_each(|(name, field)| add_used(paths, &format!("{path}.{name}"), field));
        }
        Value::Array(items) => items.iter().for_each(|item| add_used(paths, path, item)),
        Value::String(text) => drop(paths.insert(format!("{path}.{text}"))),
        _ => {}
    }
}
