use std::path::{Path, PathBuf};

use insta::assert_snapshot;
use jiff::SignedDuration;
use kubetide_core::backup::{ConfigOrigin, Entry, Etcd, Index, Role, Snapshot};
use kubetide_core::codec::yaml;
use kubetide_core::facts::{Machine, Runtime, Unit};
use kubetide_core::kube::{CaPin, CriSocket, paths};
use kubetide_core::planner::recovery::restore::{self, RestoreFacts};
use kubetide_core::planner::recovery::spec::{Archive, Place, RestoreSpec};
use kubetide_core::{Fact, Problem, Secret};

use super::*;

const KEYS: &str =
    "ca.crt ca.key front-proxy-ca.crt front-proxy-ca.key etcd/ca.crt etcd/ca.key sa.key sa.pub";
const BY_HAND: &str = "- kube-apiserver\n    - --oidc-issuer-url=https://198.18.0.1:5556\n";

/// cp1's, taken an hour ago, when it had one peer.
fn archive() -> Archive {
    let config = config();
    let index = Index {
        created: now() - SignedDuration::from_hours(1),
        kubetide_version: String::new(),
        node: config.node.name.clone(),
        api: config.api,
        kubernetes_version: config.cluster.kubernetes_version.clone(),
        ca: CaPin::from_spki_der(b"this cluster"),
        pki_dir: paths::DEFAULT_PKI_DIR.into(),
        etcd: Etcd::Stacked { image: "etcd".parse().unwrap(), data_dir: "/var/lib/etcd".into() },
        snapshot: Some(Snapshot {
            cluster: OLD.cluster,
            revision: 1,
            members: vec![member(1), member(2)],
            had_quorum: true,
        }),
        config_origin: ConfigOrigin::Api,
        omitted: Vec::new(),
        entries: Vec::new(),
    };
    let (path, texts) = ("/backup.tar".into(), Default::default());
    let mut archive = Archive {
        kubelet_client: Default::default(),
        path,
        index,
        texts,
        api_certificate: None,
        damaged_keys: Default::default(),
    };
    let mut add = |role, path: Option<PathBuf>, text: String| {
        let entry = Entry::new(role, path, 0, 0o600, String::new());
        archive.texts.insert(entry.name.clone(), Secret::new(text));
        archive.index.entries.push(entry);
    };
    add(Role::ClusterConfiguration, None, yaml::to_string(&config.cluster.to_document()));
    add(Role::KubeletConfiguration, None, yaml::to_string(&config.kubelet.document));
    for component in Component::ALL {
        let text = manifest(component).replacen("- kube-apiserver\n", BY_HAND, 1);
        add(Role::Manifest, Some(component.manifest_path()), text);
    }
    let stray = Path::new(paths::MANIFESTS_DIR).join("etcd.yaml.bak");
    add(Role::Manifest, Some(stray), manifest(Component::Etcd));
    for name in KEYS.split(' ').chain(["apiserver.crt"]) {
        add(Role::Pki, Some(Path::new(paths::DEFAULT_PKI_DIR).join(name)), String::new());
    }
    add(Role::Named, Some("/etc/encryption.yaml".into()), String::new());
    archive
}

fn spec(archive: Archive, machine: u8) -> Result<RestoreSpec, Problem> {
    let (name, socket) = (node(machine).name, CriSocket::containerd());
    RestoreSpec::new(
        archive,
        Place { name, address: address(machine), socket },
        &Default::default(),
    )
}

fn blank(machine: u8) -> RestoreFacts {
    let mut facts = RestoreFacts::default();
    (facts.local.now, facts.local.others) = (now(), vec![silent(1), silent(2)]);
    let host = &mut facts.setup;
    host.machine = Machine {
        cpus: 2,
        forwards_ipv4: Fact::Known(true),
        addresses: Fact::Known(vec![address(machine)]),
        kubelet_version: Fact::Known(config().cluster.kubernetes_version),
        ..Machine::default()
    };
    host.kubelet = Fact::Known(Unit { active: false, enabled: true });
    host.runtime = Fact::Known(Runtime::default());
    facts
}

/// cp1 as it runs, with other encryption keys than the archive's.
fn running() -> RestoreFacts {
    let (mut facts, spec) = (blank(1), spec(archive(), 1).unwrap());
    let local = &mut facts.local;
    (local.is_kubelet_active, local.running) = (true, Component::ALL.into());
    (local.disk.member, local.others[0].seen) = (data(OLD), Reachability::Replaced);
    facts.setup.membership.has_kubelet_conf = true;
    facts.setup.membership.ca.push(spec.archive.index.ca.clone());
    facts.own_name = Some(node(1).name);
    facts.present.extend(spec.copied().iter().map(|(path, _)| (path.into(), true)));
    facts.present.extend(spec.made_here().into_iter().map(|path| (path, false)));
    facts.present.insert("/etc/encryption.yaml".into(), false);
    for path in [paths::KUBELET_CONFIG, paths::KUBELET_INSTANCE_CONFIG, paths::KUBELET_FLAGS] {
        facts.setup.files.0.insert(path.into(), Secret::new("its own"));
    }
    facts
}

fn plan(machine: u8, off: &str, facts: &RestoreFacts) -> Result<Plan, Refusal> {
    restore::plan(&spec(archive(), machine)?, &words(off), facts)
}

