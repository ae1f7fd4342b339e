use std::net::IpAddr;

use super::cni::{Attachment, Caller, HostLink, Network};
use super::iptables::{Backend, Flavor, Ruleset};
use super::*;
use crate::Fact;

fn push<T>(part: &mut Fact<Vec<T>>, item: T) {
    match part {
        Fact::Known(items) => items.push(item),
        _ => *part = Fact::Known(vec![item]),
    }
}

fn id(name: &str) -> String {
    cni::digest(name.as_bytes())
}

#[derive(Default)]
struct Host {
    inventory: Inventory,
    nat: String,
    sandboxes: Sandboxes,
    baseline: Option<Baseline>,
    pod_subnet: Option<&'static str>,
}

impl Host {
    fn link(
        &mut self,
        name: &str,
        kind: &str,
        address: Option<&str>,
        controller: Option<u32>,
    ) -> u32 {
        let index = inventory::items(&self.inventory.links).len() as u32 + 1;
        let parse = |net: &str| Address {
            net: net.parse().unwrap(),
            global: true,
            secondary: false,
            deprecated: false,
        };
        let addresses = address.map(parse).into_iter().collect();
        let link = Link {
            index,
            name: name.into(),
            kind: Some(kind.into()),
            mac: None,
            controller,
            addresses,
        };
        push(&mut self.inventory.links, link);
        index
    }

