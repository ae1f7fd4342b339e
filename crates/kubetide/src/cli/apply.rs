//! `kubetide apply`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use kubetide_core::base::words::{count, some_of};
use kubetide_core::config::host_files::FileEntry;
use kubetide_core::config::{ClusterFile, ManifestEdits, json_schema};
use kubetide_core::engine::{Exit, Failure};
use kubetide_core::fleet::objects::Manifest;
use kubetide_core::fleet::{ClusterReport, pod_network};
use kubetide_core::health::drift::adopt;
use kubetide_core::kube::{NodeName, releases};
use kubetide_core::planner::apply::{self, Apply, ApplyFacts};
use kubetide_core::state::SavedFile;
use kubetide_core::step::{HostOrder, RemoteStep, Step};
use kubetide_core::{Code, Fact, Problem, Secret, problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::download::Cache;
use kubetide_drivers::{bundle, files};
use serde_json::json;

use super::backup::destination::locate;
use super::input::AdminArgs;
use super::workstation::{DrainArgs, LimitArgs, read_script};
use super::workstation::{FleetArgs, Workstation, cluster_file, unreadable};
use crate::engine::{Mode, Outcome};
use crate::execute::Executor;
use crate::fleet::Fleet;
use crate::fleet::protocol::Request;
use crate::observe::{admin, drift, reports};
use crate::output::{self, Activity, Progress, report};
use crate::supply;
use crate::supply::{Supply, sources};
use crate::wait;

/// The flags that mean something only with a file.
const FOR_FILE: [&str; 18] = [
    "file",
    "limit",
    "restore",
    "identity",
    "prune",
    "create",
    "kubeconfig_out",
    "yes",
    "parallel",
    "binary",
    "ask_sudo_password",
    "dry_run",
    "output",
    "timeout",
    "delete_unmanaged_pods",
    "ignore_disruption_budgets",
    "manifest_edits",
    "batch_size",
];

#[derive(clap::Args)]
pub struct Args {
    /// The cluster file
    #[arg(short, long, value_name = "FILE", required_unless_present_any = ["export", "schema"], conflicts_with = "kubeconfig")]
    file: Option<PathBuf>,
    /// Remove the nodes that the file does not list, and reset their hosts
    #[arg(long, conflicts_with = "limit")]
    prune: bool,
    /// Create the cluster although something, such as its load balancer, accepts connections at the endpoint
    #[arg(long, conflicts_with = "prune")]
    create: bool,
    /// Rebuild the cluster on blank hosts from this backup: a path or an s3:// URL; a directory stands for its newest
    #[arg(long, value_name = "ARCHIVE", conflicts_with = "limit")]
    restore: Option<PathBuf>,
    /// The age or SSH private key of that backup
    #[arg(short, long, value_name = "FILE", requires = "restore")]
    identity: Option<PathBuf>,
    /// Save the admin kubeconfig here
    #[arg(long, value_name = "FILE")]
    kubeconfig_out: Option<PathBuf>,
    #[command(flatten)]
    fleet: FleetArgs,
    #[command(flatten)]
    limit: LimitArgs,
    #[command(flatten)]
    drain: DrainArgs,
    /// These hosts are off, so their StatefulSet pods and volumes may start elsewhere
    #[arg(long, value_name = "NAMES", value_delimiter = ',', requires = "prune")]
    powered_off: Vec<NodeName>,
    /// In an upgrade: keep or drop what was edited by hand in the static pods' manifests
    #[arg(long, value_name = "keep|drop")]
    manifest_edits: Option<ManifestEdits>,
    /// In an upgrade: how many workers to drain at a time [default: a tenth, and at least 1]
    #[arg(long, value_name = "NUMBER")]
    batch_size: Option<NonZeroUsize>,
    /// Print a file that matches the kubeconfig's cluster
    #[arg(long, conflicts_with_all = FOR_FILE)]
    export: bool,
    #[command(flatten)]
    admin: AdminArgs,
    /// Print the file's JSON Schema, for editors
    #[arg(long, conflicts_with_all = FOR_FILE, conflicts_with_all = ["export", "kubeconfig"])]
    schema: bool,
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    let Some(path) = &args.file else {
        if args.schema {
            return output::print(&format!("{:#}", json_schema::cluster_file()));
        }
        return export(&args.admin.find().map_err(Failure::usage)?, progress).await;
    };
    let mut file = cluster_file(path, progress)?;
    args.kubeconfig_out.as_deref().map_or(Ok(()), check_kubeconfig_out).map_err(Failure::usage)?;

    let opened =
        file.sources.bundle.as_deref().map(bundle::open).transpose().map_err(Failure::usage)?;
    let (bundle, parts) = opened.unzip();
    let mut supply = parts.map_or_else(
        || Supply::of_downloads(Cache::of_user(), file.sources.mirror.clone()),
        Supply::of_parts,
    );
    let maintenance = supply::settings::of_cluster_file(&file).map_err(Failure::usage)?;
    // A copy of the archive lasts as long as this does.
    let mut fetched = None;
    let mut restore = None;
    if let Some(archive) = &args.restore {
        let place = locate(Some(archive), &maintenance.backup).map_err(Failure::usage)?;
        let found =
            supply::backup::fetch(&place, args.identity.as_deref(), "apply", progress).await;
        restore = Some(
            fetched
                .insert(found.map_err(Failure::refused)?)
                .for_apply(&mut file, &mut supply)
                .map_err(Failure::refused)?,
        );
    }
    let apply = Apply {
        maintenance,
        restore,
        objects: read_manifests(&file, bundle.is_some().then_some(&supply), progress)
            .await
            .map_err(unreadable)?,
        registries: sources::registries(file.sources.registries.as_deref())
            .map_err(Failure::usage)?,
        bundle,
        install_kubelet: file
            .install_kubelet
            .as_deref()
            .map(|path| read_script("installKubelet", path))
            .transpose()?,
        manifest_edits: args.manifest_edits,
        batch_size: args.batch_size,
        files: file
            .files
            .iter()
            .map(read_file)
            .collect::<Result<_, _>>()
            .map_err(Failure::usage)?,
        is_limited: !args.limit.limit.is_empty(),
        file,
        prune: args.prune,
        create: args.create,
        overrides: args.drain.overrides(),
        powered_off: args.powered_off.iter().cloned().collect(),
    };
    let workstation = Workstation::new("apply", &args.fleet.ssh, args.fleet.mode(), supply)?
        .limited(&apply.file, &args.limit)?;
    let Workstation { fleet, mode, .. } = &workstation;

    let observe = async |_: &Executor<'_>| {
        workstation.inspect(&apply.file, progress, async |it| it.for_apply(&apply).await).await
    };
    let result =
        workstation.operation(progress).run(observe, |facts| apply::plan(&apply, facts)).await;

    // Once the cluster is up, save its kubeconfig even if one of its hosts failed.
    let went_ahead = result.as_ref().err().is_none_or(|failure| failure.exit == Exit::Failed);
    let out =
        args.kubeconfig_out.filter(|_| *mode != Mode::DryRun && went_ahead && fleet.has_cluster());
    let saved = match &out {
        Some(path) => save_kubeconfig(fleet, path, progress).await,
        None => Ok(()),
    };
    let mut outcome = result?;
    fleet.add_leftovers(&mut outcome.plan);
    saved?;
    await_new_nodes(fleet, &apply, &mut outcome, progress).await;
    let cluster = outcome.facts.cluster.known();
    let fields = json!({
        "endpoint": cluster.and_then(|it| it.stored.endpoint()),
        "kubernetesVersion": cluster.map(|it| &it.stored.cluster["kubernetesVersion"]),
        "kubeconfig": out,
    "notReady": unready(cluster),
    });
    let text = report::account(&outcome) + &conclusion(&apply, &outcome, out.as_deref());
    report::print(&outcome, args.fleet.run.output, progress, &text, fields)
}

