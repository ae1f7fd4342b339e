//! Steps that go through the container runtime.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use kubetide_core::base::words::{count, some_of};
use kubetide_core::facts::{Sandbox, SandboxId, Tier};
use kubetide_core::kube::ImageRef;
use kubetide_core::network::TEARDOWN_CONFIG_NAME;
use kubetide_core::state::Intent;
use kubetide_core::step::{PodStep, Retry};
use kubetide_core::{Code, Problem, problem};
use kubetide_drivers::cri::{self, Cri, CriError};
use kubetide_drivers::{delete, files, processes, state};
use tokio::time::{Instant, sleep, timeout};

use crate::output::Activity;
use crate::wait::{self, because};

const PULL_LIMIT: Duration = Duration::from_mins(30);
const RUNTIME_TIMEOUT: Duration = Duration::from_secs(15);
/// Teardown is abandoned once no pod at all has been torn down for this long. A deadline for each
/// pod would be too short for a full node, whose plugin serves them one by one.
const TEARDOWN_STALL: Duration = Duration::from_secs(15);
const TEARDOWN_LIMIT: Duration = Duration::from_mins(10);
/// containerd allows itself a minute to undo a start that was cancelled.
const START_LIMIT: Duration = Duration::from_secs(90);
/// How containerd refuses to remove a container whose start it is still undoing.
const STILL_STARTING: &str = "container is in starting state";
const ATTEMPTS: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Pull errors that a retry will not fix.
const PERMANENT_ERRORS: [&str; 6] = [
    "not found",
    "manifest unknown",
    "Unauthorized",
    "no such host",
    "network is unreachable",
    "connection refused",
];

const RESTART_RUNTIME: &str =
    "restart the runtime (systemctl restart containerd, or crio), then: kubetide reset";
const TEARDOWN_NETWORK: &str = "kubetide-teardown";
const CNI_CACHE: &str = "/var/lib/cni/results";

pub async fn perform(step: &PodStep, activity: &Activity<'_>) -> Result<(), Problem> {
    match step {
        PodStep::Fetch { socket, image } if Cri::new(socket)?.has_image(image).await? => Ok(()),
        PodStep::Pull { socket, image, .. } | PodStep::Fetch { socket, image } => match pull(&Cri::new(socket)?, image, activity).await {
            Err(error) if !matches!(step, PodStep::Pull { required: false, .. }) => Err(Problem::new(Code::ImageUnavailable, error.reason)
                .next("check that the host can reach the registry, or load the image by hand; then run the same command again")),
            Err(error) => {
                activity.progress.warn(&error.to_string());
                Ok(())
            }
            Ok(()) => Ok(()),
        },
        PodStep::AwaitUnlisted { socket, sandboxes, dir } => {
            let settled = await_unlisted(&Cri::new(socket)?, sandboxes, dir.as_deref(), activity).await;
            settled.map_err(|problem| problem.next(RESTART_RUNTIME))
        }
        PodStep::AwaitRuntime { socket } => {
            let cri = Cri::new(socket)?;
            let answered = wait::until(activity, RUNTIME_TIMEOUT, async || Ok(cri.sandboxes().await.map(drop)?));
            answered.await.map_err(|problem| {
                Problem { code: Code::RuntimeDown, ..problem }
                    .detail("its pods may still be running, so their files, mounts and network stay")
                    .next(RESTART_RUNTIME)
            })
        }
        PodStep::Remove { socket, tier, pods, grace_cap, retry } => {
            let cri = Cri::new(socket)?;
            stop_containers(&cri, pods, *grace_cap, activity).await?;
            if *retry == Retry::ProvesNothing {
                note_asked(pods)?;
            }
            match release(&cri, pods, *retry, activity).await {
                Err(problem) if *tier == Tier::OwnNetwork => {
                    // If it is the runtime that failed, the plugin has not had its chance.
                    cri.containers().await?;
                    activity.progress.warn(&format!("{}; going on without the network plugin", problem.summary));
                    Ok(())
                }
                result => result,
            }
        }
        PodStep::ReleaseVolumes { socket, pods, grace_cap, mounts, flags } => {
            if !pods.is_empty() {
                stop_containers(&Cri::new(socket)?, pods, *grace_cap, activity).await?;
            }
            for (point, error) in kubetide_drivers::mounts::sync_all(mounts).await {
                activity.progress.warn(&format!("{} may lack its last writes: {error}", point.display()));
            }
            if let Err(problem) = super::host::unmount(mounts, flags, activity).await {
                activity.progress.warn(&problem.summary);
            }
            Ok(())
        }
        PodStep::AbandonNetwork { socket, pods, config_dir, plugin_dirs } => {
            let cri = Cri::new(socket)?;
            let removed = async {
                install_idle_network(pods, config_dir, plugin_dirs)?;
                await_idle_network(&cri, pods, activity).await?;
                release(&cri, pods, Retry::Releases, activity).await
            };
            let result = removed.await;
            state::delete_temporary_files().and(result)
        }
    }
}

