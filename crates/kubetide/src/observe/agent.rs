//! Observing this host's agent, and what the agents have in the cluster.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use futures::future::{OptionFuture, try_join_all};
use kubetide_core::agent::lease::Duty;
use kubetide_core::agent::lease::Lease;
use kubetide_core::agent::{
    BINARY_COPY, CREDENTIAL, SETTINGS, STATUS_ADDRESS, SUPERSEDED, Settings, Status, UNIT,
    UNIT_FILE,
};
use kubetide_core::config::{AgentConfig, AgentFlags};
use kubetide_core::engine::Failure;
use kubetide_core::kube::{ApiAccess, Component, Object, paths};
use kubetide_core::planner::agent::install::{self, InstallFacts};
use kubetide_core::planner::agent::uninstall::UninstallFacts;
use kubetide_core::planner::agent::{self, AgentFacts, Server, Shared};
use kubetide_core::planner::endpoint::stored_endpoint;
use kubetide_core::render::objects::agent::for_balancers;
use kubetide_core::render::objects::agent::{config_map_reference, read_config_map};
use kubetide_core::{Fact, Problem, problem, render};
use kubetide_drivers::api::{Api, ApiError};
use kubetide_drivers::{files, network, state, systemd};

use super::admin::ControlPlane;
use super::{PROBE_TIMEOUT, nodes, read_files, static_pods, vip_environment, with_retries};

/// In the order in which they are deleted.
pub const FILES: [&str; 5] = [SETTINGS, CREDENTIAL, SUPERSEDED, BINARY_COPY, UNIT_FILE];
/// It resolves to this binary even if the file has been replaced.
pub const OWN_BINARY: &str = "/proc/self/exe";

pub fn is_installed() -> Result<bool, Problem> {
    let is_there = |path: &Path| {
        Ok::<_, Problem>(files::exists(path)? || files::exists(&files::draft_of(path))?)
    };
    FILES.into_iter().try_fold(false, |found, path| Ok(found || is_there(Path::new(path))?))
}

pub(super) fn running_program() -> Result<PathBuf, Problem> {
    std::env::current_exe()
        .map_err(|error| problem!(Io, "cannot find the kubetide binary: {error}"))
}

pub(super) fn is_copy_of_own(path: &str) -> bool {
    std::fs::read(path).is_ok_and(|copy| std::fs::read(OWN_BINARY).is_ok_and(|own| own == copy))
}

pub async fn status() -> Result<Status, String> {
    let url = format!("http://{STATUS_ADDRESS}/status");
    let asked = async { Api::unverified(&url)?.within(PROBE_TIMEOUT).text(&url).await };
    let status: Status = serde_json::from_str(&asked.await.map_err(|error| error.to_string())?)
        .map_err(|_| format!("what answers at {STATUS_ADDRESS} is not this version's agent"))?;
    if status.version != env!("CARGO_PKG_VERSION") {
        return Err(format!("the running agent is of version {}", status.version));
    }
    Ok(status)
}

pub async fn lease(api: &Api) -> Result<Option<Lease>, ApiError> {
    Ok(api.get(&Lease::reference()).await?.as_ref().map(Lease::from_object))
}

/// What no agent but this host's can do.
pub async fn sole_duty() -> Option<Duty> {
    // Not from `status`: after an upgrade of the binary, the agent is of another version.
    systemd::unit(UNIT).await.ok()?.filter(|unit| unit.active)?;
    let Settings { node, cluster, .. } = state::read(SETTINGS).ok()??;
    let api = super::probing_api(&ApiAccess::file(CREDENTIAL)).await.ok()?;
    let lease = lease(&api).await.ok()??;
    let own = lease.entry(&node).filter(|own| own.state.is_candidate())?;
    own.duty(cluster.local_endpoint).filter(|_| !lease.has_successor(&node))
}

pub async fn config(api: &Api) -> Result<AgentConfig, Problem> {
    let map = with_retries(async || api.get(&config_map_reference()).await).await?;
    Ok(map.as_ref().map(read_config_map).transpose()?.unwrap_or_default())
}

