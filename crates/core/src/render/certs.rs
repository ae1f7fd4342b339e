//! Which certificates a control plane has, and what each one says.

use serde::Deserialize;
use serde::Serialize;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

use super::ControlPlaneNode;
use crate::config::{ClusterConfig, Etcd};
use crate::kube::{HostPort, paths};

pub const ADMIN_GROUP: &str = "kubeadm:cluster-admins";
pub const NODES_GROUP: &str = "system:nodes";
pub const KUBELET_CLIENT_USER: &str = "kube-apiserver-kubelet-client";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Authority {
    Cluster,
    FrontProxy,
    Etcd,
}

impl Authority {
    /// Its path in the certificates directory, less `.crt` or `.key`.
    pub fn base_name(self) -> &'static str {
        match self {
            Self::Cluster => "ca",
            Self::FrontProxy => "front-proxy-ca",
            Self::Etcd => "etcd/ca",
        }
    }

    /// Also its only DNS name.
    pub fn common_name(self) -> &'static str {
        match self {
            Self::Cluster => "kubernetes",
            Self::FrontProxy => "front-proxy-ca",
            Self::Etcd => "etcd-ca",
        }
    }

    pub fn phase(self) -> &'static str {
        match self {
            Self::Cluster => "certs/ca",
            Self::FrontProxy => "certs/front-proxy-ca",
            Self::Etcd => "certs/etcd-ca",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CertSpec {
    pub common_name: String,
    pub organizations: Vec<String>,
    pub dns_names: Vec<String>,
    pub ips: Vec<IpAddr>,
    pub server_auth: bool,
    pub client_auth: bool,
}

impl CertSpec {
    pub fn client(user: &str, group: Option<&str>) -> Self {
        Self {
            common_name: user.to_owned(),
            organizations: Vec::from_iter(group.map(str::to_owned)),
            client_auth: true,
            ..Self::default()
        }
    }

    /// `names` are DNS names and addresses, mixed.
    fn server(common_name: &str, names: impl IntoIterator<Item = String>) -> Self {
        let mut spec =
            Self { common_name: common_name.to_owned(), server_auth: true, ..Self::default() };
        for name in names {
            match name.parse() {
                Ok(address) if spec.ips.contains(&address) => {}
                Ok(address) => spec.ips.push(address),
                Err(_) => spec.dns_names.push(name),
            }
        }
        spec.dns_names.sort();
        spec.dns_names.dedup();
        spec
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leaf {
    pub base_name: &'static str,
    pub phase: &'static str,
    pub authority: Authority,
    pub spec: CertSpec,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KubeconfigSpec {
    pub path: PathBuf,
    pub phase: &'static str,
    pub server: HostPort,
    /// Its common name is also the user's name in the file.
    pub spec: CertSpec,
}

pub fn authorities(cluster: &ClusterConfig) -> Vec<Authority> {
    let etcd = cluster.etcd.local().map(|_| Authority::Etcd);
    [Authority::Cluster, Authority::FrontProxy].into_iter().chain(etcd).collect()
}

pub fn leaves(node: &ControlPlaneNode) -> Vec<Leaf> {
    let kubelet_group = (!node.cluster.release().kubelet_client_binding).then_some(ADMIN_GROUP);
    let kubelet_client = CertSpec::client(KUBELET_CLIENT_USER, kubelet_group);
    let proxy_client = CertSpec::client("front-proxy-client", None);
    let leaf = |base_name, phase, authority, spec| Leaf { base_name, phase, authority, spec };
    let mut leaves = vec![
        leaf("apiserver", "certs/apiserver", Authority::Cluster, api_server(node)),
        leaf(
            "apiserver-kubelet-client",
            "certs/apiserver-kubelet-client",
            Authority::Cluster,
            kubelet_client,
        ),
        leaf("front-proxy-client", "certs/front-proxy-client", Authority::FrontProxy, proxy_client),
    ];
    if let Some(local) = node.cluster.etcd.local() {
        let health_client = CertSpec::client("kube-etcd-healthcheck-client", None);
        let api_client = CertSpec::client("kube-apiserver-etcd-client", None);
        let etcd = [
            ("etcd/server", "certs/etcd-server", etcd_member(node, &local.server_cert_sans)),
            ("etcd/peer", "certs/etcd-peer", etcd_member(node, &local.peer_cert_sans)),
            ("etcd/healthcheck-client", "certs/etcd-healthcheck-client", health_client),
            ("apiserver-etcd-client", "certs/apiserver-etcd-client", api_client),
        ];
        leaves.extend(etcd.map(|(name, phase, spec)| leaf(name, phase, Authority::Etcd, spec)));
    }
    leaves
}

fn api_server(node: &ControlPlaneNode) -> CertSpec {
    let cluster = node.cluster;
    let mut names: Vec<_> =
        ["kubernetes", "kubernetes.default", "kubernetes.default.svc"].map(String::from).into();
    names.push(format!("kubernetes.default.svc.{}", cluster.networking.dns_domain));
    names.push(node.node.name.to_string());
    names.extend(cluster.networking.api_service_address().map(|address| address.to_string()));
    names.push(node.api.ip().to_string());
    names.push(cluster.endpoint(node.api).host.to_string());
    names.extend_from_slice(&cluster.api_server_cert_sans);
    CertSpec::server("kube-apiserver", names)
}

fn etcd_member(node: &ControlPlaneNode, extra_names: &[String]) -> CertSpec {
    let name = node.node.name.as_str();
    let addresses = [node.api.ip(), Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    let names = ([name, "localhost"].map(String::from).into_iter())
        .chain(addresses.map(|address| address.to_string()))
        .chain(extra_names.iter().cloned());
    // A member is also a client: of its peers, and of itself through the gRPC gateway.
    CertSpec { client_auth: true, ..CertSpec::server(name, names) }
}

/// In another directory than the usual one.
pub fn kubeconfigs_in(node: &ControlPlaneNode, dir: &Path) -> Vec<KubeconfigSpec> {
    let moved = |spec: KubeconfigSpec| KubeconfigSpec {
        path: dir.join(spec.path.file_name().unwrap_or_default()),
        ..spec
    };
    kubeconfigs(node).into_iter().map(moved).collect()
}

pub fn kubeconfigs(node: &ControlPlaneNode) -> Vec<KubeconfigSpec> {
    let (shared, own) = (node.cluster.endpoint(node.api), HostPort::from(node.api));
    // The balancer is installed only once the node is up.
    let uses_own = node.cluster.release().kubelet_local_mode || shared.is_local_endpoint();
    let kubelet_server = if uses_own { &own } else { &shared };
    let admin = CertSpec::client("kubernetes-admin", Some(ADMIN_GROUP));
    let super_admin = CertSpec::client("kubernetes-super-admin", Some("system:masters"));
    let kubelet = CertSpec::client(&format!("system:node:{}", node.node.name), Some(NODES_GROUP));
    let manager = CertSpec::client("system:kube-controller-manager", None);
    let scheduler = CertSpec::client("system:kube-scheduler", None);
    let config = |path: &str, phase, server: &HostPort, spec| KubeconfigSpec {
        path: path.into(),
        phase,
        server: server.clone(),
        spec,
    };
    vec![
        config(paths::ADMIN_CONF, "kubeconfig/admin", &shared, admin),
        config(paths::SUPER_ADMIN_CONF, "kubeconfig/super-admin", &shared, super_admin),
        config(paths::KUBELET_CONF, "kubeconfig/kubelet", kubelet_server, kubelet),
        config(paths::CONTROLLER_MANAGER_CONF, "kubeconfig/controller-manager", &own, manager),
        config(paths::SCHEDULER_CONF, "kubeconfig/scheduler", &own, scheduler),
    ]
}

/// The files that all control planes share, each with its key in the `kubeadm-certs` Secret.
///
/// kubeadm wants all three keys of an external etcd, so one that is not configured has an empty
/// path: there is no such file, and its value is empty.
pub fn shared_files(cluster: &ClusterConfig) -> Vec<(String, PathBuf)> {
    let pairs = authorities(cluster).into_iter().map(Authority::base_name);
    let names = pairs.flat_map(|base| [format!("{base}.crt"), format!("{base}.key")]);
    let mut files: Vec<_> = (names.chain(["sa.pub", "sa.key"].map(String::from)))
        .map(|name| (name.replace('/', "-"), cluster.certificates_dir.join(name)))
        .collect();
    files.extend(cluster.own_encryption().map(|path| (paths::ENCRYPTION_FILE.into(), path)));
    if let Etcd::External(external) = &cluster.etcd {
        let keys = ["external-etcd-ca.crt", "external-etcd.crt", "external-etcd.key"];
        files.extend(keys.map(String::from).into_iter().zip(external.files().map(PathBuf::from)));
    }
    files
}
