//! What goes into a backup, what `backup` plans, and what it refuses.
#![cfg(test)]

mod retention;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use insta::assert_snapshot;
use jiff::{SignedDuration, Timestamp};

use kubetide_core::backup::Metadata;
use kubetide_core::backup::{
    self, ConfigOrigin, Entry, Etcd, Found, HostFacts, Index, Kind, Role, Series, Snapshot, Sources,
};
use kubetide_core::config::location::Location;
use kubetide_core::config::maintenance::BackupSettings;
use kubetide_core::config::{ClusterConfig, ConfigFile, HostDefaults, InitConfig, InitFlags};
use kubetide_core::etcd::{ClusterId, EtcdUrl};
use kubetide_core::facts::Files;
use kubetide_core::kube::{CaPin, Component, paths};
use kubetide_core::planner::backup::{
    BackupConditions, BackupFacts, Destination, Intent, SnapshotSource, before_upgrade, plan,
};
use kubetide_core::render::{ControlPlaneNode, HostProfile, manifests};
use kubetide_core::state::layout::StackedEtcd;
use kubetide_core::{Fact, Problem, Refusal, Secret};

const STACKED: &str = "
etcd:
  local:
    dataDir: /data/etcd
    imageTag: 3.5.16-0
    extraArgs: [{name: quota-backend-bytes, value: '8000000000'}]";
const EXTERNAL: &str = "
etcd:
  external:
    endpoints: ['https://10.0.0.7:2379', 'https://10.0.0.8:2379']
    caFile: /etc/store/ca.pem
    certFile: /etc/store/client.pem
    keyFile: /etc/store/client-key.pem";
const CONFIG: &str = "
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
clusterName: shop
controlPlaneEndpoint: api.example.com:6443
certificatesDir: /srv/pki
imageRepository: registry.example.com:5000/k8s
networking: {dnsDomain: shop.local, podSubnet: 10.244.0.0/16, serviceSubnet: 10.100.0.0/20}
scheduler:
  extraArgs: [{name: bind-address, value: 0.0.0.0}]
  extraEnvs: [{name: GOGC, value: '50'}]
apiServer:
  extraArgs:
  - {name: admission-control-config-file, value: /config/admission.yaml}
  - {name: audit-log-path, value: /config/audit.log}
  - {name: audit-policy-file, value: /config/gone.yaml}
  - {name: authentication-config, value: /config/authn.yaml}
  - {name: cert-dir, value: /config}
  - {name: encryption-provider-config, value: /config/keys/encryption.yaml}
  - {name: oidc-ca-file, value: /in/the/image.pem}
  - {name: tls-sni-cert-key, value: '/config/sni.crt,/config/sni.key:example.com'}
  - {name: token-auth-file, value: /config/huge}
  extraVolumes:
  - {name: config, hostPath: /etc/shop, mountPath: /config, readOnly: true}
  - {name: keys, hostPath: /vault/e.yaml, mountPath: /config/keys/encryption.yaml, pathType: File}";
const OTHER_POD: &str = "
kind: Pod
spec:
  containers:
  - name: haproxy
    args: [-f, /usr/local/etc/haproxy.cfg, --stats=/logs/stats]
    volumeMounts:
    - {name: etc, mountPath: /usr/local/etc, subPath: haproxy}
    - {name: logs, mountPath: /logs}
  volumes: [{name: etc, hostPath: {path: /etc}}, {name: logs, hostPath: {path: /var/log}}]";
const FILES: [(&str, &str); 19] = [
    ("/etc/haproxy/haproxy.cfg", "global\n\tdaemon: : ["),
    ("/etc/kubernetes/admin.conf", ""),
    ("/etc/kubernetes/kubelet.conf", "users: [{user: {client-key: /var/lib/kubelet/pki/now.pem}}]"),
    ("/etc/kubernetes/manifests/.etcd.yaml.swp", ""),
    ("/etc/kubernetes/manifests/haproxy.yaml", OTHER_POD),
    ("/etc/kubetide/agent.conf", "a token, which is made anew"),
    ("/etc/kubetide/agent.json", include_str!("../stored/agent-1.json")),
    ("/etc/shop/admission.yaml", "plugins: [{path: hooks/image.yaml}, {path: admission.yaml}]"),
    ("/etc/shop/audit.log", ""),
    ("/etc/shop/authn.yaml", "anonymous: {conditions: [{path: /livez}]}\nclientKey: c2VjcmV0"),
    ("/etc/shop/hooks/image.yaml", "imagePolicy: {kubeConfigFile: /config/hooks/hook.conf}"),
    ("/etc/shop/hooks/hook.conf", "clusters: [{cluster: {certificate-authority: ../hook.crt}}]"),
    ("/etc/shop/hook.crt", ""),
    ("/srv/pki/etcd/ca.key", ""),
    ("/usr/local/bin/vip-hook", ""),
    ("/var/lib/kubelet/config.yaml", ""),
    ("/var/lib/kubelet/pki/now.pem", ""),
    ("/var/log/stats", ""),
    ("/vault/e.yaml", "resources: [{providers: [{kms: {name: vault}}, {identity: {}}]}]"),
];

