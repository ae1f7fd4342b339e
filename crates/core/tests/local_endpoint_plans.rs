//! How a node takes up the local endpoint, and gives it up.
#![cfg(test)]

use std::net::SocketAddr;

use insta::assert_snapshot;
use kubetide_core::Secret;
use kubetide_core::agent::balancer::{API_SERVERS, ApiServers};
use kubetide_core::config::AgentConfig;
use kubetide_core::config::{AgentFlags, HostDefaults, InitConfig, InitFlags};
use kubetide_core::facts::Node;
use kubetide_core::kube::{ApiAccess, LOCAL_ENDPOINT_ANNOTATION, paths};
use kubetide_core::planner::agent::local_endpoint::{BalancerFacts, LocalEndpointFacts, plan};
use kubetide_core::planner::endpoint::Objects;
use kubetide_core::render::kubeconfig::Kubeconfig;
use serde_json::json;

const SHARED: &str = "10.0.0.100:6443";

fn own() -> SocketAddr {
    "10.0.0.1:6443".parse().unwrap()
}

fn node(name: &str, is_switched: bool) -> Node {
    let notes = if is_switched { json!({LOCAL_ENDPOINT_ANNOTATION: "true"}) } else { json!({}) };
    Node::from_object(&json!({"metadata": {"name": name, "annotations": notes}})).unwrap()
}

fn kubeconfig(is_local: bool) -> Secret {
    let shared = Kubeconfig::cluster_only("", &format!("https://{SHARED}"), "ca");
    if is_local { shared.with_local_endpoint() } else { shared }.to_yaml()
}

/// A control plane, beside the worker w1, of a cluster in which nothing has switched.
fn before() -> LocalEndpointFacts {
    let mut balancer =
        BalancerFacts { program: "/opt/bin/kubetide".into(), ..BalancerFacts::default() };
    balancer.files.0.insert(paths::KUBELET_CONF.into(), kubeconfig(false));
    LocalEndpointFacts {
        is_wanted: true,
        name: "cp1".parse().unwrap(),
        api: ApiAccess::file(paths::ADMIN_CONF),
        own_api: Some(own()),
        servers: Some(ApiServers { serving: vec![own()], leaving: Vec::new() }),
        nodes: vec![node("cp1", false), node("w1", false)],
        objects: Objects {
            kubeadm_config: json!({"data": {"ClusterConfiguration": format!("controlPlaneEndpoint: {SHARED}")}}),
            proxy_config: json!({"data": {"kubeconfig.conf": kubeconfig(false).expose()}}),
            proxy: json!({}),
            ..Objects::default()
        },
        balancer,
    }
}

fn after() -> LocalEndpointFacts {
    let mut facts = before();
    let balancer = &mut facts.balancer;
    (balancer.is_installed, balancer.is_enabled, balancer.answers) = (true, true, true);
    for file in kubetide_core::render::balancer::files(&balancer.program) {
        balancer.files.0.insert(file.path, Secret::new(file.contents));
    }
    balancer.files.0.extend([
        (API_SERVERS.into(), Secret::new("{}")),
        (paths::KUBELET_CONF.into(), kubeconfig(true)),
    ]);
    facts.nodes = vec![node("cp1", true), node("w1", true)];
    facts.objects.proxy_config["data"]["kubeconfig.conf"] = kubeconfig(true).expose().into();
    facts.objects.proxy = json!({"spec": {"template": {"metadata": {"annotations": {"kubetide.dev/endpoint": "127.0.0.1:7445"}}}}});
    facts
}

#[test]
fn switching() {
    type Case = (&'static str, fn() -> LocalEndpointFacts, fn(&mut LocalEndpointFacts));
    let cases: [Case; 9] = [
        ("the first node leaves kube-proxy alone", before, |_| {}),
        ("the last node switches it", before, |it| it.nodes[1] = node("w1", true)),
        ("nothing is left", after, |_| {}),
        ("killed before the kubelet's restart", after, |it| it.nodes[0] = node("cp1", false)),
        ("killed before kube-proxy's", after, |it| it.objects.proxy = json!({})),
        ("the balancer knows no server that is left", after, |it| it.balancer.answers = false),
        ("turned off", after, |it| it.is_wanted = false),
        ("turned off, with no other endpoint", after, |it| {
            it.is_wanted = false;
            it.objects.kubeadm_config["data"]["ClusterConfiguration"] =
                "controlPlaneEndpoint: 127.0.0.1:7445".into();
        }),
        ("never on", before, |it| (it.is_wanted, it.servers) = (false, None)),
    ];
    let shown = cases.map(|(name, start, change)| {
        let mut facts = start();
        change(&mut facts);
        let lines = match plan(&facts) {
            Ok(plan) => Vec::from_iter(plan.tasks().iter().map(|task| task.step.summary().text)),
            Err(refusal) => Vec::from_iter(refusal.0.iter().map(|it| format!("refused: {it}"))),
        };
        format!("== {name}\n{}", lines.join("\n"))
    });
    assert_snapshot!(shown.join("\n"));
}

#[test]
fn a_kubeconfig_comes_back_as_it_was() {
    let local = Kubeconfig::parse(kubeconfig(true).expose()).unwrap();
    assert!(local.to_yaml().expose().contains("tls-server-name: kubernetes"));
    assert_eq!(local.with_server(&format!("https://{SHARED}")).to_yaml(), kubeconfig(false));
}

#[test]
fn it_is_the_clusters_endpoint_only_for_want_of_another() {
    let endpoints = |vip: Option<&str>| {
        let agent = AgentFlags {
            local_endpoint: Some(true),
            vip: vip.map(|it| it.parse().unwrap()),
            ..AgentFlags::default()
        };
        let flags = InitFlags {
            agent,
            apiserver_advertise_address: Some(own().ip()),
            kubernetes_version: Some("v1.34.3".into()),
            node_name: "cp1".parse().ok(),
            ..InitFlags::default()
        };
        let cluster =
            InitConfig::resolve(None, &flags, &HostDefaults::default().with_any_address())
                .unwrap()
                .0
                .cluster;
        [cluster.endpoint(own()), cluster.outside_endpoint(own())].map(|it| it.to_string())
    };
    assert_eq!(endpoints(None), ["127.0.0.1:7445", "10.0.0.1:6443"]);
    assert_eq!(endpoints(Some("10.0.0.100")), [SHARED; 2]);
}

#[test]
fn the_flag_turns_it_off_and_its_absence_does_not() {
    let on = AgentConfig { local_endpoint: true, ..AgentConfig::default() };
    let with = |local_endpoint| {
        on.with(&AgentFlags { local_endpoint, ..AgentFlags::default() }).unwrap().local_endpoint
    };
    assert_eq!([with(None), with(Some(false))], [true, false]);
}
