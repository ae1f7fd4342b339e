use std::time::Duration;

use serde_json::json;

use super::*;
use crate::Problem;

const TOKEN: &str = "abcdef.0123456789abcdef";

pub(crate) fn host() -> HostDefaults {
    HostDefaults {
        default_ipv6_address: Default::default(),
        hostname: "CP1".into(),
        default_address: "192.0.2.11".parse().ok(),
        kubelet_version: "v1.34.3".parse().ok(),
        cri_sockets: Vec::new(),
    }
}

/// A v1beta4 document whose body starts on line 3.
pub(crate) fn document(kind: &str, body: &str) -> String {
    format!("apiVersion: kubeadm.k8s.io/v1beta4\nkind: {kind}Configuration\n{body}\n---\n")
}

pub(crate) fn init(bytes: impl AsRef<[u8]>) -> Result<(InitConfig, Vec<String>), Problem> {
    let file = ConfigFile::parse("k.yaml", bytes.as_ref())?;
    InitConfig::resolve(Some(&file), &InitFlags::default(), &host())
}

fn join(body: &str) -> Result<(JoinConfig, Vec<String>), Problem> {
    let file = ConfigFile::parse("k.yaml", document("Join", body).as_bytes())?;
    JoinConfig::resolve(Some(&file), &JoinFlags::default(), &host())
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Problem>, start: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.starts_with(start), "{message:?} does not start with {start:?}");
    assert!(!message.contains("0123456789"), "{message:?} shows a secret");
}

#[test]
fn cluster_refusals_name_line_and_field() {
    for (body, expected) in [
        ("clustername: a", "3: clustername: unknown field; did you mean clusterName?"),
        (
            "networking:\n  podSubent: a",
            "4: networking.podSubent: unknown field; did you mean podSubnet?",
        ),
        (
            "scheduler: {extraArgs: [{name: \u{2013}v}]}",
            "3: scheduler.extraArgs: an argument's name must be one word",
        ),
        ("clusterName: a\nclusterName: b", "4: duplicate key clusterName"),
        ("clusterName: a\n  b: c", "4: invalid YAML"),
        ("kubernetesVersion: 1.30", "3: kubernetesVersion: must be text: put the value in quotes"),
        ("kubernetesVersion: v1.31.9", "3: kubernetesVersion: Kubernetes v1.31.9 is not supported"),
        ("kubernetesVersion: stable-1.3", "3: kubernetesVersion: \"stable-1.3\" does not match"),
        ("networking: {serviceSubnet: 10.0.0.0/8}", "3: networking.serviceSubnet: is too large"),
        ("networking: {podSubnet: 10.0.0.0/25}", "3: networking.podSubnet: 10.0.0.0/25 cannot be"),
        (
            "networking: {podSubnet: '10.0.0.0/16,10.1.0.0/16'}",
            "3: networking.podSubnet: must be one",
        ),
        ("networking: {dnsDomain: 'a {'}", "3: networking.dnsDomain: must be a DNS name"),
        ("apiServer:\n  certSANs:\n  - a\n  - a_b", "6: apiServer.certSANs[1]: must be an IP"),
        ("scheduler: {extraArgs: {v: '1'}}", "3: scheduler.extraArgs: must be a list"),
        ("scheduler: {extraArgs: [{name: --v}]}", "3: scheduler.extraArgs: write each"),
        ("certificatesDir: pki", "3: certificatesDir: \"pki\" is not an absolute path"),
        ("encryptionAlgorithm: DSA", "3: encryptionAlgorithm: \"DSA\" is not one of RSA-2048"),
        ("featureGates: {Fast: true}", "3: featureGates.Fast: \"Fast\" is not one of"),
        ("etcd: {local: {}, external: {endpoints: ['http://a']}}", "3: etcd: local and external"),
        (
            "etcd: {external: {endpoints: ['http://a'], caFile: /a}}",
            "3: etcd.external.endpoints: must be URLs",
        ),
    ] {
        assert_refused(init(document("Cluster", body)), &format!("k.yaml:{expected}"));
    }
}

#[test]
fn init_refusals_keep_secrets() {
    for (body, expected) in [
        (
            "bootstrapTokens: [{token: abcdef.0123456789}]",
            "bootstrapTokens[0].token: the token is malformed",
        ),
        ("bootstrapTokens: abcdef.0123456789abcdef", "bootstrapTokens: must be a list"),
        (
            "bootstrapTokens: [{ttl: 1h, expires: '2030-01-01T00:00:00Z'}]",
            "bootstrapTokens[0]: ttl and expires",
        ),
        ("certificateKey: 0123456789ab", "certificateKey: the certificate key is malformed"),
        (
            "localAPIEndpoint: {advertiseAddress: 127.0.0.1}",
            "localAPIEndpoint.advertiseAddress: other nodes",
        ),
        ("localAPIEndpoint: {bindPort: 70000}", "localAPIEndpoint.bindPort: must be from 1"),
        (
            "nodeRegistration: {taints: [{key: a}]}",
            "nodeRegistration.taints[0].effect: is required",
        ),
        (
            "nodeRegistration: {name: a, kubeletExtraArgs: [{name: hostname-override, value: b}]}",
            "nodeRegistration.kubeletExtraArgs: hostname-override is b",
        ),
    ] {
        assert_refused(init(document("Init", body)), &format!("k.yaml:3: {expected}"));
    }
}

