//! Host checks, shared by preflight (under kubeadm's names) and doctor (under their codes).

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;
use jiff::SignedDuration;

use crate::base::words::{bytes, list};
use crate::config::Networking;
use crate::facts::{KubeletSettings, Machine, Runtime};
use crate::kube::{Host, HostPort, KubernetesVersion};
use crate::{Code, Fact, Problem, problem};

/// How many minors a kubelet may be behind the API server.
pub const MAX_KUBELET_LAG: u32 = 3;
/// The minor from which a kubelet refuses cgroup v1 unless told otherwise.
pub const FIRST_TO_REFUSE_CGROUP_V1: u32 = 35;
/// Certificates start this much in the past, so a clock that is further off rejects new ones.
pub const FATAL_SKEW: SignedDuration = SignedDuration::from_mins(5);
const NOTABLE_SKEW: SignedDuration = SignedDuration::from_secs(30);
const MIN_CPUS: usize = 2;
const MIN_MEMORY_MIB: u64 = 1700;

pub fn runtime(runtime: &Fact<Runtime>) -> Option<Problem> {
    let problem = Problem::new(Code::RuntimeDown, runtime.why_unknown()?);
    Some(problem.next("start it: systemctl start containerd (or crio)"))
}

pub fn cgroup_driver(runtime: &Fact<Runtime>, kubelet: &KubeletSettings) -> Option<Problem> {
    let runtime =
        runtime.known().filter(|runtime| !runtime.leads_cgroup_driver && is_all_seen(kubelet))?;
    let own = kubelet.get("cgroup-driver", "cgroupDriver").unwrap_or("cgroupfs".into());
    let theirs = runtime.cgroup_driver.filter(|driver| *driver != own)?;
    let problem = problem!(
        CgroupDriver,
        "the kubelet's cgroup driver is {own}, and {}'s is {theirs}",
        runtime.name
    );
    Some(problem.detail("pods would not start, or be killed over and over").next(format!(
        "give the kubelet cgroupDriver: {theirs}; or set SystemdCgroup = {} in /etc/containerd/config.toml, and restart containerd",
        own == "systemd"
    )))
}

pub fn allows_swap(kubelet: &KubeletSettings) -> bool {
    kubelet.get("fail-swap-on", "failSwapOn").is_some_and(|value| is_false(&value))
}

pub fn swap(machine: &Machine, kubelet: &KubeletSettings) -> Option<Problem> {
    (machine.swap_on == Fact::Known(true) && !allows_swap(kubelet) && is_all_seen(kubelet)).then(
        || {
            problem!(Swap, "swap is on, and the kubelet does not start with it").next(
                "turn it off for good: kubetide prepare; or give the kubelet failSwapOn: false",
            )
        },
    )
}

pub fn cgroup_version(machine: &Machine, kubelet: &KubeletSettings) -> Option<Problem> {
    let version = machine.kubelet_version.known()?;
    let refuses = kubelet
        .get("fail-cgroupv1", "failCgroupV1")
        .map_or(version.minor() >= FIRST_TO_REFUSE_CGROUP_V1, |value| !is_false(&value));
    (machine.has_cgroup_v1 && refuses && is_all_seen(kubelet)).then(|| {
        problem!(CgroupV1, "this host has cgroup v1, and the kubelet {version} is set to refuse it")
        .next(
            "boot with systemd.unified_cgroup_hierarchy=1; or give the kubelet failCgroupV1: false",
        )
    })
}

pub fn cgroup_controllers(machine: &Machine) -> Option<Problem> {
    let enabled = machine.cgroup_controllers.known()?;
    let missing = Vec::from_iter(
        ["cpu", "cpuset", "memory", "pids"].into_iter().filter(|it| !enabled.contains(*it)),
    );
    (!missing.is_empty()).then(|| {
        problem!(CgroupControllers, "the kubelet needs cgroup controllers that are off: {}", list(&missing))
            .next("add cgroup_enable=NAME for each to the kernel's command line, and reboot; in a container, delegate them")
    })
}

/// Drop-ins may set anything, and are not read here.
fn is_all_seen(kubelet: &KubeletSettings) -> bool {
    kubelet.flag("config-dir").is_none()
}

fn is_false(text: &str) -> bool {
    ["false", "f", "0"].contains(&text.to_ascii_lowercase().as_str())
}

pub fn version_skew(kubelet: &KubernetesVersion, cluster: &KubernetesVersion) -> Option<Problem> {
    (kubelet.minor() > cluster.minor() || kubelet.minor() + MAX_KUBELET_LAG < cluster.minor()).then(
        || {
            problem!(VersionSkew, "the kubelet is {kubelet}, and the cluster {cluster}")
                .detail("a kubelet may be up to three minors older than its cluster, never newer")
                .next(format!("install the kubelet {cluster}"))
        },
    )
}

