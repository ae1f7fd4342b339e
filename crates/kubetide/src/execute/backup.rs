//! Taking a backup, and deleting those that it supersedes.

use kubetide_core::backup::{self, Completeness, ConfigOrigin, Index, Retention, Snapshot};
use kubetide_core::planner::backup::{admit, check_existing_file};
use kubetide_core::step::{Backup, BackupStep};
use kubetide_core::{Fact, Problem, problem};
use kubetide_drivers::archive::{Item, Scratch};
use kubetide_drivers::delete;

use super::in_background;
use crate::observe::backup::{self as observe, Source};
use crate::observe::recovery::restore;
use crate::output::Activity;

pub async fn perform(step: &BackupStep, activity: &Activity<'_>) -> Result<(), Problem> {
    match step {
        BackupStep::Take(backup) => take(backup, activity).await,
        BackupStep::Prune(retention) => prune(retention),
    }
}

async fn take(backup: &Backup, activity: &Activity<'_>) -> Result<(), Problem> {
    let Backup { sources, path, created, .. } = backup;
    let ((backup_conditions, source), documents) =
        tokio::join!(observe::backup_conditions(backup), observe::documents(sources));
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

    let scratch = Scratch::new(backup::scratch_dir(path, &sources.node))?;
    let mut snapshot = None;
    if let Some(Source { client, cluster, members, snapshot_source }) = source {
        client.snapshot(&scratch.snapshot()).await?;
        let revision = scratch.revision()?;
        snapshot =
            Some(Snapshot { cluster, revision, members, had_quorum: snapshot_source.has_quorum });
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
    let backup = backup.clone();
    in_background(move || {
        scratch.pack(index, &items)?;
        let completeness = Completeness::of(&restore::check_restorable(&scratch.archive())?);
        check_existing_file(&backup, &observe::existing_file(&backup.path), &completeness)?;
        Ok(scratch.commit(&backup.path)?)
    })
    .await
}

fn prune(retention: &Retention) -> Result<(), Problem> {
    let found = observe::series(&retention.series)?;
    let Some(index) = found.get(&retention.newest).and_then(Fact::known) else {
        let newest = retention.newest.display();
        return Err(problem!(
            InvalidArchive,
            "{newest} is gone or damaged, so the older ones stay"
        ));
    };
    retention
        .judge(&found, &Completeness::of(index))
        .0
        .iter()
        .try_for_each(|path| Ok(delete::remove(path)?))
}
