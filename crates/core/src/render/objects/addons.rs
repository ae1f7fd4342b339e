//! CoreDNS and kube-proxy.

use serde_json::{Value, json};

use super::component_map;
use super::rbac::{allow_reading, cluster_binding, cluster_role, group, service_account};
use crate::codec::yaml;
use crate::config::{CONTROL_PLANE_ROLE, ClusterConfig, ComponentConfig};
use crate::kube::Host;
use crate::kube::token::DEFAULT_GROUP;
use crate::kube::{HostPort, Kind, Object, ObjectRef};
use crate::render::kubeconfig::SERVER_NAME;
use crate::render::{HostProfile, images};

const COREDNS: &str = "coredns";
/// The Service and the label keep the name of CoreDNS's predecessor.
const KUBE_DNS: &str = "kube-dns";
const KUBE_PROXY: &str = "kube-proxy";
const DNS_PORTS: [(&str, u16, &str); 3] =
    [("dns", 53, "UDP"), ("dns-tcp", 53, "TCP"), ("metrics", 9153, "TCP")];

fn in_system(kind: Kind, name: &str, body: Value) -> Object {
    Object::new(ObjectRef::system(kind, name), body)
}

/// The body of a Deployment or DaemonSet, whose pods run on Linux nodes.
fn workload(app: &str, mut spec: Value, mut pod: Value) -> Value {
    let labels = json!({"k8s-app": app});
    pod["nodeSelector"] = json!({"kubernetes.io/os": "linux"});
    spec["selector"] = json!({"matchLabels": labels});
    spec["template"] = json!({"metadata": {"labels": labels}, "spec": pod});
    json!({"metadata": {"labels": labels}, "spec": spec})
}

pub fn coredns(cluster: &ClusterConfig) -> Vec<Object> {
    let watch = |group: &str, resources: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": ["list", "watch"]});
    let rules = json!([
        watch("", &["endpoints", "services", "pods", "namespaces"]),
        watch("discovery.k8s.io", &["endpointslices"]),
    ]);

    let corefile = corefile(&cluster.networking.dns_domain);
    vec![
        in_system(Kind::ConfigMap, COREDNS, json!({"data": {"Corefile": corefile}})),
        cluster_role("system:coredns", rules),
        cluster_binding("system:coredns", "system:coredns", service_account(COREDNS)),
        in_system(Kind::ServiceAccount, COREDNS, json!({})),
        coredns_deployment(cluster),
        in_system(Kind::Service, KUBE_DNS, dns_service(cluster)),
    ]
}

pub fn coredns_deployment(cluster: &ClusterConfig) -> Object {
    let rollout = json!({
        "replicas": 2,
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 1}},
    });
    in_system(Kind::Deployment, COREDNS, workload(KUBE_DNS, rollout, coredns_pod(cluster)))
}

/// Whether it is the unedited default, for any domain.
pub fn is_default_corefile(text: &str) -> bool {
    let domain = text.split_whitespace().skip_while(|word| *word != "kubernetes").nth(1);
    domain.is_some_and(|domain| text == corefile(domain))
}

/// The spacing matters: `kubeadm upgrade` replaces only a Corefile that it knows as a default.
fn corefile(domain: &str) -> String {
    format!(
        ".:53 {{
    errors
    health {{
       lameduck 5s
    }}
    ready
    kubernetes {domain} in-addr.arpa ip6.arpa {{
       pods insecure
       fallthrough in-addr.arpa ip6.arpa
       ttl 30
    }}
    prometheus :9153
    forward . /etc/resolv.conf {{
       max_concurrent 1000
    }}
    cache 30 {{
       disable success {domain}
       disable denial {domain}
    }}
    loop
    reload
    loadbalance
}}
"
    )
}

fn coredns_pod(cluster: &ClusterConfig) -> Value {
    let other_replica = json!({
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {
            "matchExpressions": [{"key": "k8s-app", "operator": "In", "values": [KUBE_DNS]}],
        },
    });
    json!({
        "containers": [coredns_container(cluster)],
        "serviceAccountName": COREDNS,
        "priorityClassName": "system-cluster-critical",
        "dnsPolicy": "Default",
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 100, "podAffinityTerm": other_replica},
        ]}},
        "tolerations": [
            {"key": "CriticalAddonsOnly", "operator": "Exists"},
            {"key": CONTROL_PLANE_ROLE, "effect": "NoSchedule"},
        ],
        "volumes": [{
            "name": "config-volume",
            "configMap": {"name": COREDNS, "items": [{"key": "Corefile", "path": "Corefile"}]},
        }],
    })
}

fn coredns_container(cluster: &ClusterConfig) -> Value {
    let mut ports = DNS_PORTS.to_vec();
    let mut probe = |path: &str, name: &'static str, number: u16| {
        let mut port = json!(number);
        if cluster.release().named_probe_port {
            ports.push((name, number, "TCP"));
            port = json!(name);
        }
        json!({"path": path, "port": port, "scheme": "HTTP"})
    };
    let alive = probe("/health", "liveness-probe", 8080);
    let ready = probe("/ready", "readiness-probe", 8181);
    let port =
        |(name, port, protocol)| json!({"name": name, "containerPort": port, "protocol": protocol});
    json!({
        "name": COREDNS,
        "image": images::coredns(cluster),
        "imagePullPolicy": "IfNotPresent",
        "args": ["-conf", "/etc/coredns/Corefile"],
        "ports": ports.into_iter().map(port).collect::<Value>(),
        "readinessProbe": {"httpGet": ready},
        "livenessProbe": {
            "httpGet": alive,
            "initialDelaySeconds": 60,
            "timeoutSeconds": 5,
            "successThreshold": 1,
            "failureThreshold": 5,
        },
        "resources": {"requests": {"cpu": "100m", "memory": "70Mi"}, "limits": {"memory": "170Mi"}},
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"add": ["NET_BIND_SERVICE"], "drop": ["ALL"]},
        },
        "volumeMounts": [{"name": "config-volume", "mountPath": "/etc/coredns", "readOnly": true}],
    })
}