async fn pull(cri: &Cri, image: &ImageRef, activity: &Activity<'_>) -> Result<(), CriError> {
    for _ in 1..ATTEMPTS {
        match cri.pull(image, PULL_LIMIT).await {
            Ok(()) => return Ok(()),
            Err(error) if PERMANENT_ERRORS.iter().any(|answer| error.reason.contains(answer)) => {
                return Err(error);
            }
            Err(error) => activity.waiting(&error.reason),
        }
        sleep(RETRY_PAUSE).await;
    }
    cri.pull(image, PULL_LIMIT).await
}

/// Stopping a sandbox kills its containers outright, so they get their signal and their time first.
async fn stop_containers(
    cri: &Cri,
    pods: &[Sandbox],
    cap: Duration,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    let mut containers = cri.containers().await?;
    containers.retain(|container| {
        container.running && pods.iter().any(|pod| pod.id == container.sandbox)
    });
    let stop = async |container| {
        cri.stop_container(container, Option::unwrap_or(container.grace, cap).min(cap)).await
    };
    let mut stopping: FuturesUnordered<_> = containers.iter().map(stop).collect();
    loop {
        match timeout(Duration::from_secs(1), stopping.next()).await {
            Ok(None) => return Ok(()),
            // Stopping the sandbox tries again, and that is the failure that counts.
            Ok(Some(Err(error))) => activity.progress.warn(&error.to_string()),
            Ok(Some(Ok(()))) => {}
            Err(_) => activity.waiting(&format!(
                "{} still within the grace period",
                count(stopping.len(), "container")
            )),
        }
    }
}

fn note_asked(pods: &[Sandbox]) -> Result<(), Problem> {
    state::update_journal(|journal| {
        if let Intent::Reset(evidence) = &mut journal.intent {
            evidence.asked_sandboxes.extend(pods.iter().map(|pod| pod.id.clone()));
        }
    })
}

/// Whether the sandbox was released and removed. `failed` is told of each error.
async fn release_one<E>(
    stop: impl AsyncFn() -> Result<(), E>,
    remove: impl AsyncFn() -> Result<(), E>,
    retry: Retry,
    failed: impl Fn(E),
) -> bool {
    let mut is_in_doubt = false;
    for _ in 0..ATTEMPTS {
        match stop().await {
            // It stays listed, which is how the next observation learns of the failure.
            Ok(()) if is_in_doubt => return false,
            Ok(()) => match remove().await {
                Ok(()) => return true,
                Err(error) => failed(error),
            },
            Err(error) => {
                is_in_doubt = retry == Retry::ProvesNothing;
                failed(error);
            }
        }
        sleep(RETRY_PAUSE).await;
    }
    false
}

/// Stops and removes the sandboxes, which is when the runtime calls their network plugin.
async fn release(
    cri: &Cri,
    pods: &[Sandbox],
    retry: Retry,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    let last_error =
        RefCell::new("the runtime does not answer; a network plugin may be hanging".to_owned());
    let started = Instant::now();
    let last_progress = Cell::new(started);
    let is_starting = Cell::new(false);
    let release = async |pod: &'_ Sandbox| {
        let stop = async || cri.stop_sandbox(pod, TEARDOWN_LIMIT).await;
        let remove = async || loop {
            match cri.remove_sandbox(pod, TEARDOWN_LIMIT).await {
                Err(error)
                    if error.reason.contains(STILL_STARTING) && started.elapsed() < START_LIMIT =>
                {
                    is_starting.set(true);
                    last_progress.set(Instant::now());
                    sleep(RETRY_PAUSE / 2).await;
                }
                result => break result,
            }
        };
        let failed = |error: CriError| drop(last_error.replace(error.reason));
        release_one(stop, remove, retry, failed).await.then(|| pod.id.clone())
    };
    let mut left: Vec<_> = pods.iter().collect();
    let mut releasing: FuturesUnordered<_> = pods.iter().map(release).collect();
    while !releasing.is_empty() && last_progress.get().elapsed() < TEARDOWN_STALL {
        match timeout(Duration::from_secs(1), releasing.next()).await {
            Ok(Some(Some(id))) => {
                left.retain(|pod| pod.id != id);
                last_progress.set(Instant::now());
            }
            _ if is_starting.take() => {
                activity.waiting("the runtime is still starting a container")
            }
            _ => {
                activity.waiting(&format!("{} not yet released", count(names(&left).len(), "pod")))
            }
        }
    }
    drop(releasing);
    if left.is_empty() {
        return Ok(());
    }
    Err(problem!(CommandFailed, "cannot release {}: {}", some_of(names(&left)), last_error.take()))
}

