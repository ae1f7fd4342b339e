//! The facts that a node's upgrade is planned from.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use futures::future::{OptionFuture, join_all, try_join_all};
use jiff::Timestamp;
use kubetide_core::config::{ComponentConfig, DEFAULT_BIND_PORT};
use kubetide_core::etcd::{Probed, Survey};
use kubetide_core::facts::Node;
use kubetide_core::names::{CriSocket, ImageRef, NodeName};
use kubetide_core::planner::reset::{self, StackedEtcd};
use kubetide_core::planner::upgrade::{self, ClusterFacts, EtcdFacts, Upgrade, UpgradeFacts};
use kubetide_core::render::manifests::Component;
use kubetide_core::render::objects::{KUBELET_CONFIG, Kind, ObjectRef};
use kubetide_core::state::upgrade::Attempt;
use kubetide_core::state::{Rollout, UPGRADE};
use kubetide_core::step::{
    ApiAccess, ClusterStep, EtcdAccess, EtcdCredential, PodStep, Step, UpgradeStep,
};
use kubetide_core::version::KubernetesVersion;
use kubetide_core::{Fact, Problem, Secret, paths};
use kubetide_drivers::api::Api;
use kubetide_drivers::cri::Cri;
use kubetide_drivers::etcd::{self, Etcd, LeaseId};
use kubetide_drivers::{accounts, files, machine, state};

use super::etcd::{Versions, survey_until};
use super::reconfigure::saved;
use super::{GLANCE, admin, agent, backup, certs, nodes, patiently, static_pods, this_host};
use crate::failure::Failure;

/// None if kubeadm has reset the host since.
pub fn attempt() -> Result<Option<Attempt>, Problem> {
    let stored = state::read::<Attempt>(UPGRADE)?;
    Ok(stored.filter(|it| it.kubelet_keys_created == super::kubelet_keys_created()))
}

/// `done` is what this run has carried out, and `lease` that of etcd's lock if it holds that.
pub async fn observe(
    upgrade: &Upgrade,
    kubeconfig: Option<&Path>,
    done: &[Step],
    lease: Option<LeaseId>,
) -> Result<UpgradeFacts, Failure> {
    let Some((name, ca_file)) = this_host::identity().await? else {
        let problem = Problem::new("this host is in no cluster");
        return Err(Failure::refused(problem.next("run this on a node, or: kubetide join")));
    };
    let (layout, _) = this_host::layout(&super::stored(&ca_file)?.0).await?;
    let (api, attempt) = (admin::local_api(), attempt()?);
    if api.is_none() && files::exists(&Component::ApiServer.manifest_path())? {
        let path = Component::ApiServer.manifest_path();
        let problem = Problem::new("it does not say at which address the API server is")
            .next("mend it, or write it again: kubetide init phase control-plane apiserver");
        return Err(Failure::refused(problem.of(path.display())));
    }
    let usual = if api.is_some() { paths::ADMIN_CONF } else { paths::KUBELET_CONF };
    let file = ApiAccess::file(kubeconfig.unwrap_or(Path::new(usual)));
    let access = ApiAccess { server: api.map(Into::into), ..file };
    let socket = layout.socket();
    let (cluster, etcd, pods, kubelet, machine, profile) = tokio::join!(
        cluster(&access, api, &name, attempt.is_some()),
        OptionFuture::from(layout.stacked_etcd().map(|stacked| member(stacked, lease))),
        running_pods(&socket),
        super::kubelet_unit(),
        machine::observe(Fact::Absent),
        machine::profile()
    );
    let mut facts = UpgradeFacts {
        now: Timestamp::now(),
        name,
        socket,
        api,
        access,
        kubelet_keys_created: super::kubelet_keys_created(),
        attempt,
        has_begun: done.iter().any(|step| matches!(step, Step::Upgrade(UpgradeStep::Begin(_)))),
        is_reconfiguring: super::reconfigure::rollout()?.as_ref().is_some_and(Rollout::is_on_trial),
        files: BTreeMap::new(),
        kubelet,
        profile,
        accounts: accounts::observe()?,
        has_agent: agent::is_installed()?,
        has_ca_key: files::exists(&ca_file.with_extension("key"))?,
        has_cgroup_v1: machine.has_cgroup_v1,
        // A worker's upgrade only writes files, and is often run with the runtime stopped.
        pods: if api.is_some() { pods? } else { BTreeMap::new() },
        images: Default::default(),
        pulled: done.iter().filter_map(pulled_image).cloned().collect(),
        patched: done.iter().flat_map(patched_objects).collect(),
        certificates: Default::default(),
        backup: Fact::Absent,
        etcd: etcd.transpose()?,
        cluster: Fact::from_result(cluster.map_err(|problem| problem.summary)),
    };
    let kubelet_files = [
        paths::KUBELET_CONFIG,
        paths::KUBELET_INSTANCE_CONFIG,
        paths::KUBELET_FLAGS,
        paths::KUBELET_CONF,
    ];
    let manifests = Component::ALL.map(Component::manifest_path);
    for path in kubelet_files.map(PathBuf::from).iter().chain(&manifests) {
        facts.files.extend(saved(path)?);
    }
    if api.is_some() {
        add_control_plane(upgrade, &mut facts).await?;
    }
    Ok(facts)
}

async fn running_pods(socket: &CriSocket) -> Result<BTreeMap<Component, String>, Problem> {
    let (cri, mut pods) = (Cri::new(socket)?, BTreeMap::new());
    for component in Component::ALL {
        let running = static_pods::running(&cri, component).await?;
        pods.extend(running.into_iter().filter(|it| !it.is_stand_in).map(|it| (component, it.pod)));
    }
    Ok(pods)
}

