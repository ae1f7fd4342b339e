//! The names that kube-proxy, the kubelet and the well-known pod networks leave on a host.
//!
//! In a pattern, `*` stands for any text and a final `#` for a hash of at least eight hex digits.

use super::cni::{Network, is_config_name};

#[derive(Debug, PartialEq)]
pub struct Product {
    pub name: &'static str,
    /// It also runs without Kubernetes, so its names alone do not make it the cluster's.
    pub standalone: bool,
    /// Other rows that it is built from.
    pub includes: &'static [&'static str],
    pub configs: &'static [&'static str],
    /// A plugin type, or the bridge, that its config names.
    pub signature: &'static str,
    pub credentials: &'static [&'static str],
    /// What it appends to the names of other configs to disable them.
    pub rename_suffix: Option<&'static str>,
    pub directories: &'static [&'static str],
    pub links: &'static [&'static str],
    pub chains: &'static [&'static str],
    /// Rules that it puts straight into built-in chains, besides jumps to its own.
    pub rules: &'static [&'static str],
    pub nft_tables: &'static [&'static str],
    pub ipsets: &'static [&'static str],
    /// Route protocols and tables that nothing else uses.
    pub route_protocols: &'static [u8],
    pub route_tables: &'static [u32],
    /// A route protocol that it has in common with routing daemons.
    pub shared_route_protocol: Option<u8>,
    /// Table and firewall mark. With no mark, the rule selects by the pods' subnet.
    pub policy_rules: &'static [(u32, Option<u32>)],
    /// Pins that show that its BPF programs are attached.
    pub bpf_pins: &'static [&'static str],
}

const NOTHING: Product = Product {
    name: "",
    standalone: false,
    includes: &[],
    configs: &[],
    signature: "",
    credentials: &[],
    rename_suffix: None,
    directories: &[],
    links: &[],
    chains: &[],
    rules: &[],
    nft_tables: &[],
    ipsets: &[],
    route_protocols: &[],
    route_tables: &[],
    shared_route_protocol: None,
    policy_rules: &[],
    bpf_pins: &[],
};

/// Where the reference plugins keep every container's rules when they use nftables.
pub const CNI_NFT_TABLES: &[&str] = &["cni_plugins_masquerade", "cni_hostport"];

pub(super) const CILIUM_SUFFIX: &str = ".cilium_bak";

pub static KUBELET: Product = Product {
    name: "kubelet",
    chains: &["KUBE-FIREWALL", "KUBE-KUBELET-CANARY", "KUBE-IPTABLES-HINT", "KUBE-MARK-DROP"],
    ..NOTHING
};

#[rustfmt::skip]
pub static KUBE_PROXY: Product = Product {
    name: "kube-proxy",
    links: &["kube-ipvs0"],
    chains: &[
        "KUBE-SERVICES", "KUBE-EXTERNAL-SERVICES", "KUBE-NODEPORTS", "KUBE-POSTROUTING",
        "KUBE-MARK-MASQ", "KUBE-FORWARD", "KUBE-PROXY-FIREWALL", "KUBE-PROXY-CANARY",
        "KUBE-SVC-*", "KUBE-SVL-*", "KUBE-SEP-*", "KUBE-EXT-*", "KUBE-FW-*", "KUBE-XLB-*",
        "KUBE-NODE-PORT", "KUBE-LOAD-BALANCER", "KUBE-SOURCE-RANGES-FIREWALL",
        "KUBE-IPVS-FILTER", "KUBE-IPVS-OUT-FILTER",
    ],
    nft_tables: &["kube-proxy"],
    ipsets: &[
        "KUBE-*LOOP-BACK", "KUBE-*CLUSTER-IP", "KUBE-*EXTERNAL-IP*", "KUBE-*LOAD-BALANCER*",
        "KUBE-*NODE-PORT-*", "KUBE-*HEALTH-CHECK-NODE-*", "KUBE-*IPVS-IPS",
    ],
    ..NOTHING
};