/// The sysctl, and the problem.
pub fn forwarding(machine: &Machine, family: IpAddr) -> Option<(&'static str, Problem)> {
    let (forwards, sysctl) = match family {
        IpAddr::V4(_) => (&machine.forwards_ipv4, "net.ipv4.ip_forward"),
        IpAddr::V6(_) => (&machine.forwards_ipv6, "net.ipv6.conf.default.forwarding"),
    };
    let problem = problem!(ForwardingOff, "{sysctl} is off, so pods could reach nothing").next(
        match family {
            IpAddr::V4(_) => "turn it on for good: kubetide prepare".into(),
            IpAddr::V6(_) => format!("sysctl -w {sysctl}=1, and keep it in /etc/sysctl.d"),
        },
    );
    (forwards.known() != Some(&true)).then_some((sysctl, problem))
}

pub fn cpus(machine: &Machine) -> Option<Problem> {
    let text = format!("a control plane needs {MIN_CPUS} CPUs; this host has {}", machine.cpus);
    (machine.cpus < MIN_CPUS)
        .then(|| Problem::new(Code::SmallHost, text).next("add CPUs to the host"))
}

pub fn memory(machine: &Machine) -> Option<Problem> {
    let memory = machine.memory_mib.known().filter(|mib| **mib < MIN_MEMORY_MIB)?;
    Some(
        problem!(SmallHost, "a control plane needs {MIN_MEMORY_MIB} MiB; this host has {memory}")
            .next("add memory to the host"),
    )
}

pub fn port(machine: &Machine, port: u16) -> Option<Problem> {
    let (_, address) = machine.listeners.iter().find(|(taken, _)| *taken == port)?;
    Some(match machine.port_owners.get(&port) {
        Some(owner) => {
            problem!(PortInUse, "port {port} is in use, by {} (process {})", owner.name, owner.id)
                .next(format!("stop it; to find its unit: systemctl status {}", owner.id))
        }
        None => problem!(PortInUse, "port {port} is in use, on {address}")
            .next(format!("find the process: ss -ltnp 'sport = :{port}'")),
    })
}

fn overlap(one: &IpNet, other: &IpNet) -> bool {
    one.contains(&other.network()) || other.contains(&one.network())
}

fn subnets(networking: &Networking) -> impl Iterator<Item = (&'static str, &IpNet)> {
    let pods = networking.pod_subnets.iter().map(|subnet| ("pod", subnet));
    pods.chain(networking.service_subnets.iter().map(|subnet| ("Service", subnet)))
}

pub fn subnets_apart(networking: &Networking) -> Option<Problem> {
    networking.pod_subnets.iter().find_map(|pods| {
        let services =
            networking.service_subnets.iter().find(|services| overlap(pods, services))?;
        let problem =
            problem!(SubnetOverlap, "the pod subnet {pods} overlaps the Service subnet {services}");
        Some(
            problem
                .detail("a pod and a Service could get one address")
                .next("choose subnets that do not overlap; they cannot be changed later"),
        )
    })
}

/// `own` are the networks that the host reaches without the cluster.
pub fn subnets_beside_host(networking: &Networking, own: &[IpNet]) -> Option<Problem> {
    subnets(networking).find_map(|(kind, subnet)| {
        let hidden = own.iter().find(|net| overlap(subnet, net))?;
        let problem = problem!(SubnetOverlap, "the {kind} subnet {subnet} overlaps this host's network {hidden}, parts of which may become unreachable");
        Some(problem.next("unless that is intended, give the cluster another subnet"))
    })
}

/// `addresses` is absent if the name does not exist, and unknown if the resolver did not answer.
pub fn resolves(endpoint: &HostPort, addresses: &Fact<BTreeSet<IpAddr>>) -> Option<Problem> {
    addresses.is_absent().then(|| {
        problem!(EndpointUnresolved, "the endpoint's name, {}, does not resolve", endpoint.host)
            .next(format!(
                "add it to DNS or /etc/hosts, and check with: getent hosts {}",
                endpoint.host
            ))
    })
}

/// `ahead` is how far this host's clock is ahead of the API server's.
pub fn clock(ahead: SignedDuration) -> Option<Problem> {
    let side = if ahead.is_positive() { "ahead of" } else { "behind" };
    (ahead.abs() >= NOTABLE_SKEW).then(|| {
        problem!(
            ClockSkew,
            "this host's clock is {} s {side} the API server's",
            ahead.abs().as_secs()
        )
        .detail("certificates and tokens may seem expired, or not valid yet")
        .next("on both, run: timedatectl set-ntp true")
    })
}

