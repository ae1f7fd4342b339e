//! `kubetide rotate`.

use std::cell::RefCell;
use std::path::PathBuf;

use jiff::Timestamp;
use kubetide_core::engine::Failure;
use kubetide_core::fleet::rotation::{Rotated, Rotation};
use kubetide_core::planner::apply::inventory;
use kubetide_core::planner::rotate::{self, Rotate, RotateFacts, Stages};
use kubetide_core::step::{HostOrder, RemoteStep, Step};
use serde_json::json;

use super::workstation::{FleetArgs, Workstation, cluster_file};
use crate::execute::Executor;
use crate::fleet::observe::FleetObserver;
use crate::fleet::protocol::Request;
use crate::output::{Progress, report};

#[derive(clap::Args)]
pub struct Args {
    /// ca replaces the CAs of the cluster, of etcd and of the front proxy
    #[arg(value_name = "ca|service-account-key|encryption-key")]
    rotated: Rotated,
    /// The cluster file, as for apply
    #[arg(short, long, value_name = "FILE")]
    file: PathBuf,
    /// Drop the old key although pods may still need it
    #[arg(long)]
    ignore_old_pods: bool,
    #[command(flatten)]
    fleet: FleetArgs,
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    let intent = Rotate {
        file: cluster_file(&args.file, progress)?,
        rotated: args.rotated,
        ignores_old_pods: args.ignore_old_pods,
    };
    let workstation = Workstation::plain("rotate", &args.fleet.ssh, args.fleet.mode())?;
    let keys = RefCell::new(None);
    let observe = async |executor: &Executor<'_>| {
        let has_finished = executor.has_done(|it| {
            matches!(it, Step::Remote(RemoteStep::On(_, HostOrder::Command { .. })))
        });
        match has_finished {
            true => Ok(RotateFacts { has_finished, ..RotateFacts::default() }),
            false => {
                workstation
                    .inspect(&intent.file, progress, async |it| {
                        observe(it, intent.rotated, &keys).await
                    })
                    .await
            }
        }
    };
    let outcome =
        workstation.operation(progress).run(observe, |facts| rotate::plan(&intent, facts)).await?;
    let pin = keys
        .take()
        .and_then(|it| Some(it.authorities()?.new_pin.clone()))
        .filter(|_| !outcome.dry_run);
    let text = match (&pin, args.rotated) {
        (Some(pin), _) => format!(
            "Every node has the new CAs, and no certificate from the old ones is accepted.\n\
             For a new kubeconfig: kubetide apply -f FILE --kubeconfig-out admin.conf\n\
             Join commands now need: --discovery-token-ca-cert-hash {pin}\n"
        ),
        (_, Rotated::EncryptionKey) => {
            "Every Secret is encrypted with the new key, and the old one is gone.\n".into()
        }
        _ => "Tokens are signed with the new key, and none from the old one is accepted.\n".into(),
    };
    let text = text
        + "Replace any copy of the keys, such as a boot script's. Earlier backups have the old ones.";
    report::print(&outcome, args.fleet.run.output, progress, &text, json!({"caCertHash": pin}))
}

/// `keys` are those of the rotation that is under way, or else made once.
async fn observe(
    observer: &FleetObserver<'_>,
    rotated: Rotated,
    keys: &RefCell<Option<Rotation>>,
) -> Result<RotateFacts, Failure> {
    let mut fleet = observer.for_members().await?;
    let hosts = inventory::listed(observer.file, &fleet);
    let begun = Stages::of(&hosts, None, None);
    let switched = begun
        .as_ref()
        .and_then(Stages::switched)
        .filter(|_| rotated != Rotated::EncryptionKey && fleet.cluster.is_known());
    let rotation = match begun.map(|it| it.rotation.clone()).or(keys.take()) {
        Some(rotation) => rotation,
        None if !observer.fleet.has_cluster() => return Err(Failure::refused(fleet.no_api())),
        None => observer
            .fleet
            .ask_cluster(&Request::NewKeys(rotated), observer.activity)
            .await
            .map_err(Failure::refused)?,
    };
    let old_users = match switched {
        Some(switched) => {
            observer
                .fleet
                .ask_cluster(&Request::OldUsers(rotated, switched), observer.activity)
                .await?
        }
        None => Vec::new(),
    };
    keys.replace(Some(rotation.clone()));
    fleet.fresh_keys = Some(rotation);
    Ok(RotateFacts { fleet, now: Timestamp::now(), old_users, has_finished: false })
}