async fn shared(api: &Api) -> Result<Shared, Problem> {
    let wanted: Vec<_> = agent::objects()
        .iter()
        .chain(&for_balancers())
        .map(Object::reference)
        .chain([config_map_reference()])
        .collect();
    let look_up = async |object: &_| Ok(api.get(object).await?.map(|_| Clone::clone(object)));
    let (found, lease) = with_retries(async || {
        tokio::try_join!(try_join_all(wanted.iter().map(look_up)), lease(api))
    })
    .await?;
    Ok(Shared { objects: found.into_iter().flatten().collect(), config: config(api).await?, lease })
}

/// `api` is an admin's, where the cluster is up. The environment matters only before the first change.
pub async fn for_setup(
    settings: &Settings,
    api: Option<&Api>,
    is_fresh: bool,
) -> Result<AgentFacts, Problem> {
    let mut facts = host(settings.api).await?;
    if let Some(api) = api {
        facts.cluster = shared(api).await?;
    }
    if is_fresh {
        facts.environment = vip_environment::observe(settings, api).await?;
    }
    Ok(facts)
}

async fn host(server: SocketAddr) -> Result<AgentFacts, Problem> {
    let program = running_program()?;
    let is_copied = render::agent::program(&program) == BINARY_COPY;
    let credential = async {
        let api = Api::connect(&ApiAccess::file(CREDENTIAL)).await.ok()?;
        (super::server_of(Path::new(CREDENTIAL))? == server.into())
            .then_some(lease(&api).await.ok()?)
    };
    let (unit, status, credential) = tokio::join!(systemd::unit(UNIT), status(), credential);
    Ok(AgentFacts {
        has_current_copy: is_copied && is_copy_of_own(BINARY_COPY),
        program,
        files: read_files([SETTINGS, UNIT_FILE].map(PathBuf::from))?,
        unit: Fact::from_lookup(unit),
        status: status.ok(),
        credential_works: credential.is_some(),
        ..AgentFacts::default()
    })
}

pub async fn for_install(flags: &AgentFlags, standby: bool) -> Result<InstallFacts, Failure> {
    let plane = ControlPlane::here().await?.ok_or_else(|| {
        Failure::refused(
            problem!(WrongRole, "this host is not a control plane")
                .next("run this on one; for a new cluster: kubetide init --vip ADDRESS"),
        )
    })?;
    let api = plane.ready_api().await.map_err(Failure::refused)?;
    let mut agent = AgentFacts { cluster: shared(&api).await?, ..host(plane.address).await? };
    agent.environment.links = network::links().await?;
    let cluster = install::choose(flags, &agent).map_err(Failure::usage)?;
    let settings = Settings { node: plane.name.clone(), api: plane.address, standby, cluster };
    agent.environment = vip_environment::observe(&settings, Some(&api)).await?;

    let map = with_retries(async || nodes::kubeadm_config(&api).await).await?;
    let stored = nodes::document(&map, "ClusterConfiguration");
    let endpoint = stored_endpoint(&stored, plane.address.port());
    let resolved = OptionFuture::from(endpoint.as_ref().map(super::resolve)).await;
    let bind_address = static_pods::manifest(Component::ApiServer)
        .and_then(|pod| pod.flag("bind-address")?.parse().ok());
    Ok(InstallFacts {
        node: super::node(&plane.access, &plane.name).await.known().cloned(),
        server: Server {
            bind_address,
            endpoint,
            has_external_etcd: stored["etcd"]["external"].is_object(),
        },
        endpoint_addresses: resolved.and_then(|it| it.known().cloned()).unwrap_or_default(),
        kubelet_args: systemd::command_line(systemd::KUBELET).await?,
        kubelet_flags_file: files::read_optional(Path::new(paths::KUBELET_FLAGS))?,
        admin: plane.access,
        ca_file: plane.ca_file,
        settings,
        agent,
    })
}

pub async fn for_uninstall() -> Result<UninstallFacts, Problem> {
    let observation = async {
        let Some(plane) = ControlPlane::here().await? else { return Ok(None) };
        let shared = shared(&plane.ready_api().await?).await?;
        Ok(Some((plane.access, plane.name, shared)))
    };
    let cluster = Fact::from_lookup(observation.await.map_err(|problem: Problem| problem.summary));
    Ok(UninstallFacts {
        is_installed: is_installed()?,
        has_balancer: super::local_endpoint::is_installed(),
        cluster,
    })
}
