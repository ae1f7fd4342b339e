//! The checks that come before `init` and `join` change anything. They go by kubeadm's names, so
//! that existing `--ignore-preflight-errors` lists keep working.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use crate::config::{Arg, ClusterConfig, LocalEtcd, NodeRegistration};
use crate::etcd::{CLIENT_PORT, PEER_PORT};
use crate::planner::setup::SetupFacts;
use crate::releases::OLDEST_MINOR;
use crate::render::manifests::Component;
use crate::{Fact, Problem};

const MIN_CPUS: usize = 2;
const MIN_MEMORY_MIB: u64 = 1700;
const KUBELET_PORT: u16 = 10250;
/// How many minors a kubelet may be behind the API server.
const MAX_KUBELET_LAG: u32 = 3;

pub fn is_ignored(ignored: &[String], check: &str) -> bool {
    ignored.iter().any(|name| name == "all" || name.eq_ignore_ascii_case(check))
}

pub struct Preflight<'a> {
    facts: &'a SetupFacts,
    node: &'a NodeRegistration,
    errors: Vec<Problem>,
    warnings: Vec<String>,
}

impl<'a> Preflight<'a> {
    pub fn new(facts: &'a SetupFacts, node: &'a NodeRegistration) -> Self {
        Self { facts, node, errors: Vec::new(), warnings: Vec::new() }
    }

    /// The warnings, or every error at once.
    pub fn finish(self) -> Result<Vec<String>, Vec<Problem>> {
        if self.errors.is_empty() { Ok(self.warnings) } else { Err(self.errors) }
    }

    pub fn error(&mut self, check: &str, problem: Problem) {
        if is_ignored(&self.node.ignore_preflight_errors, check) {
            self.warn(check, &problem.summary);
        } else {
            self.errors
                .push(Problem { summary: format!("{} [{check}]", problem.summary), ..problem });
        }
    }

    fn warn(&mut self, check: &str, text: &str) {
        self.warnings.push(format!("{text} [{check}]"));
    }

    /// What every node needs.
    pub fn any_node(&mut self) {
        let SetupFacts { machine, runtime, kubelet, .. } = self.facts;
        if let Some(reason) = runtime.why_unknown() {
            let next = "start it (systemctl start containerd), or name it with --cri-socket";
            self.error("CRI", Problem::new(reason).next(next));
        }
        match &machine.kubelet_version {
            Fact::Known(version) if version.minor() + MAX_KUBELET_LAG < OLDEST_MINOR => {
                let problem = Problem::new(format!("the kubelet, {version}, is too old"));
                self.error("KubeletVersion", problem.next("install a newer kubelet"));
            }
            Fact::Known(_) => {}
            other => {
                let problem = Problem::new(other.why_unknown().unwrap_or("there is no kubelet"));
                self.error("KubeletVersion", problem.next("install the kubelet"));
            }
        }
        match kubelet {
            Fact::Known(unit) if !unit.enabled => self.warn(
                "Service-Kubelet",
                "the kubelet will not start after a reboot; run: systemctl enable kubelet",
            ),
            Fact::Known(_) => {}
            other => {
                let reason = other.why_unknown().unwrap_or("systemd has no kubelet.service");
                self.error(
                    "Service-Kubelet",
                    Problem::new(reason).next("install the kubelet's unit"),
                );
            }
        }
        if machine.swap_on == Fact::Known(true) {
            self.warn("Swap", "swap is on, so the kubelet starts only with failSwapOn: false");
        }
        let port =
            Arg::last(&self.node.kubelet_extra_args, "port").and_then(|port| port.parse().ok());
        self.port_is_free(port.unwrap_or(KUBELET_PORT));
    }

