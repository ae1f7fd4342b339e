//! Whether this host may be given the floating address.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use serde_json::Value;

use super::AgentFacts;
use crate::agent::{STATUS_ADDRESS, Settings};
use crate::base::words::{list, some_of};
use crate::config::{Arg, ClusterConfig, FloatingAddress, FloatingMode};
use crate::facts::StaticPod;
use crate::kube::{Host, HostPort};
use crate::network::{Link, link_for};
use crate::{Code, Problem, problem};

#[derive(Clone, Debug, Default)]
pub struct VipEnvironment {
    pub links: Vec<Link>,
    pub vip_managers: Vec<VipManager>,
    /// The Services whose addresses a kube-vip among them also announces.
    pub kube_vip_services: Vec<String>,
    /// Another host answers at the address, although the agents' Lease has no holder.
    pub is_answered_by_other_host: bool,
    pub hook_is_executable: bool,
    pub status_port_is_taken: bool,
    /// The files of the host's network configuration that mention the address.
    pub boot_files: Vec<PathBuf>,
}

/// Another VIP manager that is configured for the address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VipManager {
    Keepalived(PathBuf),
    KubeVipPod(PathBuf),
    KubeVipDaemonSet { namespace: String, name: String },
}

/// How this host's API server is reached.
#[derive(Clone, Debug, Default)]
pub struct Server {
    pub bind_address: Option<IpAddr>,
    pub endpoint: Option<HostPort>,
    pub has_external_etcd: bool,
}

impl Server {
    pub fn of(cluster: &ClusterConfig) -> Self {
        let bind_address = Arg::last(&cluster.api_server.extra_args, "bind-address");
        Self {
            bind_address: bind_address.and_then(|text| text.parse().ok()),
            endpoint: cluster.control_plane_endpoint.clone(),
            has_external_etcd: cluster.etcd.local().is_none(),
        }
    }
}

impl VipEnvironment {
    /// The interface on which something other than the agent has put the address.
    pub fn permanent_interface(&self, address: IpAddr) -> Option<&Link> {
        self.links.iter().find(|link| {
            link.addresses.iter().any(|own| own.net.addr() == address && !own.deprecated)
        })
    }
}

/// Whether this kube-vip pod has a feature on. Unset if its manifest does not say.
pub fn kube_vip_has(pod: &Value, variable: &str, flag: &str) -> Option<bool> {
    let pod = StaticPod::from_mirror(pod.clone());
    let set =
        pod.environment().into_iter().find(|(name, _)| name == variable).map(|(_, value)| value);
    let given =
        || pod.container_spec().flags.into_iter().find(|it| it.name == flag).map(|it| it.value);
    set.or_else(given).map(|value| ["true", "t", "1"].contains(&value.to_lowercase().as_str()))
}

/// Whether a configuration file has the address as a word of its own, outside comments.
pub fn mentions(text: &str, address: IpAddr) -> bool {
    let settings = text.lines().filter_map(|line| line.split(['#', '!']).next());
    let is_part = |c: char| c.is_ascii_hexdigit() || c == '.' || c == ':' && address.is_ipv6();
    settings.flat_map(|line| line.split(|c| !is_part(c))).any(|word| word.parse() == Ok(address))
}

/// The warnings, or a refusal.
pub fn check(
    settings: &Settings,
    server: &Server,
    facts: &AgentFacts,
) -> Result<Vec<String>, Problem> {
    let around = &facts.environment;
    if around.status_port_is_taken && !facts.unit.known().is_some_and(|unit| unit.active) {
        let port = STATUS_ADDRESS.port();
        return Err(problem!(PortInUse, "the agent's port {port} is in use")
            .next(format!("see which process has it: ss -ltnp 'sport = :{port}'")));
    }
    if settings.cluster.remove_dead_after.is_some() && server.has_external_etcd {
        return Err(problem!(Unsupported, "removeDeadAfter needs stacked etcd to detect a dead control plane, and this cluster's etcd is external").next("leave it out"));
    }
    let Some(floating) = &settings.cluster.floating else { return Ok(Vec::new()) };
    check_server(floating.address, settings.api, server)?;
    check_interfaces(floating, around)?;
    if let Some(hook) = floating.hook.as_ref().filter(|_| !around.hook_is_executable) {
        return Err(problem!(
            NotFound,
            "the hook {} is not an executable that the agent can run",
            hook.display()
        )
        .next("put it on every control plane, executable, and outside /home, /root and /tmp"));
    }
    if settings.standby {
        return Ok(Vec::new());
    }
    check_rivals(floating, settings.api.port(), around)?;
    Ok(warnings(floating, around))
}

fn check_server(address: IpAddr, api: SocketAddr, server: &Server) -> Result<(), Problem> {
    if address == api.ip() {
        return Err(problem!(
            InvalidConfig,
            "{address} is the address that this host's API server advertises"
        )
        .next("choose a free address for the VIP, which no host has as its own"));
    }
    if let Some(bound) = server.bind_address.filter(|bound| !bound.is_unspecified()) {
        return Err(problem!(
            InvalidConfig,
            "the API server listens only on {bound}, so it would not answer at {address}"
        )
        .next("remove its --bind-address"));
    }
    let leads_here = |endpoint: &&HostPort| {
        endpoint.host == Host::Ip(address) || matches!(endpoint.host, Host::Dns(_))
    };
    match server.endpoint.as_ref().filter(leads_here) {
        Some(endpoint) if endpoint.port != api.port() => Err(problem!(
            InvalidConfig,
            "the endpoint is {endpoint}, but the API server serves port {}",
            api.port()
        )
        .detail("the agent moves an address, and forwards no port")
        .next(format!(
            "keep the load balancer, or make the endpoint {}",
            HostPort { port: api.port(), ..endpoint.clone() }
        ))),
        _ => Ok(()),
    }
}

