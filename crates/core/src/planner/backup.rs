//! `backup`: writes an archive, and prunes old ones.

use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;

use crate::backup::{
    Completeness, ConfigOrigin, Etcd, Kind, Listing, Metadata, Packing, Retention, Series, Sources,
    scratch_dir,
};
use crate::base::words::list;
use crate::config::location::Location;
use crate::config::maintenance::{self, BackupSettings};
use crate::etcd::ClusterId;
use crate::health::checks;
use crate::kube::paths;
use crate::plan::{After, Plan, Task};
use crate::step::{Backup, BackupStep, Step};
use crate::{Fact, Problem, Refusal, problem};

const PHASE: &str = "backup";
const KEPT_FROM_UPGRADES: NonZeroUsize = NonZeroUsize::new(3).expect("three is not zero");
/// etcd may be on the same disk, and stops when that is full.
const SPARE_BYTES: u64 = 200_000_000;

#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    File(Location),
    /// kubetide names the archive.
    Directory {
        dir: Location,
        keep: Option<NonZeroUsize>,
    },
}

/// What decides whether a backup can be taken now.
#[derive(Clone, Debug, Default)]
pub struct BackupConditions {
    /// The file that is already at the archive's path. Unknown if it is not an archive.
    pub existing_file: Fact<Metadata>,
    /// The archive would be on another machine.
    pub is_remote: bool,
    /// Absent where the file system does not tell.
    pub free_bytes: Option<u64>,
    /// The member that would give the snapshot. Absent if none is wanted.
    pub snapshot_source: Fact<SnapshotSource>,
    pub is_api_down: bool,
}

impl BackupConditions {
    fn taken(&self, backup: &Backup) -> Option<&Metadata> {
        self.existing_file.known().filter(|_| is_taken(backup, &self.existing_file))
    }

