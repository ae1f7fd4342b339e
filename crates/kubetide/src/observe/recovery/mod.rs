//! What `recover` and `restore` both observe: this host's data, and the other members.

pub mod recover;
pub mod restore;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use futures::future::{OptionFuture, join_all, try_join_all};
use jiff::Timestamp;
use kubetide_core::Problem;
use kubetide_core::etcd::{EtcdAccess, EtcdCredential, EtcdUrl, Member, Port};
use kubetide_core::kube::{ApiAccess, CriSocket, HostPort, KUBELET_PORT, paths};
use kubetide_core::planner::recovery::{
    Disk, LocalState, Other, Reachability, RecoveredCluster, Room, names_of_lost,
};
use kubetide_core::state::recovery::Recovery;
use kubetide_core::state::{RECOVERY, SET_ASIDE_DIR};
use kubetide_core::step::Staging;
use kubetide_drivers::cri::Cri;
use kubetide_drivers::etcd::{self, Etcd, probe_port};
use kubetide_drivers::{archive, files, mounts, state, systemd};

use super::nodes::{self, Roster};
use super::{ready_api, with_retries};

/// An earlier run's progress, unless the host was reset or the cluster has grown since.
pub fn progress() -> Result<Option<Recovery>, Problem> {
    let Some(progress) = state::read::<Recovery>(RECOVERY)? else { return Ok(None) };
    let disk = disk(&progress.data_dir, Some(&progress))?;
    Ok((!disk.has_outlived(&progress, super::kubelet_keys_created())).then_some(progress))
}

/// Not one that the operator has given up, by letting the old member run again.
pub async fn unfinished() -> Result<Option<Recovery>, Problem> {
    let Some(progress) = progress()? else { return Ok(None) };
    let is_given_up = disk(&progress.data_dir, Some(&progress))?.has_old_data(Some(&progress))
        && kubetide_core::kube::Component::Etcd.manifest_path().exists()
        && systemd::unit(systemd::KUBELET).await?.is_some_and(|unit| unit.active);
    Ok((!is_given_up).then_some(progress))
}

fn disk(data_dir: &Path, progress: Option<&Recovery>) -> Result<Disk, Problem> {
    let staging = Staging::dir_in(data_dir);
    let is_aside =
        |part: &str| progress.map_or(Ok(false), |it| files::exists(&it.aside().join(part)));
    Ok(Disk {
        member: etcd::read_data_dir(data_dir)?,
        has_staging: files::exists(&staging)?,
        waiting: etcd::read_data_dir(&staging.join(Staging::NEW))?.and_then(|it| it.identity),
        has_set_aside: is_aside("etcd/member")? || is_aside("files")?,
        has_set_aside_manifests: is_aside(&format!("files{}", paths::MANIFESTS_DIR))?,
    })
}

fn room(data_dir: &Path) -> Room {
    let size = |path: &Path| path.metadata().map_or(0, |file| file.len());
    let total = |dir: PathBuf| {
        files::list_deep(&dir).unwrap_or_default().iter().map(|it| size(it)).sum::<u64>()
    };
    // A rename fails between two mounts even of one file system.
    let mounts = mounts::table().unwrap_or_default();
    let mount_of = |path: &Path| {
        let real = path.ancestors().find_map(|it| it.canonicalize().ok())?;
        mounts.iter().map(|mount| &mount.point).filter(|point| real.starts_with(point)).max()
    };
    let (aside, staged) = (Path::new(SET_ASIDE_DIR), total(Staging::dir_in(data_dir)));
    Room {
        free_for_data: archive::free_bytes(data_dir).map(|free| free + staged),
        free_for_set_aside: archive::free_bytes(aside),
        free_for_files: archive::free_bytes(paths::KUBERNETES_DIR.as_ref()),
        is_set_aside_elsewhere: mount_of(aside) != mount_of(data_dir),
        old_data_bytes: total(data_dir.join("member")),
        old_database_bytes: size(&data_dir.join("member/snap/db")),
    }
}

/// Without the others, and without the API.
async fn local(
    data_dir: &Path,
    socket: &CriSocket,
    progress: Option<Recovery>,
) -> Result<LocalState, Problem> {
    let runs = async { Cri::new(socket)?.component_runs().await }.await.map_err(|error| {
        Problem::from(error).next("start the runtime (systemctl start containerd, or crio)")
    })?;
    Ok(LocalState {
        now: Timestamp::now(),
        kubelet_keys_created: super::kubelet_keys_created(),
        disk: disk(data_dir, progress.as_ref())?,
        room: room(data_dir),
        progress,
        is_kubelet_active: systemd::unit(systemd::KUBELET).await?.is_some_and(|unit| unit.active),
        running: runs.iter().filter(|run| run.exit.is_none()).map(|run| run.component).collect(),
        ..LocalState::default()
    })
}

async fn recovered_cluster(progress: &Recovery) -> Result<Option<RecoveredCluster>, Problem> {
    let access = ApiAccess::file(paths::ADMIN_CONF).at(progress.api);
    let Ok(api) = ready_api(&access).await else { return Ok(None) };
    let nodes = with_retries(async || Roster::of_all(&api).await).await?.nodes;
    let names = Vec::from_iter(names_of_lost(progress, &nodes).into_keys());
    let read = async || try_join_all(names.iter().map(|name| nodes::traces(&api, name))).await;
    let traces = with_retries(read).await?;
    Ok(Some(RecoveredCluster { nodes, traces: BTreeMap::from_iter(names.into_iter().zip(traces)) }))
}

/// With this host's own keys, which it may lack.
async fn etcd_at(pki_dir: &Path, hints: impl IntoIterator<Item = EtcdUrl>) -> Option<Etcd> {
    let credential = EtcdCredential::of_member(pki_dir);
    Etcd::new(&EtcdAccess { credential, hints: hints.into_iter().collect() }).await.ok()
}

async fn probe_members(members: Vec<Member>) -> Vec<Other> {
    join_all(members.into_iter().map(async |member| {
        let urls = member.likely_client_urls().into_iter().chain(member.peer_urls.clone());
        let servers = Vec::from_iter(urls.filter_map(|url| url.server()));
        let kubelet = servers.last().map(|it| HostPort { port: KUBELET_PORT, ..it.clone() });
        let kubelet = OptionFuture::from(kubelet.as_ref().map(probe_port));
        let (etcd, kubelet) = tokio::join!(join_all(servers.iter().map(probe_port)), kubelet);
        Other { seen: Reachability::from_ports(&etcd, &kubelet.unwrap_or(Port::Closed)), member }
    }))
    .await
}
