//! `kubetide backup -f`: a control plane takes it, for the cluster's destination or this machine.

use std::io::Write;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kubetide_core::backup::Packing;
use kubetide_core::config::hosts::Target;
use kubetide_core::config::maintenance::{BackupSettings, ENCRYPT};
use kubetide_core::engine::Failure;
use kubetide_core::planner::backup::Destination;
use kubetide_core::{Problem, Secret, problem};
use kubetide_drivers::files::{self, Draft};
use serde_json::json;

use super::{Args, destination};
use crate::cli::survey::Survey;
use crate::fleet::protocol::Request;
use crate::fleet::protocol_error;
use crate::output::report::Format;
use crate::output::{self, Activity, Progress};

pub async fn run(
    args: &Args,
    path: &Path,
    is_piped: bool,
    progress: &Progress,
) -> Result<(), Failure> {
    let survey = Survey::of(path, &args.cluster.ssh, progress).await?;
    let settings =
        args.with_recipients(survey.file.maintenance.backup.clone()).map_err(Failure::usage)?;
    let typed = args.archive.as_deref().filter(|_| !is_piped);
    let to = destination::choose(typed, args.keep, &settings).map_err(Failure::usage)?;
    let (Destination::File(place) | Destination::Directory { dir: place, .. }) = &to;
    let name = matches!(to, Destination::File(_)).then(|| place.name());
    let is_encrypted = name
        .as_deref()
        .map_or(!settings.recipients.is_empty(), |name| Packing::of(name).is_encrypted);
    let recipients =
        settings.recipients.iter().filter(|_| is_encrypted).map(|key| format!("--recipient={key}"));
    let flags =
        Vec::from_iter(recipients.chain(args.without_etcd.then(|| "--without-etcd".into())));

    if args.archive.is_none() || place.bucket.is_some() && !is_piped {
        return on_host(args, &survey, typed.map(|it| it.display().to_string()), flags, progress)
            .await;
    }
    check_download(args, &settings, is_encrypted, name.is_some().then_some(&place.path))
        .map_err(Failure::usage)?;
    if args.run.dry_run {
        return on_host(
            args,
            &survey,
            Some(format!("{}/", kubetide_core::kube::paths::BACKUP_DIR)),
            flags,
            progress,
        )
        .await;
    }
    let take = async |target: &Target| {
        let request = Request::TakeBackup { name: name.clone(), flags: flags.clone() };
        let ask = async |activity: &Activity<'_>| {
            Ok((target.clone(), survey.fleet.ask::<PathBuf>(target, &request, activity).await?))
        };
        progress.step("take-backup", "backup", format!("{}: take a backup", target.name), ask).await
    };
    let (target, given) = survey.on_a_control_plane(take).await?;
    let file = match name {
        Some(_) => place.path.clone(),
        None => place.path.join(given.file_name().ok_or_else(protocol_error)?),
    };
    let fetch = async |activity: &Activity<'_>| {
        download(&survey, &target, (!is_piped).then_some(&file), activity).await
    };
    let size = progress
        .step("fetch-backup", "backup", format!("{}: fetch it", target.name), fetch)
        .await?;
    if is_piped {
        return Ok(());
    }
    let document = json!({"changed": true, "dryRun": false, "node": target.name, "file": file, "bytes": size, "warnings": progress.warnings()});
    args.run.output.print(
        &format!("Saved {}, which {} has taken and verified.", file.display(), target.name),
        &document,
    )
}

/// The archive does not pass through this machine.
async fn on_host(
    args: &Args,
    survey: &Survey,
    place: Option<String>,
    flags: Vec<String>,
    progress: &Progress,
) -> Result<(), Failure> {
    let switches = [(args.run.dry_run, "--dry-run"), (args.run.output == Format::Json, "-ojson")];
    let keep = args.keep.map(|number| format!("--keep={number}"));
    let words =
        ["backup"].into_iter().chain(place.iter().chain(&flags).chain(&keep).map(String::as_str));
    let words = Vec::from_iter(
        words.chain(switches.into_iter().filter(|(is_on, _)| *is_on).map(|(_, flag)| flag)),
    );
    output::print(
        &survey
            .on_a_control_plane(async |target| survey.capture(target, &words, progress).await)
            .await?,
    )
}

fn check_download(
    args: &Args,
    settings: &BackupSettings,
    is_encrypted: bool,
    file: Option<&PathBuf>,
) -> Result<(), Problem> {
    if !is_encrypted && !settings.allows_unencrypted {
        let next = if settings.recipients.is_empty() { ENCRYPT } else { "end its name with .age" };
        return Err(problem!(
            DataAtRisk,
            "the cluster's keys and Secrets would leave the host unencrypted"
        )
        .next(next));
    }
    if args.keep.is_some() {
        return Err(problem!(Usage, "--keep prunes only on a control plane or in a bucket")
            .next("leave it out"));
    }
    match file.filter(|file| file.exists()) {
        Some(file) => {
            Err(problem!(Conflict, "{} exists, and will not be replaced", file.display())
                .next("name another file, or move that one away"))
        }
        None => Ok(()),
    }
}

/// Without a file, to standard output. Returns its size.
async fn download(
    survey: &Survey,
    target: &Target,
    file: Option<&PathBuf>,
    activity: &Activity<'_>,
) -> Result<usize, Problem> {
    file.and_then(|it| it.parent()).map_or(Ok(()), |dir| files::create_dir(dir, 0o700))?;
    let (mut draft, mut size) = (file.map(|file| Draft::new(file)).transpose()?, 0);
    loop {
        let chunk: Secret = survey.fleet.ask(target, &Request::ReadBackup, activity).await?;
        let bytes = BASE64_STANDARD.decode(chunk.expose()).map_err(|_| protocol_error())?;
        match &mut draft {
            _ if bytes.is_empty() => {
                return Ok(draft.map_or(Ok(()), |it| it.commit(0o600)).map(|()| size)?);
            }
            Some(draft) => draft.append(&bytes)?,
            None => {
                let written =
                    std::io::stdout().write_all(&bytes).and_then(|()| std::io::stdout().flush());
                written
                    .map_err(|error| problem!(Io, "cannot write to standard output: {error}"))?;
            }
        }
        size += bytes.len();
        activity.waiting(&format!("{} MiB", size >> 20));
    }
}
