//! Validates a parsed ClusterConfiguration. A violation is an error for a new cluster, and a
//! warning for an existing one.

use std::net::IpAddr;

use ipnet::IpNet;

use super::document::Field;
use super::{Arg, ClusterConfig, Etcd, ExternalEtcd, KeyAlgorithm};
use crate::Problem;
use crate::kube::{ImageRef, is_dns_name};

pub(super) fn cluster(cluster: &ClusterConfig, root: &Field) -> Vec<Problem> {
    let (networking, etcd) = (root.get("networking"), root.get("etcd"));
    let local = etcd.get("local");
    let is_domain = is_dns_name(&cluster.networking.dns_domain);
    let mut checks = vec![
        service_subnets(&cluster.networking.service_subnets, &networking.get("serviceSubnet")),
        pod_subnets(cluster, &networking.get("podSubnet")),
        networking.get("dnsDomain").ensure(is_domain, "must be a DNS name in lower case"),
    ];
    let san_lists = [
        root.get("apiServer").get("certSANs"),
        local.get("serverCertSANs"),
        local.get("peerCertSANs"),
    ];
    checks.extend(san_lists.iter().flat_map(Field::items).map(|name| alternative_name(&name)));
    for owner in [root, &local, &root.get("dns")] {
        for part in ["imageRepository", "imageTag"] {
            checks.push(owner.get(part).parse::<ImageRef>().map(drop));
        }
    }
    if let Etcd::External(external) = &cluster.etcd {
        checks.push(etcd.ensure(!local.is_set(), "local and external are mutually exclusive"));
        checks.push(external_etcd(cluster, external, &etcd.get("external")));
    }
    let gates = root.get("featureGates").entries();
    checks.extend(gates.iter().map(|(name, gate)| feature_gate(cluster, name, gate)));
    checks.into_iter().filter_map(Result::err).collect()
}

/// Settings that kubetide supports but that release's kubeadm does not.
pub(super) fn beyond_kubeadm(cluster: &ClusterConfig, root: &Field) -> Result<(), Problem> {
    let is_known = cluster.encryption_algorithm != KeyAlgorithm::EcdsaP384
        || cluster.kubernetes_version.minor() >= 34;
    let rule = "kubeadm before 1.34 cannot join or upgrade a cluster with ECDSA-P384";
    root.get("encryptionAlgorithm").ensure(is_known, rule)
}

fn host_bits(subnet: &IpNet) -> u8 {
    subnet.max_prefix_len() - subnet.prefix_len()
}

fn subnets(subnets: &[IpNet], field: &Field) -> Result<(), Problem> {
    field.ensure(
        matches!(subnets, [] | [_] | [IpNet::V4(_), IpNet::V6(_)] | [IpNet::V6(_), IpNet::V4(_)]),
        "must be one subnet, or one IPv4 and one IPv6 subnet",
    )?;
    field.ensure(subnets.iter().all(|net| host_bits(net) >= 4), "needs at least 16 addresses")
}

fn service_subnets(services: &[IpNet], field: &Field) -> Result<(), Problem> {
    subnets(services, field)?;
    let fits = services.iter().all(|subnet| host_bits(subnet) <= 20);
    field.ensure(fits, "is too large: the limit is /12 for IPv4 and /108 for IPv6")
}

fn pod_subnets(cluster: &ClusterConfig, field: &Field) -> Result<(), Problem> {
    let pods = &cluster.networking.pod_subnets;
    subnets(pods, field)?;
    for subnet in pods {
        let (family_flag, default) = match subnet {
            IpNet::V4(_) => ("node-cidr-mask-size-ipv4", "24"),
            IpNet::V6(_) => ("node-cidr-mask-size-ipv6", "64"),
        };
        let arg = |name| Arg::last(&cluster.controller_manager.extra_args, name);
        let single_stack = arg("node-cidr-mask-size").filter(|_| pods.len() == 1);
        let mask = single_stack.or(arg(family_flag)).unwrap_or(default);
        let spare_bits = mask.parse::<u8>().ok().and_then(|m| m.checked_sub(subnet.prefix_len()));
        if spare_bits.is_none_or(|bits| bits > 16) {
            return Err(field
                .problem(format!("{subnet} cannot be divided into a /{mask} for each node"))
                .detail("a node's mask must be 0 to 16 bits longer than the subnet's")
                .next(format!(
                    "change the subnet, or {family_flag} in controllerManager.extraArgs"
                )));
        }
    }
    Ok(())
}

fn alternative_name(field: &Field) -> Result<(), Problem> {
    let valid = field.text().is_none_or(|name| {
        name.parse::<IpAddr>().is_ok() || is_dns_name(name.strip_prefix("*.").unwrap_or(name))
    });
    field.ensure(valid, "must be an IP address, or a DNS name in lower case")
}

fn external_etcd(
    cluster: &ClusterConfig,
    etcd: &ExternalEtcd,
    field: &Field,
) -> Result<(), Problem> {
    let has_client = etcd.cert_file.is_some();
    field.ensure(
        has_client == etcd.key_file.is_some(),
        "certFile and keyFile must be set together",
    )?;
    field.ensure(!has_client || etcd.ca_file.is_some(), "certFile needs caFile")?;
    let http = field.get("httpEndpoints");
    // An older kubeadm would drop the field from the stored configuration.
    let is_known = etcd.http_endpoints.is_empty() || cluster.kubernetes_version.minor() >= 35;
    http.ensure(is_known, "needs Kubernetes 1.35 or later")?;
    let endpoints = field.get("endpoints");
    endpoints.ensure(!etcd.endpoints.is_empty(), "is required")?;
    let allowed = |url: &String| match url.split_once("://") {
        Some((scheme, rest)) => !rest.is_empty() && (scheme == "https" || etcd.ca_file.is_none()),
        None => false,
    };
    let rule = "must be URLs, and https:// ones when certificates are given";
    http.ensure(etcd.http_endpoints.iter().all(allowed), rule)?;
    endpoints.ensure(etcd.endpoints.iter().all(allowed), rule)
}

fn feature_gate(cluster: &ClusterConfig, name: &str, gate: &Field) -> Result<(), Problem> {
    const NEVER: u32 = u32::MAX;
    let (always_on_from, removed_in) = match name {
        "RootlessControlPlane" => (NEVER, NEVER),
        "PublicKeysECDSA" => (NEVER, 37),
        "EtcdLearnerMode" => (32, 33),
        "WaitForAllControlPlaneComponents" => (NEVER, 35),
        "ControlPlaneKubeletLocalMode" => (35, 36),
        "NodeLocalCRISocket" => (36, 37),
        _ => return Err(gate.problem(format!("{name:?} is not one of kubeadm's feature gates"))),
    };
    // A gate that the release has dropped would make its kubeadm refuse the stored configuration.
    let minor = cluster.kubernetes_version.minor();
    gate.ensure(minor < removed_in, &format!("{name} was removed in 1.{removed_in}"))?;
    let rule = format!("{name} cannot be turned off since 1.{always_on_from}");
    gate.ensure(gate.is_true() || minor < always_on_from, &rule)
}