fn patched_objects(step: &Step) -> Vec<ObjectRef> {
    match step {
        Step::Cluster(_, ClusterStep::Patch { patches, .. }) => {
            patches.iter().map(|(object, _)| object.clone()).collect()
        }
        _ => Vec::new(),
    }
}

fn pulled_image(step: &Step) -> Option<&ImageRef> {
    match step {
        Step::Pods(PodStep::Pull { image, .. }) => Some(image),
        _ => None,
    }
}

async fn add_control_plane(upgrade: &Upgrade, facts: &mut UpgradeFacts) -> Result<(), Problem> {
    let renewal = facts.attempt.as_ref().and_then(|attempt| attempt.renewal.as_ref());
    let dir = (renewal.map(|renewal| &renewal.certificates_dir))
        .or(facts.cluster.known().map(|live| &live.config.certificates_dir));
    facts.certificates = dir.map(|dir| certs::inventory(dir)).transpose()?.unwrap_or_default();
    if facts.attempt.is_some() {
        return Ok(());
    }
    let wanted = upgrade::objects_of_interest(upgrade, facts);
    if let Fact::Known(live) = &mut facts.cluster {
        let api = Api::connect(&live.api).await?;
        let found = patiently(async || try_join_all(wanted.iter().map(|it| api.get(it))).await);
        let found = wanted.iter().cloned().zip(found.await?);
        live.objects = found.filter_map(|(reference, object)| Some((reference, object?))).collect();
    }
    let (cri, images) = (Cri::new(&facts.socket)?, upgrade::needed_images(upgrade, facts));
    if !images.is_empty() {
        facts.backup = Fact::from_result(backup::sources().await.map_err(|it| it.summary));
    }
    for image in images {
        if cri.has_image(&image).await? {
            facts.images.insert(image);
        }
    }
    Ok(())
}

/// In the middle of an attempt the API may well be down, and is not waited for.
async fn cluster(
    access: &ApiAccess,
    own: Option<SocketAddr>,
    name: &NodeName,
    is_midway: bool,
) -> Result<ClusterFacts, Problem> {
    let api = Api::connect(access).await?;
    if is_midway {
        api.clone().within(GLANCE).text("/readyz").await?;
    }
    let kubelet = ObjectRef::system(Kind::ConfigMap, KUBELET_CONFIG);
    let read = async || tokio::try_join!(nodes::kubeadm_config(&api), api.get(&kubelet));
    let (map, kubelet_map) = patiently(read).await?;
    let text = kubelet_map.as_ref().and_then(|map| map["data"]["kubelet"].as_str());
    let mut facts = ClusterFacts {
        api: access.clone(),
        config: nodes::cluster_config(&map, own.map_or(DEFAULT_BIND_PORT, |api| api.port()))?,
        kubelet: ComponentConfig::from_stored(text.unwrap_or_default())
            .map_err(|problem| problem.of(&kubelet))?,
        nodes: Vec::new(),
        servers: BTreeMap::new(),
        objects: BTreeMap::new(),
        agents: None,
    };
    let Some(own) = own else {
        facts.nodes.extend(super::node(access, name).await.known().cloned());
        return Ok(facts);
    };
    let all = Kind::Node.collection_path(None);
    let read = async || {
        let nodes = api.list_as(&all, Node::from_object);
        tokio::try_join!(nodes, admin::api_servers(&api), agent::lease(&api))
    };
    let mut servers;
    (facts.nodes, servers, facts.agents) = patiently(read).await?;
    servers.insert(own);
    let ask =
        async |address| (address, Fact::from_result(version(access.clone().at(address)).await));
    facts.servers = join_all(servers.into_iter().map(ask)).await.into_iter().collect();
    Ok(facts)
}

async fn version(access: ApiAccess) -> Result<KubernetesVersion, Problem> {
    let reply = Api::connect(&access).await?.within(GLANCE).get_at("/version").await?;
    reply.unwrap_or_default()["gitVersion"].as_str().unwrap_or_default().parse()
}

async fn member(stacked: &StackedEtcd, lease: Option<LeaseId>) -> Result<EtcdFacts, Problem> {
    let data_dir = stacked.data_dir.as_deref();
    let on_disk = data_dir.map(etcd::read_data_dir).transpose()?.flatten();
    let own = on_disk.as_ref().and_then(|disk| disk.identity).map(|identity| identity.member);
    let access = stacked.access(&reset::EtcdFacts { on_disk, ..Default::default() });
    let is_well = |survey: &Survey| survey.voters().all(Probed::is_healthy_voter);
    let survey = async { survey_until(&Etcd::new(&access).await?, lease, is_well).await };
    let survey = Fact::from_result(survey.await);
    let members = survey.known().into_iter().flat_map(|survey| &survey.members);
    let ask = async |probed: &Probed| {
        Some((probed.member.id, versions(&access, &probed.member.client_urls.first()?.0).await?))
    };
    let answers = Vec::from_iter(join_all(members.map(ask)).await.into_iter().flatten());
    let agreed = answers.iter().filter_map(|(_, said)| said.cluster.clone());
    Ok(EtcdFacts {
        own,
        cluster_version: agreed.chain(data_dir.and_then(etcd::read_cluster_version)).max(),
        versions: answers.into_iter().map(|(id, said)| (id, said.server)).collect(),
        access,
        survey,
    })
}

async fn versions(access: &EtcdAccess, url: &str) -> Option<Versions> {
    let EtcdCredential::Files { ca, client } = &access.credential else { return None };
    let [ca, certificate, key] =
        [ca, &client.certificate, &client.key].map(|it| files::read(it).ok());
    super::etcd::versions(url, &ca?, &certificate?, Secret::new(key?)).await.ok()
}