#[test]
fn documents_of_the_wrong_sort_are_refused() {
    let cluster = document("Cluster", "");
    for (text, expected) in [
        (String::new(), "k.yaml has no InitConfiguration or ClusterConfiguration"),
        ("a: b".into(), "k.yaml:1: a document needs both"),
        (cluster.repeat(2), "k.yaml:5: a second ClusterConfiguration"),
        (cluster.replace("v1beta4", "v1beta2"), "k.yaml:1: apiVersion: ClusterConfiguration of"),
        (document("cluster", ""), "k.yaml:2: kind: unknown kind; did you mean Cluster"),
        (
            "apiVersion: kubetide.dev/v2\nkind: Cluster".into(),
            "k.yaml:1: apiVersion: this kubetide reads only",
        ),
    ] {
        assert_refused(init(text), expected);
    }
}

#[test]
fn unknown_fields_warn_and_have_no_effect() {
    let text = document(
        "Cluster",
        "colour: red\nproxy: {disabled: true}\ndns: {token:abcdef.0123456789abcdef}",
    );
    let (config, warnings) = init(text.replace("v1beta4", "v1beta3")).unwrap();
    assert!(!config.cluster.proxy_disabled);
    assert_eq!(
        warnings,
        [
            "k.yaml: kubeadm.k8s.io/v1beta3 is deprecated; kubetide config migrate rewrites it",
            "k.yaml:3: colour: unknown field",
            "k.yaml:5: dns.token...: unknown field",
            "k.yaml:4: proxy: exists only in kubeadm.k8s.io/v1beta4",
        ]
    );
}

