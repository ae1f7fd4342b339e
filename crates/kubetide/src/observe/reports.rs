//! What a host reports to a workstation about itself and its cluster.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::path::PathBuf;

use futures::future::OptionFuture;
use kubetide_core::config::hosts::Role;
use kubetide_core::config::{DEFAULT_BIND_PORT, LiveConfig};
use kubetide_core::etcd::AlarmKind;
use kubetide_core::etcd::Health;
use kubetide_core::facts::{Budget, Node};
use kubetide_core::fleet::objects::{self, Manifest};
use kubetide_core::fleet::{ClusterReport, HostReport, MemberReport, NodeReport, Stage};
use kubetide_core::kube::Checksum;
use kubetide_core::kube::PROXY_RULES_ANNOTATION;
use kubetide_core::kube::REBOOT_ANNOTATION;
use kubetide_core::kube::{
    Component, HostPort, Kind, KubernetesVersion, NodeName, ObjectRef, PENDING_ANNOTATION,
    UPGRADING_ANNOTATION, paths,
};
use kubetide_core::planner::agent::local_endpoint::is_switched;
use kubetide_core::planner::endpoint::Objects;
use kubetide_core::planner::remove;
use kubetide_core::render::objects::KUBELET_CONFIG;
use kubetide_core::render::objects::applied;
use kubetide_core::render::timer;
use kubetide_core::step::Overrides;
use kubetide_core::{Code, Fact, Problem, Refusal, problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::systemd;
use kubetide_drivers::{files, install, machine, network, pki, state};

use super::cluster_view::ClusterObserver;
use super::local_endpoint;
use super::{
    PROBE_TIMEOUT, admin, agent, listed_objects, nodes, static_pods, this_host, with_retries,
};
use crate::output::Progress;

pub async fn host() -> Result<HostReport, Problem> {
    let identity = this_host::identity().await?;
    let ca_file = identity.as_ref().map_or(Path::new(paths::DEFAULT_CA_CERT), |(_, file)| file);
    let (stored, marks) = super::stored(ca_file)?;
    let record = stored.record.as_ref();
    let records = super::unfinished::records().await?;
    let stage = Stage::of(&stored, &marks);
    let (addresses, default_address, status) =
        tokio::join!(network::addresses(), network::default_address(), agent::status());
    let is_outside = matches!(stage, Stage::Blank | Stage::Resetting);
    let kubelet = if is_outside { machine::kubelet_version().await } else { Fact::Absent };
    let manifests = Component::ALL
        .into_iter()
        .filter_map(|it| Some((it, static_pods::manifest(it)?)))
        .collect();
    let layout = if stage == Stage::Member { this_host::layout(&stored).await.ok() } else { None };
    let (cri_socket, kubelet_args) =
        layout.map(|(layout, facts)| (layout.cri_socket, facts.kubelet_args)).unwrap_or_default();
    let registration = |(field, value): (&String, &String)| {
        Some((field.split_once(".nodeRegistration.")?.1.into(), value.clone()))
    };
    Ok(HostReport {
        shared_files: super::drift::shared_files(&manifests),
        registered_with: record.map(|it| it.settings.iter().filter_map(registration).collect()),
        manifests,
        kubelet_args,
        cri_socket,
        kubelet_version: kubelet.known().cloned(),
        api_version: version_of(Component::ApiServer),
        etcd_version: version_of(Component::Etcd),
        has_binary: false,
        programs: state::unless_damaged(install::record())?.unwrap_or_default().programs,
        architecture: machine::architecture(),
        addresses: addresses?.into_iter().collect(),
        default_address: default_address?,
        stage,
        name: identity.as_ref().map(|(name, _)| name.clone()),
        ca: marks.ca.into_iter().chain(record.and_then(|record| record.cluster.clone())).collect(),
        is_control_plane: marks.has_manifests || record.is_some_and(|it| it.address.is_some()),
        has_admin_conf: files::exists(paths::ADMIN_CONF.as_ref())?,
        server: super::server_of(paths::KUBELET_CONF.as_ref()),
        agent: status.ok().map(|status| status.settings),
        unfinished: records.unfinished(),
        lacks_timer: !systemd::unit(timer::TIMER)
            .await?
            .is_some_and(|unit| unit.active && unit.enabled),
        balancer: OptionFuture::from(local_endpoint::is_installed().then(local_endpoint::probe))
            .await
            .map(|it| it.is_ok()),
        rollout: records.rollout,
        rotation: super::unfinished::rotation()?,
        is_moving: super::unfinished::moving()?.is_some(),
        boot_id: machine::boot().map(|it| it.id),
    })
}

/// A file that cannot be read is left out, and so counts as differing.
pub fn stamps(paths: &[PathBuf]) -> BTreeMap<PathBuf, Checksum> {
    paths
        .iter()
        .filter_map(|path| super::this_node::saved(path).ok()?)
        .map(|(path, file)| (path, file.stamp()))
        .collect()
}

fn version_of(component: Component) -> Option<KubernetesVersion> {
    static_pods::manifest(component)?.image_ref()?.version()
}

/// An API server's certificate has the Service's address first, and then the server's own. This is
/// only a hint: the host there is still verified by its SSH host key.
pub async fn trace(endpoint: &HostPort) -> Result<Vec<IpAddr>, Problem> {
    let addresses = super::resolve(endpoint).await;
    if let Some(why) = addresses.why_unknown() {
        return Err(problem!(
            EndpointUnresolved,
            "cannot tell whether a cluster is at {endpoint}: {why}"
        ));
    }
    let ask = async |address: &IpAddr| {
        let served =
            pki::served_certificate(SocketAddr::new(*address, endpoint.port), PROBE_TIMEOUT)
                .await?;
        let is_api = served.dns_names.iter().any(|name| name == "kubernetes.default");
        is_api.then(|| served.ips.get(1).copied().unwrap_or(*address))
    };
    Ok(super::gather(addresses.known().into_iter().flatten().map(ask)).await)
}

/// What does not block a drain is a warning, which the workstation shows with its plan.
pub async fn blockers(
    leaving: &[(NodeName, Overrides)],
    progress: &Progress,
) -> Result<Vec<Problem>, Problem> {
    let access = admin::access(paths::ADMIN_CONF.as_ref()).await?;
    let (api, mut problems) = (Api::connect(&access).await?, Vec::new());
    let budgets =
        with_retries(async || api.list_as(Budget::ALL, Budget::from_object).await).await?;
    for (name, overrides) in leaving {
        let Fact::Known(node) = super::node(&access, name).await else { continue };
        let pods = with_retries(async || nodes::traces(&api, name).await).await?.pods;
        match remove::check_pods(overrides, &node, &pods, &budgets) {
            Ok(warnings) => {
                warnings.iter().for_each(|it| progress.warn(&format!("on {name}, {it}")))
            }
            Err(Refusal(found)) => {
                problems.extend(found.into_iter().map(|problem| problem.of(name)))
            }
        }
    }
    Ok(problems)
}

pub async fn cluster(kubeconfig: &Path, objects: &[Manifest]) -> Result<ClusterReport, Problem> {
    let view = ClusterObserver::new(kubeconfig.into()).view(None).await;
    if let Some(split) = view.split_brain.as_ref().filter(|it| !it.is_current()) {
        return Err(split.problem());
    }
    if let Some(reason) = view.etcd.why_unknown().filter(|_| view.api.is_known()) {
        return Err(problem!(EtcdUnreachable, "cannot ask etcd: {reason}"));
    }
    let Fact::Known(known) = &view.api else {
        let why = view.api.why_unknown().unwrap_or("the API does not answer");
        return Err(Problem::new(Code::ApiDown, why));
    };
    let api = Api::connect(&known.access).await?;
    let get = async |object: &ObjectRef| Ok(api.get(object).await?.unwrap_or_default());
    let [kubeadm, _, proxy, _] = Objects::references();
    let kubelet = ObjectRef::system(Kind::ConfigMap, KUBELET_CONFIG);
    let departures = objects::departures_reference();
    let (kubeadm, kubelet, proxy, departures, due_objects) = with_retries(async || {
        let due = listed_objects::due(&api, objects);
        tokio::try_join!(get(&kubeadm), get(&kubelet), get(&proxy), get(&departures), due)
    })
    .await?;

    let any_server = admin::local_api().or(view.servers.keys().next().copied());
    let port = any_server.map_or(DEFAULT_BIND_PORT, |server| server.port());
    let config = nodes::cluster_config(&kubeadm, port)?;
    let ca = super::setup::ca_of(&super::read_kubeconfig(kubeconfig)?, kubeconfig)?;
    let members = view.etcd.known().into_iter().flat_map(|etcd| &etcd.status.members);
    Ok(ClusterReport {
        ca: ca.as_deref().map(pki::pins).transpose()?.unwrap_or_default(),
        port,
        stored: LiveConfig {
            cluster: config.to_document(),
            kubelet: nodes::document(&kubelet, "kubelet"),
        },
        proxy: nodes::document(&proxy, "config.conf"),
        proxy_uses_local_endpoint: Objects { proxy_config: proxy, ..Objects::default() }
            .proxy_uses_local_endpoint(),
        agent: agent::config(&api).await?,
        applied: applied::read(&with_retries(async || get(&applied::reference()).await).await?)?,
        maintenance: super::maintenance::stored_settings(&api, true).await?,
        is_full: view.etcd.known().is_some_and(|etcd| etcd.has_alarm(AlarmKind::NoSpace)),
        restored_from: OptionFuture::from(
            view.etcd.known().map(|etcd| super::etcd::restored_from(&etcd.access)),
        )
        .await
        .flatten(),
        nodes: known.nodes.iter().map(|it| node(it.clone(), view.is_down(it))).collect(),
        members: members
            .map(|it| MemberReport {
                member: it.member.clone(),
                is_healthy: it.health == Health::Healthy,
            })
            .collect(),
        departures: objects::read_departures(&departures),
        due_objects,
    })
}

fn node(node: Node, is_down: bool) -> NodeReport {
    NodeReport {
        is_down,
        role: if node.is_control_plane() { Role::ControlPlane } else { Role::Worker },
        reboot: node.annotations.get(REBOOT_ANNOTATION).cloned(),
        has_old_proxy_rules: node.annotations.contains_key(PROXY_RULES_ANNOTATION),
        uses_local_endpoint: is_switched(&node),
        is_switching: node.annotations.contains_key(PENDING_ANNOTATION),
        upgrading_to: node.annotations.get(UPGRADING_ANNOTATION).and_then(|to| to.parse().ok()),
        version: node.version,
        name: node.name,
        addresses: node.addresses,
        labels: node.labels,
        taints: node.taints,
        ready: node.ready,
        is_silent: node.is_silent,
    }
}