    /// What every node needs, given its cluster.
    pub fn fits_cluster(&mut self, cluster: &ClusterConfig) {
        let machine = &self.facts.machine;
        let wanted = &cluster.kubernetes_version;
        if let Some(kubelet) = machine.kubelet_version.known()
            && (kubelet.minor() > wanted.minor()
                || kubelet.minor() + MAX_KUBELET_LAG < wanted.minor())
        {
            let problem =
                Problem::new(format!("the kubelet is {kubelet}, and the cluster {wanted}"))
                    .detail(
                        "a kubelet may be up to three minors older than its cluster, never newer",
                    )
                    .next(format!("install the kubelet {wanted}"));
            self.error("KubeletVersion", problem);
        }
        for subnet in &cluster.networking.service_subnets {
            let (forwards, sysctl) = match subnet.addr() {
                IpAddr::V4(_) => (&machine.forwards_ipv4, "net.ipv4.ip_forward"),
                IpAddr::V6(_) => (&machine.forwards_ipv6, "net.ipv6.conf.default.forwarding"),
            };
            if forwards.known() != Some(&true) {
                let problem = Problem::new(format!("{sysctl} is off, so pods could reach nothing"))
                    .next(format!("sysctl -w {sysctl}=1, and keep it in /etc/sysctl.d"));
                self.error(&format!("FileContent--proc-sys-{}", sysctl.replace('.', "-")), problem);
            }
        }
    }

    pub fn control_plane(&mut self, cluster: &ClusterConfig, api: SocketAddr) {
        let machine = &self.facts.machine;
        if machine.cpus < MIN_CPUS {
            let text =
                format!("a control plane needs {MIN_CPUS} CPUs; this host has {}", machine.cpus);
            self.error("NumCPU", Problem::new(text));
        }
        if let Some(memory) = machine.memory_mib.known().filter(|mib| **mib < MIN_MEMORY_MIB) {
            let text =
                format!("a control plane needs {MIN_MEMORY_MIB} MiB; this host has {memory}");
            self.error("Mem", Problem::new(text));
        }
        self.port_is_free(api.port());
        for (extras, default) in [(&cluster.controller_manager, 10257), (&cluster.scheduler, 10259)]
        {
            let port =
                Arg::last(&extras.extra_args, "secure-port").and_then(|port| port.parse().ok());
            self.port_is_free(port.unwrap_or(default));
        }
        for component in Component::ALL {
            if component != Component::Etcd || cluster.etcd.local().is_some() {
                self.file_is_absent(component.manifest_path());
            }
        }
        if let Some(etcd) = cluster.etcd.local() {
            self.stacked_etcd(etcd, api.ip());
        }
    }

    fn stacked_etcd(&mut self, etcd: &LocalEtcd, address: IpAddr) {
        self.port_is_free(CLIENT_PORT);
        self.port_is_free(PEER_PORT);
        if self.facts.etcd_dir_in_use {
            let dir = etcd.data_dir.display();
            let problem = Problem::new(format!("{dir} is not empty")).next(
                "run kubetide reset if it is an earlier cluster's; else set etcd.local.dataDir",
            );
            self.error(&format!("DirAvailable-{}", dashed(&etcd.data_dir)), problem);
        }
        let listens_there = Arg::last(&etcd.extra_args, "listen-peer-urls").is_none();
        let machine = &self.facts.machine;
        if listens_there && machine.addresses.is_known() && !machine.has_address(address) {
            let problem = Problem::new(format!("etcd cannot listen on {address}: no link has it"))
                .next("give one of this host's addresses as --apiserver-advertise-address");
            self.error("AdvertiseAddress", problem);
        }
    }

    pub fn file_is_absent(&mut self, path: impl AsRef<Path>) {
        let path = path.as_ref();
        if self.facts.files.has(path) {
            let problem = Problem::new(format!("{} already exists", path.display()))
                .next("if this host is to leave the cluster that it is in: kubetide reset");
            self.error(&format!("FileAvailable-{}", dashed(path)), problem);
        }
    }

    fn port_is_free(&mut self, port: u16) {
        if let Some((_, address)) = self.facts.machine.listeners.iter().find(|(p, _)| *p == port) {
            let problem = Problem::new(format!("port {port} is in use, on {address}"))
                .next(format!("see by what: ss -ltnp 'sport = :{port}'"));
            self.error(&format!("Port-{port}"), problem);
        }
    }
}

fn dashed(path: &Path) -> String {
    path.display().to_string().replace('/', "-")
}
