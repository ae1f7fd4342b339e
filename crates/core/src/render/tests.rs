use std::path::Path;

use super::*;
use crate::codec::yaml;
use crate::config::InitConfig;
use crate::config::tests::{document, init};
use crate::facts::StaticPod;
use crate::kube::token::{ListedToken, TokenSpec};
use crate::kube::{Component, Kind, ObjectRef};

struct Setup {
    config: InitConfig,
    host: HostProfile,
}

impl Setup {
    fn new(init_body: &str, cluster_body: &str) -> Self {
        let text = document("Init", init_body) + &document("Cluster", cluster_body);
        let host = HostProfile { hostname: "cp1".into(), ..HostProfile::default() };
        Self { config: init(text).unwrap().0, host }
    }

    fn node(&self) -> ControlPlaneNode<'_> {
        let InitConfig { cluster, node, api, timeouts, .. } = &self.config;
        ControlPlaneNode { cluster, node, api: *api, timeouts, host: &self.host }
    }

    fn manifest(&self, component: Component) -> String {
        manifests::control_plane(&self.node(), component, false).contents
    }

    fn kubelet_files(&self, is_control_plane: bool) -> Vec<RenderedFile> {
        let InitConfig { cluster, kubelet, node, .. } = &self.config;
        let kubelet = &kubelet::for_node(kubelet, &self.host, &Default::default()).unwrap();
        kubelet::files(cluster, kubelet, node, is_control_plane, &self.host)
    }
}

#[test]
fn an_etcd_member_that_joins_over_ipv6() {
    let setup = Setup::new("localAPIEndpoint: {advertiseAddress: '2001:db8::2'}", "");
    let members = [("cp0", "https://[2001:db8::1]:2380"), ("cp1", "https://[2001:db8::2]:2380")]
        .map(|(name, url)| (name.to_owned(), url.to_owned()));
    let local = setup.config.cluster.etcd.local().unwrap();
    insta::assert_snapshot!(manifests::etcd(&setup.node(), local, &members).contents);
}

#[test]
fn an_api_server_with_extras_and_external_etcd() {
    let cluster = "
apiServer:
  extraArgs: [{name: authorization-config, value: /etc/authz/config.yaml}]
  extraEnvs: [{name: NO_PROXY, value: '*'}]
  extraVolumes: [{name: authz, hostPath: /srv/authz, mountPath: /etc/authz, readOnly: true}]
etcd:
  external: {endpoints: ['https://e:2379'], caFile: /srv/e/ca/a.crt, certFile: /srv/e/b.crt, keyFile: /srv/e/b.key}";
    let mut setup = Setup::new("", cluster);
    setup.host.ca_dirs = vec!["/etc/pki/ca-trust".into()];
    setup.host.proxy_env =
        ["NO_PROXY", "http_proxy"].map(|name| (name.into(), "host".into())).into();
    insta::assert_snapshot!(setup.manifest(Component::ApiServer));
}

#[test]
fn the_kubelet_files_of_a_tainted_worker() {
    let node = "nodeRegistration: {name: w1, taints: [{key: a, value: b, effect: NoExecute}]}";
    let mut setup = Setup::new(node, "");
    setup.host.systemd_resolved = true;
    let show = |file: &RenderedFile| {
        format!("# {} {:o}\n{}", file.path.display(), file.mode, file.contents)
    };
    insta::assert_snapshot!(setup.kubelet_files(false).iter().map(show).collect::<String>());
}

