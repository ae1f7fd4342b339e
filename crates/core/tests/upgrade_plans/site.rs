//! A control plane that kubeadm made, and what its files become as steps are carried out.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use jiff::Timestamp;
use kubetide_core::backup::{self, Sources};
use kubetide_core::codec::merge;
use kubetide_core::config::{
    ConfigFile, HostDefaults, InitConfig, UpgradeCommand, UpgradeConfig, UpgradeFlags,
};
use kubetide_core::etcd::{Health, LocalMember, LockState, MemberId, Probed, TwoVoters};
use kubetide_core::facts::ContainerId;
use kubetide_core::kube::{ApiAccess, CaPin, Component, CriSocket, KubernetesVersion, paths};
use kubetide_core::node::{NodeFacts, RunningPod};
use kubetide_core::plan::Plan;
use kubetide_core::planner::upgrade::{self, Upgrade, UpgradeCluster, UpgradeFacts};
use kubetide_core::render::{ControlPlaneNode, HostProfile, kubelet, manifests, objects};
use kubetide_core::state::SavedFile;
use kubetide_core::step::{ClusterStep, EtcdStep, FileStep, RolloutStep, StateStep, Step};
use kubetide_core::{Fact, Refusal, Secret};

use crate::support;

pub fn version(text: &str) -> KubernetesVersion {
    text.parse().unwrap()
}

fn api(machine: u8) -> SocketAddr {
    (support::address(machine), 6443).into()
}

pub fn intent(to: Option<&str>, own: &str) -> Upgrade {
    let command = if to.is_some() { UpgradeCommand::Apply } else { UpgradeCommand::Node };
    let text = format!(
        "{{apiVersion: kubeadm.k8s.io/v1beta4, kind: UpgradeConfiguration, {}: {{{own}}}}}",
        command.name()
    );
    let file = ConfigFile::parse("upgrade.yaml", text.as_bytes()).unwrap();
    let flags = UpgradeFlags { version: to.map(version), ..Default::default() };
    let config = UpgradeConfig::resolve(command, Some(&file), &flags).unwrap().0;
    let (leads, started) = (to.is_some(), Timestamp::UNIX_EPOCH);
    Upgrade {
        config,
        leads,
        only_checks: false,
        edits: None,
        two_voters: TwoVoters::AcceptPause,
        started,
    }
}