    fn config(&mut self, file: &str, name: &str, plugin: &str, package: Option<&str>) -> Network {
        let text = format!(r#"{{"name": "{name}", "plugins": [{plugin}]}}"#);
        let network = Network::parse(text.as_bytes()).unwrap();
        let file = CniFile {
            path: format!("/etc/cni/net.d/{file}").into(),
            package: package.map_or(Fact::Absent, |name| Fact::Known(name.into())),
            network: Some(network.clone()),
            ..CniFile::default()
        };
        push(&mut self.inventory.cni_files, file);
        network
    }

    /// A bridge network on `<prefix>.0/24`.
    fn network(
        &mut self,
        name: &str,
        bridge: &str,
        prefix: &str,
        package: Option<&str>,
    ) -> (Network, u32) {
        let plugin = format!(
            r#"{{"type": "bridge", "bridge": "{bridge}", "ipam": {{"subnet": "{prefix}.0/24"}}}}"#
        );
        let network = self.config(&format!("10-{name}.conflist"), name, &plugin, package);
        (network, self.link(bridge, "bridge", Some(&format!("{prefix}.1/24")), None))
    }

    fn attach(&mut self, name: &str, (network, bridge): &(Network, u32), caller: Caller) {
        let (container, veth) = (id(name), format!("veth-{name}"));
        self.link(&veth, "veth", None, Some(*bridge));
        push(&mut self.inventory.namespaces, Namespace { name: format!("cni-{name}"), inode: 1 });
        let chain = format!("CNI-{}", &container[..24]);
        self.nat += &format!(
            ":{chain} - [0:0]\n-A POSTROUTING -m comment --comment \"name: \\\"{}\\\" id: \\\"{container}\\\"\" -j {chain}\n",
            network.name
        );
        let address = IpAddr::from([10, 0, 0, 1]);
        let leases = vec![Lease { path: name.into(), address, container: container.clone() }];
        let path = format!("/var/lib/cni/networks/{}", network.name).into();
        push(&mut self.inventory.leases, LeaseDir { path, network: network.name.clone(), leases });
        let attachment = Attachment {
            container,
            network: network.clone(),
            caller,
            namespace: Some(format!("cni-{name}")),
            host_links: [HostLink { name: veth, mac: None }].into(),
            addresses: [].into(),
        };
        push(&mut self.inventory.cache, CacheEntry { path: name.into(), attachment });
    }

    fn route(&mut self, destination: &str, protocol: u8) {
        let route = Route {
            table: Route::MAIN_TABLE,
            destination: destination.parse().unwrap(),
            gateway: Some([198, 18, 0, 9].into()),
            link: None,
            protocol,
            discards: false,
            metric: 0,
        };
        push(&mut self.inventory.routes, route);
    }

    fn observe(&self) -> Inventory {
        let flavor = Flavor { backend: Backend::Nft, ipv6: false };
        let iptables = vec![Fact::Known(Ruleset::parse(flavor, &format!("*nat\n{}", self.nat)))];
        Inventory { iptables, ..self.inventory.clone() }
    }

    fn join(&mut self) {
        self.baseline = Some(self.observe().baseline());
    }

    fn judge(&self) -> Verdicts {
        let inventory = self.observe();
        let mut evidence = Evidence::gather(&inventory, &self.sandboxes);
        evidence.note_pod_subnets(&Vec::from_iter(self.pod_subnet.map(|net| net.parse().unwrap())));
        let stored = serde_json::to_string(&evidence).unwrap();
        assert_eq!(serde_json::from_str::<Evidence>(&stored).unwrap(), evidence);
        judge(&inventory, &evidence, self.baseline.as_ref())
    }

    fn plan(&self) -> Vec<String> {
        self.judge().removals.iter().map(Removal::describe).collect()
    }

    fn doubts(&self) -> Vec<String> {
        self.judge().kept.into_iter().filter(|kept| kept.in_doubt).map(|kept| kept.what).collect()
    }
}

const NOTHING: [&str; 0] = [];

#[test]
fn a_config_that_only_pods_used_goes_even_if_it_came_first() {
    let mut host = Host::default();
    let network = host.network("mini", "cni0", "10.244.0", None);
    host.join();
    host.attach("a", &network, Caller::Cri);
    assert_eq!(
        host.plan(),
        [
            "delete 1 iptables chain (nft, IPv4): CNI-ca978112ca1bbdcafac231b3",
            "delete interface veth-a",
            "delete interface cni0",
            "delete network namespace cni-a",
            "delete /var/lib/cni/networks/mini (1 address lease)",
            "delete 1 cached CNI result",
            "move /etc/cni/net.d/10-mini.conflist aside",
        ]
    );
}

#[test]
fn a_drained_host_is_judged_by_its_pod_subnet() {
    let mut host = Host::default();
    host.route("10.244.200.0/24", 3);
    host.join();
    host.network("site", "cni0", "10.244.2", None);
    host.route("10.244.3.0/24", 3);
    host.route("0.0.0.0/0", 3);
    assert_eq!(host.plan(), NOTHING);
    assert_eq!(host.doubts(), ["/etc/cni/net.d/10-site.conflist", "interface cni0"]);

    host.pod_subnet = Some("10.244.2.0/24");
    assert_eq!(
        host.plan(),
        ["delete interface cni0", "move /etc/cni/net.d/10-site.conflist aside"]
    );
    assert!(host.doubts().contains(&"route 10.244.3.0/24 via 198.18.0.9".to_owned()));

    host.pod_subnet = Some("10.244.0.0/16");
    assert_eq!(host.plan()[0], "delete route 10.244.3.0/24 via 198.18.0.9");

    host.baseline = Some(serde_json::from_str(r#"{"links": [], "later": 1}"#).unwrap());
    assert_eq!(host.plan()[0], "delete interface cni0", "an unread part is not an empty one");
}

#[test]
fn kube_proxys_rules_tell_the_pod_subnet() {
    let mut host = Host::default();
    host.route("10.244.3.0/24", 3);
    host.route("172.16.3.0/24", 3);
    host.nat += "-A KUBE-SVC-A ! -s 10.244.0.0/16 -d 10.96.0.1/32 -j KUBE-MARK-MASQ\n\
        -A OUTPUT ! -s 172.16.0.0/12 -j KUBE-MARK-MASQ\n";
    assert_eq!(host.plan(), ["delete route 10.244.3.0/24 via 198.18.0.9"]);
}

#[test]
fn a_wide_pod_subnet_does_not_claim_the_hosts_own_networks() {
    let mut host = Host { pod_subnet: Some("10.0.0.0/8"), ..Host::default() };
    let pods = host.network("a-site", "cni0", "10.0.2", None);
    host.network("podman", "podman0", "10.88.0", None);
    host.route("10.50.0.0/16", 4);
    let drained = ["delete interface cni0", "move /etc/cni/net.d/10-a-site.conflist aside"];
    assert_eq!(host.plan(), drained);
    host.attach("a", &pods, Caller::Cri);
    assert!(!host.plan().concat().contains("podman"), "{:?}", host.plan());

    let mut host = Host { pod_subnet: Some("198.18.0.0/16"), ..Host::default() };
    host.route("198.18.7.0/24", 3);
    assert_eq!(host.plan(), NOTHING);
    assert_eq!(host.doubts(), ["route 198.18.7.0/24 via 198.18.0.9"]);
}

#[test]
fn a_bridge_with_the_hosts_own_port_stays() {
    let mut host = Host::default();
    let network = host.network("lan", "cni0", "10.244.2", None);
    host.link("bond0", "bond", None, Some(network.1));
    host.attach("a", &network, Caller::Cri);
    assert_eq!(host.doubts(), ["interface cni0"]);
    assert!(host.plan().contains(&"delete interface veth-a".to_owned()));
}

#[test]
fn an_unreadable_cache_spares_every_network() {
    let mut host = Host { pod_subnet: Some("10.244.0.0/16"), ..Host::default() };
    host.network("site", "cni0", "10.244.2", None);
    host.inventory.cache = Fact::Unknown("I/O error".into());
    assert_eq!(host.plan(), NOTHING);
    assert_eq!(host.judge().unknown, ["the CNI cache: I/O error"]);
}

#[test]
fn a_network_that_also_runs_without_kubernetes_needs_more_than_its_names() {
    let mut host = Host::default();
    host.link("flannel.1", "vxlan", Some("10.244.2.0/32"), None);
    host.link("tun-20240101", "tun", None, None);
    host.link("tunl0", "ipip", Some("10.244.2.1/32"), None);
    assert_eq!(host.plan(), NOTHING);
    assert_eq!(host.doubts(), ["interface flannel.1", "interface tun-20240101"]);
    host.pod_subnet = Some("10.244.0.0/16");
    assert_eq!(host.plan(), ["delete interface flannel.1"]);
    host.join();
    assert_eq!(host.plan(), NOTHING);
    host.nat += ":KUBE-KUBELET-CANARY - [0:0]\n";
    host.join();
    assert_eq!(host.plan()[1], "delete interface flannel.1", "an earlier cluster left it");
}

#[test]
fn backups_and_the_teardown_config_are_left_alone() {
    let mut host = Host::default();
    host.config("10-calico.conflist.bak", "k8s-pod-network", r#"{"type": "calico"}"#, None);
    host.config(TEARDOWN_CONFIG_NAME, "teardown", r#"{"type": "loopback"}"#, None);
    assert_eq!(host.judge(), Verdicts::default());
}

#[test]
fn only_the_proxys_ipvs_services_go() {
    let mut host = Host::default();
    host.inventory.ipvs = Fact::Known(ipvs::parse(
        "IP Virtual Server version 1.2.1 (size=4096)
Prot LocalAddress:Port Scheduler Flags
  -> RemoteAddress:Port Forward Weight ActiveConn InActConn
TCP  0A600001:01BB rr
  -> C6120002:192B      Masq    1      0          0
TCP  C6120002:7530 rr
TCP  C6120002:0050 wlc
UDP  [fd00:0000:0000:0000:0000:0000:0000:000a]:0035 rr
FWM  00000001 rr",
    ));
    host.link("eth0", "veth", Some("198.18.0.2/24"), None);
    host.link("kube-ipvs0", "dummy", Some("10.96.0.1/32"), None);
    for (name, member) in [("KUBE-NODE-PORT-TCP", "30000"), ("KUBE-6-CLUSTER-IP", "fd00::a,udp:53")]
    {
        push(&mut host.inventory.ipsets, Ipset { name: name.into(), members: vec![member.into()] });
    }
    assert_eq!(
        host.plan(),
        [
            "delete 3 IPVS services: tcp 10.96.0.1:443, tcp 198.18.0.2:30000, udp [fd00::a]:53",
            "delete 2 ipsets: KUBE-NODE-PORT-TCP, KUBE-6-CLUSTER-IP",
            "delete interface kube-ipvs0",
        ]
    );
    host.inventory.hidden.push(Hidden { tool: Tool::Ipvsadm, names: None });
    assert_eq!((host.plan().len(), host.judge().needs_reboot.len()), (2, 1));
}

#[test]
fn a_damaged_cache_entry_is_known_by_its_file_name() {
    let attachment = Attachment::parse(&format!("k8s-pod-network-{}-eth0", id("a")), b"").unwrap();
    assert_eq!(
        (attachment.network.name.as_str(), attachment.container),
        ("k8s-pod-network", id("a"))
    );
    assert_eq!(attachment.caller, Caller::Untold);
}

/// Everything foreign has "alien" in its name, or an address in 172.16.0.0/12.
fn plant(host: &mut Host, rng: &mut fastrand::Rng, n: usize, shared: Option<&(Network, u32)>) {
    let name = format!("alien{n}");
    match rng.u8(..7) {
        kind @ 0..3 => {
            let package = rng.bool().then_some("podman");
            let own = host.network(&name, &format!("br-{name}"), &format!("172.16.{n}"), package);
            let network = shared.filter(|_| rng.bool()).unwrap_or(&own);
            if kind == 1 {
                host.attach(&name, network, Caller::Other);
            } else if kind == 2 {
                host.attach(&name, network, Caller::Cri);
                host.sandboxes.foreign.insert(id(&name));
            }
        }
        3 => host.route(&format!("172.17.{n}.0/24"), [3, 12, 17][rng.usize(..3)]),
        4 => drop(host.link(
            &format!("{}{name}", ["cali", "lxc", "tun-"][rng.usize(..3)]),
            "veth",
            None,
            None,
        )),
        5 => {
            let chain = format!("{}-{name}", ["KUBE", "CNI"][rng.usize(..2)]);
            host.nat +=
                &format!(":{chain} - [0:0]\n-A OUTPUT -j {chain}\n-A {chain} -j KUBE-MARK-MASQ\n");
        }
        _ => push(
            &mut host.inventory.namespaces,
            Namespace { name: format!("cni-{name}"), inode: 2 },
        ),
    }
}

#[test]
fn foreign_things_are_never_removed() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut host =
            Host { pod_subnet: rng.bool().then_some("10.244.0.0/16"), ..Host::default() };
        (0..rng.usize(..5)).for_each(|n| plant(&mut host, &mut rng, n, None));
        if rng.bool() {
            host.join();
        }
        let packaged = rng.bool();
        let network = host.network("pods", "cni0", "10.244.2", packaged.then_some("cri-o"));
        if rng.bool() {
            host.config("10-calico.conflist", "k8s-pod-network", r#"{"type": "calico"}"#, None);
        }
        host.nat += ":KUBE-MARK-MASQ - [0:0]\n-A KUBE-MARK-MASQ -j MARK\n";
        let pods = rng.usize(..4);
        (0..pods).for_each(|n| host.attach(&format!("pod{n}"), &network, Caller::Cri));
        (5..rng.usize(5..12)).for_each(|n| plant(&mut host, &mut rng, n, Some(&network)));

        let removals = format!("{:?}", host.judge().removals);
        let ids = (0..12).map(|n| id(&format!("alien{n}"))[..24].to_owned());
        for mark in ids.chain(["alien", "172.1"].map(String::from)) {
            assert!(!removals.contains(&mark), "seed {seed}: {mark} in {removals}");
        }
        assert!((0..pods).all(|n| removals.contains(&format!("veth-pod{n}"))), "seed {seed}");
        let shared = (inventory::items(&host.inventory.cache).iter()).any(|entry| {
            entry.attachment.network == network.0 && entry.path.to_string_lossy().contains("alien")
        });
        let is_first = (inventory::items(&host.inventory.cni_files).iter())
            .all(|file| file.name() >= "10-pods.conflist");
        let ours = !shared && (pods > 0 || (host.pod_subnet.is_some() && !packaged && is_first));
        assert_eq!(removals.contains("name: \"cni0\""), ours, "seed {seed}");
        assert_eq!(removals.contains("10-pods.conflist"), ours && !packaged, "seed {seed}");
    }
}
