//! Each pod network's remains, laid out beside other programs' things, then observed, judged and
//! removed. `ip`, `iptables-save`, `nft`, `ipset` and `find` say what went and what stayed.
//!
//! Needs root, iproute2, iptables, nftables, ipset, dpkg and rpm.

#[path = "../support/mod.rs"]
mod support;

use std::path::{Path, PathBuf};

use kubetide_core::Problem;
use kubetide_core::network::{
    Action, Baseline, Evidence, Inventory, Removal, Sandboxes, Verdicts, judge,
};
use kubetide_drivers::network;
use support::{isolated, sh};

const ASIDE: &str = "/var/lib/kubetide/aside";

fn block_on<T>(future: impl Future<Output = T> + Send) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.expect("a runtime").block_on(future)
}

fn observe() -> Inventory {
    block_on(network::observe(&[PathBuf::from("/etc/cni/net.d")]))
}

fn remove(removal: &Removal) -> Result<(), Problem> {
    block_on(network::remove(removal, Path::new(ASIDE)))
}

struct Host {
    iptables: &'static str,
    baseline: Option<Baseline>,
    evidence: Evidence,
}

impl Host {
    fn new(iptables: &'static str) -> Self {
        let mut host = Self { iptables, baseline: None, evidence: Evidence::default() };
        host.run("host");
        host.baseline = Some(observe().baseline());
        host.run("latecomers");
        let subnets = ["10.244.0.0/16", "fd00:10:244::/56"];
        host.evidence.note_pod_subnets(&subnets.map(|net| net.parse().expect("a subnet")));
        host
    }

    fn run(&self, script: &str) -> String {
        let (helpers, layouts) = (include_str!("helpers.sh"), include_str!("layouts.sh"));
        let library = "/run/tmp/library.sh";
        std::fs::write(library, [helpers, layouts].concat()).expect("a private directory");
        sh(&format!("IPT={}; . {library}\n{script}", self.iptables))
    }

    fn judge(&mut self) -> Verdicts {
        let inventory = observe();
        self.evidence.merge(Evidence::gather(&inventory, &Sandboxes::default()));
        let verdicts = judge(&inventory, &self.evidence, self.baseline.as_ref());
        assert_eq!(verdicts.unknown, [""; 0]);
        verdicts
    }

    /// Runs the whole plan, each removal twice, and returns the look that follows.
    fn reset(&mut self) -> Verdicts {
        for removal in self.judge().removals {
            println!("{}: {} ({})", removal.owner, removal.describe(), removal.evidence);
            for _ in 0..2 {
                remove(&removal).unwrap_or_else(|error| panic!("{}: {error}", removal.describe()));
            }
        }
        let after = self.judge();
        assert_eq!(after.removals, []);
        after
    }

    /// As if reset were killed after each removal.
    fn reset_by_single_steps(&mut self) -> Verdicts {
        for _ in 0..=self.judge().removals.len() {
            let verdicts = self.judge();
            let Some(removal) = verdicts.removals.first() else { return verdicts };
            remove(removal).unwrap_or_else(|error| panic!("{}: {error}", removal.describe()));
        }
        panic!("it does not converge: {:#?}", self.judge().removals);
    }

    fn assert_looks_like(&self, before: &str) {
        let after = self.run("witness");
        let only_in = |one: &str, other: &str| -> Vec<String> {
            one.lines().filter(|line| !other.lines().any(|l| l == *line)).map(Into::into).collect()
        };
        assert_eq!(only_in(&after, before), [""; 0], "left behind");
        assert_eq!(only_in(before, &after), [""; 0], "lost");
        assert_eq!(after, before);
    }
}