/// cp1 of as many control planes as `etcds` has versions. Its own etcd is the first.
pub fn control_plane(kubernetes: &str, etcds: &[&str], more: &str) -> UpgradeFacts {
    let text = format!(
        "{{apiVersion: kubeadm.k8s.io/v1beta4, kind: ClusterConfiguration, \
         kubernetesVersion: {kubernetes}, {more}}}"
    );
    let file = ConfigFile::parse("init.yaml", text.as_bytes()).unwrap();
    let default_address = Some(support::address(11));
    let host = HostDefaults { hostname: "cp1".into(), default_address, ..Default::default() };
    let config = InitConfig::resolve(Some(&file), &Default::default(), &host).unwrap().0;
    let (cluster, timeouts) = (&config.cluster, &config.timeouts);
    let profile = HostProfile { hostname: "cp1".into(), ..Default::default() };
    let node =
        ControlPlaneNode { cluster, node: &config.node, api: config.api, timeouts, host: &profile };
    let mut etcd = cluster.etcd.local().unwrap().clone();
    etcd.image.tag = Some(format!("{}-0", etcds[0]));
    let servers = Component::ALL[1..].iter().map(|it| manifests::control_plane(&node, *it, false));
    let files = (servers.chain([manifests::etcd(&node, &etcd, &[])]))
        .chain(kubelet::files(cluster, &config.kubelet, &config.node, true, &profile))
        .map(|it| (it.path, SavedFile { mode: it.mode, contents: Secret::new(it.contents) }));

    let machines = (11..).zip(etcds);
    let name = |machine: u8| format!("cp{}", machine - 10);
    let members = machines.clone().map(|(machine, _)| Probed {
        member: support::member(MemberId(machine.into()), &name(machine), machine, false),
        health: Health::Healthy,
    });
    let nodes = machines.clone().map(|(machine, _)| kubetide_core::facts::Node {
        version: Some(version(kubernetes)),
        runs: kubetide_core::facts::Runs::All,
        annotations: kubelet::node_annotations(cluster, &config.node),
        ..support::node(&name(machine), machine, true)
    });
    let made = [
        objects::kubeadm_config(cluster),
        objects::kubelet_config(&config.kubelet),
        objects::bootstrap_rbac(cluster),
        objects::coredns(cluster),
        objects::kube_proxy(cluster, &config.proxy, &config.api.into(), &profile),
    ];
    let access = ApiAccess::file(paths::ADMIN_CONF);
    let mut facts = UpgradeFacts {
        kubelet_args: Default::default(),
        now: Timestamp::UNIX_EPOCH,
        node: NodeFacts {
            files: files.collect(),
            pods: Fact::Known(BTreeMap::new()),
            etcd: Some(LocalMember {
                versions: machines
                    .clone()
                    .map(|(id, it)| (MemberId(id.into()), version(it)))
                    .collect(),
                cluster_version: etcds.iter().map(|it| version(it)).min(),
                ..LocalMember::new(
                    support::etcd_access(),
                    Some(MemberId(11)),
                    Fact::Known(support::status(members.collect())),
                )
            }),
            ..NodeFacts::new(config.node.name.clone(), CriSocket::containerd(), Some(config.api))
        },
        attempt: None,
        has_begun: false,
        profile: profile.clone(),
        accounts: Default::default(),
        has_ca_key: true,
        has_cgroup_v1: false,
        images: Default::default(),
        pulled: Default::default(),
        patched: Default::default(),
        certificates: Default::default(),
        backup: Fact::Known(sources(&config)),
        cluster: Fact::Known(UpgradeCluster {
            api: access,
            config: cluster.clone(),
            kubelet: config.kubelet.clone(),
            nodes: nodes.collect(),
            servers: machines.map(|(it, _)| (api(it), Fact::Known(version(kubernetes)))).collect(),
            objects: made.iter().flatten().map(|it| (it.reference(), it.value().clone())).collect(),
        }),
    };
    Component::ALL.into_iter().for_each(|component| start(&mut facts, component));
    facts
}

fn sources(config: &InitConfig) -> Sources {
    Sources {
        node: config.node.name.clone(),
        api: config.api,
        kubernetes_version: config.cluster.kubernetes_version.clone(),
        ca: CaPin::from_spki_der(b"key"),
        pki_dir: paths::DEFAULT_PKI_DIR.into(),
        kubelet_config: paths::KUBELET_CONFIG.into(),
        etcd: backup::Etcd::Stacked {
            image: "etcd:3".parse().unwrap(),
            data_dir: paths::DEFAULT_ETCD_DIR.into(),
        },
        etcd_access: support::etcd_access(),
        gathered: Default::default(),
    }
}

pub fn live(facts: &mut UpgradeFacts) -> &mut UpgradeCluster {
    let Fact::Known(live) = &mut facts.cluster else { panic!("the API is down") };
    live
}

fn pods(facts: &mut UpgradeFacts) -> &mut BTreeMap<Component, RunningPod> {
    let Fact::Known(pods) = &mut facts.node.pods else { panic!("the runtime is down") };
    pods
}

pub fn manifest(facts: &UpgradeFacts, component: Component) -> &str {
    facts.node.text(component.manifest_path()).unwrap()
}

pub fn edit(facts: &mut UpgradeFacts, path: impl AsRef<std::path::Path>, old: &str, new: &str) {
    let file = facts.node.files.get_mut(path.as_ref()).unwrap();
    assert!(file.contents.expose().contains(old), "no {old:?} in {}", file.contents.expose());
    file.contents = Secret::new(file.contents.expose().replacen(old, new, 1));
}