    /// Of the archive if it has been taken, and else of the one that would be.
    fn completeness(&self, backup: &Backup) -> Completeness {
        if let Some(taken) = self.taken(backup) {
            return taken.completeness.clone();
        }
        let snapshot = self.snapshot_source.known().map(|source| source.has_quorum);
        let origin = if self.is_api_down { ConfigOrigin::Host } else { ConfigOrigin::Api };
        Completeness::expected(&backup.sources, snapshot, origin)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct SnapshotSource {
    pub database_bytes: u64,
    pub has_quorum: bool,
    pub cluster: ClusterId,
}

#[derive(Clone, Debug)]
pub struct Intent {
    pub backup: Backup,
    pub retention: Option<Retention>,
}

#[derive(Clone, Debug, Default)]
pub struct BackupFacts {
    pub backup_conditions: BackupConditions,
    /// The files of the series that is to be pruned.
    pub series: Listing,
}

impl Intent {
    pub fn new(
        sources: &Sources,
        to: &Destination,
        settings: &BackupSettings,
        without_etcd: bool,
        now: Timestamp,
    ) -> Result<Self, Problem> {
        if without_etcd && !sources.has_external_etcd() {
            return Err(problem!(Usage, "--without-etcd is only for a cluster with external etcd")
                .next("leave it out"));
        }
        let kind = if without_etcd { Kind::WithoutEtcd } else { Kind::Whole };
        Ok(Self::of_kind(kind, sources, to, settings, now))
    }

    pub fn scheduled(sources: &Sources, settings: &BackupSettings, now: Timestamp) -> Self {
        let to = Destination::Directory { dir: settings.directory(), keep: Some(settings.keep) };
        Self::of_kind(Kind::Scheduled, sources, &to, settings, now)
    }

    fn of_kind(
        kind: Kind,
        sources: &Sources,
        to: &Destination,
        settings: &BackupSettings,
        created: Timestamp,
    ) -> Self {
        let is_scheduled = kind == Kind::Scheduled;
        let (to, retention) = match to {
            Destination::File(file) => (file.clone(), None),
            Destination::Directory { dir, keep } => {
                let series = Series { dir: dir.clone(), kind, node: sources.node.clone() };
                let file = series.at(created, !settings.recipients.is_empty());
                let (ca, newest) = (sources.ca.clone(), file.name());
                let keep_for = if is_scheduled { settings.keep_for } else { Duration::ZERO };
                (file, keep.map(|keep| Retention { series, ca, newest, created, keep, keep_for }))
            }
        };
        let backup = Backup {
            sources: sources.clone(),
            created,
            // An external etcd may hold other clusters too, so it is saved only when asked for.
            with_snapshot: kind == Kind::Whole || !sources.has_external_etcd(),
            recipients: settings.recipients.clone(),
            // Whoever types a directory has chosen it.
            may_leave_unencrypted: settings.allows_unencrypted
                || !is_scheduled && to.bucket.is_none(),
            to,
        };
        Self { backup, retention }
    }
}

/// Steps to run in order. The archive stays on the host, so that a rollback needs no key.
pub fn before_upgrade(sources: &Sources, now: Timestamp) -> Vec<Step> {
    let settings = BackupSettings::default();
    let to = Destination::Directory { dir: settings.directory(), keep: Some(KEPT_FROM_UPGRADES) };
    let Intent { backup, retention } =
        Intent::of_kind(Kind::BeforeUpgrade, sources, &to, &settings, now);
    let steps = [BackupStep::Take(Box::new(backup))].into_iter();
    steps.chain(retention.map(BackupStep::Prune)).map(Step::from).collect()
}

pub fn plan(Intent { backup, retention }: &Intent, facts: &BackupFacts) -> Result<Plan, Refusal> {
    let mut plan = Plan::default();
    let mut taken = After::START;
    if !is_taken(backup, &facts.backup_conditions.existing_file) {
        plan.warnings = admit(backup, &facts.backup_conditions)?;
        let mut task = Task::new(PHASE, BackupStep::Take(Box::new(backup.clone())));
        if let Some(earlier) = facts.backup_conditions.existing_file.known() {
            task = task.because(format!("it replaces the backup of {:.0}", earlier.created));
        }
        taken = plan.then(&taken, [task]);
    }
    if let Some(retention) = retention {
        let conditions = &facts.backup_conditions;
        let source = conditions.snapshot_source.known().map(|it| it.cluster);
        let etcd = conditions.taken(backup).map_or(source, |it| it.etcd_cluster);
        let (superseded, kept) =
            retention.judge(&facts.series, &conditions.completeness(backup), etcd);
        plan.kept = kept;
        let task = Task::new(PHASE, BackupStep::Prune(retention.clone()))
            .because(format!("it deletes {}", list(&superseded)));
        plan.then(&taken, (!superseded.is_empty()).then_some(task));
    }
    Ok(plan)
}

pub fn is_taken(backup: &Backup, existing_file: &Fact<Metadata>) -> bool {
    existing_file
        .known()
        .is_some_and(|it| it.created == backup.created && it.ca == backup.sources.ca)
}

/// Refuses a backup that cannot be taken, or gives the warnings that go with it. The step asks
/// again just before it acts.
pub fn admit(
    backup: &Backup,
    backup_conditions: &BackupConditions,
) -> Result<Vec<String>, Problem> {
    let Backup { sources, to, with_snapshot, .. } = backup;
    to.as_local().map_or(Ok(()), |path| check_place(sources, path))?;
    check_encryption(backup, backup_conditions.is_remote)?;
    if !with_snapshot || backup_conditions.snapshot_source.is_known() {
        check_existing_file(
            backup,
            &backup_conditions.existing_file,
            &backup_conditions.completeness(backup),
        )?;
    }
    let mut warnings =
        Vec::from_iter(sources.gathered.omitted.iter().map(|it| format!("not backed up: {it}")));
    if !with_snapshot {
        warnings.push("etcd is external, and the backup holds none of its data".into());
        return Ok(warnings);
    }
    let Fact::Known(snapshot_source) = &backup_conditions.snapshot_source else {
        let reason = backup_conditions.snapshot_source.why_unknown().unwrap_or("it was not asked");
        let next = if sources.has_external_etcd() {
            "fix that; or back etcd up by its own means, and run: kubetide backup --without-etcd"
        } else {
            "find out why with: kubetide doctor"
        };
        return Err(problem!(EtcdUnreachable, "cannot take an etcd snapshot: {reason}").next(next));
    };
    // The snapshot and its copy in the archive exist side by side for a moment.
    let needed = snapshot_source.database_bytes.saturating_mul(2).saturating_add(SPARE_BYTES);
    let scratch = scratch_dir(to, &sources.node, backup_conditions.is_remote);
    if let Some(problem) = checks::disk_space(
        to.as_local()
            .filter(|path| path.parent() == scratch.parent())
            .or(scratch.parent())
            .unwrap_or(&scratch),
        backup_conditions.free_bytes,
        needed,
    ) {
        return Err(problem.next("free space there, or name a directory on another disk"));
    }
    if !snapshot_source.has_quorum {
        warnings.push("etcd has no quorum, so the snapshot may lack the latest writes".into());
    }
    Ok(warnings)
}

fn check_encryption(
    Backup { to, recipients, may_leave_unencrypted, .. }: &Backup,
    is_remote: bool,
) -> Result<(), Problem> {
    match Packing::of(&to.name()).is_encrypted {
        true if recipients.is_empty() => {
            Err(problem!(Usage, "{to} is to be encrypted, and there is no key to encrypt it for")
                .next("pass --recipient, or set backup.recipients"))
        }
        false if is_remote && !may_leave_unencrypted => {
            let next =
                if recipients.is_empty() { maintenance::ENCRYPT } else { "end its name with .age" };
            Err(problem!(
                DataAtRisk,
                "{to} would take the cluster's keys and Secrets off this host unencrypted"
            )
            .next(next))
        }
        _ => Ok(()),
    }
}

/// Only an earlier backup of the same cluster may be replaced, and not by one that holds less.
pub fn check_existing_file(
    backup: &Backup,
    existing_file: &Fact<Metadata>,
    new: &Completeness,
) -> Result<(), Problem> {
    let why = match existing_file {
        Fact::Absent => None,
        Fact::Known(old) if old.ca != backup.sources.ca => {
            Some("it is a backup of another cluster".into())
        }
        Fact::Known(old) => new.shortfall(&old.completeness),
        Fact::Unknown(reason) => Some(reason.clone()),
    };
    let Some(why) = why else { return Ok(()) };
    Err(problem!(Conflict, "{} exists, and will not be replaced", backup.to)
        .detail(why)
        .next("name another file, or move that one away"))
}

/// There a backup would be deleted by a reset, read as a pod, or packed into the next one.
fn check_place(sources: &Sources, path: &Path) -> Result<(), Problem> {
    let mut taken =
        [paths::KUBELET_DIR, paths::MANIFESTS_DIR, paths::TMP_DIR].map(Path::new).to_vec();
    taken.push(&sources.pki_dir);
    if let Etcd::Stacked { data_dir, .. } = &sources.etcd {
        taken.push(data_dir);
    }
    match taken.iter().find(|dir| path.starts_with(dir)) {
        Some(dir) => Err(problem!(
            Usage,
            "{} is the cluster's own directory, and not a safe place for its backup",
            dir.display()
        )
        .next(format!("name another, such as {}", paths::BACKUP_DIR))),
        None => Ok(()),
    }
}
