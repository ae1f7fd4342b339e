//! What `agent install` and `endpoint set` plan, and what they refuse.
#![cfg(test)]

use std::fmt::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use insta::assert_snapshot;
use jiff::Timestamp;
use kubetide_core::agent::Settings;
use kubetide_core::agent::lease::{Entry, Lease, State};
use kubetide_core::config::{
    AgentConfig, AgentFlags, ConfigFile, FloatingMode, HostDefaults, InitConfig, InitFlags,
};
use kubetide_core::facts::{Certificate, Files, Node, PairPaths};
use kubetide_core::kube::{ApiAccess, CaPin, HostPort, PENDING_ANNOTATION, paths};
use kubetide_core::network::{Address, Link};
use kubetide_core::plan::Plan;
use kubetide_core::planner::agent::install::{self, InstallFacts};
use kubetide_core::planner::agent::{AgentFacts, Server, VipManager};
use kubetide_core::planner::endpoint::{self, ControlPlane, EndpointFacts, Objects};
use kubetide_core::render::kubeconfig::Kubeconfig;
use kubetide_core::step::{ClusterStep, Step};
use kubetide_core::{Problem, Refusal, Secret};
use serde_json::json;

const VIP: &str = "10.0.0.100";

fn own() -> SocketAddr {
    "10.0.0.1:6443".parse().unwrap()
}

fn flags() -> AgentFlags {
    AgentFlags { vip: VIP.parse().ok(), ..AgentFlags::default() }
}

fn link(name: &str, subnet: &str) -> Link {
    let address =
        Address { net: subnet.parse().unwrap(), global: true, secondary: false, deprecated: false };
    Link { name: name.into(), addresses: vec![address], ..Link::default() }
}

fn node(name: &str, annotation: Option<&str>) -> Node {
    let notes = annotation.map_or(json!({}), |key| json!({key: "set"}));
    Node::from_object(&json!({"metadata": {"name": name, "annotations": notes}})).unwrap()
}

fn shown(plan: Result<Plan, Refusal>) -> String {
    let mut text = String::new();
    match plan {
        Err(Refusal(problems)) => {
            problems.iter().for_each(|it| writeln!(text, "refused: {it}").unwrap())
        }
        Ok(plan) => {
            plan.tasks()
                .iter()
                .for_each(|task| writeln!(text, "{}", task.step.summary().text).unwrap());
            plan.warnings
                .iter()
                .chain(&plan.advice)
                .for_each(|it| writeln!(text, "warning: {it}").unwrap());
            plan.unchecked.iter().for_each(|it| writeln!(text, "not done: {it}").unwrap());
        }
    }
    text
}

fn kubeadms_host() -> InstallFacts {
    let mut agent = AgentFacts { program: "/opt/bin/kubetide".into(), ..AgentFacts::default() };
    agent.environment.links.push(link("eth0", "10.0.0.1/24"));
    let cluster = AgentConfig::default().with(&flags()).unwrap();
    InstallFacts {
        settings: Settings { node: "cp1".parse().unwrap(), api: own(), standby: false, cluster },
        agent,
        admin: ApiAccess::file(paths::ADMIN_CONF),
        ca_file: paths::DEFAULT_CA_CERT.into(),
        node: None,
        server: Server { endpoint: "api.example.com:6443".parse().ok(), ..Server::default() },
        endpoint_addresses: [VIP.parse().unwrap()].into(),
        kubelet_args: vec!["--bootstrap-kubeconfig=/b".into()],
        kubelet_flags_file: Some("KUBELET_KUBEADM_ARGS=\"\"\n".into()),
    }
}

