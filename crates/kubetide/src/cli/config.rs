//! `kubetide config`.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use kubetide_core::codec::yaml;
use kubetide_core::config::{HostDefaults, InitConfig, InitFlags, defaults};
use kubetide_core::engine::Failure;
use kubetide_core::fleet::template::{self, NewHost};
use kubetide_core::kube::{CriSocket, releases};
use kubetide_core::plan::Plan;
use kubetide_core::planner::setup;
use kubetide_core::planner::setup::phase::PREFLIGHT;
use kubetide_core::render::images;
use kubetide_core::{Problem, problem};
use kubetide_drivers::{files, machine};
use serde_json::json;

use super::input;
use crate::engine;
use crate::output::{self, Progress, report, structured};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// For kubeadm's scripts; none of these commands contacts a cluster
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Print a kind of document with its defaults
    #[command(subcommand)]
    Print(Defaults),
    /// Check a file, and print "ok"; an unknown field fails
    Validate {
        /// A kubeadm configuration file
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
        #[command(flatten)]
        experimental: Experimental,
    },
    /// Rewrite a v1beta3 file as v1beta4
    Migrate {
        /// The file to read
        #[arg(long, value_name = "FILE")]
        old_config: PathBuf,
        /// The file to write [default: standard output]
        #[arg(long, value_name = "FILE")]
        new_config: Option<PathBuf>,
        #[command(flatten)]
        experimental: Experimental,
    },
    /// The images that a control plane runs
    #[command(subcommand)]
    Images(Images),
}

#[derive(clap::Args)]
struct Experimental {
    /// For kubeadm's scripts; there is no experimental API version
    #[arg(long)]
    allow_experimental_api: bool,
}

#[derive(Subcommand)]
enum Defaults {
    /// A commented file for apply, to start from
    #[command(name = "cluster-file")]
    ClusterFile {
        /// [NAME=][USER@]ADDRESS, or a name that resolves; of three or more, the first three are control planes
        #[arg(required = true, value_name = "HOST")]
        hosts: Vec<String>,
    },
    /// InitConfiguration and ClusterConfiguration
    #[command(name = "init-defaults")]
    Init {
        /// Add KubeletConfiguration, KubeProxyConfiguration or both
        #[arg(long, value_name = "KINDS", value_delimiter = ',')]
        component_configs: Vec<String>,
    },
    /// JoinConfiguration
    #[command(name = "join-defaults")]
    Join,
    /// ResetConfiguration
    #[command(name = "reset-defaults")]
    Reset,
    /// UpgradeConfiguration
    #[command(name = "upgrade-defaults")]
    Upgrade,
}

#[derive(Subcommand)]
enum Images {
    /// Print them, one on each line
    List {
        #[command(flatten)]
        cluster: ImageArgs,
        #[command(flatten)]
        output: structured::Args,
    },
    /// Pull them
    Pull {
        #[command(flatten)]
        cluster: ImageArgs,
        /// The container runtime's socket [default: the one found]
        #[arg(long, value_name = "SOCKET")]
        cri_socket: Option<CriSocket>,
        #[command(flatten)]
        run: input::RunArgs,
    },
}

