//! The facts that `reset` plans from.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use futures::future::OptionFuture;
use ipnet::IpNet;
use jiff::Timestamp;
use kubetide_core::config::DEFAULT_BIND_PORT;
use kubetide_core::engine::Failure;
use kubetide_core::facts::cgroups::{self, Cgroups};
use kubetide_core::facts::{Runtime, Sandbox};
use kubetide_core::kube::{ApiAccess, CriSocket, paths};
use kubetide_core::planner::reset::{self, ApiServers, DepartureFacts, Reset, ResetFacts};
use kubetide_core::state::Stored;
use kubetide_core::state::layout::{Layout, StackedEtcd};
use kubetide_core::state::reset::Evidence;
use kubetide_core::{Fact, Problem};
use kubetide_drivers::cgroups::Hierarchies;
use kubetide_drivers::cri::{self, Cri};
use kubetide_drivers::etcd::{self, Etcd, LeaseId};
use kubetide_drivers::{files, machine, mounts, network, systemd};

use super::etcd::status_until;
use super::{
    admin, fact, gather, kubelet_unit, nodes, probing_api, ready_api, split_brain, this_host,
};

pub async fn observe(
    reset: &Reset,
    admin: &Path,
    lease: Option<LeaseId>,
) -> Result<ResetFacts, Failure> {
    let (stored, membership) = super::usual_stored()?;
    let mut layout =
        Layout::locate(&reset.config, &stored, &this_host::layout_facts(&stored).await?)
            .map_err(Failure::usage)?;
    // Kubespray makes the usual directory a symlink to its own.
    let mut seen = std::collections::BTreeSet::new();
    layout.pki_dirs.retain(|dir| seen.insert(dir.canonicalize().unwrap_or_else(|_| dir.clone())));
    let mut facts = ResetFacts {
        now: Timestamp::now(),
        hostname: machine::hostname(),
        has_timer: super::maintenance::has_timer(),
        has_balancer: super::local_endpoint::is_installed(),
        stored,
        membership,
        layout,
        ..ResetFacts::default()
    };
    add_files(&mut facts)?;
    let listeners = machine::observe(Fact::Absent).await.listeners;
    facts.ports = listeners.into_iter().map(|(port, _)| port).collect();

    // Before the runtime's list, so that a sandbox whose plugin ends in between is in one of them.
    facts.begun_sandboxes = kubetide_drivers::processes::sandboxes_with_cni_calls()?;
    let (kubelet, (runtime, sandboxes), pod_subnets) =
        tokio::join!(kubelet_unit(), pods(&facts), pod_subnets(&facts.stored));
    let sandbox_dir = runtime.known().and_then(|runtime| runtime.sandbox_dir.as_deref());
    facts.begun_sandboxes.extend(cri::sandboxes_in(sandbox_dir)?);
    let cni_dirs = Vec::from_iter(Evidence::cni_config_dirs(&facts.stored, runtime.known()));
    facts = ResetFacts {
        network: network::observe(&cni_dirs).await,
        cgroups: fact(pod_cgroups(&facts.layout).await),
        kubelet,
        runtime,
        sandboxes,
        pod_subnets,
        has_agent: super::agent::is_installed()?,
        accounts: kubetide_drivers::accounts::observe()?,
        ..facts
    };
    if facts.has_agent {
        facts.sole_duty = super::agent::sole_duty().await;
    }
    for text in facts.proxy_configs().iter().filter_map(|path| files::read(path).ok()) {
        facts.note_proxy_config(&text);
    }
    let stacked = facts.layout.stacked_etcd();
    let is_open = !reset.destroy_cluster && reset::is_settled(&facts).is_none();
    let needs_peers =
        stacked.is_some() && is_open || !reset.destroy_cluster && facts.has_api_server_pod();
    let (etcd, servers) = tokio::join!(
        OptionFuture::from(stacked.map(|stacked| member(stacked, is_open, admin, lease))),
        OptionFuture::from(needs_peers.then(|| api_servers(admin)))
    );
    facts.etcd = etcd.transpose()?.unwrap_or_default();
    (facts.etcd.has_only_ready_api, facts.api_servers) = servers.flatten().unwrap_or_default();
    Ok(facts)
}

