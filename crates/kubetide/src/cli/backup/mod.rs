//! `kubetide backup`.

pub mod destination;
mod inspect;
mod remote;

use std::io::IsTerminal;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use kubetide_core::backup::Metadata;
use kubetide_core::backup::Packing;
use kubetide_core::base::words::{bytes, count};
use kubetide_core::config::location::Location;
use kubetide_core::config::maintenance::{BackupSettings, Recipient};
use kubetide_core::engine::Failure;
use kubetide_core::kube::paths;
use kubetide_core::planner::backup::{self, BackupFacts, Destination, Intent};
use kubetide_core::{Problem, problem};
use kubetide_drivers::archive::store::Store;
use kubetide_drivers::archive::{Scratch, encryption};
use serde_json::json;

use super::input::{self, RunArgs};
use super::workstation::OptionalFile;
use crate::engine::{self, Mode, Outcome};
use crate::observe;
use crate::output::report::Format;
use crate::output::{self, Progress, report};

const STANDARD_OUTPUT: &str = "-";

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    pub command: Option<inspect::Command>,
    /// The archive, a directory in which it gets a name with the time, an s3:// URL of either, or - for standard output [default: backup.to, or /var/backups/kubetide/]
    #[arg(value_name = "FILE")]
    archive: Option<PathBuf>,
    /// Afterwards, delete all but the newest N of this node's backups in that directory
    #[arg(long, value_name = "N")]
    keep: Option<NonZeroUsize>,
    /// Leave out the snapshot of an external etcd, which has backups of its own
    #[arg(long)]
    without_etcd: bool,
    /// Encrypt for this age or SSH public key instead of backup.recipients; can be repeated
    #[arg(long, value_name = "KEY")]
    recipient: Vec<String>,
    #[command(flatten)]
    pub cluster: OptionalFile,
    #[command(flatten)]
    run: RunArgs,
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    if let Some(command) = args.command {
        return inspect::run(command, progress).await;
    }
    let is_piped = args.archive.as_deref() == Some(Path::new(STANDARD_OUTPUT));
    if is_piped {
        args.check_pipe().map_err(Failure::usage)?;
    }
    if let Some(path) = &args.cluster.file {
        return remote::run(&args, path, is_piped, progress).await;
    }
    let mode = args.run.mode(true);
    // It also keeps the files from changing half way through.
    let _lock = input::claim_host("backup", mode, &[])?;
    let settings = args
        .with_recipients(observe::maintenance::settings().await?.backup)
        .map_err(Failure::usage)?;
    let outgoing = Path::new(paths::BACKUP_DIR).join(".outgoing");
    let to = match is_piped {
        true => Destination::Directory { dir: Location::local(&outgoing), keep: None },
        false => destination::choose(args.archive.as_deref(), args.keep, &settings)
            .map_err(Failure::usage)?,
    };
    let sources = observe::backup::sources().await.map_err(Failure::refused)?;
    let intent = Intent::new(&sources, &to, &settings, args.without_etcd, Timestamp::now())
        .map_err(Failure::usage)?;
    let _scratch =
        (is_piped && mode != Mode::DryRun).then(|| Scratch::new(outgoing)).transpose()?;

    let archive = &intent.backup.to;
    let store = Store::at(&archive.parent())?;
    let is_of_series =
        |name: &str| intent.retention.as_ref().is_some_and(|it| it.series.names(name));
    let before = store.sizes(is_of_series).await?;
    let outcome = take(&intent, mode, progress).await?;
    if is_piped && mode != Mode::DryRun {
        return Ok(output::send(&archive.path)?);
    }

    let gone = before.keys().filter(|name| !outcome.facts.series.contains_key(*name));
    let deleted = Vec::from_iter(gone.map(|name| archive.parent().join(name).to_string()));
    let mut fields = json!({"node": sources.node, "file": archive.to_string(), "deleted": deleted});
    let mut text = String::new();
    if let Some(saved) =
        outcome.facts.backup_conditions.existing_file.known().filter(|_| !outcome.dry_run)
    {
        let size = store.sizes(|name| name == archive.name()).await?.into_values().sum::<u64>();
        (fields["bytes"], fields["revision"]) = (size.into(), json!(saved.revision));
        text = describe(archive, size, saved);
    }
    text += &(report::items("Deleted:", &deleted) + &report::account(&outcome));
    report::print(&outcome, args.run.output, progress, &text, fields)
}

pub async fn take(
    intent: &Intent,
    mode: Mode,
    progress: &Progress,
) -> Result<Outcome<BackupFacts>, Failure> {
    let observe = async || Ok(observe::backup::observe(intent).await?);
    engine::run_with(observe, |facts| backup::plan(intent, facts), mode, progress).await
}

impl Args {
    fn check_pipe(&self) -> Result<(), Problem> {
        if self.keep.is_some() || self.run.output != Format::Text {
            return Err(problem!(Usage, "with -, standard output is the archive")
                .next("leave out --keep and --output"));
        }
        if std::io::stdout().is_terminal() && !self.run.dry_run {
            return Err(problem!(Usage, "standard output is a terminal")
                .next("redirect it, or name a file"));
        }
        Ok(())
    }

    fn with_recipients(&self, mut settings: BackupSettings) -> Result<BackupSettings, Problem> {
        if self.recipient.is_empty() {
            return Ok(settings);
        }
        let given = self.recipient.iter().map(|key| key.parse::<Recipient>());
        settings.recipients = given.collect::<Result<_, _>>().map_err(|it| it.of("--recipient"))?;
        encryption::check(&settings.recipients)?;
        let is_named = |path: &&Path| *path != Path::new(STANDARD_OUTPUT);
        if let Destination::File(file) =
            destination::choose(self.archive.as_deref().filter(is_named), None, &settings)?
            && !Packing::of(&file.name()).is_encrypted
        {
            return Err(problem!(
                Usage,
                "--recipient needs a name that ends in .age, unlike {file}"
            ));
        }
        Ok(settings)
    }
}

fn describe(archive: &Location, size: u64, saved: &Metadata) -> String {
    let mut text =
        format!("Saved and verified {archive}\nIt has {}, in {}.\n", contents(saved), bytes(size));
    if saved.has_external_etcd && saved.revision.is_some() {
        text += "etcd is external: the snapshot has all that it stores, for etcd's own tools to restore.\n";
    }
    text + match (Packing::of(&archive.name()).is_encrypted, archive.bucket.is_some()) {
        (true, true) => "It is encrypted.\n",
        (true, false) => "It is encrypted. Keep a copy on another machine.\n",
        (false, true) => "It has the cluster's keys too, and is not encrypted.\n",
        (false, false) => {
            "It has the cluster's keys too. Keep a copy on another machine, where only admins can read it.\n"
        }
    }
}

fn contents(saved: &Metadata) -> String {
    let etcd = saved.revision.map(|revision| format!("etcd at revision {revision} and "));
    etcd.unwrap_or_default() + &count(saved.files, "file")
}
