//! `kubetide certs generate-csr`.

use std::path::PathBuf;

use kubetide_core::config::InitFlags;
use kubetide_core::engine::Failure;
use kubetide_core::kube::paths;
use kubetide_core::planner::certs::generate_csr;
use kubetide_core::render::{ControlPlaneNode, HostProfile};
use serde_json::json;

use crate::cli::input::{self, RunArgs};
use crate::engine;
use crate::output::{Progress, report};

#[derive(clap::Args)]
pub struct Args {
    /// Where to write the keys and their requests [default: the configuration's]
    #[arg(long, value_name = "DIR")]
    cert_dir: Option<PathBuf>,
    /// A kubeadm configuration file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to write the kubeconfigs and their requests
    #[arg(long, value_name = "DIR", default_value = paths::KUBERNETES_DIR)]
    kubeconfig_dir: PathBuf,
    #[command(flatten)]
    run: RunArgs,
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    let host = input::host_defaults().await.0.with_any_version().with_any_runtime();
    let mut config =
        input::init_config(args.config.as_deref(), &InitFlags::default(), &host, progress)?;
    config.cluster.certificates_dir = args.cert_dir.unwrap_or(config.cluster.certificates_dir);
    let (cluster, timeouts, host) = (&config.cluster, &config.timeouts, &HostProfile::default());
    let node = ControlPlaneNode { cluster, node: &config.node, api: config.api, timeouts, host };
    let wanted = generate_csr::wanted(&node, &args.kubeconfig_dir);
    let requests = || wanted.iter().map(|(path, _)| path);
    let observe = async || Ok(requests().filter(|path| path.exists()).cloned().collect());
    let plan = |existing: &_| Ok(generate_csr::plan(&wanted, existing));
    let outcome = engine::run_with(observe, plan, args.run.mode(true), progress).await?;

    let paths = Vec::from_iter(requests().map(|path| path.display().to_string()));
    let text = report::items("Have these signed:", &paths)
        + "Put each certificate beside its key as NAME.crt, or into its kubeconfig with the CA's.";
    report::print(&outcome, args.run.output, progress, &text, json!({"requests": paths}))
}
