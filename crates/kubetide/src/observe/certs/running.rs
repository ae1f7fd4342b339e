//! What runs with this host's certificates.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use futures::future::{OptionFuture, join_all};
use jiff::Timestamp;
use kubetide_core::agent::CREDENTIAL;
use kubetide_core::etcd::{EtcdUrl, Survey};
use kubetide_core::facts::{ContainerId, Node};
use kubetide_core::names::{CaPin, CriSocket, NodeName};
use kubetide_core::planner::renew::{
    AgentFacts, ContainerState, KubeletFacts, PodFacts, Renewable, Running,
};
use kubetide_core::planner::reset::{EtcdFacts, StackedEtcd};
use kubetide_core::render::kubelet;
use kubetide_core::render::manifests::{Component, StaticPod};
use kubetide_core::render::objects::ObjectRef;
use kubetide_core::state::SavedFile;
use kubetide_core::step::{ApiAccess, EtcdAccess, RolloutStep, Step};
use kubetide_core::{Fact, Problem, Secret, paths};
use kubetide_drivers::api::Api;
use kubetide_drivers::cri::Cri;
use kubetide_drivers::etcd::{self, Etcd, LeaseId};
use kubetide_drivers::{accounts, files, pki, systemd};

use crate::execute::Executor;
use crate::observe::etcd::survey_until;
use crate::observe::{GLANCE, admin, agent, ready_api, this_host};

/// The container in which each of the control plane's components runs.
pub type Containers = BTreeMap<Component, ContainerId>;

pub async fn containers() -> Result<Containers, Problem> {
    containers_at(&this_host::usual_layout().await?.0.socket()).await
}

pub async fn is_kubelet_down() -> Result<bool, Problem> {
    Ok(systemd::kubelet_vitals(Timestamp::now(), false).await?.is_down)
}

/// `outdated` are the containers that ran before the renewal; until it is done, all are.
pub async fn observe(
    outdated: Option<&Containers>,
    executor: &Executor<'_>,
) -> Result<Running, Problem> {
    let (layout, clues) = this_host::usual_layout().await?;
    let name = this_host::name().await?;
    let (socket, api, stacked) = (layout.socket(), admin::local_api(), layout.stacked_etcd());
    let data_dir = stacked.and_then(|etcd| etcd.data_dir.as_deref());
    let on_disk = data_dir.map(etcd::read_data_dir).transpose()?.flatten();
    let members = on_disk.as_ref().and_then(|disk| disk.members.as_ref());
    let is_only_member = members.is_some_and(|members| members.len() == 1);
    // It takes a few seconds if etcd has just started, and the rest should be seen after that.
    let known = EtcdFacts { on_disk, ..EtcdFacts::default() };
    let etcd = OptionFuture::from(stacked.map(|it| survey(it, known, executor.lease()))).await;

    let running = containers_at(&socket).await?;
    let state = |component| match running.get(&component) {
        None => ContainerState::Down,
        Some(id) if outdated.is_none_or(|old| old.get(&component) == Some(id)) => {
            ContainerState::Outdated
        }
        Some(_) => ContainerState::Fresh,
    };
    let pods = join_all(Component::ALL.map(|component| pod(component, state(component), api)));
    let (pods, node, agent, is_down) = tokio::join!(
        pods,
        node(&name, api),
        OptionFuture::from(api.map(agents)),
        is_kubelet_down()
    );
    let pods = pods.into_iter().filter_map(Result::transpose).collect::<Result<_, _>>()?;
    let config = files::read_optional(clues.kubelet_config_file())?;
    let has_restarted = |to_report: bool| {
        executor.has_done(|step| {
            matches!(step, Step::Rollout(RolloutStep::RestartKubelet { node, .. }) if node.is_some() || !to_report)
        })
    };
    Ok(Running {
        kubelet: KubeletFacts {
            is_down: is_down?,
            health_url: config.as_deref().and_then(kubelet::health_url_in),
            was_restarted: has_restarted(false),
            has_reported: has_restarted(true),
        },
        served: served(api, &pods).await,
        etcd: etcd.flatten(),
        etcd_peer_urls: stacked.map(|etcd| etcd.peer_urls.clone()).unwrap_or_default(),
        agent: agent.unwrap_or_default(),
        name,
        socket,
        pods,
        is_only_member,
        api,
        node,
    })
}

