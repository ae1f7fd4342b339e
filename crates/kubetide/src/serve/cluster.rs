//! What a control plane does in the cluster for the workstation.

use std::path::Path;
use std::time::Duration;

use kubetide_core::Problem;
use kubetide_core::engine::Failure;
use kubetide_core::etcd::AlarmKind;
use kubetide_core::fleet::JoinCredentials;
use kubetide_core::fleet::objects::{self, Manifest};
use kubetide_core::kube::token::{TokenLifetime, TokenSpec};
use kubetide_core::kube::{ApiAccess, NodeName, ObjectRef, paths};
use kubetide_core::node::drain;
use kubetide_core::plan::{After, Plan};
use kubetide_core::planner::apply::upgrade::check_kubelet;
use kubetide_core::planner::etcd_storage::Storage;
use kubetide_core::problem;
use kubetide_core::render::objects::applied;
use kubetide_core::step::NodeMarks;
use kubetide_core::step::{ClusterOrder, ClusterStep};
use kubetide_drivers::api::Api;
use kubetide_drivers::crypto;
use serde_json::json;

use super::PHASE;
use super::drain::{has_successor, node};
use super::{addons, keys};
use crate::engine::{self, Mode};
use crate::fleet::{JOIN_CREDENTIALS_REUSE, protocol_error};
use crate::observe::admin;
use crate::observe::cluster_view::ClusterObserver;
use crate::observe::join_credentials::{self, CertificateUpload};
use crate::observe::listed_objects::Catalog;
use crate::observe::reconfigure;
use crate::output::Progress;
use crate::wait::{self, because};

const SETTLING: Duration = Duration::from_mins(1);
/// For static pods that a new kubelet restarts. The first start finds the old pod's port in use.
const RESTARTING: Duration = Duration::from_mins(5);
/// For a webhook, whose image has to be pulled first.
const LAST_TRY: Duration = Duration::from_mins(5);
const FIRST_TRY: Duration = Duration::from_secs(10);

pub async fn join_credentials(
    for_control_plane: bool,
    progress: &Progress,
) -> Result<JoinCredentials, Failure> {
    let (kubeconfig, token) = (Path::new(paths::ADMIN_CONF), crypto::new_token());
    let access = admin::access(kubeconfig).await?;
    let spec = TokenSpec {
        description: Some("For the hosts that kubetide apply joins".into()),
        lifetime: TokenLifetime::Ttl(3 * JOIN_CREDENTIALS_REUSE),
        ..TokenSpec::default()
    };
    let mut steps =
        vec![ClusterStep::CreateTokens { tokens: vec![(token.clone(), spec)], update: false }];
    let mut certificate_key = None;
    if for_control_plane {
        let certificates = CertificateUpload::observe(&access, kubeconfig, None).await?;
        certificate_key = Some(certificates.key.clone());
        steps.extend(certificates.steps());
    }
    take(&access, steps, progress).await?;
    let command = join_credentials::join_command(kubeconfig, &token)?;
    Ok(JoinCredentials { endpoint: command.endpoint, token, pins: command.pins, certificate_key })
}

