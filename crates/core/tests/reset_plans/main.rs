//! What `reset` plans for whole hosts. Each step shows the steps that it waits for.

mod control_planes;
mod pods;

use std::fmt::Write;
use std::path::{Path, PathBuf};

use insta::assert_snapshot;
use kubetide_core::base::words::list;
use kubetide_core::config::ResetConfig;
use kubetide_core::engine::Rounds;
use kubetide_core::etcd::{
    ClusterId, EtcdUrl, Health, Identity, LockState, Member, MemberId, MemberStatus, Probed,
};
use kubetide_core::facts::cgroups::Cgroups;
use kubetide_core::facts::{Runtime, Sandbox, SandboxId, Unit};
use kubetide_core::kube::{ApiAccess, CriSocket};
use kubetide_core::network::cni::{Attachment, Caller, Network};
use kubetide_core::network::iptables::{Backend, Flavor, Ruleset};
use kubetide_core::network::{CacheEntry, CniFile, Inventory};
use kubetide_core::plan::Plan;
use kubetide_core::planner::reset::{self, ApiServers, Reset, ResetFacts};
use kubetide_core::planner::setup::phase::Phase;
use kubetide_core::state::layout::{EtcdOnDisk, Layout, LayoutFacts};
use kubetide_core::state::{Intent, Once, Origin, Record};
use kubetide_core::step::{ClusterStep, KubeletStep, PodStep, Retry, StateStep, Step};
use kubetide_core::{Fact, Refusal, Secret};

const OWN_ETCD: &str = "https://127.0.0.1:2379";

struct Host {
    reset: Reset,
    layout_facts: LayoutFacts,
    facts: ResetFacts,
}

impl Host {
    /// With a kubelet that waits for a join.
    fn clean() -> Self {
        let reset = Reset {
            config: ResetConfig::default(),
            grace_period: ResetConfig::GRACE_PERIOD,
            destroy_cluster: false,
            abandon_etcd: false,
        };
        let facts = ResetFacts {
            kubelet: Fact::Known(Unit { active: true, enabled: true }),
            sandboxes: Fact::Known(Vec::new()),
            ..ResetFacts::default()
        };
        let layout_facts =
            LayoutFacts { sockets: vec![CriSocket::containerd()], ..LayoutFacts::default() };
        Self { reset, layout_facts, facts }
    }

    fn worker() -> Self {
        let mut host = Self::clean();
        host.has("/etc/kubernetes", "kubelet.conf manifests pki");
        host.has("/etc/kubernetes/pki", "ca.crt");
        host.has("/var/lib/kubelet", "config.yaml pki pods");
        host.facts.kubelet_roots.push("/var/lib/kubelet".into());
        host.facts.kubelet_home = Some("/var/lib/kubelet".into());
        host.facts.mount_points.push("/var/lib/kubelet/pods/web/token".into());
        host.runs("kube-proxy", Some("api"), true);
        host.runs("web", Some("api"), false);
        host.facts.network = network_of("web-1");
        host
    }

    fn control_plane(etcd_servers: &str) -> Self {
        let mut host = Self::worker();
        host.has("/etc/kubernetes", "admin.conf");
        host.has("/etc/kubernetes/pki", "apiserver-etcd-client.key ca.key etcd sa.key");
        host.has("/etc/kubernetes/pki/etcd", "ca.crt");
        host.layout_facts.has_api_certificate = true;
        let flags = format!("--advertise-address=10.0.0.1, --etcd-servers={etcd_servers}");
        host.runs_static("kube-apiserver", &flags);
        host
    }

    /// Adds a member whose database lists members at these addresses, itself first.
    fn with_etcd(mut self, addresses: &[&str]) -> Self {
        self.has("/etc/kubernetes/pki/etcd", "ca.key healthcheck-client.crt");
        self.has("/var/lib/etcd", "member");
        self.runs_static("etcd", "--initial-advertise-peer-urls=https://10.0.0.1:2380");
        let member = |(id, address): (u64, &&str)| Member {
            id: MemberId(id),
            name: format!("cp{id}"),
            peer_urls: vec![EtcdUrl(format!("https://{address}:2380"))],
            client_urls: Vec::new(),
            // As etcd 3.5 stores every member that it has promoted.
            learner: id > 1,
        };
        let on_disk = EtcdOnDisk {
            identity: Some(Identity { member: MemberId(1), cluster: ClusterId(7) }),
            members: Some((1..).zip(addresses).map(member).collect()),
        };
        self.layout_facts.has_member_certificate = true;
        self.layout_facts.default_etcd_data = Some(on_disk.clone());
        self.facts.etcd.on_disk = Some(on_disk);
        self
    }