#[test]
fn a_kubelet_argument_stays_one_word() {
    let node = r#"nodeRegistration: {kubeletExtraArgs: [{name: a, value: 'x "$y'}]}"#;
    let files = Setup::new(node, "kubernetesVersion: v1.35.0").kubelet_files(true);
    assert_eq!(files[0].contents.trim_end(), r#"KUBELET_KUBEADM_ARGS="--a=x\\ \\\"\$y""#);
}

#[test]
fn behaviour_follows_the_release() {
    let at = |version| {
        let extra = "scheduler: {extraArgs: [{name: a, value: '2'}, {name: a, value: '1'}]}";
        Setup::new("", &format!("kubernetesVersion: {version}\ncontrolPlaneEndpoint: api\n{extra}"))
    };
    let traits = |setup: Setup| {
        let flags = &setup.kubelet_files(true)[0].contents;
        [
            certs::kubeconfigs(&setup.node())[2].server.to_string() == "api:6443",
            flags.contains("--container-runtime-endpoint"),
            !kubelet::node_annotations(&setup.config.cluster, &setup.config.node).is_empty(),
            setup.manifest(Component::Etcd).contains("--experimental-initial-corrupt-check"),
            StaticPod::parse(&setup.manifest(Component::Scheduler)).unwrap().flag("a") == Some("2"),
            !certs::leaves(&setup.node())[1].spec.organizations.is_empty(),
            flags.contains("--pod-infra-container-image"),
            setup.manifest(Component::ControllerManager).contains("flexvolume-dir"),
        ]
    };
    // Each release drops the next of the traits above.
    for (version, dropped) in [
        ("1.32.0", 0),
        ("1.33.4", 1),
        ("1.34.3", 4),
        ("1.34.4", 5),
        ("1.34.8", 6),
        ("1.35.5", 7),
        ("1.36.1", 8),
    ] {
        assert_eq!(traits(at(version)), std::array::from_fn(|index| index >= dropped), "{version}");
    }
}

#[test]
fn health_checks_follow_extra_arguments() {
    let cluster = "
scheduler: {extraArgs: [{name: bind-address, value: 0.0.0.0}, {name: secure-port, value: '99'}]}
etcd: {local: {extraArgs: [{name: listen-metrics-urls, value: 'http://[::1]:9,http://b:1'}]}}";
    let setup = Setup::new("", cluster);
    assert_eq!(
        Component::ALL.map(|component| manifests::health_url(&setup.node(), component)),
        [
            "http://[::1]:9/readyz",
            "https://192.0.2.11:6443/livez",
            "https://127.0.0.1:10257/healthz",
            "https://127.0.0.1:99/livez",
        ]
    );
}

#[test]
fn the_api_server_certificate_covers_every_name_once() {
    let setup = Setup::new(
        "",
        "controlPlaneEndpoint: api\napiServer: {certSANs: [api, 192.0.2.11, '::2']}",
    );
    let spec = certs::leaves(&setup.node()).remove(0).spec;
    assert_eq!(
        spec.dns_names.join(" "),
        "api cp1 kubernetes kubernetes.default kubernetes.default.svc kubernetes.default.svc.cluster.local"
    );
    assert_eq!(format!("{:?}", spec.ips), "[10.96.0.1, 192.0.2.11, ::2]");
}

#[test]
fn an_edited_manifest_is_read_as_the_kubelet_would() {
    let pod = StaticPod::parse(
        "{kind: Pod, metadata: {name: etcd}, spec: {volumes: [{name: v, hostPath: {path: /d}}], containers: [
           {name: sidecar}, {name: etcd, image: i, command: [--a=1, --a-b=2], args: [--a, '3']}]}}",
    )
    .unwrap();
    assert_eq!([pod.flag("a"), pod.flag("a-b"), pod.flag("b")], [Some("3"), Some("2"), None]);
    assert_eq!((pod.image(), pod.host_path("v")), (Some("i"), Some(Path::new("/d"))));
    assert!(StaticPod::parse("kind: Service").is_err());
}

#[test]
fn a_token_secret_reads_back_and_does_not_show() {
    let (token, spec) = ("abcdef.0123456789abcdef".parse().unwrap(), TokenSpec::default());
    let secret = objects::token_secret(&token, &spec, "2030-01-01T00:00:00.7Z".parse().unwrap());
    assert_eq!(format!("{secret:?}"), "Secret kube-system/bootstrap-token-abcdef <secret>");
    let expires = "2030-01-02T00:00:00Z".parse().ok();
    let expected =
        ListedToken { token, description: None, expires, usages: spec.usages, groups: spec.groups };
    assert_eq!(ListedToken::from_secret(secret.value()), Ok(expected));
}

#[test]
fn the_stored_cluster_configuration() {
    let setup = Setup::new("skipPhases: [addon/coredns]", "networking: {podSubnet: 10.244.0.0/16}");
    let objects = objects::kubeadm_config(&setup.config.cluster);
    let texts: Vec<_> = objects.iter().map(|object| yaml::to_string(object.value())).collect();
    insta::assert_snapshot!(texts.join("---\n"));
}

#[test]
fn names_cannot_escape_their_url() {
    assert_eq!(ObjectRef::cluster(Kind::Node, "a/b?c").url_path(), "/api/v1/nodes/a%2Fb%3Fc");
    assert_eq!(
        ObjectRef::system(Kind::Role, "a:b").url_path(),
        "/apis/rbac.authorization.k8s.io/v1/namespaces/kube-system/roles/a%3Ab"
    );
}
