//! What `reset` plans for whole hosts. Each step shows the steps that it waits for.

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
    let text = include_str!("stored/record-1.json");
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
fn a_worker_whose_plugin_did_not_release_its_pods() {
    let mut host = Host::worker();
    let first = host.plan().unwrap();
    let Step::State(StateStep::WriteJournal(journal)) = &first.tasks()[0].step else {
        panic!("the evidence must be saved first");
    };
    host.facts.stored.journal.insert(*journal.clone()).done.insert(Once::PodNetworkAsked);
    host.facts.kubelet = Fact::Known(Unit { active: false, enabled: true });
    assert_snapshot!(host.shown());
}

#[test]
fn only_containerd_is_known_to_call_the_plugin_again() {
    use Retry::{ProvesNothing, Releases};
    for (name, socket, expected) in [
        (Some("containerd"), "/run/k3s/cri.sock", Releases),
        (Some("cri-o"), "/run/crio/crio.sock", ProvesNothing),
        (None, "/run/containerd/containerd.sock", Releases),
        (None, "/run/crio/crio.sock", ProvesNothing),
    ] {
        let mut host = Host::worker();
        host.layout_facts.sockets = vec![format!("unix://{socket}").parse().unwrap()];
        let runtime = name.map(|name| Runtime { name: name.into(), ..Runtime::default() });
        host.facts.runtime = Fact::from_result(runtime.ok_or("no answer"));
        let plan = host.plan().unwrap();
        let retries = plan.tasks().iter().filter_map(|task| match task.step {
            Step::Pods(PodStep::Remove { retry, .. }) => Some(retry),
            _ => None,
        });
        assert_eq!(Vec::from_iter(retries), [expected, Releases], "{name:?} at {socket}");
    }
}

#[test]
fn a_teardown_that_a_killed_run_asked_for_is_reported_to_the_end() {
    let journal_of = |host: &Host| match host.plan().unwrap().tasks()[0].step.clone() {
        Step::State(StateStep::WriteJournal(journal)) => *journal,
        _ => panic!("the evidence must be saved first"),
    };
    let mut host = Host::worker();
    let mut journal = journal_of(&host);
    let Intent::Reset(evidence) = &mut journal.intent else { panic!("it is a reset's") };
    evidence.asked_sandboxes.extend(["web-1", "released-1"].map(|id| SandboxId(id.into())));
    host.facts.stored.journal = Some(journal);
    host.facts.stored.journal = Some(journal_of(&host));
    host.facts.sandboxes = Fact::Known(Vec::new());
    assert!(host.shown().contains("did not release 1 pod (ns/web)"), "{}", host.shown());
}

#[test]
fn a_worker_whose_runtime_is_down() {
    let mut host = Host::worker();
    host.facts.sandboxes = Fact::Unknown("connection refused".into());
    host.facts.kubelet = Fact::Known(Unit { active: false, enabled: true });
    assert_snapshot!(host.shown());
}

/// `busy` is the one of `paths` that holds a process.
fn cgroups(paths: &[&str], busy: &str) -> Fact<Cgroups> {
    let entry = |path: &&str| (path.into(), (*path == busy).then_some(7).into_iter().collect());
    let names = paths.iter().filter_map(|path| path.rsplit('/').next());
    let slices = names.filter(|name| name.ends_with(".slice")).map(String::from).collect();
    Fact::Known(Cgroups { processes: paths.iter().map(entry).collect(), slices })
}

#[test]
fn the_pods_cgroups_go_after_the_pods_unless_they_hold_a_process() {
    let paths @ [top, idle, busy] = [
        "kubepods.slice",
        "kubepods.slice/kubepods-besteffort.slice",
        "kubepods.slice/kubepods-pod1.slice",
    ];
    let deletion = |tasks: &[kubetide_core::plan::Task]| {
        tasks.iter().find_map(|task| match &task.step {
            Step::Kubelet(KubeletStep::DeleteCgroups { paths, slices, .. }) => {
                Some((list(paths.iter().map(|path| path.display())), list(slices)))
            }
            _ => None,
        })
    };
    let (mut host, mut rounds) = (Host::worker(), Rounds::default());
    host.facts.kubelet = Fact::Known(Unit { active: false, enabled: true });
    host.facts.cgroups = cgroups(&paths, busy);
    let first = host.plan().unwrap();
    assert_eq!((deletion(first.round()), deletion(first.tasks()).unwrap().0), (None, top.into()));
    rounds.admit(&first).unwrap();

    host.facts.sandboxes = Fact::Known(Vec::new());
    let second = host.plan().unwrap();
    rounds.admit(&second).unwrap();
    assert_eq!(deletion(second.round()), Some((idle.into(), "kubepods-besteffort.slice".into())));

    let mut again = Host::clean();
    again.facts.cgroups = cgroups(&[top, busy], busy);
    assert!(again.plan().unwrap().is_empty());
    assert!(again.shown().starts_with(&format!("stays: the cgroup /{busy}, and those above it")));
    again.facts.cgroups = cgroups(&[top, busy], "");
    assert_eq!(deletion(again.plan().unwrap().tasks()).unwrap().0, top);
}