    fn has(&mut self, dir: &str, names: &str) {
        let entries = self.facts.directories.entry(dir.into()).or_default();
        entries.extend(names.split(' ').map(PathBuf::from));
        entries.sort();
    }

    /// `source` is what only the kubelet sets.
    fn runs(&mut self, name: &str, source: Option<&str>, host_network: bool) {
        let mut sandboxes = self.facts.sandboxes.known().cloned().unwrap_or_default();
        let earlier = sandboxes.iter().filter(|sandbox| sandbox.name == name).count();
        let labels = [("io.kubernetes.pod.uid", name), ("component", name)];
        sandboxes.push(Sandbox {
            id: SandboxId(format!("{name}-{}", earlier + 1)),
            namespace: "ns".into(),
            name: name.into(),
            labels: labels.map(|(key, value)| (key.into(), value.into())).into(),
            source: source.map(Into::into),
            host_network,
        });
        self.facts.sandboxes = Fact::Known(sandboxes);
    }

    fn runs_static(&mut self, name: &str, flags: &str) {
        let manifest = format!(
            "{{kind: Pod, spec: {{containers: [{{command: [{flags}]}}], \
             volumes: [{{name: etcd-data, hostPath: {{path: /var/lib/etcd}}}}]}}}}"
        );
        self.layout_facts.files.0.insert(manifest_path(name), Secret::new(manifest));
        self.has("/etc/kubernetes/manifests", &format!("{name}.yaml"));
        self.runs(name, Some("file"), true);
    }

    fn plan(&self) -> Result<Plan, Refusal> {
        let layout = Layout::locate(&self.reset.config, &self.facts.stored, &self.layout_facts)?;
        reset::plan(&self.reset, &ResetFacts { layout, ..self.facts.clone() })
    }

    fn shown(&self) -> String {
        match self.plan() {
            Ok(plan) => show(&plan).expect("writing to a string"),
            Err(Refusal(problems)) => format!("refused: {}", list(problems)),
        }
    }
}

fn manifest_path(name: &str) -> PathBuf {
    Path::new("/etc/kubernetes/manifests").join(format!("{name}.yaml"))
}

/// One pod on the cluster's network, beside podman's config and Docker's chain.
fn network_of(sandbox: &str) -> Inventory {
    let network = |name: &str| Network { name: name.into(), ..Network::default() };
    let config = |file: &str, name, package| CniFile {
        path: Path::new("/etc/cni/net.d").join(file),
        network: Some(network(name)),
        package,
        ..CniFile::default()
    };
    let attachment = Attachment {
        container: sandbox.into(),
        network: network("site"),
        caller: Caller::Cri,
        ..Attachment::default()
    };
    let rules = "*nat\n:DOCKER - [0:0]\n:KUBE-SERVICES - [0:0]\n-A OUTPUT -j KUBE-SERVICES\n\
        COMMIT\n*filter\n:KUBE-SERVICES - [0:0]\nCOMMIT\n";
    let flavor = Flavor { backend: Backend::Nft, ipv6: false };
    Inventory {
        cni_files: Fact::Known(vec![
            config("10-site.conflist", "site", Fact::Absent),
            config("87-podman.conflist", "podman", Fact::Known("podman".into())),
            config("90-shop.conflist", "shop", Fact::Absent),
        ]),
        cache: Fact::Known(vec![CacheEntry { path: sandbox.into(), attachment }]),
        iptables: vec![Fact::Known(Ruleset::parse(flavor, rules))],
        ..Inventory::default()
    }
}

fn show(plan: &Plan) -> Result<String, std::fmt::Error> {
    let mut text = String::new();
    for (id, task) in plan.tasks().iter().enumerate() {
        if id == plan.round().len() {
            writeln!(text, "-- look again; the rest is a forecast")?;
        }
        let needs = if task.needs.is_empty() { "nothing".into() } else { list(&task.needs) };
        writeln!(text, "{id:2} after {needs}: {}", task.step.summary().text)?;
        task.evidence.iter().try_for_each(|why| writeln!(text, "     because {why}"))?;
    }
    for kept in &plan.kept {
        let verdict = if kept.in_doubt { "in doubt" } else { "stays" };
        writeln!(text, "{verdict}: {}\n     because {}", kept.what, kept.why)?;
    }
    plan.warnings.iter().try_for_each(|warning| writeln!(text, "warning: {warning}"))?;
    Ok(text)
}

#[test]
fn a_clean_host_keeps_its_waiting_kubelet() {
    assert_eq!(Host::clean().shown(), "");
}