#[test]
fn installing() {
    type Change = fn(&mut InstallFacts);
    let cases: [(&str, Change); 9] = [
        ("a host that kubeadm made", |_| {}),
        ("a load balancer's port", |host| {
            host.server.endpoint = "api.example.com:8443".parse().ok()
        }),
        ("a server on one address", |host| host.server.bind_address = Some(own().ip())),
        ("the host's own address", |host| {
            host.agent.environment.links.push(link("eth1", "10.0.0.100/24"))
        }),
        ("kube-vip as a static pod", |host| {
            host.agent
                .environment
                .vip_managers
                .push(VipManager::KubeVipPod("/manifests/vip.yaml".into()))
        }),
        ("kube-vip as a DaemonSet", |host| {
            host.agent
                .environment
                .vip_managers
                .push(VipManager::KubeVipDaemonSet { namespace: "ns".into(), name: "vip".into() })
        }),
        ("standing by, from a passing place", |host| {
            host.agent.environment.vip_managers.push(VipManager::Keepalived("/k.conf".into()));
            (host.settings.standby, host.agent.program) = (true, "/tmp/kubetide".into());
            host.kubelet_args.push("--node-ip=10.0.0.1".into());
        }),
        ("removeDeadAfter with external etcd", |host| {
            host.settings.cluster.remove_dead_after = Some(Duration::from_secs(60));
            host.server.has_external_etcd = true;
        }),
        ("another address than the other agents'", |host| {
            let address = "10.0.0.99".parse().ok();
            let other = Entry {
                node: "cp2".parse().unwrap(),
                api: own(),
                address,
                state: State::Holding,
                heartbeat: None,
            };
            host.agent.cluster.lease = Some(Lease { roster: vec![other], ..Lease::default() });
            host.agent.cluster.config =
                AgentConfig::default().with(&AgentFlags { vip: address, ..flags() }).unwrap();
        }),
    ];
    let show = |(title, change): (&str, Change)| {
        let mut host = kubeadms_host();
        change(&mut host);
        format!("== {title}\n{}\n", shown(install::plan(&host)))
    };
    assert_snapshot!(cases.map(show).concat());
}

#[test]
fn flags_change_only_what_they_name() {
    let mut facts = AgentFacts::default();
    facts.environment.links.push(link("lo", "10.0.0.100/32"));
    let hook = AgentFlags { vip_hook: Some("/hook".into()), ..flags() };
    facts.cluster.config = install::choose(&hook, &facts).unwrap();
    let longer =
        AgentFlags { vip_lease_duration: Some(Duration::from_secs(8)), ..AgentFlags::default() };
    let floating = install::choose(&longer, &facts).unwrap().floating.unwrap();
    assert_eq!(
        (floating.mode, floating.hook, floating.lease_duration.as_secs()),
        (FloatingMode::Routed, hook.vip_hook, 8)
    );
}

fn init(own_fields: &str, cluster_fields: &str, agent: AgentFlags) -> Result<InitConfig, Problem> {
    let text = format!(
        "apiVersion: kubetide.dev/v1alpha1\nkind: Cluster\n{own_fields}\n---\n\
         apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\n{cluster_fields}"
    );
    let host = HostDefaults {
        hostname: "cp1".into(),
        default_address: Some(own().ip()),
        kubelet_version: "v1.34.3".parse().ok(),
        ..HostDefaults::default()
    };
    let file = ConfigFile::parse("k.yaml", text.as_bytes())?;
    Ok(InitConfig::resolve(Some(&file), &InitFlags { agent, ..InitFlags::default() }, &host)?.0)
}

#[test]
fn the_address_is_the_endpoint_unless_one_is_given() {
    let cluster =
        init("floatingAddress: {address: 'fd00::1'}", "", AgentFlags::default()).unwrap().cluster;
    assert_eq!(cluster.control_plane_endpoint, "[fd00::1]:6443".parse().ok());
    let cluster = init("", "controlPlaneEndpoint: api.example.com", flags()).unwrap().cluster;
    assert_eq!(cluster.control_plane_endpoint, "api.example.com:6443".parse().ok());
    assert_eq!(cluster.api_server_cert_sans, [VIP]);
}

#[test]
fn bad_settings() {
    let in_file = [
        "floatingAddress: {address: 10.0.0.100/24}",
        "floatingAddress: {address: 127.0.0.1}",
        "floatingAddress: {mode: routed}",
        "floatingAddress: {adress: 10.0.0.100}",
        "floatingAddress: {address: 10.0.0.100, hook: /hook}",
        "floatingAddress: {address: 10.0.0.100, mode: routed, hook: hook}",
        "floatingAddress: {address: 10.0.0.100, mode: routed, interface: eth0}",
        "floatingAddress: {address: 10.0.0.100, leaseDuration: 1s}",
        "removeDeadAfter: 5s",
        "hosts: []",
    ];
    let mut refusals = Vec::from(in_file.map(|fields| init(fields, "", AgentFlags::default())));
    refusals.push(init("", "", AgentFlags { vip_hook: Some("/hook".into()), ..flags() }));
    let alone = AgentConfig::default().with(&AgentFlags {
        vip: None,
        vip_mode: Some(FloatingMode::Routed),
        ..flags()
    });
    let problems = refusals.into_iter().map(|result| result.unwrap_err()).chain(alone.err());
    assert_snapshot!(Vec::from_iter(problems.map(|problem| problem.to_string())).join("\n"));
}

fn kubeconfig(server: &str) -> String {
    Kubeconfig::cluster_only("", &format!("https://{server}"), "CA").to_yaml().expose().into()
}

