//! `kubetide maintain --install`, which `init`, `join` and `restore` also end with.

use std::path::Path;

use kubetide_core::Problem;
use kubetide_core::config::maintenance::Maintenance;
use kubetide_core::engine::Failure;
use kubetide_core::kube::{ApiAccess, paths};
use kubetide_core::planner::maintain::PHASE;
use kubetide_core::planner::maintain::install::{self, TimerFacts};
use kubetide_core::problem;
use kubetide_drivers::api::Api;
use serde_json::json;

use crate::cli::input::{self, RunArgs};
use crate::engine::{self, Mode, Outcome};
use crate::observe::{admin, maintenance, this_host};
use crate::output::{Progress, report};
use crate::{binary_name, supply};

pub async fn run(
    config: Option<&Path>,
    args: &RunArgs,
    progress: &Progress,
) -> Result<(), Failure> {
    let read = |path| {
        let file = input::strict_config_file(path)?;
        file.unknown_fields().iter().for_each(|field| progress.warn(field));
        let own = file.require_own().and_then(|()| supply::settings::in_file(&file, path));
        Ok::<_, Failure>((own.map_err(Failure::usage)?.backup.server.access, file))
    };
    let (settings, mode) = (config.map(read).transpose()?, args.mode(true));
    let _lock = input::claim_host("maintain --install", mode, &[])?;
    let (node, _) =
        this_host::identity().await?.ok_or_else(|| Failure::refused(super::not_a_node()))?;
    if settings.is_some() && admin::local_api().is_none() {
        return Err(Failure::refused(
            problem!(WrongRole, "only a control plane can store the settings")
                .next("leave out --config"),
        ));
    }
    // A file that only turns a duty off must not end the backups to a bucket.
    let settings = match settings {
        Some((access, file)) => {
            let api = Api::connect(&admin::access(paths::ADMIN_CONF.as_ref()).await?)
                .await
                .map_err(Problem::from)?;
            Some(
                maintenance::stored_settings(&api, true)
                    .await?
                    .with_file(&file)?
                    .with_access(access),
            )
        }
        None => None,
    };
    let outcome = converge(settings.as_ref(), mode, progress).await?;
    let text = match outcome.log.changed {
        true => "The timer runs each minute. To see what is due now: kubetide maintain --dry-run",
        false => "The timer is installed already. Nothing was changed.",
    };
    report::print(&outcome, args.output, progress, text, json!({"node": node}))
}

/// Under the name `kubeadm`, only settings in the file ask for it.
pub async fn follow_setup<Facts>(
    outcome: &mut Outcome<Facts>,
    settings: Option<Maintenance>,
    skipped: &[String],
    progress: &Progress,
) -> Result<(), Failure> {
    let settings = settings.filter(|it| *it != Maintenance::default());
    if skipped.iter().any(|phase| phase == PHASE) || binary_name::is_kubeadm() && settings.is_none()
    {
        return Ok(());
    }
    let installed = converge(settings.as_ref(), Mode::new(outcome.dry_run, true), progress).await;
    let changed = outcome.log.changed;
    installed.map(|it| outcome.absorb(it)).map_err(|failure| failure.after_changes(changed))
}

async fn converge(
    settings: Option<&Maintenance>,
    mode: Mode,
    progress: &Progress,
) -> Result<Outcome<(TimerFacts, bool)>, Failure> {
    let named = ApiAccess::file(paths::ADMIN_CONF);
    let admin = admin::local_api().map_or(named.clone(), |api| named.at(api));
    let is_stored = async |wanted| {
        let Ok(api) = Api::connect(&admin).await else { return false };
        maintenance::stored_settings(&api, true).await.is_ok_and(|stored| stored == wanted)
    };
    let observe = async || {
        let is_due = match settings {
            Some(wanted) => !is_stored(wanted.clone()).await,
            None => false,
        };
        Ok((maintenance::timer().await?, is_due))
    };
    let plan = |(timer, is_due): &(TimerFacts, bool)| {
        Ok(install::plan(
            timer,
            settings.filter(|_| *is_due).and_then(|it| install::store(&admin, it)),
        ))
    };
    engine::run_with(observe, plan, mode, progress).await
}
