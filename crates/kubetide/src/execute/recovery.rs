//! Steps that give this host the data of a new, one-member etcd.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::future::try_join_all;
use kubetide_core::backup::{Entry, Role};
use kubetide_core::base::words::list;
use kubetide_core::config::Timeouts;
use kubetide_core::etcd::AlarmKind;
use kubetide_core::etcd::EtcdAccess;
use kubetide_core::etcd::split_brain::RecoveryRecord;
use kubetide_core::facts::{ContainerId, Owner};
use kubetide_core::health::vitals::error_lines;
use kubetide_core::kube::{Component, ImageRef};
use kubetide_core::state::RECOVERY;
use kubetide_core::state::recovery::Recovery;
use kubetide_core::step::{InitialMember, RecoveryStep, Staging};
use kubetide_core::{Problem, problem};
use kubetide_drivers::cri::{Cri, CriError, Ended, OneOff};
use kubetide_drivers::etcd::EtcdError;
use kubetide_drivers::etcd::{self, Client, Etcd};
use kubetide_drivers::{accounts, archive, delete, files, state};

use super::host::read_pod_log;
use super::{Executor, in_background, node};
use crate::output::Activity;
use crate::wait::{self, NotYet, because};

/// For etcd or its tool to work through a database of several gigabytes on a slow disk.
const TOOL_LIMIT: Duration = Duration::from_mins(30);
/// Without a quorum, etcd may never finish stopping. A kill costs nothing by then: it writes what
/// it has applied to its database ten times a second.
const ETCD_GRACE: Duration = Duration::from_secs(3);
const SERVING: &[Component] =
    &[Component::ApiServer, Component::ControllerManager, Component::Scheduler];
/// etcd wants a port even in the name of a Unix socket, which it makes in its working directory.
const CLIENT_SOCKET: &str = "client:0";

pub async fn perform(
    executor: &Executor<'_>,
    step: &RecoveryStep,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    match step.clone() {
        RecoveryStep::Begin(progress) => state::write(RECOVERY, &progress),
        RecoveryStep::StopControlPlane(socket) => {
            // Only etcd has anything to lose, so it goes last, once nothing writes to it.
            let cri = Cri::new(&socket)?;
            stop(&cri, SERVING, Duration::ZERO).await?;
            Ok(stop(&cri, &[Component::Etcd], ETCD_GRACE).await?)
        }
        RecoveryStep::StopServing(socket) => {
            Ok(stop(&Cri::new(&socket)?, SERVING, Duration::ZERO).await?)
        }
        RecoveryStep::HoldPeerPort(port) => {
            // If it is taken, the old member still runs, which serves as well.
            executor.peer_port.replace(std::net::TcpListener::bind(port.to_string()).ok());
            Ok(())
        }
        RecoveryStep::Record(access, record) => {
            let record = record.ok_or_else(|| problem!(Internal, "the new etcd has no ID yet"))?;
            let save = async || save_record(&access, &record, activity).await;
            let saved = wait::until(
                activity,
                Timeouts::default().control_plane_component_health_check,
                save,
            )
            .await;
            saved.map_err(|problem| problem.next(read_pod_log(Component::Etcd.name())))
        }
        RecoveryStep::Clear(staging) => {
            Cri::new(&staging.socket)?.remove_one_offs().await?;
            in_background(move || Ok(delete::remove(&staging.directory())?)).await
        }
        RecoveryStep::Copy(staging) => in_background(move || copy(&staging)).await,
        RecoveryStep::Force { staging, name, quota } => {
            let cri = Cri::new(&staging.socket)?;
            let forced = force(&cri, &staging, &name, quota.as_deref(), activity).await;
            forced.and(cri.remove_one_offs().await.map_err(Problem::from))?;
            // The next step needs as much room again.
            in_background(move || Ok(delete::remove(&staging.directory().join(Staging::COPY))?))
                .await
        }
        RecoveryStep::Unpack { staging, archive } => {
            in_background(move || unpack(&staging, &archive)).await
        }
        RecoveryStep::Rebuild { staging, initial_member, bump, progress } => {
            let cri = Cri::new(&staging.socket)?;
            let made = rebuild(&cri, &staging, &initial_member, bump, &progress, activity).await;
            made.and(cri.remove_one_offs().await.map_err(Problem::from))?;
            in_background(move || record_rebuilt(&staging, *progress)).await
        }
        RecoveryStep::Place(staging) => {
            Ok(etcd::place_member(&staging.directory().join(Staging::NEW), &staging.data_dir)?)
        }
        RecoveryStep::PutBack { aside, data_dir } => {
            in_background(move || put_back(&aside, &data_dir)).await
        }
        RecoveryStep::Extract { archive, entries } => {
            in_background(move || extract(&archive, &entries)).await
        }
        RecoveryStep::AwaitComponents { socket, components, limit } => {
            let cri = Cri::new(&socket)?;
            let started = wait::until(activity, limit, async || {
                let runs = cri.component_runs().await?;
                let runs = |it: &&Component| {
                    runs.iter().any(|run| run.component == **it && run.exit.is_none())
                };
                let down = list(components.iter().filter(|it| !runs(it)));
                if down.is_empty() { Ok(()) } else { because(format!("not running: {down}")) }
            });
            started.await.map_err(|problem| problem.next(read_pod_log("kube")))
        }
        RecoveryStep::DeleteNodes { api, nodes, .. } => {
            for (name, steps) in &nodes {
                for step in steps {
                    node::perform(&api, name, step, executor.api_timeout, activity).await?;
                }
            }
            Ok(())
        }
        RecoveryStep::Finish => state::discard(RECOVERY),
    }
}