/// A control plane whose endpoint is a load balancer, and a worker.
fn behind(endpoint: &str) -> EndpointFacts {
    let mut kubeconfigs = Files::default();
    for (path, server) in [(paths::ADMIN_CONF, endpoint), (paths::KUBELET_CONF, "10.0.0.1:6443")] {
        kubeconfigs.0.insert(path.into(), Secret::new(kubeconfig(server)));
    }
    let certificate = Certificate {
        organizations: Default::default(),
        pin: CaPin::from_spki_der(b""),
        common_name: "kube-apiserver".into(),
        is_ca: false,
        algorithm: None,
        not_before: Timestamp::UNIX_EPOCH,
        not_after: Timestamp::UNIX_EPOCH,
        dns_names: Vec::new(),
        ips: Vec::new(),
    };
    let pair = |name| PairPaths::new(Path::new("/pki"), name);
    EndpointFacts {
        name: "cp1".parse().unwrap(),
        api: ApiAccess::file(paths::ADMIN_CONF),
        kubeconfigs,
        nodes: vec![node("cp1", None), node("w1", None)],
        objects: Objects {
            kubeadm_config: json!({"data": {"ClusterConfiguration": format!("controlPlaneEndpoint: {endpoint}\nfuture: kept")}}),
            cluster_info: json!({"data": {"kubeconfig": kubeconfig(endpoint)}}),
            proxy_config: json!({"data": {"kubeconfig.conf": kubeconfig(endpoint)}}),
            proxy: json!({}),
        },
        control_plane: Some(ControlPlane {
            address: own(),
            files: pair("apiserver"),
            certificate,
            issuer: Some(pair("ca")),
            lacking: vec![own()],
            silent: Vec::new(),
        }),
    }
}

#[test]
fn setting_an_endpoint() {
    let endpoint: HostPort = format!("{VIP}:6443").parse().unwrap();
    let plan = |facts: &EndpointFacts| endpoint::plan(&endpoint, facts);
    let mut facts = behind("lb.example.com:443");
    let mut text = format!("== the only control plane\n{}", shown(plan(&facts)));
    for task in plan(&facts).unwrap().tasks() {
        if let Step::Cluster(_, ClusterStep::Patch { patches, .. }) = &task.step {
            text += patches[0].1["data"]["ClusterConfiguration"].as_str().unwrap_or_default();
        }
    }
    facts.control_plane.as_mut().unwrap().lacking.push("10.0.0.2:6443".parse().unwrap());
    text += &format!("\n== the first of two\n{}", shown(plan(&facts)));
    facts.control_plane.as_mut().unwrap().issuer = None;
    text += &format!("\n== an external CA\n{}", shown(plan(&facts)));
    facts.control_plane = None;
    text += &format!("\n== a worker, too early\n{}", shown(plan(&facts)));

    let mut worker = EndpointFacts { control_plane: None, ..behind(&endpoint.to_string()) };
    text += &format!("\n== a worker that has no mark\n{}", shown(plan(&worker)));
    worker
        .kubeconfigs
        .0
        .insert(paths::KUBELET_CONF.into(), Secret::new(kubeconfig(&endpoint.to_string())));
    assert_eq!(shown(plan(&worker)), "");
    worker.nodes[0] = node("cp1", Some(PENDING_ANNOTATION));
    text +=
        &format!("\n== a worker whose run was killed before the restart\n{}", shown(plan(&worker)));
    assert_snapshot!(text);
}

#[test]
fn a_kube_vip_that_announces_services_is_not_to_be_stopped() {
    let mut host = kubeadms_host();
    let around = &mut host.agent.environment;
    around.vip_managers.push(VipManager::KubeVipPod("/manifests/vip.yaml".into()));
    around.kube_vip_services.push("shop/web".into());
    let refusal = shown(install::plan(&host));
    assert!(
        refusal.contains("would go down with it: shop/web")
            && refusal.contains("cp_enable to false"),
        "{refusal}"
    );

    let has = |container| {
        let pod = serde_json::json!({"spec": {"containers": [container]}});
        kubetide_core::planner::agent::kube_vip_has(&pod, "svc_enable", "services")
    };
    let variable = |value| serde_json::json!({"env": [{"name": "svc_enable", "value": value}]});
    assert_eq!([has(variable("True")), has(variable("false"))], [Some(true), Some(false)]);
    assert_eq!(has(serde_json::json!({"args": ["manager", "--services"]})), Some(true));
    assert_eq!(has(serde_json::json!({"args": ["manager"]})), None);
}
