//! Changing CoreDNS and kube-proxy in a running cluster.

use std::time::{Duration, Instant};

use kubetide_core::codec::{merge, yaml};
use kubetide_core::config::{ComponentConfig, LiveConfig};
use kubetide_core::kube::{Addon, ApiAccess, ImageRef, Kind, NodeName, ObjectRef};
use kubetide_core::render::objects;
use kubetide_core::step::ClusterStep;
use kubetide_core::{Code, Problem, problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::{crypto, machine};
use serde_json::{Value, json};

use crate::execute::delete_proxy_pods;
use crate::observe::{admin, nodes, this_host, with_retries};
use crate::output::Progress;
use crate::wait::{self, because};

const PHASE: &str = "apply";
const START_LIMIT: Duration = Duration::from_mins(2);
/// kube-proxy has no probe, so a pod that is about to exit counts as ready.
const STEADY: Duration = Duration::from_secs(4);

pub async fn create(
    addon: Addon,
    config: &LiveConfig,
    proxy: &Value,
) -> Result<ClusterStep, Problem> {
    let cluster = config.read()?;
    let own = admin::local_api()
        .ok_or_else(|| problem!(WrongRole, "this host is not a control plane"))?;
    let objects = match addon {
        Addon::CoreDns => objects::coredns(&cluster),
        Addon::KubeProxy => objects::kube_proxy(
            &cluster,
            &ComponentConfig::from_stored(&proxy.to_string())?,
            &cluster.endpoint(own),
            &machine::profile().await,
        ),
    };
    Ok(ClusterStep::Create { what: addon.name(), objects, update: false })
}

pub async fn set_image(
    access: &ApiAccess,
    addon: Addon,
    repository: &str,
    tag: Option<String>,
) -> Result<ClusterStep, Problem> {
    let api = Api::connect(access).await?;
    let workload =
        with_retries(async || api.get(&addon.workload()).await).await?.unwrap_or_default();
    let mut containers =
        workload["spec"]["template"]["spec"]["containers"].as_array().cloned().unwrap_or_default();
    for container in containers.iter_mut().filter(|it| it["name"] == addon.name()) {
        let current = container["image"].as_str().unwrap_or_default().parse::<ImageRef>()?;
        container["image"] =
            format!("{repository}:{}", tag.as_deref().or(current.tag()).unwrap_or("latest")).into();
    }
    let patch = json!({"spec": {"template": {"spec": {"containers": containers}}}});
    Ok(ClusterStep::Patch {
        what: format!("change the image of {addon}"),
        patches: vec![(addon.workload(), patch)],
    })
}

pub async fn configure_proxy(
    access: &ApiAccess,
    old: &Value,
    new: &Value,
    progress: &Progress,
) -> Result<(), Problem> {
    let (api, own) = (Api::connect(access).await?, this_host::name().await?);
    let map = ObjectRef::system(Kind::ConfigMap, Addon::KubeProxy.name());
    let current = nodes::document(
        &with_retries(async || api.get(&map).await).await?.unwrap_or_default(),
        "config.conf",
    );
    let store = async |document: &Value| {
        let patch = json!({"data": {"config.conf": yaml::to_string(document)}});
        with_retries(async || api.patch(&map, &patch).await).await
    };
    store(&merge::carry(old, new, &current)).await?;
    if let Err(problem) = restart_proxy(access, &own, progress).await {
        store(&current).await?;
        restart_proxy(access, &own, progress).await?;
        let problem = Problem { code: Code::RolledBack, ..problem.of(&own) };
        return Err(problem
            .detail("kube-proxy has its old configuration again")
            .next("correct the file, then apply again"));
    }
    let annotations =
        json!({"kubetide.dev/configuration": crypto::sha256(new.to_string().as_bytes())});
    let patch = json!({"spec": {"template": {"metadata": {"annotations": annotations}}}});
    let patched =
        with_retries(async || api.patch(&Addon::KubeProxy.workload(), &patch).await).await;
    Ok(crate::execute::tolerate(&[404], patched)?)
}

/// Waits for the next pod too, unless the DaemonSet is gone.
pub async fn restart_proxy(
    access: &ApiAccess,
    node: &NodeName,
    progress: &Progress,
) -> Result<(), Problem> {
    let api = Api::connect(access).await?;
    let old = with_retries(async || delete_proxy_pods(&api, node).await).await?;
    let has_next = !old.is_empty()
        && with_retries(async || api.get(&Addon::KubeProxy.workload()).await).await?.is_some();
    let mut running_since = None;
    let is_replaced = async || {
        let pods = nodes::proxy_pods(&api, node).await?;
        if pods
            .iter()
            .any(|pod| old.iter().any(|it| it["metadata"]["uid"] == pod["metadata"]["uid"]))
        {
            return because("the old pod is still ending");
        }
        let status =
            pods.first().map_or(&Value::Null, |pod| &pod["status"]["containerStatuses"][0]);
        if status["restartCount"].as_u64() > Some(0) {
            let log = format!(
                "{}/log?tailLines=3",
                ObjectRef::system(
                    Kind::Pod,
                    pods[0]["metadata"]["name"].as_str().unwrap_or_default()
                )
                .url_path()
            );
            let lines = api.text(&log).await.unwrap_or_default();
            return Err(problem!(Unhealthy, "kube-proxy keeps exiting")
                .details(lines.lines().map(String::from))
                .into());
        }
        running_since =
            (status["ready"] == true).then(|| running_since.unwrap_or_else(Instant::now));
        if !has_next || running_since.is_some_and(|it| it.elapsed() >= STEADY) {
            Ok(())
        } else {
            because("the new pod has yet to stay up")
        }
    };
    wait::step(progress, "await", PHASE, "wait for kube-proxy", START_LIMIT, is_replaced).await
}