pub async fn perform(order: ClusterOrder, progress: &Progress) -> Result<(), Failure> {
    // These wait for the very API that the rest need.
    match &order {
        ClusterOrder::AwaitOthers { except } => {
            return await_health(Some(except), SETTLING, progress).await;
        }
        ClusterOrder::AwaitControlPlanes { .. } => {
            return await_health(None, RESTARTING, progress).await;
        }
        _ => {}
    }
    let access = admin::access(paths::ADMIN_CONF.as_ref()).await?;
    let step = match order {
        ClusterOrder::ApplyObjects { objects, may_fail } => {
            return Ok(apply(&access, &objects, may_fail, progress).await?);
        }
        ClusterOrder::AwaitReady { name } => {
            return Ok(check_kubelet(node(&access, &name).await?, None, true)?);
        }
        ClusterOrder::AwaitKubelet { name, to, must_be_ready } => {
            return Ok(check_kubelet(node(&access, &name).await?, Some(&to), must_be_ready)?);
        }
        ClusterOrder::Drain { names, to, overrides } => {
            return super::drain::run(&access, &names, to.as_ref(), &overrides, progress).await;
        }
        ClusterOrder::HandOver { name } => {
            let plan = drain::release_vip(&access, &name, has_successor(&access, &name).await?);
            return engine::run_once(plan, Mode::Go, progress).await.map(drop);
        }
        ClusterOrder::PutBack { name } => {
            let plan = drain::return_to_service(&access, [&node(&access, &name).await?]);
            return engine::run_once(plan, Mode::Go, progress).await.map(drop);
        }
        ClusterOrder::StoreConfig(change) => {
            // The change may be a larger quota.
            let view = ClusterObserver::new(paths::ADMIN_CONF.into()).view(None).await;
            if view.etcd.known().is_some_and(|etcd| etcd.has_alarm(AlarmKind::NoSpace)) {
                engine::run_once(
                    Storage { view: &view, done: &[], hostname: "" }.disarm()?,
                    Mode::Go,
                    progress,
                )
                .await?;
            }
            reconfigure::store_step(&access, &change).await?
        }
        ClusterOrder::StoreMaintenance(settings) => ClusterStep::Create {
            what: "the settings",
            objects: kubetide_core::render::objects::maintenance::settings(&settings),
            update: true,
        },
        ClusterOrder::Readdress { name, address } => ClusterStep::PatchAt {
            what: "set the Node's address".into(),
            path: format!("{}/status", ObjectRef::node(&name).url_path()),
            patch: json!({"status": {"addresses": [{"type": "InternalIP", "address": address}]}}),
        },
        ClusterOrder::Label { name, labels } => {
            let node = ObjectRef::node(&name);
            let patches = vec![(node, json!({"metadata": {"labels": labels}}))];
            ClusterStep::Patch { what: "label the Node".into(), patches }
        }
        ClusterOrder::Taint { name, added, removed } => ClusterStep::MarkNode {
            name,
            marks: NodeMarks { taints: added, removed_taints: removed, ..NodeMarks::default() },
        },
        ClusterOrder::Annotate { what, key, values } => {
            let patch = |(name, value)| {
                (ObjectRef::node(&name), json!({"metadata": {"annotations": {&key: value}}}))
            };
            ClusterStep::Patch { what, patches: values.into_iter().map(patch).collect() }
        }
        ClusterOrder::NoteApplied(record) => ClusterStep::Create {
            what: "the record of what is set",
            objects: vec![applied::config_map(&record)],
            update: true,
        },
        ClusterOrder::CreateAddon { addon, config, proxy } => {
            addons::create(addon, &config, &proxy).await?
        }
        ClusterOrder::DeleteAddon(addon) => {
            ClusterStep::Delete { what: addon.name(), objects: vec![addon.workload()] }
        }
        ClusterOrder::SetImage { addon, repository, tag } => {
            addons::set_image(&access, addon, &repository, tag).await?
        }
        ClusterOrder::ConfigureProxy { old, new } => {
            return Ok(addons::configure_proxy(&access, &old, &new, progress).await?);
        }
        ClusterOrder::RestartProxy { name } => {
            return Ok(addons::restart_proxy(&access, &name, progress).await?);
        }
        ClusterOrder::PublishKeys { rotated, is_final } => {
            return take(&access, keys::publish(&access, rotated, is_final).await?, progress).await;
        }
        ClusterOrder::Rewrite(config) => {
            return Ok(keys::rewrite(&access, &config, progress).await?);
        }
        ClusterOrder::CheckBoot { name, boot_id, must_be_ready } => {
            let node = node(&access, &name).await?;
            if node.boot_id != boot_id {
                return Err(
                    problem!(NodeNotReady, "its kubelet has not reported since the boot").into()
                );
            }
            return Ok(check_kubelet(node, None, must_be_ready)?);
        }
        ClusterOrder::NoteDeparture { name, address } => {
            let objects = vec![objects::departure(&name, address)];
            ClusterStep::Create { what: "the list of departures", objects, update: true }
        }
        // A removal comes as a command.
        ClusterOrder::Remove { .. }
        | ClusterOrder::AwaitOthers { .. }
        | ClusterOrder::AwaitControlPlanes { .. } => return Err(protocol_error().into()),
    };
    take(&access, vec![step], progress).await
}

async fn take(
    access: &ApiAccess,
    steps: Vec<ClusterStep>,
    progress: &Progress,
) -> Result<(), Failure> {
    let mut plan = Plan::default();
    plan.in_sequence(&After::START, PHASE, steps.into_iter().map(|step| access.step(step)));
    engine::run_once(plan, Mode::Go, progress).await.map(drop)
}

async fn await_health(
    except: Option<&NodeName>,
    limit: Duration,
    progress: &Progress,
) -> Result<(), Failure> {
    let observer = ClusterObserver::new(paths::ADMIN_CONF.into());
    let are_healthy =
        async || observer.view(None).await.health_problem(except).map_or(Ok(()), because);
    let waited = wait::step(progress, "await", PHASE, "health", limit, are_healthy);
    Ok(waited.await.map_err(|problem| problem.next("on a control plane, run: kubetide doctor"))?)
}

/// In the files' order. A kind may take a moment to be served after its definition is applied.
async fn apply(
    access: &ApiAccess,
    objects: &[Manifest],
    may_fail: bool,
    progress: &Progress,
) -> Result<(), Problem> {
    let api = Api::connect(access).await?;
    let (catalog, mut limit) = (Catalog::new(&api), if may_fail { FIRST_TRY } else { LAST_TRY });
    for object in objects {
        let attempt = async || match catalog.path_of(object).await? {
            Some(path) => Ok(api.apply(&path, &object.stamped()).await?),
            None => because(format!("the cluster has no such kind in {}", object.api_version())),
        };
        match wait::step(progress, "await", PHASE, &object.to_string(), limit, attempt).await {
            Err(problem) if may_fail => {
                progress.warn(&format!(
                    "{object} is postponed until the hosts have joined: {}",
                    problem.summary
                ));
                limit = Duration::ZERO;
            }
            result => result.map_err(|problem| problem.of(object))?,
        }
    }
    Ok(())
}