fn check_interfaces(floating: &FloatingAddress, around: &VipEnvironment) -> Result<(), Problem> {
    let FloatingAddress { address, interface, .. } = floating;
    let is_own = |link: &&Link| {
        let mut of_family = link
            .addresses
            .iter()
            .filter(|own| own.global && own.net.addr().is_ipv4() == address.is_ipv4());
        link.name != "lo" && of_family.all(|own| own.net.addr() == *address)
    };
    if let Some(link) = around.permanent_interface(*address).filter(is_own) {
        return Err(problem!(
            InvalidConfig,
            "{address} is this host's own address on {}",
            link.name
        )
        .next("choose a free address for the VIP, which no host has as its own"));
    }
    if floating.mode == FloatingMode::Routed
        || link_for(&around.links, *address, interface.as_deref()).is_some()
    {
        return Ok(());
    }
    let has_subnet = around.links.iter().flat_map(|link| {
        link.addresses
            .iter()
            .filter(|own| own.global)
            .map(move |own| format!("{} has {}", link.name, own.net))
    });
    let summary = match interface {
        Some(name) => format!("this host has no interface {name}"),
        None => format!("no interface of this host is on the subnet of {address}"),
    };
    Err(Problem::new(Code::InvalidConfig, summary).details(has_subnet).next("name the interface, or for an address that a provider routes, use the routed mode: in floatingAddress, or on init, restore and agent install with --vip-interface or --vip-mode routed"))
}

fn check_rivals(
    floating: &FloatingAddress,
    port: u16,
    around: &VipEnvironment,
) -> Result<(), Problem> {
    let address = floating.address;
    let (summary, stop) = match around.vip_managers.first() {
        Some(VipManager::Keepalived(file)) => (
            format!("keepalived manages {address}, configured in {}", file.display()),
            "systemctl disable --now keepalived".to_owned(),
        ),
        Some(VipManager::KubeVipPod(file)) => (
            format!("kube-vip manages {address}, configured in {}", file.display()),
            format!("mv {} /root", file.display()),
        ),
        Some(VipManager::KubeVipDaemonSet { namespace, name }) => (
            format!("kube-vip manages {address}, as the DaemonSet {namespace}/{name}"),
            format!("kubectl -n {namespace} delete daemonset {name} (only once)"),
        ),
        None if around.is_answered_by_other_host && floating.mode == FloatingMode::Announce => {
            return Err(problem!(Conflict, "a host that runs no agent already has {address}: it answers on port {port}")
                .next("stop keepalived or kube-vip on the other control planes first, or choose a free address"));
        }
        None => return Ok(()),
    };
    let install = format!("kubetide agent install --vip {address}");
    let services =
        (!around.kube_vip_services.is_empty()).then(|| some_of(&around.kube_vip_services));
    let stop = match services {
        Some(_) => "set kube-vip's cp_enable to false, and leave it running".into(),
        None => stop,
    };
    Err(Problem::new(Code::Conflict, summary)
        .details(services.map(|names| {
            format!("it also announces Services, which would go down with it: {names}")
        }))
        .detail(
            "with two VIP managers, two hosts could hold it. To cut over with a gap of seconds:",
        )
        .detail(format!("1. on each control plane: {install} --standby"))
        .detail(format!("2. on each, ending with the one that holds the address: {stop}"))
        .detail(format!("3. at once on that one, then on the others: {install}")))
}

fn warnings(floating: &FloatingAddress, around: &VipEnvironment) -> Vec<String> {
    let address = floating.address;
    let mut warnings = Vec::new();
    if !around.boot_files.is_empty() {
        let files = list(around.boot_files.iter().map(|file| file.display()));
        warnings.push(format!("{files} would add {address} permanently at the next boot or network restart: remove it there"));
    } else if let Some(link) = around.permanent_interface(address) {
        warnings.push(format!("{address} was permanent on {}, and no network configuration file names it: make sure that no script adds it again", link.name));
    }
    if let Some(link) =
        link_for(&around.links, address, None).filter(|_| floating.mode == FloatingMode::Routed)
    {
        warnings.push(format!("{address} is on the subnet of {}, where in routed mode every control plane answers ARP for it", link.name));
    }
    warnings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_mentioned_only_as_a_whole_word() {
        for (text, address, expected) in [
            ("virtual_ipaddress {\r\n\t10.0.0.1/24 dev eth0\r\n}", "10.0.0.1", true),
            ("IPADDR=10.0.0.1", "10.0.0.1", true),
            ("server: \"10.0.0.1:6443\"", "10.0.0.1", true),
            ("addresses: [FD00:0::1/128]", "fd00::1", true),
            ("10.0.0.10 110.0.0.1", "10.0.0.1", false),
            ("# 10.0.0.1\n  ! 10.0.0.1", "10.0.0.1", false),
        ] {
            assert_eq!(mentions(text, address.parse().unwrap()), expected, "{text}");
        }
    }
}