async fn containers_at(socket: &CriSocket) -> Result<Containers, Problem> {
    let runs = Cri::new(socket)?.component_runs().await?.into_iter();
    Ok(runs.filter(|run| run.exit.is_none()).map(|run| (run.component, run.id)).collect())
}

async fn survey(
    stacked: &StackedEtcd,
    known: EtcdFacts,
    lease: Option<LeaseId>,
) -> Option<(EtcdAccess, Survey)> {
    let etcd = Etcd::new(&stacked.access(&known)).await.ok()?;
    let is_whole = |survey: &Survey| survey.voters().all(|probed| probed.is_healthy_voter());
    let survey = survey_until(&etcd, lease, is_whole).await.ok()?;
    Some((stacked.access(&EtcdFacts { survey: Fact::Known(survey.clone()), ..known }), survey))
}

async fn pod(
    component: Component,
    container: ContainerState,
    api: Option<SocketAddr>,
) -> Result<Option<(Component, PodFacts)>, Problem> {
    let path = component.manifest_path();
    let Some((text, owner)) = files::read_optional(&path)?.zip(accounts::owner(&path)?) else {
        return Ok(None);
    };
    let manifest = StaticPod::parse(&text).map_err(|problem| problem.of(path.display()))?;
    let is_healthy = match (manifest.probe_url(), api) {
        (Some(url), _) => Some(Api::unverified(&url)?.within(GLANCE).text(&url).await.is_ok()),
        (None, Some(api)) if component == Component::ApiServer => {
            Some(ready_api(&as_admin(api)).await.is_ok())
        }
        (None, _) => None,
    };
    let file = SavedFile { mode: owner.mode, contents: Secret::new(text) };
    Ok(Some((component, PodFacts { file, manifest, container, is_healthy })))
}

async fn served(
    api: Option<SocketAddr>,
    pods: &BTreeMap<Component, PodFacts>,
) -> BTreeMap<Renewable, (SocketAddr, Option<CaPin>)> {
    let listener = |flag| {
        let urls = pods.get(&Component::Etcd)?.manifest.flag(flag)?;
        EtcdUrl::list(urls).find_map(|url| url.0.strip_prefix("https://")?.parse().ok())
    };
    let servers = [
        (Renewable::API_SERVER, api),
        (Renewable::ETCD_SERVER, listener("listen-client-urls")),
        (Renewable::ETCD_PEER, listener("listen-peer-urls")),
    ];
    let ask = async |(which, server): (Renewable, Option<SocketAddr>)| {
        let key = pki::served_certificate(server?, GLANCE).await.map(|it| it.pin);
        Some((which, (server?, key)))
    };
    join_all(servers.map(ask)).await.into_iter().flatten().collect()
}

fn as_admin(api: SocketAddr) -> ApiAccess {
    ApiAccess::file(paths::ADMIN_CONF).at(api)
}

/// The API is often down, so it is asked once and briefly.
async fn node(name: &NodeName, api: Option<SocketAddr>) -> Option<Node> {
    let access = api.map_or_else(|| ApiAccess::file(paths::KUBELET_CONF), as_admin);
    let api = Api::connect(&access).await.ok()?.within(GLANCE);
    Node::from_object(&api.get(&ObjectRef::node(name)).await.ok()??)
}

async fn agents(api: SocketAddr) -> AgentFacts {
    let read =
        async |access: ApiAccess| agent::lease(&Api::connect(&access).await?.within(GLANCE)).await;
    let (as_agent, lease) = tokio::join!(read(ApiAccess::file(CREDENTIAL)), read(as_admin(api)));
    let is_turned_down = lease.is_ok() && as_agent.is_err_and(|error| error.is(401));
    let lease = lease.ok().flatten();
    let ask = async |api| ready_api(&as_admin(api)).await.ok().map(|_| api);
    let ready = join_all(lease.iter().flat_map(|it| &it.roster).map(|entry| ask(entry.api))).await;
    AgentFacts { ready_apis: ready.into_iter().flatten().collect(), lease, is_turned_down }
}
