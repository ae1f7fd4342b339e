//! The static pods of a control plane.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

use super::pod::{Pod, ProbeTarget, directory};
use super::{CA_DIR_CANDIDATES, ControlPlaneNode, RenderedFile, images};
use crate::config::{Arg, Etcd, ExternalEtcd, HostMount, LocalEtcd, PathType, subnet_list};
use crate::etcd::EtcdUrl;
use crate::facts::StaticPod;
use crate::kube::{Component, HostPort, KubernetesVersion, paths};

pub const API_ENDPOINT_ANNOTATION: &str =
    "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint";
pub const ETCD_URL_ANNOTATION: &str = "kubeadm.kubernetes.io/etcd.advertise-client-urls";
pub const ETCD_DATA_VOLUME: &str = "etcd-data";
const ETCD_METRICS_PORT: u16 = 2381;
const SYSTEM_CA_DIR: &str = "/etc/ssl/certs";

impl Component {
    pub(super) fn alive_path(self) -> &'static str {
        if self == Self::ControllerManager { "/healthz" } else { "/livez" }
    }

    pub(super) fn started_path(self) -> &'static str {
        if self == Self::Etcd { "/readyz" } else { self.alive_path() }
    }

    pub(super) fn probe_target(self, node: &ControlPlaneNode) -> ProbeTarget {
        let args = match self {
            Self::Etcd => return etcd_probe_target(node),
            Self::ApiServer => {
                let host = Some(node.api.ip().to_string());
                return ProbeTarget { https: true, host, port: node.api.port() };
            }
            Self::ControllerManager => &node.cluster.controller_manager.extra_args,
            Self::Scheduler => &node.cluster.scheduler.extra_args,
        };
        self.listener(|name| Arg::last(args, name))
    }

    /// Where one of `CONTROLLERS` listens, given its flags.
    fn listener<'a>(self, flag: impl Fn(&str) -> Option<&'a str>) -> ProbeTarget {
        let host = flag("bind-address").unwrap_or("127.0.0.1");
        let port = flag("secure-port").and_then(|port| port.parse().ok());
        ProbeTarget {
            https: true,
            host: (!["0.0.0.0", "::", ""].contains(&host)).then(|| host.to_owned()),
            port: port.unwrap_or(if self == Self::Scheduler { 10259 } else { 10257 }),
        }
    }
}

/// The URL that answers 200 once the component has started.
pub fn health_url(node: &ControlPlaneNode, component: Component) -> String {
    url_of(node, component.probe_target(node), component.started_path())
}

/// The same for one of `CONTROLLERS`, going by its manifest.
pub fn controller_health_url(
    node: &ControlPlaneNode,
    component: Component,
    pod: &StaticPod,
) -> String {
    // A scheduler is ready only once it has read from the API, unless a file tells it to wait until it leads.
    let reads_api = component == Component::Scheduler && pod.flag("config").is_none();
    // In a new cluster it is refused at first and backs off for seconds, so that is waited for only
    // where a setting could keep it out.
    let defaults = client_args(paths::SCHEDULER_CONF);
    let is_stock = node.cluster.api_server.extra_args.is_empty()
        && pod.flag_names().count() == defaults.len()
        && defaults.iter().all(|arg| pod.flag(&arg.name) == Some(&arg.value))
        && pod.environment().is_empty();
    let path = if reads_api && !is_stock { "/readyz" } else { component.started_path() };
    url_of(node, component.listener(|name| pod.flag(name)), path)
}

fn url_of(node: &ControlPlaneNode, target: ProbeTarget, path: &str) -> String {
    let ProbeTarget { https, host, port } = target;
    let host = host.unwrap_or_else(|| loopback(node).to_string());
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    let scheme = if https { "https" } else { "http" };
    format!("{scheme}://{host}:{port}{path}")
}