async fn stop(cri: &Cri, components: &[Component], grace: Duration) -> Result<(), CriError> {
    let (containers, pods) = tokio::try_join!(cri.containers(), cri.sandboxes())?;
    let pods = pods.iter().filter(|pod| components.iter().any(|it| pod.is_static(*it)));
    let theirs = pods.flat_map(|pod| containers.iter().filter(|it| it.sandbox == pod.id));
    try_join_all(theirs.filter(|it| it.running).map(|it| cri.stop_container(it, grace)))
        .await
        .map(drop)
}

async fn save_record(
    access: &EtcdAccess,
    record: &RecoveryRecord,
    activity: &Activity<'_>,
) -> Result<(), NotYet> {
    let (client, _) = Etcd::new(access).await?.confirmed_members(ETCD_GRACE).await?;
    let whole = record.clone().after(client.recovery_record().await?);
    let save =
        async || client.put(RecoveryRecord::KEY, &serde_json::json!(whole).to_string()).await;
    let mut saved = save().await;
    if saved.as_ref().is_err_and(EtcdError::is_no_space) {
        // The alarm has come with the data.
        client.compact_all().await?;
        client.defragment().await?;
        client.disarm_all(AlarmKind::NoSpace).await?;
        saved = save().await;
    }
    match saved {
        // A cluster that is back must not be called lost for this.
        Err(error) if error.is_no_space() => {
            activity.progress.warn(
                "etcd's database is full, so the old members cannot learn that they are superseded; to raise its quota: kubetide doctor --fix",
            );
            Ok(())
        }
        saved => Ok(saved?),
    }
}

fn open(staging: &Staging) -> Result<(), Problem> {
    files::create_dir(&staging.data_dir, 0o700)?;
    Ok(files::create_dir(&staging.directory(), 0o700)?)
}

fn copy(staging: &Staging) -> Result<(), Problem> {
    open(staging)?;
    let (member, to) = (staging.data_dir.join("member"), staging.directory().join(Staging::COPY));
    // etcd would follow a copied symlink to the original.
    let parts = ["member", "member/wal", "member/snap", "member/snap/db"];
    if let Some(link) = parts.map(|it| staging.data_dir.join(it)).iter().find(|it| it.is_symlink())
    {
        return Err(problem!(Unsupported, "{} is a symlink", link.display())
            .next("replace it with its target, then run this again"));
    }
    files::create_dir(&to, 0o700)?;
    Ok(delete::copy_tree(&member, &to.join("member"))?)
}

fn unpack(staging: &Staging, archive: &Path) -> Result<(), Problem> {
    open(staging)?;
    let index = archive::read_index(archive)?;
    let entry = index
        .entry(Role::Snapshot)
        .ok_or_else(|| problem!(InvalidArchive, "the archive has no etcd snapshot"))?;
    archive::extract(archive, entry, &staging.directory().join(Staging::SNAPSHOT))
}

/// A file reaches `aside` only whole, so what is in its place now is the new one, or a remnant.
fn put_back(aside: &Path, data_dir: &Path) -> Result<(), Problem> {
    let (member, root) = (aside.join("etcd/member"), aside.join("files"));
    let mut moves =
        Vec::from_iter(files::exists(&member)?.then(|| (member, data_dir.join("member"))));
    if files::exists(&root)? {
        let origin = |path: PathBuf| {
            Some((path.clone(), Path::new("/").join(path.strip_prefix(&root).ok()?)))
        };
        moves.extend(files::list_deep(&root)?.into_iter().filter_map(origin));
    }
    for (from, to) in moves {
        delete::remove(&to)?;
        delete::move_aside(&from, &to)?;
    }
    Ok(delete::remove(&root)?)
}

fn extract(archive: &Path, entries: &[Entry]) -> Result<(), Problem> {
    for (path, entry) in entries.iter().filter_map(|entry| Some((entry.path.as_ref()?, entry))) {
        if let Some(directory) = path.parent() {
            files::create_dir(directory, kubetide_core::render::dir_mode(directory))?;
        }
        archive::extract(archive, entry, path)?;
    }
    Ok(())
}

