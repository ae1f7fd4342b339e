//! The facts that `init` and its phases plan from.

use std::collections::BTreeMap;
use std::path::Path;

use futures::future::{OptionFuture, join_all, try_join_all};
use jiff::Timestamp;
use kubetide_core::config::{ClusterConfig, Etcd, ExternalEtcd};
use kubetide_core::engine::Failure;
use kubetide_core::facts::{Files, PairPaths};
use kubetide_core::kube::{
    ApiAccess, Component, HostPort, KubernetesVersion, Object, ObjectRef, paths,
};
use kubetide_core::plan::Plan;
use kubetide_core::planner::init::phase::LiveCluster;
use kubetide_core::planner::init::{self, Init, InitFacts};
use kubetide_core::planner::setup::SetupFacts;
use kubetide_core::planner::setup::phase::Phase;
use kubetide_core::render::kubeconfig::Kubeconfig;
use kubetide_core::render::{HostProfile, certs, objects};
use kubetide_core::state::Stored;
use kubetide_core::{Fact, Problem, Secret, problem};
use kubetide_drivers::api::{Api, ApiError};
use kubetide_drivers::files;
use serde_json::Value;

use super::{admin, agent, gather, ready_api, setup, with_retries};
use crate::output::Progress;
use crate::wait::{self, because};

pub async fn observe(init: &Init, version: &Fact<KubernetesVersion>) -> Result<InitFacts, Problem> {
    let mut facts = InitFacts { setup: host(init, None, version).await?, ..InitFacts::default() };
    let (is_fresh, api) = (facts.setup.is_fresh(), own_api(init, &mut facts.setup).await);
    if let Some(settings) = init.agent_settings().filter(|_| !facts.setup.stored.is_finished()) {
        facts.agent = agent::for_setup(&settings, api.as_ref(), is_fresh).await?;
    }
    if let Some(api) = api {
        facts.setup.node = super::node(&init.as_admin(), &init.config.node.name).await;
        let look_up =
            async |object| matches!(api.get(&object).await, Ok(Some(_))).then_some(object);
        let wanted = references(init, &facts.setup.profile);
        facts.objects = gather(wanted.into_iter().map(look_up)).await;
    }
    Ok(facts)
}

/// `stored` stands in for the host's record and journal.
pub async fn for_phase(
    phase: Phase,
    init: &Init,
    stored: Stored,
    kubeconfig_dir: &Path,
    version: &Fact<KubernetesVersion>,
) -> Result<SetupFacts, Problem> {
    if !phase.only_makes_keys() {
        let mut facts = host(init, Some(stored), version).await?;
        if phase.0 == "wait-control-plane" {
            own_api(init, &mut facts).await;
        }
        return Ok(facts);
    }
    // These read only the files that they make, and so need no root.
    let mut facts = SetupFacts { now: Timestamp::now(), stored, ..SetupFacts::default() };
    let profile = HostProfile::default();
    let node = init.node(&profile);
    setup::add_keys(&mut facts, &node)?;
    let specs = certs::kubeconfigs_in(&node, kubeconfig_dir).into_iter();
    let paths = specs.filter(|it| phase.includes(it.phase)).map(|it| it.path);
    setup::add_kubeconfigs(&mut facts, paths)?;
    Ok(facts)
}

async fn host(
    init: &Init,
    stored: Option<Stored>,
    version: &Fact<KubernetesVersion>,
) -> Result<SetupFacts, Problem> {
    let (cluster, node) = (&init.config.cluster, &init.config.node);
    let ca_file = cluster.certificates_dir.join("ca.crt");
    let mut facts = setup::host(node, &ca_file, stored, version.clone()).await?;
    let profile = facts.profile.clone();
    setup::add_node(&mut facts, cluster).await;
    setup::add_control_plane(&mut facts, &init.node(&profile)).await?;
    setup::add_arguments(&mut facts, &init.node(&profile), &init.config.patches.contents);
    setup::add_images(&mut facts, cluster, node, true).await?;
    if facts.is_fresh() {
        if let Some(endpoint) = &cluster.control_plane_endpoint {
            facts.endpoint_addresses = super::resolve(endpoint).await;
        }
        if let Etcd::External(etcd) = &cluster.etcd {
            facts.etcd_versions = etcd_versions(etcd, &facts.files).await;
        }
    }
    Ok(facts)
}

