//! The facts that `reset` plans from.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use futures::future::join_all;
use ipnet::IpNet;
use jiff::Timestamp;
use kubetide_core::config::{DEFAULT_BIND_PORT, ResetConfig};
use kubetide_core::facts::{Node, Runtime, Sandbox};
use kubetide_core::kubeconfig::Kubeconfig;
use kubetide_core::names::{CriSocket, NodeName};
use kubetide_core::planner::reset::{
    self, Clues, EtcdFacts, Evidence, Layout, Reset, ResetFacts, StackedEtcd,
};
use kubetide_core::render::objects::{KUBEADM_CONFIG, Kind, ObjectRef};
use kubetide_core::state::Stored;
use kubetide_core::step::ApiAccess;
use kubetide_core::{Fact, Problem, paths};
use kubetide_drivers::api::Api;
use kubetide_drivers::cri::Cri;
use kubetide_drivers::etcd::{self, Etcd, LeaseId};
use kubetide_drivers::{files, machine, mounts, network, pki, systemd};

use super::etcd::survey_until;
use super::{GLANCE, admin, discovery, kubelet_unit, nodes, read_files, ready_api};
use crate::failure::Failure;

pub async fn observe(
    reset: &Reset,
    admin: &Path,
    lease: Option<LeaseId>,
) -> Result<ResetFacts, Failure> {
    let (stored, membership) = super::stored(Path::new(paths::DEFAULT_CA_CERT))?;
    let mut layout =
        Layout::locate(&reset.config, &stored, &clues(&stored).await?).map_err(Failure::usage)?;
    // Kubespray makes the usual folder a link to its own.
    let mut seen = std::collections::BTreeSet::new();
    layout.pki_dirs.retain(|dir| seen.insert(dir.canonicalize().unwrap_or_else(|_| dir.clone())));
    let mut facts = ResetFacts {
        now: Timestamp::now(),
        hostname: machine::hostname(),
        stored,
        membership,
        layout,
        ..ResetFacts::default()
    };
    add_files(&mut facts)?;
    let listeners = machine::observe(Fact::Absent).await.listeners;
    facts.ports = listeners.into_iter().map(|(port, _)| port).collect();

    // Before the runtime's list, so that a sandbox whose plugin ends in between is in one of them.
    facts.sandboxes_with_cni_calls = kubetide_drivers::processes::sandboxes_with_cni_calls()?;
    let (kubelet, (runtime, sandboxes), pod_subnets) =
        tokio::join!(kubelet_unit(), pods(&facts), pod_subnets(&facts.stored));
    let cni_dirs = Vec::from_iter(Evidence::cni_config_dirs(&facts.stored, runtime.known()));
    facts = ResetFacts {
        network: network::observe(&cni_dirs).await,
        kubelet,
        runtime,
        sandboxes,
        pod_subnets,
        has_agent: super::agent::is_installed()?,
        accounts: kubetide_drivers::accounts::observe()?,
        ..facts
    };
    if facts.has_agent {
        facts.sole_address = super::agent::sole_address().await;
    }
    for text in facts.proxy_configs().iter().filter_map(|path| files::read(path).ok()) {
        facts.note_proxy_config(&text);
    }
    if let Some(stacked) = facts.layout.stacked_etcd() {
        let is_open = !reset.destroy_cluster && reset::is_settled(&facts).is_none();
        facts.etcd = member(stacked, is_open, admin, lease).await?;
    }
    Ok(facts)
}

/// This host's stacked etcd member, if it has one.
pub async fn own_member() -> Result<Option<StackedEtcd>, Problem> {
    let (stored, _) = super::stored(Path::new(paths::DEFAULT_CA_CERT))?;
    let clues = Clues { sockets: Vec::new(), ..clues(&stored).await? };
    Ok(Layout::locate(&ResetConfig::default(), &stored, &clues)?.stacked_etcd().cloned())
}

/// The name under which this host is a node, and the file that holds its cluster's CA.
pub async fn own_identity() -> Result<Option<(NodeName, PathBuf)>, Problem> {
    let (stored, _) = super::stored(Path::new(paths::DEFAULT_CA_CERT))?;
    if let Some(record) = stored.record {
        return Ok(Some((record.node, record.ca_file)));
    }
    // A reset deletes the kubelet's certificate before it is done.
    let assumed = || Evidence::saved(&stored).and_then(|_| machine::hostname().parse().ok());
    let Some(name) = kubelets_name().or_else(assumed) else { return Ok(None) };
    Ok(Some((name, clues(&stored).await?.pki_dir(&stored).join("ca.crt"))))
}

fn kubelets_name() -> Option<NodeName> {
    let path = Path::new(paths::KUBELET_CONF);
    let kubeconfig =
        discovery::embed_files(Kubeconfig::parse(&files::read(path).ok()?).ok()?, path).ok()?;
    let user = pki::certificates(&kubeconfig.client_cert_data()?).ok()?.swap_remove(0).common_name;
    user.strip_prefix("system:node:")?.parse().ok()
}

/// Where this host keeps its part of the cluster.
pub async fn layout(stored: &Stored) -> Result<(Layout, Clues), Problem> {
    let clues = clues(stored).await?;
    Ok((Layout::locate(&ResetConfig::default(), stored, &clues)?, clues))
}

