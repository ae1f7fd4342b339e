//! `kubetide certs`.

mod generate_csr;
pub mod renew;

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use kubetide_core::Problem;
use kubetide_core::config::{ClusterConfig, InitFlags, Timeouts};
use kubetide_core::engine::Failure;
use kubetide_core::kube::paths;
use kubetide_core::planner::certs::renew::{Inventory, Renewable, expired_ca, of_cluster};
use kubetide_drivers::crypto;

use super::input;
use crate::binary_name;
use crate::observe::certs;
use crate::output::expiry::Report;
use crate::output::{self, Progress, structured};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a random key for --certificate-key
    CertificateKey,
    /// Show when this host's certificates expire
    CheckExpiration {
        #[command(flatten)]
        source: SourceArgs,
        #[command(flatten)]
        output: structured::Args,
    },
    /// Generate a control plane's keys and certificate signing requests, for an external CA
    GenerateCsr(generate_csr::Args),
    /// Renew this host's certificates, with new keys
    Renew(renew::Args),
}

#[derive(clap::Args)]
pub struct SourceArgs {
    /// Where the certificates are [default: the configuration file's directory, or the API server's]
    #[arg(long, value_name = "DIR")]
    cert_dir: Option<PathBuf>,
    /// A kubeadm configuration file [default: the cluster's configuration, if its API is up]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The kubeconfig with which to read the cluster's configuration [default: /etc/kubernetes/admin.conf]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

/// Where the certificates are, and the configuration that they follow.
struct Source {
    dir: PathBuf,
    cluster: Result<ClusterConfig, Problem>,
    is_from_file: bool,
    timeouts: Timeouts,
}

impl SourceArgs {
    async fn read(&self, progress: &Progress) -> Result<Source, Failure> {
        let Some(file) = &self.config else {
            let kubeconfig = self.kubeconfig.as_deref().unwrap_or(Path::new(paths::ADMIN_CONF));
            return Ok(Source {
                dir: self.cert_dir.clone().unwrap_or_else(certs::directory),
                cluster: certs::cluster_config(kubeconfig).await,
                is_from_file: false,
                timeouts: Timeouts::default(),
            });
        };
        let host = input::host_defaults().await.0.for_any_host();
        let config = input::init_config(Some(file), &InitFlags::default(), &host, progress)?;
        Ok(Source {
            dir: self.cert_dir.clone().unwrap_or_else(|| config.cluster.certificates_dir.clone()),
            cluster: Ok(config.cluster),
            is_from_file: true,
            timeouts: config.timeouts,
        })
    }
}

impl Source {
    /// As many lines as kubeadm prints before its result, since scripts skip them by number.
    fn preamble(&self, command: &str) -> String {
        if self.is_from_file || !binary_name::is_kubeadm() {
            return String::new();
        }
        let lines = [
            Some("Reading the ConfigMap kube-system/kubeadm-config".to_owned()),
            Some(format!("Looking for certificates in {}", self.dir.display())),
            self.cluster.is_err().then(|| "The ConfigMap cannot be read; using defaults".into()),
        ];
        lines.iter().flatten().map(|line| format!("[{command}] {line}\n")).collect::<String>()
            + "\n"
    }
}

pub async fn run(command: Command, progress: &Progress) -> Result<(), Failure> {
    match command {
        Command::CertificateKey => output::print(&crypto::new_certificate_key().expose()),
        Command::CheckExpiration { source, output } => {
            check_expiration(&source.read(progress).await?, &output, progress)
        }
        Command::GenerateCsr(args) => generate_csr::run(args, progress).await,
        Command::Renew(args) => renew::run(args, progress).await,
    }
}

fn check_expiration(
    source: &Source,
    output: &structured::Args,
    progress: &Progress,
) -> Result<(), Failure> {
    let (inventory, now) = (read_inventory(&source.dir)?, Timestamp::now());
    let leaves = of_cluster(source.cluster.as_ref().ok());
    let kubelets = (!binary_name::is_kubeadm()).then_some(Renewable::KUBELET);
    let report = Report::new(&inventory, &leaves, kubelets, now)?;
    let expired = inventory.authorities.keys().filter_map(|ca| expired_ca(&inventory, *ca, now));
    expired.for_each(|problem| progress.warn(&problem.to_string()));
    let text = source.preamble("check-expiration") + &report.text();
    output.print(&[report.document()], &text, progress)
}

fn read_inventory(dir: &Path) -> Result<Inventory, Problem> {
    certs::inventory(dir).map_err(|problem| problem.next("run this as root, or pass --cert-dir"))
}