fn names(sandboxes: &[&Sandbox]) -> BTreeSet<String> {
    sandboxes.iter().map(ToString::to_string).collect()
}

/// containerd tears a pod down with whichever config sorts first. CRI-O prefers the config that
/// it cached when the pod was made, and falls back to the same one when the cache is gone.
fn install_idle_network(
    pods: &[Sandbox],
    config_dir: &Path,
    plugin_dirs: &[PathBuf],
) -> Result<(), Problem> {
    let config = serde_json::json!({"cniVersion": "0.3.1", "name": TEARDOWN_NETWORK, "plugins": [{"type": "loopback"}]});
    let mut temporary = vec![(config_dir.join(TEARDOWN_CONFIG_NAME), config.to_string(), 0o644)];
    // If the plugins were deleted, so was loopback. Its DEL is a no-op, as this script is.
    if !plugin_dirs.iter().any(|dir| dir.join("loopback").exists()) {
        temporary.extend(
            plugin_dirs.first().map(|dir| (dir.join("loopback"), "#!/bin/sh\n".to_owned(), 0o755)),
        );
    }
    state::update_journal(|journal| {
        journal.temporary_files.extend(temporary.iter().map(|(path, ..)| path.clone()))
    })?;
    for entry in files::list(Path::new(CNI_CACHE))?.unwrap_or_default() {
        if pods.iter().any(|pod| entry.to_string_lossy().contains(&format!("-{}-", pod.id.0))) {
            delete::remove(&entry)?;
        }
    }
    temporary.iter().rev().try_for_each(|(path, text, mode)| Ok(files::write(path, text, *mode)?))
}

async fn await_idle_network(
    cri: &Cri,
    pods: &[Sandbox],
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    let ids: BTreeSet<_> = pods.iter().map(|pod| &pod.id).collect();
    wait::until(activity, RUNTIME_TIMEOUT, async || {
        processes::kill_cni_deletions(&ids).map_err(Problem::from)?;
        match cri.describe().await?.cni_networks {
            Some(networks) if !networks.iter().any(|name| name == TEARDOWN_NETWORK) => {
                because("the runtime has not loaded the temporary teardown network")
            }
            _ => Ok(()),
        }
    })
    .await
}

/// The runtime undoes a cancelled start, so one call of the plugin is followed by another.
async fn await_unlisted(
    cri: &Cri,
    sandboxes: &BTreeSet<SandboxId>,
    dir: Option<&Path>,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    const QUIET: Duration = Duration::from_secs(1);
    let started = Instant::now();
    let mut last_call = started;
    wait::until(activity, START_LIMIT, async || {
        if !processes::sandboxes_with_cni_calls().map_err(Problem::from)?.is_disjoint(sandboxes) {
            last_call = Instant::now();
        }
        if started.elapsed() >= TEARDOWN_STALL {
            processes::kill_cni_calls(sandboxes).map_err(Problem::from)?;
        }
        if last_call.elapsed() < QUIET {
            return because("their network plugin is still running");
        }
        let mut pending = sandboxes & &cri::sandboxes_in(dir).map_err(Problem::from)?;
        for listed in cri.sandboxes().await? {
            pending.remove(&listed.id);
        }
        if pending.is_empty() {
            return Ok(());
        }
        let ids = some_of(pending.iter().map(|id| &id.0));
        because(format!("the runtime is still creating the sandbox {ids}"))
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the pod counts as released, and how often its removal was asked for.
    async fn outcome(retry: Retry, failing_stops: u32, failing_removals: u32) -> (bool, u32) {
        let (stops, removals) = (Cell::new(0), Cell::new(0));
        let call = |calls: &Cell<u32>, failing| {
            if calls.replace(calls.get() + 1) < failing { Err(()) } else { Ok(()) }
        };
        let stop = async || call(&stops, failing_stops);
        let remove = async || call(&removals, failing_removals);
        (release_one(stop, remove, retry, drop).await, removals.get())
    }

    #[tokio::test]
    async fn a_second_stop_counts_only_where_it_calls_the_plugin() {
        let outcomes = tokio::join!(
            outcome(Retry::Releases, 1, 0),
            outcome(Retry::ProvesNothing, 1, 0),
            outcome(Retry::ProvesNothing, 0, 0),
            outcome(Retry::ProvesNothing, 0, 1),
        );
        assert_eq!(outcomes, ((true, 1), (false, 0), (true, 1), (true, 2)));
    }
}