/// For `Component::Etcd`, this is the first member of a new cluster.
pub fn control_plane(
    node: &ControlPlaneNode,
    component: Component,
    external_ca: bool,
) -> RenderedFile {
    let cluster = node.cluster;
    let (extras, default_args, mounts) = match component {
        Component::Etcd => {
            return etcd(node, cluster.etcd.local().unwrap_or(&LocalEtcd::default()), &[]);
        }
        Component::ApiServer => {
            (&cluster.api_server, api_server_args(node), api_server_mounts(node))
        }
        Component::ControllerManager => (
            &cluster.controller_manager,
            controller_manager_args(node, external_ca),
            controller_manager_mounts(node),
        ),
        Component::Scheduler => (
            &cluster.scheduler,
            client_args(paths::SCHEDULER_CONF),
            vec![kubeconfig_mount(paths::SCHEDULER_CONF)],
        ),
    };
    // An extra volume replaces the default of its name.
    let mounts = mounts.into_iter().chain(extras.extra_volumes.iter().cloned());
    let mounts: BTreeMap<_, _> = mounts.map(|mount| (mount.name.clone(), mount)).collect();
    let pod = Pod {
        component,
        image: images::kubernetes(cluster, component.name()),
        default_args,
        extra_args: &extras.extra_args,
        env: [node.host.proxy_variables(), extras.extra_envs.clone()].concat(),
        mounts: mounts.into_values().collect(),
        annotation: (component == Component::ApiServer)
            .then(|| (API_ENDPOINT_ANNOTATION, node.api.to_string())),
    };
    pod.render(node)
}

/// `initial_cluster` lists every member's name and peer URL, or is empty for a new cluster.
pub fn etcd(
    node: &ControlPlaneNode,
    local: &LocalEtcd,
    initial_cluster: &[(String, String)],
) -> RenderedFile {
    let image = images::etcd(node.cluster, local);
    let client_url = EtcdUrl::client(node.api.ip()).0;
    let peer_url = EtcdUrl::peer(node.api.ip()).0;
    let loopback_url = EtcdUrl::client(loopback(node)).0;
    let metrics = SocketAddr::new(loopback(node), ETCD_METRICS_PORT);
    let mut args = vec![
        Arg::new("name", &node.node.name),
        Arg::new("data-dir", local.data_dir.display()),
        Arg::new("advertise-client-urls", &client_url),
        Arg::new("listen-client-urls", format!("{loopback_url},{client_url}")),
        Arg::new("initial-advertise-peer-urls", &peer_url),
        Arg::new("listen-peer-urls", &peer_url),
        Arg::new("listen-metrics-urls", format!("http://{metrics}")),
        Arg::new("client-cert-auth", true),
        Arg::new("peer-client-cert-auth", true),
        Arg::new("snapshot-count", 10000),
        pki(node, "cert-file", "etcd/server.crt"),
        pki(node, "key-file", "etcd/server.key"),
        pki(node, "trusted-ca-file", "etcd/ca.crt"),
        pki(node, "peer-cert-file", "etcd/peer.crt"),
        pki(node, "peer-key-file", "etcd/peer.key"),
        pki(node, "peer-trusted-ca-file", "etcd/ca.crt"),
    ];
    let version = image.tag().and_then(|tag| tag.parse::<KubernetesVersion>().ok());
    if version.is_some_and(|version| (version.major(), version.minor()) >= (3, 6)) {
        args.push(Arg::new("feature-gates", "InitialCorruptCheck=true"));
        args.push(Arg::new("watch-progress-notify-interval", "5s"));
    } else {
        args.push(Arg::new("experimental-initial-corrupt-check", true));
        args.push(Arg::new("experimental-watch-progress-notify-interval", "5s"));
    }
    if initial_cluster.is_empty() {
        args.push(Arg::new("initial-cluster", format!("{}={peer_url}", node.node.name)));
    } else {
        let members = initial_cluster.iter().map(|(name, url)| format!("{name}={url}"));
        args.push(Arg::new("initial-cluster", members.collect::<Vec<_>>().join(",")));
        args.push(Arg::new("initial-cluster-state", "existing"));
    }
    let pod = Pod {
        component: Component::Etcd,
        image,
        default_args: args,
        extra_args: &local.extra_args,
        env: local.extra_envs.clone(),
        mounts: vec![
            directory(ETCD_DATA_VOLUME, &local.data_dir, false),
            directory("etcd-certs", node.cluster.certificates_dir.join("etcd"), false),
        ],
        annotation: Some((ETCD_URL_ANNOTATION, client_url)),
    };
    pod.render(node)
}

