//! This host as a node: what every restart is planned from.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use kubetide_core::agent::lease::Lease;
use kubetide_core::config::ResetConfig;
use kubetide_core::etcd::{EtcdUrl, LocalMember, MemberStatus, Probed};
use kubetide_core::facts::StaticPod;
use kubetide_core::kube::{ApiAccess, Component, CriSocket, paths};
use kubetide_core::node::{NodeFacts, RunningPod};
use kubetide_core::planner::setup::existing::Existing;
use kubetide_core::state::SavedFile;
use kubetide_core::state::layout::{Layout, StackedEtcd};
use kubetide_core::step::{RolloutStep, Step};
use kubetide_core::{Fact, Problem, Secret};
use kubetide_drivers::api::Api;
use kubetide_drivers::cri::{Cri, CriError};
use kubetide_drivers::etcd::{self, Etcd, LeaseId};
use kubetide_drivers::{files, machine, systemd};

use super::etcd::{SHORT_TIMEOUT, status_until};
use super::{
    PROBE_TIMEOUT, admin, agent, gather, nodes, probing_api, ready_api, static_pods, this_host,
};
use crate::execute::Executor;

/// `lease` is that of the cluster's lock, if this run holds it. The API is often down, so it is
/// asked once and briefly. `socket` serves only if the host does not say which runtime it uses.
pub async fn observe(
    socket: Option<&CriSocket>,
    lease: Option<LeaseId>,
) -> Result<NodeFacts, Problem> {
    let (stored, _) = super::usual_stored()?;
    // A phase may run in an image build, where there is no systemd.
    let kubelet_args = systemd::command_line(systemd::KUBELET).await.unwrap_or_default();
    let mut layout_facts = this_host::read_layout_facts(&stored, kubelet_args)?;
    if let Some(socket) = socket {
        layout_facts.sockets = vec![socket.clone()];
    }
    let layout = Layout::locate(&ResetConfig::default(), &stored, &layout_facts)?;
    let name = this_host::name().await.or_else(|_| machine::hostname().parse())?;
    let mut node = NodeFacts {
        kubelet_config: layout_facts.kubelet_config_file().into(),
        kubelet_keys_created: super::kubelet_keys_created(),
        has_agent: agent::is_installed()?,
        ..NodeFacts::new(name, layout.socket(), admin::local_api())
    };
    let kubelets = [
        paths::KUBELET_CONFIG,
        paths::KUBELET_INSTANCE_CONFIG,
        paths::KUBELET_FLAGS,
        paths::KUBELET_CONF,
    ];
    let manifests = Component::ALL.map(Component::manifest_path);
    for path in kubelets.map(PathBuf::from).iter().chain(&manifests).chain([&node.kubelet_config]) {
        node.files.extend(saved(path)?);
    }
    // It takes a few seconds if etcd has just started, and the rest should be seen after that.
    let member = member(&node, layout.stacked_etcd(), lease).await?;
    let object = async { nodes::get(&probing_api(&node.access).await?, &node.name).await };
    let (kubelet, pods, healthy, object, agents, working_clients) = tokio::join!(
        super::kubelet_unit(),
        pods(&node.socket),
        probe(&node),
        object,
        agents(&node),
        super::api_clients::working(node.api, &node.name)
    );
    let fails_probe = healthy.get(&Component::Etcd) == Some(&false);
    let (agents, ready_apis) = agents.unzip();
    Ok(NodeFacts {
        etcd: member.map(|member| LocalMember { fails_probe, ..member }),
        pods: Fact::from_result(pods),
        object: Fact::from_lookup(object),
        ready_apis: ready_apis.unwrap_or_default(),
        kubelet,
        healthy,
        working_clients,
        agents,
        ..node
    })
}

/// Remembers the manifests that `init`, `join` or a phase found when it began.
#[derive(Default)]
pub struct FirstManifests(OnceCell<(Timestamp, BTreeMap<Component, SavedFile>)>);

impl FirstManifests {
    pub async fn observe(
        &self,
        socket: &CriSocket,
        executor: &Executor<'_>,
    ) -> Result<Option<Existing>, Problem> {
        let read =
            |component: Component| Some((component, saved(&component.manifest_path()).ok()??.1));
        let first = || (Timestamp::now(), Component::ALL.into_iter().filter_map(read).collect());
        let (since, manifests) = self.0.get_or_init(first).clone();
        if manifests.is_empty() {
            return Ok(None);
        }
        let has_restarted =
            executor.has_done(|it| matches!(it, Step::Rollout(RolloutStep::ParkPod { .. })));
        let node = observe(Some(socket), executor.lease()).await?;
        let dir = static_pods::manifest(Component::Etcd).and_then(|pod| data_dir(&pod));
        let has_data = dir.is_none_or(|dir| dir.join("member").exists());
        Ok(Some(Existing { node, since, manifests, has_restarted, has_data }))
    }
}

