//! The facts that a node's upgrade is planned from.

use std::collections::BTreeMap;
use std::path::Path;

use futures::future::{join_all, try_join_all};
use jiff::Timestamp;
use kubetide_core::config::{ComponentConfig, DEFAULT_BIND_PORT};
use kubetide_core::engine::Failure;
use kubetide_core::etcd::{EtcdAccess, EtcdCredential, LocalMember, Probed};
use kubetide_core::facts::Node;
use kubetide_core::kube::{
    ApiAccess, ApiCredential, Component, ImageRef, Kind, KubernetesVersion, ObjectRef,
};
use kubetide_core::node::NodeFacts;
use kubetide_core::planner::backup::admit;
use kubetide_core::planner::upgrade::{self, Upgrade, UpgradeCluster, UpgradeFacts};
use kubetide_core::render::objects::KUBELET_CONFIG;
use kubetide_core::step::{BackupStep, ClusterStep, PodStep, StateStep, Step};
use kubetide_core::{Code, Fact, Problem, Secret, problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::cri::Cri;
use kubetide_drivers::etcd::{self, LeaseId};
use kubetide_drivers::{accounts, files, machine, systemd};

use super::etcd::Versions;
use super::{
    PROBE_TIMEOUT, admin, backup, certs, fact, gather, nodes, this_host, this_node, unfinished,
    with_retries,
};

/// `done` is what this run has carried out, and `lease` that of etcd's lock if it holds that.
pub async fn observe(
    upgrade: &Upgrade,
    kubeconfig: Option<&Path>,
    done: &[Step],
    lease: Option<LeaseId>,
) -> Result<UpgradeFacts, Failure> {
    let Some((_, ca_file)) = this_host::identity().await? else {
        let problem = problem!(WrongRole, "this host is not in a cluster");
        return Err(Failure::refused(problem.next("run this on a node, or: kubetide join")));
    };
    let (mut node, attempt) = (this_node::observe(None, lease).await?, unfinished::upgrade()?);
    let is_control_plane = node.api.is_some();
    if !is_control_plane && node.manifest(Component::ApiServer).is_some() {
        let path = Component::ApiServer.manifest_path();
        let problem = problem!(InvalidFile, "it does not say at which address the API server is")
            .next("fix it, or write it again: kubetide init phase control-plane apiserver");
        return Err(Failure::refused(problem.of(path.display())));
    }
    // A worker's upgrade only writes files, and is often run with the runtime stopped.
    if let Some(why) = node.pods.why_unknown().filter(|_| is_control_plane) {
        return Err(Problem::new(Code::RuntimeDown, why).into());
    }
    if let Some(path) = kubeconfig {
        node.access.credential = ApiCredential::File(path.into());
    }
    if let Some(member) = &mut node.etcd {
        add_versions(member).await?;
    }
    let (cluster, machine, profile) = tokio::join!(
        cluster(&node, attempt.is_some()),
        machine::observe(Fact::Absent),
        machine::profile()
    );
    let mut facts = UpgradeFacts {
        now: Timestamp::now(),
        node,
        attempt,
        has_begun: done.iter().any(|step| matches!(step, Step::State(StateStep::BeginUpgrade(_)))),
        profile,
        accounts: accounts::observe()?,
        has_ca_key: files::exists(&ca_file.with_extension("key"))?,
        has_cgroup_v1: machine.has_cgroup_v1,
        kubelet_args: systemd::command_line(systemd::KUBELET).await.unwrap_or_default(),
        images: Default::default(),
        pulled: done.iter().filter_map(pulled_image).cloned().collect(),
        patched: done.iter().flat_map(patched_objects).collect(),
        certificates: Default::default(),
        backup: Fact::Absent,
        cluster: fact(cluster),
    };
    if is_control_plane {
        add_control_plane(upgrade, &mut facts).await?;
    }
    Ok(facts)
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
        let found = with_retries(async || try_join_all(wanted.iter().map(|it| api.get(it))).await);
        let found = wanted.iter().cloned().zip(found.await?);
        live.objects = found.filter_map(|(reference, object)| Some((reference, object?))).collect();
    }
    let (cri, images) = (Cri::new(&facts.node.socket)?, upgrade::needed_images(upgrade, facts));
    if !images.is_empty() {
        let checked = async {
            let sources = backup::sources().await?;
            let first = kubetide_core::planner::backup::before_upgrade(&sources, facts.now)
                .into_iter()
                .next();
            if let Some(Step::Backup(BackupStep::Take(backup))) = first {
                admit(&backup, &backup::backup_conditions(&backup).await?.0)?;
            }
            Ok(sources)
        };
        facts.backup = fact(checked.await);
    }
    for image in images {
        if cri.has_image(&image).await? {
            facts.images.insert(image);
        }
    }
    Ok(())
}

