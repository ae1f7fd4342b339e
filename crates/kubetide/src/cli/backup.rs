//! `kubetide backup`.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use kubetide_core::backup::{DEFAULT_DIR, Etcd, Index};
use kubetide_core::base::words::{bytes, count};
use kubetide_core::engine::Failure;
use kubetide_core::planner::backup::{self, BackupConditions, BackupFacts, Destination, Intent};
use kubetide_core::{Fact, Problem, problem};
use kubetide_drivers::files;
use serde_json::json;

use super::input::{self, RunArgs};
use crate::engine;
use crate::observe;
use crate::output::{Progress, report};

#[derive(clap::Args)]
pub struct Args {
    /// The archive, or a directory in which it gets a name with the time [default: /var/backups/kubetide/]
    file: Option<PathBuf>,
    /// Afterwards, delete all but the newest N of this node's backups in that directory
    #[arg(long, value_name = "N")]
    keep: Option<NonZeroUsize>,
    /// Leave out the snapshot of an external etcd, which has backups of its own
    #[arg(long)]
    without_etcd: bool,
    #[command(flatten)]
    run: RunArgs,
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    let to = destination(args.file, args.keep).map_err(Failure::usage)?;
    let mode = args.run.mode(true);
    // It also keeps the files from changing half way through.
    let _lock = input::claim_host("backup", mode, &[])?;
    let sources = observe::backup::sources().await.map_err(Failure::refused)?;
    let intent =
        Intent::new(&sources, &to, args.without_etcd, Timestamp::now()).map_err(Failure::usage)?;
    let before = series(&intent)?;
    let observe = async || observe(&intent).await;
    let outcome = engine::run_with(observe, |it| backup::plan(&intent, it), mode, progress).await?;

    let path = &intent.backup.path;
    let deleted = Vec::from_iter(before.into_keys().filter_map(|path| {
        (!outcome.facts.series.contains_key(&path)).then(|| path.display().to_string())
    }));
    let mut fields =
        json!({"node": sources.node, "file": path.to_string_lossy(), "deleted": deleted});
    let mut text = String::new();
    if let Some(index) =
        outcome.facts.backup_conditions.existing_file.known().filter(|_| !outcome.dry_run)
    {
        let size = path.metadata().map_or(0, |file| file.len());
        fields["bytes"] = size.into();
        fields["revision"] = json!(index.snapshot.as_ref().map(|snapshot| snapshot.revision));
        text = describe(path, size, index);
    }
    text += &(report::items("Deleted:", &deleted) + &report::account(&outcome));
    report::print(&outcome, args.run.output, progress, &text, fields)
}

fn describe(path: &Path, size: u64, index: &Index) -> String {
    let etcd = index.snapshot.as_ref().map(|it| format!("etcd at revision {} and ", it.revision));
    let mut text = format!(
        "Saved and verified {}\nIt has {}{}, in {}.\n",
        path.display(),
        etcd.unwrap_or_default(),
        count(index.files().count(), "file"),
        bytes(size),
    );
    if let (Etcd::External { .. }, Some(_)) = (&index.etcd, &index.snapshot) {
        text += "etcd is external: the snapshot has all that it stores, for etcd's own tools to restore.\n";
    }
    text + "It has the cluster's keys too. Keep a copy on another machine, where only admins can read it.\n"
}