/// Once with a record and the whole plan, then with no record and one step at a time.
fn leaves_no_trace(iptables: &'static str, layout: &str) {
    let mut host = Host::new(iptables);
    let (before, fresh) = (host.run("witness"), host.evidence.clone());
    assert_eq!(host.judge().removals, []);

    host.run(layout);
    let laid_out = host.run("witness");
    assert_ne!(laid_out, before);
    host.judge();
    host.assert_looks_like(&laid_out);
    let after = host.reset();
    host.assert_looks_like(&before);
    assert_eq!(after.needs_reboot.len(), usize::from(layout.contains("cilium")));
    let podman = after.kept.iter().find(|kept| kept.what.ends_with("87-podman-bridge.conflist"));
    assert_eq!(podman.map(|kept| kept.why.as_str()), Some("package podman owns it"));

    host.run(layout);
    (host.baseline, host.evidence) = (None, fresh);
    host.reset_by_single_steps();
    host.assert_looks_like(&before);
}

macro_rules! layouts {
    ($($name:ident: $iptables:literal, $layout:literal;)*) => {$(
        #[test]
        fn $name() {
            isolated(stringify!($name), || leaves_no_trace($iptables, $layout));
        }
    )*};
}

layouts! {
    calico: "iptables-legacy", "kube_proxy; calico";
    canal: "iptables-nft", "canal";
    cilium: "iptables-nft", "cilium";
    flannel: "iptables-nft", "flannel";
    weave: "iptables-legacy", "weave";
    kube_router: "iptables-nft", "kube_router";
    antrea: "iptables-nft", "antrea";
    multus: "iptables-nft", "multus";
    an_unlisted_network: "iptables-nft", "kube_proxy; unlisted";
    an_unlisted_network_with_legacy_iptables: "iptables-legacy", "unlisted";
    an_unlisted_network_after_a_drain: "iptables-nft", "drained_unlisted";
    kube_proxy_legacy: "iptables-legacy", "kube_proxy";
    kube_proxy_nft: "iptables-nft", "kube_proxy";
    kube_proxy_nftables: "iptables-nft", "kube_proxy_nftables";
    kube_proxy_ipvs_sets_and_link: "iptables-nft", "kube_proxy; kube_proxy_ipvs";
}

#[test]
fn configs_are_set_aside_and_credentials_are_not() {
    isolated("configs_are_set_aside_and_credentials_are_not", || {
        let mut host = Host::new("iptables-nft");
        let config = host.run("calico; cat $CNI/10-calico.conflist");
        host.reset();
        assert_eq!(sh(&format!("find {ASIDE} -type f -exec cat {{}} +")), config);
        assert_eq!(sh(&format!("stat -c %a {ASIDE}")), "700\n");
    });
}

#[test]
fn a_network_that_another_container_uses_loses_only_its_pods() {
    isolated("a_network_that_another_container_uses_loses_only_its_pods", || {
        let mut host = Host::new("iptables-nft");
        let before = host.run(
            r#"drained_unlisted
            attach db 10-sitenet.conflist veth000000db 10.244.2.9/24 "" cni0
            host_port db sitenet 10.244.2.9 5432
            nft "add table ip cni_hostport; add chain ip cni_hostport hostports"
            nft "add rule ip cni_hostport hostports counter comment \"$(id_of db)\""
            witness"#,
        );
        let rules = sh("nft list table ip cni_hostport");
        host.run(
            r#"attach pod 10-sitenet.conflist veth0a1b2c3d 10.244.2.5/24 uid cni0
            masquerade pod sitenet 10.244.2.5
            host_port pod sitenet 10.244.2.5 8080
            nft "add rule ip cni_hostport hostports counter comment \"$(id_of pod)\"""#,
        );
        let after = host.reset();
        host.assert_looks_like(&before);
        assert_eq!(sh("nft list table ip cni_hostport"), rules);
        let config =
            after.kept.iter().find(|kept| kept.what.ends_with("10-sitenet.conflist")).unwrap();
        assert!(config.in_doubt && config.why.contains("also uses network sitenet"), "{config:?}");
    });
}

#[test]
fn a_chain_that_an_operators_chain_jumps_to_is_only_emptied() {
    isolated("a_chain_that_an_operators_chain_jumps_to_is_only_emptied", || {
        let mut host = Host::new("iptables-nft");
        host.run("kube_proxy; $IPT -t nat -A site -j KUBE-SERVICES");
        host.reset();
        let left = host.run("$IPT -t nat -S | grep KUBE");
        assert_eq!(left, "-N KUBE-SERVICES\n-A site -j KUBE-SERVICES\n");
    });
}