/// The control plane's pods inherit these variables, and Go's rules decide what they capture.
pub fn proxy(
    variables: &[(String, String)],
    servers: &[Host],
    networking: Option<&Networking>,
) -> Option<Problem> {
    let value = |name: &str| {
        let named =
            |name: String| variables.iter().find(|(key, value)| *key == name && !value.is_empty());
        named(name.to_uppercase()).or_else(|| named(name.into()))
    };
    let (variable, _) = value("https_proxy")?;
    let exempt: Vec<_> =
        value("no_proxy").iter().flat_map(|(_, text)| text.split(',')).map(str::trim).collect();
    let covers = |wanted: &IpNet| {
        let as_net =
            |entry: &str| entry.parse().ok().or(entry.parse::<IpAddr>().ok().map(IpNet::from));
        exempt.iter().any(|entry| as_net(entry).is_some_and(|net: IpNet| net.contains(wanted)))
    };
    let is_exempt = |server: &&Host| match server {
        Host::Ip(address) => covers(&(*address).into()),
        Host::Dns(name) => exempt.iter().any(|entry| {
            let domain = entry.trim_start_matches('*').trim_start_matches('.');
            entry == name || name.strip_suffix(domain).is_some_and(|rest| rest.ends_with('.'))
        }),
    };
    let servers = servers
        .iter()
        .filter(|server| !server.is_loopback() && !is_exempt(server))
        .map(Host::to_string);
    let nets = networking
        .into_iter()
        .flat_map(subnets)
        .filter(|(_, subnet)| !covers(subnet))
        .map(|(_, subnet)| subnet.to_string());
    let captured: BTreeSet<_> = servers.chain(nets).collect();
    (!captured.is_empty() && !exempt.contains(&"*")).then(|| {
        problem!(
            Proxy,
            "{variable} would send cluster traffic for {} to the proxy",
            list(&captured)
        )
        .next("add those to NO_PROXY, or unset the proxy variables")
    })
}

/// Whether `--ignore-preflight-errors` names this check.
pub fn is_ignored(ignored: &[String], check: &str) -> bool {
    ignored.iter().any(|name| name == "all" || name.eq_ignore_ascii_case(check))
}

/// For manifests, certificates and kubetide's own records.
pub const SMALL_FILES_BYTES: u64 = 500_000;

/// `free` is unset where the file system does not tell.
pub fn disk_space(path: &Path, free: Option<u64>, needed: u64) -> Option<Problem> {
    let (free, needed) = (bytes(free.filter(|free| *free < needed)?), bytes(needed));
    let problem = problem!(
        DiskFull,
        "{} needs {needed} of disk space, and its disk has {free}",
        path.display()
    );
    Some(problem.next("free space there"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn networking(pods: &str) -> Networking {
        let subnet = |text: &str| vec![text.parse().unwrap()];
        Networking {
            service_subnets: subnet("10.96.0.0/12"),
            pod_subnets: subnet(pods),
            dns_domain: String::new(),
        }
    }

    #[test]
    fn a_proxy_captures_what_no_proxy_does_not_cover() {
        let servers = ["192.0.2.1", "api.example.com"].map(|host| host.parse().unwrap());
        let captured = |exempt: &str| {
            let variables = [("https_proxy", "http://user:secret@proxy"), ("NO_PROXY", exempt)]
                .map(|(k, v)| (k.into(), v.into()));
            proxy(&variables, &servers, Some(&networking("10.244.0.0/16")))
                .map(|problem| problem.summary)
        };
        assert_eq!(
            captured("10.96.0.0/16,ample.com").unwrap(),
            "https_proxy would send cluster traffic for 10.244.0.0/16, 10.96.0.0/12, 192.0.2.1, api.example.com to the proxy"
        );
        for enough in
            ["*", "10.0.0.0/8, 192.0.2.1,.example.com", "10.0.0.0/8,192.0.2.0/24,example.com"]
        {
            assert_eq!(captured(enough), None, "{enough}");
        }
    }

    #[test]
    fn the_effective_setting_decides() {
        let machine = |version: &str| Machine {
            swap_on: Fact::Known(true),
            has_cgroup_v1: true,
            kubelet_version: Fact::Known(version.parse().unwrap()),
            ..Machine::default()
        };
        let kubelet = |document, args: &[&str]| KubeletSettings {
            document,
            args: args.iter().map(|arg| (*arg).into()).collect(),
        };
        let (old, new, unset) = (machine("v1.34.0"), machine("v1.35.0"), kubelet(json!({}), &[]));
        assert!(swap(&old, &unset).is_some());
        assert!(swap(&old, &kubelet(json!({"failSwapOn": false}), &[])).is_none());
        assert!(
            swap(&old, &kubelet(json!({"failSwapOn": false}), &["--fail-swap-on=true"])).is_some()
        );
        assert!(cgroup_version(&old, &unset).is_none() && cgroup_version(&new, &unset).is_some());
        assert!(cgroup_version(&new, &kubelet(json!({"failCgroupV1": false}), &[])).is_none());
    }

    #[test]
    fn subnets_overlap_whichever_holds_the_other() {
        assert!(
            subnets_apart(&networking("10.0.0.0/8")).is_some()
                && subnets_apart(&networking("10.100.0.0/16")).is_some()
        );
        assert!(
            subnets_apart(&networking("10.112.0.0/16")).is_none()
                && subnets_apart(&networking("fd00::/56")).is_none()
        );
    }
}
