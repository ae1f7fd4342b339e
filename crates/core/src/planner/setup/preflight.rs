//! The checks that come before `init` and `join` change anything. They go by kubeadm's names, so
//! that existing `--ignore-preflight-errors` lists keep working.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use crate::config::{
    Arg, ClusterConfig, ComponentConfig, Etcd, ExternalEtcd, LocalEtcd, NodeRegistration,
};
use crate::health::arguments::InputFile;
use crate::health::checks::{self, MAX_KUBELET_LAG, is_ignored};
use crate::health::{arguments, drift};
use crate::kube::releases::OLDEST_MINOR;
use crate::kube::{CLIENT_PORT, Component, Host, KUBELET_PORT, PEER_PORT};
use crate::planner::setup::SetupFacts;
use crate::{Code, Fact, Problem, problem};

/// The names of two checks that `join` makes during discovery.
pub const RESOLVES: &str = "Endpoint";
pub const CLOCK: &str = "ClockSkew";

/// The checks that stop kubetide, where kubeadm warns or does not check.
pub const STRICTER_THAN_KUBEADM: [&str; 12] = [
    "address-changed",
    "AdvertiseAddress",
    "Arguments",
    "CgroupDriver",
    CLOCK,
    "ControlPlaneArguments",
    RESOLVES,
    "HTTPProxy",
    "NodeName",
    "Service-Kubelet",
    "Subnets",
    "Swap",
];
pub const EXTERNAL_ETCD: &str = "ExternalEtcdVersion";
/// The kubelet puts its name into the label `kubernetes.io/hostname`.
const LONGEST_LABEL: usize = 63;
/// Older ones have known ways of losing data.
const OLDEST_SAFE_ETCD: (u32, u32, u32) = (3, 5, 24);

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

    fn require(&mut self, check: &str, problem: Option<Problem>) {
        problem.into_iter().for_each(|problem| self.error(check, problem));
    }

    /// For what may be harmless.
    fn advise(&mut self, check: &str, problem: Option<Problem>) {
        if let Some(Problem { summary, next, .. }) = problem {
            self.warn(check, &format!("{summary}; {}", next.unwrap_or_default()));
        }
    }

    fn warn(&mut self, check: &str, text: &str) {
        self.warnings.push(format!("{text} [{check}]"));
    }

    /// What every node needs.
    pub fn any_node(&mut self) {
        let SetupFacts { machine, runtime, kubelet, .. } = self.facts;
        let runtime = checks::runtime(runtime);
        self.require("CRI", runtime.map(|it| it.next("install or start one: kubetide prepare; if it is at another socket, set that as criSocket")));
        let name = self.node.name.as_str();
        if name.len() > LONGEST_LABEL {
            let problem = problem!(
                InvalidConfig,
                "the node name {name} has over {LONGEST_LABEL} characters, so its Node could not be registered"
            );
            self.error("NodeName", problem.next("give the node a shorter name"));
        }
        match &machine.kubelet_version {
            Fact::Known(version) if version.minor() + MAX_KUBELET_LAG < OLDEST_MINOR => {
                let problem = problem!(VersionSkew, "the kubelet, {version}, is too old");
                self.error("KubeletVersion", problem.next("install a newer kubelet"));
            }
            Fact::Known(_) => {}
            other => {
                let reason = other.why_unknown().unwrap_or("there is no kubelet");
                let problem = Problem::new(Code::NotFound, reason);
                self.error("KubeletVersion", problem.next("install it: kubetide prepare"));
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
                let problem = Problem::new(Code::NotFound, reason);
                self.error("Service-Kubelet", problem.next("install it: kubetide prepare"));
            }
        }
        self.port_is_free(port(&self.node.kubelet_extra_args, "port").unwrap_or(KUBELET_PORT));
        self.require("SystemVerification", checks::cgroup_controllers(machine));
        if self.facts.has_firewalld {
            self.warn("Firewalld", "firewalld is active: open TCP port 10250, on a control plane also the API server's and 2379-2380, and the pod network's");
        }
    }

    /// What every node needs, given its cluster.
    pub fn fits_cluster(&mut self, cluster: &ClusterConfig, kubelet: &ComponentConfig) {
        let SetupFacts { machine, runtime, network, .. } = self.facts;
        let skew = |own| checks::version_skew(own, &cluster.kubernetes_version);
        self.require("KubeletVersion", machine.kubelet_version.known().and_then(skew));
        let subnets = cluster.networking.service_subnets.iter();
        for (sysctl, problem) in subnets.filter_map(|it| checks::forwarding(machine, it.addr())) {
            self.error(&format!("FileContent--proc-sys-{}", sysctl.replace('.', "-")), problem);
        }
        let kubelet = self.facts.kubelet_settings(self.node, kubelet);
        self.require("CgroupDriver", checks::cgroup_driver(runtime, &kubelet));
        self.require("Swap", checks::swap(machine, &kubelet));
        self.require("SystemVerification", checks::cgroup_version(machine, &kubelet));
        let overlap = checks::subnets_beside_host(&cluster.networking, &network.destinations());
        self.advise("Subnets", overlap);
        self.advise("CNIConfig", network.earlier_config());
    }

    /// What is settled when a cluster is made.
    pub fn new_cluster(&mut self, cluster: &ClusterConfig) {
        self.require("Subnets", checks::subnets_apart(&cluster.networking));
        if let Some(endpoint) = &cluster.control_plane_endpoint {
            self.require(RESOLVES, checks::resolves(endpoint, &self.facts.endpoint_addresses));
        }
        if let Etcd::External(etcd) = &cluster.etcd {
            self.external_etcd(etcd);
        }
    }

    /// Its health and version only warn: it may be on its way up, and it is not ours to judge.
    fn external_etcd(&mut self, etcd: &ExternalEtcd) {
        let facts = self.facts;
        let files = [&etcd.ca_file, &etcd.cert_file, &etcd.key_file].into_iter().flatten();
        for path in files.filter(|path| !facts.files.has(path)) {
            let problem =
                problem!(NotFound, "{}, which etcd.external names, is missing", path.display());
            self.error(
                "ExternalEtcdClientCertificates",
                problem.next("put it there, or correct the path"),
            );
        }
        for (url, version) in &facts.etcd_versions {
            let (major, minor, patch) = OLDEST_SAFE_ETCD;
            let text = match version {
                Fact::Known(it) if (it.major(), it.minor(), it.patch()) >= OLDEST_SAFE_ETCD => {
                    continue;
                }
                Fact::Known(it) => {
                    format!("is {it}; upgrade it to {major}.{minor}.{patch} or later")
                }
                other => {
                    let why = other.why_unknown().unwrap_or_default();
                    format!("does not report its version: {why}")
                }
            };
            self.warn(EXTERNAL_ETCD, &format!("the etcd at {url} {text}"));
        }
    }

    pub fn control_plane(&mut self, cluster: &ClusterConfig, api: SocketAddr) {
        let SetupFacts { machine, profile, .. } = self.facts;
        self.require("NumCPU", checks::cpus(machine));
        self.require("Mem", checks::memory(machine));
        let servers = [Host::Ip(api.ip()), cluster.endpoint(api).host];
        let proxy = checks::proxy(&profile.proxy_env, &servers, Some(&cluster.networking));
        // The controllers reach this host's API server at its own address.
        match checks::proxy(&profile.proxy_env, &servers[..1], None) {
            Some(_) => self.require("HTTPProxy", proxy),
            None => self.advise("HTTPProxy", proxy),
        }
        let missing = self.facts.missing_files.iter().map(InputFile::as_missing);
        for problem in
            missing.chain(arguments::cannot_listen(&self.facts.planned, machine, api.ip()))
        {
            self.error("Arguments", problem);
        }
        self.port_is_free(api.port());
        let secure_port = |args| port(args, "secure-port");
        self.port_is_free(secure_port(&cluster.controller_manager.extra_args).unwrap_or(10257));
        self.port_is_free(secure_port(&cluster.scheduler.extra_args).unwrap_or(10259));
        for component in Component::ALL {
            if component != Component::Etcd || cluster.etcd.local().is_some() {
                self.file_is_absent(component.manifest_path());
            }
        }
        if let Some(etcd) = cluster.etcd.local() {
            self.stacked_etcd(etcd, api.ip());
        }
    }

    /// What a control plane needs beside others.
    pub fn fits_control_planes(&mut self, api: SocketAddr) {
        let SetupFacts { planned, machine, manual_edits, wrong_encryption_keys, .. } = self.facts;
        for problem in arguments::cannot_join(planned, machine, api.ip()) {
            self.error("Arguments", problem);
        }
        for (flag, problem) in drift::missed_by(planned, manual_edits) {
            self.error(
                if flag.name == drift::ENCRYPTION { "Encryption" } else { "ControlPlaneArguments" },
                problem,
            );
        }
        if let Some(path) = wrong_encryption_keys {
            let problem = problem!(
                ControlPlanesDiffer,
                "{} does not have the encryption keys of the other control planes",
                path.display()
            );
            self.error("Encryption", problem.next("copy it from one of them"));
        }
    }

    fn stacked_etcd(&mut self, etcd: &LocalEtcd, address: IpAddr) {
        self.port_is_free(CLIENT_PORT);
        self.port_is_free(PEER_PORT);
        if self.facts.etcd_dir_in_use {
            let dir = etcd.data_dir.display();
            let problem = problem!(Conflict, "{dir} is not empty").next(
                "run kubetide reset if it is an earlier cluster's; else set etcd.local.dataDir",
            );
            self.error(&format!("DirAvailable-{}", dashed(&etcd.data_dir)), problem);
        }
        let listens_there = Arg::last(&etcd.extra_args, "listen-peer-urls").is_none();
        let machine = &self.facts.machine;
        if listens_there && machine.addresses.is_known() && !machine.has_address(address) {
            let problem =
                problem!(InvalidConfig, "etcd cannot listen on {address}: no interface has it")
                    .next("make one of this host's own addresses its advertise address");
            self.error("AdvertiseAddress", problem);
        }
    }

    pub fn file_is_absent(&mut self, path: impl AsRef<Path>) {
        let path = path.as_ref();
        if self.facts.files.has(path) {
            let problem = problem!(Conflict, "{} already exists", path.display())
                .next("if this host is to leave the cluster that it is in: kubetide reset");
            self.error(&format!("FileAvailable-{}", dashed(path)), problem);
        }
    }

    fn port_is_free(&mut self, port: u16) {
        self.require(&format!("Port-{port}"), checks::port(&self.facts.machine, port));
    }
}

fn port(args: &[Arg], flag: &str) -> Option<u16> {
    Arg::last(args, flag)?.parse().ok()
}

fn dashed(path: &Path) -> String {
    path.display().to_string().replace('/', "-")
}