/// Through admin.conf, so that the last observation also tests what the user is told to use.
async fn own_api(init: &Init, facts: &mut SetupFacts) -> Option<Api> {
    if facts.is_fresh() {
        return None;
    }
    let api = ready_api(&init.as_admin()).await.ok()?;
    facts.healthy.insert(Component::ApiServer.name());
    Some(api)
}

/// The objects of the phases that run. A patch that fails is the planner's to report.
fn references(init: &Init, profile: &HostProfile) -> Vec<ObjectRef> {
    let plan = Plan::skipping(&init.config.skip_phases);
    let groups = init.objects(profile, "").unwrap_or_default();
    let objects =
        groups.iter().filter(|(phase, ..)| !plan.skips(phase)).flat_map(|(.., objects)| objects);
    objects.map(Object::reference).chain([init::uploaded_certificates()]).collect()
}

async fn etcd_versions(
    etcd: &ExternalEtcd,
    found: &Files,
) -> BTreeMap<String, Fact<KubernetesVersion>> {
    let read = |path: &Option<_>| path.as_ref().and_then(|it| found.get(it)).unwrap_or_default();
    let ask = async |url: &String| {
        let (ca, certificate) = (read(&etcd.ca_file), read(&etcd.cert_file));
        let key = Secret::new(read(&etcd.key_file));
        Ok::<_, Problem>(super::etcd::versions(url, ca, certificate, key).await?.server)
    };
    let urls = if etcd.http_endpoints.is_empty() { &etcd.endpoints } else { &etcd.http_endpoints };
    let versions = join_all(urls.iter().map(ask)).await;
    urls.iter().cloned().zip(versions.into_iter().map(Fact::from_result)).collect()
}

/// The cluster as a phase finds it. Its API server may only just have been started.
pub async fn live_cluster(
    init: &Init,
    kubeconfig: Option<&Path>,
    host: &SetupFacts,
    progress: &Progress,
) -> Result<LiveCluster, Failure> {
    let path = kubeconfig.unwrap_or(Path::new(paths::ADMIN_CONF));
    let unusable = |problem: Problem| {
        Failure::refused(problem.next("run this on a control plane, or pass --kubeconfig"))
    };
    let text = files::read(path).map_err(|error| unusable(error.into()))?;
    let parsed =
        Kubeconfig::parse(&text).map_err(|problem| unusable(problem.of(path.display())))?;
    let access = match admin::access(path).await {
        Ok(access) => access,
        Err(_) => {
            let reach = async || admin::access(path).await.or_else(|it| because(it.summary));
            let (text, limit) =
                ("wait for the API server", init.config.timeouts.kubernetes_api_call);
            wait::step(progress, "await-api", "preflight", text, limit, reach).await?
        }
    };
    let api = Api::connect(&access).await?;
    let binding = objects::admin_binding().reference();
    let is_unbound = api.get(&binding).await.is_err_and(|error| error.is(403));
    let may_bind = host.files.has(paths::SUPER_ADMIN_CONF) && path == paths::ADMIN_CONF;
    let super_admin = ApiAccess::file(paths::SUPER_ADMIN_CONF);
    let binder = (is_unbound && may_bind)
        .then(|| ApiAccess { server: access.server.clone(), ..super_admin });
    let reader = Api::connect(binder.as_ref().unwrap_or(&access)).await?;
    let look_up = async |object: ObjectRef| {
        let live: Option<Value> = with_retries(async || reader.get(&object).await).await?;
        Ok::<_, ApiError>(live.map(|live| (object, live)))
    };
    let found = try_join_all(references(init, &host.profile).into_iter().map(look_up)).await?;
    Ok(LiveCluster {
        api: access,
        server: HostPort::from_url(parsed.server())?,
        ca_pem: setup::ca_of(&parsed, path)?
            .ok_or_else(|| unusable(problem!(InvalidFile, "{} names no CA", path.display())))?,
        binder,
        objects: found.into_iter().flatten().collect(),
    })
}

/// For a phase that may make the API server's kubelet client again, on a control plane that runs.
pub async fn follow_running_cluster(cluster: &mut ClusterConfig) {
    let files = PairPaths::new(&cluster.certificates_dir, "apiserver-kubelet-client");
    let is_needed = !files.certificate.exists() && Component::ApiServer.manifest_path().exists();
    if is_needed {
        let api = super::probing_api(&ApiAccess::file(paths::ADMIN_CONF)).await;
        let has_binding =
            OptionFuture::from(api.as_ref().ok().map(super::nodes::has_kubelet_client_binding));
        cluster.has_kubelet_client_binding = Some(has_binding.await == Some(true));
    }
}
