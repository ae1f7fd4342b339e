//! What the restarting operations are asked to do, and the hosts that they find. Each is built once,
//! since YAML is slow in an unoptimised build. So every such host is cp1 in its own files.

use std::sync::LazyLock;

use jiff::Timestamp;
use kubetide_core::Fact;
use kubetide_core::config::{
    ConfigFile, HostDefaults, InitConfig, LiveConfig, Timeouts, UpgradeCommand, UpgradeConfig,
};
use kubetide_core::etcd::TwoVoters;
use kubetide_core::facts::{Certificate, KeyState, Pair};
use kubetide_core::fleet::Script;
use kubetide_core::kube::{CaPin, Component, CriSocket, KubernetesVersion};
use kubetide_core::node::NodeFacts;
use kubetide_core::planner::certs::renew::{Inventory, Renewable, Renewal};
use kubetide_core::planner::init::{self, Init};
use kubetide_core::planner::setup::phase::Phase;
use kubetide_core::planner::upgrade::{Upgrade, UpgradeCluster};
use kubetide_core::render::certs::Authority;
use kubetide_core::render::{ControlPlaneNode, HostProfile, manifests};
use kubetide_core::state::InitSecrets;
use kubetide_core::step::{Change, KubeletInstall};

use crate::host::Host;
use crate::scenario::Restart;
use crate::support;

pub const VERSION: KubernetesVersion = KubernetesVersion::new(1, 34, 3);
pub const OLD_ETCD_TAG: &str = "3.6.4-0";
pub const NEW_ETCD_TAG: &str = "3.6.5-0";
pub const NEW_ETCD_ARGUMENT: &str = "max-wals";
pub const ETCD_PHASE: Phase = Phase("etcd/local");

static OLD: LazyLock<InitConfig> = LazyLock::new(|| config(&format!("imageTag: {OLD_ETCD_TAG}")));
static WITH_ARGUMENT: LazyLock<InitConfig> = LazyLock::new(|| {
    config(&format!(
        "imageTag: {OLD_ETCD_TAG}, extraArgs: [{{name: {NEW_ETCD_ARGUMENT}, value: '9'}}]"
    ))
});

pub static NODE: LazyLock<NodeFacts> = LazyLock::new(|| NodeFacts {
    object: Fact::Known(support::node("cp1", 1, true)),
    ..NodeFacts::new(OLD.node.name.clone(), CriSocket::containerd(), Some(OLD.api))
});

/// `upgrade node`, with only the phase that restarts anything.
pub static UPGRADE: LazyLock<Upgrade> = LazyLock::new(|| {
    let config = UpgradeConfig::resolve(UpgradeCommand::Node, None, &Default::default());
    let skipped = "preflight backup kubeconfig kubelet-config addon post-upgrade";
    let skip_phases = skipped.split(' ').map(String::from).collect();
    Upgrade {
        config: UpgradeConfig { skip_phases, ..config.expect("valid defaults").0 },
        leads: false,
        only_checks: false,
        edits: None,
        two_voters: TwoVoters::Refuse,
        started: Timestamp::UNIX_EPOCH,
    }
});

pub static UPGRADED_CLUSTER: LazyLock<UpgradeCluster> = LazyLock::new(|| {
    let InitConfig { cluster, kubelet, .. } = config(&format!("imageTag: {NEW_ETCD_TAG}"));
    let (nodes, servers, objects) = Default::default();
    UpgradeCluster { api: NODE.access.clone(), config: cluster, kubelet, nodes, servers, objects }
});

pub static RENEWAL: LazyLock<Renewal> = LazyLock::new(|| Renewal {
    wanted: vec![Renewable::ETCD_SERVER],
    policy: None,
    token: None,
    restart: true,
    accepts_expired_ca: false,
    since: None,
    timeouts: Timeouts::default(),
    before: inventory("old"),
});

pub static RENEWED: LazyLock<Inventory> = LazyLock::new(|| inventory("new"));