#[test]
fn on_a_blank_host() {
    assert_snapshot!(show(plan(9, "cp1,cp2", &blank(9)), true));
}

#[test]
fn on_the_same_host() {
    assert_snapshot!(show(plan(1, "cp2", &running()), true));
}

#[test]
fn a_manifest_keeps_its_edits_and_gets_this_hosts_address() {
    let plan = plan(9, "cp1,cp2", &blank(9)).unwrap();
    for component in Component::ALL {
        let text = written(&plan, component);
        let old =
            Vec::from_iter(text.lines().filter(|it| it.contains("198.18.0.1")).map(str::trim));
        let kept = (component == Component::ApiServer).then(|| BY_HAND.lines().nth(1).unwrap());
        assert_eq!(old, Vec::from_iter(kept.map(str::trim)));
        assert!(!text.contains("cp1"), "{text}");
    }
    let etcd = written(&plan, Component::Etcd);
    assert!(etcd.contains("--initial-cluster=cp9=https://198.18.0.9:2380"), "{etcd}");
}

#[test]
fn a_second_run_makes_no_new_data_and_overwrites_nothing() {
    let mut facts = running();
    facts.local.progress = rebuilt(&plan(1, "cp2", &facts).unwrap());
    (facts.local.is_kubelet_active, facts.local.disk.waiting) = (false, Some(NEW));
    facts.local.holds_peer_port = true;
    let waiting = show(plan(1, "cp2", &facts), false);
    (facts.local.disk.member, facts.local.disk.waiting) = (data(NEW), None);
    facts.present.retain(|path, _| path == Path::new("/etc/encryption.yaml"));
    let placed = show(plan(1, "cp2", &facts), false);
    assert_snapshot!(cases([("before the swap", waiting), ("after the swap", placed)]));
}

#[test]
fn a_lone_member_that_refuses_connections_must_be_named() {
    let mut facts = blank(9);
    facts.local.others = vec![other(1, Reachability::Stopped)];
    assert!(show(plan(9, "", &facts), false).contains("but so may a firewall"));
    assert!(plan(9, "cp1", &facts).is_ok());
}

#[test]
fn refusals() {
    let on = |machine, mut facts, change: fn(&mut RestoreFacts)| {
        change(&mut facts);
        show(plan(machine, "cp1,cp2", &facts), false)
    };
    let without = |name: &str| {
        let mut archive = archive();
        archive.index.entries.retain(|entry| !entry.name.ends_with(name));
        spec(archive, 9).map(|_| Plan::default()).map_err(Refusal::from)
    };
    assert_snapshot!(cases([
        ("members that may be running", show(plan(9, "", &blank(9)), false)),
        (
            "one that is",
            on(9, blank(9), |it| it.local.others[1].seen = Reachability::Running(None))
        ),
        ("one that joined later", on(9, blank(9), |facts| facts.is_served_elsewhere = true)),
        ("another cluster's host", on(1, running(), |facts| facts.setup.membership.ca.clear())),
        ("a node under another name", on(1, running(), |it| it.own_name = Some(node(5).name))),
        ("half joined", on(9, blank(9), |facts| facts.is_half_set_up = true)),
        ("at someone else's address", on(9, blank(8), |_| ())),
        ("without a CA's key", show(without("pki/ca.key"), false)),
        ("without a manifest", show(without("kube-apiserver.yaml"), false)),
    ]));
}

#[test]
fn an_archive_is_refused_only_for_damage_that_a_restore_cannot_make_good() {
    let damaged = |name: &str| {
        let damaged_keys =
            [(Path::new(paths::DEFAULT_PKI_DIR).join(name), "it is cut short".into())].into();
        spec(Archive { damaged_keys, ..archive() }, 1).err().map(|problem| problem.summary)
    };
    assert_eq!(
        damaged("ca.key").unwrap(),
        "its /etc/kubernetes/pki/ca.key cannot be used: it is cut short"
    );
    assert_eq!(damaged("apiserver.key"), None);
    let mut lacking = archive();
    lacking.index.entries.retain(|entry| !entry.name.ends_with("kube-scheduler.yaml"));
    let made = spec(lacking, 1).unwrap().manifests.pop().unwrap();
    assert_eq!(made.file().contents, manifest(Component::Scheduler));
}

#[test]
fn a_control_plane_is_checked_for_room_and_put_back_after_a_failure() {
    let (mut facts, spec) = (running(), spec(archive(), 1).unwrap());
    let progress = rebuilt(&plan(1, "cp2", &facts).unwrap());
    facts.local.room.free_for_data = Some(1_000_000);
    assert!(show(plan(1, "cp2", &facts), false).starts_with("refused: /var/lib/etcd needs 128 MB"));

    let local = &mut facts.local;
    (local.progress, local.is_kubelet_active, local.disk.member) = (progress, false, data(NEW));
    (local.disk.has_set_aside, local.disk.has_set_aside_manifests) = (true, true);
    assert!(restore::rollback(&spec, &facts).is_empty(), "the new etcd may have served");
    (facts.present, facts.setup.membership) = Default::default();
    let undone = restore::rollback(&spec, &facts);
    let kinds = Vec::from_iter(undone.tasks().iter().map(|task| task.step.summary().kind));
    assert_eq!(kinds, ["put-back", "finish-recovery", "start-kubelet"]);
}