pub(super) fn saved(path: &Path) -> Result<Option<(PathBuf, SavedFile)>, Problem> {
    let mode = std::fs::metadata(path).map_or(0o600, |it| it.permissions().mode() & 0o777);
    let text = files::read_optional(path)?;
    Ok(text.map(|text| (path.into(), SavedFile { mode, contents: Secret::new(text) })))
}

pub async fn pods(socket: &CriSocket) -> Result<BTreeMap<Component, RunningPod>, CriError> {
    let running = static_pods::running(&Cri::new(socket)?).await?.into_iter();
    Ok(running.map(|it| (it.component, it.pod)).collect())
}

/// The hosts of an external etcd have a member too, which no API server there uses.
async fn member(
    node: &NodeFacts,
    stacked: Option<&StackedEtcd>,
    lease: Option<LeaseId>,
) -> Result<Option<LocalMember>, Problem> {
    let standalone = || {
        let pod = node.manifest(Component::Etcd)?.pod()?;
        Some(StackedEtcd {
            data_dir: data_dir(&pod),
            pki_dir: Path::new(pod.flag("trusted-ca-file")?).ancestors().nth(2)?.into(),
            peer_urls: EtcdUrl::list(pod.flag("initial-advertise-peer-urls")?).collect(),
            hints: EtcdUrl::list(pod.flag("advertise-client-urls")?).collect(),
        })
    };
    let Some(local) = stacked.cloned().or_else(standalone) else { return Ok(None) };
    let on_disk = local.data_dir.as_deref().map(etcd::read_data_dir).transpose()?.flatten();
    let mut has_alarm = false;
    let ask = async {
        let etcd = Etcd::new(&local.access(on_disk.as_ref(), None)).await?;
        let is_whole = |status: &MemberStatus| status.voters().all(Probed::is_healthy_voter);
        let status = status_until(&etcd, lease, is_whole).await?;
        has_alarm =
            etcd.stats(&status, SHORT_TIMEOUT).await.values().any(|it| !it.alarms.is_empty());
        Ok::<_, etcd::EtcdError>(status)
    };
    let status = Fact::from_result(ask.await);
    let by_url = || local.peer_urls.iter().find_map(|url| status.known()?.with_peer_url(url));
    // After a restore by hand, the usual directory may still hold an earlier member.
    let own = by_url().map(|it| it.member.id).or_else(|| Some(on_disk.as_ref()?.identity?.member));
    let members = on_disk.as_ref().and_then(|disk| disk.members.as_ref());
    let is_only_member = members.is_some_and(|members| members.len() == 1);
    Ok(Some(LocalMember {
        is_only_member,
        has_alarm,
        ..LocalMember::new(local.access(on_disk.as_ref(), status.known()), own, status)
    }))
}

fn data_dir(etcd: &StaticPod) -> Option<PathBuf> {
    let [(_, dir), ..] = etcd.data_places();
    dir.map(PathBuf::from)
}

async fn probe(node: &NodeFacts) -> BTreeMap<Component, bool> {
    let ask = async |component| {
        let pod = node.manifest(component)?.pod()?;
        let is_healthy = match pod.probe_url() {
            Some(url) => Api::unverified(&url).ok()?.within(PROBE_TIMEOUT).text(&url).await.is_ok(),
            None if component == Component::ApiServer => ready_api(&node.access).await.is_ok(),
            None => return None,
        };
        Some((component, is_healthy))
    };
    gather(Component::ALL.into_iter().map(ask)).await
}

async fn agents(node: &NodeFacts) -> Option<(Lease, BTreeSet<IpAddr>)> {
    node.api?;
    let lease = agent::lease(&probing_api(&node.access).await.ok()?).await.ok()??;
    let ready = ready_apis(&node.access, &lease).await;
    Some((lease, ready))
}

/// Of the agents' API servers, those that are ready.
pub async fn ready_apis(access: &ApiAccess, lease: &Lease) -> BTreeSet<IpAddr> {
    let ask = async |api: std::net::SocketAddr| {
        ready_api(&access.clone().at(api)).await.ok().map(|_| api.ip())
    };
    gather(lease.roster.iter().map(|entry| ask(entry.api))).await
}
