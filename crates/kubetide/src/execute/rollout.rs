//! Steps that change the configuration of a node while it runs.

use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use kubetide_core::etcd::Permit;
use kubetide_core::health::vitals::Run;
use kubetide_core::kube::{Component, PARKED_LABEL, paths};
use kubetide_core::node::restart;
use kubetide_core::state::{ROLLOUT, SavedFile};
use kubetide_core::step::{NodeGate, RolloutStep};
use kubetide_core::{Problem, problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::cri::Cri;
use kubetide_drivers::{files, state, systemd};
use tokio::time::{Instant, sleep, sleep_until};

use super::host::{read_pod_log, with_log};
use super::{Executor, permit};
use crate::observe::static_pods::{RunningComponent, running};
use crate::observe::{api_clients, nodes, this_node};
use crate::output::Activity;
use crate::wait::{self, NotYet, because};

/// A kubelet answers its health check before it has tried all of its settings.
const STEADY: Duration = Duration::from_secs(4);
/// The server is ready by then, so only a slow host needs more than one try.
const CLIENTS_LIMIT: Duration = Duration::from_secs(20);
const POD_ENDING: Duration = Duration::from_secs(5);
/// The kubelet forgets a pod once it has stopped its sandbox, seen that at its next relist of the
/// runtime, which runs once a second, and unmounted its volumes.
const FORGETTING: Duration = Duration::from_secs(2);
/// On a slow host the pod's directory is the later sign, and it goes just before that.
const AFTER_DIRECTORY: Duration = Duration::from_millis(400);

pub async fn perform(
    executor: &Executor<'_>,
    step: &RolloutStep,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    match step {
        RolloutStep::Save(rollout) => state::write(ROLLOUT, rollout),
        RolloutStep::ParkPod { socket, permit, stand_in, grace } => {
            supersede(executor, &Cri::new(socket)?, permit, stand_in, *grace, activity)
                .await
                .map(drop)
        }
        RolloutStep::WriteManifest { component, manifest } => {
            write_manifest(executor, *component, manifest, activity).await
        }
        RolloutStep::CheckQuorum(permit) => permit::clear(executor, permit, activity).await,
        RolloutStep::AwaitStaticPods { socket, limit } => {
            let cri = Cri::new(socket)?;
            let settled = wait::until(activity, *limit, async || are_taken_over(&cri).await).await;
            settled.map_err(|problem| problem.next("run there: kubetide doctor"))
        }
        RolloutStep::AwaitPodGone { component, uid } => {
            let dir = Path::new(paths::KUBELET_DIR).join("pods").join(uid);
            let is_gone =
                async || if dir.exists() { because("it is still ending") } else { Ok(()) };
            // Being early costs only time.
            if dir.exists() && wait::until(activity, POD_ENDING, is_gone).await.is_ok() {
                sleep(AFTER_DIRECTORY).await;
            }
            let stopped = executor.stopped.borrow().get(component).copied();
            sleep_until(stopped.map_or_else(Instant::now, |time| time + FORGETTING)).await;
            Ok(())
        }
        RolloutStep::ReplacePod { socket, permit, manifest, grace, must_differ, limit } => {
            let (cri, component) = (Cri::new(socket)?, permit.component());
            let old = supersede(executor, &cri, permit, manifest, *grace, activity).await?;
            if !must_differ {
                forget_runs(&cri, &old).await;
            }
            let is_new = |RunningComponent { component: of, pod: new, .. }: &RunningComponent| {
                *of == component
                    && new.is_stand_in == manifest.contents.expose().contains(PARKED_LABEL)
                    && old.iter().all(|RunningComponent { pod: was, .. }| {
                        was.container != new.container && (was.uid != new.uid || !must_differ)
                    })
            };
            let mut wake_at = must_differ.then(|| Instant::now() + POD_ENDING);
            let started = wait::until(activity, *limit, async || {
                let now = running(&cri).await?;
                if now.iter().any(is_new) {
                    return Ok(());
                }
                // Stopping a container that had only been created does not keep it from starting.
                for survivor in now
                    .iter()
                    .filter(|it| old.iter().any(|was| was.container.id == it.container.id))
                {
                    cri.stop_container(&survivor.container, *grace).await?;
                }
                if wake_at.is_some_and(|time| Instant::now() >= time)
                    && is_still_ending(&cri, component).await
                {
                    wake_at = None;
                    activity.waiting("the kubelet is stuck on the old pod, and is restarted");
                    systemd::restart(systemd::KUBELET).await.map_err(Problem::from)?;
                }
                because("the kubelet has not started its new pod")
            });
            started.await.map_err(|problem| problem.next(read_pod_log(component.name())))
        }
        RolloutStep::AwaitClients { api, node, clients } => {
            let are_served = async || {
                for client in clients {
                    if let Err(error) = api_clients::check(*client, *api, node).await {
                        return because(format!("{client} cannot work: {error}"));
                    }
                }
                Ok(())
            };
            let served = wait::until(activity, CLIENTS_LIMIT, are_served).await;
            served.map_err(|problem| {
                problem.next(
                    "check the API server's authentication, authorization and admission arguments",
                )
            })
        }
        RolloutStep::RestartKubelet { health_url, node, limit } => {
            systemd::restart(systemd::KUBELET).await?;
            let (restarted, mut healthy_since) = (Timestamp::now(), None);
            let steady = wait::until(activity, *limit, async || {
                let health = check_kubelet(health_url.as_deref(), node.as_ref(), restarted).await;
                healthy_since = health.is_ok().then(|| healthy_since.unwrap_or_else(Instant::now));
                match healthy_since {
                    Some(since) if since.elapsed() < STEADY => because("checking that it stays up"),
                    _ => health,
                }
            });
            with_log("kubelet", steady.await).await
        }
    }
}

/// Writes a manifest, and stops what ran before. The kubelet would give that half a minute.
async fn supersede(
    executor: &Executor<'_>,
    cri: &Cri,
    permit: &Permit,
    manifest: &SavedFile,
    grace: Duration,
    activity: &Activity<'_>,
) -> Result<Vec<RunningComponent>, Problem> {
    let component = permit.component();
    let own = async || {
        running(cri)
            .await
            .map(|all| Vec::from_iter(all.into_iter().filter(|it| it.component == component)))
    };
    let mut old = own().await?;
    if !old.is_empty() {
        if systemd::kubelet_vitals(Timestamp::now(), false).await.is_ok_and(|it| it.is_down) {
            let problem = problem!(
                KubeletDown,
                "the kubelet is not running, so nothing would start it again"
            );
            return Err(problem.next("systemctl start kubelet"));
        }
        permit::clear(executor, permit, activity).await?;
        old = own().await?;
    }
    files::write(&component.manifest_path(), manifest.contents.expose(), manifest.mode)?;
    for RunningComponent { container, .. } in &old {
        cri.stop_container(container, grace).await?;
        executor.stopped.borrow_mut().insert(component, Instant::now());
    }
    Ok(old)
}

/// A kubelet that has not reached the API since it started never finishes ending a pod, and so
/// never starts the one that replaces it. The next kubelet starts that at once.
async fn is_still_ending(cri: &Cri, component: Component) -> bool {
    let Ok(runs) = cri.component_runs().await else { return false };
    let is_old = |run: &Run| run.exit.as_ref().is_some_and(|exit| exit.is_outdated);
    let mut pods = std::fs::read_dir(Path::new(paths::KUBELET_DIR).join("pods"))
        .into_iter()
        .flatten()
        .flatten();
    runs.iter().filter(|run| run.component == component).all(is_old)
        && pods.any(|pod| pod.path().join("containers").join(component.name()).exists())
}

/// The kubelet takes a container that has ended for one that crashed, and from the second within
/// ten minutes waits up to five before it starts the next. If this fails, that is all it costs.
async fn forget_runs(cri: &Cri, stopped: &[RunningComponent]) {
    for container in cri.containers().await.unwrap_or_default().iter().filter(|it| !it.running) {
        if stopped.iter().any(|it| {
            (&it.container.sandbox, &it.container.name) == (&container.sandbox, &container.name)
        }) {
            let _ = cri.remove_container(container).await;
        }
    }
}

/// The component may have started since the plan was made, or have outlived its kubelet.
async fn write_manifest(
    executor: &Executor<'_>,
    component: Component,
    manifest: &SavedFile,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    let path = component.manifest_path();
    if path.exists() {
        let node = this_node::observe(None, executor.lease()).await;
        if let Some(node) = node.ok().filter(|node| node.pod(component).is_some()) {
            permit::clear(executor, &restart::permit_to_write(&node, component)?, activity).await?;
        }
    }
    super::host::write(&path, manifest.contents.expose(), manifest.mode)
}

/// A new kubelet starts its pods beside the old ones, which go on answering health checks until it
/// stops them, seconds later.
async fn are_taken_over(cri: &Cri) -> Result<(), NotYet> {
    let (newest, running) = tokio::try_join!(cri.component_runs(), running(cri))?;
    for component in Component::ALL.into_iter().filter(|it| it.manifest_path().exists()) {
        let own = running.iter().filter(|it| it.component == component).map(|it| &it.container.id);
        if newest.iter().find(|run| run.component == component).is_none_or(|run| !own.eq([&run.id]))
        {
            return because(format!("the new kubelet has not taken over {component} yet"));
        }
    }
    Ok(())
}

async fn check_kubelet(
    url: Option<&str>,
    gate: Option<&NodeGate>,
    since: Timestamp,
) -> Result<(), NotYet> {
    if let Some(url) = url {
        Api::unverified(url)?.text(url).await?;
    }
    let Some(NodeGate { api, name, must_be_ready }) = gate else { return Ok(()) };
    let api = Api::connect(api).await?;
    if nodes::last_renewal(&api, name).await?.is_none_or(|renewed| renewed < since) {
        return because("it has not renewed its Lease");
    }
    match nodes::get(&api, name).await? {
        Some(node) if *must_be_ready && !node.ready => because(node.trouble.unwrap_or_default()),
        Some(_) => Ok(()),
        None => because("its Node is gone"),
    }
}
