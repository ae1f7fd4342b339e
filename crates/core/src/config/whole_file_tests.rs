//! Tests of whole files: validation, migration and YAML styles.

use serde_json::Value;

use super::tests::{document, host, init};
use super::*;
use crate::Problem;
use crate::codec::yaml;

const KUBELET: &str = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";
const V1BETA3: &str = r#"apiVersion: kubeadm.k8s.io/v1beta3
kind: InitConfiguration
nodeRegistration:
  kubeletExtraArgs: {v: "2", node-labels: "a=b,c=no"}
  taints: [{key: k, effect: NoExecute, timeAdded: "2030-01-31T12:00:00Z"}]
localAPIEndpoint: {bindPort: 8443}
patches: {directory: /etc/patches}
---
apiVersion: kubeadm.k8s.io/v1beta3
kind: ClusterConfiguration
clusterName: "1.30"
apiServer:
  timeoutForControlPlane: 7m
  extraArgs: {runtime-config: "", profiling: "false", audit-log-maxage: "010"}
  extraVolumes: [{name: a, hostPath: "/a b", mountPath: "/a: #b", readOnly: true}]
etcd: {local: {extraArgs: {quota-backend-bytes: "8e9"}}}
featureGates: {RootlessControlPlane: true}
---
apiVersion: kubeadm.k8s.io/v1beta3
kind: JoinConfiguration
discovery: {timeout: 9s, file: {kubeConfigPath: /k}}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
failSwapOn: false
maxPods: 20
"#;

fn parse(text: &str) -> Result<ConfigFile, Problem> {
    ConfigFile::parse("k.yaml", text.as_bytes())
}

fn both(text: &str) -> Result<(InitConfig, JoinConfig), Problem> {
    let join = JoinConfig::resolve(Some(&parse(text)?), &JoinFlags::default(), &host())?;
    Ok((init(text)?.0, join.0))
}

#[test]
fn a_migrated_file_means_the_same_and_stays_as_it_is() {
    let migrated = parse(V1BETA3).unwrap().migrated().unwrap();
    let text = migrated.expose();
    assert!(!text.contains("v1beta3") && !text.contains("192.0.2.11"), "{text}");
    assert_eq!(parse(text).unwrap().validate(host()), Ok(Vec::new()));
    assert_eq!(both(text).unwrap(), both(V1BETA3).unwrap());
    assert_eq!(parse(text).unwrap().migrated().unwrap(), migrated);
}

#[test]
fn the_printed_defaults_are_the_defaults() {
    let kinds = ["KubeletConfiguration", "KubeProxyConfiguration"].map(String::from);
    let mut documents = defaults::init(host(), &kinds).unwrap();
    documents.extend([defaults::join("W1"), defaults::reset(), defaults::upgrade()]);
    let text = yaml::to_stream(&documents);
    assert_eq!(parse(&text).unwrap().validate(host()), Ok(Vec::new()));
    let (printed, unsaid) = (init(text).unwrap().0, init(document("Init", "")).unwrap().0);
    assert_eq!((printed.cluster, printed.timeouts), (unsaid.cluster, unsaid.timeouts));
    assert_eq!(printed.kubelet.document, unsaid.kubelet.document);
}

#[test]
fn validation_refuses_what_the_commands_only_warn_about() {
    for (text, expected) in [
        (document("Cluster", "colour: red"), "k.yaml:3: colour: unknown field"),
        (document("Cluster", "") + "apiVersion: v1\nkind: Pod", "k.yaml:6: kind: ignoring \"Pod\""),
        (
            document("Cluster", "") + &document("Reset", "unmountFlags: [x]"),
            "k.yaml:7: unmountFlags[0]",
        ),
    ] {
        init(&text).unwrap();
        let refusal = parse(&text).unwrap().validate(HostDefaults::default()).unwrap_err();
        assert!(refusal.summary.starts_with(expected), "{refusal}");
    }
    assert!(parse("# nothing").unwrap().validate(host()).is_err());
}