async fn clues(stored: &Stored) -> Result<Clues, Problem> {
    let (kubelet_args, etcd_service) =
        tokio::join!(systemd::command_line(systemd::KUBELET), systemd::unit("etcd.service"));
    let mut clues = Clues {
        files: read_files(Clues::files_of_interest())?,
        kubelet_args: kubelet_args?,
        sockets: machine::cri_sockets(),
        has_etcd_service: etcd_service?.is_some_and(|unit| unit.active || unit.enabled),
        default_etcd_data: etcd::read_data_dir(Path::new(paths::DEFAULT_ETCD_DIR))?,
        ..Clues::default()
    };
    let pki_dir = clues.pki_dir(stored);
    clues.has_api_certificate = files::exists(&pki_dir.join("apiserver.crt"))?;
    clues.has_member_certificate = files::exists(&pki_dir.join("etcd/healthcheck-client.crt"))?;
    Ok(clues)
}

fn add_files(facts: &mut ResetFacts) -> Result<(), Problem> {
    facts.mount_points = mounts::table()?.into_iter().map(|mount| mount.point).collect();
    for dir in &facts.layout.kubelet_dirs {
        facts.kubelet_roots.extend(files::resolve(dir)?);
    }
    facts.kubelet_roots.sort();
    facts.kubelet_roots.dedup();
    facts.kubelet_home = files::resolve(Path::new(paths::KUBELET_DIR))?;
    // The first pass finds the set-aside copies, and the second looks into them.
    for _ in 0..2 {
        for dir in facts.folders_of_interest().into_iter().filter(|dir| dir.is_dir()) {
            let names = files::list(&dir)?.unwrap_or_default().into_iter();
            facts.folders.insert(
                dir,
                names.filter_map(|path| path.file_name().map(PathBuf::from)).collect(),
            );
        }
    }
    Ok(())
}

/// A runtime that is stopped may well have pods, so it counts as absent only on a host where no
/// kubelet has left any trace of them.
async fn pods(facts: &ResetFacts) -> (Fact<Runtime>, Fact<Vec<Sandbox>>) {
    let had_pods = facts.has_had_pods();
    let socket = match &facts.layout.cri_socket {
        Some(socket) => socket.clone(),
        None if had_pods => CriSocket::containerd(),
        None => return (Fact::Absent, Fact::Absent),
    };
    let listed = async { Cri::new(&socket)?.sandboxes().await };
    let (runtime, sandboxes) = tokio::join!(super::runtime(&socket), listed);
    match sandboxes {
        Err(error) if !had_pods && (error.is_not_cri() || !socket.path().exists()) => {
            (Fact::Absent, Fact::Absent)
        }
        sandboxes => (runtime, Fact::from_result(sandboxes)),
    }
}

/// Asked once, before the journal has them. They are only further evidence, so any failure is fine.
async fn pod_subnets(stored: &Stored) -> Vec<IpNet> {
    let ask = async {
        let own_node = ObjectRef::cluster(Kind::Node, kubelets_name()?.as_str());
        let config = ObjectRef::system(Kind::ConfigMap, KUBEADM_CONFIG);
        let api = Api::connect(&ApiAccess::file(paths::KUBELET_CONF)).await.ok()?.within(GLANCE);
        let (node, config) = tokio::join!(api.get(&own_node), api.get(&config));
        let of_node =
            node.ok().flatten().as_ref().and_then(Node::from_object).map(|node| node.pod_subnets);
        let of_cluster = config.ok().flatten().and_then(|map| {
            Some(nodes::cluster_config(&map, DEFAULT_BIND_PORT).ok()?.networking.pod_subnets)
        });
        Some(of_node.into_iter().chain(of_cluster).flatten().collect())
    };
    if Evidence::saved(stored).is_some() { Vec::new() } else { ask.await.unwrap_or_default() }
}

async fn member(
    stacked: &StackedEtcd,
    is_open: bool,
    admin: &Path,
    lease: Option<LeaseId>,
) -> Result<EtcdFacts, Problem> {
    let on_disk = stacked.data_dir.as_deref().map(etcd::read_data_dir).transpose()?.flatten();
    let mut facts = EtcdFacts { on_disk, ..EtcdFacts::default() };
    if !is_open {
        return Ok(facts);
    }
    facts.endpoint = super::server_of(admin);
    let survey = async {
        let is_enough = |survey: &_| {
            reset::may_leave(
                stacked,
                &EtcdFacts { survey: Fact::Known(Clone::clone(survey)), ..facts.clone() },
            )
        };
        survey_until(&Etcd::new(&stacked.access(&facts)).await?, lease, is_enough).await
    };
    let (survey, has_only_ready_api) = tokio::join!(survey, has_only_ready_api(admin));
    Ok(EtcdFacts {
        survey: Fact::from_result(survey),
        has_only_ready_api: has_only_ready_api == Some(true),
        ..facts
    })
}

/// `None` if this host's API server is not ready, so that stopping it loses nothing.
async fn has_only_ready_api(kubeconfig: &Path) -> Option<bool> {
    let (access, own) = (ApiAccess::file(kubeconfig), admin::local_api()?);
    let api = ready_api(&access.clone().at(own)).await.ok()?;
    let others: Vec<SocketAddr> = admin::api_servers(&api)
        .await
        .ok()?
        .into_iter()
        .filter(|address| *address != own)
        .collect();
    let answers = join_all(
        others.into_iter().map(async |address| ready_api(&access.clone().at(address)).await),
    )
    .await;
    Some(answers.iter().all(Result::is_err))
}