fn etcd_probe_target(node: &ControlPlaneNode) -> ProbeTarget {
    let custom = || {
        let urls = Arg::last(&node.cluster.etcd.local()?.extra_args, "listen-metrics-urls")?;
        let (scheme, address) = urls.split(',').next()?.split_once("://")?;
        let address = HostPort::with_default_port(address.trim_end_matches('/'), ETCD_METRICS_PORT);
        let HostPort { host, port } = address.ok()?;
        Some(ProbeTarget { https: scheme == "https", host: Some(host.to_string()), port })
    };
    let host = Some(loopback(node).to_string());
    custom().unwrap_or(ProbeTarget { https: false, host, port: ETCD_METRICS_PORT })
}

fn loopback(node: &ControlPlaneNode) -> IpAddr {
    if node.api.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

fn pki(node: &ControlPlaneNode, flag: &str, file: &str) -> Arg {
    Arg::new(flag, node.cluster.certificates_dir.join(file).display())
}

fn api_server_args(node: &ControlPlaneNode) -> Vec<Arg> {
    let networking = &node.cluster.networking;
    let issuer = format!("https://kubernetes.default.svc.{}", networking.dns_domain);
    let mut args = vec![
        Arg::new("advertise-address", node.api.ip()),
        Arg::new("secure-port", node.api.port()),
        Arg::new("allow-privileged", true),
        Arg::new("enable-admission-plugins", "NodeRestriction"),
        Arg::new("enable-bootstrap-token-auth", true),
        Arg::new("kubelet-preferred-address-types", "InternalIP,ExternalIP,Hostname"),
        Arg::new("requestheader-allowed-names", "front-proxy-client"),
        Arg::new("requestheader-extra-headers-prefix", "X-Remote-Extra-"),
        Arg::new("requestheader-group-headers", "X-Remote-Group"),
        Arg::new("requestheader-username-headers", "X-Remote-User"),
        Arg::new("service-account-issuer", issuer),
        Arg::new("service-cluster-ip-range", subnet_list(&networking.service_subnets)),
        pki(node, "client-ca-file", "ca.crt"),
        pki(node, "tls-cert-file", "apiserver.crt"),
        pki(node, "tls-private-key-file", "apiserver.key"),
        pki(node, "kubelet-client-certificate", "apiserver-kubelet-client.crt"),
        pki(node, "kubelet-client-key", "apiserver-kubelet-client.key"),
        pki(node, "proxy-client-cert-file", "front-proxy-client.crt"),
        pki(node, "proxy-client-key-file", "front-proxy-client.key"),
        pki(node, "requestheader-client-ca-file", "front-proxy-ca.crt"),
        pki(node, "service-account-key-file", "sa.pub"),
        pki(node, "service-account-signing-key-file", "sa.key"),
    ];
    // The API server refuses to start with both.
    if Arg::last(&node.cluster.api_server.extra_args, "authorization-config").is_none() {
        args.push(Arg::new("authorization-mode", "Node,RBAC"));
    }
    match &node.cluster.etcd {
        Etcd::Local(local) => {
            let default = EtcdUrl::client(loopback(node)).0;
            let servers = Arg::last(&local.extra_args, "advertise-client-urls").unwrap_or(&default);
            args.extend([
                Arg::new("etcd-servers", servers),
                pki(node, "etcd-cafile", "etcd/ca.crt"),
                pki(node, "etcd-certfile", "apiserver-etcd-client.crt"),
                pki(node, "etcd-keyfile", "apiserver-etcd-client.key"),
            ]);
        }
        Etcd::External(external) => {
            args.push(Arg::new("etcd-servers", external.endpoints.join(",")));
            let files =
                ["etcd-cafile", "etcd-certfile", "etcd-keyfile"].into_iter().zip(external.files());
            args.extend(
                files.filter(|(_, file)| !file.is_empty()).map(|(flag, file)| Arg::new(flag, file)),
            );
        }
    }
    args
}

/// What the controller manager and the scheduler have in common.
fn client_args(kubeconfig: &str) -> Vec<Arg> {
    vec![
        Arg::new("kubeconfig", kubeconfig),
        Arg::new("authentication-kubeconfig", kubeconfig),
        Arg::new("authorization-kubeconfig", kubeconfig),
        Arg::new("bind-address", "127.0.0.1"),
        Arg::new("leader-elect", true),
    ]
}

fn controller_manager_args(node: &ControlPlaneNode, external_ca: bool) -> Vec<Arg> {
    // Without the CA's key, empty paths turn the signer off.
    let signing = |flag, file| if external_ca { Arg::new(flag, "") } else { pki(node, flag, file) };
    let mut args = client_args(paths::CONTROLLER_MANAGER_CONF);
    args.extend([
        Arg::new("cluster-name", &node.cluster.cluster_name),
        Arg::new("controllers", "*,bootstrapsigner,tokencleaner"),
        Arg::new("use-service-account-credentials", true),
        signing("cluster-signing-cert-file", "ca.crt"),
        signing("cluster-signing-key-file", "ca.key"),
        pki(node, "client-ca-file", "ca.crt"),
        pki(node, "root-ca-file", "ca.crt"),
        pki(node, "requestheader-client-ca-file", "front-proxy-ca.crt"),
        pki(node, "service-account-private-key-file", "sa.key"),
    ]);
    let networking = &node.cluster.networking;
    if !networking.pod_subnets.is_empty() {
        args.extend([
            Arg::new("allocate-node-cidrs", true),
            Arg::new("cluster-cidr", subnet_list(&networking.pod_subnets)),
            Arg::new("service-cluster-ip-range", subnet_list(&networking.service_subnets)),
        ]);
    }
    args
}

fn kubeconfig_mount(path: &str) -> HostMount {
    HostMount { path_type: Some(PathType::FileOrCreate), ..directory("kubeconfig", path, true) }
}

fn trust_mounts(node: &ControlPlaneNode) -> Vec<HostMount> {
    let named_after_path = |dir: &PathBuf| {
        directory(&dir.to_string_lossy().trim_start_matches('/').replace('/', "-"), dir, true)
    };
    let mut mounts: Vec<_> = node.host.ca_dirs.iter().map(named_after_path).collect();
    mounts.push(directory("k8s-certs", &node.cluster.certificates_dir, true));
    mounts.push(directory("ca-certs", SYSTEM_CA_DIR, true));
    mounts
}

fn api_server_mounts(node: &ControlPlaneNode) -> Vec<HostMount> {
    let mut mounts = trust_mounts(node);
    if let Etcd::External(external) = &node.cluster.etcd {
        let directories = external_etcd_dirs(external, &node.cluster.certificates_dir).into_iter();
        mounts.extend(
            directories
                .enumerate()
                .map(|(n, dir)| directory(&format!("etcd-certs-{n}"), dir, true)),
        );
    }
    mounts
}

/// The fewest directories that hold the files, leaving out those that are mounted anyway.
fn external_etcd_dirs<'a>(external: &'a ExternalEtcd, pki_dir: &Path) -> Vec<&'a Path> {
    let files = [&external.ca_file, &external.cert_file, &external.key_file];
    let directories: BTreeSet<_> =
        files.into_iter().flatten().filter_map(|file| file.parent()).collect();
    let is_covered = |dir: &Path| {
        dir.starts_with(pki_dir)
            || dir.starts_with(SYSTEM_CA_DIR)
            || CA_DIR_CANDIDATES.iter().any(|mounted| dir.starts_with(mounted))
            || directories.iter().any(|other| *other != dir && dir.starts_with(other))
    };
    directories.iter().copied().filter(|dir| !is_covered(dir)).collect()
}

fn controller_manager_mounts(node: &ControlPlaneNode) -> Vec<HostMount> {
    let mut mounts = trust_mounts(node);
    mounts.push(kubeconfig_mount(paths::CONTROLLER_MANAGER_CONF));
    if node.cluster.release().flex_volume_mount {
        let custom =
            Arg::last(&node.cluster.controller_manager.extra_args, "flex-volume-plugin-dir");
        let usual = (!node.host.cannot_have_flex_volumes).then_some(paths::FLEX_VOLUME_DIR);
        mounts.extend(custom.or(usual).map(|dir| directory("flexvolume-dir", dir, false)));
    }
    mounts
}