#[test]
fn a_worker_among_other_things() {
    let mut host = Host::worker();
    host.runs("web", Some("api"), false);
    host.runs("debugger", None, true);
    host.has("/var/lib/etcd", "member");
    host.has("/var/lib/kubelet", "config.json containerd lost+found");
    host.facts.mount_points.push("/var/lib/kubelet/containerd".into());
    host.has("/etc/kubernetes/pki", "webhook.key");
    host.has("/etc/kubernetes/manifests", "haproxy.yaml");
    assert_snapshot!(host.shown());
}

#[test]
fn a_worker_whose_kubelet_shares_its_root() {
    let mut host = Host::worker();
    host.facts.kubelet_roots.push("/data".into());
    host.has("/data", "config.yaml photos pki plugins pods");
    host.facts.mount_points.extend(["/data", "/data/photos", "/data/pods/a"].map(PathBuf::from));
    assert_snapshot!(host.shown());
}

#[test]
fn a_kubelet_root_is_not_emptied_for_its_name() {
    let mut host = Host::worker();
    host.facts.kubelet_roots.push("/srv/kubelet-and-db".into());
    host.has("/srv/kubelet-and-db", "postgres pods");
    assert!(host.shown().contains("files in /srv/kubelet-and-db: pods\n"), "{}", host.shown());
    assert!(host.shown().contains("stays: /srv/kubelet-and-db/postgres"));
}

#[test]
fn volumes_are_released_before_their_servers_and_the_network() {
    let mut host = Host::worker();
    host.runs("nfs-server", Some("api"), false);
    host.runs("csi-node", Some("api"), true);
    let path = |below| Path::new("/var/lib/kubelet").join(below);
    host.facts.remote_mounts.insert(path("pods/web/volumes/kubernetes.io~nfs/shared"));
    host.facts.mount_points.extend(host.facts.remote_mounts.clone());
    host.facts.mount_points.extend(
        [
            "pods/web/volume-subpaths/shared/app/0",
            "pods/nfs-server/volumes/kubernetes.io~csi/disk/mount",
            "plugins/kubernetes.io/csi/driver/1a/globalmount",
            "pods/csi-node/volumes/kubernetes.io~projected/token",
        ]
        .map(path),
    );
    let plan = host.plan().unwrap();
    let steps = plan.tasks().iter().enumerate().skip(2).take(3);
    let steps = Vec::from_iter(steps.map(|(id, task)| {
        assert_eq!(task.needs, [id - 1].into());
        task.step.summary().text
    }));
    let expected = [
        "stop ns/web, then sync and unmount 2 volume mounts",
        "stop ns/nfs-server, then sync and unmount 2 volume mounts",
        "remove 2 pods on the pod network: ns/nfs-server, ns/web",
    ];
    assert_eq!(steps, expected);
}

#[test]
fn earlier_copies_and_backups_stay_and_are_named() {
    for destroy_cluster in [false, true] {
        let mut host = Host::control_plane(OWN_ETCD).with_etcd(&["10.0.0.1"]);
        host.reset.destroy_cluster = destroy_cluster;
        host.has("/var/lib/kubetide/set-aside", "cluster-older recover-older");
        host.has("/var/backups/kubetide", "kubetide-upgrade-cp1.tar");
        let plan = host.plan().unwrap();
        let named = plan.kept.iter().filter(|it| it.in_doubt && it.why.contains("every Secret"));
        assert_eq!(named.count(), 3);
        assert!(!plan.tasks().iter().any(|task| task.step.summary().text.contains("older")));
    }
}

#[test]
fn the_keys_of_a_failed_join_are_no_last_copy() {
    let text = include_str!("../stored/record-1.json");
    let record = kubetide_core::state::decode("record-1.json", text).unwrap();
    for (origin, is_set_aside) in [(Origin::Join, false), (Origin::Init, true)] {
        let mut host = Host::worker();
        host.has("/etc/kubernetes/pki", "ca.key sa.key");
        host.facts.stored.record = Some(Record { origin, finished: None, ..Clone::clone(&record) });
        assert_eq!(
            host.shown().contains("move the cluster's keys"),
            is_set_aside,
            "{}",
            host.shown()
        );
    }
}

#[test]
fn a_kubelet_that_is_not_systemds() {
    let mut host = Host::worker();
    host.facts.ports.insert(10250);
    assert!(host.plan().is_ok());
    host.facts.kubelet = Fact::Absent;
    assert_snapshot!(host.shown());
    host.reset.config.ignore_preflight_errors.push("Port-10250".into());
    assert!(host.plan().is_ok());
}