#[test]
fn a_process_that_outlives_its_removed_pod_is_killed_and_no_other() {
    let lost = "kubepods.slice/kubepods-pod0a_1b.slice/cri-containerd-2c.scope";
    let foreign = "kubepods.slice/kubepods-pod3d.slice";
    for (busy, expected) in [(lost, lost), (foreign, "")] {
        let mut host = Host::worker();
        host.facts.kubelet = Fact::Known(Unit { active: false, enabled: true });
        let Fact::Known(pods) = &mut host.facts.sandboxes else { panic!("it has no pods") };
        pods.retain(|pod| pod.is_kubelets());
        pods[0].labels.insert("io.kubernetes.pod.uid".into(), "0a-1b".into());
        let Step::State(StateStep::WriteJournal(journal)) =
            host.plan().unwrap().tasks()[0].step.clone()
        else {
            panic!("the evidence must be saved first");
        };
        (host.facts.stored.journal, host.facts.sandboxes) =
            (Some(*journal), Fact::Known(Vec::new()));
        let paths = ["kubepods.slice", "kubepods.slice/kubepods-pod0a_1b.slice", lost, foreign];
        host.facts.cgroups = cgroups(&paths, busy);
        let plan = host.plan().unwrap();
        let killed = plan.tasks().iter().find_map(|task| match &task.step {
            Step::Kubelet(KubeletStep::DeleteCgroups { kill, .. }) => {
                Some(list(kill.iter().map(|it| it.display())))
            }
            _ => None,
        });
        assert_eq!(killed.unwrap(), expected);
        assert_eq!(host.shown().contains("still holds a process"), busy == foreign);
    }
}

#[test]
fn the_cgroup_root_outlasts_the_kubelets_configuration() {
    let mut host = Host::clean();
    host.facts.cgroups = cgroups(&["site.slice/site-kubepods.slice"], "");
    assert_eq!(host.shown(), "", "it may be a nested cluster's");
    host.layout_facts.kubelet_config = serde_json::json!({"cgroupRoot": "/site"});
    let Step::State(StateStep::WriteJournal(journal)) =
        host.plan().unwrap().tasks()[0].step.clone()
    else {
        panic!("the evidence must be saved first");
    };
    (host.facts.stored.journal, host.layout_facts.kubelet_config) =
        (Some(*journal), Default::default());
    assert!(host.shown().contains("delete the pods' cgroups: /site.slice/site-kubepods.slice"));
}

#[test]
fn a_host_with_two_runtimes() {
    let mut host = Host::worker();
    host.layout_facts.sockets.push("unix:///var/run/crio/crio.sock".parse().unwrap());
    assert_snapshot!(host.shown());
}