pub static CHANGE: LazyLock<Change> = LazyLock::new(|| {
    let live =
        |it: &InitConfig| LiveConfig { cluster: it.cluster.to_document(), ..Default::default() };
    Change { stored: live(&OLD), wanted: live(&WITH_ARGUMENT), host: None }
});

pub static INIT: LazyLock<Init> = LazyLock::new(|| {
    let mut config = WITH_ARGUMENT.clone();
    init::phase::select(ETCD_PHASE, &mut config);
    let secrets = InitSecrets {
        tokens: Vec::new(),
        certificate_key: "ab".repeat(32).parse().expect("a valid key"),
        certificates_owner: "owner1.0123456789abcdef".parse().expect("a valid token"),
    };
    Init { config, upload_certs: false, secrets }
});

pub static KUBELET_INSTALL: LazyLock<KubeletInstall> = LazyLock::new(|| KubeletInstall {
    script: Script::parse(b"#!/bin/sh").ok(),
    to: VERSION,
    restarts: true,
});

/// With the smallest manifests that the operation's planner can work with.
pub fn host_for(restart: Restart) -> Host {
    static BARE: LazyLock<Host> = LazyLock::new(|| {
        Host::with_manifests([(Component::Etcd, "{kind: Pod, spec: {containers: [{}]}}".into())])
    });
    static REPLACEABLE: LazyLock<Host> = LazyLock::new(|| {
        let pod = |container: &str| {
            format!(
                "{{kind: Pod, metadata: {{labels: {{}}}}, spec: {{containers: [{{{container}}}]}}}}"
            )
        };
        let etcd = format!(
            "name: etcd, image: 'etcd:{OLD_ETCD_TAG}', command: [etcd, --data-dir=/var/lib/etcd], \
             livenessProbe: {{httpGet: {{port: 1}}}}"
        );
        let api_server = format!("image: 'api:{OLD_ETCD_TAG}'");
        Host::with_manifests([
            (Component::Etcd, pod(&etcd)),
            (Component::ApiServer, pod(&api_server)),
        ])
    });
    static RENDERED: LazyLock<Host> = LazyLock::new(|| {
        let InitConfig { cluster, node, api, timeouts, .. } = &*OLD;
        let node =
            ControlPlaneNode { cluster, node, api: *api, timeouts, host: &HostProfile::default() };
        let render = |it| (it, manifests::control_plane(&node, it, false).contents);
        Host::with_manifests(Component::ALL.map(render))
    });
    match restart {
        Restart::Renew | Restart::InstallKubelet => BARE.clone(),
        Restart::Upgrade { is_resumed: false, .. } => RENDERED.clone(),
        Restart::Upgrade { .. } | Restart::Reconfigure | Restart::EtcdPhase => REPLACEABLE.clone(),
    }
}

fn config(etcd: &str) -> InitConfig {
    let text = format!(
        "{{apiVersion: kubeadm.k8s.io/v1beta4, kind: ClusterConfiguration, \
         kubernetesVersion: {VERSION}, etcd: {{local: {{{etcd}}}}}}}"
    );
    let file = ConfigFile::parse("init.yaml", text.as_bytes()).expect("valid YAML");
    let default_address = Some(support::address(1));
    let host = HostDefaults { hostname: "cp1".into(), default_address, ..Default::default() };
    InitConfig::resolve(Some(&file), &Default::default(), &host).expect("a valid configuration").0
}

fn inventory(key: &str) -> Inventory {
    let pair = |key: &str| {
        let certificate = Certificate {
            organizations: Default::default(),
            pin: CaPin::from_spki_der(key.as_bytes()),
            common_name: "any".into(),
            is_ca: false,
            algorithm: None,
            not_before: Timestamp::MIN,
            not_after: Timestamp::MAX,
            dns_names: Vec::new(),
            ips: Vec::new(),
        };
        Fact::Known(Pair { certificate, key: KeyState::Matches, chains: true })
    };
    Inventory {
        certificates_dir: "/pki".into(),
        authorities: [(Authority::Etcd, pair("ca"))].into(),
        leaves: [(Renewable::ETCD_SERVER, pair(key))].into(),
    }
}
