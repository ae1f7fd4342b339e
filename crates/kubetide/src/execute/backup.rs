//! Taking a backup, and deleting those that it supersedes.

use kubetide_core::backup::Metadata;
use kubetide_core::backup::Packing;
use kubetide_core::backup::{self, ConfigOrigin, Index, Retention, Snapshot};
use kubetide_core::planner::backup::SnapshotSource;
use kubetide_core::planner::backup::{admit, check_existing_file};
use kubetide_core::step::{Backup, BackupStep};
use kubetide_core::{Fact, Problem, problem};
use kubetide_drivers::archive::encryption;
use kubetide_drivers::archive::store::Store;
use kubetide_drivers::archive::{Item, Scratch};

use super::in_background;
use crate::observe::backup::{self as observe, Source};
use crate::observe::recovery::restore;
use crate::output::Activity;

pub async fn perform(step: &BackupStep, activity: &Activity<'_>) -> Result<(), Problem> {
    match step {
        BackupStep::Take(backup) => take(backup, activity).await,
        BackupStep::Prune(retention) => prune(retention).await,
    }
}

async fn take(backup: &Backup, activity: &Activity<'_>) -> Result<(), Problem> {
    let Backup { sources, to, created, .. } = backup;
    let (conditions, documents) =
        tokio::join!(observe::backup_conditions(backup), observe::documents(sources));
    let (backup_conditions, source) = conditions?;
    admit(backup, &backup_conditions)?.iter().for_each(|warning| activity.progress.warn(warning));
    let (config_origin, documents) = documents?;
    if config_origin == ConfigOrigin::Host {
        activity.progress.warn(
            "the stored configuration cannot be read from the API, so it is rebuilt from this host's files",
        );
    }
    let mut items =
        Vec::from_iter(documents.into_iter().map(|(role, it)| Item::document(role, it)));
    for (path, role) in &sources.gathered.files {
        items.push(Item::file(*role, path)?);
    }

    let scratch =
        Scratch::new(backup::scratch_dir(to, &sources.node, backup_conditions.is_remote))?;
    let mut snapshot = None;
    if let Some(Source {
        client,
        members,
        snapshot_source: SnapshotSource { cluster, has_quorum, .. },
    }) = source
    {
        client.snapshot(&scratch.snapshot()).await?;
        let revision = scratch.revision()?;
        snapshot = Some(Snapshot { cluster, revision, members, had_quorum: has_quorum });
    }
    let index = Index {
        created: *created,
        kubetide_version: env!("CARGO_PKG_VERSION").into(),
        node: sources.node.clone(),
        api: sources.api,
        kubernetes_version: sources.kubernetes_version.clone(),
        ca: sources.ca.clone(),
        pki_dir: sources.pki_dir.clone(),
        etcd: sources.etcd.clone(),
        snapshot,
        config_origin,
        omitted: sources.gathered.omitted.iter().cloned().collect(),
        entries: Vec::new(),
    };
    let (packing, recipients) = (Packing::of(&to.name()), backup.recipients.clone());
    let (scratch, file, metadata) = in_background(move || {
        scratch.pack(index, &items, packing.is_compressed)?;
        let mut file = scratch.archive();
        let metadata = Metadata::of(&restore::check_restorable(&file)?);
        if packing.is_encrypted {
            encryption::encrypt(&file, &scratch.encrypted(), &recipients)?;
            file = scratch.encrypted();
        }
        Ok((scratch, file, metadata))
    })
    .await?;
    check_existing_file(backup, &observe::existing_file(to).await?, &metadata.completeness)?;
    let stored = Store::at(&to.parent())?
        .put(&file, &to.name(), metadata, &|so_far| activity.waiting(so_far))
        .await;
    drop(scratch);
    stored
}

async fn prune(retention: &Retention) -> Result<(), Problem> {
    let (found, store) =
        (observe::series(&retention.series).await?, Store::at(&retention.series.dir)?);
    let Some(newest) = found.get(&retention.newest).and_then(Fact::known) else {
        return Err(problem!(
            InvalidArchive,
            "{} is gone or damaged, so the older ones stay",
            retention.newest
        ));
    };
    for name in retention.judge(&found, &newest.completeness, newest.etcd_cluster).0 {
        store.delete(&name).await?;
    }
    Ok(())
}