fn now() -> Timestamp {
    "2026-03-10T12:00:00.25Z".parse().unwrap()
}

fn config(etcd: &str) -> InitConfig {
    let file = ConfigFile::parse("k.yaml", format!("{CONFIG}{etcd}").as_bytes()).unwrap();
    let default_address = "10.0.0.1".parse().ok();
    let host = HostDefaults { hostname: "cp1".into(), default_address, ..HostDefaults::default() };
    InitConfig::resolve(Some(&file), &InitFlags::default(), &host).unwrap().0
}

fn rendered(config: &InitConfig) -> Files {
    let InitConfig { cluster, node, api, timeouts, .. } = config;
    let node =
        ControlPlaneNode { cluster, node, api: *api, timeouts, host: &HostProfile::default() };
    let present = Component::ALL.into_iter().skip(usize::from(cluster.etcd.local().is_none()));
    let files = present.map(|component| manifests::control_plane(&node, component, false));
    Files(files.map(|file| (file.path, Secret::new(file.contents))).collect())
}

fn host(etcd: &str) -> HostFacts {
    let config = config(etcd);
    let mut texts = rendered(&config);
    texts.0.extend(FILES.map(|(path, text)| (path.into(), Secret::new(text))));
    let within = |dir| texts.0.keys().filter(|path| path.starts_with(dir)).cloned().collect();
    let stacked = config.cluster.etcd.local().map(|local| StackedEtcd {
        data_dir: Some(local.data_dir.clone()),
        pki_dir: "/srv/pki".into(),
        peer_urls: vec![EtcdUrl::peer(config.api.ip())],
        hints: [EtcdUrl::client(config.api.ip())].into(),
    });
    HostFacts {
        node: config.node.name,
        api: config.api,
        ca: CaPin::from_spki_der(b"ours"),
        pki_dir: "/srv/pki".into(),
        pki_files: within("/srv/pki"),
        damaged_keys: Default::default(),
        manifests: within(paths::MANIFESTS_DIR),
        texts,
        stacked,
        kubelet_config: paths::KUBELET_CONFIG.into(),
        kubelet_version: None,
    }
}

fn sources_of(host: HostFacts) -> Result<Sources, Problem> {
    let is_key = |path: &Path| {
        path.extension().is_some_and(|it| ["crt", "key", "pem", "pub"].iter().any(|end| it == *end))
    };
    let gathered = backup::gather(&host, |path| {
        Ok(match host.texts.get(path) {
            Some(text) => Found::File(Secret::new(text)),
            None if is_key(path) => Found::File(Secret::new("")),
            None if path.ends_with("huge") => Found::TooLarge,
            None if path == "/etc/shop" => Found::Other,
            None => Found::Nothing,
        })
    })?;
    Sources::new(host, gathered)
}

/// With nothing to warn of.
fn sources(etcd: &str) -> Sources {
    let mut sources = sources_of(host(etcd)).unwrap();
    sources.gathered.omitted.clear();
    sources
}

fn index(ca: &[u8], created: Timestamp) -> Fact<Index> {
    Fact::Known(Index {
        created,
        kubetide_version: String::new(),
        node: "cp1".parse().unwrap(),
        api: "10.0.0.1:6443".parse().unwrap(),
        kubernetes_version: "v1.34.3".parse().unwrap(),
        ca: CaPin::from_spki_der(ca),
        pki_dir: "/srv/pki".into(),
        etcd: Etcd::External { endpoints: Vec::new() },
        snapshot: None,
        config_origin: ConfigOrigin::Api,
        omitted: Vec::new(),
        entries: Vec::new(),
    })
}

fn days_ago(days: i64) -> Timestamp {
    now() - SignedDuration::from_hours(24 * days)
}

struct Case {
    sources: Sources,
    to: Destination,
    without_etcd: bool,
    settings: BackupSettings,
    is_scheduled: bool,
    facts: BackupFacts,
}

