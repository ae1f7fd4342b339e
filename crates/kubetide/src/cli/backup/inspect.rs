//! `kubetide backup list` and `backup verify`.

use std::path::PathBuf;

use kubetide_core::backup::{Metadata, Packing};
use kubetide_core::base::words::bytes;
use kubetide_core::config::location::Location;
use kubetide_core::config::maintenance::BackupSettings;
use kubetide_core::engine::Failure;
use kubetide_core::problem;
use kubetide_drivers::archive::store::Store;
use serde_json::{Value, json};

use super::destination::locate;
use crate::cli::workstation::cluster_file;
use crate::execute::in_background;
use crate::output::report::Format;
use crate::output::{Progress, report};
use crate::{observe, supply};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the archives in a directory or a bucket
    List(Args),
    /// Check that an archive, or a directory's newest, could be restored
    Verify {
        #[command(flatten)]
        args: Args,
        /// The private key; without it, only the checksum of an encrypted archive is checked
        #[arg(short, long, value_name = "FILE")]
        identity: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
#[group(id = "place")]
pub struct Args {
    /// A path or an s3:// URL [default: backup.to, or /var/backups/kubetide/]
    path: Option<PathBuf>,
    /// Take the bucket and its key from this cluster file
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

pub async fn run(command: Command, progress: &Progress) -> Result<(), Failure> {
    match command {
        Command::List(args) => list(&args.place(progress).await?, args.output).await,
        Command::Verify { args, identity } => {
            verify(&args.place(progress).await?, identity, args.output, progress).await
        }
    }
}

impl Args {
    async fn place(&self, progress: &Progress) -> Result<Location, Failure> {
        let settings: BackupSettings = match &self.file {
            Some(path) => {
                supply::settings::of_cluster_file(&cluster_file(path, progress)?)
                    .map_err(Failure::usage)?
                    .backup
            }
            None => observe::maintenance::settings().await?.backup,
        };
        let place = locate(self.path.as_deref(), &settings).map_err(Failure::usage)?;
        if self.file.is_some() && self.path.is_none() && place.bucket.is_none() {
            let problem =
                problem!(Usage, "the file's backups are in {place} on the control planes");
            return Err(Failure::usage(problem.next("run this there, without -f")));
        }
        Ok(place)
    }
}

async fn list(dir: &Location, format: Format) -> Result<(), Failure> {
    let store = Store::at(dir)?;
    let (sizes, found) = tokio::try_join!(store.sizes(Packing::fits), store.list(Packing::fits))?;
    let mut found = Vec::from_iter(found);
    found.sort_by_key(|(_, metadata)| metadata.known().map(|it| it.created));
    let (mut rows, mut entries) =
        (vec![["NAME", "SIZE", "VERSION", "CONTENTS"].map(String::from)], Vec::new());
    for (name, metadata) in &found {
        let (size, known) = (sizes.get(name).copied().unwrap_or_default(), metadata.known());
        let version = known.map_or("-".into(), |it| it.kubernetes_version.to_string());
        let contents = known.map(super::contents).or(metadata.why_unknown().map(String::from));
        rows.push([name.clone(), bytes(size), version, contents.unwrap_or_default()]);
        let mut entry = fields(&dir.join(name), known);
        (entry["bytes"], entry["problem"]) = (size.into(), json!(metadata.why_unknown()));
        entries.push(entry);
    }
    let text = if found.is_empty() {
        format!("{dir} has no archive.")
    } else {
        report::table(&rows, "  ")
    };
    format.print(&text, &json!({"archives": entries}))
}

async fn verify(
    place: &Location,
    identity: Option<PathBuf>,
    format: Format,
    progress: &Progress,
) -> Result<(), Failure> {
    let fetched = supply::backup::fetch(place, identity.as_deref(), "verify", progress).await?;
    let origin = &fetched.origin;
    let (text, metadata) = if fetched.is_encrypted && fetched.is_intact {
        (
            format!(
                "{origin} is as it was written.\nTo check that your key opens it, pass --identity."
            ),
            None,
        )
    } else {
        let path = fetched.readable().map_err(Failure::usage)?.to_owned();
        let index =
            in_background(move || observe::recovery::restore::check_restorable(&path)).await;
        let metadata = Metadata::of(&index.map_err(|problem| fetched.explain(problem))?);
        let contents = super::contents(&metadata);
        (
            format!("{origin} can be restored.\nIt has {contents}, as of {:.0}.", metadata.created),
            Some(metadata),
        )
    };
    let mut document = fields(origin, metadata.as_ref());
    document["opened"] = metadata.is_some().into();
    format.print(&text, &document)
}

fn fields(archive: &Location, metadata: Option<&Metadata>) -> Value {
    json!({
        "file": archive.to_string(),
        "created": metadata.map(|it| it.created),
        "node": metadata.map(|it| &it.node),
        "kubernetesVersion": metadata.map(|it| &it.kubernetes_version),
        "revision": metadata.and_then(|it| it.revision),
    })
}
