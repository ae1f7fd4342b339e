//! `kubetide bundle`.

use std::io;
use std::path::{Path, PathBuf};

use kubetide_core::base::words::{count, some_of};
use kubetide_core::bundle::{Content, Image, images};
use kubetide_core::config::sources::Sources;
use kubetide_core::config::{ClusterConfig, HostDefaults, InitFlags};
use kubetide_core::engine::Failure;
use kubetide_core::fleet::objects::Manifest;
use kubetide_core::kube::programs::{Architecture, Build, Program};
use kubetide_core::kube::{ImageRef, KubernetesVersion, Url, releases};
use kubetide_core::{Problem, problem};
use kubetide_drivers::bundle::{self, Writer};
use kubetide_drivers::download::Cache;
use kubetide_drivers::{machine, registry};
use serde_json::json;

use super::{input, workstation};
use crate::output::report::Format;
use crate::output::{Activity, Progress};
use crate::supply::sources::{self, Rendered};

const PHASE: &str = "bundle";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write one file with every program and image that a cluster needs
    Create(CreateArgs),
}

#[derive(clap::Args)]
pub struct CreateArgs {
    /// The file to write
    #[arg(value_name = "BUNDLE")]
    path: PathBuf,
    /// The cluster file, for its version, images, manifests, mirror and registries
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The cluster's version [default: the file's, or the newest known]
    #[arg(long, value_name = "VERSION")]
    kubernetes_version: Option<KubernetesVersion>,
    /// The hosts' architecture [default: this machine's]
    #[arg(long, value_name = "amd64|arm64")]
    arch: Option<Architecture>,
    /// Download programs from URL/github.com/... and URL/dl.k8s.io/... instead of those sites
    #[arg(long, value_name = "URL")]
    mirror: Option<Url>,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

pub async fn run(Command::Create(args): Command, progress: &Progress) -> Result<(), Failure> {
    let (cluster, sources) = read_cluster(&args, progress)?;
    let version = &cluster.kubernetes_version;
    let architecture = args.arch.or(machine::architecture());
    let architecture = architecture
        .ok_or_else(|| Failure::usage(problem!(Usage, "--arch is required on this machine")))?;
    let registries = sources::registries(sources.registries.as_deref())
        .map_err(Failure::usage)?
        .unwrap_or_default();
    check_place(&args.path).map_err(Failure::usage)?;
    let (mut more, mut texts) = (sources.images.clone(), std::collections::BTreeMap::new());
    for source in &sources.manifests {
        let Rendered { text, objects } = sources::render(source, version, None, progress)
            .await
            .map_err(workstation::unreadable)?;
        more.extend(objects.iter().flat_map(Manifest::images));
        texts.extend(source.key().map(|key| (key, text)));
    }
    warn_of_moving_tags(&more, progress);

    let (cache, mut writer) = (Cache::of_user(), Writer::new(&args.path)?);
    for (program, version) in Program::versions_for(version) {
        let build = Build { program, version, architecture };
        let add = async |activity: &Activity<'_>| {
            let mut bytes = bundle::read(
                &cache
                    .program(&build, sources.mirror.as_ref(), &|so_far| activity.waiting(so_far))
                    .await?,
            )?;
            Ok::<_, Problem>(
                writer.add(Content::Program(build.clone()), |out| {
                    io::copy(&mut bytes, out).map(drop)
                })?,
            )
        };
        progress.step("fetch", PHASE, format!("add {build}"), add).await?;
    }
    for (name, purpose) in images::of(&cluster, more.into_iter().chain(images::VERIFY.parse())) {
        let add = async |activity: &Activity<'_>| {
            let pulled = registry::pull(&name, architecture, &registries, &cache, &|so_far| {
                activity.waiting(so_far)
            })
            .await?;
            let image = Image { name: name.clone(), id: pulled.id.clone(), purpose };
            Ok::<_, Problem>(writer.add(Content::Image(image), |out| pulled.write_archive(out))?)
        };
        progress
            .step("fetch", PHASE, format!("add {name}"), add)
            .await
            .map_err(|problem| problem.of(&name))?;
    }
    for (key, text) in texts {
        writer.add(Content::Manifests(key), |out| out.write_all(&text))?;
    }
    let index = writer.finish(version.clone(), architecture)?;

    let (path, images) =
        (args.path.display(), Vec::from_iter(index.images().map(|image| &image.name)));
    let text = format!(
        "{path} has Kubernetes {version} for {architecture}, with {}: {} MiB.\n\
         Name it as bundle in the cluster file, or on a host: kubetide prepare --bundle FILE",
        count(images.len(), "image"),
        index.parts.iter().map(|part| part.size).sum::<u64>() >> 20,
    );
    let result = json!({
        "path": args.path, "kubernetesVersion": version, "architecture": architecture,
        "programs": index.versions(), "images": images, "warnings": progress.warnings(),
    });
    args.output.print(&text, &result)
}

fn read_cluster(
    args: &CreateArgs,
    progress: &Progress,
) -> Result<(ClusterConfig, Sources), Failure> {
    let file =
        args.file.as_deref().map(|path| workstation::cluster_file(path, progress)).transpose()?;
    let version = args
        .kubernetes_version
        .clone()
        .or_else(|| file.as_ref()?.version.clone())
        .unwrap_or_else(releases::newest);
    // This also refuses a version that is not supported.
    let flags = InitFlags { kubernetes_version: Some(version.to_string()), ..InitFlags::default() };
    let plain =
        input::init_config(None, &flags, &HostDefaults::default().for_any_host(), progress)?
            .cluster;
    let (cluster, sources) =
        file.map_or((plain, Sources::default()), |file| (file.cluster_at(&version), file.sources));
    Ok((cluster, Sources { mirror: args.mirror.clone().or(sources.mirror), ..sources }))
}

/// A slip of the arguments must not cost the cluster file.
fn check_place(path: &Path) -> Result<(), Problem> {
    let is_replaceable = || {
        path.is_file() && (path.metadata().is_ok_and(|it| it.len() == 0) || bundle::has_begun(path))
    };
    if !path.exists() || is_replaceable() {
        return Ok(());
    }
    Err(problem!(Usage, "{} exists, and is not a bundle", path.display()).next("name another file"))
}

fn warn_of_moving_tags(images: &[ImageRef], progress: &Progress) {
    let moving = some_of(
        images
            .iter()
            .filter(|image| image.digest().is_none() && image.in_full().tag() == Some("latest")),
    );
    if !moving.is_empty() {
        progress.warn(&format!("by default a kubelet pulls the tag latest for every pod, which fails without a registry: {moving}"));
    }
}