impl Case {
    fn new() -> Self {
        let snapshot_source = Fact::Known(SnapshotSource {
            database_bytes: 500_000_000,
            has_quorum: true,
            cluster: ClusterId(7),
        });
        let backup_conditions = BackupConditions {
            existing_file: Fact::Absent,
            free_bytes: Some(1 << 40),
            snapshot_source,
            is_api_down: false,
            is_remote: false,
        };
        Self {
            sources: sources(STACKED),
            to: Destination::Directory { dir: Location::local("/backups"), keep: None },
            without_etcd: false,
            settings: BackupSettings::default(),
            is_scheduled: false,
            facts: BackupFacts { backup_conditions, series: BTreeMap::new() },
        }
    }

    fn onto(&mut self, existing_file: Fact<Index>) {
        self.to = Destination::File(Location::local("/backups/latest.tar"));
        self.facts.backup_conditions.existing_file = existing_file.map(|it| Metadata::of(&it));
    }

    fn keep(&mut self, number: usize, ages: &[i64]) {
        self.to = Destination::Directory {
            dir: Location::local("/backups"),
            keep: NonZeroUsize::new(number),
        };
        ages.iter().for_each(|age| self.add(Kind::Whole, "cp1", *age, index(b"ours", now())));
    }

    fn add(&mut self, kind: Kind, node: &str, age: i64, index: Fact<Index>) {
        let series = Series { dir: Location::local("/backups"), kind, node: node.parse().unwrap() };
        let metadata = index.map(|it| Metadata { created: days_ago(age), ..Metadata::of(&it) });
        self.facts.series.insert(series.at(days_ago(age), false).name(), metadata);
    }

    fn shown(&self) -> String {
        let intent = match self.is_scheduled {
            true => Ok(Intent::scheduled(&self.sources, &self.settings, now())),
            false => Intent::new(&self.sources, &self.to, &self.settings, self.without_etcd, now()),
        };
        let plan = match intent.map_err(Refusal::from).and_then(|it| plan(&it, &self.facts)) {
            Ok(plan) => plan,
            Err(Refusal(problems)) => return format!("refused: {}\n", problems[0]),
        };
        let mut text = String::new();
        for task in plan.tasks() {
            writeln!(text, "{}, after {:?}", task.step.summary().text, task.needs).unwrap();
            task.evidence.iter().for_each(|it| writeln!(text, "  {it}").unwrap());
        }
        plan.kept.iter().for_each(|it| writeln!(text, "stays: {}: {}", it.what, it.why).unwrap());
        plan.warnings.iter().for_each(|it| writeln!(text, "warning: {it}").unwrap());
        text
    }
}

type Change = fn(&mut Case);

fn shown(cases: &[(&str, Change)]) -> String {
    let one = |(title, change): &(&str, Change)| {
        let mut case = Case::new();
        change(&mut case);
        format!("# {title}\n{}", case.shown())
    };
    Vec::from_iter(cases.iter().map(one)).join("\n")
}

#[test]
fn the_files_of_a_backup() {
    let gathered = sources_of(host(STACKED)).unwrap().gathered;
    let files = gathered.files.iter().map(|(path, role)| format!("{} {role:?}", path.display()));
    let omitted = gathered.omitted.iter().map(|line| format!("omitted: {line}"));
    assert_snapshot!(Vec::from_iter(files.chain(omitted)).join("\n"));
}

#[test]
fn external_etcd_is_reached_as_the_api_server_reaches_it() {
    let sources = sources(EXTERNAL);
    assert!(sources.gathered.files.contains_key(Path::new("/etc/store/client-key.pem")));
    assert_snapshot!(format!("{:#?}", sources.etcd_access));
}

#[test]
fn a_host_without_a_whole_manifest_is_refused() {
    let (mut missing, mut damaged) = (host(STACKED), host(STACKED));
    missing.texts.0.remove(&Component::Etcd.manifest_path());
    damaged.texts.0.insert(Component::ApiServer.manifest_path(), Secret::new("kind: ["));
    assert!(sources_of(missing).unwrap_err().summary.contains("etcd.yaml is missing"));
    assert!(sources_of(damaged).unwrap_err().summary.contains("kube-apiserver.yaml is damaged"));
}

