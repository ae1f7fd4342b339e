//! What the command line and the host contribute to a configuration.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::kube::token::{BootstrapToken, CertificateKey};
use crate::kube::{CaPin, CriSocket, HostPort, KubernetesVersion, NodeName, releases};
use crate::{Problem, problem};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostDefaults {
    pub hostname: String,
    /// The address of the interface with the default route.
    pub default_address: Option<IpAddr>,
    /// The same, of the IPv6 default route alone.
    pub default_ipv6_address: Option<IpAddr>,
    pub kubelet_version: Option<KubernetesVersion>,
    /// Those of [`CriSocket::well_known`] that were found.
    pub cri_sockets: Vec<CriSocket>,
}

impl HostDefaults {
    /// For a command that works without a kubelet, and then takes the newest known release.
    #[must_use]
    pub fn with_any_version(self) -> Self {
        Self { kubelet_version: self.kubelet_version.or_else(|| Some(releases::newest())), ..self }
    }

    /// For a command that uses no runtime.
    #[must_use]
    pub fn with_any_runtime(self) -> Self {
        Self { cri_sockets: Vec::new(), ..self }
    }

    /// For a command whose result does not have the node's address in it.
    #[must_use]
    pub fn with_any_address(self) -> Self {
        const FOR_DOCUMENTATION: [u8; 4] = [192, 0, 2, 1];
        Self { default_address: self.default_address.or(Some(FOR_DOCUMENTATION.into())), ..self }
    }

    /// For a command that is about no host in particular. Only the kubelet's version is kept.
    #[must_use]
    pub fn for_any_host(self) -> Self {
        Self { hostname: "node".into(), ..self }
            .with_any_version()
            .with_any_runtime()
            .with_any_address()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct InitFlags {
    pub apiserver_advertise_address: Option<IpAddr>,
    pub apiserver_bind_port: Option<u16>,
    pub apiserver_cert_extra_sans: Vec<String>,
    pub cert_dir: Option<PathBuf>,
    pub certificate_key: Option<CertificateKey>,
    /// Text, because the port is optional.
    pub control_plane_endpoint: Option<String>,
    pub cri_socket: Option<CriSocket>,
    /// `Name=true,Other=false`.
    pub feature_gates: Option<String>,
    pub image_repository: Option<String>,
    /// A version, or a label such as `stable-1`.
    pub kubernetes_version: Option<String>,
    pub node_name: Option<NodeName>,
    pub patches: Option<String>,
    /// One subnet, or two with a comma.
    pub pod_network_cidr: Option<String>,
    pub service_cidr: Option<String>,
    pub service_dns_domain: Option<String>,
    pub token: Option<BootstrapToken>,
    pub token_ttl: Option<Duration>,
    /// Unlike kubeadm's flags, these may be combined with a configuration file.
    pub agent: super::AgentFlags,
    pub ignore_preflight_errors: Vec<String>,
    pub skip_phases: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JoinFlags {
    pub api_server_endpoint: Option<HostPort>,
    pub token: Option<BootstrapToken>,
    pub discovery_token: Option<BootstrapToken>,
    pub discovery_token_ca_cert_hash: Vec<CaPin>,
    pub discovery_token_unsafe_skip_ca_verification: bool,
    pub discovery_file: Option<String>,
    pub tls_bootstrap_token: Option<BootstrapToken>,
    pub control_plane: bool,
    pub certificate_key: Option<CertificateKey>,
    pub apiserver_advertise_address: Option<IpAddr>,
    pub apiserver_bind_port: Option<u16>,
    pub cri_socket: Option<CriSocket>,
    pub node_name: Option<NodeName>,
    pub patches: Option<String>,
    pub ignore_preflight_errors: Vec<String>,
    pub skip_phases: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResetFlags {
    pub cert_dir: Option<PathBuf>,
    pub cleanup_tmp_dir: bool,
    pub cri_socket: Option<CriSocket>,
    pub force: bool,
    pub ignore_preflight_errors: Vec<String>,
    pub skip_phases: Vec<String>,
}

/// Rejects any given flag that a configuration file replaces.
pub(super) fn refuse_beside_config(flags: &[(&str, bool)]) -> Result<(), Problem> {
    let given: Vec<_> = flags.iter().filter(|(_, given)| *given).map(|(name, _)| *name).collect();
    if given.is_empty() {
        return Ok(());
    }
    Err(problem!(Usage, "--config cannot be combined with --{}", given.join(", --"))
        .next("move those settings into the configuration file"))
}

/// A boolean in any spelling that kubeadm's flags take.
pub fn parse_bool(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

pub(super) fn parse_feature_gates(text: &str) -> Result<BTreeMap<String, bool>, Problem> {
    let gate = |pair: &str| {
        let (name, value) = pair.split_once('=')?;
        Some((name.trim().to_owned(), parse_bool(value.trim())?))
    };
    let invalid =
        |pair| problem!(Usage, "--feature-gates: {pair:?} is not NAME=true or NAME=false");
    let pairs = text.split(',').filter(|pair| !pair.is_empty());
    pairs.map(|pair| gate(pair).ok_or_else(|| invalid(pair))).collect()
}