#[derive(clap::Args)]
struct ImageArgs {
    /// A kubeadm configuration file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// kubeadm's feature gates
    #[arg(long, value_name = "NAME=BOOL,...")]
    feature_gates: Option<String>,
    /// Where the images come from [default: registry.k8s.io]
    #[arg(long, value_name = "REPOSITORY")]
    image_repository: Option<String>,
    /// The control plane's version [default: the installed kubelet's]
    #[arg(long, value_name = "VERSION")]
    kubernetes_version: Option<String>,
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    if args.kubeconfig.is_some() {
        progress.warn("--kubeconfig has no effect: this command contacts no cluster");
    }
    let host = input::host_defaults().await.0;
    let validated = |path: &PathBuf, experimental: &Experimental| {
        if experimental.allow_experimental_api {
            progress.warn("--allow-experimental-api has no effect: there is no such version");
        }
        let file = input::strict_config_file(path)?;
        input::resolved(file.validate(host.clone()).map(|warnings| (file, warnings)), progress)
    };
    match args.command {
        Command::Print(kind) => {
            let documents = match kind {
                Defaults::ClusterFile { hosts } => return print_cluster_file(&hosts).await,
                Defaults::Init { component_configs } => {
                    let kinds = input::without_blanks(&component_configs);
                    defaults::init(host, &kinds).map_err(Failure::usage)?
                }
                Defaults::Join => vec![defaults::join(&machine::hostname())],
                Defaults::Reset => vec![defaults::reset()],
                Defaults::Upgrade => vec![defaults::upgrade()],
            };
            output::print_data(&yaml::to_stream(&documents))
        }
        Command::Validate { config, experimental } => {
            validated(&config, &experimental)?;
            output::print("ok")
        }
        Command::Migrate { old_config, new_config, experimental } => {
            let text = validated(&old_config, &experimental)?.migrated().map_err(Failure::usage)?;
            match new_config {
                Some(path) => Ok(write_config(&path, text.expose())?),
                None => output::print_data(text.expose()),
            }
        }
        Command::Images(Images::List { cluster, output }) => {
            let config = cluster.resolve(None, host.for_any_host(), progress)?;
            let images = images::all(&config.cluster);
            let text: String = images.iter().map(|image| format!("{image}\n")).collect();
            let document =
                json!({"apiVersion": structured::API_VERSION, "kind": "Images", "images": images});
            output.print(&[document], &text, progress)
        }
        Command::Images(Images::Pull { cluster, cri_socket, run }) => {
            let host = host.with_any_version().with_any_address();
            let config = cluster.resolve(cri_socket, host, progress)?;
            let (mut plan, images) = (Plan::default(), images::all(&config.cluster));
            // A tag may have moved, so an image that is there proves nothing.
            setup::pull(&mut plan, "images", &config.node, images.clone(), true);
            let outcome = engine::run_once(plan, run.mode(true), progress).await?;
            let text: String =
                images.iter().map(|it| format!("[config/images] Pulled {it}\n")).collect();
            report::print(&outcome, run.output, progress, &text, json!({"images": images}))
        }
    }
}

async fn print_cluster_file(words: &[String]) -> Result<(), Failure> {
    let mut hosts = Vec::new();
    for word in words {
        hosts.push(new_host(word).await.map_err(|problem| Failure::usage(problem.of(word)))?);
    }
    output::print_data(&template::cluster_file(&hosts, &releases::newest()))
}

async fn new_host(word: &str) -> Result<NewHost, Problem> {
    let (name, rest) = word.split_once('=').map_or((None, word), |(name, rest)| (Some(name), rest));
    let (user, place) =
        rest.rsplit_once('@').map_or((None, rest), |(user, place)| (Some(user), place));
    let (name, address) = match place.parse() {
        Ok(address) => (name, address),
        Err(_) => {
            let found =
                tokio::net::lookup_host((place, 0)).await.into_iter().flatten().map(|it| it.ip());
            let address = found.filter(|it| !it.is_loopback()).min();
            (
                name.or(Some(place)),
                address.ok_or_else(|| {
                    problem!(Usage, "it is not an IP address, or a name that resolves to one")
                })?,
            )
        }
    };
    Ok(NewHost {
        name: name.map(|it| it.to_ascii_lowercase().parse()).transpose()?,
        address,
        user: user.map(str::parse).transpose()?,
    })
}

/// It may hold tokens. A symlink is followed, and a device such as /dev/stdout is not replaced.
fn write_config(path: &Path, text: &str) -> Result<(), Problem> {
    if path.exists() && !path.is_file() {
        let failed = |error| problem!(Io, "cannot write {}: {error}", path.display());
        return std::fs::write(path, text).map_err(failed);
    }
    Ok(files::write(files::resolve(path)?.as_deref().unwrap_or(path), text, 0o600)?)
}

impl ImageArgs {
    fn resolve(
        self,
        cri_socket: Option<CriSocket>,
        host: HostDefaults,
        progress: &Progress,
    ) -> Result<InitConfig, Failure> {
        let Self { config, feature_gates, image_repository, kubernetes_version } = self;
        let flags = InitFlags {
            feature_gates,
            image_repository,
            kubernetes_version,
            cri_socket,
            // In place of the file's list: an add-on that init skips is usually installed later.
            skip_phases: vec![PREFLIGHT.into()],
            ..InitFlags::default()
        };
        input::init_config(config.as_deref(), &flags, &host, progress)
    }
}
