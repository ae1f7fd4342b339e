//! What a backup would hold, and whether it can be taken.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use futures::future::{OptionFuture, join_all};
use kubetide_core::agent::{SETTINGS, Settings};
use kubetide_core::backup::Listing;
use kubetide_core::backup::Metadata;
use kubetide_core::backup::{self, ConfigOrigin, HostFacts, Role, Series, Sources};
use kubetide_core::codec::yaml;
use kubetide_core::config::location::Location;
use kubetide_core::etcd::Member;
use kubetide_core::kube::{ApiAccess, Component, paths};
use kubetide_core::planner::backup::{BackupConditions, SnapshotSource};
use kubetide_core::planner::backup::{BackupFacts, Intent, is_taken};
use kubetide_core::render::objects::agent::config_map_reference;
use kubetide_core::render::objects::{KUBEADM_CONFIG, KUBELET_CONFIG};
use kubetide_core::step::Backup;
use kubetide_core::{Fact, Problem, problem};
use kubetide_drivers::archive::store::{self, Store};
use kubetide_drivers::etcd::{Client, Etcd, EtcdError};
use kubetide_drivers::{archive, files, machine, state};

use super::admin::ControlPlane;
use super::etcd::LONG_TIMEOUT;
use super::{certs, nodes, this_host};

/// Asks nothing of the cluster.
pub async fn sources() -> Result<Sources, Problem> {
    let here = ControlPlane::here().await?.ok_or_else(|| {
        problem!(
            WrongRole,
            "this host is not a control plane, or its API server's manifest is gone"
        )
        .next("take the backup on a control plane")
    })?;
    let stored = super::stored(&here.ca_file)?.0;
    let (layout, layout_facts) = this_host::layout(&stored).await?;
    let pki_dir = layout_facts.pki_dir(&stored);
    let host = HostFacts {
        node: here.name,
        api: here.address,
        ca: certs::in_file(&here.ca_file)?.pin,
        pki_files: pki_files(&pki_dir)?,
        damaged_keys: certs::damage::on_host(&pki_dir),
        pki_dir,
        manifests: files::list(Path::new(paths::MANIFESTS_DIR))?.unwrap_or_default(),
        stacked: layout.stacked_etcd().cloned(),
        kubelet_config: layout_facts.kubelet_config_file().into(),
        kubelet_version: machine::kubelet_version().await.known().cloned(),
        texts: layout_facts.files,
    };
    let gathered = backup::gather(&host, |path| Ok(archive::classify(path)?))?;
    Sources::new(host, gathered)
}

fn pki_files(dir: &Path) -> Result<Vec<PathBuf>, Problem> {
    let (mut found, etcd) = (files::list_deep(dir)?, dir.join("etcd"));
    // The listing follows no symlink to a directory, and no flag names the key of etcd's CA.
    if etcd.is_symlink() && etcd.is_dir() {
        found.extend(files::list_deep(&etcd)?);
    }
    Ok(found)
}

/// The member that the snapshot is taken from.
pub struct Source {
    pub client: Client,

    pub members: Vec<Member>,
    pub snapshot_source: SnapshotSource,
}

pub async fn backup_conditions(
    backup: &Backup,
) -> Result<(BackupConditions, Option<Source>), Problem> {
    let source = OptionFuture::from(backup.with_snapshot.then(|| source(&backup.sources)));
    let (source, stored) = tokio::join!(source, stored_documents(&backup.sources));
    let source = source.transpose();
    let snapshot_source =
        source.as_ref().map(|source| source.as_ref().map(|source| source.snapshot_source));
    let is_remote = store::is_remote(&backup.to);
    let backup_conditions = BackupConditions {
        existing_file: existing_file(&backup.to).await?,
        is_remote,
        free_bytes: archive::free_bytes(&backup::scratch_dir(
            &backup.to,
            &backup.sources.node,
            is_remote,
        )),
        snapshot_source: Fact::from_lookup(snapshot_source),
        is_api_down: stored.is_none(),
    };
    Ok((backup_conditions, source.ok().flatten()))
}

