//! Steps that change the configuration of a node while it runs.

use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use kubetide_core::facts::Node;
use kubetide_core::render::manifests::Component;
use kubetide_core::render::objects::ObjectRef;
use kubetide_core::state::SavedFile;
use kubetide_core::step::{NodeGate, PARKED_LABEL, RolloutStep};
use kubetide_core::{Problem, paths};
use kubetide_drivers::api::Api;
use kubetide_drivers::cri::Cri;
use kubetide_drivers::{files, state, systemd};
use tokio::time::Instant;

use super::host::{read_pod_log, with_log};
use crate::observe::nodes;
use crate::observe::static_pods::{Running, running};
use crate::output::Activity;
use crate::wait::{self, NotYet, because};

/// A kubelet answers its health check before it has tried all of its settings.
const STEADY: Duration = Duration::from_secs(4);
const POD_ENDING: Duration = Duration::from_secs(5);
/// The kubelet lets go of a pod at its next look at the runtime, and looks once a second.
const RELIST: Duration = Duration::from_millis(1100);

pub async fn perform(step: &RolloutStep, activity: &Activity<'_>) -> Result<(), Problem> {
    match step {
        RolloutStep::Save(rollout) => state::save_rollout(rollout),
        RolloutStep::ParkPod { socket, component, stand_in, grace } => {
            supersede(&Cri::new(socket)?, *component, stand_in, *grace).await.map(drop)
        }
        RolloutStep::AwaitPodGone { uid, .. } => {
            let folder = Path::new(paths::KUBELET_DIR).join("pods").join(uid);
            let is_gone = async || {
                if folder.exists() { because("the kubelet still has its folder") } else { Ok(()) }
            };
            // Being early costs only time.
            if folder.exists() && wait::until(activity, POD_ENDING, is_gone).await.is_ok() {
                tokio::time::sleep(RELIST).await;
            }
            Ok(())
        }
        RolloutStep::ReplacePod { socket, component, manifest, grace, must_differ, limit } => {
            let cri = Cri::new(socket)?;
            let old = supersede(&cri, *component, manifest, *grace).await?;
            let is_new = |new: &Running| {
                new.is_stand_in == manifest.contents.expose().contains(PARKED_LABEL)
                    && old.iter().all(|was| {
                        was.container.id != new.container.id && (was.pod != new.pod || !must_differ)
                    })
            };
            let started = wait::until(activity, *limit, async || {
                if running(&cri, *component).await?.iter().any(is_new) {
                    return Ok(());
                }
                because("the kubelet has not started its new pod")
            });
            started.await.map_err(|problem| problem.next(read_pod_log(component.name())))
        }
        RolloutStep::RestartKubelet { health_url, node, limit } => {
            systemd::restart(systemd::KUBELET).await?;
            let (restarted, mut well_since) = (Timestamp::now(), None);
            let steady = wait::until(activity, *limit, async || {
                let health = is_well(health_url.as_deref(), node.as_ref(), restarted).await;
                well_since = health.is_ok().then(|| well_since.unwrap_or_else(Instant::now));
                match well_since {
                    Some(since) if since.elapsed() < STEADY => because("to see that it stays up"),
                    _ => health,
                }
            });
            with_log("kubelet", steady.await).await
        }
    }
}

/// Writes a manifest, and stops what ran before. The kubelet would give that half a minute.
async fn supersede(
    cri: &Cri,
    component: Component,
    manifest: &SavedFile,
    grace: Duration,
) -> Result<Vec<Running>, Problem> {
    let old = running(cri, component).await?;
    files::write(&component.manifest_path(), manifest.contents.expose(), manifest.mode)?;
    for Running { container, .. } in &old {
        cri.stop_container(container, grace).await?;
    }
    Ok(old)
}

async fn is_well(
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
    let node = api.get(&ObjectRef::node(name)).await?;
    match node.as_ref().and_then(Node::from_object) {
        Some(node) if *must_be_ready && !node.ready => because(node.trouble.unwrap_or_default()),
        Some(_) => Ok(()),
        None => because("its Node is gone"),
    }
}