fn destination(file: Option<PathBuf>, keep: Option<NonZeroUsize>) -> Result<Destination, Problem> {
    let Some(file) = file else {
        return Ok(Destination::Directory { dir: DEFAULT_DIR.into(), keep });
    };
    if file == Path::new("-") {
        let problem =
            problem!(Usage, "a backup is read back to check it, so it cannot go to a pipe");
        return Err(problem.next("name a file or a directory"));
    }
    if looks_remote(&file) {
        let problem = problem!(
            Usage,
            "{} looks like a place on another machine, and backup writes only local files",
            file.display()
        );
        return Err(problem.next("save it here and copy it there, or mount that place; if a local name is meant, start it with ./"));
    }
    let is_dir = file.is_dir() || file.as_os_str().as_encoded_bytes().ends_with(b"/");
    let path = std::path::absolute(&file)
        .map_err(|error| problem!(Io, "cannot find {}: {error}", file.display()))?;
    let path = PathBuf::from_iter(path.components());
    let mut directories = path.ancestors().skip(usize::from(!is_dir));
    if let Some(other) = directories.find(|it| it.exists() && !it.is_dir()) {
        return Err(problem!(Usage, "{} is not a directory", other.display()));
    }
    let resolved = |dir: &Path| Ok::<_, Problem>(files::resolve(dir)?.unwrap_or(dir.to_owned()));
    match path.parent().zip(path.file_name()).filter(|_| !is_dir) {
        None => Ok(Destination::Directory { dir: resolved(&path)?, keep }),
        Some((dir, name)) if keep.is_none() => Ok(Destination::File(resolved(dir)?.join(name))),
        Some(_) => {
            Err(problem!(Usage, "--keep needs a directory, and {} is not one", file.display())
                .next("name a directory; with a trailing /, it is created if it is missing"))
        }
    }
}

/// A URL, or scp's `host:path`. A plain file's name may have a colon too, as in a time.
fn looks_remote(file: &Path) -> bool {
    let text = file.to_string_lossy();
    let (first, is_dir) = text.split_once('/').map_or((&*text, false), |(first, _)| (first, true));
    first
        .split_once(':')
        .is_some_and(|(host, rest)| is_dir || rest.is_empty() || host.contains('@'))
}

fn series(intent: &Intent) -> Result<BTreeMap<PathBuf, Fact<Index>>, Problem> {
    let found = intent.retention.as_ref().map(|it| observe::backup::series(&it.series));
    Ok(found.transpose()?.unwrap_or_default())
}

async fn observe(intent: &Intent) -> Result<BackupFacts, Failure> {
    let existing_file = observe::backup::existing_file(&intent.backup.path);
    let backup_conditions = if backup::is_taken(&intent.backup, &existing_file) {
        BackupConditions { existing_file, ..BackupConditions::default() }
    } else {
        observe::backup::backup_conditions(&intent.backup).await.0
    };
    Ok(BackupFacts { backup_conditions, series: series(intent)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dir_is_one_that_exists_or_ends_in_a_slash() {
        let top = tempfile::tempdir().unwrap();
        let top = top.path().canonicalize().unwrap();
        std::fs::write(top.join("note"), "").unwrap();
        let of = |name, keep| destination(Some(top.join(name)), NonZeroUsize::new(keep));
        let directory = |name| Ok(Destination::Directory { dir: top.join(name), keep: None });
        assert_eq!((of(".", 0), of("new/", 0)), (directory(""), directory("new")));
        assert_eq!(of("new", 0), Ok(Destination::File(top.join("new"))));
        assert!(of("new", 2).unwrap_err().summary.starts_with("--keep needs a directory"));
        for name in ["note/", "note/a.tar"] {
            assert!(of(name, 0).unwrap_err().summary.ends_with("/note is not a directory"));
        }
    }

    #[test]
    fn a_place_on_another_machine_is_not_made_a_local_directory() {
        for remote in [
            "s3://bucket/k8s/",
            "https://h/a.tar",
            "me@nas:/backups",
            "nas:b/",
            "me@nas:a.tar",
            "nas:",
        ] {
            assert!(
                destination(Some(remote.into()), None)
                    .unwrap_err()
                    .summary
                    .contains("another machine"),
                "{remote}"
            );
        }
        for local in ["at-12:00.tar", "./nas:/b/", "/mnt/a:b/"] {
            assert!(destination(Some(local.into()), None).is_ok(), "{local}");
        }
    }
}