async fn export(kubeconfig: &Path, progress: &Progress) -> Result<(), Failure> {
    let mut cluster = reports::cluster(kubeconfig, &[]).await?;
    let api = Api::connect(&admin::access(kubeconfig).await?).await?;
    let mut config = cluster.stored.read()?;
    let notes = adopt(&mut config, &drift::control_planes(&api).await?);
    notes.iter().for_each(|note| progress.warn(note));
    cluster.stored.cluster = config.to_document();
    output::print(&ClusterFile::export(&cluster))
}

fn conclusion(apply: &Apply, outcome: &Outcome<ApplyFacts>, kubeconfig: Option<&Path>) -> String {
    let file = &apply.file;
    let (planes, cluster) = (file.control_planes().count(), outcome.facts.cluster.known());
    let (planes, workers) =
        (count(planes, "control plane"), count(file.hosts.len() - planes, "worker"));
    let endpoint = cluster.and_then(|cluster| cluster.stored.endpoint());
    let endpoint = endpoint
        .filter(|it| !it.is_local_endpoint())
        .map(|endpoint| format!(" at {endpoint}"))
        .unwrap_or_default();
    let mut text = match apply.is_limited {
        true => "The hosts within --limit match the file.\n".into(),
        false => format!("The cluster{endpoint} has the file's {planes} and {workers}.\n"),
    };
    if let Some(config) = cluster.and_then(|cluster| cluster.stored.read().ok()) {
        text += &format!("It runs Kubernetes {}.\n", config.kubernetes_version);
    }
    if !outcome.log.changed {
        text += "Nothing was changed.\n";
    }
    let unready = unready(cluster);
    if unready.is_empty() {
        text += "Every node is Ready.\n";
    } else {
        let why = if pod_network::is_among(&apply.objects) {
            "to see why, on a control plane: kubetide doctor"
        } else {
            "a node becomes Ready once a pod network runs on it"
        };
        text += &report::wrap("", &format!("NotReady: {}; {why}", some_of(unready)));
    }
    match kubeconfig.map(Path::display) {
        _ if !outcome.log.changed => text,
        Some(path) => format!(
            "{text}To use it: export KUBECONFIG={path}\nTo check it from end to end: kubetide verify --kubeconfig {path}"
        ),
        None => text + "For a kubeconfig: kubetide apply -f FILE --kubeconfig-out admin.conf",
    }
}