#[test]
fn a_link_that_cannot_be_deleted_loses_its_address_and_routes() {
    isolated("a_link_that_cannot_be_deleted_loses_its_address_and_routes", || {
        let mut host = Host::new("iptables-nft");
        let before = host.run("ip link set tunl0 up 2>/dev/null || tunnel tunl0; witness");
        host.run(
            "calico; ip address add 10.244.2.1/32 dev tunl0
            ip route add 10.244.9.0/26 via 198.18.0.9 dev tunl0 proto bird onlink",
        );
        host.reset();
        host.assert_looks_like(&before);
    });
}

#[test]
fn what_changed_after_the_verdict_is_left_alone() {
    isolated("what_changed_after_the_verdict_is_left_alone", || {
        let mut host = Host::new("iptables-nft");
        host.run("drained_unlisted; state /run/cilium/cgroupv2");
        let mut removals = host.judge().removals;
        removals.retain(|removal| !matches!(removal.action, Action::DeleteRoutes(_)));
        host.run(
            "echo >>$CNI/10-sitenet.conflist
            ip link delete cni0; bridge cni0 10.9.0.1/24
            id_of new >/var/lib/cni/networks/sitenet/10.244.2.9
            rm /run/cilium/cgroupv2/state; mount -t tmpfs tmpfs /run/cilium/cgroupv2
            state /run/cilium/cgroupv2",
        );
        let before = host.run("witness");
        assert_eq!(removals.len(), 4, "{removals:#?}");
        for removal in &removals {
            assert!(remove(removal).is_err(), "{}", removal.describe());
        }
        host.assert_looks_like(&before);
        assert_eq!(sh("cat /run/cilium/cgroupv2/state"), "state\n");
        assert_eq!(
            removals.iter().flat_map(Removal::directories).collect::<Vec<_>>(),
            [Path::new("/run/cilium")]
        );
    });
}

#[test]
fn looking_at_a_bare_host_creates_nothing() {
    isolated("looking_at_a_bare_host_creates_nothing", || {
        let look =
            "nft list tables; cat /proc/net/ip*_tables_names; find /var/lib /run/home; ls /run";
        let before = sh(look);
        assert_eq!(judge(&observe(), &Evidence::default(), None), Verdicts::default());
        assert_eq!(sh(look), before);
    });
}

#[test]
fn rules_that_no_program_can_show_are_not_called_clean() {
    isolated("rules_that_no_program_can_show_are_not_called_clean", || {
        let mut host = Host::new("iptables-nft");
        host.run(
            "kube_proxy; kube_proxy_ipvs; kube_proxy_nftables; iptables-legacy -N KUBE-FORWARD",
        );
        sh("mount -t tmpfs tmpfs $(dirname $(realpath $(command -v nft)))");
        let left = host.judge().needs_reboot.join("\n");
        for expected in [
            "legacy iptables chains of the cluster's may remain: install iptables-legacy",
            "iptables chains of the cluster's remain (KUBE-",
            "ipsets of the cluster's remain (KUBE-CLUSTER-IP): install ipset",
        ] {
            assert!(left.contains(expected), "{left}");
        }
        let removals = host.judge().removals;
        assert!(
            removals.iter().any(|it| it.describe().contains("kube-proxy")),
            "nftables needs no program"
        );
    });
}