#[test]
fn a_cluster_files_upgrade_document_is_validated_too() {
    let own = "apiVersion: kubetide.dev/v1alpha1\nkind: Cluster\n\
               hosts: [{name: cp1, address: 192.0.2.11, role: control-plane}]\n---\n";
    let text = own.to_owned() + &document("Upgrade", "apply: {imagePullPolicy: Seldom}");
    let refusal = parse(&text).unwrap().validate(host()).unwrap_err();
    assert!(refusal.summary.contains("apply.imagePullPolicy"), "{refusal}");
}

#[test]
fn slips_in_the_kubelets_document_only_warn() {
    let body = "maxPods: 1\nmaxPods: 2\nmaxpods: 3\nauthentication: {x590: {}}\nlater: 0\nlogging: {any: 1}\n\
                evictionHard: &e {a: b}\nevictionSoft: {<<: *e, a: c}";
    let text = document("Cluster", "") + KUBELET + body;
    let (config, warnings) = init(&text).unwrap();
    assert_eq!(
        (&config.kubelet.document["maxPods"], &config.kubelet.document["later"]),
        (&2.into(), &0.into())
    );
    assert_eq!(
        warnings,
        [
            "k.yaml:8: duplicate key maxPods",
            "k.yaml:10: authentication.x590: unknown field, passed on as it is; did you mean x509?",
            "k.yaml:11: later: unknown field, passed on as it is",
            "k.yaml:9: maxpods: unknown field, passed on as it is; did you mean maxPods?",
        ]
    );
    parse(&text).unwrap().validate(host()).unwrap();
    let later_slip = text + "\n---\n" + &document("Init", "dryRun: true\ndryRun: false");
    assert_eq!(parse(&later_slip).unwrap_err().summary, "k.yaml:19: duplicate key dryRun");
    let quoted = init(document("Cluster", "") + KUBELET + "failSwapOn: 'false'").unwrap_err();
    assert_eq!(quoted.summary, "k.yaml:7: failSwapOn: must be true or false, without quotes");
}

/// With quotes put on or taken off at random, a value may change its type. That must be refused.
#[test]
fn no_way_of_writing_a_file_gives_another_cluster() {
    fn write(value: &Value, indent: usize, random: &mut fastrand::Rng) -> String {
        let (margin, gap) = (" ".repeat(indent), " ".repeat(random.usize(1..3)));
        let deeper = indent + random.usize(1..5);
        match value {
            Value::Object(_) | Value::Array(_) if random.u8(..4) == 0 => value.to_string(),
            Value::Object(members) => (members.iter())
                .map(|(key, it)| format!("\n{margin}{key}:{gap}{}", write(it, deeper, random)))
                .collect(),
            Value::Array(items) => items
                .iter()
                .map(|it| format!("\n{margin}-{gap}{}", write(it, deeper, random)))
                .collect(),
            Value::String(text) if !text.is_empty() && random.u8(..30) == 0 => text.clone(),
            Value::String(text) if random.bool() => format!("'{text}'{gap}# note"),
            Value::Bool(_) | Value::Number(_) if random.u8(..30) == 0 => format!("'{value}'"),
            other => other.to_string(),
        }
    }
    let documents = yaml::parse_stream("", V1BETA3.as_bytes()).unwrap().documents;
    let (expected, mut random, mut accepted) =
        (both(V1BETA3).unwrap(), fastrand::Rng::with_seed(1), 0);
    for _ in 0..300 {
        let texts =
            documents.iter().map(|it| format!("\n---\n{}", write(&it.value, 0, &mut random)));
        let text =
            texts.collect::<String>().replace('\n', ["\n", "\r\n", " \n\n"][random.usize(..3)]);
        if let Ok(read) = both(&text) {
            assert_eq!(read, expected, "{text}");
            accepted += 1;
        }
    }
    assert!((150..300).contains(&accepted), "{accepted}");
}