#[test]
fn the_way_a_file_was_saved_does_not_matter() {
    let text = document("Cluster", "clusterName: é") + &document("Init", "dryRun: true");
    let utf16 = |unit: fn(u16) -> [u8; 2]| -> Vec<u8> {
        format!("\u{feff}{text}").encode_utf16().flat_map(unit).collect()
    };
    let as_json = r#"{"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", "clusterName": "é"}"#;
    for saved in [
        format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(),
        format!("# note\n---\n---\n{text}# end").into_bytes(),
        format!("{as_json}\n---\n{}", document("Init", "dryRun: yes")).into_bytes(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        assert_eq!(init(saved).unwrap(), init(&text).unwrap());
    }
}

#[test]
fn flags_and_both_api_versions_give_the_same_settings() {
    let flags = InitFlags {
        pod_network_cidr: Some("10.244.0.0/16".into()),
        control_plane_endpoint: Some("api.test".into()),
        token: TOKEN.parse().ok(),
        ..InitFlags::default()
    };
    let settings = InitConfig::resolve(None, &flags, &host()).unwrap().0.settings();
    assert_eq!(settings["ClusterConfiguration.networking.podSubnet"], "10.244.0.0/16");
    assert_eq!(settings["InitConfiguration.nodeRegistration.name"], "cp1");
    let body = "controlPlaneEndpoint: api.test:6443\nnetworking: {podSubnet: 10.244.0.0/16}";
    assert_eq!(init(document("Cluster", body)).unwrap().0.settings(), settings);

    let list =
        document("Cluster", "scheduler: {extraArgs: [{name: v, value: '2'}, {name: a, value: b}]}");
    let map =
        document("Cluster", "scheduler: {extraArgs: {a: b, v: '2'}}").replace("v1beta4", "v1beta3");
    assert_eq!(init(list).unwrap().0.settings(), init(map).unwrap().0.settings());
}

#[test]
fn settings_tell_secrets_apart_without_showing_them() {
    let shown = |secret| {
        let body = format!("apiServer: {{extraEnvs: [{{name: KEY, value: {secret}}}]}}");
        format!("{:?}", init(document("Cluster", &body)).unwrap().0.settings())
    };
    assert_ne!(shown("hunter2"), shown("hunter3"));
    assert!(!shown("hunter2").contains("hunter2"));
}

#[test]
fn flags_are_named_in_refusals_and_few_go_with_a_file() {
    let bad = InitFlags { service_cidr: Some("x".into()), ..InitFlags::default() };
    assert_refused(
        InitConfig::resolve(None, &bad, &host()),
        "--service-cidr: \"x\" is not a subnet",
    );
    let text = document("Init", "nodeRegistration: {name: a, ignorePreflightErrors: [Swap]}");
    let file = ConfigFile::parse("k.yaml", text.as_bytes()).unwrap();
    let refused = InitConfig::resolve(Some(&file), &bad, &host());
    assert_refused(refused, "--config cannot be combined with --service-cidr");

    let allowed = InitFlags {
        node_name: "b".parse().ok(),
        ignore_preflight_errors: vec!["NumCPU".into(), String::new()],
        skip_phases: vec!["addon/kube-proxy".into()],
        ..InitFlags::default()
    };
    let (config, _) = InitConfig::resolve(Some(&file), &allowed, &host()).unwrap();
    assert_eq!(config.node.name.as_str(), "b");
    assert_eq!(config.node.ignore_preflight_errors, ["numcpu", "swap"]);
    assert_eq!((config.cluster.proxy_disabled, config.cluster.dns.disabled), (true, false));
}

#[test]
fn component_documents_keep_unknown_fields_and_zeros() {
    let kubelet = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n\
                   fromTheFuture: {a: 0}\nmaxPods: 0\nhealthzPort: 0\nsyncFrequency: 90s";
    let (config, warnings) = init(document("Cluster", "") + kubelet).unwrap();
    let read = ["fromTheFuture", "maxPods", "healthzPort", "syncFrequency", "clusterDNS"]
        .map(|name| &config.kubelet.document[name]);
    assert_eq!(json!(read), json!([{"a": 0}, 0, 0, "1m30s", ["10.96.0.10"]]));
    assert_eq!(
        warnings,
        [
            "k.yaml:7: fromTheFuture: unknown field, passed on as it is",
            "k.yaml:9: healthzPort: differs from the recommended 10248"
        ]
    );
    assert!(config.kubelet.user_supplied && !config.proxy.user_supplied);
}

#[test]
fn a_stored_configuration_reads_back_and_its_oddities_only_warn() {
    let body =
        "etcd: {local: {imageTag: 3.5.16-0}}\napiServer: {extraArgs: [{name: a, value: ''}]}";
    let cluster = init(document("Cluster", body)).unwrap().0.cluster;
    let stored = crate::codec::yaml::to_string(&cluster.to_document());
    assert_eq!(ClusterConfig::from_stored(&stored, 6443), Ok((cluster, Vec::new())));

    let odd =
        stored.replace("v1.34.3", "v1.28.0") + "clusterName: b\nDNS: {}\nfeatureGates: {Old: true}";
    let (cluster, warnings) = ClusterConfig::from_stored(&odd, 6443).unwrap();
    assert_eq!((cluster.cluster_name.as_str(), warnings.len()), ("b", 3));
}

#[test]
fn join_needs_one_trustworthy_way_to_find_the_cluster() {
    let mut flags = JoinFlags {
        api_server_endpoint: "api.test:6443".parse().ok(),
        token: TOKEN.parse().ok(),
        ..JoinFlags::default()
    };
    let resolve = |flags: &JoinFlags| JoinConfig::resolve(None, flags, &host());
    assert_refused(resolve(&flags), "--discovery-token-ca-cert-hash: is required");
    assert_refused(resolve(&JoinFlags::default()), "discovery: join needs");
    assert_refused(
        join("discovery: {file: {}, bootstrapToken: {}}"),
        "k.yaml:3: discovery: use either",
    );
    assert_refused(
        join("discovery: {file: {kubeConfigPath: 'http://a'}}"),
        "k.yaml:3: discovery.file.kube",
    );

    flags.discovery_token_unsafe_skip_ca_verification = true;
    let (worker, _) = resolve(&flags).unwrap();
    assert_eq!((worker.tls_bootstrap_token, worker.node.taints), (TOKEN.parse().ok(), Vec::new()));

    let body = "discovery: {file: {kubeConfigPath: 'file:///a'}}\ncontrolPlane: {}\ntimeouts: {discovery: 9s}";
    let (member, _) = join(body).unwrap();
    assert_eq!(member.discovery, Discovery::File { path: "/a".into() });
    assert_eq!(member.node.taints, [Taint::control_plane()]);
    assert_eq!(member.timeouts.discovery, Duration::from_secs(9));
    assert_eq!(
        member.settings()["JoinConfiguration.controlPlane.localAPIEndpoint.bindPort"],
        "6443"
    );
}

#[test]
fn reset_takes_force_beside_a_file_and_guesses_nothing() {
    let text = document("Reset", "unmountFlags: [MNT_DETACH]");
    let file = ConfigFile::parse("k.yaml", text.as_bytes()).unwrap();
    let flags = ResetFlags { force: true, ..ResetFlags::default() };
    let (config, _) = ResetConfig::resolve(Some(&file), &flags).unwrap();
    assert_eq!((config.force, config.unmount_flags), (true, vec![UnmountFlag::Detach]));
    assert_eq!((config.cri_socket, config.certificates_dir), (None, None));
    let plain = ResetConfig::resolve(None, &ResetFlags::default()).unwrap();
    assert_eq!(plain, (ResetConfig::default(), Vec::new()));
}

#[test]
fn the_ipv6_wildcard_prefers_an_ipv6_address() {
    let flags =
        InitFlags { apiserver_advertise_address: "::".parse().ok(), ..InitFlags::default() };
    for (ipv6, expected) in [("fd00::11", "fd00::11"), ("", "192.0.2.11")] {
        let host = HostDefaults { default_ipv6_address: ipv6.parse().ok(), ..host() };
        assert_eq!(
            InitConfig::resolve(None, &flags, &host).unwrap().0.api.ip().to_string(),
            expected
        );
    }
}