#[test]
fn an_rpm_keeps_its_config_even_under_another_name() {
    isolated("an_rpm_keeps_its_config_even_under_another_name", || {
        let mut host = Host::new("iptables-nft");
        host.run(
            r#"config 11-crio.conflist crio '{"type": "bridge", "ipam": {"type": "host-local"}}'
            printf '%s\n' 'Name: cri-o' 'Version: 1' 'Release: 1' 'Summary: test' 'License: none' \
                'BuildArch: noarch' %description %install "install -Dt %{buildroot}$CNI $CNI/11-crio.conflist" \
                %files $CNI/11-crio.conflist >/run/tmp/spec
            rpmbuild --quiet --define '_tmppath /run/tmp' -bb /run/tmp/spec
            rpm --dbpath /var/lib/rpm --justdb --nodeps -i ~/rpmbuild/RPMS/noarch/*.rpm
            bridge cni0 10.85.0.1/16
            attach pod 11-crio.conflist veth0a1b2c3d 10.85.0.5/16 uid cni0
            mv $CNI/11-crio.conflist{,.cilium_bak}
            touch $CNI/gone.conf.cilium_bak"#,
        );
        let after = host.reset();
        let config =
            after.kept.iter().find(|kept| kept.what.ends_with("11-crio.conflist")).unwrap();
        assert_eq!(config.why, "package cri-o owns it");
        assert!(!sh("ip link; ls /var/lib/cni/networks").contains("cni0"));
    });
}

#[test]
fn the_nodes_address_is_not_a_floating_one() {
    isolated("the_nodes_address_is_not_a_floating_one", || {
        let default = || block_on(network::default_address()).unwrap().map(|ip| ip.to_string());
        assert_eq!(default(), None);
        sh("ip link add eth0 up type veth peer name uplink; ip link set uplink up
            ip address add 2001:db8::2/64 dev eth0 nodad; ip route add default via 2001:db8::1");
        assert_eq!(default().as_deref(), Some("2001:db8::2"));
        sh(
            "ip address add 198.18.0.100/32 dev eth0; ip route add default via 198.18.0.1 dev eth0 onlink",
        );
        assert_eq!(default().as_deref(), Some("198.18.0.100"));
        sh("ip address add 198.18.1.2/24 dev eth0 preferred_lft 0
            ip address add 198.18.0.2/24 dev eth0; ip address add 198.18.0.3/24 dev eth0");
        assert_eq!(default().as_deref(), Some("198.18.0.2"));
        assert!(block_on(network::addresses()).unwrap().contains(&[198, 18, 0, 3].into()));
    });
}

#[test]
fn a_table_that_iptables_cannot_show_matters_only_if_the_cluster_is_in_it() {
    isolated("a_table_that_iptables_cannot_show_matters_only_if_the_cluster_is_in_it", || {
        let unknown = || judge(&observe(), &Evidence::default(), None).unknown.join("\n");
        sh("nft 'add table ip nat; add chain ip nat PREROUTING { type nat hook prerouting priority -100; }'
            nft 'add rule ip nat PREROUTING dnat to tcp dport map { 80 : 10.0.0.1 }'");
        assert_eq!(unknown(), "");
        sh("nft add chain ip nat KUBE-SERVICES");
        assert!(unknown().contains("incompatible"), "{}", unknown());
    });
}

#[test]
fn giving_up_an_address_ends_its_connections_and_no_others() {
    use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};

    use kubetide_drivers::network::{Floating, Place, Unbound};

    isolated("giving_up_an_address_ends_its_connections_and_no_others", || {
        for (address, server) in
            [("198.19.0.100", "0.0.0.0:0"), ("198.19.0.100", "[::]:0"), ("fd00::100", "[::]:0")]
        {
            block_on(async {
                let address: IpAddr = address.parse().unwrap();
                let mut floating = Floating::new(address, Place::Loopback).unwrap();
                floating.bind(600, true).await.unwrap();
                // The kernel adds an IPv6 address's local route later, from a work queue.
                let probe = UdpSocket::bind(server).unwrap();
                let is_routed = (0..3000).any(|_| {
                    std::thread::sleep(std::time::Duration::from_millis(10));
                    probe.connect((address, 9)).is_ok()
                });
                assert!(is_routed, "{address} got no route");
                let server = TcpListener::bind(server).unwrap();
                let [ended, other] = [address, [127, 0, 0, 1].into()].map(|to| {
                    let client = TcpStream::connect((to, server.local_addr().unwrap().port()));
                    (client.unwrap(), server.accept().unwrap().0)
                });
                assert!(matches!(floating.unbind().await.unwrap(), Unbound::Removed));
                assert!(ended.1.peer_addr().is_err() && other.1.peer_addr().is_ok());
            });
        }
    });
}