#[test]
fn a_rebuilt_configuration_gives_the_same_manifests() {
    for etcd in [STACKED, EXTERNAL] {
        let (config, mut texts) = (config(etcd), host(etcd).texts);
        if let Some(text) = texts.0.get_mut(&Component::Etcd.manifest_path()) {
            let joined = "- --initial-cluster-state=existing\n    - --initial-cluster=cp0=a,cp1=";
            let changed = text.expose().replace("- --initial-cluster=cp1=", joined);
            assert_ne!(changed, text.expose());
            *text = Secret::new(changed);
        }
        let server = config.cluster.control_plane_endpoint.clone();
        let text = backup::cluster_configuration(&sources(etcd), &texts, server.clone(), None);
        let (cluster, warnings) = ClusterConfig::from_stored(&text.unwrap(), 6443).unwrap();
        assert_eq!((warnings, &cluster.control_plane_endpoint), (Vec::new(), &server));
        assert_eq!(cluster.networking, config.cluster.networking);
        let exposed = |files: Files| -> Vec<(PathBuf, String)> {
            files.0.into_iter().map(|(path, text)| (path, text.expose().into())).collect()
        };
        let again = rendered(&InitConfig { cluster, ..config.clone() });
        assert_eq!(exposed(again), exposed(rendered(&config)));
    }
}

#[test]
fn a_file_that_its_dir_kept_private_is_saved_as_private() {
    assert_eq!(backup::mode_behind(0o644, [0o755, 0o711]), 0o644);
    assert_eq!(backup::mode_behind(0o644, [0o755, 0o700]), 0o600);
    assert_eq!(backup::mode_behind(0o755, [0o750, 0o755]), 0o700);
}

#[test]
fn taking() {
    assert_snapshot!(shown(&[
        ("into a directory", |_| {}),
        ("onto an earlier backup", |it| it.onto(index(b"ours", days_ago(1)))),
        ("the look that follows", |it| it.onto(index(b"ours", now()))),
        ("onto another cluster's", |it| it.onto(index(b"theirs", days_ago(1)))),
        ("onto another file", |it| it.onto(Fact::Unknown("it is not a kubetide backup".into()))),
        ("where a reset deletes", |it| it.to =
            Destination::File(Location::local("/var/lib/kubelet/b"))),
        ("among the keys", |it| it.to = Destination::File(Location::local("/srv/pki/old/b"))),
        ("beside etcd's data", |it| it.to = Destination::File(Location::local("/data/etcd/b"))),
        ("on a full disk", |it| it.facts.backup_conditions.free_bytes = Some(900_000_000)),
        ("with a file missing", |it| it.sources.gathered.omitted = ["/a is gone".into()].into()),
        ("with etcd down", |it| it.facts.backup_conditions.snapshot_source =
            Fact::Unknown("refused".into())),
        ("without quorum", |it| {
            it.facts.backup_conditions.snapshot_source = Fact::Known(SnapshotSource {
                database_bytes: 1,
                has_quorum: false,
                cluster: ClusterId(7),
            });
        }),
        ("without stacked etcd", |it| it.without_etcd = true),
        ("with external etcd", |it| it.sources = sources(EXTERNAL)),
        ("with external etcd that refuses", |it| {
            it.sources = sources(EXTERNAL);
            it.facts.backup_conditions.snapshot_source = Fact::Unknown("permission denied".into());
        }),
        ("without external etcd", |it| {
            (it.sources, it.without_etcd) = (sources(EXTERNAL), true);
            it.facts.backup_conditions.snapshot_source = Fact::Absent;
        }),
        ("without external etcd, onto a backup that has it", |it| {
            (it.sources, it.without_etcd) = (sources(EXTERNAL), true);
            let (cluster, members) = (ClusterId(7), Vec::new());
            let snapshot = Some(Snapshot { cluster, revision: 1, members, had_quorum: true });
            let earlier = index(b"ours", days_ago(1)).known().cloned().unwrap();
            it.onto(Fact::Known(Index { snapshot, ..earlier }));
        }),
    ]));
}

#[test]
fn a_key_that_no_restore_can_make_again_must_be_whole() {
    let damaged = |name: &str| {
        let damaged_keys = [(Path::new("/srv/pki").join(name), "it is cut short".into())].into();
        let mut host = HostFacts { damaged_keys, ..host(STACKED) };
        host.pki_files.push("/srv/pki/front-proxy-ca.key".into());
        sources_of(host)
    };
    for name in ["ca.key", "etcd/ca.crt", "front-proxy-ca.key", "sa.key", "sa.pub"] {
        assert!(damaged(name).unwrap_err().summary.starts_with("a backup could not be restored"));
    }
    let omitted = damaged("apiserver.key").unwrap().gathered.omitted;
    assert!(omitted.contains("/srv/pki/apiserver.key cannot be used: it is cut short"));
}

#[test]
fn before_an_upgrade() {
    let steps = [STACKED, EXTERNAL].into_iter().flat_map(|it| before_upgrade(&sources(it), now()));
    assert_snapshot!(Vec::from_iter(steps.map(|step| step.summary().text)).join("\n"));
}