/// In the middle of an attempt the API may well be down, and is not waited for.
async fn cluster(node: &NodeFacts, is_midway: bool) -> Result<UpgradeCluster, Problem> {
    let (access, own, name) = (&node.access, node.api, &node.name);
    let api = Api::connect(access).await?;
    if is_midway {
        api.clone().within(PROBE_TIMEOUT).text("/readyz").await?;
    }
    let kubelet = ObjectRef::system(Kind::ConfigMap, KUBELET_CONFIG);
    let read = async || tokio::try_join!(nodes::kubeadm_config(&api), api.get(&kubelet));
    let (map, kubelet_map) = with_retries(read).await?;
    let text = kubelet_map.as_ref().and_then(|map| map["data"]["kubelet"].as_str());
    let mut facts = UpgradeCluster {
        api: access.clone(),
        config: nodes::cluster_config(&map, own.map_or(DEFAULT_BIND_PORT, |api| api.port()))?,
        kubelet: ComponentConfig::from_stored(text.unwrap_or_default())
            .map_err(|problem| problem.of(&kubelet))?,
        nodes: Vec::new(),
        servers: BTreeMap::new(),
        objects: BTreeMap::new(),
    };
    let Some(own) = own else {
        facts.nodes.extend(super::node(access, name).await.known().cloned());
        return Ok(facts);
    };
    let all = Kind::Node.collection_path(None);
    let read =
        async || tokio::try_join!(api.list_as(&all, Node::from_object), admin::api_servers(&api));
    let mut servers;
    (facts.nodes, servers) = with_retries(read).await?;
    servers.insert(own);
    let ask =
        async |address| (address, Fact::from_result(version(access.clone().at(address)).await));
    facts.servers = join_all(servers.into_iter().map(ask)).await.into_iter().collect();
    Ok(facts)
}

async fn version(access: ApiAccess) -> Result<KubernetesVersion, Problem> {
    let reply = super::probing_api(&access).await?.get_at("/version").await?;
    reply.unwrap_or_default()["gitVersion"].as_str().unwrap_or_default().parse()
}

async fn add_versions(member: &mut LocalMember) -> Result<(), Problem> {
    let (access, data_dir) =
        (&member.access, this_host::member().await?.and_then(|it| it.data_dir));
    let members = member.status.known().into_iter().flat_map(|status| &status.members);
    let ask = async |probed: &Probed| {
        Some((probed.member.id, versions(access, &probed.member.client_urls.first()?.0).await?))
    };
    let answers: Vec<_> = gather(members.map(ask)).await;
    let agreed = answers.iter().filter_map(|(_, said)| said.cluster.clone());
    member.cluster_version =
        agreed.chain(data_dir.as_deref().and_then(etcd::read_cluster_version)).max();
    member.versions = answers.into_iter().map(|(id, said)| (id, said.server)).collect();
    Ok(())
}

async fn versions(access: &EtcdAccess, url: &str) -> Option<Versions> {
    let EtcdCredential::Files { ca, client } = &access.credential else { return None };
    let [ca, certificate, key] =
        [ca, &client.certificate, &client.key].map(|it| files::read(it).ok());
    super::etcd::versions(url, &ca?, &certificate?, Secret::new(key?)).await.ok()
}