/// The manifest's text stands for the UID that the kubelet derives from it.
fn start(facts: &mut UpgradeFacts, component: Component) {
    let file = facts.node.files[&component.manifest_path()].clone();
    let (container, uid) = (ContainerId(component.to_string()), file.contents.expose().into());
    pods(facts).insert(component, RunningPod { container, uid, is_stand_in: false });
    let image = upgrade::manifests::image_of(&file).unwrap();
    let runs = version(image.tag().unwrap().trim_end_matches("-0"));
    match (component, &mut facts.node.etcd, &mut facts.cluster) {
        (Component::Etcd, Some(etcd), _) => {
            etcd.versions.insert(MemberId(11), runs);
            etcd.cluster_version = etcd.versions.values().min().cloned();
        }
        (Component::ApiServer, _, Fact::Known(live)) => {
            live.servers.insert(api(11), Fact::Known(runs));
        }
        _ => {}
    }
}

pub fn perform(facts: &mut UpgradeFacts, step: &Step) {
    match step {
        Step::Pods(kubetide_core::step::PodStep::Pull { image, .. }) => {
            facts.images.insert(image.clone());
        }
        Step::Etcd(_, step @ (EtcdStep::Lock { .. } | EtcdStep::Unlock)) => {
            let lock = if *step == EtcdStep::Unlock { LockState::Free } else { LockState::Ours };
            set_lock(facts, lock);
        }
        Step::State(StateStep::BeginUpgrade(attempt) | StateStep::KeepEtcd(attempt)) => {
            (facts.attempt, facts.has_begun) = (Some(*attempt.clone()), true);
        }
        Step::State(StateStep::EndUpgrade) => facts.attempt = None,
        Step::Rollout(RolloutStep::ParkPod { permit, stand_in, .. }) => {
            let component = permit.component();
            facts.node.files.insert(component.manifest_path(), stand_in.clone());
            pods(facts).remove(&component);
        }
        Step::Rollout(RolloutStep::ReplacePod { permit, manifest, .. }) => {
            let component = permit.component();
            facts.node.files.insert(component.manifest_path(), manifest.clone());
            start(facts, component);
        }
        Step::File(FileStep::Write { path, mode, contents }) => {
            facts
                .node
                .files
                .insert(path.clone(), SavedFile { mode: *mode, contents: contents.clone() });
        }
        Step::Cluster(_, ClusterStep::Create { objects, .. }) => {
            live(facts)
                .objects
                .extend(objects.iter().map(|it| (it.reference(), it.value().clone())));
        }
        Step::Cluster(_, ClusterStep::Patch { patches, .. }) => {
            let (live, (object, patch)) = (live(facts), &patches[0]);
            match (live.objects.get_mut(object), patch["data"]["ClusterConfiguration"].as_str()) {
                (_, Some(text)) => {
                    live.config =
                        kubetide_core::config::ClusterConfig::from_stored(text, 6443).unwrap().0;
                }
                (Some(stored), None) => merge::lay_over(stored, patch),
                (None, None) => live.nodes[0].annotations.clear(),
            }
        }
        _ => {}
    }
}

pub fn set_lock(facts: &mut UpgradeFacts, lock: LockState) {
    if let Some(Fact::Known(status)) = facts.node.etcd.as_mut().map(|etcd| &mut etcd.status) {
        status.lock = lock;
    }
}

/// Runs the loop until the plan is empty or `most` steps are done, and returns those.
pub fn run(intent: &Upgrade, facts: &mut UpgradeFacts, most: usize) -> Vec<Step> {
    let (mut rounds, mut done) = (kubetide_core::engine::Rounds::default(), Vec::new());
    loop {
        let plan = upgrade::plan(intent, facts).unwrap();
        if plan.is_empty() {
            return done;
        }
        rounds.admit(&plan).unwrap();
        for task in plan.round() {
            if done.len() == most {
                return done;
            }
            perform(facts, &task.step);
            done.push(task.step.clone());
        }
    }
}

pub fn show(result: Result<Plan, Refusal>) -> String {
    let plan = match result {
        Ok(plan) => plan,
        Err(Refusal(all)) => return all.iter().map(|it| format!("refused: {it}\n")).collect(),
    };
    let tasks =
        plan.tasks().iter().map(|it| format!("[{}] {}\n", it.phase, it.step.summary().text));
    let warnings = plan.warnings.iter().map(|warning| format!("warning: {warning}\n"));
    let unchecked = plan.unchecked.iter().map(|problem| format!("fails: {problem}\n"));
    tasks.chain(warnings).chain(unchecked).collect()
}