async fn force(
    cri: &Cri,
    staging: &Staging,
    name: &str,
    quota: Option<&str>,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    let mut command = vec![
        "etcd".to_owned(),
        "--force-new-cluster".to_owned(),
        format!("--name={name}"),
        format!("--data-dir={}", Staging::COPY),
        format!("--listen-client-urls=unix://{CLIENT_SOCKET}"),
        format!("--advertise-client-urls=unix://{CLIENT_SOCKET}"),
        "--listen-peer-urls=unix://peer:0".to_owned(),
    ];
    // Under the default quota, a large database would reject the writes in its own log.
    command.extend(quota.map(|bytes| format!("--quota-backend-bytes={bytes}")));
    let container = start(cri, staging, command).await?;
    let client = Client::on_socket(&staging.directory().join(CLIENT_SOCKET))?;
    wait::until(activity, TOOL_LIMIT, async || match cri.end_of(&container).await? {
        Some(ended) => Err(failure("etcd", &ended).into()),
        // It answers this only once it has applied all of its log.
        None => Ok(client.members(true).await.map(drop)?),
    })
    .await?;
    Ok(client.snapshot(&staging.directory().join(Staging::SNAPSHOT)).await?)
}

async fn rebuild(
    cri: &Cri,
    staging: &Staging,
    initial_member: &InitialMember,
    bump: u64,
    progress: &Recovery,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    let peer_urls =
        Vec::from_iter(initial_member.peer_urls.iter().map(ToString::to_string)).join(",");
    let command = |program: &str| {
        let words = [program, "snapshot", "restore", Staging::SNAPSHOT, "--mark-compacted"];
        Vec::from_iter(words.map(String::from).into_iter().chain([
            format!("--bump-revision={bump}"),
            format!("--data-dir={}", Staging::NEW),
            format!("--name={}", initial_member.name),
            format!("--initial-cluster={}", initial_member.initial_cluster()),
            format!("--initial-advertise-peer-urls={peer_urls}"),
            // A new cluster ID, so that old members are rejected.
            format!("--initial-cluster-token=kubetide-{}", progress.started.as_microsecond()),
        ]))
    };
    let (program, container) = match start(cri, staging, command("etcdutl")).await {
        Err(error) if error.is_missing_binary() => match staging.image_with_etcdutl() {
            Some(image) => {
                obtain(cri, &image, &staging.image).await?;
                (
                    "etcdutl",
                    start(cri, &Staging { image, ..staging.clone() }, command("etcdutl")).await?,
                )
            }
            None => ("etcdctl", start(cri, staging, command("etcdctl")).await?),
        },
        started => ("etcdutl", started?),
    };
    wait::until(activity, TOOL_LIMIT, async || match cri.end_of(&container).await? {
        Some(Ended { code: 0, .. }) => Ok(()),
        Some(ended) => Err(failure(program, &ended).into()),
        None => because(format!("{program} is still running")),
    })
    .await
}

async fn obtain(cri: &Cri, image: &ImageRef, lacking: &ImageRef) -> Result<(), Problem> {
    if cri.has_image(image).await? {
        return Ok(());
    }
    cri.pull(image, TOOL_LIMIT).await.map_err(|error| {
        problem!(
            ImageUnavailable,
            "{lacking} has no etcdutl, and {image} cannot be pulled: {}",
            error.reason
        )
        .next("load that image into the runtime, then run this again")
    })
}

/// Once the progress record names the new data, a later run treats that data as complete.
fn record_rebuilt(staging: &Staging, mut progress: Recovery) -> Result<(), Problem> {
    let new = staging.directory().join(Staging::NEW);
    delete::remove(&staging.directory().join(Staging::SNAPSHOT))?;
    // etcd may run under an account of its own.
    if let Some(owner) = accounts::owner(&staging.data_dir)? {
        accounts::give(&new, Owner { mode: 0o700, ..owner })?;
    }
    etcd::sync_tree(&staging.directory())?;
    let identity = etcd::read_data_dir(&new)?.and_then(|disk| disk.identity);
    let unreadable = || problem!(Io, "the new data in {} cannot be read", new.display());
    progress.rebuilt = Some(identity.ok_or_else(unreadable)?);
    state::write(RECOVERY, &progress)
}

async fn start(
    cri: &Cri,
    staging: &Staging,
    command: Vec<String>,
) -> Result<ContainerId, CriError> {
    cri.start_one_off(OneOff { image: &staging.image, command, directory: &staging.directory() })
        .await
}

fn failure(program: &str, ended: &Ended) -> Problem {
    problem!(CommandFailed, "{program} has exited with code {}", ended.code)
        .details(error_lines(&ended.log))
        .next("fix what it reports and run this again; if the data is damaged, use another survivor or archive")
}