#[rustfmt::skip]
pub static POD_NETWORKS: &[Product] = &[
    Product {
        name: "Calico",
        standalone: true,
        configs: &["10-calico.conflist", "10-calico.conf"],
        signature: "calico",
        credentials: &["calico-kubeconfig", "calico-tls"],
        directories: &["/var/lib/calico", "/run/calico", "/run/nodeagent"],
        links: &[
            "cali#", "vxlan.calico", "vxlan-v6.calico", "wireguard.cali", "wg-v6.cali",
            "bpfin.cali", "bpfout.cali",
        ],
        chains: &["cali-*"],
        rules: &["*--comment \"cali:*"],
        nft_tables: &["calico", "calico-arp"],
        ipsets: &["cali40*", "cali60*", "cali4t*", "cali6t*"],
        route_protocols: &[80],
        shared_route_protocol: Some(12),
        bpf_pins: &["tc/globals/cali_*"],
        ..NOTHING
    },
    Product {
        name: "Canal",
        standalone: true,
        includes: &["Calico", "Flannel"],
        configs: &["10-canal.conflist"],
        signature: "calico",
        ..NOTHING
    },
    Product {
        name: "Cilium",
        configs: &["05-cilium.conflist", "05-cilium.conf", "*-cilium-cni.conf"],
        signature: "cilium-cni",
        rename_suffix: Some(CILIUM_SUFFIX),
        directories: &["/run/cilium", "/var/lib/cilium"],
        links: &["cilium_*", "lxc#", "lxc_health"],
        chains: &["CILIUM_*", "OLD_CILIUM_*"],
        ipsets: &["cilium_node_set_*"],
        route_tables: &[2004, 2005],
        policy_rules: &[(2004, Some(0x200)), (2005, Some(0xa00)), (200, Some(0xd00)), (200, Some(0xe00))],
        bpf_pins: &["cilium", "tc/globals/cilium_*"],
        ..NOTHING
    },
    Product {
        name: "Flannel",
        standalone: true,
        configs: &["10-flannel.conflist", "10-flannel.conf"],
        signature: "flannel",
        directories: &["/run/flannel", "/var/lib/cni/flannel"],
        links: &["flannel.*", "flannel-v6.*", "flannel-wg", "flannel-wg-v6"],
        chains: &["FLANNEL-FWD", "FLANNEL-POSTRTG"],
        rules: &["*--comment \"flanneld *"],
        nft_tables: &["flannel-ipv4", "flannel-ipv6"],
        ..NOTHING
    },
    Product {
        name: "Weave",
        standalone: true,
        configs: &["10-weave.conflist", "10-weave.conf"],
        signature: "weave-net",
        directories: &["/var/lib/weave"],
        links: &["weave", "datapath", "vethwe*", "vxlan-6784"],
        chains: &["WEAVE", "WEAVE-*"],
        rules: &[
            "-i weave ! -o weave -j ACCEPT",
            "-o weave -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
            "-o weave -m state --state NEW -j NFLOG --nflog-group 86",
            "-o weave -j DROP",
            "*--comment \"Block non-local access to Weave Net control port\"*",
        ],
        ipsets: &["weave-*", "weaver-no-masq-local"],
        ..NOTHING
    },
    Product {
        name: "kube-router",
        configs: &["10-kuberouter.conflist", "10-kuberouter.conf"],
        signature: "kube-bridge",
        directories: &["/var/lib/kube-router"],
        links: &["kube-bridge", "kube-dummy-if", "kube-tunnel-if", "kube-tunnel-v6", "tun-#"],
        chains: &["KUBE-ROUTER-*", "KUBE-POD-FW-*", "KUBE-NWPLCY-*"],
        rules: &[
            "*--match-set kube-router-*",
            "*--match-set inet6:kube-router-*",
            "*--comment \"allow outbound traffic from pods\"*",
            "*--comment \"allow inbound traffic to pods\"*",
            "*--comment \"allow outbound node port traffic on node interface*",
            "*--comment \"KUBE-ROUTER rule *",
        ],
        ipsets: &[
            "kube-router-*", "KUBE-SRC-*", "KUBE-DST-*",
            "inet6:kube-router-*", "inet6:KUBE-SRC-*", "inet6:KUBE-DST-*",
        ],
        shared_route_protocol: Some(17),
        policy_rules: &[(77, None)],
        ..NOTHING
    },
    Product {
        name: "Antrea",
        configs: &["10-antrea.conflist", "05-antrea.conflist"],
        signature: "antrea",
        rename_suffix: Some(".bak"),
        directories: &["/run/antrea"],
        links: &["antrea-*"],
        chains: &["ANTREA-*"],
        rules: &["*--comment \"Antrea: *"],
        nft_tables: &["antrea"],
        ipsets: &["ANTREA-*"],
        ..NOTHING
    },
    Product {
        name: "Multus",
        configs: &["00-multus.conf", "00-multus.conflist"],
        signature: "multus*",
        credentials: &["multus.d"],
        rename_suffix: Some(".old"),
        directories: &["/var/lib/cni/multus", "/run/multus"],
        ..NOTHING
    },
];

impl Product {
    pub(super) fn matches_config(&self, network: &Network) -> bool {
        network.plugins.iter().chain(&network.bridge).any(|name| matches(self.signature, name))
    }

    pub(super) fn owner(&self) -> String {
        match self.configs {
            [] => self.name.to_owned(),
            _ => format!("pod network {}", self.name),
        }
    }
}

pub(super) fn all() -> impl Iterator<Item = &'static Product> {
    [&KUBE_PROXY, &KUBELET].into_iter().chain(POD_NETWORKS)
}

/// Whether an iptables chain of this name is in any row.
pub fn lists_chain(name: &str) -> bool {
    all().any(|row| any_matches(row.chains, name))
}

/// The pod network that installs a config of this name and content.
pub(super) fn installer(file_name: &str, network: &Network) -> Option<&'static Product> {
    POD_NETWORKS
        .iter()
        .find(|row| row.matches_config(network) && any_matches(row.configs, file_name))
}

/// The pod network that disables configs by giving them such a name, and the name before that.
pub(super) fn renamer(file_name: &str) -> Option<(&'static Product, &str)> {
    POD_NETWORKS.iter().find_map(|row| {
        let original = file_name.strip_suffix(row.rename_suffix?)?;
        is_config_name(original.as_ref()).then_some((row, original))
    })
}

pub(super) fn any_matches(patterns: &[&str], name: &str) -> bool {
    patterns.iter().any(|pattern| matches(pattern, name))
}

pub(super) fn matches(pattern: &str, name: &str) -> bool {
    if let Some((head, tail)) = pattern.split_once('*') {
        name.strip_prefix(head).is_some_and(|rest| {
            tail.is_empty() || rest.char_indices().any(|(at, _)| matches(tail, &rest[at..]))
        })
    } else if let Some(head) = pattern.strip_suffix('#') {
        let is_hash = |rest: &str| rest.len() >= 8 && rest.bytes().all(|b| b.is_ascii_hexdigit());
        name.strip_prefix(head).is_some_and(is_hash)
    } else {
        pattern == name
    }
}