fn dns_service(cluster: &ClusterConfig) -> Value {
    let port = |(name, port, protocol)| json!({"name": name, "port": port, "targetPort": port, "protocol": protocol});
    json!({
        "metadata": {
            "annotations": {"prometheus.io/port": "9153", "prometheus.io/scrape": "true"},
            "labels": {
                "k8s-app": KUBE_DNS,
                "kubernetes.io/cluster-service": "true",
                "kubernetes.io/name": "CoreDNS",
            },
        },
        "spec": {
            "clusterIP": cluster.networking.dns_service_address(),
            "selector": {"k8s-app": KUBE_DNS},
            "ports": DNS_PORTS.map(port),
        },
    })
}

pub fn kube_proxy(
    cluster: &ClusterConfig,
    proxy: &ComponentConfig,
    server: &HostPort,
    host: &HostProfile,
) -> Vec<Object> {
    let data = [
        ("config.conf", yaml::to_string(&proxy.document).trim_end_matches('\n').to_owned()),
        ("kubeconfig.conf", proxy_kubeconfig(server)),
    ];
    let mut map = component_map(proxy, data.into());
    map["metadata"]["labels"] = json!({"app": KUBE_PROXY});
    let map = in_system(Kind::ConfigMap, KUBE_PROXY, map);
    let readers = allow_reading(&map.reference(), KUBE_PROXY, &[group(DEFAULT_GROUP)]);

    let objects = [
        map,
        in_system(Kind::ServiceAccount, KUBE_PROXY, json!({})),
        cluster_binding("kubeadm:node-proxier", "system:node-proxier", service_account(KUBE_PROXY)),
        proxy_daemon_set(cluster, host),
    ];
    objects.into_iter().chain(readers).collect()
}

pub fn proxy_daemon_set(cluster: &ClusterConfig, host: &HostProfile) -> Object {
    let rollout = json!({"updateStrategy": {"type": "RollingUpdate"}});
    in_system(Kind::DaemonSet, KUBE_PROXY, workload(KUBE_PROXY, rollout, proxy_pod(cluster, host)))
}

/// kube-proxy is what makes the `kubernetes` Service work, so it needs the real address.
fn proxy_kubeconfig(server: &HostPort) -> String {
    const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
    let mut cluster =
        json!({"server": server.url(), "certificate-authority": format!("{ACCOUNT}/ca.crt")});
    // The certificates lose 127.0.0.1 once the cluster has another endpoint.
    if server.is_local_endpoint() {
        cluster[SERVER_NAME] = json!(Host::any_api_server().to_string());
    }
    let context = json!({"cluster": "default", "namespace": "default", "user": "default"});
    let entries = yaml::to_string(&json!({
        "clusters": [{"name": "default", "cluster": cluster}],
        "contexts": [{"name": "default", "context": context}],
        "current-context": "default",
        "users": [{"name": "default", "user": {"tokenFile": format!("{ACCOUNT}/token")}}],
    }));
    // In kubeadm's order, so that the ConfigMap's hash is the same too.
    format!("apiVersion: v1\nkind: Config\n{}", entries.trim_end())
}

fn proxy_pod(cluster: &ClusterConfig, host: &HostProfile) -> Value {
    let node_name =
        json!({"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}});
    let proxies = host.proxy_variables().into_iter().map(|variable| json!(variable));
    json!({
        "containers": [{
            "name": KUBE_PROXY,
            "image": images::kubernetes(cluster, KUBE_PROXY),
            "imagePullPolicy": "IfNotPresent",
            "command": [
                "/usr/local/bin/kube-proxy",
                "--config=/var/lib/kube-proxy/config.conf",
                "--hostname-override=$(NODE_NAME)",
            ],
            "env": std::iter::once(node_name).chain(proxies).collect::<Value>(),
            "resources": {},
            "securityContext": {"privileged": true},
            "volumeMounts": [
                {"name": KUBE_PROXY, "mountPath": "/var/lib/kube-proxy"},
                {"name": "xtables-lock", "mountPath": "/run/xtables.lock"},
                {"name": "lib-modules", "mountPath": "/lib/modules", "readOnly": true},
            ],
        }],
        "hostNetwork": true,
        "serviceAccountName": KUBE_PROXY,
        "priorityClassName": "system-node-critical",
        "tolerations": [{"operator": "Exists"}],
        "volumes": [
            {"name": KUBE_PROXY, "configMap": {"name": KUBE_PROXY}},
            {"name": "xtables-lock", "hostPath": {"path": "/run/xtables.lock", "type": "FileOrCreate"}},
            {"name": "lib-modules", "hostPath": {"path": "/lib/modules"}},
        ],
    })
}