fn add_files(facts: &mut ResetFacts) -> Result<(), Problem> {
    let table = mounts::table()?;
    facts.remote_mounts =
        table.iter().filter(|it| it.is_remote()).map(|it| it.point.clone()).collect();
    facts.mount_points = table.into_iter().map(|mount| mount.point).collect();
    for dir in &facts.layout.kubelet_dirs {
        facts.kubelet_roots.extend(files::resolve(dir)?);
    }
    facts.kubelet_roots.sort();
    facts.kubelet_roots.dedup();
    facts.kubelet_home = files::resolve(Path::new(paths::KUBELET_DIR))?;
    let usual = files::resolve(Path::new(paths::DEFAULT_PKI_DIR))?;
    facts.pki_home = facts
        .layout
        .pki_dirs
        .iter()
        .find(|dir| usual.is_some() && dir.canonicalize().ok() == usual)
        .cloned();

    for dir in facts.dirs_of_interest().into_iter().filter(|dir| dir.is_dir()) {
        let names = files::list(&dir)?.unwrap_or_default().into_iter();
        let names = names.filter_map(|path| path.file_name().map(PathBuf::from));
        facts.directories.insert(dir, names.collect());
    }
    Ok(())
}

async fn pod_cgroups(layout: &Layout) -> Result<Cgroups, Problem> {
    let tops = Vec::from_iter(cgroups::tops(layout.cgroup_root.as_deref()));
    let slices = systemd::active_slices(cgroups::KUBEPODS).await?;
    Ok(Cgroups { processes: Hierarchies::mounted()?.read(&tops)?, slices })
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
    let described = async { Cri::new(&socket)?.describe().await };
    let (runtime, sandboxes) = tokio::join!(described, listed);
    match sandboxes {
        Err(error) if !had_pods && (error.is_not_cri() || !socket.path().exists()) => {
            (Fact::Absent, Fact::Absent)
        }
        sandboxes => (Fact::from_result(runtime), Fact::from_result(sandboxes)),
    }
}

/// Asked once, before the journal has them. They are only further evidence, so any failure is fine.
async fn pod_subnets(stored: &Stored) -> Vec<IpNet> {
    let ask = async {
        let name = this_host::kubelets_name()?;
        let api = probing_api(&ApiAccess::file(paths::KUBELET_CONF)).await.ok()?;
        let (node, map) = tokio::join!(nodes::get(&api, &name), nodes::kubeadm_config(&api));
        let config = map.ok().and_then(|map| nodes::cluster_config(&map, DEFAULT_BIND_PORT).ok());
        let of_node = node.ok().flatten().map(|node| node.pod_subnets);
        let of_cluster = config.map(|config| config.networking.pod_subnets);
        Some(of_node.into_iter().chain(of_cluster).flatten().collect())
    };
    if Evidence::saved(stored).is_some() { Vec::new() } else { ask.await.unwrap_or_default() }
}

async fn member(
    stacked: &StackedEtcd,
    is_open: bool,
    admin: &Path,
    lease: Option<LeaseId>,
) -> Result<DepartureFacts, Problem> {
    let on_disk = stacked.data_dir.as_deref().map(etcd::read_data_dir).transpose()?.flatten();
    let mut facts = DepartureFacts { on_disk, ..DepartureFacts::default() };
    if !is_open {
        return Ok(facts);
    }
    facts.endpoint = super::server_of(admin);
    let is_enough = |status: &_| {
        let status = Fact::Known(Clone::clone(status));
        reset::may_leave(stacked, &DepartureFacts { status, ..facts.clone() })
    };
    let ask =
        async || status_until(&Etcd::new(&facts.access(stacked)).await?, lease, is_enough).await;
    // Either cluster might answer, and this member must leave neither.
    let status = match split_brain::through(facts.endpoint.clone()).await {
        Some(split) if !split.is_current() => Fact::Unknown(split.problem().summary),
        _ => Fact::from_result(ask().await),
    };
    Ok(DepartureFacts { status, ..facts })
}

/// Whether this host's API server is the only ready one, and else the others.
async fn api_servers(kubeconfig: &Path) -> Option<(bool, Option<ApiServers>)> {
    let (named, own) = (ApiAccess::file(kubeconfig), admin::local_api()?);
    let at = |address: SocketAddr| named.clone().at(address);
    let (api, is_own_ready) = match ready_api(&at(own)).await {
        Ok(api) => (api, true),
        Err(_) => (ready_api(&named).await.ok()?, false),
    };
    let others = admin::api_servers(&api).await.ok()?.into_iter().filter(|it| it.ip() != own.ip());
    let probe = async |address| ready_api(&at(address)).await.ok().map(|_| address);
    let ready: Vec<_> = gather(others.map(probe)).await;
    // The manifest of a host whose address has changed may name another control plane's.
    let is_own = network::addresses().await.is_ok_and(|all| all.contains(&own.ip()));
    let servers = ready.first().filter(|_| is_own).map(|first| ApiServers {
        own: own.ip(),
        ready: ready.iter().map(SocketAddr::ip).collect(),
        access: at(*first),
    });
    Some((is_own_ready && ready.is_empty(), servers))
}