fn unready(cluster: Option<&ClusterReport>) -> Vec<&NodeName> {
    cluster.iter().flat_map(|it| &it.nodes).filter(|it| !it.ready).map(|it| &it.name).collect()
}

/// Gives the file's pod network time to start on the hosts that have joined. If it does not, the
/// cluster still matches the file, and the result names the nodes.
async fn await_new_nodes(
    fleet: &Fleet,
    apply: &Apply,
    outcome: &mut Outcome<ApplyFacts>,
    progress: &Progress,
) {
    const LIMIT: Duration = Duration::from_mins(3);
    let joined = Vec::from_iter(outcome.log.done.iter().filter_map(|task| match &task.step {
        Step::Remote(RemoteStep::On(
            target,
            HostOrder::Init { .. } | HostOrder::Restore { .. } | HostOrder::Join { .. },
        )) => Some(&target.name),
        _ => None,
    }));
    let pending = |cluster: &Fact<ClusterReport>| {
        some_of(unready(cluster.known()).into_iter().filter(|name| joined.contains(name)))
    };
    let cluster = &mut outcome.facts.cluster;
    if !pod_network::is_among(&apply.objects) || pending(cluster).is_empty() {
        return;
    }
    let work = async |activity: &Activity<'_>| {
        let are_ready = async || {
            *cluster = Fact::Known(
                fleet.ask_cluster(&Request::DescribeCluster(Vec::new()), activity).await?,
            );
            match pending(cluster) {
                names if names.is_empty() => Ok(()),
                names => wait::because(format!("NotReady: {names}")),
            }
        };
        wait::until(activity, LIMIT, are_ready).await
    };
    if let Err(problem) = progress
        .step("await-ready", "apply", "wait until the new nodes are Ready".into(), work)
        .await
    {
        progress.warn(&problem.summary);
    }
}

async fn read_manifests(
    file: &ClusterFile,
    bundled: Option<&Supply>,
    progress: &Progress,
) -> Result<Vec<Manifest>, Problem> {
    let (mut objects, version) =
        (Vec::new(), file.version.clone().unwrap_or_else(releases::newest));
    for source in &file.sources.manifests {
        objects.extend(sources::render(source, &version, bundled, progress).await?.objects);
    }
    Ok(Manifest::without_repeats(objects))
}

fn read_file(entry: &FileEntry) -> Result<SavedFile, Problem> {
    let text = sources::text_of(&entry.source).map_err(|problem| problem.of("files"))?;
    Ok(SavedFile { mode: entry.mode, contents: Secret::new(text) })
}

fn check_kubeconfig_out(path: &Path) -> Result<(), Problem> {
    let directory = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    if directory.is_dir() && (path.is_file() || !path.exists()) {
        return Ok(());
    }
    Err(problem!(Usage, "--kubeconfig-out: {} cannot be a file", path.display())
        .next("name a file in a directory that exists"))
}

/// An existing file may hold someone's only credentials for other clusters, so a copy is kept.
async fn save_kubeconfig(fleet: &Fleet, path: &Path, progress: &Progress) -> Result<(), Problem> {
    let save = async |activity: &Activity<'_>| {
        let text: Secret = fleet.ask_cluster(&Request::AdminConf, activity).await?;
        let path =
            std::path::absolute(path).map_err(|error| Problem::new(Code::Io, error.to_string()))?;
        match files::read_optional(&path)? {
            Some(old) if old == text.expose() => return Ok(()),
            Some(old) if !old.is_empty() => {
                let copy = path
                    .with_added_extension(Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string());
                files::write(&copy, old, 0o600)?;
                progress.warn(&format!("the kubeconfig that was there is now {}", copy.display()));
            }
            _ => {}
        }
        Ok(files::write(&path, text.expose(), 0o600)?)
    };
    progress.step("save-kubeconfig", "apply", format!("save {}", path.display()), save).await
}