#[test]
fn a_runtime_that_is_not_the_kubelets() {
    let mut host = Host::worker();
    let flag = "--container-runtime-endpoint=unix:///run/containerd/containerd.sock";
    host.layout_facts.kubelet_args.push(flag.into());
    host.reset.config.cri_socket = Some(CriSocket::containerd());
    assert!(host.plan().is_ok(), "/var/run is /run");
    host.reset.config.cri_socket = Some("unix:///var/run/crio/crio.sock".parse().unwrap());
    assert_snapshot!(host.shown());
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

#[test]
fn a_last_control_plane() {
    let mut host = Host::control_plane(OWN_ETCD).with_etcd(&["10.0.0.1"]);
    host.has("/var/lib/etcd", "backup.db");
    host.has("/var/lib/kubetide/set-aside", "cluster-older");
    assert_snapshot!(host.shown());
}

#[test]
fn a_control_plane_whose_peers_do_not_answer() {
    let host = Host::control_plane(OWN_ETCD).with_etcd(&["10.0.0.1", "10.0.0.2"]);
    assert_snapshot!(host.shown());
    let layout =
        Layout::locate(&host.reset.config, &host.facts.stored, &host.layout_facts).unwrap();
    let asked = host.facts.etcd.access(layout.stacked_etcd().unwrap()).hints;
    assert_eq!(list(asked), "https://10.0.0.1:2379, https://10.0.0.2:2379");
}

#[test]
fn keys_that_were_supplied_to_init_are_never_deleted() {
    let text = include_str!("stored/record-1.json");
    for (dir, expected) in [
        ("/srv/certs", "/srv/certs/ca.key\n     because it was there before init"),
        ("/etc/kubernetes/pki", "move the keys that were supplied"),
    ] {
        let mut record: Record = kubetide_core::state::decode("record-1.json", text).unwrap();
        record.ca_file = format!("{dir}/ca.crt").into();
        record.before.files =
            ["ca.crt", "ca.key"].map(|name| format!("{dir}/{name}").into()).into();
        let mut host = Host::worker();
        host.has(dir, "ca.crt ca.key sa.key");
        (host.facts.stored.record, host.reset.destroy_cluster) = (Some(record), true);
        let shown = host.shown();
        assert!(
            shown.contains(expected) && shown.contains(&format!("keys in {dir}: sa.key\n")),
            "{shown}"
        );
    }
}

#[test]
fn a_cluster_that_is_being_destroyed() {
    let mut host = Host::control_plane(OWN_ETCD).with_etcd(&["10.0.0.1", "10.0.0.2"]);
    host.reset.destroy_cluster = true;
    assert_snapshot!(host.shown());
}

#[test]
fn without_a_manifest_only_its_own_address_proves_whose_the_data_is() {
    for (address, is_moved) in [("10.0.0.1", true), ("10.9.9.9", false)] {
        let mut host = Host::control_plane(OWN_ETCD).with_etcd(&[address]);
        host.layout_facts.files.0.remove(&manifest_path("etcd"));
        let plan = host.shown();
        assert_eq!(plan.contains("data from /var/lib/etcd"), is_moved, "{plan}");
        assert_eq!(plan.contains("stays: /var/lib/etcd"), !is_moved, "{plan}");
    }
}

#[test]
fn a_control_plane_with_external_etcd() {
    let mut host = Host::control_plane("https://10.0.0.1:2379");
    host.has("/var/lib/etcd", "member");
    host.layout_facts.has_etcd_service = true;
    assert_snapshot!(host.shown());
}

#[test]
fn a_stopped_api_server_leaves_the_service_without_a_write_to_an_external_etcd() {
    let mut host = Host::control_plane("https://10.0.0.9:2379");
    let (own, access) = ([10, 0, 0, 1].into(), ApiAccess::file("/admin.conf"));
    host.facts.api_servers = Some(ApiServers { own, ready: [[10, 0, 0, 2].into()].into(), access });
    let plan = host.plan().unwrap();
    let mut steps = plan.tasks().iter().map(|task| &task.step);
    steps.find(|step| step.summary().kind == "remove-api-server");
    let Some(Step::Cluster(_, ClusterStep::RemoveEndpoints(removal))) = steps.next() else {
        panic!("{}", host.shown());
    };
    assert_eq!((&removal.addresses, &removal.etcd), (&[own].into(), &None));
}

#[test]
fn a_standalone_etcd_pod() {
    let mut host = Host::clean().with_etcd(&["10.0.0.1"]);
    let refusal = host.shown();
    host.reset.abandon_etcd = true;
    assert_snapshot!(format!("{refusal}\n\nWith --abandon-etcd:\n{}", host.shown()));
}

#[test]
fn a_single_phase_keeps_no_journal_and_strands_no_voter() {
    let phase = |name, addresses: &[&str]| {
        let mut host = Host::control_plane(OWN_ETCD).with_etcd(addresses);
        reset::select(Phase(name), &mut host.reset.config);
        host
    };
    let has = |host: &Host, text| assert!(host.shown().contains(text), "{}", host.shown());
    assert!(phase("remove-etcd-member", &["10.0.0.1"]).plan().unwrap().is_empty());
    has(&phase("cleanup-node", &["10.0.0.1"]), "move the cluster's data from /var/lib/etcd");

    let mut one_of_two = phase("cleanup-node", &["10.0.0.1", "10.0.0.2"]);
    has(&one_of_two, "refused: cannot leave etcd");
    one_of_two.reset.abandon_etcd = true;
    has(&one_of_two, "move the cluster's data from /var/lib/etcd");
    (one_of_two.reset.abandon_etcd, one_of_two.reset.destroy_cluster) = (false, true);
    has(&one_of_two, "delete the cluster's data in /var/lib/etcd");
}

#[test]
fn a_member_that_stays_listed_stops_only_if_the_others_can_do_without_it() {
    let plan = |healthy: u64, abandon_etcd| {
        let addresses = ["10.0.0.1", "10.0.0.2", "10.0.0.3"];
        let mut host = Host::control_plane(OWN_ETCD).with_etcd(&addresses);
        let members = host.facts.etcd.on_disk.clone().and_then(|disk| disk.members);
        let probed = |member: Member| Probed {
            health: if member.id.0 <= healthy {
                Health::Healthy
            } else {
                Health::Unreachable("off".into())
            },
            member: Member { learner: false, ..member },
        };
        host.facts.etcd.status = Fact::Known(MemberStatus {
            cluster: ClusterId(7),
            members: members.into_iter().flatten().map(probed).collect(),
            confirmed: true,
            leader: None,
            lock: LockState::Free,
            joining: None,
        });
        host.reset.config.skip_phases = vec!["remove-etcd-member".into()];
        host.reset.abandon_etcd = abandon_etcd;
        host.shown()
    };
    let (safe, unsafe_stop) = (plan(3, false), plan(2, false));
    assert!(safe.contains("membership lock") && safe.contains("keeps its quorum"), "{safe}");
    assert!(
        unsafe_stop.starts_with("refused: removing cp1 would cost etcd its quorum"),
        "{unsafe_stop}"
    );
    assert!(!plan(2, true).starts_with("refused"));
}