/// A member that is part of a quorum, or else any that answers, this host's own first.
async fn source(sources: &Sources) -> Result<Source, EtcdError> {
    let etcd = Etcd::new(&sources.etcd_access).await?;
    let ask = async |client: Client, has_quorum| {
        let (status, (cluster, members)) =
            tokio::try_join!(client.status(), client.members(false))?;
        let snapshot_source =
            SnapshotSource { database_bytes: status.database_bytes, has_quorum, cluster };
        Ok::<_, EtcdError>(Source { client, members, snapshot_source })
    };
    let failure = match etcd.confirmed_members(LONG_TIMEOUT).await {
        Ok((voter, _)) => return ask(voter, true).await,
        Err(failure) => failure,
    };
    let mut urls = Vec::from_iter(&sources.etcd_access.hints);
    urls.sort_by_key(|url| url.address() != Some(sources.api.ip()));
    let answers = urls.into_iter().map(async |url| ask(etcd.client(url)?, false).await);
    join_all(answers).await.into_iter().flatten().next().ok_or(failure)
}

pub async fn existing_file(archive: &Location) -> Result<Fact<Metadata>, Problem> {
    Store::at(&archive.parent())?.describe(&archive.name()).await
}

pub async fn series(series: &Series) -> Result<Listing, Problem> {
    Store::at(&series.dir)?.list(|name| series.names(name)).await
}

pub async fn observe(Intent { backup, retention }: &Intent) -> Result<BackupFacts, Problem> {
    let existing_file = existing_file(&backup.to).await?;
    let backup_conditions = if is_taken(backup, &existing_file) {
        BackupConditions { existing_file, ..BackupConditions::default() }
    } else {
        backup_conditions(backup).await?.0
    };
    let series = OptionFuture::from(retention.as_ref().map(|it| series(&it.series))).await;
    Ok(BackupFacts { backup_conditions, series: series.transpose()?.unwrap_or_default() })
}

/// The cluster's configuration, kubelet configuration and settings, as text.
pub async fn documents(
    sources: &Sources,
) -> Result<(ConfigOrigin, BTreeMap<Role, String>), Problem> {
    if let Some(documents) = stored_documents(sources).await {
        return Ok((ConfigOrigin::Api, documents));
    }
    let served = certs::in_file(&sources.pki_dir.join("apiserver.crt")).ok();
    let cluster = backup::cluster_configuration(
        sources,
        &super::read_files(Component::ALL.map(Component::manifest_path))?,
        super::server_of(Path::new(paths::ADMIN_CONF)),
        served.as_ref(),
    )?;
    let settings = state::read::<Settings>(SETTINGS).ok().flatten();
    let documents = present([
        (Role::ClusterConfiguration, Some(cluster)),
        (Role::KubeletConfiguration, files::read_optional(&sources.kubelet_config)?),
        (Role::Settings, settings.map(|it| yaml::to_string(&it.cluster.to_document()))),
    ]);
    Ok((ConfigOrigin::Host, documents))
}

async fn stored_documents(sources: &Sources) -> Option<BTreeMap<Role, String>> {
    let named = ApiAccess::file(paths::ADMIN_CONF);
    match documents_at(&named.clone().at(sources.api)).await {
        None => documents_at(&named).await,
        found => found,
    }
}

async fn documents_at(access: &ApiAccess) -> Option<BTreeMap<Role, String>> {
    let api = super::probing_api(access).await.ok()?;
    let settings = config_map_reference();
    let (cluster, kubelet, settings) = tokio::try_join!(
        nodes::config_text(&api, KUBEADM_CONFIG, "ClusterConfiguration"),
        nodes::config_text(&api, KUBELET_CONFIG, "kubelet"),
        nodes::config_text(&api, &settings.name, "Cluster"),
    )
    .ok()?;
    Some(present([
        (Role::ClusterConfiguration, Some(cluster?)),
        (Role::KubeletConfiguration, Some(kubelet?)),
        (Role::Settings, settings),
    ]))
}

fn present(documents: [(Role, Option<String>); 3]) -> BTreeMap<Role, String> {
    documents.into_iter().filter_map(|(role, text)| Some((role, text?))).collect()
}
