//! `kubetide version` and `kubetide completion`.

use clap_complete::Shell;
use kubetide_core::codec::yaml;
use kubetide_core::engine::Failure;
use kubetide_core::kube::releases;
use kubetide_drivers::machine;
use serde_json::json;

use crate::{binary_name, output};

#[derive(clap::Args)]
pub struct VersionArgs {
    /// The output format
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Short,
    Json,
    Yaml,
}

/// As `kubeadm`, callers want the Kubernetes version that it sets up, which is the kubelet's.
pub async fn version(args: VersionArgs) -> Result<(), Failure> {
    let own = format!("v{}", env!("CARGO_PKG_VERSION"));
    let version = match binary_name::is_kubeadm() {
        true => machine::kubelet_version().await.known().cloned().unwrap_or_else(releases::newest),
        false => own.parse()?,
    };
    let (major, minor) = (version.major().to_string(), version.minor().to_string());
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let platform = format!("linux/{architecture}");
    let document = json!({
        "clientVersion": {"major": major, "minor": minor, "gitVersion": version, "platform": platform},
        "kubetideVersion": own,
    });
    output::print(&match args.output {
        Some(Format::Short) => version.to_string(),
        Some(Format::Json) => format!("{document:#}"),
        Some(Format::Yaml) => yaml::to_string(&document),
        // Scripts cut the version out of this line by its commas and quotes.
        None if binary_name::is_kubeadm() => format!(
            "kubeadm version: &version.Info{{Major:{major:?}, Minor:{minor:?}, GitVersion:\"{version}\", \
             Platform:{platform:?}, Kubetide:{own:?}}}"
        ),
        None => format!(
            "kubetide {own}, for Kubernetes 1.{} to 1.{}",
            releases::OLDEST_MINOR,
            releases::NEWEST_MINOR
        ),
    })
}

#[derive(clap::Args)]
pub struct CompletionArgs {
    shell: Shell,
}

pub fn completion(args: &CompletionArgs) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut super::command(true), binary_name::get(), &mut script);
    output::print_data(&String::from_utf8_lossy(&script))
}
